import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from support import DOCS, GOLDEN, copy_of, documents_in, ids_of, made_up_texts, manifest_of, run, write_jsonl

SCRIPT = "inspect_tokens"
pytestmark = pytest.mark.xdist_group("inspect")


def problems_in(*arguments):
    printed = run(SCRIPT, *arguments, "action=verify", "json=true", fails=True)
    return json.JSONDecoder().raw_decode(printed)[0]["problems"]


@pytest.fixture(scope="module")
def outputs(prepared):
    """A folder for each format: three as the scripts write them, and two shuffled exports."""
    options = ["format=nanogpt,llmc", "shuffle=true", "val_fraction=0.3", "token_per_file=5000", "output_dir=${format}"]
    run("export_tokens", "input=prepare_megatron", *options, "-m", cwd=prepared.folder)
    names = {"hdf5": "preprocess_pile", "megatron": "prepare_megatron", "npy": "pre_tokenize_data"}
    return {format: prepared.folder / names.get(format, format) for format in [*names, "nanogpt", "llmc"]}


def test_summary(outputs, prepared):
    facts = json.loads(run(SCRIPT, f"input={outputs['megatron']}", "json=true"))
    assert (facts["documents"], facts["tokens"]) == (300, sum(map(len, prepared.documents)))
    assert (facts["state"], facts["dtype"], facts["markers"]["after"]) == ("finished", "uint16", [50256])
    assert facts["trainer"] == f"--data-path {outputs['megatron']}/corpus_text_document"
    assert re.search(r"documents +37\n", run(SCRIPT, f"input={GOLDEN}/megatron/merged"))
    assert not list(Path().iterdir())


def test_summary_of_an_unfinished_job_gives_the_command_that_finishes_it():
    for name in "ab":
        write_jsonl(f"my in/{name}.jsonl", [name])
    run("preprocess_pile", "input=my in", "output_dir=out", "rank=0", "world_size=2")
    facts = json.loads(run(SCRIPT, "input=out", "json=true"))
    assert (facts["state"], facts["missing"], facts["done"][:5]) == ("unfinished", ["b.jsonl"], "50.0%")
    assert "not finished" in run(SCRIPT, "input=out", "action=verify", fails=True)
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    subprocess.run(facts["finish"], shell=True, check=True, cwd="/", env=os.environ | {"PATH": path})
    assert manifest_of("out")["streams"][0]["counts"]["written"] == 2


def flip(first, second):
    data = bytearray(first.read_bytes())
    data[-7] ^= 1
    first.write_bytes(data)


def cut(first, second):
    os.truncate(first, first.stat().st_size - 2)


def remove(first, second):
    first.unlink()


def swap(first, second):
    first.rename("aside")
    second.rename(first)
    Path("aside").rename(second)


def test_verify_catches_every_damage_to_every_format(outputs):
    printed = run(SCRIPT, f"input=[{','.join(map(str, outputs.values()))}]", "action=verify")
    assert "not checked" not in printed and printed.count("tokenized again") == 7
    damaged = []
    for format, folder in outputs.items():
        streams = manifest_of(folder)["streams"]
        first, second, *_ = [name for stream in streams for name in stream["files"]]
        for damage in (flip, cut, remove, swap):
            for number, name in enumerate([first, second, streams[0]["table"]]):
                copy = shutil.copytree(folder, Path("copies", f"{format}-{damage.__name__}-{number}").absolute())
                damage(copy / name, copy / (first if number else second))
                damaged.append(str(copy / name))
    problems = problems_in("input=copies/*")
    assert [path for path in damaged if not any(problem.startswith(path) for problem in problems)] == []


def test_verify_catches_a_changed_source_of_the_same_size_and_time(outputs, prepared):
    source = prepared.folder / "in" / "b.jsonl"
    original = source.read_bytes()
    try:
        source.write_bytes(original.replace(b"Text 0-200 ", b"Test 0-200 "))
        os.utime(source, (0, 0))
        problems = problems_in(f"input=[{','.join(map(str, outputs.values()))}]", "samples=0")
        assert problems == [f"{source} has changed since it was tokenized"] * 5
        source.unlink()
        assert re.search("not checked .*b.jsonl", run(SCRIPT, f"input={outputs['hdf5']}", "action=verify"))
    finally:
        source.write_bytes(original)
        os.utime(source, (0, 0))


def test_verify_catches_wrong_tokens_under_right_checksums_and_runs_no_script():
    faults = {
        "ids": ("tokenizer.encode(text)", "tokenizer.encode(text)[::-1]", "document 0 is not"),
        "markers": ("markers.around(tokenizer.encode(text))", "tokenizer.encode(text)", "lacks its markers"),
        "range": ("tokenizer.encode(text)", "tokenizer.encode(text) + 10000", "outside the vocabulary"),
    }
    write_jsonl("in.jsonl", ["Collider gazed informants", "second text"])
    for name, (old, new, _) in faults.items():
        run(copy_of("preprocess_pile", name, replace={old: new}), "input=in.jsonl", f"output_dir=out/{name}")
    problems = problems_in("input=out/*")
    for name, (_, _, message) in faults.items():
        assert any(f"out/{name}/" in problem and message in problem for problem in problems)
    editor = copy_of("preprocess_pile", "editor", ["Path('ran').touch()", "text = text.upper()"])
    run(editor, "input=in.jsonl", "output_dir=edited")
    Path("ran").unlink()
    assert re.search("not checked .*edits texts", run(SCRIPT, "input=edited", "action=verify"))
    assert not Path("ran").exists()


def test_verify_follows_sentences_padding_lines_and_text(punkt):
    options = ["split_sentences=true", "ftfy=true", "json_keys=[text,title]", "need_pad_id=true"]
    run(
        "prepare_megatron",
        f"input={DOCS}",
        *options,
        "dataset_impl=lazy,retmmap",
        "output_dir=out/${dataset_impl}",
        "-m",
    )
    Path("in.txt").write_text("same\n same \n\nsame")
    run("pre_tokenize_data", "input=in.txt", "tokenizer=roberta", "add_bos_token=true", "output_dir=out/lines")
    run("prepare_openwebtext", "shuffle=true", "output_dir=out/text")
    assert run(SCRIPT, "input=out/*", "action=verify").count("tokenized again") == 5


def test_verify_of_other_tools_files_says_what_it_can():
    assert "not checked  checksums" in run(SCRIPT, f"input={GOLDEN}/nemo/*_text_document.idx", "action=verify")
    for name in ("offset", "cut"):
        Path(name).mkdir()
        for ending in ("bin", "idx"):
            shutil.copy(GOLDEN / "nemo" / f"mmap_text_document.{ending}", f"{name}/x.{ending}")
    with open("offset/x.idx", "r+b") as index:
        index.seek(34 + 4 * 19 + 8)
        index.write(b"\1")
    os.truncate("cut/x.bin", 100)
    np.save("wrapped.npy", np.array([5, 40_000]).astype(np.int16))
    problems = "\n".join(problems_in("input=[offset,cut,wrapped.npy]"))
    assert all(text in problems for text in ("offset/x.idx has offsets", "cut/x.bin has 50", "wrapped.npy holds"))


@pytest.mark.parametrize("format", ["hdf5", "megatron", "npy", "nanogpt", "llmc"])
def test_show_names_the_source_line_of_a_token(outputs, prepared, format):
    shutil.copytree(outputs[format], "moved")
    documents = documents_in("moved", format)
    path = {"nanogpt": "moved/train.bin", "llmc": "moved/corpus_train"}.get(format, "moved")
    start = sum(map(len, documents[:170]))
    for offset, number in [(start, 170), (start - 1, 169)]:
        answer = run(SCRIPT, f"input={path}", "action=show", f"token={offset}").splitlines()[0]
        assert f"document {number} " in answer and answer.endswith(prepared.lines[tuple(documents[number])])


def test_show_decodes_and_disarms_control_characters():
    texts = ["red \x1b[31m \x9b2J \r \u202e 中文\n└ fake", *made_up_texts(3)]
    write_jsonl("in/odd\x1b.jsonl", texts)
    run("prepare_megatron", "input=in", "output_dir=out")
    printed = run(SCRIPT, "input=out", "action=show", "document=0")
    assert "│ red \\x1b[31m \\x9b2J \\r \\u202e 中文\n│ └ fake<|endoftext|>\n└" in printed and "\x1b" not in printed
    assert run(SCRIPT, "input=out", "action=show", "count=2").count("┌ document") == 2
    assert "no token 99999" in run(SCRIPT, "input=out", "action=show", "token=99999", fails=True)
    np.save("theirs.npy", ids_of("one two three"))
    assert "one⟦ two⟧ three" in run(SCRIPT, "input=theirs.npy", "tokenizer=gpt2", "action=show", "token=1")
