"""Outputs that were made before a record's layout was read as it is today."""

import json
from pathlib import Path

import numpy as np
import pytest
from chat.talking import talk

from support import manifest_of, run, write_jsonl


def make_as_earlier(small, change):
    """Only the recipe tells the rules, so an output with other tokens stands for one that they misread."""
    write_jsonl("in.jsonl", [talk("Q", "R"), talk("A", "B")])
    command = "prepare_chat", "input=in.jsonl", f"tokenizer.path={small}", "output_dir=out", "workers=0"
    run(*command)
    manifest = manifest_of("out")
    del manifest["recipes"][0]["chat"]["rules"]
    Path("out/corpus.manifest.json").write_text(json.dumps(manifest))
    if change:
        stored = np.memmap(f"out/corpus_messages_document.{change}", np.uint8, "r+")
        stored[-4] ^= 1
        stored.flush()
    return command


def test_one_whose_tokens_would_not_change_stays_finished(small):
    assert "already finished" in run(*make_as_earlier(small, None))


@pytest.mark.parametrize(("change", "cause"), [("bin", "other tokens"), ("mask", "another mask")])
def test_one_whose_tokens_would_change_is_refused(small, change, cause):
    printed = run(*make_as_earlier(small, change), fails=True)
    assert "earlier rules" in printed and cause in printed
