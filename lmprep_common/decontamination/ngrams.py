"""Finds the texts that share a run of words with an evaluation item. Hashes only propose a match; the words decide."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from lmprep_common.decontamination.words import TEXTS_AT_ONCE, Chunk, chunks_of, count_words, words_of


class Opening(NamedTuple):
    """A text of an item that is matched only from its start: whole, or by its first `ngram` words."""

    text: str
    item: int


class NgramIndex:
    """Matches any `ngram` words in a row of `items`, and the `openings`, none of which may be without words.

    It takes 10 to 12 bytes for each run, in arrays that forked workers share.
    """

    def __init__(self, items: Sequence[str], ngram: int, openings: Sequence[Opening] = ()) -> None:
        self._ngram = ngram
        all_runs = _RunTable(items, np.arange(len(items)), [ngram])
        self.has_runs = np.zeros(len(items), bool)  # for each item, whether it has `ngram` words
        for chunk in _chunks_after_borders(items, ngram):
            owners = chunk.owners(np.arange(chunk.words + 1))
            starts = np.flatnonzero(owners[:-ngram] == owners[ngram:])
            self.has_runs[owners[starts]] = True
            probes = np.flatnonzero(owners[: -all_runs.probe_words] == owners[all_runs.probe_words :])
            all_runs.add(chunk, starts, ngram, owners[starts], probes)
        self._tables = [all_runs]

        if openings:
            self._tables.append(_table_of_openings(openings, ngram))
        for table in self._tables:
            table.finish()

    def matches(self, texts: Sequence[str]) -> np.ndarray:
        """For each text, the number of an item that it shares a run with, or -1.

        Of the items that it shares `ngram` words with, that is the first one to hold its first such run.
        """
        found = np.full((len(self._tables), len(texts)), -1)
        for chunk in chunks_of(texts, self._ngram):
            for table, found_in_table in zip(self._tables, found, strict=True):
                table.search(chunk, found_in_table)
        return np.where(found[0] >= 0, found[0], found[-1])


class _RunTable:
    """Runs of words from `texts`, each of one of the `lengths`. `items` has the item that each text belongs to.

    A look-up in so large an array is slow, so a document is only probed at every few words, with a shorter run. Any
    shared run holds a whole probe near its start. A Bloom filter knows the texts' probes, and only the runs around
    those that it knows are looked up.
    """

    def __init__(self, texts: Sequence[str], items: np.ndarray, lengths: list[int]) -> None:
        self._items = items
        self._lengths = lengths
        self._number_bits = len(texts).bit_length()
        self._spelling_of = functools.lru_cache(1024)(lambda number: _spelled(words_of(texts[number])))
        self.stride = min(lengths) // 4 + 1
        self.probe_words = min(lengths) - self.stride + 1
        self._added_keys: list[np.ndarray] = []
        self._added_probes: list[np.ndarray] = []

    def add(
        self, chunk: Chunk, starts: np.ndarray, lengths: int | np.ndarray, numbers: np.ndarray, probes: np.ndarray
    ) -> None:
        """Adds the runs at `starts`, which are of the texts with these `numbers`, and the probes at `probes`."""
        self._added_keys.append(self._high_bits(chunk.hashes(starts, lengths)) | numbers.astype(np.uint64))
        self._added_probes.append(chunk.hashes(probes, self.probe_words))

    def finish(self) -> None:
        probe_count = sum(map(len, self._added_probes))
        self._filter = np.zeros(1 << max(probe_count // 4, 1024).bit_length(), np.uint64)
        while self._added_probes:
            np.bitwise_or.at(self._filter, *self._slots_and_bits(self._added_probes.pop()))
        # A key is a run's hash, with the number of its text in the low bits. The last key only ends searches.
        self._keys = np.concatenate([*self._added_keys, [~np.uint64(0)]])
        self._added_keys.clear()
        self._keys.sort()

    def search(self, chunk: Chunk, found: np.ndarray) -> None:
        """Enters an item in `found` for each document that has none yet, and that holds a run in this chunk."""
        probes = np.arange(self.stride - 1, chunk.words - self.probe_words + 1, self.stride)
        slots, bits = self._slots_and_bits(chunk.hashes(probes, self.probe_words))
        known = probes[self._filter.take(slots) & bits == bits]
        if not len(known):
            return
        near_known = (known[:, None] + np.arange(1 - self.stride, 1)).ravel()
        for length in self._lengths:
            starts = near_known[near_known + length <= chunk.words]
            owners = chunk.owners(starts)
            is_early = np.arange(len(starts)) - owners.searchsorted(owners) < 2 * self.stride
            for is_in_turn in (is_early, ~is_early):  # a document's first few runs mostly settle it
                is_open = is_in_turn & (found[owners] < 0)
                if is_open.any():
                    self._look_up(chunk, starts[is_open], length, owners[is_open], found)

    def _look_up(self, chunk: Chunk, starts: np.ndarray, length: int, owners: np.ndarray, found: np.ndarray) -> None:
        wanted = self._high_bits(chunk.hashes(starts, length))
        places = self._keys.searchsorted(wanted)
        for hit in np.flatnonzero(self._high_bits(self._keys[places]) == wanted).tolist():
            if found[owners[hit]] >= 0:
                continue
            words = chunk.run(starts[hit], length)
            if len(words) == length:
                found[owners[hit]] = self._item_with(_spelled(words), wanted[hit], places[hit])

    def _item_with(self, spelling: str, high_bits: np.uint64, place: int) -> int:
        """The item of the first text, among the keys from `place` on that have `high_bits`, to hold a run; or -1."""
        while place < len(self._keys) - 1 and self._high_bits(self._keys[place]) == high_bits:
            number = int(self._keys[place] - high_bits)
            if spelling in self._spelling_of(number):
                return int(self._items[number])
            place += 1
        return -1

    def _high_bits(self, hashes: np.ndarray) -> np.ndarray:
        return hashes >> self._number_bits << self._number_bits

    def _slots_and_bits(self, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """All of a probe's bits are in one slot of the filter, so that it misses the processor's cache only once."""
        slots = hashes >> (65 - len(self._filter).bit_length())
        bits = 1 << (hashes >> 12 & 63) | 1 << (hashes >> 18 & 63) | 1 << (hashes >> 24 & 63)
        return slots.view(np.int64), bits


def _table_of_openings(openings: Sequence[Opening], ngram: int) -> _RunTable:
    texts = [opening.text for opening in openings]
    lengths = np.minimum(count_words(texts), ngram)
    table = _RunTable(texts, np.array([opening.item for opening in openings]), np.unique(lengths).tolist())
    for chunk in _chunks_after_borders(texts, int(lengths.max())):
        starts = chunk.borders + 1
        starts = starts[starts < chunk.words]
        numbers = chunk.owners(starts)
        is_whole = starts + lengths[numbers] <= chunk.words
        starts = starts[is_whole]
        numbers = numbers[is_whole]
        table.add(chunk, starts, lengths[numbers], numbers, (starts[:, None] + np.arange(table.stride)).ravel())
    return table


def _chunks_after_borders(texts: Sequence[str], longest_run: int) -> Iterator[Chunk]:
    """Chunks in which every text follows a border."""
    for first in range(0, len(texts), TEXTS_AT_ONCE):
        yield from chunks_of(["", *texts[first : first + TEXTS_AT_ONCE]], longest_run + 1, texts_before=first - 1)


def _spelled(words: list[str]) -> str:
    return f" {' '.join(words)} "
