"""Finds the spellings of given tokens in text."""

import functools
import itertools
import os
import re
from collections.abc import Collection
from typing import Any

import numpy as np

# From this many texts up, one search through all of them is quicker than a call for each.
_FEWEST_JOINED = 2000


class TokenMatcher:
    """Finds where a text, given as `str` or as UTF-8, spells one of `tokens`. Of two at one place, the longer wins."""

    def __init__(self, tokens: Collection[str]) -> None:
        self._tokens = sorted(set(tokens) - {""})
        # Every token holds one of these characters. A search for one is twenty times as fast as the pattern, and
        # bars are rarer than brackets.
        self._clues = list({"|" if "|" in token else token[0] for token in self._tokens})
        self._utf8_clues = [clue.encode() for clue in self._clues]

    @functools.cached_property
    def pattern(self) -> re.Pattern[str]:
        return re.compile(_any_of(self._tokens) if self._tokens else "(?!)")

    @functools.cached_property
    def _utf8_pattern(self) -> re.Pattern[bytes]:
        return re.compile(self.pattern.pattern.encode())

    def count(self, text: str | bytes) -> int:
        if isinstance(text, bytes):
            for utf8_clue in self._utf8_clues:
                if utf8_clue in text:
                    return len(self._utf8_pattern.findall(text))
            return 0
        for clue in self._clues:
            if clue in text:
                return len(self.pattern.findall(text))
        return 0

    def count_each(self, texts: list[Any]) -> np.ndarray:
        """The count for each of the texts, which are all `str` or all `bytes`."""
        if not self._tokens:
            return np.zeros(len(texts), np.int64)
        if len(texts) >= _FEWEST_JOINED:
            separator = b"\0" if isinstance(texts[0], bytes) else "\0"
            if not self.count(separator.join(texts)):
                return np.zeros(len(texts), np.int64)
        return np.fromiter(map(self.count, texts), np.int64, len(texts))


def _any_of(tokens: list[str]) -> str:
    """A pattern for sorted, distinct tokens. It tests a shared start once, which matters when there are hundreds."""
    shared = os.path.commonprefix(tokens)  # noqa: RUF071  # these are not paths
    if len(tokens) == 1:
        return re.escape(shared)
    rests = [token[len(shared) :] for token in tokens]
    branches = [_any_of(list(group)) for _, group in itertools.groupby(rests, key=lambda rest: rest[:1])]
    # A token that ends here sorts first, and must be tried last.
    return f"{re.escape(shared)}(?:{'|'.join(reversed(branches))})"
