from huggingface_hub import hf_hub_download

from lmprep_common.loaders import GptTextDataProcessor

params = {
    "metadata_files": "outputs/prepare_openwebtext/sample/metadata.list",  # from prepare_openwebtext.py, without keys
    "vocab_file": hf_hub_download("openai-community/gpt2", "merges.txt"),
    "encoder_file": hf_hub_download("openai-community/gpt2", "vocab.json"),
    "input_format": "blocks",
    "max_sequence_length": 32,
    "batch_size": 2,
    "shuffle": True,
    "num_workers": 2,
}
for batch in GptTextDataProcessor(params).create_dataloader():
    train_step(batch["input_ids"], batch["labels"].long())
