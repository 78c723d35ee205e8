"""Overlapping windows over tokens that arrive a piece at a time, cut as Cerebras's loader cuts them."""

from collections.abc import Iterable, Iterator

import numpy as np


def windows_over(
    documents: Iterable[Iterable[np.ndarray]], *, length: int, overlap: int, buffer_size: int, eos: np.ndarray
) -> Iterator[np.ndarray]:
    """Yields windows of `length` + 1 tokens. Each document comes as pieces of ids, and `eos` may be empty.

    The windows start afresh after the document that brings them to `buffer_size` tokens.
    """
    buffer = _Buffer(length, overlap, eos)
    for pieces in documents:
        added_before = buffer.added
        for ids in pieces:
            buffer.add(ids)
            if buffer.added >= buffer_size:  # the flush is certain, so it need not wait
                yield from buffer.regular_windows()
        if buffer.added == added_before:
            continue
        buffer.add(eos)
        if buffer.added >= buffer_size:
            yield from buffer.all_windows()
            buffer = _Buffer(length, overlap, eos)
    yield from buffer.all_windows()


class _Buffer:
    """The tokens between two flushes. It lets go of those that no later window needs."""

    def __init__(self, length: int, overlap: int, first: np.ndarray) -> None:
        self.added = len(first)
        self._size = length + 1
        self._step = length - overlap
        self._held = [first]
        self._next_start = 0
        self._covered = 0  # the end of the latest window

    def add(self, ids: np.ndarray) -> None:
        self._held.append(ids)
        self.added += len(ids)

    def regular_windows(self) -> Iterator[np.ndarray]:
        """Yields the whole windows that have not been given yet."""
        tokens = np.concatenate(self._held)
        let_go = self.added - len(tokens)
        self._held = [tokens[-self._size :]]
        while self._next_start + self._size <= self.added:
            start = self._next_start - let_go
            yield tokens[start : start + self._size]
            self._covered = self._next_start + self._size
            self._next_start += self._step

    def all_windows(self) -> Iterator[np.ndarray]:
        """Yields the regular windows and, if tokens are left over, one more that ends with the last of them."""
        yield from self.regular_windows()
        if self.added > max(1, self._covered):
            yield self._held[0]
