"""Outputs that were made before a record's layout was read as it is today."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from chat.talking import talk

from released.freeze import MADE_IN, copy_input
from support import ROOT, manifest_of, megatron_documents, run, write_jsonl


def make_as_earlier(small, change):
    """Only the manifest tells the rules, so an output with other tokens stands for one that they misread."""
    write_jsonl("in.jsonl", [talk("Q", "R"), talk("A", "B")])
    command = "prepare_chat", "input=in.jsonl", f"tokenizer.path={small}", "output_dir=out", "workers=0"
    run(*command)
    manifest = manifest_of("out")
    manifest["rules"] = 2
    manifest["recipes"][0]["has_older_chat_rules"] = True
    Path("out/corpus.manifest.json").write_text(json.dumps(manifest))
    if change:
        stored = np.memmap(f"out/corpus_messages_document.{change}", np.uint8, "r+")
        stored[-4] ^= 1
        stored.flush()
    return command


def test_one_whose_tokens_would_not_change_stays_finished(small):
    command = make_as_earlier(small, None)
    first = run(*command)
    second = run(*command)
    assert "already finished" in first and "already finished" in second
    assert "Checking that" in first and "Checking that" not in second
    assert "Checking that" in run(*command, "special_tokens=match", "ignore_keys=[notes]")


@pytest.mark.parametrize(("change", "cause"), [("bin", "other tokens"), ("mask", "another mask")])
def test_one_whose_tokens_would_change_is_refused(small, change, cause):
    printed = run(*make_as_earlier(small, change), fails=True)
    assert "earlier rules" in printed and cause in printed


def test_overwrite_makes_it_anew(small):
    command = make_as_earlier(small, "mask")
    assert "Finished" in run(*command, "overwrite=true")
    assert "tokenized again" in run("inspect_tokens", "input=out", "action=verify", "workers=0")


@pytest.mark.slow
def test_a_released_output_extends_verifies_and_merges_without_a_leak():
    release = ROOT / "tests" / "released" / "0.2"
    copy_input(release, Path())
    manifest = shutil.copytree(release / "outputs" / "chat", Path("old")) / "corpus.manifest.json"
    manifest.write_text(manifest.read_text("utf-8").replace(str(MADE_IN), str(Path.cwd())), "utf-8")
    keys = "input=input/chats", "tokenizer.path=input/instruct", "workers=0"
    before = megatron_documents("old/corpus_messages_document")
    write_jsonl("input/chats/z.jsonl", [{"instruction": "Q", "output": "R"}])
    run("prepare_chat", *keys, "output_dir=old", "extend=true")
    run("prepare_chat", *keys, "output_dir=new")
    assert megatron_documents("old/corpus_messages_document")[:-1] == before
    assert "8 documents, tokenized again" in run("inspect_tokens", "input=old", "action=verify", "workers=0")

    run("export_tokens", "input=[old,new]", "format=megatron", "val_fraction=0.5", "output_dir=both", "workers=0")
    train, val = (
        megatron_documents(next(Path("both", side).glob("*.idx")).with_suffix("")) for side in ("train", "val")
    )
    everything = megatron_documents("new/corpus_messages_document")
    assert set(map(tuple, train + val)) == set(map(tuple, everything))  # Copies of val's may be dropped from train.
    assert train and val and not [ids for ids in val if ids in train]
    dropped = manifest_of("both")["streams"][0]["counts"]["dropped"]
    assert len(train + val) + dropped.get("copy of a validation document", 0) == 16
