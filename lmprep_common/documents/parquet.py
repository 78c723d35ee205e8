"""Records as Parquet. Workers store each batch as a compressed Arrow stream, and the end of the job converts those.

All files of an output have the same columns and types, as `datasets` requires. Those are known only at the end.
"""

import io
import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from lmprep_common import UserError
from lmprep_common.documents.frames import FileContent, Frames
from lmprep_common.reading.docs import Docs
from lmprep_common.reading.readers.arrow_values import is_json
from lmprep_common.reading.whole_records import arrow_table
from lmprep_common.run.job import UnresumableError
from lmprep_common.storage.disk_array import OutputFile

_GROUP_BYTES = 32 << 20  # of a row group, before it is compressed
_PREFIX_BYTES = 8  # of an Arrow stream: a marker, and the size of the schema that follows


def frame_of(docs: Docs) -> bytes:
    """Returns the stored form of a batch's records."""
    table = arrow_table(docs)
    sink = io.BytesIO()
    with pa.ipc.new_stream(sink, table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
        writer.write_table(table)
    return sink.getvalue()


def files_of(contents: Sequence[FileContent], names: Sequence[str], compression: str) -> Iterator[OutputFile]:
    """Yields a file for each of `contents`. A finished one is written again, as new records may bring new columns."""
    schema = _common_schema(schema for content in contents for schema in _schemas_in(content))
    for name, content in zip(names, contents, strict=True):
        row_groups = _joined(content, schema) if isinstance(content, Frames) else _row_groups_in(content.path, schema)
        yield OutputFile(name, _file_bytes(row_groups, schema, compression))


def _schemas_in(content: FileContent) -> Iterator[pa.Schema]:
    if not isinstance(content, Frames):
        yield pq.read_schema(content.path)
        return
    for start in (np.cumsum(content.sizes) - content.sizes).tolist():
        size = int.from_bytes(content.data.read(start + _PREFIX_BYTES // 2, start + _PREFIX_BYTES).tobytes(), "little")
        yield pa.ipc.read_schema(pa.py_buffer(content.data.read(start, start + _PREFIX_BYTES + size).tobytes()))


def _joined(frames: Frames, schema: pa.Schema) -> Iterator[pa.Table]:
    """Yields the records of the frames as row groups, converted to `schema`."""
    tables = []
    size = 0
    for start, stop in pairwise([0, *np.cumsum(frames.sizes).tolist()]):
        table = pa.ipc.open_stream(frames.data.read(start, stop).tobytes()).read_all()
        size += table.nbytes
        tables.append(_conformed(table, schema))
        if size >= _GROUP_BYTES or stop == len(frames.data):
            yield pa.concat_tables(tables)
            tables = []
            size = 0


def _row_groups_in(path: Path, schema: pa.Schema) -> Iterator[pa.Table]:
    with pq.ParquetFile(path) as file:
        for field in file.schema_arrow:
            if is_json(schema.field(field.name).type) and not _keeps_spelling(field.type):
                raise UnresumableError(
                    f"With the new inputs, the field {field.name!r} fits no one type, and {path} no longer has its "
                    "values as they were read. Give the new inputs an output_dir of their own or, if all the old ones "
                    "are still there, put overwrite=true in place of extend=true."
                )
        for number in range(file.num_row_groups):
            yield _conformed(file.read_row_group(number), schema)


def _keeps_spelling(kind: pa.DataType) -> bool:
    """Other types may have been widened: 1 to 1.0, or an object by the fields of others."""
    tests = (is_json, pa.types.is_null, pa.types.is_boolean, pa.types.is_integer, pa.types.is_string)
    return any(test(kind) for test in tests)


def _file_bytes(row_groups: Iterable[pa.Table], schema: pa.Schema, compression: str) -> Iterator[bytes]:
    sink = io.BytesIO()
    with pq.ParquetWriter(sink, schema, compression=compression) as writer:
        for table in row_groups:
            writer.write_table(table.combine_chunks(), row_group_size=len(table))
            yield sink.getvalue()
            sink.seek(0)
            sink.truncate()  # pyarrow keeps its own count of what it wrote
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
