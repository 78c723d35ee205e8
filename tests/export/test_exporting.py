"""What an export adds, drops, says and refuses."""

import json
import logging
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from export.helpers import (
    export,
    job,
    kept_copies,
    prepare,
    verified,
)

import lmprep_common.api as lm
from lmprep_common import UserError
from lmprep_common.export.comparison import Comparison
from lmprep_common.storage import manifest, row_order
from lmprep_common.tokens import given_tokenizer
from support import (
    EOS,
    GOLDEN,
    TINY_EOS,
    TINY_FILE,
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


def test_parquet_of_more_rows_than_a_page_takes():
    np.save("theirs.npy", ids := np.arange(100_000, dtype=np.uint16) % 2)
    export("theirs.npy", "out", "parquet", **{"tokenizer.eos_id": 1})
    assert lm.open("out").tokens.read(0, len(ids)).tolist() == ids.tolist()


def test_a_format_without_an_index_gets_an_eos_after_each_document():
    texts = [f"a{' b' * (number % 5)}" for number in range(2500)]
    prepare("many", texts, append_eod=False)
    for format in ("npy", "hdf5"):
        export("many", format, format)
        assert documents_in(format, format, eos=TINY_EOS) == [[*ids_of(text, TINY_FILE), TINY_EOS] for text in texts]


def test_dedup_keeps_documents_whose_tokens_differ_and_lists_what_it_drops():
    write_jsonl("in.jsonl", [{"text": "same", "title": title} for title in ("a", "b", "a", "c", "b")])
    run(copy_of("prepare_megatron", ".", ["text = fields['title']"]), "input=in.jsonl", "output_dir=titles")
    assert [ids.tolist() for ids in export("titles", "out", "npy", dedup=True)] == [[*ids_of(t), EOS] for t in "abc"]
    assert np.load("out/corpus.dropped.table")["line"].tolist() == [3, 5]
    assert kept_copies("out") == {("in", 3): ("duplicate", ("in", 1), 1), ("in", 5): ("duplicate", ("in", 2), 1)}


def test_dedup_names_the_first_copy_in_any_memory(monkeypatch):
    generator = random.Random(0)
    texts = [f"Text {min(generator.randrange(200), 100)}" for _ in range(400)]  # one of them 200 times
    prepare("in", texts)
    monkeypatch.setattr(row_order, "ROWS_IN_MEMORY", 16)
    monkeypatch.setattr(row_order, "_READ_ROWS", 7)
    opened = export("in", "out", dedup=True)
    assert [opened.text(number) for number in range(len(opened))] == list(dict.fromkeys(texts))
    firsts = {line: texts.index(text) + 1 for line, text in enumerate(texts, 1)}
    expected = {("in", line): ("duplicate", ("in", first), 1) for line, first in firsts.items() if first != line}
    assert kept_copies("out") == expected


def test_a_script_drops_rows_by_its_own_rule_and_may_hold_out_after_that(made):
    def run_with(output, *steps):
        def build_job(settings):
            return lm.job(lm.finished(str(made / "plain"), lm.TokenizerSettings()), steps, lm.Megatron())

        return lm.run(lm.RunSettings, build_job, output_dir=output, workers=0)

    def long_enough(rows):
        return rows.drop(lambda block: block["length"] < 30, "short")

    run_with("first", lm.hold_out(0.3), long_enough)
    run_with("last", long_enough, lm.hold_out(0.3))
    assert data_of("first") == data_of("last")
    kept = documents_in("last", "megatron") + documents_in("last", "megatron", "val")
    assert sorted(kept) == sorted(ids for ids in documents_in(made / "plain", "megatron") if len(ids) >= 30)
    run_with("shuffled", lm.dedup, lm.shuffle(1))
    run_with("shuffled first", lm.shuffle(1), lm.dedup, lm.near_dedup(1))
    assert documents_in("shuffled first", "megatron") == documents_in("shuffled", "megatron")
    with pytest.raises(UserError, match="No tokens are left to write, of 300 documents; 300 dropped: all"):
        run_with("none", lambda rows: rows.drop(lambda block: block["length"] > 0, "all"))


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


@pytest.mark.slow
def test_both_sides_of_sentences_have_one_name(punkt):
    write_jsonl("in.jsonl", ["One here. Two here.", *(f"Only {number} here." for number in range(30))])
    job("prepare_megatron", "in.jsonl", "in", split_sentences=True)
    export("in", "out", "megatron", val_fraction=0.5)
    assert [path.name for path in Path("out").glob("*/*.idx")] == ["corpus_text_sentence.idx"] * 2


@pytest.mark.slow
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
        lm.open("shard.bin", dtype="uint32")


@pytest.mark.slow
def test_our_outputs_refuse_another_tokenizer_or_separator(made):
    with pytest.raises(UserError, match="carries its own tokenizer"):
        export(made / "plain", "x", "npy", tokenizer="neox")
    with pytest.raises(UserError, match=f"ends its documents with {EOS}"):
        export(made / "plain", "x", "npy", **{"tokenizer.eos_id": 7})
    assert len(export(made / "plain", "x", "npy", tokenizer="gpt2")) == 300


def test_an_eos_that_is_added_may_be_named_by_its_token():
    prepare("bare", ["One.", "Two."], append_eod=False)
    (chosen,) = ids_of("a", TINY_FILE)
    export("bare", "out", "nanogpt", **{"tokenizer.eos_token": "a"})
    expected = [*ids_of("One.", TINY_FILE), chosen, *ids_of("Two.", TINY_FILE), chosen]
    assert np.fromfile("out/train.bin", "<u2").tolist() == expected
    with pytest.raises(UserError, match="NO_SUCH is not in the vocabulary"):
        export("bare", "x", "nanogpt", **{"tokenizer.eos_token": "NO_SUCH"})
    with pytest.raises(UserError, match=r"Leave out tokenizer\.eos_token"):
        export("out", "x", "npy", **{"tokenizer.eos_token": "b"})
    np.save("theirs.npy", np.array(expected, np.uint16))
    with pytest.raises(UserError, match="has no id"):
        export("theirs.npy", "x", "npy", **{"tokenizer.eos_token": "a"})


def test_an_export_names_the_row_of_a_csv_that_a_document_came_from():
    Path("in.csv").write_text('text\n"One\nand a half."\nTwo.\n')
    job("prepare_megatron", "in.csv", "made", **{"tokenizer.path": str(TINY_FILE)})
    opened = export("made", "out")
    (second,) = opened.pick([1])
    assert opened.origin(second.source, second.line).endswith("in.csv, row 3")  # the header is row 1


def test_files_that_do_not_name_their_tokenizer_are_judged_by_how_their_documents_end(made):
    without_eos = GOLDEN / "nemo" / "mmap_noeod_text_document"
    with_eos = GOLDEN / "nemo" / "mmap_text_document"
    with pytest.raises(UserError, match=r"would run together\. Give tokenizer\.eos_id"):
        export(without_eos, "x", "npy")
    assert len(export(with_eos, "npy", "npy")) == len(megatron_documents(with_eos))
    export([made / "plain", with_eos], "same")
    prepare("tiny", made_up_texts(30))
    for name, source in {"a": "tiny", "b": made / "plain"}.items():
        shutil.copytree(source, name, ignore=shutil.ignore_patterns("*.json", "*.table", "*.saved"))
    with pytest.raises(UserError, match="does not name its tokenizer"):
        export([made / "plain", "a"], "x")
    with pytest.raises(UserError, match="seem to differ in tokenizer"):
        export(["a", "b"], "x")


@pytest.mark.slow
def test_a_tokenizer_and_a_manifest_are_loaded_once_for_many_files(made, monkeypatch):
    calls = []

    def note_calls(module, name):
        real = getattr(module, name)

        def noting(*given, **named):
            calls.append((name, given[0]))
            return real(*given, **named)

        monkeypatch.setattr(module, name, noting)

    note_calls(given_tokenizer, "load_tokenizer")
    note_calls(manifest, "load")
    for number in range(9):
        np.save(f"{number}.npy", np.array([number, EOS], np.uint16))
    export("*.npy", "out", "hdf5", tokenizer="gpt2", token_per_file=1)
    assert [name for name, _ in calls].count("load_tokenizer") == 1
    calls.clear()
    export("out/*.h5", "again", "npy")
    assert 1 <= sum(name == "load" and path.parent.name == "out" for name, path in calls) <= 2


def test_an_output_with_splits_exports_as_a_whole(made):
    export(made / "plain", "split", val_fraction=0.2, shuffle=True)
    expected = {side: documents_in("split", "megatron", side) for side in ("train", "val")}
    source = "split"
    for format in ("llmc", "hdf5", "nanogpt"):
        export(source, format, format)
        assert {side: documents_in(format, format, side) for side in expected} == expected
        source = format
    verified("nanogpt")

    export(made / "plain", "larger", val_fraction=0.5)
    for fraction, like in [(0.5, "larger"), (0.01, "split")]:  # what was for validation is never trained on
        export("split", fraction, val_fraction=fraction)
        assert sorted(documents_in(str(fraction), "megatron", "val")) == sorted(documents_in(like, "megatron", "val"))
    export("split/val", "alone")
    assert documents_in("alone", "megatron") == expected["val"]


def test_another_inputs_copies_of_validation_documents_are_not_trained_on(made, monkeypatch):
    export(made / "plain", "split", val_fraction=0.2)
    train, val = (documents_in("split", "megatron", side) for side in ("train", "val"))
    monkeypatch.setattr(row_order, "ROWS_IN_MEMORY", 16)
    export([made / "plain", "split"], "both")
    assert documents_in("both", "megatron", "val") == val
    assert documents_in("both", "megatron") == train * 2
    assert manifest_of("both")["streams"][0]["counts"]["dropped"] == {"copy of a validation document": len(val)}
    assert all(kept == dropped for dropped, (_, kept, _) in kept_copies("both").items())


@pytest.mark.parametrize("twin", ["cleaned before", "without a manifest", "in the same file"])
def test_equal_tokens_are_found_whatever_their_hashes(twin, monkeypatch):
    curly = [f"Text {number} isn\N{RIGHT SINGLE QUOTATION MARK}t long." for number in range(60)]
    straight = [f"Text {number} isn't long." for number in range(60)]
    inputs = ["a", "b"]
    if twin == "in the same file":
        prepare("a", curly + straight, ftfy=True)
        inputs = ["a"]
    elif twin == "cleaned before":
        prepare("a", curly, ftfy=True)
        prepare("b", straight)
    else:
        prepare("a", straight)
        shutil.copytree("a", "b", ignore=shutil.ignore_patterns("*.json", "*.table", "*.saved"))
    expected = sorted([*ids_of(text, TINY_FILE), TINY_EOS] for text in straight)
    monkeypatch.setattr(row_order, "ROWS_IN_MEMORY", 16)
    for dedup in (False, True):
        export(inputs, dedup, val_fraction=0.3, dedup=dedup)
        train, val = (documents_in(str(dedup), "megatron", side) for side in ("train", "val"))
        assert not any(ids in train for ids in val) and all(ids in train + val for ids in expected)
    assert sorted(train + val) == expected
    assert sorted(ids.tolist() for ids in export(inputs, "unsplit", dedup=True)) == expected


BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
WITHOUT_MARKS = {"type": "Split", "pattern": {"Regex": "!"}, "behavior": "Removed", "invert": False}


@pytest.mark.parametrize(
    ("change", "twin"),
    [
        ({"normalizer": {"type": "NFC"}}, "Cafe\N{COMBINING ACUTE ACCENT} {}"),
        ({"pre_tokenizer": BYTE_LEVEL | {"add_prefix_space": True}}, " Café {}"),
        ({"pre_tokenizer": {"type": "Sequence", "pretokenizers": [WITHOUT_MARKS, BYTE_LEVEL]}}, "Café {}!"),
    ],
)
def test_texts_that_the_tokenizer_makes_equal_are_one_document(change, twin):
    Path("lossy.json").write_text(json.dumps(json.loads(TINY_FILE.read_bytes()) | change))
    texts = [pattern.format(number) for pattern in ("Café {}", twin) for number in range(40)]
    prepare("made", texts, **{"tokenizer.path": "lossy.json"})
    documents = documents_in("made", "megatron")
    assert documents[:40] == documents[40:]
    export("made", "out", val_fraction=0.3, dedup=True)
    train, val = (documents_in("out", "megatron", side) for side in ("train", "val"))
    assert sorted(train + val) == sorted(documents[:40])


def test_tokens_are_not_read_to_compare_plain_text_of_a_lossless_tokenizer(made):
    assert not Comparison(lm.finished(str(made / "plain"), lm.TokenizerSettings())).needs_tokens


def test_another_tools_copy_of_a_validation_document_is_found_also_without_its_eos():
    texts = [f"Text {number} is short." for number in range(60)]
    prepare("ours", texts)
    prepare("bare", texts, append_eod=False)
    shutil.copytree("bare", "theirs", ignore=shutil.ignore_patterns("*.json", "*.table", "*.saved"))
    export(["ours", "theirs"], "both", val_fraction=0.3, **{"tokenizer.path": str(TINY_FILE)})
    export("both", "again")  # an export remembers what its hashes were taken of
    assert [source["hash_of"] for source in manifest_of("again")["streams"][0]["sources"]] == ["text", "ids"] * 2
    train, val = (documents_in("both", "megatron", side) for side in ("train", "val"))
    for ids in (ids_of(text, TINY_FILE) for text in texts):
        assert (ids in train or [*ids, TINY_EOS] in train) != (ids in val or [*ids, TINY_EOS] in val)


@pytest.mark.parametrize("keys", [{"val_fraction": 0.3}, {"dedup": True}])
def test_an_older_export_is_refused_if_it_kept_equal_tokens_that_cleaning_made(keys, monkeypatch):
    curly = [f"Text {number} isn\N{RIGHT SINGLE QUOTATION MARK}t long." for number in range(30)]
    prepare("distinct", curly, ftfy=True)
    prepare("twins", curly + [f"Text {number} isn't long." for number in range(30)], ftfy=True)
    for name in ("distinct", "twins"):
        with monkeypatch.context() as patch:
            patch.setattr(Comparison, "needs_tokens", False)  # only hashes were compared
            export(name, f"{name}-out", **keys)
        path = Path(f"{name}-out/corpus.manifest.json")
        path.write_text(json.dumps(json.loads(path.read_text()) | {"rules": 2}))
    export("distinct", "distinct-out", **keys)
    with pytest.raises(UserError, match="twice, or in both splits"):
        export("twins", "twins-out", **keys)


def test_a_moved_input_is_the_same_job_but_one_with_another_mask_is_not(made, caplog):
    caplog.set_level(logging.INFO)
    shutil.copytree(GOLDEN / "megatron", "theirs")
    for number, source in enumerate([str(made / "chat"), "theirs/int32"]):
        export(source, number)
    shutil.copytree(made / "chat", "moved", copy_function=shutil.copy)
    shutil.copytree("theirs", "elsewhere", copy_function=shutil.copy)
    for number, source in enumerate(["moved", "elsewhere/int32"]):
        caplog.clear()
        export(source, number)
        assert "already finished" in caplog.text
    job("prepare_chat", f"{made}/talks.jsonl", "moved", train_on="all", overwrite=True)
    tokens = "corpus_messages_document.bin"
    assert Path("moved", tokens).read_bytes() == (made / "chat" / tokens).read_bytes()
    with pytest.raises(UserError, match="different job"):
        export("moved", 0)
