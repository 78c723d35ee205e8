"""New inputs for a finished output: only those are tokenized, and the result is a fresh run's."""

import gzip
import json
import os
import shutil
from pathlib import Path

import pytest

from archives import shard_of
from crashing import Task
from released.freeze import MADE_IN, commands_of, copy_input
from support import ROOT, TINY, TRACING, copy_of, data_of, made_up_texts, manifest_of, run, traced, write_jsonl

DROPPING = [
    *TRACING,
    "if text.startswith('Text') and len(text) % 5 == 0:",
    "    return lm.Drop(f'reason {len(text) % 3}')",
]


def add_input(name, seed):
    path = write_jsonl(name, [{"text": f"{text}. And so on.", "title": text[:9]} for text in made_up_texts(40, seed)])
    path.write_text(path.read_text() + "{broken\n")


@pytest.mark.parametrize(
    ("script", "options", "is_linked"),
    [
        pytest.param(
            "prepare_megatron",
            ["json_keys=[text,title]", "split_sentences=true", "world_size=2", "-m"],
            False,
            marks=pytest.mark.slow,
        ),
        ("prepare_megatron", ["shards=true"], True),
        pytest.param("preprocess_pile", [], True, marks=pytest.mark.slow),
        ("pre_tokenize_data", ["token_per_file=3000"], False),
    ],
)
def test_new_files_anywhere_in_the_order(script, options, is_linked, request):
    if "split_sentences=true" in options:
        request.getfixturevalue("punkt")
    add_input("corpus/m/b.jsonl", 0)
    add_input("corpus/m/d.jsonl", 1)
    job = copy_of(script, ".", DROPPING), "input=corpus", TINY, "on_bad_record=skip", "batch_bytes=2048", *options
    run(*job, "output_dir=out")
    old = data_of("out")
    inodes = {path.stat().st_ino for path in Path("out").iterdir() if path.suffix in (".bin", ".h5")}
    for seed, name in enumerate(["a.jsonl", "m/c.jsonl", "z/z.jsonl"], 2):  # the inputs' common folder changes too
        add_input(f"corpus/{name}", seed)
    assert "extend=true" in run(*job, "output_dir=out", fails=True) and data_of("out") == old
    run(*job, "output_dir=out", "extend=true", env={"TRACE": "trace"})
    assert {line.split()[1][0] for line in traced("trace")} == set("234")
    run(*job, "output_dir=fresh")
    assert data_of("out") == data_of("fresh") and manifest_of("out")["streams"] == manifest_of("fresh")["streams"]
    assert manifest_of("out")["inputs"] == manifest_of("fresh")["inputs"]
    assert not is_linked or inodes <= {path.stat().st_ino for path in Path("out").iterdir()}


@pytest.mark.slow
def test_the_old_output_stays_whole_and_other_changes_or_damage_are_refused():
    add_input("in/a.jsonl", 0)
    job = "prepare_megatron", "input=in", TINY, "on_bad_record=skip", "extend=true", "workers=0"
    Task(*job, "output_dir=out").succeeds()
    old = data_of(shutil.copytree("out", "damaged"))
    add_input("in/b.jsonl", 1)
    Task(*job, "output_dir=fresh").succeeds()
    assert "append_eod was true" in run(*job, "output_dir=out", "append_eod=false", fails=True)
    with open("damaged/corpus_text_document.bin", "r+b") as file:
        file.write(b"\xff")
    assert "does not match its checksum" in run(*job, "output_dir=damaged", fails=True)
    for at in ("rename .*/plan$", "rename .*/old/"):
        assert Task(*job, "output_dir=out", at=at).wait() == -9
        assert {file: data for file, data in data_of("out").items() if file[0] != "."} == old
    assert Task(*job, "output_dir=out", at="rename out/.*idx").wait() == -9
    Task(*job, "output_dir=out").succeeds()
    assert data_of("out") == data_of("fresh")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["hdf5", "megatron", "retmmap", "npy", "text"])
def test_an_output_of_the_first_release(name):
    release = ROOT / "tests" / "released" / "0.1"
    copy_input(release, Path())
    (manifest,) = shutil.copytree(release / "outputs" / name, Path(name)).glob("*manifest.json")
    manifest.write_text(manifest.read_text().replace(str(MADE_IN), os.getcwd()))
    write_jsonl("input/docs/a2.jsonl", [{"text": "New text.", "title": "New"}])
    Path("input/openwebtext/urlsf_subset00-0_data.xz").write_bytes(shard_of(["New text."]))
    script, *arguments = commands_of(release)[name]
    assert ("Keeping the tokens of 2 inputs" in run(script, *arguments, "extend=true")) == (name != "text")
    run(script, *arguments, "output_dir=fresh")
    assert data_of(name) == {file: data for file, data in data_of("fresh").items() if "dropped" not in file}
    run("inspect_tokens", f"input={name}", "action=verify")


SHARDS = "prepare_megatron", "input=in", TINY, "on_bad_record=skip", "shards=true", "workers=0"


def test_a_damaged_shard_is_named_as_it_is_called_now_with_a_way_out():
    add_input("in/b.jsonl", 0)
    run(*SHARDS, "output_dir=out")
    add_input("in/a.jsonl", 1)  # so the old shard is to become number 1
    with open("out/corpus_00000_text_document.bin", "r+b") as file:
        file.write(b"\xff")
    printed = run(*SHARDS, "output_dir=out", "extend=true", fails=True)
    assert "out/corpus_00000_text_document.bin does not match" in printed and "overwrite=true" in printed
    run(*SHARDS, "output_dir=out", "extend=true", "overwrite=true")
    run(*SHARDS, "output_dir=fresh")
    assert data_of("out") == data_of("fresh")


def test_the_tokens_of_deleted_inputs_are_kept():
    """The new file has the same name as a deleted one, in another folder. The job is killed while it publishes."""
    add_input("in/2023/a.jsonl", 0)
    add_input("in/2023/b.jsonl", 1)
    run(*SHARDS, "output_dir=out")
    add_input("in/2024/a.jsonl", 2)
    run(*SHARDS, "output_dir=fresh")
    shutil.rmtree("in/2023")
    printed = run(*SHARDS, "output_dir=out", fails=True)
    assert "extend=true keeps" in printed and "only copy" in printed
    job = *SHARDS, "output_dir=out", "extend=true"
    assert Task(*job, at="rename out/.*idx").wait() == -9
    run(*job)
    assert data_of("out") == data_of("fresh")
    assert manifest_of("out")["inputs"] == manifest_of("fresh")["inputs"]
    assert "already finished" in run(*job)


@pytest.mark.slow
def test_neither_a_recompressed_input_nor_damage_costs_or_doubles_tokens():
    add_input("in/a.jsonl", 0)
    run(*SHARDS, "output_dir=out")
    old = data_of("out")
    Path("in/a.jsonl.gz").write_bytes(gzip.compress(Path("in/a.jsonl").read_bytes()))
    Path("in/a.jsonl").unlink()
    job = *SHARDS, "output_dir=out", "extend=true", "overwrite=true"
    assert "there twice" in run(*job, fails=True) and data_of("out") == old
    Path("in/a.jsonl.gz").unlink()
    add_input("in/b.jsonl", 1)
    Path("out/corpus.tokenizer.saved").unlink()
    assert "only tokens" in run(*job, fails=True)
    assert Path("out/corpus_00000_text_document.bin").read_bytes() == old["corpus_00000_text_document.bin"]


def test_a_replaced_pair_leaves_no_cache_of_megatrons():
    add_input("in/a.jsonl", 0)
    job = "prepare_megatron", "input=in", TINY, "on_bad_record=skip", "workers=0", "output_dir=out"
    run(*job)
    cache = Path("out/corpus_text_document/cache/GPTDataset_indices")
    cache.mkdir(parents=True)
    add_input("in/b.jsonl", 1)
    run(*job, "extend=true")
    assert not cache.exists()


@pytest.mark.parametrize("at", [pytest.param("rename .*/old/", marks=pytest.mark.slow), "rename out/.*idx"])
def test_the_only_copy_of_tokens_survives_a_kill_while_one_pair_replaces_another(at):
    add_input("in/b.jsonl", 0)
    job = *SHARDS, "shards=false", "extend=true"
    run(*job, "output_dir=out")
    add_input("in/a.jsonl", 1)
    run(*job, "output_dir=fresh")
    Path("in/b.jsonl").unlink()
    assert Task(*job, "output_dir=out", at=at, later=2 if "old" in at else 0).wait() == -9
    add_input("in/c.jsonl", 2)
    assert "only tokens" in run(*job, "output_dir=out", "overwrite=true", fails=True)
    Path("in/c.jsonl").unlink()
    Task(*job, "output_dir=out").succeeds()
    assert data_of("out") == data_of("fresh")


def test_an_output_of_another_version_of_a_library_is_not_extended():
    add_input("in/a.jsonl", 0)
    job = *SHARDS, "normalizer=NFC", "output_dir=out", "extend=true"
    run(*job)
    manifest = manifest_of("out")
    manifest["versions"] = dict.fromkeys(manifest["versions"], "0.1")
    Path("out/corpus.manifest.json").write_text(json.dumps(manifest))
    add_input("in/b.jsonl", 1)
    assert "made with unicode 0.1" in run(*job, fails=True)  # the tokenizer's library, which sorts first, is exempt
    assert "Keeping the tokens" not in run(*job, "overwrite=true")
