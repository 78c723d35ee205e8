"""Decides which tokenizers gigatoken is trusted with, and which texts it must still leave to their own library.

That library is called the reference. tests/text/test_tokenizer_fast.py sweeps all code points for each kind here.
"""

import string
import unicodedata
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import orjson

from lmprep_common.text.split_patterns import DISPUTED_BY_PATTERNS, NEW_LETTERS
from lmprep_common.text.token_matcher import TokenMatcher
from lmprep_common.text.tokenizer_json import (
    BYTE_OF,
    Json,
    character_ranges,
    normalizers_of,
    pre_tokenizers_of,
    special_token,
)
from lmprep_common.text.versions import are_checked

_NFC = {"type": "NFC"}
_PREPEND_SPACE = {"type": "Prepend", "prepend": "▁"}
_REPLACE_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
# Gemma's. It does nothing, since the normalizer has left no space.
_IDLE_SPLIT = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}
_SPLIT_DIGITS = {"type": "Digits", "individual_digits": True}
_NEVER_IN_UTF8 = {0xC0, 0xC1, *range(0xF5, 256)}
_NUMERALS_BEYOND_BASIC_PLANE = "10000-1d3ff 1d7ce-1f1ff 1fbf0-1fbf9"  # with much between them


@dataclass(kw_only=True)
class FastSpec:
    """A tokenizer as gigatoken gets it. A text that holds any of the rest goes to the reference."""

    tokenizer_json: Json
    avoided_tokens: list[str] = field(default_factory=list)
    disputed_characters: list[str] = field(default_factory=list)  # as parts of a character class
    missing_bytes: bytes = b""  # those that the vocabulary lacks


class _Handling(Enum):
    """What is done about one of a tokenizer's added tokens."""

    MATCH = auto()  # gigatoken matches it as the reference does
    IGNORE = auto()  # it stays text, so gigatoken need not know of it
    AVOID = auto()  # a text that spells it goes to the reference
    GIVE_UP = auto()  # normalizing could spell it unseen, so every text goes to the reference


def fast_spec_for_json(spec: Json, match_special: bool) -> FastSpec | None:
    """What gigatoken needs for a tokenizer.json with merges, or None if that is left to the reference."""
    model = spec["model"]
    has_affixes = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
    if has_affixes or spec.get("version", "1.0") != "1.0":
        return None
    fast = FastSpec(tokenizer_json=spec | {"added_tokens": []})
    # A special token that stays text still hides any ordinary added token that overlaps it.
    ignores_special = not match_special and not _can_overlap(spec["added_tokens"])
    for token in spec["added_tokens"]:
        handling = (
            _Handling.IGNORE if ignores_special and token["special"] else _handling_of(token, spec, match_special)
        )
        if handling is _Handling.GIVE_UP:
            return None
        if handling is _Handling.MATCH:
            fast.tokenizer_json["added_tokens"].append(token)
        elif handling is _Handling.AVOID:
            fast.avoided_tokens.append(token["content"])
    if model.get("byte_fallback"):
        is_trusted = _is_llama_kind(normalizers_of(spec), pre_tokenizers_of(spec)) and not model.get("ignore_merges")
    else:
        is_trusted = normalizers_of(spec) in ([], [_NFC]) and _adapt_byte_level(fast)
    return fast if is_trusted and are_checked("gigatoken", "tokenizers") else None


def fast_spec_for_model(content: bytes, model: Any) -> FastSpec | None:
    """What gigatoken needs for a SentencePiece model, or None. `model` is the SentencePieceProcessor of `content`."""
    has_byte_fallback = model.is_byte(model.piece_to_id("<0xFF>"))
    if not has_byte_fallback or not are_checked("gigatoken", "sentencepiece"):
        return None
    from gigatoken._load.sentencepiece import sentencepiece_to_tokenizer_json

    try:
        spec = orjson.loads(sentencepiece_to_tokenizer_json(content))
    except ValueError:  # not BPE
        return None
    normalizers = normalizers_of(spec)
    if not _is_llama_kind(normalizers, []) or any(model.is_unused(list(range(len(model))))):
        return None
    fast = FastSpec(tokenizer_json=spec | {"added_tokens": []})
    for token in spec["added_tokens"]:
        # SentencePiece never matches control symbols, and matches the user's after normalizing. gigatoken can do the
        # latter only where no space is prepended, as in Gemma.
        if not token["special"] and _PREPEND_SPACE not in normalizers:
            fast.tokenizer_json["added_tokens"].append(token | {"normalized": True})
        elif "▁" in token["content"]:
            return None
        else:
            fast.avoided_tokens.append(token["content"])
    return fast


def _can_overlap(added_tokens: list[Json]) -> bool:
    """Whether an ordinary added token can start within a special one."""
    ordinary = {token["content"] for token in added_tokens if not token["special"]}
    if not ordinary:
        return False
    starts = {token[:length] for token in ordinary for length in range(1, len(token) + 1)}
    whole = TokenMatcher(ordinary)
    for special in (token["content"] for token in added_tokens if token["special"]):
        if whole.count(special) or any(special[start:] in starts for start in range(len(special))):
            return True
    return False


def _handling_of(token: Json, spec: Json, match_special: bool) -> _Handling:
    is_plain = not (token["single_word"] or token["lstrip"] or token["rstrip"])
    can_match = is_plain and (match_special or not token["special"])
    normalizers = normalizers_of(spec)
    if not (token["normalized"] and normalizers):
        return _Handling.MATCH if can_match else _Handling.AVOID
    # This token is looked for in the normalized text, where its spelling may be new.
    is_nfc = normalizers == [_NFC]
    if is_nfc and token["special"]:
        return _Handling.GIVE_UP
    if not is_nfc and "▁" in token["content"]:
        return _Handling.GIVE_UP
    if can_match and not spec["model"].get("byte_fallback"):
        return _Handling.MATCH
    if is_nfc or " " in token["content"]:
        return _Handling.GIVE_UP
    return _Handling.AVOID


def _is_llama_kind(normalizers: list[Json], pre_tokenizers: list[Json]) -> bool:
    if normalizers:
        only_marks_spaces = normalizers in ([_PREPEND_SPACE, _REPLACE_SPACES], [_REPLACE_SPACES])
        return only_marks_spaces and pre_tokenizers in ([], [_IDLE_SPLIT])
    metaspace = {"type": "Metaspace", "replacement": "▁", "split": False}
    return any(pre_tokenizers == [metaspace | {"prepend_scheme": scheme}] for scheme in ("first", "always", "never"))


def _adapt_byte_level(fast: FastSpec) -> bool:
    """Completes `fast` for a byte-level tokenizer, and says whether its way of splitting text is a checked one."""
    spec = fast.tokenizer_json
    steps = pre_tokenizers_of(spec)
    if not steps:
        return False
    *splits, byte_level = steps
    if byte_level.get("type") != "ByteLevel" or byte_level.get("add_prefix_space", True):
        return False
    has_all_digits = set(string.digits) <= spec["model"]["vocab"].keys()
    _fill_in_missing_bytes(fast)
    if fast.missing_bytes and spec.get("normalizer"):
        return False
    if not byte_level.get("use_regex", True):
        return _adapt_own_patterns(fast, splits)
    spec["pre_tokenizer"] = byte_level
    fast.disputed_characters = character_ranges(NEW_LETTERS)
    if splits == [_SPLIT_DIGITS] and has_all_digits and not spec.get("normalizer"):
        _split_digits_by_added_tokens(fast)
        return True
    return not splits


def _fill_in_missing_bytes(fast: FastSpec) -> None:
    """gigatoken insists on all 256 bytes. Those that the vocabulary lacks get ids that no text will reach."""
    spec = fast.tokenizer_json
    vocabulary = spec["model"]["vocab"]
    missing = [character for character in BYTE_OF if character not in vocabulary]
    if not missing:
        return
    added_ids = [token["id"] for token in spec["added_tokens"]]
    first_free_id = max([*vocabulary.values(), *added_ids]) + 1
    fillers = {character: token_id for token_id, character in enumerate(missing, first_free_id)}
    spec["model"] = spec["model"] | {"vocab": vocabulary | fillers}
    fast.missing_bytes = bytes({BYTE_OF[character] for character in missing} - _NEVER_IN_UTF8)


def _adapt_own_patterns(fast: FastSpec, splits: list[Json]) -> bool:
    """The same as `_adapt_byte_level`, for a tokenizer that splits by other patterns than GPT-2's."""
    patterns = tuple(split.get("pattern", {}).get("Regex") for split in splits)
    if patterns not in DISPUTED_BY_PATTERNS:
        return False
    fast.disputed_characters = character_ranges(DISPUTED_BY_PATTERNS[patterns])
    behaviors = [("Isolated", False)]
    if len(splits) == 1:  # keeping only the matches is the same, if one pattern matches everything
        behaviors.append(("Removed", True))
    return all((split["behavior"], split["invert"]) in behaviors for split in splits)


def _split_digits_by_added_tokens(fast: FastSpec) -> None:
    """SmolLM2 and StarCoder keep digits apart. gigatoken lacks that step, but an added token cuts text alike."""
    vocabulary = fast.tokenizer_json["model"]["vocab"]
    fast.tokenizer_json["added_tokens"] += [special_token(digit, vocabulary[digit]) for digit in string.digits]
    beyond_ascii = map(chr, range(0x80, 0x10000))
    fast.disputed_characters += [character for character in beyond_ascii if unicodedata.category(character)[0] == "N"]
    fast.disputed_characters += character_ranges(_NUMERALS_BEYOND_BASIC_PLANE)
