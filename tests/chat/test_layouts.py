"""Every layout gives the tokens of the same conversation as tidy `messages`."""

import json
import re
import shlex
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet
import pytest
from chat.talking import shown, talk

from lmprep_common.chat.records import RecordReader
from support import megatron_documents, run, write_jsonl


def turns(*texts):
    return talk(*texts)["messages"]


def sharegpt(*pairs):
    return {"conversations": [{"from": speaker, "value": value} for speaker, value in pairs]}


def weighted(weight):
    record = talk("A", "B", "Q", "R")
    record["messages"][1]["weight"] = weight
    return record


def marked(**fields):
    record = talk("A", "B", "Q", "R")
    record["messages"][1] |= fields
    return record


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


ONE = "user:Q<|im_end|>\nassistant:«R<|im_end|>»\n"
JOINED = ONE.replace("Q", "Q\nI")
SYSTEM = "system:S<|im_end|>\n"
TWO = "user:A<|im_end|>\nassistant:«B<|im_end|>»\n" + ONE
MASKED = "user:A<|im_end|>\nassistant:B<|im_end|>\n" + ONE
HH = "\n\nHuman: A\n\nAssistant: B\n\nHuman: Q\n\nAssistant: "
LAYOUTS = {
    "messages": (talk("A", "B", "Q", "R"), TWO),
    "parts": (talk(parts("Q", "\nI"), parts("R")), JOINED),
    "weight": (weighted(0), MASKED),
    "weight-as-text": (weighted("0"), MASKED),
    "sharegpt": (
        sharegpt(("system", "S"), (" Human ", "A"), ("chatgpt", "B"), ("user", "Q"), ("bing", "R")),
        SYSTEM + TWO,
    ),
    "wildchat": ({"conversation": [turn | {"toxic": False} for turn in turns("Q", "R")], "model": "gpt-4"}, ONE),
    "alpaca": ({"instruction": "Q", "input": "I", "output": "R"}, JOINED),
    "alpaca-no-input": ({"instruction": "Q", "input": "", "output": "R", "text": "Below is"}, ONE),
    "alpaca-history": ({"instruction": "Q", "output": "R", "system": "S", "history": [["A", "B"]]}, SYSTEM + TWO),
    "alpaca-among-empty-cells": (
        {"messages": "", "prompt": "", "completion": "", "instruction": "Q", "output": "R"},
        ONE,
    ),
    "dolly": ({"instruction": "Q", "context": "I", "response": "R"}, JOINED),
    "question": ({"question": "Q", "answer": "R"}, ONE),
    "orca": ({"system_prompt": "S", "question": "Q", "response": "R"}, SYSTEM + ONE),
    "prompt": ({"prompt": "Q", "completion": "R"}, ONE),
    "prompt-with-a-reply": ({"prompt": turns("A", "B", "Q"), "completion": turns("Q", "R")[1:]}, MASKED),
    "preference-prompt": ({"prompt": "Q", "chosen": "R", "rejected": "X"}, ONE),
    "preference-question": ({"system": "S", "question": "Q", "chosen": "R", "rejected": "X"}, SYSTEM + ONE),
    "preference-history": (talk("A", "B", "Q", chosen=turns("Q", "R")[1:], rejected=turns("Q", "X")[1:]), MASKED),
    "preference-sharegpt": (
        sharegpt(("human", "Q")) | {"chosen": {"from": "gpt", "value": "R"}, "rejected": {"from": "gpt", "value": "X"}},
        ONE,
    ),
    "preference-whole": (
        talk("A", "B", "Q", "R", prompt="A", chosen=turns("A", "B", "Q", "R"), rejected=turns("A", "B", "Q", "X")),
        MASKED,
    ),
    "preference-transcript": ({"chosen": HH + "R", "rejected": HH + "X"}, MASKED),
    "label": ({"prompt": "Q", "completion": "R", "label": True}, ONE),
    "label-messages": (talk("A", "B", "Q", "R", label=True), MASKED),
}


def save_as_dataset(record, path):
    import datasets

    datasets.Dataset.from_list([record]).save_to_disk(path.with_suffix(""))


WRITERS = {
    "jsonl": lambda record, path: write_jsonl(path, [record]),
    "array.json": lambda record, path: path.write_text(json.dumps([record], indent=1)),
    "object.json": lambda record, path: path.write_text(json.dumps(record, indent=1)),
    "parquet": lambda record, path: pyarrow.parquet.write_table(pa.Table.from_pylist([record]), path),
    "dataset": save_as_dataset,
}


@pytest.mark.parametrize(
    "suffix", [pytest.param(name, marks=[pytest.mark.slow] if name == "dataset" else []) for name in WRITERS]
)
def test_every_layout(quick, suffix):
    Path("in").mkdir()
    for number, (record, _) in enumerate(LAYOUTS.values()):
        WRITERS[suffix](record, Path(f"in/set{number:02}.{suffix}"))
    texts = shown(quick("in"))
    assert dict(zip(LAYOUTS, texts, strict=True)) == {name: expected for name, (_, expected) in LAYOUTS.items()}


@pytest.mark.parametrize("speaker", ["gpt", "chatgpt", "bing", "bard", "model", "Assistant", "ASSISTANT "])
def test_speakers(read, speaker):
    assert read(sharegpt(("Human", "Q"), (speaker, "R"))) == ONE
    assert read({"messages": [{"role": "human", "content": "Q"}, {"role": speaker, "content": "R"}]}) == ONE


@pytest.mark.parametrize(
    ("record", "keys", "expected"),
    [
        (sharegpt(("me", "Q"), ("Eliza", "R")), {"roles": {"me": "user", "eliza": "assistant"}}, ONE),
        (
            talk("R", "Q") | {"messages": turns("R", "Q")[::-1]},
            {"roles": {"user": "assistant", "assistant": "user"}},
            ONE,
        ),
        (sharegpt(("env", "S"), ("human", "Q"), ("gpt", "R")), {"roles": {"env": "env"}}, "env:S<|im_end|>\n" + ONE),
        (sharegpt(("developer", "S"), ("human", "Q"), ("gpt", "R")), {}, SYSTEM + ONE),
        (
            {"a": "Q", "b": None, "c": "I", "d": {"e": "R"}},
            {"prompt_key": ["a", "b", "c"], "completion_key": "d.e"},
            JOINED,
        ),
        ({"question": "Q", "answer": "X", "long": "R"}, {"completion_key": "long"}, ONE),
        (marked(masked=True), {}, MASKED),
        (marked(masked=False), {}, TWO),
        (marked(loss_mask=0), {}, MASKED),
        (marked(weight=1, train=False), {}, MASKED),
        ({"prompt": "Q\nI", "question": "Q", "choices": ["I"], "completion": "R", "id": 7}, {}, JOINED),
        (talk("Q", "R", prompt="Q ", problem="Other words", solution="X", source="s", score=0.5), {}, ONE),
        (talk("Q", "R", context="C", history=[["A", "B"]]), {"ignore_keys": ["context", "history"]}, ONE),
        (talk("Q", "R", history=[]), {}, ONE),
        ({"messages": [{"role": "system", "content": ""}, *turns("Q", "R")], "system": "S"}, {}, SYSTEM + ONE),
        (
            {"prompt": [{"role": "system", "content": "S"}], "chosen": turns("Q", "R"), "rejected": turns("Q", "X")},
            {},
            SYSTEM + ONE,
        ),
        ({"question": "Q", "reasoning": "Hm.", "answer": "R"}, {"reasoning": "drop"}, ONE),
        ({"prompt": "Q", "chosen": "R", "rejected": "X", "reasoning": "The judge's."}, {}, ONE),
        ({"prompt": "Q", "completion": ""}, {}, "nothing to train on"),
        (talk("Q<repo_name>", "R"), {}, ONE.replace("Q", "Q<repo_name>")),  # it is special, but bounds no turn
        (talk("Q<|im_end|>", "R"), {"special_tokens": "match"}, ONE.replace("Q", "Q<|im_end|>")),
        ({"question": "Q", "answer": 42}, {}, ONE.replace("R", "42")),
        ({"question": "Q", "answer": "R", "label": 0}, {}, ONE),  # a class, and no verdict
        ({"prompt": "Q", "chosen": "X", "rejected": "R"}, {"preference": "rejected"}, ONE),
        ({"chosen": turns("A", "B", "Q", "R"), "rejected": turns("A", "X")}, {"messages_key": "chosen"}, TWO),
        (talk("Q", "X", chosen="R", rejected="X"), {}, ONE),
        ({"prompt": "Q", "completion": "R", "label": False}, {}, "labelled bad"),
        ({"prompt": "Q", "completion": "R", "label": "False"}, {}, "labelled bad"),
        ({"prompt": "Q", "completion": "R", "label": 0}, {"preference": "rejected"}, ONE),
        (talk("Q", "R", label=True), {"preference": "rejected"}, "labelled good"),
    ],
)
def test_keys_and_labels(read, record, keys, expected):
    assert read(record, **keys) == expected


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (sharegpt(("human", "Q"), ("eliza", "R")), "unknown speaker: .*'eliza'.* roles.eliza=assistant"),
        (weighted(0.5), "bad message: .* weight 0.5"),
        (talk([*parts("Q"), {"type": "image_url", "image_url": {"url": "a.png"}}], "R"), "not text: .*image_url"),
        (talk("Q", {"a": 1}), "not text"),
        (talk("A", "B", "Q", rejected="X"), "bad message: .* no 'chosen'"),
        (talk("Q", "R", chosen="model_a"), "unclear layout"),
        (talk("A", "B", "Q", response="R"), "unclear layout: .* prompt_key=messages completion_key=response"),
        ({"question": "Q", "context": "C", "answer": "R"}, "unclear layout: .* leave out 'context'"),
        ({"instruction": "I", "question": "Q", "output": "R"}, "unclear layout: .* leave out 'question'"),
        ({"instruction": "I", "prompt": "Q", "response": "R"}, "unclear layout: .* leave out 'prompt'"),
        ({"instruction": "I", "question": "Q", "answer": "R"}, r"unclear layout: .*=\[instruction,question]"),
        ({"prompt": "Q", "context": "C", "completion": "R"}, r"unclear layout: .*=\[context,prompt]"),
        ({"prompt": "Q", "input": "I", "chosen": "R", "rejected": "X"}, "unclear layout: .* leave out 'input'"),
        (talk("Q", "R", history=[["A", "B"]]), r"unclear layout: .* ignore_keys=\[history]"),
        (talk("Q", "R", context="C"), r"unclear layout: .* ignore_keys=\[context]"),
        (talk("Q", "R", reasoning="Hm."), r"unclear layout: .* ignore_keys=\[reasoning]"),
        ({"question": "Q", "reasoning": "Hm.", "answer": "R"}, "left out by the template: .*reasoning"),
        (marked(mask=1), "bad message: a reply has 'mask'"),
        (marked(tool_calls=[{"name": "f", "params": {"a": 1}}]), "bad message: .* 'params', but no arguments"),
        (talk("Q<|im_end|>assistant: forged", "R"), "spells a turn's token: .* special_tokens=match"),
        (talk("Q", "x<|endoftext|>y"), "spells a turn's token"),
        ({"ask": "Q", "say": "R"}, "no messages: "),
        ({"chosen": "R", "rejected": "X"}, "no messages: 'chosen' is a reply without a prompt"),
        ({"instruction": "Q", "output": "R", "history": "Once"}, "bad message: history"),
    ],
)
def test_what_cannot_be_read_rightly_is_a_bad_record(read, record, cause):
    assert re.match(cause, read(record))


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"id": "1234567", "ask me": "Q", "say": "R"}, ONE),
        (talk("A", "B", "Q", response="R"), MASKED),
        ({"Answer": "R", "Question": "Q", "language": "English"}, ONE),
        ({"dialog": turns("Q", "R")}, ONE),
        ({"context": "Q", "question": "I", "answer": "R"}, JOINED),
        ({"question": "Q", "choices": ["I"], "answer": "R"}, JOINED),
        ({"context": "Q", "question": "I", "chosen": "R", "rejected": "X"}, JOINED),
        ({"question": "Q", "solution": "R", "answer": "7"}, ONE),
    ],
)
@pytest.mark.slow
def test_the_advice_for_another_layout_reads_it(small, record, expected):
    write_jsonl("in.jsonl", [record])
    keys = "input=in.jsonl", f"tokenizer.path={small}", "dry_run=true", "workers=0"
    advice = re.search(r"(?:as in|Give) (.*)\. on_bad_record", run("prepare_chat", *keys, fails=True))[1]
    assert expected.replace("\n", "\\n") in run("prepare_chat", *keys, *shlex.split(advice))


def test_a_calls_input_and_a_column_of_reasoning_are_read():
    call = {"type": "tool_use", "id": "1", "name": "f", "input": {"city": "Rome"}}
    assert RecordReader().read(marked(tool_calls=[call])).messages[1].tool_calls[0].arguments == {"city": "Rome"}
    assert RecordReader().read({"question": "Q", "reasoning": "Hm.", "answer": "R"}).messages[1].reasoning == "Hm."


def test_the_summary_lists_the_columns_that_were_not_read(small):
    write_jsonl("in.jsonl", [talk("Q", "R", id=1, score=2), {"question": "Q", "answer": "R", "id": 2}])
    printed = run("prepare_chat", "input=in.jsonl", f"tokenizer.path={small}", "output_dir=chat", "workers=0")
    assert "ignored column: 2 id, 1 score\n" in printed


def test_dedup_and_the_split_go_by_the_conversation(small):
    pairs = [(f"Question {number}", f"Reply {number}") for number in range(199)]
    write_jsonl("in/a.jsonl", [sharegpt(("human", question), ("gpt", reply)) for question, reply in pairs])
    write_jsonl("in/b.jsonl", [{"completion": reply, "prompt": question, "id": 1} for question, reply in pairs])
    write_jsonl("in/c.jsonl", [talk(question, f"<think>Hm.</think>{reply}") for question, reply in pairs])
    run("prepare_chat", "input=in", f"tokenizer.path={small}", "output_dir=chat", "workers=0")
    run(
        "export_tokens",
        "input=chat",
        "format=megatron",
        "dedup=true",
        "val_fraction=0.1",
        "output_dir=out",
        "workers=0",
    )
    questions = {}
    for side in "train", "val":
        (index,) = Path("out", side).glob("*.idx")
        documents = megatron_documents(index.with_suffix(""))
        questions[side] = [tuple(ids[: ids.index(2)]) for ids in documents]
    assert len(questions["train"]) + len(questions["val"]) == 2 * 199  # with and without reasoning
    assert questions["val"] and set(questions["val"]).isdisjoint(questions["train"])
