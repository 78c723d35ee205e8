"""One-dimensional arrays that stay on disk, and the description of a file to write from them."""

import functools
import os
import secrets
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from lmprep_common import UserError
from lmprep_common.storage.files import CorruptDataError
from lmprep_common.storage.spans import Spans, merge_adjacent, offsets_of, take_spans

BLOCK_BYTES = 4 << 20
_GAP_BYTES = 8 << 10  # reading across a gap this small is cheaper than another read
_READ_AHEAD_VALUES = 1 << 24
_MOST_OPEN_FILES = 128


class DiskArray:
    """Pieces of the given `lengths`, laid end to end. `read_piece(number, start, stop)` reads from one of them."""

    has_few_spans = True  # whether `spans` of the whole array fit in memory

    def __init__(self, dtype: DTypeLike, lengths: Any, read_piece: Callable[[int, int, int], np.ndarray]) -> None:
        self.dtype = np.dtype(dtype)
        self._starts = array("q", [0])
        self._starts.frombytes(np.cumsum(lengths, dtype=np.int64).tobytes())
        self._read_piece = read_piece

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, start: int, stop: int) -> np.ndarray:
        starts = self._starts
        if not 0 <= start <= stop <= starts[-1]:
            raise IndexError(f"{start}:{stop} is outside an array of {len(self)}")
        pieces = []
        while start < stop:
            number = bisect_right(starts, start) - 1
            end = min(stop, starts[number + 1])
            pieces.append(self._read_piece(number, start - starts[number], end - starts[number]))
            start = end
        if not pieces:
            return np.empty(0, self.dtype)
        if len(pieces) == 1:
            return pieces[0].astype(self.dtype, copy=False)
        return np.concatenate(pieces, dtype=self.dtype, casting="unsafe")

    @property
    def backing_array(self) -> "DiskArray":
        """The array that holds the values. A `View` only points into it, so its bytes can be copied by any rank."""
        return self

    def spans(self, start: int, stop: int) -> Spans:
        """Where in `backing_array` the values from `start` up to `stop` lie."""
        return Spans.between(start, stop)

    def part(self, start: int, stop: int) -> "DiskArray":
        """A view of the values from `start` up to `stop`."""

        def locate(first: int, end: int) -> Spans:
            return self.spans(start + first, start + end)

        return View(self.backing_array, self.dtype, stop - start, locate, has_few_spans=self.has_few_spans)

    def column(self, name: str, dtype: DTypeLike) -> "DiskArray":
        """One column of an array of records."""
        return DiskArray(dtype, [len(self)], lambda _, start, stop: self.read(start, stop)[name])

    def chunks(self) -> list["Chunk"]:
        """The chunks of an `OutputFile` that holds just this array. Nothing is read until it has to be copied."""
        return [self]

    def blocks(self) -> Iterator[np.ndarray]:
        """All values, a few megabytes at a time."""
        step = BLOCK_BYTES // self.dtype.itemsize
        for start in range(0, len(self), step):
            yield self.read(start, min(start + step, len(self)))

    def take(self, positions: np.ndarray) -> np.ndarray:
        """The values at these positions."""
        return self.gather(positions, np.ones(len(positions), np.int64))

    def gather(self, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """The values of these spans, joined in the order given."""
        starts, lengths = merge_adjacent(Spans(starts.astype(np.int64), lengths.astype(np.int64)))
        if len(starts) == 0:
            return np.empty(0, self.dtype)
        if len(starts) == 1:
            return self.read(int(starts[0]), int(starts[0] + lengths[0]))
        order = np.argsort(starts)
        in_disk_order = self._gather_sorted(starts[order], lengths[order])
        positions = np.empty_like(starts)
        positions[order] = offsets_of(lengths[order])
        return take_spans(in_disk_order, Spans(positions, lengths))

    def _gather_sorted(self, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Reads spans that are near each other together, up to about a block at a time."""
        reach = np.maximum.accumulate(starts + lengths)  # a repeated document's spans overlap
        is_far = starts[1:] - reach[:-1] > _GAP_BYTES // self.dtype.itemsize
        is_in_next_block = np.diff(starts // (BLOCK_BYTES // self.dtype.itemsize)) > 0
        breaks = np.flatnonzero(is_far | is_in_next_block) + 1
        pieces = []
        for first, stop in pairwise([0, *breaks.tolist(), len(starts)]):
            begin = int(starts[first])
            if stop - first == 1:
                pieces.append(self.read(begin, begin + int(lengths[first])))
            else:
                data = self.read(begin, int(reach[stop - 1]))
                pieces.append(take_spans(data, Spans(starts[first:stop] - begin, lengths[first:stop])))
        return np.concatenate(pieces)


class View(DiskArray):
    """Spans of a backing array, laid end to end. `locate(start, stop)` gives the spans of some of its values."""

    def __init__(
        self,
        backing_array: DiskArray,
        dtype: DTypeLike,
        length: int,
        locate: Callable[[int, int], Spans],
        *,
        has_few_spans: bool,
    ) -> None:
        super().__init__(dtype, [length], lambda _, start, stop: backing_array.gather(*locate(start, stop)))
        self._backing_array = backing_array
        self._locate = locate
        self.has_few_spans = has_few_spans

    @property
    def backing_array(self) -> DiskArray:
        return self._backing_array

    def spans(self, start: int, stop: int) -> Spans:
        return self._locate(start, stop)


Chunk = bytes | np.ndarray | DiskArray


@dataclass
class OutputFile:
    """A file to write: its name in the output's folder, and its content."""

    name: str
    chunks: Iterable[Chunk]  # the same bytes on every run


class RawFile:
    """Reads by position, so that forked processes can share it. Thousands may exist; few are kept open."""

    def __init__(self, path: Path, stamp: tuple[int, ...] | None = None) -> None:
        self.path = path
        self.stamp = stamp

    def read(self, dtype: np.dtype, offset: int, count: int) -> np.ndarray:
        values = np.empty(count, dtype)
        descriptor = _descriptor_of(self)
        done = os.preadv(descriptor.number, [values.data], offset)
        while done < values.nbytes:  # one read gives at most 2 GiB
            more = os.preadv(descriptor.number, [values.view(np.uint8)[done:].data], offset + done)
            if not more:
                raise CorruptDataError(f"{self.path} is cut short: it ends before byte {offset + values.nbytes:,}.")
            done += more
        return values


class _Descriptor:
    """An open file, which is closed once neither the cache nor a read in progress refers to it."""

    number = -1

    def __init__(self, file: RawFile) -> None:
        self.number = os.open(file.path, os.O_RDONLY)
        require_unchanged(file.path, file.stamp, self.number)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:  # `os` may be gone when Python exits
        if self.number >= 0:
            close(self.number)


_descriptor_of = functools.lru_cache(maxsize=_MOST_OPEN_FILES)(_Descriptor)


def close_files() -> None:
    """Closes the files that arrays have open, until they are read again. NFS cannot remove a file that is open."""
    _descriptor_of.cache_clear()


def stamp_of(file: Path | int) -> tuple[int, ...]:
    """The size and modification time of a path or descriptor."""
    status = os.stat(file)
    return status.st_size, status.st_mtime_ns


def require_unchanged(path: Path, stamp: tuple[int, ...] | None, descriptor: int | None = None) -> None:
    """Refuses a file with another stamp. Files are opened on demand, and a replaced one would give wrong tokens."""
    if stamp and stamp != stamp_of(path if descriptor is None else descriptor):
        raise CorruptDataError(f"{path} was replaced or changed while it was in use. Open it again.")


def from_file(path: Path, dtype: DTypeLike, offset: int = 0, count: int | None = None) -> DiskArray:
    """The `count` values that start at byte `offset`; by default, all up to the end."""
    file = RawFile(path, stamp_of(path))
    dtype = np.dtype(dtype)
    size = path.stat().st_size - offset
    if count is None:
        count = -(-size // dtype.itemsize)
    if not 0 <= count * dtype.itemsize <= size:
        raise UserError(f"{path} is cut short: it has {size + offset:,} bytes, too few for {count:,} values.")

    def read(_: int, start: int, stop: int) -> np.ndarray:
        return file.read(dtype, offset + start * dtype.itemsize, stop - start)

    return DiskArray(dtype, [count], read)


def read_ahead(array: DiskArray) -> DiskArray:
    """Buffers an array for small reads in order. Scattered documents are gathered much faster many at a time."""
    bounds = [*range(0, len(array), _READ_AHEAD_VALUES), len(array)]
    parts = [range(start, stop) for start, stop in pairwise(bounds)]
    thread = ThreadPoolExecutor(1)

    @functools.lru_cache(maxsize=2)
    def fetch(number: int) -> Future[np.ndarray]:
        return thread.submit(array.read, parts[number].start, parts[number].stop)

    def read(number: int, start: int, stop: int) -> np.ndarray:
        current = fetch(number)
        if number + 1 < len(parts):
            fetch(number + 1)
        return current.result()[start:stop]

    return DiskArray(array.dtype, [len(part) for part in parts], read)


def as_backing_array(arrays: Sequence[DiskArray], dtype: DTypeLike | None = None) -> DiskArray:
    """The arrays end to end, as a new backing array and never a view of one of theirs."""
    if dtype is None:
        dtype = np.result_type(*{array.dtype for array in arrays})
    lengths = [len(array) for array in arrays]
    return DiskArray(dtype, lengths, lambda number, start, stop: arrays[number].read(start, stop))


def concatenate(arrays: Sequence[DiskArray], dtype: DTypeLike | None = None) -> DiskArray:
    """The arrays end to end, as a view if they share a backing array. `dtype` must hold every value."""
    if dtype is None:
        dtype = np.result_type(*{array.dtype for array in arrays})
    if len(arrays) == 1 and arrays[0].dtype == dtype:
        return arrays[0]
    if len({id(array.backing_array) for array in arrays}) != 1:
        return as_backing_array(arrays, dtype)
    bounds = list(accumulate((len(array) for array in arrays), initial=0))

    def locate(start: int, stop: int) -> Spans:
        found = []
        while start < stop:
            number = bisect_right(bounds, start) - 1
            end = min(stop, bounds[number + 1])
            found.append(arrays[number].spans(start - bounds[number], end - bounds[number]))
            start = end
        return Spans.concatenate(found)

    has_few_spans = all(array.has_few_spans for array in arrays)
    return View(arrays[0].backing_array, dtype, bounds[-1], locate, has_few_spans=has_few_spans)


def scratch_path(scratch: Path) -> Path:
    """A path for a temporary file in the folder `scratch`, whose owner removes it with all that is in it."""
    return scratch / secrets.token_hex(8)


def spill(blocks: Iterable[np.ndarray], dtype: DTypeLike, scratch: Path) -> DiskArray:
    """Writes the blocks to a temporary file in the folder `scratch`, so that they can be read again."""
    path = scratch_path(scratch)
    with path.open("wb") as file:
        for block in blocks:
            file.write(np.ascontiguousarray(block, dtype).data)
    return from_file(path, dtype)


def running_totals(blocks: Iterable[np.ndarray], inclusive: bool = False) -> Iterator[np.ndarray]:
    """Gives the 64-bit sum of all values before each one, or up to and including it."""
    total = 0
    for block in blocks:
        if len(block):
            sums = np.cumsum(block, dtype=np.int64) + total
            total = int(sums[-1])
            yield sums if inclusive else sums - block
