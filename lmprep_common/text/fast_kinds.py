"""The tokenizers that gigatoken is trusted with. tests/text/test_tokenizer_fast.py sweeps all code points for each."""

import logging
import unicodedata
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any

import orjson

from lmprep_common.text.tokenizer_files import special_token

log = logging.getLogger(__name__)

CHECKED_VERSIONS = {"gigatoken": ("0.10.",), "tokenizers": ("0.22.", "0.23.", "1.0."), "sentencepiece": ("0.2.",)}
# How byte-level vocabularies write each byte.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
BYTE_OF = {chr(b): b for b in _VISIBLE} | {chr(256 + n): b for n, b in enumerate(sorted({*range(256)} - {*_VISIBLE}))}

# gigatoken splits text by Unicode 17, and every checked `tokenizers` by Unicode 16.
_NEW_LETTERS = (
    "88f c5c cdc a7ce-a7cf a7d2 a7d4 a7f1 10940-10959 10ec5-10ec7 11db0-11de9 16ea0-16ed3 16ff2-16ff6 187f8-187ff "
    "18d09-18df2 1e6c0-1e6ff 2b73a-2b73f 2cea2-2cead 323b0-33479"
)
_NEW_MARKS = "1acf-1aeb 10efa-10efb 11b60-11b67"
_NEW_SYMBOLS = (
    "20c1 2b96 fbc3-fbd2 fd90-fd91 fdc8-fdce 10ed0-10ed8 1ccfa-1ccfc 1ceba-1cef0 1f6d8 1f777-1f77a 1f8d0-1f8d8 "
    "1fa54-1fa57 1fa8a 1fa8e 1fac8 1facd 1faea 1faef 1fbfa"
)
_CONTRACTION, _SPACES = "(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT4 = _CONTRACTION + "|" + _LEAD + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
_O200K = f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?|"
_O200K += r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _SPACES
_DEEPSEEK = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|"""
    "[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
)
_DISPUTED_BY_SPLITS = {
    (_GPT4,): _NEW_LETTERS,
    (_GPT4.replace("{1,3}", ""),): _NEW_LETTERS,  # Qwen2's
    (_O200K,): f"{_NEW_LETTERS} {_NEW_MARKS} 295",
    _DEEPSEEK: f"{_NEW_LETTERS} {_NEW_MARKS} {_NEW_SYMBOLS}",
}
_PREPEND = {"type": "Prepend", "prepend": "▁"}
_REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_IDLE_SPLIT = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}


@dataclass
class Plan:
    spec: dict[str, Any]  # the tokenizer.json for gigatoken
    avoided: list[str]  # tokens whose spelling leaves a text to the reference
    disputed: list[str] = field(default_factory=list)  # and characters that do, as in a character class,
    missing_bytes: bytes = b""  # and bytes that the vocabulary lacks


def plan_for_json(spec: dict[str, Any], match_special: bool) -> Plan | None:
    """None if the tokenizer is left to the reference."""
    model, normalizers = spec["model"], steps_of(spec.get("normalizer"), "normalizers")
    splits = steps_of(spec.get("pre_tokenizer"), "pretokenizers")
    has_affixes = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
    if "merges" not in model or has_affixes or spec.get("version", "1.0") != "1.0":
        return None
    plan = Plan(spec | {"added_tokens": []}, [])
    for token in spec["added_tokens"]:
        is_rewritten = token["normalized"] and normalizers
        if is_rewritten and (token["special"] if normalizers == [{"type": "NFC"}] else "▁" in token["content"]):
            return None  # normalizing could spell it unseen
        is_plain = not (token["single_word"] or token["lstrip"] or token["rstrip"])
        if is_plain and (match_special or not token["special"]) and not (is_rewritten and model.get("byte_fallback")):
            plan.spec["added_tokens"].append(token)
        elif is_rewritten and (normalizers == [{"type": "NFC"}] or " " in token["content"]):
            return None
        else:
            plan.avoided.append(token["content"])
    if model.get("byte_fallback"):
        is_checked = _is_llama_kind(normalizers, splits) and not model.get("ignore_merges")
    else:
        is_checked = normalizers in ([], [{"type": "NFC"}]) and _settle_byte_level(plan, splits)
    return plan if is_checked and _are_checked("gigatoken", "tokenizers") else None


def plan_for_model(content: bytes, model: Any) -> Plan | None:
    """`model` is the SentencePieceProcessor of `content`."""
    if not model.is_byte(model.piece_to_id("<0xFF>")) or not _are_checked("gigatoken", "sentencepiece"):
        return None
    from gigatoken._load.sentencepiece import sentencepiece_to_tokenizer_json

    try:
        spec = orjson.loads(sentencepiece_to_tokenizer_json(content))
    except ValueError:  # not BPE
        return None
    normalizers = steps_of(spec["normalizer"], "normalizers")
    if not _is_llama_kind(normalizers, []) or any(model.is_unused(list(range(len(model))))):
        return None
    # SentencePiece never matches control symbols, and matches the user's after normalizing. gigatoken can do the
    # latter only where no space is prepended, as in Gemma.
    matched = [
        t | {"normalized": True} for t in spec["added_tokens"] if not t["special"] and _PREPEND not in normalizers
    ]
    avoided = [t["content"] for t in spec["added_tokens"] if t["special"] or _PREPEND in normalizers]
    if any("▁" in token for token in avoided):
        return None
    return Plan(spec | {"added_tokens": matched}, avoided)


def characters(codes: str) -> list[str]:
    return ["-".join(chr(int(code, 16)) for code in span.split("-")) for span in codes.split()]


def _is_llama_kind(normalizers: list[dict], splits: list[dict]) -> bool:
    if normalizers:
        return normalizers in ([_PREPEND, _REPLACE], [_REPLACE]) and splits in ([], [_IDLE_SPLIT])
    metaspace = {"type": "Metaspace", "replacement": "▁", "split": False}
    return any(splits == [metaspace | {"prepend_scheme": scheme}] for scheme in ("first", "always", "never"))


def _settle_byte_level(plan: Plan, steps: list[dict]) -> bool:
    """Whether the splitting is a checked one. If so, completes the plan."""
    *splits, last = steps or [{}]
    if last.get("type") != "ByteLevel" or last.get("add_prefix_space", True):
        return False
    vocabulary = plan.spec["model"]["vocab"]
    if missing := [byte for byte in BYTE_OF if byte not in vocabulary]:  # gigatoken insists on all 256
        first_free = 1 + max([*vocabulary.values(), *(token["id"] for token in plan.spec["added_tokens"])])
        fillers = {byte: first_free + n for n, byte in enumerate(missing)}
        plan.spec["model"] = plan.spec["model"] | {"vocab": vocabulary | fillers}
        plan.missing_bytes = bytes({BYTE_OF[byte] for byte in missing} - {0xC0, 0xC1, *range(0xF5, 256)})  # not UTF-8
        if plan.missing_bytes and plan.spec.get("normalizer"):
            return False
    if not last.get("use_regex", True):
        disputed = _DISPUTED_BY_SPLITS.get(tuple(split.get("pattern", {}).get("Regex") for split in splits))
        plan.disputed = characters(disputed or "")
        # Keeping only the matches is the same if one pattern matches everything.
        behaviors = [("Isolated", False)] + [("Removed", True)] * (len(splits) == 1)
        return bool(disputed) and all((split["behavior"], split["invert"]) in behaviors for split in splits)
    plan.spec["pre_tokenizer"], plan.disputed = last, characters(_NEW_LETTERS)
    if splits == [{"type": "Digits", "individual_digits": True}] and set("0123456789") <= vocabulary.keys():
        # SmolLM2 and StarCoder. gigatoken lacks this step, but an added token cuts the text in the same way.
        plan.spec["added_tokens"] += [special_token(digit, vocabulary[digit]) for digit in "0123456789"]
        plan.disputed += [c for c in map(chr, range(0x80, 0x10000)) if unicodedata.category(c)[0] == "N"]
        plan.disputed += characters("10000-1d3ff 1d7ce-1f1ff 1fbf0-1fbf9")
        return not plan.spec.get("normalizer")
    return not splits


def steps_of(component: dict[str, Any] | None, key: str) -> list[dict]:
    return component.get(key, [component]) if component else []


def _are_checked(*libraries: str) -> bool:
    for library in libraries:
        if not version(library).startswith(CHECKED_VERSIONS[library]):
            log.warning("%s %s is unchecked, so text is encoded without gigatoken, slowly.", library, version(library))
            return False
    return True
