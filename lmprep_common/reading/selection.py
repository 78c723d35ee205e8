"""Makes documents of a batch's records: which text a record gives for a key, and when it is a bad record."""

import codecs
import json
import re
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import orjson
from xxhash import xxh3_64_intdigest

from lmprep_common.messages import some_of
from lmprep_common.reading.batches import AllTexts, BadRecord, Batch, ReadOptions, decode
from lmprep_common.reading.docs import AsRead, BadLine, Docs
from lmprep_common.reading.fields import NO_FIELDS, Fields, value_at
from lmprep_common.reading.readers.tables import Row

_MISSING = object()
_SURROGATE = re.compile("[\ud800-\udfff]")
_LONG_TEXT_BYTES = 1024
_JSON_TYPES = {type(None): "null", bool: "a boolean", int: "a number", float: "a number", list: "a list"}


def value_as_written(record: Fields, name: str) -> Any:
    """A field's value, or None. A table's structs come without the nulls that stand for other rows' fields."""
    if isinstance(record, ChainMap):  # with added columns
        record = next((each for each in record.maps if name in each), NO_FIELDS)
    if isinstance(record, Row):
        return record.unpadded(name)
    return record.get(name)


def docs_at_once(found: AllTexts, fields: Sequence[Fields], key: str, batch: Batch) -> Docs:
    """The documents of a batch whose fast path gave a text for every line."""
    count = len(found.texts)
    if isinstance(found.hashed[0], bytes):
        encoded = found.hashed
    else:
        to_utf8 = _utf8 if batch.size > _LONG_TEXT_BYTES * count else str.encode
        encoded = list(map(to_utf8, found.hashed))
    as_read = AsRead(
        batch=batch,
        key=key,
        lines=np.arange(1, count + 1, dtype=np.uint64),
        hashes=np.fromiter(map(xxh3_64_intdigest, encoded), np.uint64, count),
        text_bytes=sum(map(len, encoded)) if found.text_bytes is None else found.text_bytes,
    )
    return Docs(found.texts, np.arange(count), fields, as_read)


def docs_one_by_one(records: Iterable[tuple[int, Any]], key: str, batch: Batch, options: ReadOptions) -> Docs:
    """The documents among some of a batch's records, which come with their lines."""
    texts: list[str] = []
    fields: list[Fields] = []
    lines: list[int] = []
    hashes: list[int] = []
    bad: list[BadLine] = []
    text_bytes = 0
    surrogates_replaced = 0
    is_stripped = batch.is_stripped_for_hash
    for line, record in records:
        text = _text_of(record, key, batch, options)
        if isinstance(text, BadRecord):
            bad.append(BadLine(line, text.reason, text.detail + text.hint))
            continue
        try:
            data = _utf8(text)
        except UnicodeEncodeError:
            text, replaced = _SURROGATE.subn("\ufffd", text)
            surrogates_replaced += replaced
            data = _utf8(text)
        if len(data) > options.max_record_bytes + 1:  # a line has its end
            bad.append(BadLine(line, options.too_large.reason, options.too_large.detail))
            continue
        text_bytes += len(data)
        if is_stripped:
            stripped = text.strip()
            data = _utf8(stripped)
            if options.strip_lines:
                text = stripped
        texts.append(text)
        fields.append(NO_FIELDS if type(record) is str else record)
        lines.append(line)
        # A record without any of the record keys adds nothing to its file's digest, as if it were a bad record.
        is_empty_record = options.record_keys and text == "{}"
        hashes.append(0 if is_empty_record else xxh3_64_intdigest(data))
    as_read = AsRead(
        batch=batch,
        key=key,
        lines=np.array(lines, np.uint64),
        hashes=np.array(hashes, np.uint64),
        bad=bad,
        text_bytes=text_bytes,
        surrogates_replaced=surrogates_replaced,
    )
    return Docs(texts, np.arange(len(texts)), fields, as_read)


def _text_of(record: Any, key: str, batch: Batch, options: ReadOptions) -> str | BadRecord:
    if type(record) is dict and not options.record_keys:  # nearly always, so it comes first
        text = record.get(key)
        if type(text) is str:
            return text
    if isinstance(record, str):
        if len(options.keys) > 1 or options.record_keys:
            return BadRecord("missing key", "plain text has no keys to choose from")
        return record
    if isinstance(record, BadRecord):
        return record
    if not isinstance(record, Mapping):
        return BadRecord("not a record", f"it is {_type_name(record)}, not an object or a string")
    if options.record_keys:
        return _json_of_fields(record, options.record_keys)
    value = value_at(record, key, _MISSING)
    if value is _MISSING:
        way_out = "Set text_key"
        if batch.is_csv:
            way_out += ", or remove what stands above the columns' names"
        return BadRecord("missing key", f"no {key!r}; {_keys_of(record)}. {way_out}")
    return _value_as_text(value, key, options)


def _value_as_text(value: Any, key: str, options: ReadOptions) -> str | BadRecord:
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return decode(value)
    if options.join_lists and isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "\n\n".join(value)
    if isinstance(value, dict) and value:
        first_field = next(iter(value))
        return BadRecord("not text", f"{key!r} is an object. Name a field, as in text_key={key}.{first_field}")
    return BadRecord("not text", f"{key!r} is {_type_name(value)}")


def _json_of_fields(record: Fields, names: Sequence[str]) -> str:
    """Those of the named fields that are not null. Keys keep their order, since chat templates print them in it."""
    present = {}
    has_field = set(record).__contains__  # most of the names are absent, and asking a table's row for one is slow
    for name in filter(has_field, names):
        value = value_as_written(record, name)
        if value is not None:
            present[name] = value
    try:
        return orjson.dumps(present, default=str).decode()
    except TypeError:  # a lone surrogate, a huge integer, or a key that is no string
        return json.dumps(present, ensure_ascii=False, separators=(",", ":"), default=str)


def _keys_of(record: Fields) -> str:
    return f"the keys are {some_of([repr(name) for name in record], 20) or 'none'}"


def _type_name(value: Any) -> str:
    return _JSON_TYPES.get(type(value), f"of type {type(value).__name__}")


def _utf8(text: str) -> bytes:
    """Unlike `str.encode`, this leaves a copy with the string, which saves the tokenizer encoding it again."""
    return codecs.readbuffer_encode(text)[0]
