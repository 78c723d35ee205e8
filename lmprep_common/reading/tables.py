"""Parquet and Arrow rows, streamed. pyarrow is imported on use: it costs start-up time and memory."""

import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from lmprep_common.reading.batches import Batch, ReadOptions
from lmprep_common.reading.detect import HEAD_BYTES, require_kind
from lmprep_common.reading.files import InputFile, opened, require_unchanged, translate_read_errors

_MOST_ROWS = 2048  # in one step: long texts may follow short ones
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"

Steps = Callable[[int], Any]  # gives up to so many more rows, or None at the end


class Unread(NamedTuple):
    """Where to find the columns that a batch of Parquet rows came without."""

    names: list[str]
    file: InputFile
    groups: tuple[int, ...]
    start: int  # counted in these row groups


class Row(Mapping[str, Any]):
    """One row. A column is read, and becomes Python objects, only when it is asked for."""

    __slots__ = ("_column", "_names", "_number")

    def __init__(self, names: list[str], column: Callable[[str], list[Any]], number: int) -> None:
        self._names, self._column, self._number = names, column, number

    def __getitem__(self, name: str) -> Any:
        return self._column(name)[self._number]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def split_rows(batch: Batch) -> list[Row]:
    rows, unread = batch.payload, batch.unread
    names = unread.names if unread else rows.schema.names

    @functools.cache
    def column(name: str) -> list[Any]:
        if names.count(name) != 1:
            raise KeyError(name)
        if name in rows.schema.names:
            return _as_list(rows.column(name))
        with translate_read_errors(unread.file.path):
            values = _column_readers(unread.file, unread.groups, os.getpid())(name).read(unread.start, len(rows))
            require_unchanged(unread.file)
        return values

    return [Row(names, column, number) for number in range(len(rows))]


def texts(rows: Any, key: str, as_utf8: bool) -> list[Any] | None:
    """The column, if it is all strings."""
    if rows.schema.names.count(key) != 1:
        return None
    column = rows.column(key)
    is_text = str(column.type) in ("string", "large_string", "string_view") and not column.null_count
    if not is_text or not as_utf8:
        return column.to_pylist() if is_text else None
    try:
        column.validate(full=True)  # which checks the UTF-8
    except ValueError:
        return None
    return column.cast("large_binary").to_pylist()


def parquet_bytes(file: InputFile, segment: int, segment_bytes: int) -> int:
    return sum(size for _, _, size in _row_groups(file, segment_bytes).get(segment, []))


def parquet_batches(file: InputFile, segment: int, segment_bytes: int, options: ReadOptions) -> Iterator[Batch]:
    if not (found := _row_groups(file, segment_bytes).get(segment)):
        return
    groups, rows_before, sizes = zip(*found, strict=True)
    metadata, names = _footer(file)
    keys = {key if key in names else key.partition(".")[0] for key in options.record_keys or options.keys}
    start, count = 0, sum(metadata.row_group(number).num_rows for number in groups)
    for rows in _batched(_parquet_steps(file, groups, sorted(keys.intersection(names))), options.batch_bytes):
        share, unread = sum(sizes) * len(rows) // count, Unread(names, file, groups, start)
        yield Batch("table", rows, rows_before[0] + start, stored_bytes=share, unread=unread)
        start += len(rows)
    if start != count:
        raise EOFError(f"{start:,} rows where its footer has {count:,}")


def arrow_batches(raw: Any, head: bytes, options: ReadOptions) -> Iterator[Batch]:
    import pyarrow.ipc

    if is_file := head.startswith(b"ARROW1"):
        reader = pyarrow.ipc.open_file(raw, options=pyarrow.ipc.IpcReadOptions(use_threads=False))
        stored = map(reader.get_batch, range(reader.num_record_batches))
    else:
        stored = iter(pyarrow.ipc.open_stream(raw, options=pyarrow.ipc.IpcReadOptions(use_threads=False)))
    held: Any = ()

    def step(count: int) -> Any:
        nonlocal held
        while not len(held):
            if (held := next(stored, None)) is None:
                return None
            held.validate(full=True)  # or a damaged offset would crash the process
        rows, held = held[:count], held[count:]
        return rows

    rows_before = 0
    for rows in _batched(step, options.batch_bytes):
        yield Batch("table", rows, rows_before)
        rows_before += len(rows)
    if not is_file and (raw.read(1) or (raw.seek(-8, os.SEEK_END), raw.read(8))[1] != _END_OF_STREAM):
        raise EOFError("the stream's end marker is not at its end")


def _batched(step: Steps, batch_bytes: int) -> Iterator[Any]:
    """In steps sized by what came before: a file's stated sizes say little about dictionary-encoded text."""
    import pyarrow

    held, size, count = [], 0, 16
    while (rows := step(count)) is not None:
        for number, field in enumerate(rows.schema):
            if pyarrow.types.is_dictionary(field.type):
                rows = rows.set_column(number, field.name, rows.column(number).dictionary_decode())
        held.append(rows)
        size += (step_bytes := rows.nbytes + 16 * len(rows))
        count = max(1, min(4 * count, _MOST_ROWS, len(rows) * batch_bytes // (4 * step_bytes + 1)))
        if size >= batch_bytes:
            yield pyarrow.concat_batches(held)  # a copy, since a slice would be pickled with all of its parent
            held, size = [], 0
    if held:
        yield pyarrow.concat_batches(held)


def _parquet_steps(file: InputFile, groups: Sequence[int], names: list[str]) -> Steps:
    import pyarrow.parquet

    metadata, prefixes = _footer(file)[0], tuple(f"{name}." for name in names)
    wanted = [n for n in range(metadata.num_columns) if f"{metadata.schema.column(n).path}.".startswith(prefixes)]
    chunks = [metadata.row_group(group).column(number) for group in groups for number in wanted]
    starts = [chunk.dictionary_page_offset or chunk.data_page_offset for chunk in chunks]
    raw = opened(file, [(at, at + chunk.total_compressed_size) for at, chunk in zip(starts, chunks, strict=True)])
    parquet = pyarrow.parquet.ParquetFile(
        raw, metadata=metadata, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
    )
    size = 1
    # A reader for each row group, since one for all keeps the pages of each until it ends.
    steps = (rows for group in groups for rows in parquet.iter_batches(size, [group], names, use_threads=False))

    def step(count: int) -> Any:
        nonlocal size
        parquet.reader.set_batch_size(size := count)
        if (rows := next(steps, None)) is None:
            raw.close()
        return rows

    return step


class _ColumnReader:
    """Goes on from the last batch's rows, so that a large row group is read once and never held whole."""

    def __init__(self, file: InputFile, groups: tuple[int, ...], name: str) -> None:
        self._restart = functools.partial(_parquet_steps, file, groups, [name])
        self._name, self._step, self._position = name, self._restart(), 0

    def read(self, start: int, count: int) -> list[Any]:
        if start < self._position:
            self._step, self._position = self._restart(), 0
        values: list[Any] = []
        while len(values) < count:
            to_skip = start - self._position
            if (rows := self._step(min(to_skip if to_skip > 0 else count - len(values), _MOST_ROWS))) is None:
                raise EOFError(f"the column {self._name!r} ends early")
            values += [] if to_skip > 0 else _as_list(rows.column(self._name))
            self._position += len(rows)
        return values


@functools.lru_cache(maxsize=1)
def _column_readers(file: InputFile, groups: tuple[int, ...], process: int) -> Callable[[str], _ColumnReader]:
    return functools.cache(functools.partial(_ColumnReader, file, groups))


def _as_list(column: Any) -> list[Any]:
    try:
        return list(column.to_pylist())
    except UnicodeDecodeError:  # as bytes, so that only the invalid row is a bad record
        return list(column.cast("large_binary").to_pylist())


@functools.lru_cache(maxsize=2)
def _footer(file: InputFile) -> tuple[Any, list[str]]:
    import pyarrow.parquet

    with opened(file) as raw:
        try:
            parquet = pyarrow.parquet.ParquetFile(raw)
        except (pyarrow.ArrowException, OSError):
            raw.seek(0)
            require_kind(raw.read(HEAD_BYTES), "parquet", file.path)
            raise
        return parquet.metadata, parquet.schema_arrow.names


@functools.lru_cache(maxsize=2)
def _row_groups(file: InputFile, segment_bytes: int) -> dict[int, list[tuple[int, int, int]]]:
    """For each segment, its row groups as (number, rows before, stored bytes)."""
    metadata, last_segment = _footer(file)[0], (file.size - 1) // segment_bytes
    segments: dict[int, list[tuple[int, int, int]]] = {}
    position = rows_before = 0
    for number in range(metadata.num_row_groups):
        group = metadata.row_group(number)
        size = sum(group.column(column).total_compressed_size for column in range(group.num_columns))
        if group.num_rows:
            segments.setdefault(min(position // segment_bytes, last_segment), []).append((number, rows_before, size))
        position += size
        rows_before += group.num_rows
    return segments
