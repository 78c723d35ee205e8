"""A tokenizer that is loaded ahead on a guess, and whose merges are never parsed, is still the one that was named."""

import json
import multiprocessing
import threading
from pathlib import Path

import pytest

from lmprep_common import UserError
from lmprep_common.command import likely_tokenizer
from lmprep_common.settings import TokenizerSettings, TokenSettings
from lmprep_common.text import library
from lmprep_common.text.loading import load_tokenizer
from support import GPT2, TINY, TINY_FILE, hub_file


def load(path):
    return load_tokenizer(TokenizerSettings(path=str(path)), engine="reference")


def write_with_swapped_ids(path):
    spec = json.loads(TINY_FILE.read_text())
    vocabulary = spec["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    Path(path).write_text(json.dumps(spec))
    return vocabulary


@pytest.fixture
def loads(monkeypatch):
    """For each load into the library, whether the main thread did it."""
    seen, real = [], library._load
    main = threading.main_thread()
    monkeypatch.setattr(library, "_load", lambda data: seen.append(threading.current_thread() is main) or real(data))
    return seen


def test_a_right_guess_is_loaded_once_and_a_wrong_one_is_never_used(loads):
    vocabulary = write_with_swapped_ids("swapped.json")
    library.preload_library(Path("swapped.json").read_bytes())
    assert load("swapped.json").encode("a").tolist() == [vocabulary["a"]] and loads == [False]
    library.preload_library(TINY_FILE.read_bytes())
    assert load("swapped.json").encode("a").tolist() == [vocabulary["a"]] and loads == [False, False, True]


def test_the_error_of_a_preload_reaches_only_the_job_that_names_that_file():
    Path("bad.json").write_text('{"model": {"type": "Nonsense", "vocab": {}}}')
    library.preload_library(Path("bad.json").read_bytes())
    with pytest.raises(UserError, match=r"The tokenizer bad\.json does not load"):
        load("bad.json")
    library.preload_library(Path("bad.json").read_bytes())
    assert load(TINY_FILE).vocab_size == 300


def test_a_process_that_is_forked_during_a_preload_can_load_the_same_file(monkeypatch):
    real = library._load
    monkeypatch.setattr(library, "_load", lambda data: threading.Event().wait(0.1) or real(data))
    library.preload_library(TINY_FILE.read_bytes())
    child = multiprocessing.get_context("fork").Process(target=load, args=(TINY_FILE,), daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_the_guess_follows_the_command_line_and_never_fails(monkeypatch):
    def guessed(*words):
        contents = []
        monkeypatch.setattr(likely_tokenizer, "CAN_PRELOAD", True)
        monkeypatch.setattr(likely_tokenizer, "preload_library", contents.append)
        likely_tokenizer.preload_likely_tokenizer(TokenSettings, words)
        return contents

    gpt2 = Path(hub_file(GPT2)).read_bytes()
    assert guessed() == guessed("tokenizer=gpt2") == guessed(f"tokenizer.path={GPT2}") == [gpt2]
    assert guessed(TINY) == guessed("tokenizer=bert", TINY) == [TINY_FILE.read_bytes()]
    for word in (
        "tokenizer=absent",
        "tokenizer.path=absent.json",
        "tokenizer.path=~no-user/x",
        "experiment=wiki_zh",
    ):
        assert guessed(word) == []
    assert guessed("--help") == []


def test_a_changed_file_is_saved_alike_however_its_merges_are_spelled():
    spec = json.loads(TINY_FILE.read_text())
    spec["model"]["dropout"] = 0.1
    Path("escaped.json").write_text(json.dumps(spec, indent=2))
    assert "\\u" in json.dumps(spec["model"]["merges"])
    spec["model"]["dropout"] = None
    assert load("escaped.json").saved == json.dumps(spec, separators=(",", ":"), ensure_ascii=False).encode()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"model": {"vocab": {}, "merges": [}}', "is not valid JSON"),
        (b'{"model": {"vocab": {"\xff": 0}}}', "is not valid JSON"),
        (b'{"\xff": 0}', "is not valid JSON"),
        (b'{"model": 7, "a": 8}', r"is not a tokenizer\.json"),
        (b'{"a": 8}', r"is not a tokenizer\.json"),
    ],
)
def test_other_json_is_refused(content, message):
    Path("other.json").write_bytes(content)
    with pytest.raises(UserError, match=message):
        load("other.json")
