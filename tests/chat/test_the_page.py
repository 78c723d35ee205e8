"""The commands and snippets of docs/prepare_chat.md work as they are written."""

import shlex
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
from chat.talking import talk

from support import copy_of, run, snippet, snippets, write_jsonl

PAGE = "docs/prepare_chat.md"
END_OF_TURN = 2


def test_two_commands_take_mixed_sets_to_packed_parquet_with_a_split(small):
    pairs = [(f"Question {number}", f"Reply {number}") for number in range(200)]
    write_jsonl("my/sets/chats.jsonl", [talk(*pair) for pair in pairs[:120]])
    write_jsonl("my/sets/dpo.jsonl", [{"prompt": q, "chosen": reply, "rejected": "No"} for q, reply in pairs[60:]])
    table = pa.Table.from_pylist([{"instruction": q, "input": "", "output": reply} for q, reply in pairs[::2]])
    pyarrow.parquet.write_table(table, "my/sets/alpaca.parquet")

    (commands,) = (block for block in snippets(PAGE, "sh") if "my/sets" in block)
    prepare, export = (shlex.split(line)[2:] for line in commands.splitlines())
    run("prepare_chat", *prepare, f"tokenizer.path={small}", "workers=0")
    run("export_tokens", *export, "workers=0")

    sides = {"train": [], "val": []}
    for side, conversations in sides.items():
        for row in pyarrow.parquet.read_table(f"sft/{side}").to_pylist():
            assert len(row["input_ids"]) <= 4096
            assert row["labels"].count(END_OF_TURN) == len(row["seq_lengths"])
            conversations += map(tuple, np.split(row["input_ids"], np.cumsum(row["seq_lengths"])[:-1]))
    assert sides["val"]
    assert len(sides["train"] + sides["val"]) == len({*sides["train"], *sides["val"]}) == 200


def test_the_copy(small):
    answers = [{"body": "R"}, None, {"body": "As an AI, no."}]
    write_jsonl("in.jsonl", [{"title": "T", "body": "B", "accepted": answer} for answer in answers])
    functions = snippet(PAGE, "def process_document") + snippet(PAGE, "def no_refusals")
    changes = {"def build_job": f"{functions}\ndef build_job", "roles=settings.roles,": "filter_by=no_refusals,"}
    script = copy_of("prepare_chat", Path(), replace=changes)
    printed = run(script, "input=in.jsonl", f"tokenizer.path={small}", "dry_run=true", "workers=0")
    assert r"user:T\n\nB<|im_end|>\nassistant:«R<|im_end|>»" in printed
    assert "1 dropped: no accepted answer" in printed and "1 dropped: refusal" in printed
