"""One-dimensional arrays that stay on disk, and the description of a file to write from them."""

import functools
import os
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from lmprep_common import UserError
from lmprep_common.storage.files import CorruptDataError

BLOCK_BYTES = 4 << 20
_GAP_BYTES = 8 << 10  # reading across a gap this small is cheaper than another read
_SPANS_IN_CACHE = 1 << 12

Spans = tuple[np.ndarray, np.ndarray]  # starts and lengths, as int64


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

    @property
    def root(self) -> "DiskArray":
        """The array that holds the values. A `View` only points into it, so its bytes can be copied by any rank."""
        return self

    def spans(self, start: int, stop: int) -> Spans:
        """Where in `root` these values lie."""
        return np.array([start], np.int64), np.array([stop - start], np.int64)

    def part(self, start: int, stop: int) -> "DiskArray":
        return View(self.root, self.dtype, stop - start, lambda a, b: self.spans(start + a, start + b), _is_plain(self))

    def chunks(self) -> list["Chunk"]:
        """For an `OutputFile`. Nothing is read until the values are copied, if they have to be."""
        return [self]

    def blocks(self) -> Iterator[np.ndarray]:
        step = BLOCK_BYTES // self.dtype.itemsize
        return (self.read(start, min(start + step, len(self))) for start in range(0, len(self), step))

    def gather(self, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Spans, joined in the order given. They are read in the order on disk, near ones together."""
        starts, lengths = joined((starts.astype(np.int64), lengths.astype(np.int64)))
        if len(starts) < 2:
            return self.read(int(starts.sum()), int(starts.sum() + lengths.sum()))
        order = np.argsort(starts)
        begins, sizes = starts[order], lengths[order]
        reach = np.maximum.accumulate(begins + sizes)  # a repeated document's spans overlap
        far = begins[1:] - reach[:-1] > _GAP_BYTES // self.dtype.itemsize
        breaks = np.flatnonzero(far | (np.diff(begins // (BLOCK_BYTES // self.dtype.itemsize)) > 0)) + 1
        pieces = []
        for first, last in pairwise([0, *breaks.tolist(), len(begins)]):
            begin, some = int(begins[first]), slice(first, last)
            if last - first == 1:
                pieces.append(self.read(begin, begin + int(sizes[first])))
            else:
                pieces.append(_spans(self.read(begin, int(reach[last - 1])), begins[some] - begin, sizes[some]))
        in_disk_order = np.concatenate(pieces)
        del pieces
        positions = np.empty_like(begins)
        positions[order] = np.cumsum(sizes) - sizes
        return _spans(in_disk_order, positions, lengths)


class View(DiskArray):
    """Spans of `root`, laid end to end. `is_plain` says that they are few enough to hold in memory."""

    def __init__(
        self, root: DiskArray, dtype: DTypeLike, length: int, locate: Callable[[int, int], Spans], is_plain: bool
    ) -> None:
        super().__init__(dtype, [length], lambda _, start, stop: root.gather(*locate(start, stop)))
        self._root, self._locate, self.is_plain = root, locate, is_plain

    @property
    def root(self) -> DiskArray:
        return self._root

    def spans(self, start: int, stop: int) -> Spans:
        return self._locate(start, stop)


Chunk = bytes | np.ndarray | DiskArray


@dataclass
class OutputFile:
    name: str
    chunks: Iterable[Chunk]  # the same bytes on every run


def joined(spans: Spans) -> Spans:
    """Without empty spans, and with neighbours as one."""
    starts, lengths = (values[spans[1] > 0] for values in spans)
    firsts = np.flatnonzero(np.append(True, starts[1:] != (starts + lengths)[:-1])[: len(starts)])
    return (starts, lengths) if len(firsts) == len(starts) else (starts[firsts], np.add.reduceat(lengths, firsts))


def through(spans: Spans, wanted: Spans) -> Spans:
    """`wanted` are places in `spans`, laid end to end. Gives the same places in what `spans` point into."""
    starts, lengths = wanted
    ends = np.cumsum(spans[1])
    shifts = spans[0] - (ends - spans[1])
    first = np.searchsorted(ends, starts, "right").clip(max=len(ends) - 1)
    counts = (np.searchsorted(ends, starts + lengths) - first + 1).clip(min=1)
    if (counts == 1).all():
        return starts + shifts[first], lengths
    which = np.repeat(np.arange(len(starts)), counts)
    span = first[which] + np.arange(len(which)) - (np.cumsum(counts) - counts)[which]
    begins = np.maximum(starts[which], (ends - spans[1])[span])
    return begins + shifts[span], np.minimum((starts + lengths)[which], ends[span]) - begins


def located(array: DiskArray) -> tuple[DiskArray, Callable[[Spans], Spans]]:
    """An array to read `array`'s values from, as deep as can be, and the way from its spans to that one's."""
    if isinstance(array, View) and array.is_plain and len(array):
        return array.root, functools.partial(through, joined(array.spans(0, len(array))))
    return array, lambda spans: spans


def _is_plain(array: DiskArray) -> bool:
    return not isinstance(array, View) or array.is_plain


def _spans(data: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    ends = np.cumsum(lengths)
    if ends[-1] == len(data) and np.array_equal(starts, ends - lengths):
        return data
    if ends[-1] > 32 * len(starts):  # long spans are quicker to slice than to index
        return np.concatenate([data[a:b] for a, b in zip(starts.tolist(), (starts + lengths).tolist(), strict=True)])
    values, shifts = np.empty(ends[-1], data.dtype), starts - (ends - lengths)
    for first in range(0, len(starts), _SPANS_IN_CACHE):
        some, at = slice(first, first + _SPANS_IN_CACHE), ends[first] - lengths[first]
        index = np.repeat(shifts[some], lengths[some])
        values[at : at + len(index)] = data.take(index + np.arange(at, at + len(index)))
    return values


class RawFile:
    """Reads by position, so that forked processes can share it. Thousands may exist; few are kept open."""

    def __init__(self, path: Path, stamp: tuple[int, ...] | None = None) -> None:
        self.path, self.stamp = path, stamp

    def read(self, dtype: np.dtype, offset: int, count: int) -> np.ndarray:
        values = np.empty(count, dtype)
        descriptor = _descriptor(self)
        done = os.preadv(descriptor.number, [values.data], offset)
        while done < values.nbytes:  # one read gives at most 2 GiB
            if not (more := os.preadv(descriptor.number, [values.view(np.uint8)[done:].data], offset + done)):
                raise CorruptDataError(f"{self.path} is cut short: it ends before byte {offset + values.nbytes:,}.")
            done += more
        return values


class _Descriptor:
    number = -1

    def __init__(self, file: RawFile) -> None:
        self.number = os.open(file.path, os.O_RDONLY)
        require_unchanged(file.path, file.stamp, self.number)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self.number >= 0:
            close(self.number)


_descriptor = functools.lru_cache(maxsize=128)(_Descriptor)
close_files = _descriptor.cache_clear  # NFS cannot remove a file that is open


def stamp_of(file: Path | int) -> tuple[int, ...]:
    status = os.stat(file)
    return status.st_size, status.st_mtime_ns


def require_unchanged(path: Path, stamp: tuple[int, ...] | None, descriptor: int | None = None) -> None:
    """Files are opened on demand, and another file under the same name would give wrong tokens."""
    if stamp and stamp != stamp_of(path if descriptor is None else descriptor):
        raise CorruptDataError(f"{path} was replaced or changed while it was in use. Open it again.")


def from_file(path: Path, dtype: DTypeLike, offset: int = 0, count: int | None = None) -> DiskArray:
    """`count` values at byte `offset`; by default, all up to the end."""
    file, dtype = RawFile(path, stamp_of(path)), np.dtype(dtype)
    size = path.stat().st_size - offset
    count = -(-size // dtype.itemsize) if count is None else count
    if not 0 <= count * dtype.itemsize <= size:
        raise UserError(f"{path} is cut short: it has {size + offset:,} bytes, too few for {count:,} values.")
    return DiskArray(
        dtype, [count], lambda _, start, stop: file.read(dtype, offset + start * dtype.itemsize, stop - start)
    )


def from_memory(values: np.ndarray) -> DiskArray:
    return DiskArray(values.dtype, [len(values)], lambda _, start, stop: values[start:stop])


def read_ahead(array: DiskArray) -> DiskArray:
    """For small reads in order. Scattered documents are gathered much faster many at a time, and in a thread."""
    bounds, thread = [*range(0, len(array), 1 << 24), len(array), len(array)], ThreadPoolExecutor(1)
    window = functools.lru_cache(maxsize=2)(lambda number: thread.submit(array.read, *bounds[number : number + 2]))

    def read(number: int, start: int, stop: int) -> np.ndarray:
        current, _ = window(number), window(number + 1)
        return current.result()[start:stop]

    return DiskArray(array.dtype, np.diff(bounds[:-1]), read)


def concatenate(arrays: Sequence[DiskArray], dtype: DTypeLike | None = None) -> DiskArray:
    """The caller sees to it that `dtype` holds every value."""
    dtype = np.result_type(*{array.dtype for array in arrays}) if dtype is None else dtype
    if len(arrays) == 1 and arrays[0].dtype == dtype:
        return arrays[0]
    lengths = np.array([len(array) for array in arrays], np.int64)
    if len({id(array.root) for array in arrays}) != 1:
        return DiskArray(dtype, lengths, lambda number, start, stop: arrays[number].read(start, stop))
    firsts = [0, *np.cumsum(lengths).tolist()]

    def locate(start: int, stop: int) -> Spans:
        found = [arrays[0].spans(0, 0)]
        for number in range(bisect_right(firsts, start) - 1, min(len(arrays), bisect_right(firsts, stop))):
            first, end = firsts[number : number + 2]
            found.append(arrays[number].spans(max(start, first) - first, min(stop, end) - first))
        return np.concatenate([starts for starts, _ in found]), np.concatenate([sizes for _, sizes in found])

    return View(arrays[0].root, dtype, firsts[-1], locate, all(map(_is_plain, arrays)))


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
