"""Outputs of an earlier release that its frozen ones do not cover. Each is made today, and given an older record."""

import json
import lzma
import zipfile
from pathlib import Path

import pytest

from archives import tar_of
from support import TINY, manifest_of, run

JOB = "prepare_megatron", "input=in.zip", "output_dir=out", TINY, "workers=0"


def make_from_archive(names, input_format="jsonl"):
    """Release 0.2 read every member of an archive, in the format that its name gave."""
    with zipfile.ZipFile("in.zip", "w") as archive:
        for name in names:
            archive.writestr(name, json.dumps({"text": name}) + "\n")
    run(*JOB, f"input_format={input_format}")
    manifest = manifest_of("out") | {"rules": 2}
    manifest["settings"]["input_format"] = "auto"
    manifest["inputs"][0]["format"] = "zip:auto"
    Path("out/corpus.manifest.json").write_text(json.dumps(manifest))


def test_one_of_an_archive_that_is_still_read_stays_finished():
    make_from_archive(["a.jsonl", "b.jsonl"])
    assert "already finished" in run(*JOB)


def test_one_of_an_archive_with_train_and_test_is_refused_with_the_key_that_keeps_it():
    make_from_archive(["train.jsonl", "test.jsonl"])
    printed = run(*JOB, fails=True)
    assert "test.jsonl" in printed and "input_format=jsonl" in printed
    assert "already finished" in run(*JOB, "input_format=jsonl")
    assert "test.jsonl" in run(*JOB, fails=True)


@pytest.mark.parametrize("input_format", ["lines", "whole"])
def test_a_key_that_reads_the_members_otherwise_does_not_keep_it(input_format):
    make_from_archive(["a.jsonl", "unnamed"])
    assert f"did not read every member of {Path.cwd()}/in.zip" in run(*JOB, f"input_format={input_format}", fails=True)


@pytest.mark.parametrize("input_format", ["auto", "whole"])
@pytest.mark.parametrize(
    ("saved", "ftfy", "is_kept"),
    [("a\r\nb", False, False), ("\ufeffa", False, False), ("\ufeffa\r\nb", True, True), ("a\nb", False, True)],
)
def test_one_of_an_archive_is_refused_if_a_bom_or_cr_became_tokens(saved, ftfy, is_kept, input_format):
    with zipfile.ZipFile("in.zip", "w") as archive:
        archive.writestr("a.txt", saved)
    job = *JOB, f"ftfy={ftfy}", f"input_format={input_format}"
    run(*job)
    Path("out/corpus.manifest.json").write_text(json.dumps(manifest_of("out") | {"rules": 2}))
    expected = "already finished" if is_kept else "the BOM or the carriage returns of a.txt"
    assert expected in run(*job, fails=not is_kept)


def make_as_shard(name, members, script, *keys):
    """Release 0.2 read every tar as a shard is read today. Gives the job's command and the path of its manifest."""
    Path("x_data.xz").write_bytes(lzma.compress(tar_of(members)))
    run(script, "input=x_data.xz", "output_dir=out", "workers=0", *keys)
    Path("x_data.xz").rename(name)
    (path,) = Path("out").glob("*manifest.json")
    path.write_text(json.dumps(manifest_of("out") | {"rules": 2}).replace("x_data.xz", name))
    return (script, f"input={name}", "output_dir=out", "workers=0", *keys), path


@pytest.mark.parametrize(("names", "is_kept"), [(["a.txt", "b.txt"], True), (["train.txt", "test.txt"], False)])
def test_one_of_a_renamed_shard_gets_the_checks_of_an_archive_but_keeps_its_carriage_returns(names, is_kept):
    job, _ = make_as_shard("renamed.xz", dict.fromkeys(names, b"a\rb"), "prepare_openwebtext")
    assert ("already finished" if is_kept else "held-out") in run(*job, fails=not is_kept)


def test_one_that_holds_a_bom_and_carriage_returns_is_verified_as_it_was_read():
    _, path = make_as_shard("in.tar.xz", {"a.txt": "\ufeffa\r\nb".encode()}, "prepare_megatron", TINY)
    verify = "inspect_tokens", "input=out", "action=verify"
    assert "has changed since it was tokenized" in run(*verify, fails=True)
    manifest = manifest_of("out")
    del manifest["kind"]  # by which an older manifest is known as it is loaded
    path.write_text(json.dumps(manifest))
    assert "1 documents, tokenized again" in run(*verify)
