"""Exports, as TokenDataset and `datasets` read them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from export.helpers import (
    chunks,
    column,
    export,
    job,
)

import lmprep_common.api as lm
from lmprep_common import UserError
from lmprep_common.storage import manifest
from support import (
    EOS,
    GOLDEN,
    documents_in,
    ids_of,
    megatron_documents,
    write_jsonl,
)

pytestmark = pytest.mark.slow


@pytest.fixture
def TokenDataset():  # it stands for the class, which imports torch
    from lmprep_common.loaders import TokenDataset

    return TokenDataset


@pytest.mark.parametrize("size", [2, 33, 500])
def test_a_packed_row_is_a_sample(TokenDataset, made, size):
    for format in ("parquet", "npy"):
        export(made / "plain", format, format, pack=size, token_per_file=6000)
    rows, lengths = column("parquet", "input_ids"), column("parquet", "seq_lengths")
    padded = [row + [EOS] * (size - len(row)) for row in rows]
    files = sorted(Path("npy").glob("*.npy"))
    dataset = TokenDataset(["npy", "parquet"], size - 1, document_boundaries=True)
    assert len(dataset) == 2 * len(rows)
    for index in range(0, len(dataset), 1 if size > 2 else 37):
        sample, row = dataset[index], index % len(rows)
        real, gap = len(rows[row]), size - len(rows[row])
        assert {name: values.tolist() for name, values in sample.items()} == {
            "input_ids": padded[row][:-1],
            "labels": padded[row][1:],
            "attention_mask": ([1] * real + [0] * gap)[:-1],
            "loss_mask": ([1] * real + [0] * gap)[1:],
            "position_ids": [position for length in [*lengths[row], gap] for position in range(length)][:-1],
        }
    with pytest.raises(UserError, match=f"Give sequence_length={size - 1}"):
        TokenDataset("npy", size)
    with pytest.raises(UserError, match="Only one of"):
        TokenDataset(["npy", made / "plain"], size - 1)
    with pytest.raises(UserError, match="only a part of a packed output"):
        TokenDataset(files[0], size - 1)


def test_masks_reach_the_samples(TokenDataset, made, talks):
    import torch

    export(made / "chat", "1", "npy", pack=400, token_per_file=900)
    export("1", "2", "parquet", pack=400)
    export("2", "3", "npy", token_per_file=900)

    def trained(dataset):
        return [torch.where(sample["loss_mask"] > 0, sample["labels"], -100).tolist() for sample in dataset]

    assert trained(TokenDataset("1", 399)) == [(row + [-100] * 400)[1:400] for row in column("2", "labels")]
    labels = [label for _, some in talks for label in some][1:]
    assert trained(TokenDataset(made / "chat", 7)) == chunks(labels, 7)[: len(labels) // 7]
    first_slice = trained(TokenDataset("3/corpus_slice_0.npy", 7))
    assert first_slice == chunks(labels, 7)[: len(first_slice)]


def test_datasets_reads_the_parquet_and_a_model_learns_from_it(made, talks):
    import datasets
    import torch

    export(made / "chat", "out", "parquet", pack=256, val_fraction=0.3, token_per_file=1000)
    splits = datasets.load_dataset("out", cache_dir="cache")
    assert sum(sum(map(len, rows["input_ids"])) for rows in splits.values()) == sum(len(ids) for ids, _ in talks)
    ids, labels = (torch.tensor([v for row in splits["train"][name] for v in row]) for name in ("input_ids", "labels"))
    torch.manual_seed(0)
    vocabulary, ids = ids.unique(return_inverse=True)
    labels = torch.where(labels < 0, labels, torch.searchsorted(vocabulary, labels))
    model = torch.nn.Sequential(torch.nn.Embedding(len(vocabulary), 16), torch.nn.Linear(16, len(vocabulary)))
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.1), []
    for _ in range(20):
        losses.append(loss := torch.nn.functional.cross_entropy(model(ids[:-1]), labels[1:]))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 2


def test_position_ids_restart_with_each_document_of_any_output(TokenDataset, made):
    write_jsonl("many.jsonl", texts := [f"a{' b' * (number % 5)}" for number in range(2500)])
    job("prepare_megatron", "many.jsonl", "many", append_eod=False)
    export("many", "parquet", "parquet")
    foreign = GOLDEN / "megatron" / "empty_docs_kept"
    lengths = [len(ids_of(text)) for text in texts] * 2 + list(map(len, megatron_documents(foreign)))
    positions = [position for length in lengths for position in range(length)]
    dataset = TokenDataset(["many", "parquet", foreign], 11, document_boundaries=True)
    expected = [[min(position, at) for at, position in enumerate(some)] for some in chunks(positions, 11)]
    assert [sample["position_ids"].tolist() for sample in dataset] == expected[: (len(positions) - 1) // 11]
    assert "loss_mask" not in dataset[0]
    with pytest.raises(UserError, match="are not known"):
        TokenDataset(GOLDEN / "cerebras" / "h5_noftfy", 8, document_boundaries=True)


def test_other_tools_files_are_named_for_what_they_are(TokenDataset, made):
    shutil.copytree(made / "plain", "ours")
    Path("ours/train_manifest.json").write_text(json.dumps({"files": []}))
    assert len(lm.open("ours")) == 300
    Path("bare").mkdir()
    np.arange(20, dtype=np.uint16).tofile("bare/train.bin")
    with pytest.raises(UserError, match=r"nanoGPT.*dtype=uint16"):
        TokenDataset("bare/train.bin", 4)
    assert TokenDataset("bare", 19, dtype="uint16")[0]["labels"].tolist() == list(range(1, 20))
    for name in ("train", "val"):
        np.save(f"{name}.npy", np.array([1, 2, 40_000, 3]).astype(np.int16))
    with pytest.raises(UserError, match=r"train\.npy and val\.npy"):
        TokenDataset(".", 3)
    with pytest.raises(UserError, match="negative ids"):
        TokenDataset("val.npy", 3)[0]
    job("prepare_megatron", f"{made}/texts.jsonl", "bos", add_bos_token=True)
    with pytest.raises(UserError, match="different markers"):
        TokenDataset(["ours", "bos"], 3)


def test_a_live_dataset_never_reads_the_folder_that_replaced_its_own(TokenDataset, made):
    export(made / "plain", "out", "npy")
    opened, unopened = TokenDataset("out", 8), TokenDataset("out", 8)
    first, state = opened[0]["labels"].tolist(), opened.__getstate__()
    export(made / "plain", "out", "npy", shuffle=True, overwrite=True)
    for read in (lambda: unopened[0], lambda: opened[0], lambda: TokenDataset("out", 8).__setstate__(state)):
        with pytest.raises(UserError, match="changed"):
            read()
    assert TokenDataset("out", 8)[0]["labels"].tolist() != first


def test_a_manifest_is_loaded_once_for_many_files(TokenDataset, made, monkeypatch):
    export(made / "plain", "out", "hdf5", token_per_file=2000)
    calls = []
    load = manifest.load
    monkeypatch.setattr(manifest, "load", lambda path: calls.append(path) or load(path))
    files = sorted(Path("out").glob("*.h5"))
    assert len(TokenDataset(files, 1)) == sum(map(len, documents_in("out", "hdf5"))) - 1
    assert len(files) > 3 and len(calls) == 1
