"""Shuffles and selects documents in bounded memory: their rows are sorted on disk, and their tokens read on demand."""

import hashlib
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import numpy as np

from lmprep_common.storage.corpus import ROW, Corpus, with_offsets
from lmprep_common.storage.disk_array import DiskArray, View, scratch_path, spill
from lmprep_common.storage.spans import Spans, map_spans, merge_adjacent

ROWS_IN_MEMORY = 1 << 20
_MOST_BUCKETS = 128  # each is an open file while rows are dealt out
_READ_ROWS = 1 << 17
_WINDOW_ROWS = 1 << 15

SortKey = Callable[[np.ndarray], np.ndarray]  # gives a uint64 for each row of a block


def scramble(values: np.ndarray, *seed: object) -> np.ndarray:
    """Gives random-looking keys, distinct for distinct values. Unlike NumPy's generators, it is fixed for all time."""
    return splitmix64(values.astype(np.uint64) + np.uint64(_salt_of(seed)))


def _salt_of(seed: tuple[object, ...]) -> int:
    return int.from_bytes(hashlib.sha256(repr(seed).encode()).digest()[:8], "little")


def splitmix64(keys: np.ndarray) -> np.ndarray:
    """SplitMix64's one-to-one mixing of 64-bit values, by Steele, Lea and Flood, with Stafford's constants."""
    keys = keys * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        keys ^= keys >> np.uint64(shift)
        keys *= np.uint64(factor)
    return keys ^ (keys >> np.uint64(31))


def permutation(count: int, *seed: object) -> list[int]:
    """The numbers below `count`, shuffled."""
    return np.argsort(scramble(np.arange(count), *seed)).tolist()


def sorted_rows(
    blocks: Iterable[np.ndarray],
    count: int,
    key: SortKey,
    scratch: Path,
    bounds: tuple[int, int] = (0, 2**64),
    dtype: np.dtype = ROW,
) -> Iterator[np.ndarray]:
    """Sorts at most `count` rows stably, by a `key` that is at least the first of `bounds` and below the second.

    Rows that do not fit in memory are dealt into files by ranges of the key, and each file is sorted in turn. Keys that
    are spread evenly take one such pass. Rows with equal keys come in one block, unless they exceed the memory.
    """
    low, high = bounds
    if high - low == 1:
        yield from blocks
        return
    if count <= ROWS_IN_MEMORY:
        yield sorted_in_memory(joined_rows(blocks, dtype), key)
        return
    for path in dealt_runs(blocks, count, key, scratch, bounds, dtype):
        if path.stat().st_size <= ROWS_IN_MEMORY * dtype.itemsize:
            yield sorted_in_memory(np.fromfile(path, dtype), key)
        else:
            yield from _blocks_of(path, dtype)  # which all have one key
        path.unlink()


def dealt_runs(
    blocks: Iterable[np.ndarray],
    count: int,
    key: SortKey,
    folder: Path,
    bounds: tuple[int, int] = (0, 2**64),
    dtype: np.dtype = ROW,
) -> Iterator[Path]:
    """Deals rows into files by ranges of their keys, the lowest first. Each fits in memory, or has only one key."""
    bucket_count = min(_MOST_BUCKETS, -(-4 * count // ROWS_IN_MEMORY))
    paths = [scratch_path(folder) for _ in range(bucket_count)]
    _deal(blocks, key, bounds, paths)
    for path in paths:
        size = path.stat().st_size // dtype.itemsize
        if size > ROWS_IN_MEMORY:
            low, high = _bounds_of(path, key, dtype)
            if high - low > 1:
                yield from dealt_runs(_blocks_of(path, dtype), size, key, folder, (low, high), dtype)
                path.unlink()
                continue
        if size:
            yield path
        else:
            path.unlink()


def _deal(blocks: Iterable[np.ndarray], key: SortKey, bounds: tuple[int, int], paths: list[Path]) -> None:
    """Writes the rows to the files, each of which takes an equal part of the keys' range."""
    low, high = bounds
    width = -(-(high - low) // len(paths))
    with ExitStack() as stack:
        files = [stack.enter_context(path.open("wb")) for path in paths]
        for rows in blocks:
            buckets = ((key(rows) - np.uint64(low)) // np.uint64(width)).astype(np.uint8)
            grouped = rows.take(np.argsort(buckets, kind="stable"))
            ends = np.cumsum(np.bincount(buckets, minlength=len(paths)))
            for file, group in zip(files, np.split(grouped, ends[:-1]), strict=True):
                file.write(group.data)


def _bounds_of(path: Path, key: SortKey, dtype: np.dtype) -> tuple[int, int]:
    """The lowest key in a file, and one more than the highest."""
    lowest = 2**64
    highest = 0
    for rows in _blocks_of(path, dtype):
        keys = key(rows)
        lowest = min(lowest, int(keys.min()))
        highest = max(highest, int(keys.max()))
    return lowest, highest + 1


def joined_rows(blocks: Iterable[np.ndarray], dtype: np.dtype) -> np.ndarray:
    """Blocks of this dtype, end to end. They are joined as bytes, since NumPy would copy a column at a time."""
    opaque = np.dtype((np.void, dtype.itemsize))
    return np.concatenate([np.empty(0, opaque), *(block.view(opaque) for block in blocks)]).view(dtype)


def sorted_in_memory(rows: np.ndarray, key: SortKey) -> np.ndarray:
    return rows.take(_stable_order(key(rows))) if len(rows) else rows


def _stable_order(keys: np.ndarray) -> np.ndarray:
    """Does what a stable argsort does, several times as fast: it sorts words of a key's high bits and its place."""
    place_bits = len(keys).bit_length()
    words = keys - keys.min()
    lost_bits = max(0, int(words.max()).bit_length() + place_bits - 64)
    words >>= np.uint64(lost_bits)
    words <<= np.uint64(place_bits)
    words |= np.arange(len(keys), dtype=np.uint64)
    words.sort()
    order = (words & np.uint64((1 << place_bits) - 1)).view(np.int64)
    if lost_bits:  # keys that share their high bits are not in order yet
        words >>= np.uint64(place_bits)
        is_like_next = words[:-1] == words[1:]
        tied = np.flatnonzero(np.append(is_like_next, False) | np.append(False, is_like_next))
        order[tied] = order[tied][np.argsort(keys[order[tied]], kind="stable")]
    return order


def _blocks_of(path: Path, dtype: np.dtype) -> Iterator[np.ndarray]:
    with path.open("rb") as file:
        while len(rows := np.fromfile(file, dtype, _READ_ROWS)):
            yield rows


@dataclass(frozen=True, kw_only=True)
class Shuffle:
    """Blocks of ROW that are shuffled when they are gone through."""

    blocks: Iterable[np.ndarray]  # not yet shuffled
    count: int  # at most
    scratch: Path
    salt: int

    def __iter__(self) -> Iterator[np.ndarray]:
        return sorted_rows(self.blocks, self.count, shuffle_key(self.salt), self.scratch)


def shuffled_rows(blocks: Iterable[np.ndarray], count: int, scratch: Path, *seed: object) -> Shuffle:
    """Shuffles blocks of ROW. The result does not depend on the order in which they come."""
    return Shuffle(blocks=blocks, count=count, scratch=scratch, salt=_salt_of(seed))


def shuffle_key(salt: int) -> SortKey:
    def key(rows: np.ndarray) -> np.ndarray:
        # No corpus has 2^48 tokens, so the copies of a document get keys of their own.
        copies = rows["copy"].astype(np.uint64) << np.uint64(48)
        return splitmix64(rows["start"].astype(np.uint64) + copies + np.uint64(salt))

    return key


def selection(corpus: Corpus, blocks: Iterable[np.ndarray] | DiskArray) -> Corpus:
    """The documents that `blocks` lists, by their rows in `corpus`, in that order. No token is read."""
    rows = blocks if isinstance(blocks, DiskArray) else spill(blocks, ROW, corpus.scratch)
    spans = SpanTable(rows)

    def sequence_lengths(window: np.ndarray) -> np.ndarray:
        if (window["sequences"] == 1).all():
            return window["length"]
        return corpus.sequence_lengths.gather(window["first_sequence"], window["sequences"])

    return Corpus(
        tokens=spans.view_of(corpus.tokens),
        sequence_lengths=spill(map(sequence_lengths, _windows(rows)), corpus.sequence_lengths.dtype, corpus.scratch),
        documents=len(rows),
        rows=lambda: with_offsets(rows.blocks()),
        scratch=corpus.scratch,
        mask=None if corpus.mask is None else spans.view_of(corpus.mask),
        key=corpus.key,
        split=corpus.split,
    )


class SpanTable:
    """More spans than fit in memory: the columns `start` and `length` of a table on disk."""

    def __init__(self, rows: DiskArray) -> None:
        self._rows = rows
        sums = (int(window["length"].sum(dtype=np.int64)) for window in _windows(rows))
        self._window_bounds = list(accumulate(sums, initial=0))

    def view_of(self, array: DiskArray) -> DiskArray:
        """These spans of `array`, end to end. If it can, the view points straight into the array's backing array."""
        length = self._window_bounds[-1]
        if array.backing_array is array or not array.has_few_spans or len(array) == 0:
            return View(array, array.dtype, length, self._locate, has_few_spans=False)
        layout = merge_adjacent(array.spans(0, len(array)))

        def locate(start: int, stop: int) -> Spans:
            spans = self._locate(start, stop)
            if len(layout.starts) == 1:
                return Spans(spans.starts + layout.starts[0], spans.lengths)
            return map_spans(layout, spans)

        return View(array.backing_array, array.dtype, length, locate, has_few_spans=False)

    def _locate(self, start: int, stop: int) -> Spans:
        bounds = self._window_bounds
        found = []
        while start < stop:
            number = bisect_right(bounds, start) - 1
            end = min(stop, bounds[number + 1])
            window = _window(self._rows, number)
            spans = Spans(window["start"].astype(np.int64), window["length"].astype(np.int64))
            if (start, end) != (bounds[number], bounds[number + 1]):
                spans = map_spans(spans, Spans.between(start - bounds[number], end - bounds[number]))
            found.append(spans)
            start = end
        return Spans.concatenate(found)


def _window(rows: DiskArray, number: int) -> np.ndarray:
    return rows.read(number * _WINDOW_ROWS, min((number + 1) * _WINDOW_ROWS, len(rows)))


def _windows(rows: DiskArray) -> Iterator[np.ndarray]:
    window_count = -(-len(rows) // _WINDOW_ROWS)
    return (_window(rows, number) for number in range(window_count))
