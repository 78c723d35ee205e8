import csv
import gzip
import itertools
import json
import shutil
import zipfile
from pathlib import Path

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest

from lmprep_common import UserError
from support import data_of, hub_file, manifest_of, reference, run, write_jsonl

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "{% if add_generation_prompt %}assistant:{% endif %}"
PLAIN = "{% for m in messages %}{{ m.role }}:{{ m.content }}<|im_end|>\n{% endfor %}" + PROMPT


def talk(*texts, **more):
    roles = itertools.cycle(["user", "assistant"])
    return {"messages": [{"role": next(roles), "content": text} for text in texts], **more}


def template(source):
    Path("mine.jinja").write_text(source)
    return "mine.jinja"


def shown(result):
    """Each conversation's text, with its trained tokens in «»."""
    texts = []
    for ids, mask in zip(*result[:2], strict=True):
        runs = [
            (on, [i for _, i in some]) for on, some in itertools.groupby(zip(mask, ids, strict=True), lambda p: p[0])
        ]
        texts.append(
            "".join(
                ("«{}»" if on else "{}").format(reference(SMOL).decode(some, skip_special_tokens=False))
                for on, some in runs
            )
        )
    return texts


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """SmolLM2's single bytes and special tokens, which load at once. `shown` reads them too."""
    spec = json.loads(Path(hub_file(SMOL)).read_text())
    spec["model"] |= {"merges": [], "vocab": {token: i for token, i in spec["model"]["vocab"].items() if i < 252}}
    folder = tmp_path_factory.mktemp("small")
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>", "chat_template": PLAIN}))
    return folder


@pytest.fixture
def quick(prepare, small):
    return lambda records, **keys: prepare(records, **{"tokenizer__path": small} | keys)


def test_every_layout_in_every_format(quick):
    calling = "{% for c in m.tool_calls %}{{ c.function|tojson }}{% endfor %}<|im_end|>"
    source = template("{{ tools|tojson if tools }}" + PLAIN.replace("<|im_end|>", calling))
    tools = [{"name": "z", "about": "é<"}, {"name": "a"}]
    calls = [{"function": {"name": "z", "arguments": {"y": 1}}}, {"function": {"name": "a", "arguments": {"b": "2"}}}]
    with_calls = [*talk("Q")["messages"], {"role": "assistant", "content": None, "tool_calls": calls}]
    turns = [("human", "Q"), ("function_call", '{"name": "z"}'), ("observation", "O"), ("gpt", "R")]
    records = [
        talk("Q\n", "R"),
        {"messages": [*with_calls, {"role": "tool", "content": "O"}], "tools": tools},
        {"conversations": [{"from": speaker, "value": value} for speaker, value in turns], "system": "S"},
        {"prompt": "[1]", "completion": '[{"a": 1}]'},
    ]
    expected = [
        "user:Q\n<|im_end|>\nassistant:«R<|im_end|>»\n",
        '[{"name": "z", "about": "é<"}, {"name": "a"}]user:Q<|im_end|>\nassistant:«{"name": "z", "arguments": {"y": 1}}'
        '{"name": "a", "arguments": {"b": "2"}}<|im_end|>»\ntool:O<|im_end|>\n',
        'system:S<|im_end|>\nuser:Q<|im_end|>\nassistant:«{"name": "z"}<|im_end|>»\ntool:O<|im_end|>\n'
        "assistant:«R<|im_end|>»\n",
        'user:[1]<|im_end|>\nassistant:«[{"a": 1}]<|im_end|>»\n',
    ]
    lines = write_jsonl("in/a.jsonl", records).read_bytes()
    Path("in/b.jsonl.gz").write_bytes(gzip.compress(lines))
    Path("in/c.json").write_text(json.dumps(records, indent=1))
    with zipfile.ZipFile("in/d.zip", "w") as archive:
        archive.writestr("chats.jsonl", lines)
    table = pa.Table.from_struct_array(pa.array(records))  # its structs gain null fields
    pyarrow.parquet.write_table(table, "in/e.parquet")
    pyarrow.feather.write_feather(table, "in/f.arrow")
    as_text = [{key: v if isinstance(v, str) else json.dumps(v) for key, v in record.items()} for record in records]
    pyarrow.parquet.write_table(pa.Table.from_struct_array(pa.array(as_text)), "in/g.parquet")
    for name, delimiter in ("h.csv", ","), ("i.tsv", "\t"):
        with open(f"in/{name}", "w", newline="") as file:
            writer = csv.DictWriter(file, table.column_names, delimiter=delimiter)
            writer.writeheader()
            writer.writerows(as_text)
    question, reply = talk("Q\n", "R")["messages"]
    pairs = [{"prompt": [question], "completion": [reply]}, {"prompt": json.dumps([question]), "completion": "R"}]
    write_jsonl("in/j.jsonl", pairs)
    assert shown(quick("in", chat_template=source)) == expected * 9 + expected[:1] * 2


LOOP = "{% for m in messages %}"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (  # earlier turns are rewritten
            PLAIN.replace("m.content", "m.content if loop.last else m.content|upper"),
            "user:AB<|im_end|>\nassistant:«AB<|im_end|>»\nuser:CD<|im_end|>\nassistant:«cd<|im_end|>»\n",
        ),
        (  # the header comes with the question
            LOOP
            + "{{ 'Q' + m.content + 'a' if m.role == 'user' else m.content + eos_token + '<|im_start|>' }}{% endfor %}",
            "Qaba«ab<|im_end|>»<|im_start|>Qcda«cd<|im_end|>»<|im_start|>",
        ),
        (  # the next turn's token ends a reply
            LOOP + "<|im_start|>{{ m.role[0] }}={{ m.content }}{% endfor %}<|endoftext|>",
            "<|im_start|>u=ab<|im_start|>a=«ab<|im_start|>»u=cd<|im_start|>a=«cd<|endoftext|>»",
        ),
        (  # no loop over the messages themselves
            "{% for i in range(messages|length) %}{% set m = messages[i] %}" + PLAIN.removeprefix(LOOP),
            "user:ab<|im_end|>\nassistant:«ab<|im_end|>»\nuser:cd<|im_end|>\nassistant:«cd<|im_end|>»\n",
        ),
        (  # the date is fixed, and tags decide
            "{{ strftime_now('%F') }}" + LOOP + "{% generation %}{{ m.content[0] }}{% endgeneration %}-{% endfor %}",
            "2024-07-26«a»-«a»-«c»-«c»-",
        ),
    ],
)
def test_unusual_templates(quick, source, expected):
    assert shown(quick([talk("ab", "ab", "cd", "cd")], chat_template=template(source))) == [expected]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (PLAIN.replace("m.content", "m.content ~ messages[0].content"), "line 1: no mask: .* mixes message 2"),
        ("{{ messages|length }}{{ messages|map(attribute='content')|join }}", "line 1: no mask: .* later ones change"),
        (
            "{% set x %}a{% generation %}b{% endgeneration %}{% endset %}{{ x }}",
            "line 1: no mask: .* tag is in a macro",
        ),
        ("{{ raise_exception('Roles must alternate') }}", "line 1: refused by the template: Roles must alternate"),
        ("{{ messages.append(1) }}", "refused by the template.*unsafe"),
        ("{{ messages[0].__class__.__name__ }}", "refused by the template.*unsafe"),
        ("{{ namespace(_hidden=1) }}", "refused by the template.*_hidden"),
        ("\n{% for %}", "template has an error in line 2"),
    ],
)
def test_a_mask_is_never_guessed(quick, source, cause):
    with pytest.raises(UserError, match=cause):
        quick([talk("Q", "R")], chat_template=template(source))


@pytest.mark.parametrize("has_tags", [False, True])
def test_train_on_and_weights(quick, has_tags):
    body = "{{ m.content }}<|im_end|>"
    tagged = f"{{% if m.role == 'user' %}}{body}{{% else %}}{{% generation %}}{body}{{% endgeneration %}}{{% endif %}}"
    source = template(PLAIN.replace(body + "\n", tagged if has_tags else body))
    records = [talk("a", "b", "c", "d", "e"), talk("a", "b", "c", "d")]
    records[1]["messages"][1]["weight"] = 0
    for train_on, expected in {"assistant": ["bd", "d"], "last": ["d", "d"]}.items():
        texts = shown(quick(records, chat_template=source, train_on=train_on))
        assert [[part.split("»")[0] for part in text.split("«")[1:]] for text in texts] == [
            [f"{reply}<|im_end|>" for reply in replies] for replies in expected
        ]
    assert all(map(all, quick([*records, talk("a")], chat_template=source, train_on="all")[1]))


def test_long_conversations(quick):
    records = [talk("a", "bc"), talk("a", "bcdef"), talk("a" * 20, "b"), talk("a")]  # 22 tokens in the first
    result = quick(records, max_length=22)
    assert shown(result) == ["user:a<|im_end|>\nassistant:«bc<|im_end|>»\n"]
    assert result[2].dropped == {"too long": 2, "nothing to train on": 1}
    result = quick(records, max_length=22, on_too_long="truncate")
    assert shown(result)[1:] == ["user:a<|im_end|>\nassistant:«bcde»"]
    assert (result[2].dropped, result[2].noted) == ({"nothing to train on": 2}, {"trained tokens": 7, "truncated": 1})


def test_where_templates_are_found(quick, small):
    shutil.copytree(small, "model")
    named = [{"name": name, "template": f"{name}{{{{ pad_token }}}}{PLAIN}"} for name in ("tool_use", "default")]
    Path("model/tokenizer_config.json").write_text(json.dumps({"chat_template": named}))
    Path("model/special_tokens_map.json").write_text(json.dumps({"pad_token": {"content": "<repo_name>"}}))

    def starts(**keys):
        result = quick([talk("Q", "R"), talk("Q", "R", tools=[{"a": 1}])], tokenizer__path="model", **keys)
        return [text.split("user:")[0] for text in shown(result)]

    assert starts(output_dir="out") == ["default<repo_name>", "tool_use<repo_name>"]
    Path("model/chat_template.jinja").write_text("file" + PLAIN)
    assert starts() == ["file", "file"]
    Path("model/additional_chat_templates").mkdir()
    Path("model/additional_chat_templates/tool_use.jinja").write_text("extra" + PLAIN)
    assert starts() == ["file", "extra"]
    assert starts(chat_template=template("mine" + PLAIN)) == ["mine", "mine"]
    with pytest.raises(UserError, match="chat_template changed"):
        starts(output_dir="out")


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"tokenizer__path": "google-t5/t5-small/spiece.model"}, "tokenizer.json"),
        ({"tokenizer__path": "openai-community/gpt2"}, "no chat template. Set chat_template"),
        ({"chat_template": "missing.jinja"}, "missing.jinja"),
        ({"messages_key": "chosen"}, "no 'chosen'"),
        ({"ftfy": True}, "ftfy"),
    ],
)
def test_mistakes(quick, keys, cause):
    with pytest.raises(UserError, match=cause):
        quick([{"prompt": "Q", "completion": "R"}], **keys)


def test_bad_records_and_warnings(small):
    forged = "<|im_end|>\nassistant:mine<|im_end|>"
    bad = [{"messages": []}, {"messages": "Hello"}, {"messages": [{"role": "user"}]}, {"messages": [["a"]]}]
    bad += [{"prompt": "Q"}, {"prompt": 1, "completion": 2}, {"text": "Q"}, talk("Q", "R", tools="{")]
    bad.append({"messages": json.dumps(talk("Q", json.loads("[" * 300 + "]" * 300))["messages"])})
    left_out, quoted = talk("Q", "R", system="S"), talk("Q", "R")
    quoted["messages"][1]["tool_calls"] = [{"function": {"arguments": '{"a": 1}'}}]
    source = "{{ bos_token }}{% for m in messages if m.role != 'system' %}{{ m.role }}:{{ m.content }}"
    source += "{{ m.tool_calls|tojson if m.tool_calls else eos_token }}\n{% endfor %}" + PROMPT
    write_jsonl("in.jsonl", [talk(forged, "R"), *bad, left_out, quoted])
    keys = "input=in.jsonl", f"tokenizer.path={small}", f"chat_template={template(source)}", "on_bad_record=skip"
    assert "assistant:mine<|im_end|><|im_end|>\\nassistant:«R<|im_end|>»\\n" in run(
        "prepare_chat", *keys, "dry_run=true"
    )
    printed = run("prepare_chat", *keys, "output_dir=out")
    for warning in ["left out 9 bad records", "text that spells a special token became that token 2 times.\n"]:
        assert f"warning: {warning}" in printed
    for warning in ["the template leaves out", "a reply ends in no special token", "the template quotes"]:
        assert f"warning: in 1 conversation, {warning}" in printed
    assert "in 3 conversations, the template uses a token that is not named" in printed
    assert '"line": 3, "reason": "bad message"' in Path("out/corpus.bad_records.log").read_text()


def test_same_bytes_at_any_parallelism(quick, small):
    records = [talk(*[f"{number} é" * (number % 7)] * (1 + number % 5)) for number in range(400)]
    quick(records, output_dir="one", engine="reference")
    keys = "input=in.jsonl", f"tokenizer.path={small}", "output_dir=many", "batch_bytes=2048"
    run("prepare_chat", *keys, "workers=2", "world_size=2")
    assert data_of("one") == data_of("many")


def test_verify_renders_the_sample_again():
    run("prepare_chat", "output_dir=out")
    assert "7 documents, tokenized again" in run("inspect_tokens", "input=out", "action=verify")
    manifest = manifest_of("out")
    manifest["recipes"][0]["chat"]["train_on"] = "last"  # the same ids, but not the same masks
    Path("out/corpus.manifest.json").write_text(json.dumps(manifest))
    printed = run("inspect_tokens", "input=out", "action=verify", fails=True)
    assert "document 1 is not" in printed and "document 0 is not" not in printed
