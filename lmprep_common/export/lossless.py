"""Tells the tokenizers that never give two texts the same ids. Any that is not known to be such is taken not to be."""

from lmprep_common.text.split_patterns import GPT4, O200K, QWEN2, TEKKEN
from lmprep_common.text.tokenizer_json import BYTE_OF, Json, normalizers_of, parse_json, pre_tokenizers_of

_PATTERNS_THAT_MATCH_EVERYTHING = (*GPT4, *QWEN2, *O200K, *TEKKEN)


def is_lossless(saved: bytes) -> bool:
    """Whether this saved tokenizer is a byte-level BPE that has every byte, and changes or drops none."""
    if not saved.lstrip().startswith(b"{"):
        return False
    spec = parse_json(saved, "The saved tokenizer")
    model = spec["model"]
    steps = pre_tokenizers_of(spec)
    if "merges" not in model or normalizers_of(spec) or not steps:
        return False
    *splits, last = steps
    is_byte_level = last["type"] == "ByteLevel" and not last.get("add_prefix_space", True)
    has_affixes = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
    has_every_byte = BYTE_OF.keys() <= model["vocab"].keys() and not has_affixes
    strips_spaces = any(token.get("lstrip") or token.get("rstrip") for token in spec.get("added_tokens", []))
    return is_byte_level and has_every_byte and not strips_spaces and all(map(_keeps_all, splits))


def _keeps_all(split: Json) -> bool:
    if split["type"] != "Split":
        return split["type"] == "Digits"
    if split["behavior"] == "Removed":  # inverted, it keeps just the matches
        return split["invert"] and split["pattern"].get("Regex") in _PATTERNS_THAT_MATCH_EVERYTHING
    return True
