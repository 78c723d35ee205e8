"""gigatoken, used only where it is known to give the reference library's ids, and audited while it runs."""

import re
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

import numpy as np
import orjson
import re2

from lmprep_common import UserError
from lmprep_common.text.fast_kinds import Plan
from lmprep_common.text.tokenizer_files import special_token

Batch = tuple[np.ndarray, np.ndarray]  # the texts' ids end to end as uint32, and how many each text has as int64

_PROBE = "It's 12345 O'CLOCK'S,  \t x\r\n\n\n    def f(a_b):\n\treturn é e\u0301 中文。 Привет 🙂\u00a0\u2003 ... "
_PROBE += "x".join(" " * length for length in range(40))  # SentencePiece's runs of spaces have tied scores
# Every process compares its first bytes with the reference, which may be 200 times as slow, and then one in this many.
_FIRST_AUDIT_BYTES, _AUDIT_SHARE, _LONGEST_AUDIT = 1 << 15, 4000, 1 << 12
# gigatoken's cache of words has no bound of its own. One that outgrows the text is seldom hit, and is dropped early.
_SMALL_CACHE_BYTES, _LARGEST_CACHE_BYTES, _CACHE_BYTES_PER_BYTE = 28 << 20, 160 << 20, 2
_MEMORY_CHECK_BYTES = 2 << 20
# Short texts are encoded in one call, with a token of our own between them. gigatoken's call for batches is no
# faster, and imports awkward: 0.3 s and 45 MB in every worker.
_SEPARATOR, _SHORT_TEXT, _FEWEST_JOINED = "\x1e\uffff", 1500, 32


class Spelling:
    """Finds tokens in text."""

    def __init__(self, tokens: Collection[str]) -> None:
        self._pattern = re.compile("|".join(map(re.escape, tokens)))
        # A search for one character is twenty times as fast as the pattern, and bars are rarer than brackets.
        self._clues = {"|" if "|" in token else token[0] for token in tokens}

    def count(self, text: str) -> int:
        for clue in self._clues:
            if clue in text:
                return len(self._pattern.findall(text))
        return 0


class FastBpe:
    def __init__(self, plan: Plan, max_id: int, reference: Callable[[str], np.ndarray]) -> None:
        added = plan.spec["added_tokens"]
        # SentencePiece's kind marks where a text starts, so its texts cannot be joined. Its cache grows faster, too.
        is_sentencepiece = plan.spec["model"].get("byte_fallback")
        self._small_cache_bytes = _LARGEST_CACHE_BYTES if is_sentencepiece else _SMALL_CACHE_BYTES
        spelt = "".join(token["content"] for token in added)
        self._joins = not is_sentencepiece and set(_SEPARATOR).isdisjoint(spelt)
        self._reference, self._separator_id = reference, max_id + 257  # above the ids of any missing bytes
        separator = [special_token(_SEPARATOR, self._separator_id)] if self._joins else []
        self._content = orjson.dumps(plan.spec | {"added_tokens": added + separator})
        self._avoided, self._missing_bytes = Spelling(plan.avoided), plan.missing_bytes
        self._disputed_lead_bytes = {end.encode()[0] for span in plan.disputed for end in span.split("-")}
        self._disputed: Any = plan.disputed and re2.compile(f"[{''.join(plan.disputed)}]".encode())
        self._audit_credit = _FIRST_AUDIT_BYTES * _AUDIT_SHARE
        self._cached_text_bytes = self._checked_at = self._memory_floor = 0
        # Loaded on first use, and so in a worker: tables inherited through a fork are half as fast.
        self._encode: Callable[[bytes], np.ndarray] = self._load_and_encode

    def encode(self, text: str) -> np.ndarray:
        data = text.encode()
        if (_SEPARATOR[0] in text and _SEPARATOR in text) or self._needs_reference(text, data):
            return self._reference(text)
        ids = self._encode(data)
        self._account_for(len(data))
        if self._audit_credit > 0:
            self._audit(text, ids)
        return ids

    def encode_batch(self, texts: list[str]) -> Batch:
        if not self._joins or len(texts) < _FEWEST_JOINED or sum(map(len, texts[::16])) * 16 > len(texts) * _SHORT_TEXT:
            return end_to_end(list(map(self.encode, texts)))
        joined = _SEPARATOR.join(texts)
        if not self._needs_reference(joined, data := joined.encode()):
            ids = self._encode(data)
            is_separator = ids == self._separator_id
            if len(places := np.flatnonzero(is_separator)) == len(texts) - 1:  # else a text spells it
                ids, lengths = ids[~is_separator], np.diff(places, prepend=-1, append=len(ids)) - 1
                self._account_for(len(data))
                index, end = len(texts) - 1, len(ids)
                while self._audit_credit > 0 and index >= 0:
                    self._audit(texts[index], ids[end - lengths[index] : end])
                    index, end = index - 1, end - lengths[index]
                return ids, lengths
        first, second = self.encode_batch(texts[: len(texts) // 2]), self.encode_batch(texts[len(texts) // 2 :])
        return np.concatenate((first[0], second[0])), np.concatenate((first[1], second[1]))

    def _needs_reference(self, text: str, data: bytes) -> bool:
        if self._avoided.count(text) or (self._missing_bytes and any(byte in data for byte in self._missing_bytes)):
            return True
        if len(data) != len(text):
            for lead in self._disputed_lead_bytes:
                if lead in data:
                    return bool(self._disputed.search(data))
        return False

    def _audit(self, text: str, ids: np.ndarray) -> None:
        if len(text) > _LONGEST_AUDIT:
            text = text[(len(text) - _LONGEST_AUDIT) // 2 :][:_LONGEST_AUDIT]
            ids = self._encode(text.encode())
        self._audit_credit -= (len(text.encode()) + 50) * _AUDIT_SHARE
        if not np.array_equal(ids, self._reference(text)):
            raise UserError(
                f"gigatoken and the tokenizer's own library disagree on a text that starts {text[:60]!r}. "
                "Delete the output folder and run with engine=reference."
            )

    def _load_and_encode(self, data: bytes) -> np.ndarray:
        import gigatoken

        with suppress(RuntimeError, ValueError):  # it refuses this tokenizer
            fast = gigatoken.Tokenizer.from_json(self._content).backend.encode
            if np.array_equal(fast(_PROBE.encode()), self._reference(_PROBE)):
                self._encode = fast
                return fast(data)
        self._joins, self._encode = False, lambda data: self._reference(data.decode())
        return self._encode(data)

    def _account_for(self, size: int) -> None:
        self._audit_credit += size
        self._cached_text_bytes += size
        if self._cached_text_bytes <= self._checked_at + _MEMORY_CHECK_BYTES:
            return
        import psutil

        resident = psutil.Process().memory_info().rss
        self._checked_at, self._memory_floor = self._cached_text_bytes, min(self._memory_floor or resident, resident)
        earned = max(self._small_cache_bytes, _CACHE_BYTES_PER_BYTE * self._cached_text_bytes)
        if resident - self._memory_floor > min(earned, _LARGEST_CACHE_BYTES):
            self._encode = self._load_and_encode
            self._cached_text_bytes = self._checked_at = self._memory_floor = 0


def end_to_end(each: list[np.ndarray]) -> Batch:
    ids = np.concatenate(each or [np.empty(0)], dtype=np.uint32, casting="unsafe")
    return ids, np.fromiter(map(len, each), np.int64, len(each))
