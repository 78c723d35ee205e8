import pickle
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest

from lmprep_common import UserError
from support import DOCS, EOS, GOLDEN, ids_of, run, texts_of

pytestmark = pytest.mark.slow  # torch takes seconds to import, so only the tests that run import it


def dataset_of(*arguments, **options):
    from lmprep_common.loaders import TokenDataset

    return TokenDataset(*arguments, **options)


def stream_of(dataset):
    return [int(dataset[0]["input_ids"][0]), *(token for sample in dataset for token in sample["labels"].tolist())]


def test_golden_samples():
    samples = list(dataset_of(GOLDEN / "cerebras" / "h5_noftfy", 16))
    golden = np.load(GOLDEN / "cerebras" / "h5_noftfy_reader16.npz")["samples"]
    expected = {"input_ids": golden[:, :-1], "labels": golden[:, 1:], "attention_mask": np.ones((30, 16), np.int32)}
    for key, values in expected.items():
        np.testing.assert_array_equal(np.stack([sample[key].numpy() for sample in samples]), values, strict=True)


@pytest.mark.parametrize("name", ["nemo/mmap_text_document", "nemo/lazy_text_document.bin", "megatron/int32.idx"])
def test_other_tools_megatron_files(name):
    assert stream_of(dataset_of(GOLDEN / name, 1)) == [i for t in texts_of(DOCS) if t for i in [*ids_of(t), EOS]]


def test_thousands_of_files_in_numeric_order_with_few_descriptors():
    for number in range(2000):
        np.save(f"x_slice_{number}.npy", np.arange(3 * number, 3 * number + 3, dtype=np.int16))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (400, limits[1]))
    try:
        assert stream_of(dataset_of(".", 7)) == list(range(6000))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_workers_read_plain_compressed_and_empty_hdf5(start_method):
    import torch

    for name, ids, options in [("a", range(50), {}), ("b", [], {}), ("c", range(50, 101), {"compression": "gzip"})]:
        with h5py.File(f"{name}.h5", "w") as file:
            file.create_dataset("data", data=np.array(ids, np.uint16), **options)
    dataset = dataset_of(".", 10)
    assert dataset[-1]["labels"].tolist() == list(range(91, 101))  # opened before the workers start
    loader = torch.utils.data.DataLoader(dataset, batch_size=2, num_workers=2, multiprocessing_context=start_method)
    assert torch.cat([batch["input_ids"].flatten() for batch in loader]).tolist() == list(range(100))
    assert len(pickle.dumps(dataset)) < 1000


def test_several_keys_and_damaged_or_unfinished_outputs_are_refused():
    run("prepare_megatron", f"input={DOCS}", "json_keys=[text,title]", "special_tokens=match", "output_dir=out")
    with pytest.raises(UserError, match=r"Name one: .*corpus_title_document"):
        dataset_of("out", 4)
    shutil.move("out", "moved")
    titles = [i for title in texts_of(DOCS, "title") if title for i in [*ids_of(title), EOS]]
    assert stream_of(dataset_of("moved/corpus_title_document", 1)) == titles
    Path("moved/corpus_title_document.bin").write_bytes(b"\0\0")
    with pytest.raises(UserError, match="damaged"):
        dataset_of("moved/corpus_title_document", 1)
    run("preprocess_pile", "output_dir=half", "world_size=2", "rank=1")
    with pytest.raises(UserError, match="not finished"):
        dataset_of("half", 4)


def test_from_the_raw_sample_to_a_falling_loss():
    import torch

    from lmprep_common.loaders import GlobalBatchSampler

    run("pre_tokenize_data", "tokenizer=gpt2", "output_dir=out")
    dataset = dataset_of("out", 8)
    loader = torch.utils.data.DataLoader(dataset, batch_sampler=GlobalBatchSampler(dataset, 4))
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Embedding(EOS + 1, 8), torch.nn.Linear(8, EOS + 1))
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.1), []
    while len(losses) < 60:
        for batch in loader:
            loss = torch.nn.functional.cross_entropy(
                model(batch["input_ids"]).flatten(0, 1), batch["labels"].flatten().long()
            )
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    assert np.mean(losses[-5:]) < losses[0] / 2


def test_without_torch_the_extra_is_named():
    code = "import sys; sys.modules['torch'] = None; import lmprep_common.loaders"
    assert "lmprep[torch]" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr


def test_single_shards_are_read_and_different_tokenizers_refused():
    run("prepare_megatron", "tokenizer=gpt2,neox", "output_dir=${tokenizer}", "-m")
    run("export_tokens", "input=gpt2", "format=llmc", "token_per_file=100", "output_dir=llmc")
    shards = ["llmc/corpus_train_000001.bin", "llmc/corpus_train_000002.bin"]
    expected = [token for shard in shards for token in np.fromfile(shard, "<u2", offset=1024).tolist()]
    assert dataset_of([*shards, "gpt2"], 200)[0]["input_ids"].tolist() == expected
    with pytest.raises(UserError, match="different tokenizers"):
        dataset_of([shards[0], "neox"], 8)


def test_a_sample_can_be_changed_in_place():
    np.save("tokens.npy", np.arange(1, 6, dtype=np.int32))
    dataset = dataset_of("tokens.npy", 4)
    sample = dataset[0]
    sample["labels"][:] = -100
    sample["attention_mask"][:] = 0
    assert sample["input_ids"].tolist() == [1, 2, 3, 4]
    assert dataset[0]["labels"].tolist() == [2, 3, 4, 5]
    assert dataset[0]["attention_mask"].tolist() == [1, 1, 1, 1]
