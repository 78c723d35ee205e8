"""Builds a tokenizer.json from Mistral's tekken.json, whose vocabulary is a list of byte strings in order of rank."""

import base64
import re

import orjson

from lmprep_common import UserError
from lmprep_common.text.tokenizer_json import BYTE_OF, Json, parse_json, special_token

TEKKEN_MARKERS = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}

_KEY_OF_TEKKEN = re.compile(rb'"default_num_special_tokens"\s*:')
_FIRST_BYTES = 4096
# The special tokens of the files that list none.
_UNLISTED_SPECIAL_TOKENS = (
    "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS] [TOOL_CALLS] "
    "[IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]"
)
_CHARACTER_OF = {byte: character for character, byte in BYTE_OF.items()}


def is_tekken(content: bytes) -> bool:
    # The first test spares a tokenizer.json, which lists its added tokens early, a search of many megabytes.
    return b'"added_tokens"' not in content[:_FIRST_BYTES] and bool(_KEY_OF_TEKKEN.search(content))


def tekken_as_tokenizer_json(content: bytes, name: str) -> bytes:
    """The result gives the ids of mistral-common. `name` is for the error's message."""
    tekken = parse_json(content, name)
    try:
        special_tokens = _special_tokens_of(tekken)
        ordinary_tokens = _ordinary_tokens_of(tekken)
        pattern = tekken["config"]["pattern"]
        bos_id = special_tokens.index("<s>")
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{name} is not a whole tekken.json ({error!r}). Download it again.") from None
    vocabulary = {token: token_id for token_id, token in enumerate(special_tokens + ordinary_tokens)}
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
    spec = {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": [special_token(token, token_id) for token_id, token in enumerate(special_tokens)],
        "normalizer": None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, byte_level]},
        "post_processor": _starting_with_bos(bos_id),
        "decoder": byte_level,
        "model": {"type": "BPE", "ignore_merges": True, "vocab": vocabulary, "merges": _merges_of(ordinary_tokens)},
    }
    return orjson.dumps(spec)


def _special_tokens_of(tekken: Json) -> list[str]:
    """They take the first ids, some of which are only reserved."""
    names = dict(enumerate(_UNLISTED_SPECIAL_TOKENS.split()))
    if tekken.get("special_tokens") is not None:
        names = {entry["rank"]: entry["token_str"] for entry in tekken["special_tokens"]}
    count = tekken["config"]["default_num_special_tokens"]
    return [names.get(token_id, f"<SPECIAL_{token_id}>") for token_id in range(count)]


def _ordinary_tokens_of(tekken: Json) -> list[str]:
    """The file may hold more tokens than its model uses."""
    count = tekken["config"]["default_vocab_size"] - tekken["config"]["default_num_special_tokens"]
    entries = tekken["vocab"][:count]
    if [entry["rank"] for entry in entries] != list(range(count)):
        raise ValueError(f"the ranks do not count from 0 to {count - 1}")
    return [base64.b64decode(entry["token_bytes"]).decode("latin-1").translate(_CHARACTER_OF) for entry in entries]


def _merges_of(tokens: list[str]) -> list[tuple[str, str]]:
    """Any two neighbours merge if together they spell a token, and the token of the lowest rank comes first."""
    known = set(tokens)
    merges = []
    for token in tokens:
        for cut in range(1, len(token)):
            if token[:cut] in known and token[cut:] in known:
                merges.append((token[:cut], token[cut:]))
    return merges


def _starting_with_bos(bos_id: int) -> Json:
    bos = {"SpecialToken": {"id": "<s>", "type_id": 0}}
    first = {"Sequence": {"id": "A", "type_id": 0}}
    second = {"Sequence": {"id": "B", "type_id": 0}}
    return {
        "type": "TemplateProcessing",
        "single": [bos, first],
        "pair": [bos, first, bos, second],
        "special_tokens": {"<s>": {"id": "<s>", "ids": [bos_id], "tokens": ["<s>"]}},
    }
