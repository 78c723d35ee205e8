from torch.utils.data import DataLoader

from lmprep_common.loaders import GlobalBatchSampler, TokenDataset

dataset = TokenDataset("outputs/preprocess_pile/sample_gpt2", sequence_length=32)  # from `make demo`
sampler = GlobalBatchSampler(dataset, global_batch_size=4, seed=0)
sampler.seek(step=0)  # when resuming, the number of steps done
for batch in DataLoader(dataset, batch_sampler=sampler, num_workers=2):
    train_step(batch["input_ids"], batch["labels"].long())
