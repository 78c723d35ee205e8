import shutil
from pathlib import Path

import ftfy
import numpy as np
import pytest
from export.helpers import verified

from support import (
    DOCS,
    EOS,
    GOLDEN,
    TINY,
    data_of,
    documents_in,
    ids_of,
    made_up_texts,
    manifest_of,
    pieces,
    run,
    texts_of,
    write_jsonl,
)

SCRIPT = "export_tokens"
FORMATS = ["megatron", "hdf5", "npy", "nanogpt", "llmc"]
OWN_FORMATS = {"preprocess_pile": "hdf5", "prepare_megatron": "megatron", "pre_tokenize_data": "npy"}
pytestmark = pytest.mark.xdist_group("export")


@pytest.mark.parametrize(
    "script",
    [
        "prepare_megatron",
        pytest.param("preprocess_pile", marks=pytest.mark.slow),
        pytest.param("pre_tokenize_data", marks=pytest.mark.slow),
    ],
)
def test_every_output_exports_to_every_format(prepared, script):
    source = prepared.folder / script
    expected = documents_in(source, OWN_FORMATS[script])
    assert sorted(expected) == sorted(prepared.documents)
    keys = f"format={','.join(FORMATS)}", "output_dir=${format}", "token_per_file=5000"
    printed = run(SCRIPT, f"input={source}", *keys, "-m")
    for format in FORMATS:
        assert (f"no effect: format={format}" in printed) == (format in ("megatron", "nanogpt"))
        assert documents_in(format, format) == expected
    assert len(list(Path("llmc").glob("*.bin"))) == -(-sum(map(len, expected)) // 5000)
    if script == "prepare_megatron":
        for format in FORMATS:
            found = verified(format)
            assert not found.unchecked and any(line.startswith("300 documents, tokenized") for line in found.passed)
    run(SCRIPT, "input=llmc", "format=megatron", "output_dir=back")
    assert documents_in("back", "megatron") == expected


@pytest.mark.slow
def test_split_follows_the_source_text_under_any_tokenizer_and_order():
    texts = made_up_texts(400)
    write_jsonl("a.jsonl", texts + texts[:200])
    write_jsonl("b.jsonl", texts[::-1])
    run("prepare_megatron", "input=a.jsonl", "output_dir=a")
    run("pre_tokenize_data", "input=b.jsonl", "output_dir=b", "tokenizer=xlmr")
    run(SCRIPT, "input=a", "format=megatron", "output_dir=a2", "val_fraction=0.25", "shuffle=true")
    run(SCRIPT, "input=b", "format=llmc", "output_dir=b2", "val_fraction=0.25")
    xlmr = pieces("FacebookAI/xlm-roberta-base", "sentencepiece.bpe.model")
    train, val, other_val = (
        documents_in("a2", "megatron"),
        documents_in("a2", "megatron", "val"),
        documents_in("b2", "llmc", "val", 2),
    )
    held_out = [text for text in texts if [*ids_of(text), EOS] in val]
    assert 70 < len(held_out) < 130 and not any(document in train for document in val)
    assert sorted(train + val) == sorted([*ids_of(text), EOS] for text in texts + texts[:200])
    assert sorted(other_val) == sorted([*xlmr.encode(text), 2] for text in held_out)

    assert "different tokenizers" in run(SCRIPT, "input=[a,b]", "format=npy", "output_dir=x", fails=True)
    assert "too narrow" in run(SCRIPT, "input=b", "format=nanogpt", "output_dir=x", fails=True)
    run("prepare_megatron", f"input={DOCS}", TINY, "special_tokens=text", "json_keys=[text,title]", "output_dir=keys")
    assert "Name one" in run(SCRIPT, "input=keys", "format=npy", "output_dir=x", fails=True)
    assert "holds an input" in run(SCRIPT, "input=a", "format=megatron", "output_dir=a", "overwrite=true", fails=True)
    assert not Path("x").exists()


@pytest.mark.slow
def test_files_named_one_by_one_stay_one_output_and_none_is_overwritten_or_doubled(prepared):
    source, options = prepared.folder / "preprocess_pile", ["format=hdf5", "val_fraction=0.3", "token_per_file=5000"]
    run(SCRIPT, f"input={source}", *options, "output_dir=folder")
    run(SCRIPT, f"input={source}/*.h5", *options, "output_dir=glob")
    assert data_of("glob") == data_of("folder")
    assert "only a part" in run(SCRIPT, f"input={source}/00-00.h5", *options, "output_dir=x", fails=True)
    for side in ("train", "val"):
        arguments = ["input=glob/train", "format=hdf5", f"output_dir=glob/{side}", "overwrite=true"]
        assert "part of one" in run(SCRIPT, *arguments, fails=True)
    shutil.copytree(source, "theirs", ignore=lambda _, names: [name for name in names if not name.endswith(".h5")])
    assert "overlap" in run(SCRIPT, "input=[theirs,theirs/00-00.h5]", "format=npy", "tokenizer=gpt2", fails=True)


@pytest.mark.slow
def test_dedup_budget_and_shuffle(prepared):
    both = f"input=[{prepared.folder}/preprocess_pile,{prepared.folder}/pre_tokenize_data]"
    run(SCRIPT, both, "format=npy", "dedup=true", "output_dir=dedup")
    first_input = documents_in(prepared.folder / "pre_tokenize_data", "npy")
    assert documents_in("dedup", "npy") == first_input
    assert manifest_of("dedup")["streams"][0]["counts"]["dropped"] == {"duplicate": 300}

    source = f"input={prepared.folder}/preprocess_pile"
    run(SCRIPT, source, "format=npy", "max_tokens=4e3", "output_dir=budget")
    numbers = [prepared.documents.index(document) for document in documents_in("budget", "npy")]
    assert 4000 - max(map(len, prepared.documents)) < sum(len(prepared.documents[n]) for n in numbers) <= 4000
    assert numbers == sorted(set(numbers)) and numbers[0] < 50 and numbers[-1] > 250

    run(SCRIPT, source, "format=nanogpt", "shuffle=true", "random_seed=0,1", "output_dir=${random_seed}", "-m")
    orders = [[prepared.documents.index(document) for document in documents_in(seed, "nanogpt")] for seed in "01"]
    assert sorted(orders[0]) == sorted(orders[1]) == list(range(300))
    assert np.abs(np.corrcoef([*orders, range(300)]) - np.eye(3)).max() < 0.2
    assert "random_seed was 0, is 1" in run(
        SCRIPT, source, "format=nanogpt", "shuffle=true", "random_seed=1", "output_dir=0", fails=True
    )


@pytest.mark.parametrize(
    ("pairs", "golden"),
    [
        (["nemo/mmap_split_text_sentence", "nemo/mmap_title_document"], "merged"),
        (["megatron/empty_docs_kept"], "empty_docs_kept"),
        (["megatron/int32"], "int32"),
    ],
)
def test_merging_other_tools_pairs(pairs, golden):
    Path("in").mkdir()
    for name in (pair + ending for pair in pairs for ending in (".bin", ".idx")):
        shutil.copy(GOLDEN / name, "in")
    run(SCRIPT, "input=in", "format=megatron", "output_dir=out")
    for ending in (".bin", ".idx"):
        (written,) = Path("out").glob(f"*{ending}")
        assert written.read_bytes() == (GOLDEN / "megatron" / f"{golden}{ending}").read_bytes()
    run("inspect_tokens", "input=out", "action=verify")


@pytest.mark.slow
def test_a_missing_eos_is_added_and_other_tools_hdf5_is_cut_at_its_eos():
    expected = [[*ids_of(text), EOS] for text in texts_of(DOCS) if text]
    run("prepare_megatron", f"input={DOCS}", "append_eod=false", "special_tokens=match", "output_dir=ours")
    theirs = [f"input={GOLDEN}/nemo/mmap_noeod_text_document", "format=llmc", "output_dir=b"]
    assert "tokenizer.eos_id" in run(SCRIPT, *theirs, fails=True)
    run(SCRIPT, *theirs, "tokenizer.eos_id=50256")
    run(SCRIPT, "input=ours", "format=nanogpt", "output_dir=a")
    joined = [token for document in expected for token in document]
    for folder, format in [("a", "nanogpt"), ("b", "llmc")]:
        assert [token for document in documents_in(folder, format) for token in document] == joined
    run("inspect_tokens", "input=[a,b]", "action=verify")
    run(SCRIPT, f"input={GOLDEN}/cerebras/h5_ftfy_nfc", "tokenizer=gpt2", "format=megatron", "output_dir=c")
    pieces_of_text = [piece for text in texts_of(DOCS) for piece in ftfy.fix_text(text).split("<|endoftext|>")]
    assert documents_in("c", "megatron") == [[*ids_of(piece), EOS] for piece in pieces_of_text]


def test_a_damaged_input_gets_no_new_checksums(prepared):
    shutil.copytree(prepared.folder / "prepare_megatron", "in")
    with open("in/corpus_text_document.bin", "r+b") as file:
        file.write(b"\1")
    assert "corpus_text_document.bin does not match" in run(
        SCRIPT, "input=in", "format=npy", "output_dir=o", fails=True
    )
    assert not list(Path("o").iterdir())
