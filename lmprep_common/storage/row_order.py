"""Shuffles and selects documents in bounded memory: their rows are sorted on disk, and their tokens read on demand."""

import hashlib
import secrets
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate
from pathlib import Path

import numpy as np

from lmprep_common.storage.corpus import ROW, Corpus, placed
from lmprep_common.storage.disk_array import DiskArray, Spans, View, located, spill, through

ROWS_IN_MEMORY = 1 << 20
_FAN_OUT = 128  # open files while sorting
_WINDOW_ROWS = 1 << 15


def scramble(values: np.ndarray, *seed: object) -> np.ndarray:
    """Random-looking keys, distinct for distinct values. Unlike NumPy's generators, fixed for all time."""
    salt = int.from_bytes(hashlib.sha256(repr(seed).encode()).digest()[:8], "little")
    return splitmix64(values.astype(np.uint64) + np.uint64(salt))


def splitmix64(keys: np.ndarray) -> np.ndarray:
    """SplitMix64's one-to-one mixing of 64-bit values, by Steele, Lea and Flood, with Stafford's constants."""
    keys = keys * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        keys ^= keys >> np.uint64(shift)
        keys *= np.uint64(factor)
    return keys ^ (keys >> np.uint64(31))


def permutation(count: int, *seed: object) -> list[int]:
    return np.argsort(scramble(np.arange(count), *seed)).tolist()


def sorted_rows(
    blocks: Iterable[np.ndarray],
    count: int,
    key: Callable[[np.ndarray], np.ndarray],
    scratch: Path,
    bounds: tuple[int, int] = (0, 2**64),
    dtype: np.dtype = ROW,
) -> Iterator[np.ndarray]:
    """About `count` rows, stably sorted by an unsigned `key` within `bounds`. Even keys take one pass."""
    low, high = bounds
    if high - low == 1:  # any number of equal keys
        yield from blocks
    elif count <= ROWS_IN_MEMORY:
        rows = np.concatenate([np.empty(0, dtype), *blocks])
        yield rows.take(_stable_order(key(rows)))
    else:
        parts = min(_FAN_OUT, -(-4 * count // ROWS_IN_MEMORY))
        width = -(-(high - low) // parts)
        paths = [scratch / f"{secrets.token_hex(8)}.bucket" for _ in range(parts)]
        files = [path.open("wb") for path in paths]
        try:
            for rows in blocks:
                buckets = ((key(rows) - np.uint64(low)) // np.uint64(width)).astype(np.uint8)
                grouped = rows.take(np.argsort(buckets, kind="stable"))
                ends = np.cumsum(np.bincount(buckets, minlength=parts))
                for file, group in zip(files, np.split(grouped, ends[:-1]), strict=True):
                    file.write(group.data)
        finally:
            for file in files:
                file.close()
        for number, path in enumerate(paths):
            if size := path.stat().st_size // dtype.itemsize:
                within = (low + number * width, min(high, low + (number + 1) * width))
                yield from sorted_rows(_blocks_of(path, dtype), size, key, scratch, within, dtype)
            path.unlink()


def _stable_order(keys: np.ndarray) -> np.ndarray:
    """Several times as fast as NumPy's stable sort: two unstable ones, the second only to put ties in order."""
    order = np.argsort(keys)
    if not (is_new := np.diff(keys[order]) != 0).all():
        order = np.sort(np.append(0, np.cumsum(is_new)) << 32 | order) & 0xFFFFFFFF
    return order


def _blocks_of(path: Path, dtype: np.dtype) -> Iterator[np.ndarray]:
    with path.open("rb") as file:
        while data := file.read(dtype.itemsize << 17):
            yield np.frombuffer(data, dtype)


def shuffled_rows(blocks: Iterable[np.ndarray], count: int, scratch: Path, *seed: object) -> Iterator[np.ndarray]:
    def key(rows: np.ndarray) -> np.ndarray:  # no corpus has 2^48 tokens, so repeats get keys of their own
        return scramble(rows["start"].astype(np.uint64) + (rows["copy"].astype(np.uint64) << np.uint64(48)), *seed)

    return sorted_rows(blocks, count, key, scratch)


def spilled_rows(blocks: Iterable[np.ndarray], scratch: Path) -> DiskArray:
    return spill(blocks, ROW, scratch / f"{secrets.token_hex(8)}.rows")


def selection(corpus: Corpus, blocks: Iterable[np.ndarray] | DiskArray) -> Corpus:
    """The documents that `blocks` lists, by their rows in `corpus`, in that order. No token is read."""
    rows = blocks if isinstance(blocks, DiskArray) else spilled_rows(blocks, corpus.scratch)
    tokens, *mask = spanned([array for array in (corpus.tokens, corpus.mask) if array is not None], rows)

    def lengths(number: int, start: int, stop: int) -> np.ndarray:
        here = _window(rows, number)
        if (here["sequences"] == 1).all():
            return here["length"][start:stop]
        return corpus.sequence_lengths.gather(here["first_sequence"], here["sequences"])[start:stop]

    return Corpus(
        tokens,
        DiskArray(corpus.sequence_lengths.dtype, _window_sums(rows, "sequences"), lengths),
        len(rows),
        lambda: placed(rows.blocks()),
        corpus.scratch,
        mask=next(iter(mask), None),
        key=corpus.key,
        split=corpus.split,
    )


def spanned(arrays: list[DiskArray], rows: DiskArray) -> list[DiskArray]:
    """Of each array, the spans that the `start` and `length` of `rows` name, end to end."""
    firsts = [0, *accumulate(_window_sums(rows, "length"))]

    def chosen(array: DiskArray) -> DiskArray:
        root, in_root = located(array)

        def locate(start: int, stop: int) -> Spans:
            found = [(np.empty(0, np.int64),) * 2]
            while start < stop:
                number = bisect_right(firsts, start) - 1
                end, here = min(stop, firsts[number + 1]), _window(rows, number)
                wanted = np.array([start - firsts[number]]), np.array([end - start])
                found.append(in_root(through((here["start"], here["length"].astype(np.int64)), wanted)))
                start = end
            return np.concatenate([starts for starts, _ in found]), np.concatenate([sizes for _, sizes in found])

        return View(root, array.dtype, firsts[-1], locate, is_plain=False)

    return list(map(chosen, arrays))


def _window(rows: DiskArray, number: int) -> np.ndarray:
    return rows.read(number * _WINDOW_ROWS, min((number + 1) * _WINDOW_ROWS, len(rows)))


def _window_sums(rows: DiskArray, column: str) -> list[int]:
    return [int(_window(rows, n)[column].sum(dtype=np.int64)) for n in range(-(-len(rows) // _WINDOW_ROWS))]
