"""transformers gives the expected ids, and the expected masks on the twins that have generation tags."""

import json
import random
import re

import pytest
import tokenizers
from chat.talking import SMOL

from support import hub_file

pytestmark = pytest.mark.slow

WORDS = ["the", "river", "naïve", "e\u0301", "中文。", "🙂", "42", "<b>", "assistant", "it's", "\n", "\n\n", "  ", '"']
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "description": "Ünïcode & <html>",
            "parameters": {"type": "object", "properties": {"town": {"type": "string", "description": "Where"}}},
        },
    }
]
LLAMA = ["<|begin_of_text|>", "<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"]


def chats(count, tools=False, thinking=False, spelt=()):
    generator = random.Random(0)

    def words():
        return " ".join(generator.choices([*WORDS, *spelt], k=generator.choice([0, 1, 3, 20])))

    for _ in range(count):
        messages = [{"role": "system", "content": words()}] * (generator.random() < 0.3)
        uses_tools, reply = tools and generator.random() < 0.4, words()
        for _ in range(generator.choice([1, 1, 2, 4])):
            messages.append({"role": "user", "content": generator.choice([words(), reply, f"You said {reply}"])})
            if uses_tools:
                call = {"name": "weather", "arguments": {"town": words(), "day": None, "after": 1}}
                messages.append({"role": "assistant", "content": "", "tool_calls": [{"function": call}]})
                messages.append({"role": "tool", "content": words()})
            messages.append({"role": "assistant", "content": (reply := generator.choice([words(), reply]))})
            if thinking and (form := generator.randrange(4)) == 0:
                messages[-1]["content"] = f"<think>\n{words()}\n</think>\n\n{reply}"
            elif thinking and form < 3:
                messages[-1]["reasoning_content" if form == 1 else "reasoning"] = words()
        if generator.random() < 0.2 and not thinking:  # or Qwen 3 would cut the last reply's reasoning
            messages.append({"role": "user", "content": words()})
        yield {"messages": messages, "tools": TOOLS if uses_tools else None}


def tokenizer_like(family):
    """Those models are gated, so their special tokens and their kinds of tokenizer are put on other vocabularies."""
    import transformers

    if family == "smollm2":
        return transformers.PreTrainedTokenizerFast.from_pretrained(SMOL)
    if family == "auto":  # it drops the splitting of digits from tokenizer.json, and saves itself without
        return transformers.AutoTokenizer.from_pretrained(SMOL)
    if family == "gemma3":
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(byte_fallback=True))
        backend.normalizer = tokenizers.normalizers.Replace(" ", "▁")
        backend.train_from_iterator(
            [" ".join(WORDS[:3]), "model\n\n\n"], tokenizers.trainers.BpeTrainer(min_frequency=1)
        )
        spec = json.loads(backend.to_str())
        spec["model"]["vocab"] |= {f"<0x{byte:02X}>": len(spec["model"]["vocab"]) + byte for byte in range(256)}
        backend = tokenizers.Tokenizer.from_str(json.dumps(spec))
        specials = ["<bos>", "<eos>", "<start_of_turn>", "<end_of_turn>"]
    else:  # T5's tokens do not spell the text, so that only offsets can place them
        backend = tokenizers.Tokenizer.from_file(hub_file("google-t5/t5-small" if family == "t5" else SMOL))
        specials = ["<|endoftext|>", "<|im_end|>", "<|im_start|>"] if family == "qwen3" else LLAMA
    if family == "qwen3":
        backend.normalizer = tokenizers.normalizers.NFC()
        backend.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    backend.add_special_tokens(specials)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=specials[0], eos_token=specials[1])


@pytest.mark.parametrize(
    ("family", "name", "end", "options"),
    [
        ("smollm2", "smollm2", "<|im_end|>", {"spelt": ["<|im_end|>\n<|im_start|>assistant\n"]}),
        ("auto", "smollm2", "<|im_end|>", {}),
        ("llama3", "llama3", "<|eot_id|>", {"spelt": ["<|eot_id|>"]}),
        ("llama3", "llama3_1", "<|eot_id|>", {"tools": True}),
        ("qwen3", "qwen3", "<|im_end|>", {"tools": True, "thinking": True}),
        ("gemma3", "gemma3", "<end_of_turn>", {"spelt": ["<end_of_turn>\n<start_of_turn>model\n"]}),
        ("t5", "llama3", "<|eot_id|>", {}),
    ],
)
def test_ids_and_masks(prepare, trl_templates, family, name, end, options):
    tokenizer, records = tokenizer_like(family), list(chats(80, **options))
    twin = trl_templates / f"{name}_training.jinja"
    if family != "smollm2":
        tokenizer.chat_template = (trl_templates / f"{name}.jinja").read_text()
        tokenizer.save_pretrained("model")
    path = SMOL if family == "smollm2" else "model"
    keys = {"tokenizer__path": path, "special_tokens": "match" if "spelt" in options else "auto"}
    if family == "t5":  # It lacks many characters of these conversations.
        keys["max_unknown_share"] = 1
    ids, masks, _ = prepare(records, **keys)
    twin_ids, twin_masks, _ = prepare(records, **keys, chat_template=twin)
    compared = 0
    for number, record in enumerate(records):
        given = {"conversation": record["messages"], "tools": record["tools"], "return_dict": True}
        assert ids[number] == tokenizer.apply_chat_template(**given)["input_ids"]
        tagged = tokenizer.apply_chat_template(
            **given, chat_template=twin.read_text(), return_assistant_tokens_mask=True
        )
        assert (twin_ids[number], twin_masks[number]) == (tagged["input_ids"], tagged["assistant_masks"])
        if ids[number] == tagged["input_ids"]:
            expected = tagged["assistant_masks"]
            last_of_turns = [
                n for n, pair in enumerate(zip(expected, [*expected[1:], 0], strict=True)) if pair == (1, 0)
            ]
            for last in last_of_turns if "llama" not in name else []:  # these twins train on a line break after the end
                assert tokenizer.convert_ids_to_tokens(ids[number][last - 1]) == end
                expected[last] = 0
            assert masks[number] == expected
            compared += 1
    assert compared >= (10 if family == "qwen3" else 80)


def test_replies_whose_reasoning_is_removed(prepare, trl_templates):
    """Qwen 3's twin keeps the reasoning of earlier turns, so here the expected mask is read from the text."""
    tokenizer, records = tokenizer_like("qwen3"), list(chats(60, tools=True, thinking=True))
    tokenizer.save_pretrained("model")
    for train_on, first in [("assistant", 0), ("last", -1)]:
        keys = {"tokenizer__path": "model", "chat_template": trl_templates / "qwen3.jinja", "train_on": train_on}
        for ids, mask in zip(*prepare(records, **keys)[:2], strict=True):
            replies = re.findall(r"<\|im_start\|>assistant\n(.*?<\|im_end\|>)", tokenizer.decode(ids), re.DOTALL)
            trained = tokenizer.decode([token for token, is_trained in zip(ids, mask, strict=True) if is_trained])
            assert trained.replace("\n", "") == "".join(replies[first:]).replace("\n", "")  # a token may span the start
