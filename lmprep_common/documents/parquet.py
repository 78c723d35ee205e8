"""Records as Parquet. Workers store each batch as a compressed Arrow stream, and the end of the job converts those.

All files of an output have the same columns and types, as `datasets` requires. Those are known only at the end.
"""

import io
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from lmprep_common import UserError
from lmprep_common.formats.documents import FRAME_BYTES_KEY, DocumentFiles
from lmprep_common.reading.docs import Docs
from lmprep_common.reading.readers.arrow_values import is_json
from lmprep_common.reading.whole_records import arrow_table
from lmprep_common.storage.corpus import Corpus
from lmprep_common.storage.disk_array import DiskArray, OutputFile
from lmprep_common.storage.manifest import TokenSetInfo

_GROUP_BYTES = 32 << 20  # of a row group, before it is compressed
_PREFIX_BYTES = 8  # of an Arrow stream: a marker, and the size of the schema that follows


def frame_of(docs: Docs) -> bytes:
    """Returns the stored form of a batch's records."""
    table = arrow_table(docs)
    sink = io.BytesIO()
    with pa.ipc.new_stream(sink, table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
        writer.write_table(table)
    return sink.getvalue()


class Part(ABC):
    """The records of one output file."""

    frame_bytes: int

    @abstractmethod
    def schemas(self) -> Iterator[pa.Schema]:
        """Yields each schema that some of the records have."""

    @abstractmethod
    def row_groups(self, schema: pa.Schema) -> Iterator[pa.Table]:
        """Yields the records, converted to `schema`."""


class _Frames(Part):
    """Records that this job has read."""

    def __init__(self, frames: DiskArray, rows: Iterable[np.ndarray]) -> None:
        self.frame_bytes = len(frames)
        self._frames = frames
        sizes = np.concatenate([block["length"][block["length"] > 0] for block in rows])
        self._bounds = np.append(0, np.cumsum(sizes, dtype=np.int64))

    def schemas(self) -> Iterator[pa.Schema]:
        for start in self._bounds[:-1].tolist():
            size = int.from_bytes(self._read(start + _PREFIX_BYTES // 2, start + _PREFIX_BYTES), "little")
            yield pa.ipc.read_schema(pa.py_buffer(self._read(start, start + _PREFIX_BYTES + size)))

    def row_groups(self, schema: pa.Schema) -> Iterator[pa.Table]:
        tables = []
        size = 0
        for start, stop in pairwise(self._bounds.tolist()):
            table = pa.ipc.open_stream(self._read(start, stop)).read_all()
            size += table.nbytes
            tables.append(_conformed(table, schema))
            if size >= _GROUP_BYTES or stop == self.frame_bytes:
                yield pa.concat_tables(tables)
                tables = []
                size = 0

    def _read(self, start: int, stop: int) -> bytes:
        return self._frames.read(start, stop).tobytes()


class _FinishedFile(Part):
    """A file of the output that is being extended. It is written again, since new records may bring new columns."""

    def __init__(self, path: Path) -> None:
        self.frame_bytes = len(DocumentFiles.read(path, None))
        self._path = path

    def schemas(self) -> Iterator[pa.Schema]:
        yield pq.read_schema(self._path)

    def row_groups(self, schema: pa.Schema) -> Iterator[pa.Table]:
        with pq.ParquetFile(self._path) as file:
            for number in range(file.num_row_groups):
                yield _conformed(file.read_row_group(number), schema)


def files_by_source(info: TokenSetInfo, folder: Path) -> list[list[Path]]:
    """Returns the files of each of a finished output's sources. They follow one another, and none is shared."""
    paths = iter(folder / name for name in info.files)
    by_source = []
    for source in info.sources:
        own = []
        frame_bytes = 0
        while frame_bytes < source.tokens:
            own.append(next(paths))
            frame_bytes += len(DocumentFiles.read(own[-1], None))
        by_source.append(own)
    return by_source


def parts_of(corpus: Corpus, bytes_per_file: float, finished_files: dict[int, list[Path]]) -> list[Part]:
    """Returns the records of each file to write. `finished_files` holds those of some inputs, by their numbers."""
    parts: list[Part] = []
    for number, one in enumerate(corpus.by_input()):
        if number in finished_files:
            parts += map(_FinishedFile, finished_files[number])
            continue
        slices = one.slices(bytes_per_file)
        for piece, rows in zip(slices, one.rows_by_slice(slices), strict=True):
            parts.append(_Frames(piece.tokens, rows))
    return parts


def files_of(parts: Sequence[Part], names: Sequence[str], compression: str) -> Iterator[OutputFile]:
    """Yields a file for each part. Each must be written before the next is asked for."""
    schema = _common_schema(schema for part in parts for schema in part.schemas())
    for name, part in zip(names, parts, strict=True):
        yield OutputFile(name, _file_bytes(part, schema, compression))


def _file_bytes(part: Part, schema: pa.Schema, compression: str) -> Iterator[bytes]:
    sink = io.BytesIO()
    with pq.ParquetWriter(sink, schema, compression=compression) as writer:
        for table in part.row_groups(schema):
            writer.write_table(table.combine_chunks(), row_group_size=len(table))
            yield sink.getvalue()
            sink.seek(0)
            sink.truncate()  # pyarrow keeps its own count of what it wrote
        writer.add_key_value_metadata({FRAME_BYTES_KEY: str(part.frame_bytes)})
    yield sink.getvalue()


def _common_schema(schemas: Iterable[pa.Schema]) -> pa.Schema:
    """Returns all columns in the order of their first use, each with a type that holds all its values."""
    types: dict[str, pa.DataType] = {}
    for schema in schemas:
        for field in schema:
            types[field.name] = _common_type(types.get(field.name, field.type), field.type)
    return pa.schema([(name, pa.json_() if _has_empty_object(kind) else kind) for name, kind in types.items()])


def _common_type(first: pa.DataType, second: pa.DataType) -> pa.DataType:
    """Values that fit no one type become a column of JSON, as they do in `datasets`."""
    if first == second:
        return first
    try:
        schemas = [pa.schema([("column", first)]), pa.schema([("column", second)])]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except pa.ArrowException:
        return pa.json_()


def _has_empty_object(kind: pa.DataType) -> bool:
    """Parquet has no type for an object without fields."""
    if pa.types.is_struct(kind) and not kind.num_fields:
        return True
    return any(_has_empty_object(kind.field(number).type) for number in range(kind.num_fields))


def _conformed(table: pa.Table, schema: pa.Schema) -> pa.Table:
    columns = []
    for field in schema:
        if field.name not in table.column_names:
            columns.append(pa.nulls(len(table), field.type))
            continue
        column = table.column(field.name)
        if is_json(field.type) and not is_json(column.type):
            columns.append(_as_json(column.to_pylist()))
            continue
        try:
            columns.append(column.cast(field.type))
        except pa.ArrowException as error:
            raise UserError(
                f"The values of the field {field.name!r} fit no one type of Parquet's ({error}). "
                "format=jsonl takes any values."
            ) from None
    return pa.Table.from_arrays(columns, schema=schema)


def _as_json(values: list[Any]) -> pa.Array:
    texts = [None if value is None else json.dumps(value, ensure_ascii=False, default=str) for value in values]
    return pa.ExtensionArray.from_storage(pa.json_(), pa.array(texts, pa.string()))
