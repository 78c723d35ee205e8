"""Packing, masks and the formats that hold them. The scripts' jobs run in this process, to fit many cases in."""

import gzip
import importlib
import json
import logging
import random
import shutil
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

import lmprep_common.api as lm
from lmprep_common import UserError
from lmprep_common.export import pack as packing
from lmprep_common.formats import parquet
from lmprep_common.loaders import TokenDataset
from lmprep_common.storage import disk_array, manifest, row_order
from lmprep_common.tokens import documents
from support import (
    EOS,
    GOLDEN,
    copy_of,
    data_of,
    documents_in,
    ids_of,
    made_up_texts,
    manifest_of,
    megatron_documents,
    run,
    write_jsonl,
)

pytestmark = pytest.mark.xdist_group("exporting")
CHAT_TOKENIZER = "smollm2_instruct"


def job(script, source, output, **keys):
    module = importlib.import_module(f"lmprep_common.scripts.{script}")
    keys |= {"input": source} if source else {}
    return lm.run(module.Settings, module.build_job, output_dir=str(output), **{"workers": 0} | keys)


def export(source, output, format, **keys):
    return job("export_tokens", str(source), output, format=format, **keys)


def verified(path):
    found = lm.inspecting.verify(lm.ToolSettings(input=str(path)), True, 1000, 0, 0)
    assert not found.problems, found.problems
    return found


def column(folder, name):
    return [row for path in sorted(Path(folder).glob("*.parquet")) for row in pq.read_table(path)[name].to_pylist()]


def cut(values, lengths):
    assert sum(lengths) == len(values)
    return [values[a:b] for a, b in pairwise([0, *accumulate(lengths)])]


def chunks(ids, size):
    return [ids[at : at + size] for at in range(0, len(ids), size)]


def plain_best_fit(lengths, size):
    rooms = []
    for length in sorted(lengths, reverse=True):
        room = min((room for room in rooms if room >= length), default=None)
        if room is None:
            rooms.append(size - length)
        else:
            rooms[rooms.index(room)] -= length
    return sorted(rooms)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("made")
    texts = made_up_texts(300)
    talks = [
        {
            "messages": [
                {"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, some, strict=False)
            ]
        }
        for some in chunks(made_up_texts(90, 1, 6), 4)
    ]
    write_jsonl(folder / "texts.jsonl", texts)
    write_jsonl(folder / "talks.jsonl", talks)
    job("prepare_megatron", f"{folder}/texts.jsonl", folder / "plain")
    job("prepare_megatron", f"{folder}/texts.jsonl", folder / "prose", tokenizer=CHAT_TOKENIZER)
    job("prepare_chat", f"{folder}/talks.jsonl", folder / "chat")
    return folder


@pytest.fixture
def talks(made):
    """Each conversation's ids, with -100 in its labels where the mask is 0."""
    conversations = megatron_documents(made / "chat" / "corpus_messages_document")
    masks = cut(list((made / "chat" / "corpus_messages_document.mask").read_bytes()), list(map(len, conversations)))
    assert all(0 < sum(mask) < len(mask) for mask in masks)
    return [(ids, np.where(mask, ids, -100).tolist()) for ids, mask in zip(conversations, masks, strict=True)]


@pytest.mark.parametrize("seed", range(60))
def test_fitting_by_counts_is_best_fit_decreasing(seed):
    generator = random.Random(seed)
    size = generator.randint(2, 60)
    lengths = [generator.randint(1, generator.choice([size, 1 + size // 3])) for _ in range(generator.randint(1, 200))]
    runs, rows = packing.best_fit(np.bincount(lengths, minlength=size + 1))
    rooms, left = [size] * rows, sorted(lengths)
    for pieces, first, count in runs:
        for number in range(pieces):
            rooms[first + number % count] -= left.pop()
    assert not left and sorted(rooms) == plain_best_fit(lengths, size)


@pytest.mark.parametrize("size", [2, 33, 500])
def test_packed_rows_hold_every_document_and_give_them_back(made, size, monkeypatch, caplog):
    expected = documents_in(made / "plain", "megatron")
    export(made / "plain", "roomy", "npy", pack=size, token_per_file=6000)
    monkeypatch.setattr(row_order, "ROWS_IN_MEMORY", 64 if size > 2 else 4096)
    monkeypatch.setattr(disk_array, "BLOCK_BYTES", 4096)
    monkeypatch.setattr(parquet, "_GROUP_TOKENS", 1000)
    caplog.set_level(logging.INFO)
    for format in ("parquet", "npy"):
        opened = export(made / "plain", format, format, pack=size, token_per_file=6000)
        assert [ids.tolist() for ids in opened] == expected
        export(format, f"{format}-back", "megatron")
        assert documents_in(f"{format}-back", "megatron") == expected
    assert data_of("npy") == data_of("roomy")
    rows, lengths = column("parquet", "input_ids"), column("parquet", "seq_lengths")
    pieces = [piece for row, some in zip(rows, lengths, strict=True) for piece in cut(row, some)]
    assert sorted(pieces) == sorted(piece for ids in expected for piece in chunks(ids, size))
    if size > 2:
        assert sorted(size - len(row) for row in rows) == plain_best_fit(map(len, pieces), size)
        assert abs(np.corrcoef([max(some) for some in lengths], range(len(rows)))[0, 1]) < 0.5
    padded = [row + [EOS] * (size - len(row)) for row in rows]
    files = sorted(Path("npy").glob("*.npy"))
    assert len(files) > 1 and np.concatenate([np.load(path) for path in files]).tolist() == padded

    total, ends = sum(map(len, expected)), set(accumulate(map(len, expected)))
    assert f"{len(rows):,} rows of {size}: {len(rows) * size - total:,} tokens of padding" in caplog.text
    assert f"), {len(pieces) - len(expected):,} cut" in caplog.text
    assert f"{-total % size} tokens of padding and {len(set(range(size, total, size)) - ends):,} cuts" in caplog.text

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


def test_the_same_bytes_at_any_parallelism(made):
    keys = [f"input={made}/plain", "pack=64", "val_fraction=0.2", "dedup=true", "max_tokens=1e4"]
    assert "rows of 64" in run("export_tokens", *keys, "format=npy", "output_dir=dry", "dry_run=true")
    assert not Path("dry").exists()
    run("export_tokens", *keys, "format=npy,parquet", "output_dir=${format}", "world_size=3", "workers=2", "-m")
    for format in ("npy", "parquet"):
        same = {"pack": 64, "val_fraction": 0.2, "dedup": True, "max_tokens": 10000}
        export(made / "plain", f"alone-{format}", format, **same)
        assert data_of(f"alone-{format}") == data_of(format)
        assert "packed rows" in verified(format).passed
    for seed in (1, 2):
        export(made / "plain", seed, "parquet", pack=64, random_seed=seed)
    assert column("1", "input_ids") != column("2", "input_ids")
    assert sorted(column("1", "input_ids")) == sorted(column("2", "input_ids"))
    with pytest.raises(UserError, match="needs format=parquet or format=npy"):
        export(made / "plain", "x", "megatron", pack=64)


def test_masks_pass_through_every_format_that_holds_one(made, talks):
    source = made / "chat"
    for number, (format, pack) in enumerate([("parquet", None), ("npy", 400), ("parquet", 400), ("npy", None)]):
        opened = export(source, source := f"{number}", format, pack=pack, token_per_file=900)
        assert [
            (ids.tolist(), np.where(opened.mask(n), ids.astype(int), -100).tolist()) for n, ids in enumerate(opened)
        ] == talks
        assert any(line.startswith(f"{len(talks)} documents, tokenized again") for line in verified(source).passed)
    assert list(zip(column("0", "input_ids"), column("0", "labels"), strict=True)) == talks
    lengths, rows = column("2", "seq_lengths"), [column("2", name) for name in ("input_ids", "labels")]
    pieces = [[piece for row, some in zip(each, lengths, strict=True) for piece in cut(row, some)] for each in rows]
    assert sorted(zip(*pieces, strict=True)) == sorted(talks)

    def trained(dataset):
        return [torch.where(sample["loss_mask"] > 0, sample["labels"], -100).tolist() for sample in dataset]

    assert trained(TokenDataset("1", 399)) == [(row + [-100] * 400)[1:400] for row in rows[1]]
    labels = [label for _, some in talks for label in some][1:]
    assert trained(TokenDataset(made / "chat", 7)) == chunks(labels, 7)[: len(labels) // 7]
    first_slice = trained(TokenDataset("3/corpus_slice_0.npy", 7))
    assert first_slice == chunks(labels, 7)[: len(first_slice)]
    with pytest.raises(UserError, match="cannot hold"):
        export("0", "x", "hdf5")
    longest = max(len(ids) for ids, _ in talks)
    with pytest.raises(UserError, match=f"Give pack={longest}, or"):
        export("0", "x", "npy", pack=longest - 1)
    export("0", "x", "npy", pack=longest)


def test_olmo_has_its_bounds_masks_and_an_untrained_eos_after_conversations(made, talks, caplog):
    export(made / "chat", "olmo", "olmo", token_per_file=900, **{"tokenizer.eos_id": 0})
    assert "OLMo-core's packing" not in caplog.text
    export(made / "chat", "by-turns", "olmo")
    assert "OLMo-core's packing ends a document at every id 2" in caplog.text
    found, files = [], sorted(Path("olmo").glob("token_ids_part_*.npy"))
    for path in files:
        ids, mask = np.fromfile(path, "<u2"), np.fromfile(str(path).replace("token_ids", "labels_mask"), bool)
        for line in gzip.decompress(path.with_suffix(".csv.gz").read_bytes()).splitlines():
            span = slice(*map(int, line.split(b",")))
            found.append((ids[span].tolist(), np.where(mask[span], ids[span].astype(int), -100).tolist()))
    assert len(files) > 1 and found == [([*ids, 0], [*labels, -100]) for ids, labels in talks]
    assert not verified("olmo").unchecked
    shutil.copytree("olmo", "theirs", ignore=shutil.ignore_patterns("*.json", "*.table", "*.saved"))
    with pytest.raises(UserError, match=r"OLMo.*dtype=uint16"):
        TokenDataset("theirs", 8)
    export("theirs", "again", "parquet", dtype="uint16", **{"tokenizer.eos_id": 0})
    assert list(zip(column("again", "input_ids"), column("again", "labels"), strict=True)) == found


def test_plain_text_mixed_with_chat_is_trained_on_and_only_it_is_split(made, talks):
    both, size = [f"{made}/chat", f"{made}/prose"], max(len(ids) for ids, _ in talks)
    write_jsonl("long.jsonl", [" ".join(made_up_texts(30))])
    job("prepare_megatron", "long.jsonl", "long", tokenizer=CHAT_TOKENIZER)
    prose = documents_in(made / "prose", "megatron") + documents_in("long", "megatron")
    job("export_tokens", [*both, "long"], "both", format="npy", shuffle=True)
    export("both", "packed", "parquet", pack=size)
    lengths, rows = column("packed", "seq_lengths"), [column("packed", name) for name in ("input_ids", "labels")]
    pieces = [[piece for row, some in zip(each, lengths, strict=True) for piece in cut(row, some)] for each in rows]
    expected = talks + [(piece, piece) for ids in prose for piece in chunks(ids, size)]
    assert sorted(zip(*pieces, strict=True)) == sorted(expected)
    opened = export("packed", "olmo", "olmo")
    assert sorted(ids.tolist() for ids in opened) == sorted(prose + [[*ids, prose[0][-1]] for ids, _ in talks])
    assert not verified("packed").unchecked and not verified("olmo").unchecked
    sources = {"sources.a.input": both[0], "sources.b.input": both[1], "sources.a.weight": 1, "sources.b.weight": 1}
    job("mix_tokens", None, "mix", format="npy", pack=size, **sources, **{"sources.a.max_epochs": 3})
    assert manifest_of("mix")["streams"][0]["counts"]["repeated"] and "packed rows" in verified("mix").passed


def test_datasets_reads_the_parquet_and_a_model_learns_from_it(made, talks):
    import datasets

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


@pytest.mark.parametrize("pack", [None, 16])
def test_parquet_keeps_empty_documents(pack):
    source = GOLDEN / "megatron" / "empty_docs_kept"
    expected = megatron_documents(source)
    assert [] in expected and [ids.tolist() for ids in export(source, "out", "parquet", pack=pack)] == expected
    assert pack or column("out", "input_ids") == expected


def test_parquet_of_more_rows_than_a_page_takes():
    np.save("theirs.npy", ids := np.arange(100_000, dtype=np.uint16) % 2)
    export("theirs.npy", "out", "parquet", **{"tokenizer.eos_id": 1})
    assert TokenDataset("out", len(ids) - 1)[0]["labels"].tolist() == ids[1:].tolist()


def test_position_ids_restart_with_each_document_of_any_output(made):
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
    for format in ("npy", "hdf5"):  # which have no index, so the documents would run together
        export("many", format, format)
        assert documents_in(format, format) == [[*ids_of(text), EOS] for text in texts]


def test_dedup_keeps_documents_whose_tokens_differ_and_lists_what_it_drops():
    write_jsonl("in.jsonl", [{"text": "same", "title": title} for title in ("a", "b", "a", "c", "b")])
    run(copy_of("prepare_megatron", ".", ["text = fields['title']"]), "input=in.jsonl", "output_dir=titles")
    assert [ids.tolist() for ids in export("titles", "out", "npy", dedup=True)] == [[*ids_of(t), EOS] for t in "abc"]
    assert np.load("out/corpus.dropped.table")["line"].tolist() == [3, 5]


def test_a_budget_that_is_missed_is_said_and_each_side_lists_its_drops(made, caplog):
    total = sum(map(len, documents_in(made / "plain", "megatron")))
    export(made / "plain", "all", "npy", max_tokens=5_000_000)
    assert f"asks for 5,000,000 tokens, but {total:,} were written" in caplog.text
    got = sum(map(len, export(made / "plain", "few", "npy", max_tokens=150)))
    assert f"asks for 150 tokens, but {got} were written" in caplog.text
    export(made / "plain", "out", "npy", max_tokens=8000, val_fraction=0.3)
    assert "asks for 8,000" not in caplog.text
    export(made / "plain", "whole", "npy", val_fraction=0.3)
    for side in ("train", "val"):
        kept, dropped = (
            np.load(f"out/corpus.{side}.{name}.table")["line"].tolist() for name in ("documents", "dropped")
        )
        assert sorted(kept + dropped) == np.load(f"whole/corpus.{side}.documents.table")["line"].tolist()


def test_both_sides_of_sentences_have_one_name(punkt):
    write_jsonl("in.jsonl", ["One here. Two here.", *(f"Only {number} here." for number in range(30))])
    job("prepare_megatron", "in.jsonl", "in", split_sentences=True)
    export("in", "out", "megatron", val_fraction=0.5)
    assert [path.name for path in Path("out").glob("*/*.idx")] == ["corpus_text_sentence.idx"] * 2


def test_what_llmc_and_nanogpt_would_miss_is_said(caplog):
    caplog.set_level(logging.INFO)
    ids = np.tile(np.array([70_000, 0], np.uint32), 600_100)
    np.save("narrow.npy", np.array([5, 0], np.uint16))
    export("narrow.npy", "nanogpt", "nanogpt", **{"tokenizer.eos_id": 0})
    assert "also reads a val.bin" in caplog.text
    ids[1:-1] = 1
    np.save("wide.npy", ids)
    export("wide.npy", "llmc", "llmc", token_per_file=600_000, **{"tokenizer.eos_id": 0})
    for words in ("train_llama3.py --input_bin", "validation shards", "has 200 tokens", "token_per_file=600100 evens"):
        assert words in caplog.text
    caplog.clear()
    export("wide.npy", "even", "llmc", token_per_file=600_100, **{"tokenizer.eos_id": 0})
    assert "each shard" not in caplog.text
    shutil.copy("even/corpus_train_000000.bin", "shard.bin")
    with pytest.raises(UserError, match=r"llm\.c shard"):
        TokenDataset("shard.bin", 4, dtype="uint32")


def test_other_tools_files_are_named_for_what_they_are(made):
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


def test_our_outputs_refuse_another_tokenizer_or_separator(made):
    with pytest.raises(UserError, match="carries its own tokenizer"):
        export(made / "plain", "x", "npy", tokenizer="neox")
    with pytest.raises(UserError, match=f"ends its documents with {EOS}"):
        export(made / "plain", "x", "npy", **{"tokenizer.eos_id": 7})
    assert len(export(made / "plain", "x", "npy", tokenizer="gpt2")) == 300


def test_a_tokenizer_and_a_manifest_are_loaded_once_for_many_files(made, monkeypatch):
    calls = []
    for module, name in ((documents, "load_tokenizer"), (manifest, "load")):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *given, real=real, name=name: calls.append(name) or real(*given))
    for number in range(9):
        np.save(f"{number}.npy", np.array([number, EOS], np.uint16))
    export("*.npy", "out", "hdf5", tokenizer="gpt2", token_per_file=1)
    assert calls.count("load_tokenizer") == 1
    calls.clear()
    assert len(TokenDataset(sorted(Path("out").glob("*.h5")), 1)) == 17 and calls == ["load"]


def test_a_live_dataset_never_reads_the_folder_that_replaced_its_own(made):
    export(made / "plain", "out", "npy")
    opened, unopened = TokenDataset("out", 8), TokenDataset("out", 8)
    first, state = opened[0]["labels"].tolist(), opened.__getstate__()
    export(made / "plain", "out", "npy", shuffle=True, overwrite=True)
    for read in (lambda: unopened[0], lambda: opened[0], lambda: TokenDataset("out", 8).__setstate__(state)):
        with pytest.raises(UserError, match="changed"):
            read()
    assert TokenDataset("out", 8)[0]["labels"].tolist() != first
