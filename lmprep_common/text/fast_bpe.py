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

Batch = tuple[np.ndarray, np.ndarray]  # the texts' ids end to end, and how many each text has as int64

_PROBE = "It's 12345 O'CLOCK'S,  \t x\r\n\n\n    def f(a_b):\n\treturn é e\u0301 中文。 Привет 🙂\u00a0\u2003 ... "
_PROBE += "x".join(" " * length for length in range(40))  # SentencePiece's runs of spaces have tied scores
# Every process compares its first bytes with the reference, which may be 200 times as slow, and then one in this many.
_FIRST_AUDIT_BYTES, _AUDIT_SHARE, _LONGEST_AUDIT = 1 << 15, 4000, 1 << 12
# gigatoken's cache of words has no bound of its own. One that outgrows the text is seldom hit, and is dropped early.
_SMALL_CACHE_BYTES, _LARGEST_CACHE_BYTES, _CACHE_BYTES_PER_BYTE = 28 << 20, 160 << 20, 2
_MEMORY_CHECK_BYTES = 2 << 20
# Short texts are encoded in one call, with a token of our own between them. gigatoken's call for batches is no
# faster, and imports awkward: 0.3 s and 45 MB in every worker. A separator outside ASCII would slow it by half.
_SEPARATOR, _SHORT_TEXT, _FEWEST_JOINED = "\0\x1e\0", 1500, 32


class TokenMatcher:
    """Finds tokens in text."""

    def __init__(self, tokens: Collection[str]) -> None:
        # A search for one character is twenty times as fast as the pattern, and bars are rarer than brackets.
        pattern, clues = "|".join(map(re.escape, tokens)), {"|" if "|" in token else token[0] for token in tokens}
        self._for_type: dict[type, tuple[Any, Any]] = {
            str: (re.compile(pattern), clues),
            bytes: (re.compile(pattern.encode()), [clue.encode() for clue in clues]),
        }

    def count(self, text: str | bytes) -> int:
        pattern, clues = self._for_type[bytes if isinstance(text, bytes) else str]
        for clue in clues:
            if clue in text:
                return len(pattern.findall(text))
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
        self._avoided, self._missing_bytes = TokenMatcher(plan.avoided), plan.missing_bytes
        self._disputed_lead_bytes = {end.encode()[0] for span in plan.disputed for end in span.split("-")}
        self._disputed: Any = plan.disputed and re2.compile(f"[{''.join(plan.disputed)}]".encode())
        self._audit_credit = _FIRST_AUDIT_BYTES * _AUDIT_SHARE
        self._cached_text_bytes = self._checked_at = self._memory_floor = 0
        # Loaded on first use, and so in a worker: tables inherited through a fork are half as fast.
        self._encode: Callable[[bytes], np.ndarray] = self._load_and_encode

    def encode(self, data: bytes) -> np.ndarray:
        if (0 in data and _SEPARATOR.encode() in data) or self._needs_reference(data):
            return self._reference(data.decode())
        ids = self._encode(data)
        self._account_for(len(data))
        if self._audit_credit > 0:
            self._audit(data, ids)
        return ids

    def encode_batch(self, texts: list[bytes], before: np.ndarray, after: np.ndarray) -> Batch:
        """The ids have the markers' dtype."""
        if not self._joins or len(texts) < _FEWEST_JOINED or sum(map(len, texts[::16])) * 16 > len(texts) * _SHORT_TEXT:
            return end_to_end(list(map(self.encode, texts)), before, after)
        # Each marker has a separator to hold its place. Without markers, the separators are taken out again.
        markers, separator = np.concatenate([before, after]), _SEPARATOR.encode()
        trailing = len(after) if len(markers) else 1
        each = len(before) + trailing
        data = (separator * each).join(
            [separator * len(before) + texts[0], *texts[1:-1], texts[-1] + separator * trailing]
        )
        if not self._needs_reference(data):
            ids = self._encode(data)
            places: Any = np.flatnonzero(ids == self._separator_id)
            # No text ends in part of a separator or spells one, if there are just the NULs that we put in.
            if len(places) == len(texts) * each and _count_nuls(data) == 2 * len(places):
                places = places.reshape(len(texts), each)
                ends = places[:, -1] + 1 if trailing else np.append(places[1:, 0], len(ids))
                lengths, index = np.diff(ends, prepend=0), len(texts) - 1
                self._account_for(len(data))
                while self._audit_credit > 0 and index >= 0:
                    self._audit(texts[index], ids[ends[index] - lengths[index] + len(before) : ends[index] - trailing])
                    index -= 1
                if not len(markers):
                    return np.delete(ids, places).astype(markers.dtype, copy=False), lengths - 1
                ids = ids.astype(markers.dtype)
                ids[places] = markers
                return ids, lengths
        halves = texts[: len(texts) // 2], texts[len(texts) // 2 :]
        first, second = (self.encode_batch(half, before, after) for half in halves)
        return np.concatenate((first[0], second[0])), np.concatenate((first[1], second[1]))

    def _needs_reference(self, data: bytes) -> bool:
        if self._avoided.count(data) or (self._missing_bytes and any(byte in data for byte in self._missing_bytes)):
            return True
        if not data.isascii():
            for lead in self._disputed_lead_bytes:
                if lead in data:
                    return bool(self._disputed.search(data))
        return False

    def _audit(self, data: bytes, ids: np.ndarray) -> None:
        if len(text := data.decode()) > _LONGEST_AUDIT:
            text = text[(len(text) - _LONGEST_AUDIT) // 2 :][:_LONGEST_AUDIT]
            ids = self._encode(data := text.encode())
        self._audit_credit -= (len(data) + 50) * _AUDIT_SHARE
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


def end_to_end(each: list[np.ndarray], before: np.ndarray, after: np.ndarray) -> Batch:
    parts = [part for ids in each for part in (before, ids, after) if len(part)]
    ids = np.concatenate(parts or [np.empty(0)], dtype=before.dtype, casting="unsafe")
    return ids, np.fromiter(map(len, each), np.int64, len(each)) + len(before) + len(after)


def _count_nuls(data: bytes) -> int:
    return len(data) - int(np.count_nonzero(np.frombuffer(data, np.uint8)))
