"""Finds the spellings of given tokens in text."""

import re
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

# From this many texts up, one search through all of them is quicker than a call for each.
_FEWEST_JOINED = 2000


class _Search(NamedTuple):
    """What a search needs, as `str` or as `bytes`."""

    pattern: re.Pattern[Any]
    clues: list[Any]  # every token holds one of these characters


class TokenMatcher:
    """Counts how often a text, given as `str` or as UTF-8, spells one of `tokens`."""

    def __init__(self, tokens: Collection[str]) -> None:
        pattern = "|".join(map(re.escape, tokens))
        # A search for one character is twenty times as fast as the pattern, and bars are rarer than brackets.
        clues = {"|" if "|" in token else token[0] for token in tokens}
        self._in_str = _Search(re.compile(pattern), list(clues))
        self._in_bytes = _Search(re.compile(pattern.encode()), [clue.encode() for clue in clues])

    def count(self, text: str | bytes) -> int:
        search = self._in_bytes if isinstance(text, bytes) else self._in_str
        for clue in search.clues:
            if clue in text:
                return len(search.pattern.findall(text))
        return 0

    def count_each(self, texts: list[Any]) -> np.ndarray:
        """The count for each of the texts, which are all `str` or all `bytes`."""
        if not self._in_str.clues:
            return np.zeros(len(texts), np.int64)
        if len(texts) >= _FEWEST_JOINED:
            separator = b"\0" if isinstance(texts[0], bytes) else "\0"
            if not self.count(separator.join(texts)):
                return np.zeros(len(texts), np.int64)
        return np.fromiter(map(self.count, texts), np.int64, len(texts))
