"""One-dimensional arrays that stay on disk, and the description of a file to write from them."""

import functools
import os
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from lmprep_common import UserError

BLOCK_BYTES = 4 << 20
_GAP_BYTES = 8 << 10  # reading across a gap this small is cheaper than another read


class Deferred(NamedTuple):
    """Bytes that are costly to get. A resumed assembly passes over those it has written."""

    size: int
    load: Callable[[], np.ndarray]


Chunk = bytes | np.ndarray | Deferred


@dataclass
class OutputFile:
    name: str
    chunks: Iterable[Chunk]  # the same bytes on every run


class DiskArray:
    """Pieces laid end to end. `read_piece(number, start, stop)` reads from one of them."""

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
        if len(pieces) == 1:
            return pieces[0].astype(self.dtype, copy=False)
        return np.concatenate(pieces, dtype=self.dtype, casting="unsafe") if pieces else np.empty(0, self.dtype)

    def part(self, start: int, stop: int) -> "DiskArray":
        return DiskArray(self.dtype, [stop - start], lambda _, begin, end: self.read(start + begin, start + end))

    def chunks(self) -> Iterator[Deferred]:
        step = BLOCK_BYTES // self.dtype.itemsize
        for start in range(0, len(self), step):
            stop = min(start + step, len(self))
            yield Deferred((stop - start) * self.dtype.itemsize, functools.partial(self.read, start, stop))

    def blocks(self) -> Iterator[np.ndarray]:
        return (chunk.load() for chunk in self.chunks())

    def gather(self, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Disjoint spans, joined in the order given. They are read in the order on disk, near ones together."""
        starts, lengths = starts[lengths > 0].astype(np.int64), lengths[lengths > 0].astype(np.int64)
        if not len(starts):
            return np.empty(0, self.dtype)
        order = np.argsort(starts)
        begins, sizes = starts[order], lengths[order]
        ends = begins + sizes
        far = begins[1:] - ends[:-1] > _GAP_BYTES // self.dtype.itemsize
        breaks = np.flatnonzero(far | (np.diff(begins // (BLOCK_BYTES // self.dtype.itemsize)) > 0)) + 1
        pieces = []
        for first, last in zip([0, *breaks.tolist()], [*breaks.tolist(), len(begins)], strict=True):
            data = self.read(int(begins[first]), int(ends[last - 1]))
            pieces.append(
                data if last - first == 1 else _spans(data, begins[first:last] - begins[first], sizes[first:last])
            )
        in_disk_order = np.concatenate(pieces)
        del pieces
        positions = np.empty_like(begins)
        positions[order] = np.cumsum(sizes) - sizes
        return _spans(in_disk_order, positions, lengths)


def _spans(data: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    ends = np.cumsum(lengths)
    if ends[-1] == len(data) and np.array_equal(starts, ends - lengths):
        return data
    if ends[-1] > 32 * len(starts):  # long spans are quicker to slice than to index
        return np.concatenate([data[a:b] for a, b in zip(starts.tolist(), (starts + lengths).tolist(), strict=True)])
    index = np.repeat(starts - (ends - lengths), lengths)
    index += np.arange(len(index))
    return data.take(index)


class RawFile:
    """Reads by position, so that forked processes can share it. Thousands may exist; few are kept open."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self, dtype: np.dtype, offset: int, count: int) -> np.ndarray:
        values = np.empty(count, dtype)
        descriptor = _descriptor(self)
        done = os.preadv(descriptor.number, [values.data], offset)
        while done < values.nbytes:  # one read gives at most 2 GiB
            if not (more := os.preadv(descriptor.number, [values.view(np.uint8)[done:].data], offset + done)):
                raise UserError(f"{self.path} is cut short: it ends before byte {offset + values.nbytes:,}.")
            done += more
        return values


class _Descriptor:
    number = -1

    def __init__(self, file: RawFile) -> None:
        self.number = os.open(file.path, os.O_RDONLY)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self.number >= 0:
            close(self.number)


_descriptor = functools.lru_cache(maxsize=128)(_Descriptor)
close_files = _descriptor.cache_clear  # NFS cannot remove a file that is open


def from_file(path: Path, dtype: DTypeLike, offset: int = 0, count: int | None = None) -> DiskArray:
    """`count` values at byte `offset`; by default, all up to the end."""
    file, dtype = RawFile(path), np.dtype(dtype)
    size = path.stat().st_size - offset
    count = -(-size // dtype.itemsize) if count is None else count
    if not 0 <= count * dtype.itemsize <= size:
        raise UserError(f"{path} is cut short: it has {size + offset:,} bytes, too few for {count:,} values.")
    return DiskArray(
        dtype, [count], lambda _, start, stop: file.read(dtype, offset + start * dtype.itemsize, stop - start)
    )


def from_memory(values: np.ndarray) -> DiskArray:
    return DiskArray(values.dtype, [len(values)], lambda _, start, stop: values[start:stop])


def concatenate(arrays: Sequence[DiskArray], dtype: DTypeLike | None = None) -> DiskArray:
    """The caller sees to it that `dtype` holds every value."""
    dtype = np.result_type(*{array.dtype for array in arrays}) if dtype is None else dtype
    return DiskArray(dtype, [len(array) for array in arrays], lambda i, start, stop: arrays[i].read(start, stop))


def spill(blocks: Iterable[np.ndarray], dtype: DTypeLike, path: Path) -> DiskArray:
    with path.open("wb") as file:
        for block in blocks:
            file.write(np.ascontiguousarray(block, dtype).data)
    return from_file(path, dtype)


def running_totals(blocks: Iterable[np.ndarray], inclusive: bool = False) -> Iterator[np.ndarray]:
    """64-bit sums of all values before each one, or up to and including it."""
    total = 0
    for block in blocks:
        if len(block):
            sums = np.cumsum(block, dtype=np.int64) + total
            total = int(sums[-1])
            yield sums if inclusive else sums - block
