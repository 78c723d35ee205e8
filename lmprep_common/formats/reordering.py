"""Shuffles and selects documents in bounded memory: their rows are sorted on disk, and their tokens read on demand."""

import functools
import hashlib
import secrets
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from lmprep_common.formats.corpus import ROW, Corpus, placed
from lmprep_common.formats.disk_array import DiskArray, spill

ROWS_IN_MEMORY = 1 << 20
_FAN_OUT = 128  # open files while sorting
_WINDOW_ROWS = 1 << 19
_WINDOW_TOKENS = 1 << 23


def scramble(values: np.ndarray, *seed: object) -> np.ndarray:
    """Random-looking keys, distinct for distinct values. Unlike NumPy's generators, fixed for all time."""
    salt = int.from_bytes(hashlib.sha256(repr(seed).encode()).digest()[:8], "little")
    return mix(values.astype(np.uint64) + np.uint64(salt))


def mix(keys: np.ndarray) -> np.ndarray:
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
) -> Iterator[np.ndarray]:
    """About `count` rows, stably sorted by an unsigned `key` within `bounds`. Even keys take one pass."""
    low, high = bounds
    if high - low == 1:  # any number of equal keys
        yield from blocks
    elif count <= ROWS_IN_MEMORY:
        rows = np.concatenate([np.empty(0, ROW), *blocks])
        yield rows.take(np.argsort(key(rows), kind="stable"))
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
            if size := path.stat().st_size // ROW.itemsize:
                within = (low + number * width, min(high, low + (number + 1) * width))
                yield from sorted_rows(_blocks_of(path), size, key, scratch, within)
            path.unlink()


def _blocks_of(path: Path) -> Iterator[np.ndarray]:
    with path.open("rb") as file:
        while data := file.read(ROW.itemsize << 17):
            yield np.frombuffer(data, ROW)


def shuffled_rows(blocks: Iterable[np.ndarray], count: int, scratch: Path, *seed: object) -> Iterator[np.ndarray]:
    return sorted_rows(blocks, count, lambda rows: scramble(rows["start"], *seed), scratch)


def spilled_rows(blocks: Iterable[np.ndarray], scratch: Path) -> DiskArray:
    return spill(blocks, ROW, scratch / f"{secrets.token_hex(8)}.rows")


def selection(corpus: Corpus, blocks: Iterable[np.ndarray]) -> Corpus:
    """The documents that `blocks` lists, by their rows in `corpus`, in that order."""
    rows = spilled_rows(blocks, corpus.scratch)
    bounds, tokens, sequences = [0], [], []
    for start in range(0, len(rows), _WINDOW_ROWS):
        block = rows.read(start, min(start + _WINDOW_ROWS, len(rows)))
        cuts = np.flatnonzero(np.diff(np.cumsum(block["length"], dtype=np.int64) // _WINDOW_TOKENS)) + 1
        for window in np.split(block, cuts):
            bounds.append(bounds[-1] + len(window))
            tokens.append(int(window["length"].sum(dtype=np.int64)))
            sequences.append(int(window["sequences"].sum()))
    latest: dict[str, tuple[int, np.ndarray]] = {}

    def read(start_column: str, number: int, start: int, stop: int) -> np.ndarray:
        """Writers read in order, so one window is kept, until its end has been read."""
        if latest.get(start_column, (None,))[0] != number:
            latest.pop(start_column, None)
            window = rows.read(bounds[number], bounds[number + 1])
            if start_column == "start":
                values = corpus.tokens.gather(window["start"], window["length"])
            elif (window["sequences"] == 1).all():
                values = window["length"]
            else:
                values = corpus.sequence_lengths.gather(window["first_sequence"], window["sequences"])
            latest[start_column] = number, values
        values = latest[start_column][1]
        if stop == len(values):
            del latest[start_column]
        return values[start:stop]

    return Corpus(
        DiskArray(corpus.tokens.dtype, tokens, functools.partial(read, "start")),
        DiskArray(corpus.sequence_lengths.dtype, sequences, functools.partial(read, "first_sequence")),
        len(rows),
        lambda: placed(rows.blocks()),
        corpus.scratch,
    )
