"""The kept documents as whole records again, with their edited texts and added columns."""

import base64
import decimal
import json
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
import orjson
from xxhash import xxh3_64_intdigest

from lmprep_common.reading.docs import Docs
from lmprep_common.reading.fields import NO_FIELDS, Fields
from lmprep_common.reading.readers.arrow_values import is_json
from lmprep_common.reading.readers.json_records import JsonlBatch
from lmprep_common.reading.readers.tables import TableBatch

_RAW_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_DUMP_OPTIONS = orjson.OPT_NON_STR_KEYS | orjson.OPT_SERIALIZE_NUMPY


def json_lines(docs: Docs) -> list[bytes]:
    """A line of JSON for each document, with its LF. From JSONL, all that was not changed keeps its spelling."""
    batch = docs.as_read.batch
    if not isinstance(batch, JsonlBatch):
        return [_dump(record) + b"\n" for record in _records(docs)]
    all_lines = batch.lines()
    lines = [all_lines[line - 1] for line in docs.lines.tolist()]
    is_edited = _edited(docs)
    is_in_doubt = docs.added_columns or docs.as_read.surrogates_replaced
    for position, line in enumerate(lines):
        if is_in_doubt or is_edited[position] or not (line.startswith(b"{") and line.endswith(b"}\n")):
            has_new_text = is_edited[position] or bool(docs.as_read.surrogates_replaced)
            lines[position] = _rewritten(line, docs, position, has_new_text) + b"\n"
    return lines


def arrow_table(docs: Docs) -> Any:
    """A `pyarrow.Table` with a row for each document. A table's columns keep their types; any others are inferred."""
    import pyarrow

    batch = docs.as_read.batch
    if not isinstance(batch, TableBatch):
        records = _records(docs)
        if isinstance(batch, JsonlBatch) and _has_huge_float(records):  # orjson's reading of an integer over 64 bits
            records = list(map(json.loads, json_lines(docs)))
        names = dict.fromkeys(name for record in records for name in record)
        return pyarrow.table({name: _inferred([record.get(name) for record in records]) for name in names})
    rows = docs.lines - 1
    columns = {name: _take(batch.array(name), rows) for name in batch.column_names()}
    if any(_edited(docs)):
        _put_texts(columns, docs.as_read.key, docs)
    for name in docs.added_columns:
        columns[name] = _inferred(docs.column(name))
    return pyarrow.table(columns)


def _edited(docs: Docs) -> list[bool]:
    """Whether each text differs from what was read. The hashes tell, so no copy of the texts is kept for this."""
    encoded = (text if isinstance(text, bytes) else text.encode(errors="surrogatepass") for text in docs.raw_texts)
    hashes = np.fromiter(map(xxh3_64_intdigest, encoded), np.uint64, len(docs))
    return list((hashes != docs.as_read.hashes[docs.numbers]).tolist())


def _text_at(docs: Docs, position: int) -> str:
    text = docs.raw_texts[position]
    return text.decode() if isinstance(text, bytes) else text


def _records(docs: Docs) -> list[dict[str, Any]]:
    return [_record(docs, position) for position in range(len(docs))]


def _record(docs: Docs, position: int) -> dict[str, Any]:
    """A document's record as a dict of its own, with its present text and the added columns."""
    number = int(docs.numbers[position])
    record = _with_value(docs.records[number], docs.as_read.key, _text_at(docs, position))
    for name, values in docs.added_columns.items():
        record[name] = values[number]
    return record


def _with_value(record: Fields, path: str, value: Any) -> dict[str, Any]:
    """A copy of a record with `value` at a name or dotted path. An object on the way may be JSON that is not parsed."""
    first, dot, rest = path.partition(".")
    if not dot or path in record:
        return {**record, path: value}
    inner = record.get(first)
    if isinstance(inner, msgspec.Raw):
        inner = _RAW_FIELDS.decode(inner)
    return {**record, first: _with_value(inner if isinstance(inner, Mapping) else NO_FIELDS, rest, value)}


def _rewritten(line: bytes, docs: Docs, position: int, has_new_text: bool) -> bytes:
    """A line of JSONL with a document's changes, and without its line end."""
    try:
        record: dict[str, Any] = _RAW_FIELDS.decode(line)
    except (ValueError, RecursionError):  # a bare string, or what only the lenient parser takes
        return _dump(_record(docs, position))
    if not has_new_text and not docs.added_columns:
        return line.strip()
    if has_new_text:
        text = msgspec.Raw(_dump(_text_at(docs, position)))
        record = _with_value(record, docs.as_read.key, text)
    number = int(docs.numbers[position])
    for name, values in docs.added_columns.items():
        record[name] = msgspec.Raw(_dump(values[number]))
    return msgspec.json.encode(record)


def _dump(value: Any) -> bytes:
    try:
        return orjson.dumps(value, default=_json_stand_in, option=_DUMP_OPTIONS)
    except TypeError:  # a lone surrogate or a huge integer
        return json.dumps(value, default=_json_stand_in, separators=(",", ":")).encode()


def _json_stand_in(value: Any) -> Any:
    """What is written for a value that JSON has no type for."""
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, decimal.Decimal):
        # As a number, so that it can be compared, unless that would lose digits.
        is_exact = decimal.Decimal(repr(float(value))) == value
        return float(value) if is_exact else str(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, set | frozenset):
        return sorted(value)
    if hasattr(value, "isoformat"):
        return value.isoformat()
    return str(value)


def _take(array: Any, rows: np.ndarray) -> Any:
    import pyarrow

    if pyarrow.types.is_string_view(array.type):  # for which Arrow has no `take`
        array = array.cast(pyarrow.large_string())
    return array.take(rows)


def _inferred(values: Sequence[Any]) -> Any:
    """An Arrow array of the values' own type, or of JSON if they have no one type."""
    import pyarrow

    try:
        array = pyarrow.array(values)
        if "double" not in str(array.type) or not _has_bool_as_number(list(values), array.to_pylist()):
            return array
    except (pyarrow.ArrowException, OverflowError, UnicodeError):
        pass
    texts = [None if value is None else _dump(value).decode() for value in values]
    return pyarrow.ExtensionArray.from_storage(pyarrow.json_(), pyarrow.array(texts, pyarrow.string()))


def _has_huge_float(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_has_huge_float, value.values()))
    if isinstance(value, list):
        return any(map(_has_huge_float, value))
    return isinstance(value, float) and abs(value) >= 2**63


def _has_bool_as_number(given: Any, stored: Any) -> bool:
    """Arrow takes true for 1.0 where it stands among floats."""
    if isinstance(given, dict):
        return any(_has_bool_as_number(inner, stored.get(name)) for name, inner in given.items())
    if isinstance(given, list):
        return any(map(_has_bool_as_number, given, stored))
    return isinstance(given, bool) and not isinstance(stored, bool)


def _put_texts(columns: dict[str, Any], path: str, docs: Docs) -> None:
    """Replaces the column at a name or dotted path by the documents' texts."""
    import pyarrow

    name = path if path in columns else path.partition(".")[0]
    old = columns[name]
    if isinstance(old, pyarrow.ChunkedArray):
        old = old.combine_chunks()
    columns[name] = _with_texts(old, path[len(name) + 1 :], docs.texts)


def _with_texts(array: Any, path: str, texts: list[str]) -> Any:
    """An array of the same type, with `texts` at a path inside its values, or as its values if `path` is empty."""
    import pyarrow

    if is_json(array.type):
        values: Sequence[Any] = texts
        if path:
            values = [
                _with_value(json.loads(old), path, new) for old, new in zip(array.to_pylist(), texts, strict=True)
            ]
        storage = pyarrow.array([_dump(value).decode() for value in values], array.type.storage_type)
        return pyarrow.ExtensionArray.from_storage(array.type, storage)
    if not path:
        if hasattr(array.type, "value_field"):  # a list of paragraphs, which were joined
            return pyarrow.array([[text] for text in texts], array.type)
        return pyarrow.array(texts, array.type)
    if pyarrow.types.is_map(array.type):
        maps = [_with_value(dict(old), path, new) for old, new in zip(array.to_pylist(), texts, strict=True)]
        return pyarrow.array(maps, array.type)
    children = {field.name: child for field, child in zip(array.type, array.flatten(), strict=True)}
    name = path if path in children else path.partition(".")[0]
    children[name] = _with_texts(children[name], path[len(name) + 1 :], texts)
    return pyarrow.StructArray.from_arrays(list(children.values()), fields=list(array.type))
