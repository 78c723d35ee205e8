"""Parquet, streamed. A batch holds only the columns of its texts; any other is read when a step asks for it."""

import functools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lmprep_common.reading.batches import Batch, ReadOptions
from lmprep_common.reading.detect import HEAD_BYTES, require_kind
from lmprep_common.reading.files import InputFile, opened, require_unchanged, translate_read_errors
from lmprep_common.reading.readers.tables import MOST_ROWS, TableBatch, gather_rows


class _Footer(NamedTuple):
    metadata: Any
    names: list[str]  # of the columns


class _RowGroup(NamedTuple):
    number: int
    rows_before: int
    row_count: int
    stored_bytes: int


@dataclass(kw_only=True)
class ParquetBatch(TableBatch):
    """Rows of some columns, and where to find the others."""

    names: list[str]  # of all columns
    groups: tuple[int, ...]  # the row groups of its segment
    start: int  # its first row, counted in those
    _fetched: dict[str, Any] = field(default_factory=dict)  # the other columns that have been asked for

    def column_names(self) -> list[str]:
        return self.names

    def array(self, name: str) -> Any:
        if name in self.rows.schema.names:
            return super().array(name)
        if name not in self._fetched:
            with translate_read_errors(self.file.path):
                readers = _column_readers(self.file, self.groups, os.getpid())
                if name not in readers:
                    readers[name] = _ColumnReader(self.file, self.groups, name)
                self._fetched[name] = readers[name].read(self.start, len(self.rows))
                require_unchanged(self.file)
        return self._fetched[name]


def parquet_bytes(file: InputFile, segment: int, segment_bytes: int) -> int:
    """The stored size of the row groups that start in a segment."""
    return sum(group.stored_bytes for group in _row_groups(file, segment_bytes).get(segment, []))


def parquet_batches(file: InputFile, segment: int, segment_bytes: int, options: ReadOptions) -> Iterator[Batch]:
    """Reads the row groups that start in a segment."""
    groups = _row_groups(file, segment_bytes).get(segment)
    if not groups:
        return
    numbers = tuple(group.number for group in groups)
    row_count = sum(group.row_count for group in groups)
    stored_bytes = sum(group.stored_bytes for group in groups)
    names = _footer(file).names
    reader = _RowReader(file, numbers, _columns_of(options.wanted_keys, names))
    start = 0
    for rows in gather_rows(reader.next_rows, options.batch_bytes):
        yield ParquetBatch(
            rows=rows,
            names=names,
            groups=numbers,
            start=start,
            lines_before=groups[0].rows_before + start,
            stored_bytes=stored_bytes * len(rows) // row_count,
        )
        start += len(rows)
    if start != row_count:
        raise EOFError(f"{start:,} rows where its footer has {row_count:,}")


def _columns_of(keys: Sequence[str], names: list[str]) -> list[str]:
    """The columns that hold these names or dotted paths."""
    wanted = {key if key in names else key.partition(".")[0] for key in keys}
    return sorted(wanted.intersection(names))


class _RowReader:
    """Reads some columns of some row groups, as many rows at a time as it is asked for."""

    def __init__(self, file: InputFile, groups: Sequence[int], names: list[str]) -> None:
        import pyarrow.parquet

        metadata = _footer(file).metadata
        self._raw = opened(file, _byte_ranges(metadata, groups, names))
        self._parquet = pyarrow.parquet.ParquetFile(
            self._raw, metadata=metadata, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
        )
        self._names = names
        self._groups_left = list(reversed(groups))
        self._of_group: Iterator[Any] = iter(())

    def next_rows(self, count: int) -> Any:
        self._parquet.reader.set_batch_size(count)
        while True:
            for rows in self._of_group:
                return rows
            if not self._groups_left:
                self._raw.close()
                return None
            # A reader for each row group, since one for all keeps the pages of each until it ends.
            group = self._groups_left.pop()
            self._of_group = self._parquet.iter_batches(count, [group], self._names, use_threads=False)


def _byte_ranges(metadata: Any, groups: Sequence[int], names: list[str]) -> list[tuple[int, int]]:
    """Where these columns of these row groups lie in the file. A nested column is stored as several."""
    prefixes = tuple(f"{name}." for name in names)
    ranges = []
    for number in range(metadata.num_columns):
        if not f"{metadata.schema.column(number).path}.".startswith(prefixes):
            continue
        for group in groups:
            chunk = metadata.row_group(group).column(number)
            start = chunk.dictionary_page_offset or chunk.data_page_offset
            ranges.append((start, start + chunk.total_compressed_size))
    return ranges


class _ColumnReader:
    """Goes on from the last batch's rows, so that a large row group is read once and never held whole."""

    def __init__(self, file: InputFile, groups: tuple[int, ...], name: str) -> None:
        self._file = file
        self._groups = groups
        self._name = name
        self._restart()

    def read(self, start: int, count: int) -> Any:
        """A chunked array of `count` rows."""
        import pyarrow

        if start < self._position:
            self._restart()
        while self._position < start:
            self._next_rows(start - self._position)
        chunks = []
        while self._position < start + count:
            chunks.append(self._next_rows(start + count - self._position).column(self._name))
        return pyarrow.chunked_array(chunks)

    def _restart(self) -> None:
        self._reader = _RowReader(self._file, self._groups, [self._name])
        self._position = 0

    def _next_rows(self, most: int) -> Any:
        rows = self._reader.next_rows(min(most, MOST_ROWS))
        if rows is None:
            raise EOFError(f"the column {self._name!r} ends early")
        self._position += len(rows)
        return rows


@functools.lru_cache(maxsize=1)
def _column_readers(file: InputFile, groups: tuple[int, ...], process: int) -> dict[str, _ColumnReader]:
    """The open readers of the segment in hand, by column. A fork must not share its parent's."""
    return {}


@functools.lru_cache(maxsize=2)
def _footer(file: InputFile) -> _Footer:
    import pyarrow.parquet

    with opened(file) as raw:
        try:
            parquet = pyarrow.parquet.ParquetFile(raw)
        except (pyarrow.ArrowException, OSError):
            raw.seek(0)
            require_kind(raw.read(HEAD_BYTES), "parquet", file.path)
            raise
        return _Footer(parquet.metadata, parquet.schema_arrow.names)


@functools.lru_cache(maxsize=2)
def _row_groups(file: InputFile, segment_bytes: int) -> dict[int, list[_RowGroup]]:
    """The row groups that are not empty, by the segment in which they start."""
    metadata = _footer(file).metadata
    last_segment = (file.size - 1) // segment_bytes
    segments: dict[int, list[_RowGroup]] = {}
    position = 0
    rows_before = 0
    for number in range(metadata.num_row_groups):
        group = metadata.row_group(number)
        size = sum(group.column(column).total_compressed_size for column in range(group.num_columns))
        if group.num_rows:
            segment = min(position // segment_bytes, last_segment)
            segments.setdefault(segment, []).append(
                _RowGroup(number=number, rows_before=rows_before, row_count=group.num_rows, stored_bytes=size)
            )
        position += size
        rows_before += group.num_rows
    return segments
