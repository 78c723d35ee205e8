"""gigatoken, used only where it is known to give the ids of `tokenizers`, and audited while it runs."""

import logging
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from typing import Any

import numpy as np
import re2

from lmprep_common import UserError
from lmprep_common.utf8 import utf8

log = logging.getLogger(__name__)

# Everything below holds for these releases: tests/text/test_tokenizer.py sweeps all code points to prove it.
CHECKED_VERSIONS = {"gigatoken": "0.10.", "tokenizers": "1.0."}
# The letters and digits new in Unicode 17, which only one of the two libraries knows.
_DISPUTED = (
    "88f c5c cdc a7ce-a7cf a7d2 a7d4 a7f1 10940-10959 10ec5-10ec7 11db0-11de9 16ea0-16ed3 16ff2-16ff6 187f8-187ff "
    "18d09-18df2 1e6c0-1e6ff 2b73a-2b73f 2cea2-2cead 323b0-33479"
)
_DISPUTED_RANGES = [[chr(int(code, 16)) for code in span.split("-")] for span in _DISPUTED.split()]
_DISPUTED_PATTERN = re2.compile(("[" + "".join("-".join(span) for span in _DISPUTED_RANGES) + "]").encode())
_DISPUTED_LEAD_BYTES = {end.encode()[0] for span in _DISPUTED_RANGES for end in span}
_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
CHECKED_SPLITS = (_SPLIT.replace("DIGITS", r"\p{N}{1,3}"), _SPLIT.replace("DIGITS", r"\p{N}"))  # GPT-4's, Qwen2's

_PROBE = "It's 12345 O'CLOCK'S,  \t x\r\n\n\n    def f(a_b):\n\treturn é e\u0301 中文。 Привет 🙂\u00a0\u2003 ... "
_FIRST_AUDIT_BYTES = 1 << 18  # every process compares its first documents with the reference,
_AUDIT_SHARE = 500  # and then one byte in this many
# gigatoken's cache of words has no bound of its own. One that outgrows the text is seldom hit, and is dropped early.
_SMALL_CACHE_BYTES, _LARGEST_CACHE_BYTES, _CACHE_BYTES_PER_BYTE = 28 << 20, 160 << 20, 2
_MEMORY_CHECK_BYTES = 2 << 20


class FastBpe:
    def __init__(self, content: bytes, reference: Callable[[str], np.ndarray]) -> None:
        self._content, self._reference = content, reference
        self._audit_credit = _FIRST_AUDIT_BYTES * _AUDIT_SHARE
        self._cached_text_bytes = self._checked_at = self._memory_floor = 0
        # Loaded on first use, and so in a worker: tables inherited through a fork are half as fast.
        self._encode: Callable[[bytes], np.ndarray] = self._load_and_encode

    def encode(self, text: str) -> np.ndarray:
        """`text` must not spell a special token: gigatoken always matches those."""
        data = utf8(text)
        size = len(data)
        if size != len(text) and _has_disputed_character(data):
            return self._reference(text)
        ids = self._encode(data)
        self._audit_credit += size
        if self._audit_credit > 0:
            self._audit_credit -= (size + 200) * _AUDIT_SHARE
            if not np.array_equal(ids, self._reference(text)):
                raise UserError(
                    f"gigatoken and tokenizers disagree on a document that starts {text[:60]!r}. "
                    "Delete the output folder and run with engine=reference."
                )
        self._cached_text_bytes += size
        if self._cached_text_bytes > self._checked_at + _MEMORY_CHECK_BYTES:
            self._bound_cache()
        return ids

    def _load_and_encode(self, data: bytes) -> np.ndarray:
        import gigatoken

        self._encode = lambda data: self._reference(data.decode())
        with suppress(RuntimeError, ValueError):  # it refuses this tokenizer
            fast = gigatoken.Tokenizer.from_json(self._content).backend.encode
            if np.array_equal(fast(_PROBE.encode()), self._reference(_PROBE)):
                self._encode = fast
        return self._encode(data)

    def _bound_cache(self) -> None:
        import psutil

        resident = psutil.Process().memory_info().rss
        self._checked_at, self._memory_floor = self._cached_text_bytes, min(self._memory_floor or resident, resident)
        earned = max(_SMALL_CACHE_BYTES, _CACHE_BYTES_PER_BYTE * self._cached_text_bytes)
        if resident - self._memory_floor > min(earned, _LARGEST_CACHE_BYTES):
            self._encode = self._load_and_encode
            self._cached_text_bytes = self._checked_at = self._memory_floor = 0


def is_checked(spec: dict[str, Any]) -> bool:
    """False if this tokenizer, or these library versions, are left to the reference."""
    if not _is_checked_kind(spec):
        return False
    for library, checked in CHECKED_VERSIONS.items():
        if not version(library).startswith(checked):
            log.info("%s %s is unchecked, so `tokenizers` does all the encoding.", library, version(library))
            return False
    return True


def _has_disputed_character(data: bytes) -> bool:
    return any(lead in data for lead in _DISPUTED_LEAD_BYTES) and bool(_DISPUTED_PATTERN.search(data))


def _is_checked_kind(spec: dict[str, Any]) -> bool:
    """Byte-level BPE as in GPT-2, NeoX, RoBERTa, OLMo 2, Llama 3 and Qwen2."""
    model, normalizer = spec["model"], spec.get("normalizer")
    if "merges" not in model or normalizer not in (None, {"type": "NFC"}):
        return False
    if any(model.get(key) for key in ("byte_fallback", "continuing_subword_prefix", "end_of_word_suffix")):
        return False
    for token in spec.get("added_tokens") or []:
        # Text that spells a special token goes to the reference, but normalizing could spell one unseen.
        if token["special"] and normalizer and token["normalized"]:
            return False
        if not token["special"] and (token["single_word"] or token["lstrip"] or token["rstrip"]):
            return False
    pre_tokenizer = spec.get("pre_tokenizer") or {}
    *splits, last = pre_tokenizer.get("pretokenizers") or [pre_tokenizer]
    if last.get("type") != "ByteLevel" or last.get("add_prefix_space", True):
        return False
    if last.get("use_regex", True):
        return not splits
    return (
        len(splits) == 1
        and splits[0].get("pattern", {}).get("Regex") in CHECKED_SPLITS
        and (splits[0]["behavior"], splits[0]["invert"]) in (("Isolated", False), ("Removed", True))
    )
