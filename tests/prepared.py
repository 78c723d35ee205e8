import os
from dataclasses import dataclass
from pathlib import Path

import pytest

from support import EOS, ids_of, made_up_texts, run, write_jsonl


@dataclass
class Prepared:
    folder: Path  # holds in/, and an output for each tokenizing script
    lines: dict  # each document's ids, as a tuple: its file and line
    documents: list


@pytest.fixture(scope="session")
def prepared(tmp_path_factory):
    """For tests that only read. They share a process through their xdist group."""
    folder = tmp_path_factory.mktemp("prepared")
    texts, lines = made_up_texts(300), {}
    for name, some in [("a.jsonl", texts[:120]), ("b.jsonl", texts[120:])]:
        path = write_jsonl(folder / "in" / name, some)
        path.write_bytes(b"\n" + path.read_bytes())  # so that a line is not a document's number
        os.utime(path, (0, 0))
        lines |= {(*ids_of(text), EOS): f"{path}, line {line}" for line, text in enumerate(some, 2)}
    for script in ("preprocess_pile", "prepare_megatron", "pre_tokenize_data"):
        slices = ["token_per_file=9000"] * (script == "pre_tokenize_data")
        run(script, "input=in", f"output_dir={script}", "tokenizer=gpt2", "batch_bytes=4096", *slices, cwd=folder)
    return Prepared(folder, lines, [list(ids) for ids in lines])
