"""Parquet rows, streamed. pyarrow is imported on use: it costs start-up time and memory."""

import functools
import os
from collections.abc import Iterator, Mapping
from typing import Any

_MOST_ROWS = 4096  # a row group's stated size says little about dictionary-encoded text


class Row(Mapping[str, Any]):
    """One row. A column becomes Python objects only when it is asked for."""

    __slots__ = ("_columns", "_number", "_rows")

    def __init__(self, rows: Any, number: int, columns: dict[str, list[Any]]) -> None:
        self._rows, self._number, self._columns = rows, number, columns

    def __getitem__(self, name: str) -> Any:
        if name not in self._columns:
            column = self._rows.column(name)
            try:
                self._columns[name] = column.to_pylist()
            except UnicodeDecodeError:  # as bytes, so that only the invalid row is a bad record
                self._columns[name] = column.cast("large_binary").to_pylist()
        return self._columns[name][self._number]

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows.schema.names)

    def __len__(self) -> int:
        return int(self._rows.num_columns)


def split_rows(rows: Any) -> list[Row]:
    columns: dict[str, list[Any]] = {}
    return [Row(rows, number, columns) for number in range(rows.num_rows)]


def texts(rows: Any, key: str) -> list[str] | None:
    """The column, if it is all strings."""
    if rows.schema.names.count(key) != 1:
        return None
    column = rows.column(key)
    is_text = str(column.type) in ("string", "large_string", "string_view") and not column.null_count
    return column.to_pylist() if is_text else None


def stored_bytes(path: str, segment: int, segment_bytes: int) -> int:
    return sum(size for _, _, size in _row_groups(path, segment_bytes)[1].get(segment, []))


def read_rows(path: str, segment: int, batch_bytes: int) -> Iterator[tuple[Any, int, int]]:
    """Record batches of the segment's row groups, each with the rows before it and its share of the file's bytes."""
    metadata, segments = _row_groups(path, batch_bytes)
    for number, rows_before, size in segments.get(segment, []):
        group = metadata.row_group(number)
        batch_rows = max(1, min(_MOST_ROWS, group.num_rows * batch_bytes // max(1, group.total_byte_size)))
        with _opened(path, metadata) as file:
            for rows in file.iter_batches(batch_rows, row_groups=[number], use_threads=False):
                yield rows, rows_before, size * rows.num_rows // group.num_rows
                rows_before += rows.num_rows


@functools.lru_cache(maxsize=2)
def _row_groups(path: str, segment_bytes: int) -> tuple[Any, dict[int, list[tuple[int, int, int]]]]:
    """The footer, and for each segment its row groups as (number, rows before, stored bytes)."""
    with _opened(path) as file:
        metadata = file.metadata
    last_segment = (os.path.getsize(path) - 1) // segment_bytes
    segments: dict[int, list[tuple[int, int, int]]] = {}
    position = rows_before = 0
    for number in range(metadata.num_row_groups):
        group = metadata.row_group(number)
        size = sum(group.column(column).total_compressed_size for column in range(group.num_columns))
        if group.num_rows:
            segments.setdefault(min(position // segment_bytes, last_segment), []).append((number, rows_before, size))
        position += size
        rows_before += group.num_rows
    return metadata, segments


def _opened(path: str, metadata: Any = None) -> Any:
    import pyarrow.parquet

    return pyarrow.parquet.ParquetFile(
        path, metadata=metadata, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
    )
