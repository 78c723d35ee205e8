"""What a record says reaches the tokens, on the right side of the mask, or the record is refused by name."""

import json
import random
import re
from collections import Counter
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import pytest
import tokenizers
from chat.talking import PLAIN, PROMPT, talk

import lmprep_common.api as lm
from lmprep_common.text.loading import load_tokenizer

SCHEMA = {"type": "object", "properties": {"town": {"type": "string", "description": "Where"}}, "required": ["town"]}
CUTTING = PLAIN.replace("m.content", "m.content.split('</think>')[-1]")
KEEPING_THE_LAST = PLAIN.replace("{{ m.content }}", "{{ m.reasoning_content if loop.last }}|{{ m.content }}")


def tool(name):
    return {"type": "function", "function": {"name": name, "description": "Looks it up", "parameters": SCHEMA}}


def calling(arguments, content=None, count=1, **more):
    calls = [{"type": "function", "function": {"name": f"f{n}", "arguments": arguments}} for n in range(count)]
    return {
        "messages": [*talk("Q")["messages"], {"role": "assistant", "content": content, "tool_calls": calls}],
        **more,
    }


def with_calls(each):
    calls = f"{{% for c in m.tool_calls %}}{{% set f = c.function %}}{{{{ f.name }}}}{each}{{% endfor %}}"
    return PLAIN.replace("{{ m.content }}", "{{ '' + m.content }}" + calls)


def reasoned(*texts):
    record = talk(*texts)
    for number, message in enumerate(record["messages"]):
        if message["role"] == "assistant":
            message["reasoning_content"] = f"T{number}"
    return record


@pytest.mark.parametrize("arguments", [{"a": "é"}, '{"a":"\\u00e9"}'])
@pytest.mark.parametrize("each", ["{{ f.arguments|tojson }}", "{{ '' + f.arguments }}", "{{ f.arguments }}"])
def test_arguments_give_the_same_ids_as_object_or_text(read, arguments, each):
    assert read(calling(arguments), with_calls(each)) == 'user:Q<|im_end|>\nassistant:«f0{"a": "é"}<|im_end|>»\n'


@pytest.mark.parametrize(
    ("record", "source", "cause"),
    [
        (calling({}), PLAIN, "leaves out a tool call of message 2 .* chat_template"),
        (calling({"a": 1}), with_calls(""), "leaves out a tool call"),
        (calling({}, count=2), with_calls("{{ f.arguments|tojson }}{% break %}"), "leaves out a tool call"),
        (calling({"a": "x", "b": "lost"}), with_calls("{{ f.arguments.a }}"), "cuts or changes a tool call"),
        (calling("{'a': 1"), with_calls("{{ f.arguments }}"), "arguments of the call of f0 are not a JSON object"),
        (talk("Q", "R", tools=[tool("first")]), PLAIN, "leaves out the tools"),
        (talk("Q", "R", tools=[tool("first"), tool("second")]), "{{ tools[0] if tools }}" + PLAIN, "some of the tools"),
        (talk("Q", "R", system="S"), PLAIN.replace("messages", "messages if m.role != 'system'"), "message 1 .system"),
        (reasoned("Q", "R"), PLAIN, "reasoning of message 2 .* chat_template .* reasoning=drop"),
        (talk("Q", "<think>42</think>42"), CUTTING, "reasoning of message 2 .* reasoning=drop"),
        (talk("Q", "Write <think> and </think>."), CUTTING, "cuts or changes the text of message 2"),
        (talk("Q" * 30, "R"), PLAIN.replace("m.content", "m.content[:20]"), "cuts or changes the text of message 1"),
    ],
)
def test_a_loss_is_a_bad_record(read, record, source, cause):
    assert re.search(cause, read(record, source))


@pytest.mark.parametrize(
    "record", [reasoned("Q", "R"), talk("Q", "<think>\nT\n</think>\n\nR"), talk("Q", "T</think>R")]
)
@pytest.mark.parametrize("source", [PLAIN, CUTTING, KEEPING_THE_LAST.replace("|", "", 1)])
def test_reasoning_is_dropped_with_any_template(read, record, source):
    assert read(record, source, reasoning="drop") == "user:Q<|im_end|>\nassistant:«R<|im_end|>»\n"


def test_the_removal_of_earlier_reasoning_is_counted(quick):
    Path("mine.jinja").write_text(KEEPING_THE_LAST)
    _, _, counts = quick([reasoned("A", "B", "C", "D", "Q", "R")], chat_template="mine.jinja")
    assert counts.noted["earlier replies written without their reasoning"] == 2


def test_a_records_variables_reach_the_template(read):
    prompt = PROMPT.replace("assistant:", "assistant:{{ '/fast/' if enable_thinking is false }}")
    loop = "{% for m in messages %}{{ m.role }}:{{ '/fast/' if m.role != 'user' and enable_thinking is false }}"
    source = (
        "{{ effort }}{{ tools[0].function.name if tools }}" + loop + "{{ m.content }}<|im_end|>{% endfor %}" + prompt
    )
    variables = {"enable_thinking": False, "effort": "low ", "tools": [tool("look")], "messages": []}
    expected = "low lookuser:Q<|im_end|>assistant:/fast/«R<|im_end|>»"
    assert read(talk("Q", "R", chat_template_kwargs=variables), source) == expected
    assert read(talk("Q", "R", chat_template_kwargs=json.dumps(variables)), source) == expected
    assert read(talk("Q", "R"), source) == "user:Q<|im_end|>assistant:«R<|im_end|>»"


class Example:
    """A random conversation: tidy, as published, and as the words that must be inside and outside the mask."""

    def __init__(self, generator):
        self.random = generator
        self.tidy, self.published = [], []
        self.inside, self.outside, self.removable = [], [], []
        self.tools = None
        uses_tools, reasons, self.is_weighted = (generator.random() < share for share in (0.4, 0.3, 0.2))
        if generator.random() < 0.3:
            self.add("system", content=self.words(self.outside))
        if uses_tools and generator.random() < 0.7:
            self.tools = [tool(self.word(self.outside))]
        exchanges = generator.choice([1, 1, 2, 3])
        for number in range(1, exchanges + 1):
            is_trained = number == exchanges or not self.is_weighted
            side = self.inside if is_trained else self.outside
            self.add("user", content=self.words(self.outside))
            if uses_tools:
                function = {"name": self.word([]), "arguments": {"town": self.words(side)}}
                call = {"id": f"call{number:05}", "type": "function", "function": function}
                self.add("assistant", is_trained, content="", tool_calls=[call])
                self.add("tool", content=self.words(self.outside), tool_call_id=call["id"])
            reasoning = (
                {"reasoning_content": self.words(side if number == exchanges else self.removable)} if reasons else {}
            )
            self.add("assistant", is_trained, content=self.words(side), **reasoning)

    def word(self, side):
        side.append(f"w{self.random.getrandbits(40):010x}")
        return side[-1]

    def words(self, side):
        odd = self.random.choice([" ", " é中 ", "\n", ' "it\'s" ', " <b> ", " assistant ", " \\ "])
        return self.word(side) + odd + self.word(side)

    def add(self, role, is_trained=True, **fields):
        self.tidy.append({"role": role, **fields})
        speakers = {
            "user": ["user", " Human "],
            "assistant": ["assistant", "ChatGPT", "model"],
            "tool": ["observation"],
        }
        turn = {"role": self.random.choice(speakers.get(role, [role])), "name": None, **json.loads(json.dumps(fields))}
        if "tool_calls" in turn:
            turn["content"] = None
            turn["tool_calls"][0]["function"]["arguments"] = json.dumps(turn["tool_calls"][0]["function"]["arguments"])
        elif self.random.random() < 0.3:
            turn["content"] = [{"type": "text", "text": text} for text in (turn["content"][:5], turn["content"][5:])]
        if not is_trained:
            turn["weight"] = "0"
        self.published.append(turn)


@pytest.fixture(scope="module")
def every_template(trl_templates, tmp_path_factory):
    """The examples, a tokenizer of bytes with all templates' markers, and what each template makes of each example."""
    sources = {path.stem: path.read_text() for path in sorted(trl_templates.glob("*.jinja"))}
    marker = r"<[|｜][^<>\s'\"]*>|<\w+\|>|<\w+_of_\w+>|\[/?[A-Z_]+\]|</assistant>"
    specials = sorted({"<s>", "</s>", *re.findall(marker, "".join(sources.values()))})
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({byte: n for n, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(specials)
    folder = tmp_path_factory.mktemp("bytes")
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "</s>"}')
    tokenizer = load_tokenizer(lm.TokenizerSettings(path=str(folder)), "match", "auto")

    generator = random.Random(0)
    examples = [Example(generator) for _ in range(24)]
    texts = [json.dumps({"messages": example.published, "tools": example.tools}) for example in examples]
    results = {name: lm.chat(tokenizer, str(trl_templates / f"{name}.jinja"))(lm.Docs.of(texts)) for name in sources}
    return examples, backend, results


def in_the_form_for(name, tidy):
    """transformers hands messages on as they are, and some templates lose what is not in their own form."""
    messages = json.loads(json.dumps(tidy))
    for message in messages:
        if name.startswith(("idefics", "llava", "smolvlm")):
            message["content"] = [{"type": "text", "text": message["content"]}]
        if name.startswith("deepseek") and "tool_calls" in message and not name.startswith("deepseekv4"):
            message["content"] = None
            if name.startswith(("deepseek_r1", "deepseekv3_v3")):
                function = message["tool_calls"][0]["function"]
                function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    return messages


def conversations_in(docs):
    """Each kept conversation's number, ids and mask."""
    stops = docs.lengths.cumsum()
    for number, start, stop in zip(docs.numbers.tolist(), stops - docs.lengths, stops, strict=True):
        yield number, docs.ids[start:stop], docs.mask[start:stop].astype(bool)


@pytest.mark.slow
def test_with_every_template_all_is_kept_or_the_record_is_refused_by_name(every_template):
    examples, backend, results = every_template
    kept = Counter()
    for name, docs in results.items():
        for drop in docs.dropped:
            assert drop.is_bad and drop.reason in ("left out by the template", "refused by the template", "no mask")
        for number, ids, mask in conversations_in(docs):
            example = examples[number]
            trained, untrained = (
                backend.decode(some.tolist(), skip_special_tokens=False) for some in (ids[mask], ids[~mask])
            )
            assert all(word in trained for word in example.inside), (name, number)
            assert all(word in untrained and word not in trained for word in example.outside), (name, number)
            assert not re.search(r"'type': 'text'|\bNone\b|ChatGPT\n|\\\"town", trained), (name, number)
            ending = trained[trained.rindex(example.inside[-1]) :]
            assert max(backend.encode(ending).ids) >= 256, (name, number)
            kept[number] += 1
    for number, example in enumerate(examples):
        is_plain = all(
            message.keys() == {"role", "content"} and message["role"] != "system" for message in example.tidy
        )
        assert kept[number] == len(results) if is_plain else kept[number] >= 30, number


@pytest.mark.slow
def test_every_twin_gives_the_ids_and_masks_of_transformers(every_template, trl_templates, monkeypatch):
    import transformers
    from transformers.utils import chat_template_utils

    monkeypatch.setattr(chat_template_utils, "datetime", SimpleNamespace(now=lambda: datetime(2024, 7, 26)))
    examples, backend, results = every_template
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    compared = Counter()
    differing = []
    for name in (name for name in results if name.endswith("_training")):
        source = (trl_templates / f"{name}.jinja").read_text()
        for number, ids, mask in conversations_in(results[name]):
            example = examples[number]
            expected = tokenizer.apply_chat_template(
                in_the_form_for(name, example.tidy),
                tools=example.tools,
                chat_template=source,
                return_dict=True,
                return_assistant_tokens_mask=True,
            )
            is_same_mask = example.is_weighted or mask.tolist() == expected["assistant_masks"]
            if ids.tolist() != expected["input_ids"] or not is_same_mask:
                differing.append((name, number))
            compared[name] += 1
    assert not differing, str(differing)
    assert len(compared) > 90 and min(compared.values()) >= 5


@pytest.mark.slow
def test_stock_templates_give_their_twins_masks(every_template):
    """The twins that differ in more than white space are those that docs/prepare_chat.md lists."""
    _, backend, results = every_template
    differing = set()
    compared = 0
    for name, docs in results.items():
        twin = (
            {n: rest for n, *rest in conversations_in(results[f"{name}_training"])}
            if f"{name}_training" in results
            else {}
        )
        for number, ids, mask in conversations_in(docs):
            if number in twin and ids.tolist() == twin[number][0].tolist():
                compared += 1
                if backend.decode(ids[mask != twin[number][1]].tolist(), skip_special_tokens=False).strip():
                    differing.add(name)
    assert compared > 800
    assert {re.match(r"[a-z]+\d?", name)[0] for name in differing} == {
        "gemma4",
        "laguna",
        "muse",
        "nemotron",
        "phi3",
        "phi4",
    }
