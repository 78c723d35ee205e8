"""A large training split whose tokens, table and index any rank can make, from rows that stay with the plan.

One task stores the rows in *runs*, each of which fits in memory. Of a shuffle it does only the first half: a run holds
a range of the keys, and is sorted by whoever reads it.
"""

import functools
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lmprep_common.export.merge import Backing
from lmprep_common.export.rows import Rows
from lmprep_common.storage import row_order
from lmprep_common.storage.corpus import ROW, TABLE_ROW, Corpus, IndexColumns, with_columns, with_offsets
from lmprep_common.storage.disk_array import DiskArray, View, as_backing_array, from_file, scratch_path
from lmprep_common.storage.files import CorruptDataError, crc32
from lmprep_common.storage.spans import Spans


@dataclass(frozen=True, kw_only=True)
class StoredRun:
    """A file of ROW."""

    name: str
    crc: int
    documents: int
    tokens: int
    has_one_sequence_each: bool


@dataclass(frozen=True, kw_only=True)
class StoredSplit:
    """What a plan keeps of the split."""

    runs: list[StoredRun]
    salt: int | None  # of the shuffle's keys; None if the rows are in order
    token_dtype: str  # of the output


class _SortedRun(NamedTuple):
    rows: np.ndarray
    bounds: np.ndarray  # where in the output each document starts, and where the last one ends


def is_worth_sharing(rows: Rows) -> bool:
    return rows.count > row_order.ROWS_IN_MEMORY


def store_runs(rows: Rows, folder: Path, token_dtype: np.dtype) -> tuple[StoredSplit, Rows]:
    """Stores the training documents' rows in `folder`. Also returns the rest, which is the validation documents."""
    validation_path = scratch_path(rows.corpus.scratch)
    shuffle = rows.blocks if isinstance(rows.blocks, row_order.Shuffle) else None

    def training() -> Iterator[np.ndarray]:
        with validation_path.open("wb") as file:
            for block in shuffle.blocks if shuffle else rows.blocks:
                if rows.hold_out.has_validation:
                    is_validation = rows.hold_out.is_validation(block)
                    file.write(block.compress(is_validation).data)
                    block = block.compress(~is_validation)
                yield block

    if shuffle:
        paths = row_order.dealt_runs(training(), rows.count, row_order.shuffle_key(shuffle.salt), folder)
    else:
        paths = _runs_in_order(training(), folder)
    runs = [_run_in(path) for path in paths]
    stored = StoredSplit(runs=runs, salt=shuffle.salt if shuffle else None, token_dtype=token_dtype.str)
    validation = from_file(validation_path, ROW)
    if shuffle:
        return stored, replace(rows, blocks=replace(shuffle, blocks=validation.blocks(), count=len(validation)))
    return stored, replace(rows, blocks=validation.blocks())


def _runs_in_order(blocks: Iterator[np.ndarray], folder: Path) -> Iterator[Path]:
    for first in blocks:
        path = scratch_path(folder)
        with path.open("wb") as file:
            for block in chain([first], blocks):
                file.write(np.ascontiguousarray(block).data)
                if file.tell() >= row_order.ROWS_IN_MEMORY // 4 * ROW.itemsize:
                    break
        yield path


def _run_in(path: Path) -> StoredRun:
    rows = np.fromfile(path, ROW)
    return StoredRun(
        name=path.name,
        crc=crc32(rows.view(np.uint8).data),
        documents=len(rows),
        tokens=int(rows["length"].sum(dtype=np.int64)),
        has_one_sequence_each=bool((rows["sequences"] == 1).all()),
    )


class SharedSplit:
    """The documents in their order, as backing arrays. `folder` holds the runs, whose rows point into `source`."""

    def __init__(self, stored: StoredSplit, folder: Path, source: Backing) -> None:
        self.stored = stored
        self._folder = folder
        self._sorted = functools.lru_cache(maxsize=2)(self._sort)
        self._sizes = np.array([run.documents for run in stored.runs], np.int64)
        self._first_documents = list(accumulate(self._sizes.tolist(), initial=0))
        self._first_tokens = list(accumulate((run.tokens for run in stored.runs), initial=0))

        self._tokens = self._in_order(source.tokens)
        self._mask = None if source.mask is None else self._in_order(source.mask)
        self.table = self._as_bytes(TABLE_ROW, lambda run: with_columns(self._sorted(run).rows, TABLE_ROW))
        token_dtype = np.dtype(stored.token_dtype)
        self._index = IndexColumns(
            token_dtype=token_dtype,
            sequence_lengths=self._as_bytes("<i4", self._lengths_of),
            byte_starts=self._as_bytes("<i8", lambda run: self._sorted(run).bounds[:-1] * token_dtype.itemsize),
            sequence_ends=self._as_bytes("<i8", lambda run: np.arange(*self._first_documents[run : run + 2]) + 1),
        )

    def backing_arrays(self) -> list[DiskArray]:
        index = self._index
        arrays = [self._tokens, self.table, index.sequence_lengths, index.byte_starts, index.sequence_ends]
        return arrays if self._mask is None else [*arrays, self._mask]

    def unsorted_rows(self) -> DiskArray:
        """The rows, for counting them."""
        return as_backing_array([from_file(self._folder / run.name, ROW) for run in self.stored.runs], ROW)

    def corpus(self, merged: Corpus) -> Corpus:
        """The documents in their order. A format that asks for their rows has the runs read then and there."""
        rows = DiskArray(ROW, self._sizes, lambda run, start, stop: self._sorted(run).rows.take(np.arange(start, stop)))
        has_one_sequence_each = all(run.has_one_sequence_each for run in self.stored.runs)
        if has_one_sequence_each:
            lengths = DiskArray("<i4", self._sizes, lambda run, start, stop: self._lengths_of(run)[start:stop])
        else:
            lengths = row_order.selection(merged, rows).sequence_lengths
        return Corpus(
            tokens=self._tokens,
            sequence_lengths=lengths,
            documents=len(rows),
            rows=lambda: with_offsets(rows.blocks()),
            scratch=merged.scratch,
            mask=self._mask,
            index_columns=self._index if has_one_sequence_each else None,
        )

    def _sort(self, number: int) -> _SortedRun:
        run = self.stored.runs[number]
        path = self._folder / run.name
        content = np.fromfile(path, np.uint8)
        if crc32(content.data) != run.crc:
            raise CorruptDataError(f"{path} does not match its checksum.")
        rows = content.view(ROW)
        if self.stored.salt is not None:
            rows = row_order.sorted_in_memory(rows, row_order.shuffle_key(self.stored.salt))
        return _SortedRun(rows, np.cumsum(np.append(self._first_tokens[number], rows["length"]), dtype=np.int64))

    def _lengths_of(self, run: int) -> np.ndarray:
        return self._sorted(run).rows["length"]

    def _as_bytes(self, dtype: np.dtype | str, values_of: Callable[[int], np.ndarray]) -> DiskArray:
        """The bytes of a value for each document. `values_of` gives those of one run."""

        def read(run: int, start: int, stop: int) -> np.ndarray:
            return np.ascontiguousarray(values_of(run), dtype).view(np.uint8)[start:stop]

        return DiskArray(np.uint8, self._sizes * np.dtype(dtype).itemsize, read)

    def _in_order(self, values: DiskArray) -> DiskArray:
        view = View(values, values.dtype, self._first_tokens[-1], self._locate, has_few_spans=False)
        return as_backing_array([view])

    def _locate(self, start: int, stop: int) -> Spans:
        """Where in the source the output's tokens from `start` up to `stop` lie."""
        found = []
        while start < stop:
            number = bisect_right(self._first_tokens, start) - 1
            end = min(stop, self._first_tokens[number + 1])
            rows, bounds = self._sorted(number)
            first = np.searchsorted(bounds, start, "right") - 1
            last = np.searchsorted(bounds, end)
            cuts = bounds[first : last + 1].clip(start, end)
            found.append(Spans(rows["start"][first:last] + cuts[:-1] - bounds[first:last], np.diff(cuts)))
            start = end
        return Spans.concatenate(found)
