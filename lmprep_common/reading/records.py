"""Turns a batch into documents: decoding, parsing, and the rules for what is a bad record."""

import codecs
import functools
import io
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

import numpy as np
import orjson
from xxhash import xxh3_64_intdigest

from lmprep_common import UserError
from lmprep_common.messages import some_of
from lmprep_common.reading import fast_json, tables
from lmprep_common.reading.batches import BY_LINE, BY_ROW, BadRecord, Batch, ReadOptions, decode
from lmprep_common.reading.digest import SourceDigest as SourceDigest  # REMOVE
from lmprep_common.reading.docs import AsRead, BadLine, Docs
from lmprep_common.reading.files import InputFile, translate_read_errors
from lmprep_common.reading.segments import count_lines_before, read_segment, segment_count, shard_batches

Fields = Mapping[str, Any]

_NO_FIELDS: Fields = MappingProxyType({})
_MISSING = object()
_SURROGATE = re.compile("[\ud800-\udfff]")
_UNITS = {"table": "row", "csv": "row", "tsv": "row", "array": "element", "members": "record", "wet": "record"}
_HARD_LINK = BadRecord("hard link", "it repeats an earlier member. To read it again, unpack the archive")
_JSON_TYPES = {type(None): "null", bool: "a boolean", int: "a number", float: "a number", list: "a list"}


@dataclass
class Found:
    """A batch's documents. Lines count from 1 within the batch."""

    texts: list[str] = field(default_factory=list)
    fields: Sequence[Fields] = ()  # each text's whole record
    lines: Any = field(default_factory=list)  # this and the next are arrays of uint64
    hashes: Any = field(default_factory=list)
    bad: list[tuple[int, BadRecord]] = field(default_factory=list)
    text_bytes: int = 0
    surrogates_replaced: int = 0

    def digest(self) -> tuple[int, int]:
        """Two sums from which `SourceDigest` gets a value that does not depend on where batches were cut."""
        hashes = np.asarray(self.hashes, np.uint64)
        return int(hashes.sum()), int((hashes * np.asarray(self.lines, np.uint64)).sum())


class _LazyFields(Sequence[Fields]):
    """Records that are parsed when the first of them is asked for."""

    def __init__(self, count: int, values: Callable[[], list[tuple[int, Any]]]) -> None:
        self._count, self._values = count, values

    @functools.cached_property
    def _records(self) -> list[Fields]:
        return [_NO_FIELDS if isinstance(value, str | BadRecord) else value for _, value in self._values()]

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        return self._records[index]

    def __iter__(self) -> Iterator[Fields]:
        return iter(self._records)


class Records:
    """A parsed batch. In a table a line is a row; in an archive or JSON array it is a member or element."""

    def __init__(self, batch: Batch, path: str, options: ReadOptions) -> None:
        self._batch, self._path, self._options = batch, path, options
        self._member_names: list[str] = []
        self._line_count: int | None = None
        self._values: list[tuple[int, Any]] | None = None

    @property
    def line_count(self) -> int:
        if self._line_count is None:
            self.values()
        return self._line_count or 0

    def values(self) -> list[tuple[int, Any]]:
        """Each record whole, with its line: a str for plain text, a Mapping, or a BadRecord."""
        if self._values is None:
            self._values = list(self._parse(self._batch))
            if self._batch.cut_short:
                self._values[-1] = (self._values[-1][0], self._options.too_large)
        return self._values

    def member(self, line: int) -> str:
        """The name of the archive member that is this document, if it is one."""
        return self._member_names[line - 1] if self._member_names else ""

    def place(self, line: int, lines_before: int) -> str:
        file = f"{self._path} ({self._batch.member})" if self._batch.member else self._path
        unit, number = _UNITS.get(self._batch.kind, "line"), lines_before + self._batch.lines_in_segment + line
        return f"{file}, member {self.member(line)}" if self.member(line) else f"{file}, {unit} {number}"

    def select(self, key: str, may_stay_utf8: bool = False) -> Found:
        """The batch's documents, with their texts from `key`. If allowed, those may be valid UTF-8 and not `str`."""
        return self._select_at_once(key, may_stay_utf8) or self._select_one_by_one(key)

    def _select_at_once(self, key: str, as_utf8: bool) -> Found | None:
        """For a batch in which every line is a document. Any other is left to `_select_one_by_one`."""
        batch, options = self._batch, self._options
        if batch.cut_short or batch.size > options.max_record_bytes or options.record_keys:
            return None
        texts = hashed = None
        try:
            if batch.kind == "jsonl":
                texts = hashed = fast_json.json_texts(batch.payload, key, as_utf8)
            elif batch.kind == "table":
                texts = hashed = tables.texts(batch.payload, key, as_utf8)
            elif batch.kind == "lines" and len(options.keys) == 1:
                lines = self._lines()
                texts = list(map(bytes.decode, lines))
                hashed = list(map(str.strip, texts))
        except UnicodeDecodeError:
            return None
        if not texts or not hashed:
            return None
        count = self._line_count = len(texts)
        to_utf8 = _utf8 if batch.size > 1024 * count else str.encode
        encoded = hashed if isinstance(hashed[0], bytes) else list(map(to_utf8, hashed))
        return Found(
            hashed if options.strip_lines else texts,
            [_NO_FIELDS] * count if batch.kind == "lines" else _LazyFields(count, self.values),
            np.arange(1, count + 1, dtype=np.uint64),
            np.fromiter(map(xxh3_64_intdigest, encoded), np.uint64, count),
            text_bytes=sum(map(len, lines if batch.kind == "lines" else encoded)),
        )

    def _select_one_by_one(self, key: str) -> Found:
        options, by_lines = self._options, self._batch.kind == "lines"
        found, fields = Found(), []
        for line, value in self.values():
            text = value.get(key) if type(value) is dict else value
            if type(text) is not str or (text is value and len(options.keys) > 1) or options.record_keys:
                text = self._unusual_text(value, key)
                if isinstance(text, BadRecord):
                    found.bad.append((line, text))
                    continue
            try:
                data = _utf8(text)
            except UnicodeEncodeError:
                text, replaced = _SURROGATE.subn("\ufffd", text)
                found.surrogates_replaced += replaced
                data = _utf8(text)
            if len(data) > options.max_record_bytes + 1:
                found.bad.append((line, self._options.too_large))
                continue
            found.text_bytes += len(data)
            if by_lines:  # a line hashes alike whether or not a script strips it
                stripped = text.strip()
                text, data = stripped if options.strip_lines else text, _utf8(stripped)
            found.texts.append(text)
            fields.append(_NO_FIELDS if type(value) is str else value)
            found.lines.append(line)
            found.hashes.append(xxh3_64_intdigest(data))
        found.fields = fields
        found.lines, found.hashes = np.array(found.lines, np.uint64), np.array(found.hashes, np.uint64)
        return found

    def _unusual_text(self, record: Any, key: str) -> str | BadRecord:
        if isinstance(record, BadRecord):
            return record
        if isinstance(record, str):
            return BadRecord("missing key", "plain text has no keys to choose from")
        if not isinstance(record, Mapping):
            return BadRecord("not a record", f"it is {_type_name(record)}, not an object or a string")
        if wanted := self._options.record_keys:
            if not (present := {name: value for name in wanted if (value := record.get(name)) is not None}):
                return BadRecord("missing key", f"no {wanted[0]!r}, nor any stand-in for it; {_keys_of(record)}")
            return _as_json(present if isinstance(record, dict) else _without_nulls(present))
        text = _at(record, key, _MISSING)
        if text is _MISSING:
            title = ", or remove what stands above the columns' names" * (self._batch.kind in ("csv", "tsv"))
            return BadRecord("missing key", f"no {key!r}; {_keys_of(record)}. Set text_key{title}")
        if isinstance(text, bytes):
            return decode(text)
        if self._options.join_lists and isinstance(text, list) and all(isinstance(item, str) for item in text):
            return "\n\n".join(text)
        if isinstance(text, dict) and text:
            return BadRecord("not text", f"{key!r} is an object. Name a field, as in text_key={key}.{next(iter(text))}")
        return text if isinstance(text, str) else BadRecord("not text", f"{key!r} is {_type_name(text)}")

    def _parse(self, batch: Batch) -> Iterator[tuple[int, Any]]:
        limit = self._options.max_record_bytes
        if batch.kind in BY_LINE:
            yield from self._parse_lines(batch)
            return
        values: list[Any]
        if batch.kind in BY_ROW:
            self._line_count = len(batch.payload[1])
            yield from ((line, row) for line, row in enumerate(batch.payload[1], 1) if row is not None)
            return
        if batch.kind == "table":
            values = tables.split_rows(batch)
        elif batch.kind == "array":
            values = self._parse_array(batch.payload)
        elif batch.kind == "whole":
            data = batch.payload.removeprefix(codecs.BOM_UTF8)
            values = [self._options.too_large if len(batch.payload) > limit else decode(_with_lf(data))]
        else:
            members = batch.payload
            if batch.kind == "shard":
                with translate_read_errors(f"{self._path} ({batch.member})"):
                    members = [member for inner in shard_batches(batch, self._options) for member in inner.payload]
            self._member_names = [name for name, _ in members]
            values = [
                _HARD_LINK if data is None else self._options.too_large if len(data) > limit else decode(data)
                for _, data in members
            ]
        self._line_count = len(values)
        yield from enumerate(values, 1)

    def _parse_array(self, data: bytes) -> list[Any]:
        too_large = len(data) > self._options.max_record_bytes
        values = self._options.too_large if too_large else _parse_json(data)
        if isinstance(values, BadRecord):
            raise UserError(
                f"{self._path} starts as one JSON array, which cannot be read: {values.reason} ({values.detail}). "
                + ("Put one record on each line, as `jq -c '.[]'` does." if too_large else "Mend it or leave it out.")
            )
        return list(values)

    def _lines(self) -> list[bytes]:
        batch, data = self._batch, self._batch.payload
        if batch.lines_before == 0:
            data = data.removeprefix(codecs.BOM_UTF8)
        # In blocks a lone CR is text, as in OpenWebText's articles, unless it is the file's only kind of line end.
        keep_cr = batch.kind == "blocks" and (b"\n" in data or batch.lines_before != 0)
        # With their line ends. This is several times faster than `split`.
        return io.BytesIO(data.replace(b"\r\n", b"\n") if keep_cr else _with_lf(data)).readlines()

    def _parse_lines(self, batch: Batch) -> Iterator[tuple[int, Any]]:
        limit, lines = self._options.max_record_bytes, self._lines()
        self._line_count = len(lines)
        if batch.kind == "blocks":
            for number, block in _blocks(lines):
                yield number, self._options.too_large if len(block) > limit else decode(block)
            return
        for number, line in enumerate(lines, 1):
            if len(line) > limit + 1:
                yield number, self._options.too_large
            elif batch.kind == "lines":
                yield number, decode(line)
            else:
                try:
                    yield number, orjson.loads(line)
                except orjson.JSONDecodeError:
                    if line.removeprefix(codecs.BOM_UTF8).strip():
                        yield number, _parse_json(line.rstrip(b"\n"))


def column(records: Sequence[Fields], path: str) -> list[Any]:
    """Each record's value at a name or dotted path, or None where it has none."""
    return [_at(record, path) for record in records]


def _at(value: Any, path: str, default: Any = None) -> Any:
    """A name that has dots in it comes before the path that it spells."""
    if not isinstance(value, Mapping):
        return default
    first, dot, rest = path.partition(".")
    return value.get(path, default) if not dot or path in value else _at(value.get(first), rest, default)


def _keys_of(record: Fields) -> str:
    return f"the keys are {some_of([repr(name) for name in record], 20) or 'none'}"


def _as_json(value: Any) -> str | BadRecord:
    """Keys keep their order, since chat templates print them in it."""
    try:
        return orjson.dumps(value).decode()
    except TypeError:  # a lone surrogate, or bytes and decimals from Arrow
        try:
            return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
        except TypeError as error:
            return BadRecord("not text", str(error))


def _without_nulls(value: Any) -> Any:
    """An Arrow struct has a null for each field that only other rows have."""
    if isinstance(value, dict):
        return {name: _without_nulls(inner) for name, inner in value.items() if inner is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _utf8(text: str) -> bytes:
    """Unlike `str.encode`, this leaves a copy with the string, which saves the tokenizer encoding it again."""
    return codecs.readbuffer_encode(text)[0]


def _with_lf(data: bytes) -> bytes:
    return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in data else data


def _blocks(lines: list[bytes]) -> Iterator[tuple[int, bytes]]:
    start = 0
    for number, line in enumerate([*lines, b""]):
        if not line or line.isspace():
            if start < number:
                yield start + 1, b"".join(lines[start:number]).removesuffix(b"\n")
            start = number + 1


def _parse_json(data: bytes) -> Any:
    """For what orjson refuses and Python's writer produces: NaN, lone surrogates. Joined files bring inner BOMs."""
    text = decode(data.removeprefix(codecs.BOM_UTF8))
    if isinstance(text, BadRecord):
        return text
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        hint = "" if text.lstrip().startswith(("{", "[")) else "; for plain text set input_format=lines"
        line = f"line {error.lineno}, " if error.lineno > 1 else ""
        return BadRecord("broken JSON", f"{error.msg.removesuffix(' at')} at {line}column {error.colno}{hint}")
    except (RecursionError, ValueError) as error:
        return BadRecord("broken JSON", str(error))


def _type_name(value: Any) -> str:
    return _JSON_TYPES.get(type(value), f"of type {type(value).__name__}")


class ParsedBatch:
    def __init__(self, batch: Batch, options: ReadOptions) -> None:
        self._old, self.batch, self._options = Records(batch, batch.file.path, options), batch, options

    @property
    def line_count(self) -> int:
        return self._old.line_count

    def member(self, line: int) -> str:
        return self._old.member(line)

    def place(self, line: int) -> str:
        before = self.batch.lines_before
        if before is None:
            before = count_lines_before(self.batch.file, self.batch.segment, self._options)
        return self._old.place(line, before)

    def select(self, key: str, as_utf8: bool = False) -> Docs:
        found = self._old.select(key, as_utf8)
        bad = [BadLine(line, *record) for line, record in found.bad]
        as_read = AsRead(
            lines=found.lines,
            hashes=found.hashes,
            bad=bad,
            text_bytes=found.text_bytes,
            surrogates_replaced=found.surrogates_replaced,
        )
        return Docs(found.texts, np.arange(len(found.texts)), found.fields, as_read, bool(self._options.record_keys))


@dataclass
class Record:
    line: int
    value: Any
    _batch: Batch
    _line_in_batch: int
    _before: int
    _records: Records

    @property
    def is_csv_row(self) -> bool:
        return self._batch.kind in ("csv", "tsv")

    def place(self, name: str | None = None) -> str:
        place = self._records.place(self._line_in_batch, self._before)
        return place if name is None else name + place.removeprefix(self._batch.file.path)

    def text(self, key: str) -> str | BadRecord:
        one = Records(Batch(self._batch.kind, b""), "", self._records._options)
        one._values = [(1, self.value)]
        found = one._select_one_by_one(key)
        return found.texts[0] if found.texts else found.bad[0][1]


def records_of(file: InputFile, options: ReadOptions, max_bytes: float = float("inf")) -> Iterator[Record]:
    lines = 0
    for segment in range(segment_count(file, options.batch_bytes)):
        at_start = lines
        for batch in read_segment(file, segment, options):
            records = Records(batch, file.path, options)
            before = at_start if batch.lines_before is None else batch.lines_before
            for line, value in records.values():
                yield Record(lines + line, value, batch, line, before, records)
            lines += records.line_count
            max_bytes -= batch.size
            if max_bytes < 0:
                return
