"""The fast path for BPE: gigatoken for the texts on which it is known to be right, the reference for the others."""

from collections.abc import Callable
from typing import Any

import numpy as np
import re2

from lmprep_common.text.audit import Audit
from lmprep_common.text.encoded import EncodedTexts, end_to_end
from lmprep_common.text.fast_kinds import FastSpec
from lmprep_common.text.gigatoken_engine import GigatokenEngine
from lmprep_common.text.token_matcher import TokenMatcher
from lmprep_common.text.tokenizer_json import special_token

# Short texts are encoded in one call, with a token of our own between them. gigatoken's call for batches is no
# faster, and imports awkward: 0.3 s and 45 MB in every worker. A separator outside ASCII would slow it by half.
_SEPARATOR = b"\0\x1e\0"
_SHORT_TEXT_BYTES = 1500
_FEWEST_JOINED = 32
_LONGEST_CHARACTER_BYTES = 4


class FastBpe:
    """Gives the same ids as `reference`, the tokenizer's own library. Its texts are valid UTF-8."""

    def __init__(self, spec: FastSpec, max_id: int, reference: Callable[[str], np.ndarray]) -> None:
        self._reference = reference
        self._screen = _Screen(spec)
        self._can_join = _can_join_texts(spec)
        self._separator_id = max_id + 257  # above the ids of any missing bytes
        added_tokens = list(spec.tokenizer_json["added_tokens"])
        if self._can_join:
            added_tokens.append(special_token(_SEPARATOR.decode(), self._separator_id))
        self._engine = GigatokenEngine(spec.tokenizer_json | {"added_tokens": added_tokens}, reference)
        self._audit = Audit(self._engine.encode, reference)

    def encode(self, data: bytes) -> np.ndarray:
        spells_separator = 0 in data and _SEPARATOR in data  # the search for one byte is much the quicker
        if spells_separator or self._screen.needs_reference(data):
            return self._reference(data.decode())
        ids = self._engine.encode(data)
        self._audit.earn(len(data))
        if self._audit.is_due():
            self._audit.check(data, ids)
        return ids

    def encode_batch(self, texts: list[bytes], before: np.ndarray, after: np.ndarray) -> EncodedTexts:
        """The ids of the texts, each between the markers `before` and `after`, whose dtype they take."""
        if not self._is_worth_joining(texts):
            return end_to_end(list(map(self.encode, texts)), before, after)
        encoded = self._encode_joined(texts, before, after)
        if encoded is not None:
            return encoded
        # Some text stands in the way. Halving finds it, and leaves most of the others joined.
        middle = len(texts) // 2
        first = self.encode_batch(texts[:middle], before, after)
        second = self.encode_batch(texts[middle:], before, after)
        return EncodedTexts(np.concatenate([first.ids, second.ids]), np.concatenate([first.lengths, second.lengths]))

    def _is_worth_joining(self, texts: list[bytes]) -> bool:
        if not self._can_join or self._engine.has_failed or len(texts) < _FEWEST_JOINED:
            return False
        estimated_bytes = 16 * sum(map(len, texts[::16]))
        return estimated_bytes <= len(texts) * _SHORT_TEXT_BYTES

    def _encode_joined(self, texts: list[bytes], before: np.ndarray, after: np.ndarray) -> EncodedTexts | None:
        """Encodes the texts in one call. Gives None if any needs the reference, or could be taken for a separator."""
        # Each marker has a separator to hold its place. Without markers, one ends each text and is taken out again.
        markers = np.concatenate([before, after])
        leading = len(before)
        trailing = len(after) if len(markers) else 1
        data = _join(texts, leading, trailing)
        if self._screen.needs_reference(data):
            return None
        ids = self._engine.encode(data)
        separators = np.flatnonzero(ids == self._separator_id)
        # No text ends in part of a separator or spells one, if there are just the NULs that we put in.
        if len(separators) != len(texts) * (leading + trailing) or _count_nuls(data) != 2 * len(separators):
            return None
        places = separators.reshape(len(texts), leading + trailing)
        ends = places[:, -1] + 1 if trailing else np.append(places[1:, 0], len(ids))
        lengths = np.diff(ends, prepend=0)

        self._audit.earn(len(data))
        for index in reversed(range(len(texts))):
            if not self._audit.is_due():
                break
            with_separators = ids[ends[index] - lengths[index] : ends[index]]
            self._audit.check(texts[index], with_separators[leading : lengths[index] - trailing])

        if not len(markers):
            return EncodedTexts(np.delete(ids, separators).astype(markers.dtype, copy=False), lengths - 1)
        ids = ids.astype(markers.dtype)
        ids[places] = markers
        return EncodedTexts(ids, lengths)


class _Screen:
    """Picks out the texts on which gigatoken and the reference may differ."""

    def __init__(self, spec: FastSpec) -> None:
        self._avoided_tokens = TokenMatcher(spec.avoided_tokens)
        self._missing_bytes = spec.missing_bytes
        self._disputed: Any = None
        if spec.disputed_characters:
            self._disputed = re2.compile(f"[{''.join(spec.disputed_characters)}]".encode())
        # Looking for the first bytes of those characters is far quicker than the pattern.
        self._disputed_first_bytes: set[int] = set()
        for span in spec.disputed_characters:
            self._disputed_first_bytes.update(end.encode()[0] for end in span.split("-"))

    def needs_reference(self, data: bytes) -> bool:
        if self._avoided_tokens.count(data):
            return True
        for byte in self._missing_bytes:
            if byte in data:
                return True
        present = [byte for byte in self._disputed_first_bytes if byte in data]
        if not present:
            return False
        start = min(map(data.find, present))
        end = max(map(data.rfind, present)) + _LONGEST_CHARACTER_BYTES
        return bool(self._disputed.search(data, start, end))


def _can_join_texts(spec: FastSpec) -> bool:
    if spec.tokenizer_json["model"].get("byte_fallback"):  # SentencePiece's kind marks where a text starts
        return False
    spellings = "".join(token["content"] for token in spec.tokenizer_json["added_tokens"])
    return set(_SEPARATOR.decode()).isdisjoint(spellings)


def _join(texts: list[bytes], leading: int, trailing: int) -> bytes:
    """The texts in one, with so many separators before and after each."""
    between = (_SEPARATOR * (trailing + leading)).join(texts)
    return b"".join([_SEPARATOR * leading, between, _SEPARATOR * trailing])


def _count_nuls(data: bytes) -> int:
    return len(data) - int(np.count_nonzero(np.frombuffer(data, np.uint8)))
