"""Sentences under a name that nothing reads stop the job, whatever the name."""

import re
import shlex

import pyarrow
import pyarrow.parquet
import pytest
from chat.talking import PLAIN, talk

import lmprep_common.api as lm
from support import run

SENTENCE = "The bridge was closed for the whole of that winter."
PAIR = {"question": "Why?", "answer": "Ice."}


def replying(**fields):
    return {"messages": [*talk("Q")["messages"], {"role": "assistant", "content": "R", **fields}]}


@pytest.mark.parametrize("value", [SENTENCE, [SENTENCE], "那座桥整个冬天都关闭了，因为河面上结了很厚的冰。"])
def test_a_column_of_any_name_beside_a_guessed_pair_is_refused(quick, value):
    with pytest.raises(lm.UserError, match="leave out the sentences in 'zq'"):
        quick([PAIR | {"zq": value}])


def test_notes_repeats_and_columns_beside_a_whole_conversation_are_not(quick):
    records = [
        PAIR | {"id": "a short note", "score": 3, "meta": None},
        PAIR | {"text": "Below is a task, and then its answer. Task: Why? Answer: Ice."},
        {"question": f"{SENTENCE} Why?", "answer": "Ice.", "article": SENTENCE},
        talk("Q", "R", seed=SENTENCE),
    ]
    assert quick(records)[2].written == 4


def test_both_ways_out_work_as_printed(small):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([PAIR | {"article": SENTENCE}]), "in.parquet")
    command = "prepare_chat", "input=in.parquet", f"tokenizer.path={small}", "workers=0", "dry_run=true"
    naming, ignoring = re.search(r"as in (.*), or do without it, as in (\S+'|\S+])", run(*command, fails=True)).groups()
    assert SENTENCE in run(*command, *shlex.split(naming))
    assert SENTENCE not in run(*command, *shlex.split(ignoring))


@pytest.mark.parametrize(
    ("record", "name"),
    [
        (replying(scratchpad=SENTENCE), "scratchpad"),
        (replying(content="", value="R"), "value"),
        (replying(reasoning_content="", thinking="Hm."), "thinking"),
        (replying(function_calls="f(a=1)"), "function_calls"),
        (talk("Q", "R", system="S", system_prompt="T"), "system_prompt"),
    ],
)
def test_a_field_that_would_be_lost_is_refused_until_it_is_ignored(read, record, name):
    assert f"ignore_keys=[{name}]" in read(record)
    assert "assistant:«" in read(record, ignore_keys=[name])


def test_a_field_that_the_template_writes_or_that_repeats_is_not(read):
    writing = PLAIN.replace("{{ m.content }}", "{{ m.content }}{{ m.scratchpad }}")
    assert SENTENCE in read(replying(scratchpad=SENTENCE), writing)
    assert "«R" in read(replying(text="R", name="Ann", header={"agent": SENTENCE}))


@pytest.mark.parametrize("keys", [{"on_too_long": "fail"}, {"reasoning": "remove"}, {"train_on": "replies"}])
def test_the_step_refuses_a_value_that_it_does_not_know(read, keys):
    with pytest.raises(lm.UserError, match="is not one of"):
        read(talk("Q", "R"), **keys)
