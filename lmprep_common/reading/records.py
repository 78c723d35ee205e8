"""The two ways to records: `ParsedBatch` for a batch in a worker, and `records_of` through a whole file."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from lmprep_common.reading.batches import AllTexts, BadRecord, Batch, BatchRecords, ReadOptions
from lmprep_common.reading.docs import Docs
from lmprep_common.reading.fields import NO_FIELDS, Fields, LazyRecords
from lmprep_common.reading.files import InputFile
from lmprep_common.reading.segments import count_lines_before, read_segment, segment_count
from lmprep_common.reading.selection import docs_at_once, docs_one_by_one


class ParsedBatch:
    """A batch, parsed no further than is asked for. Its lines count from 1."""

    def __init__(self, batch: Batch, options: ReadOptions) -> None:
        self.batch = batch
        self.options = options
        self._fast_line_count: int | None = None

    @functools.cached_property
    def contents(self) -> BatchRecords:
        return self.batch.parse(self.options)

    @property
    def line_count(self) -> int:
        """After `select`, this needs no parsing of its own."""
        if self._fast_line_count is None:
            return self.contents.line_count
        return self._fast_line_count

    def select(self, key: str, as_utf8: bool = False) -> Docs:
        """The batch's documents, with their texts from `key`. With `as_utf8`, `Docs.raw_texts` may hold bytes."""
        found = self._all_texts(key, as_utf8)
        if not found or not found.texts:
            return docs_one_by_one(self.contents.records, key, self.batch, self.options)
        count = len(found.texts)
        self._fast_line_count = count
        fields = _LazyFields(self) if found.has_fields else [NO_FIELDS] * count
        return docs_at_once(found, fields, key, self.batch)

    def member(self, line: int) -> str:
        """The name of the archive member that is this line's document, if it is one."""
        if self._fast_line_count is not None or not self.contents.member_names:
            return ""
        return self.contents.member_names[line - 1]

    def place(self, line: int, lines_before_segment: int | None = None, name: str | None = None) -> str:
        """A line in words, as in "a.jsonl, line 7". `name` stands in for the file's path.

        Without `lines_before_segment`, a plain file is read again up to the batch, to count them.
        """
        batch = self.batch
        file = name or batch.file.path
        if batch.member:
            file += f" ({batch.member})"
        if self.member(line):
            return f"{file}, member {self.member(line)}"
        lines_before = batch.lines_before
        if lines_before is None:
            if lines_before_segment is None:
                lines_before_segment = count_lines_before(batch.file, batch.segment, self.options)
            lines_before = lines_before_segment + batch.lines_in_segment
        return f"{file}, {batch.unit} {lines_before + line}"

    def _all_texts(self, key: str, as_utf8: bool) -> AllTexts | None:
        may_hold_too_large = self.batch.size > self.options.max_record_bytes
        if may_hold_too_large or self.options.record_keys:
            return None
        return self.batch.all_texts(key, self.options, as_utf8)


class _LazyFields(LazyRecords):
    """The records of a batch that took its fast path. They are parsed when the first of them is asked for."""

    def __init__(self, parsed: ParsedBatch) -> None:
        self._parsed = parsed
        self._columns: dict[str, list[Any]] = {}

    def values_named(self, *names: str) -> list[list[Any]]:
        new_names = tuple(name for name in names if name not in self._columns)
        if new_names:
            columns = self._parsed.batch.all_values(new_names)
            if columns is None:
                columns = [[record.get(name) for record in self._records] for name in new_names]
            self._columns.update(zip(new_names, columns, strict=True))
        return [self._columns[name] for name in names]

    @functools.cached_property
    def _records(self) -> list[Fields]:
        records = self._parsed.contents.records
        return [NO_FIELDS if isinstance(record, str | BadRecord) else record for _, record in records]

    def __len__(self) -> int:
        return self._parsed.line_count

    def __getitem__(self, index: Any) -> Any:
        return self._records[index]

    def __iter__(self) -> Iterator[Fields]:
        return iter(self._records)


@dataclass(frozen=True, kw_only=True)
class _BatchInFile:
    parsed: ParsedBatch
    lines_before: int  # through the whole file, also across an archive's members
    lines_before_segment: int


@dataclass(slots=True)
class Record:
    """One record of a file."""

    line: int  # counted from 1 through the whole file, as in the document table
    value: Any  # a str for plain text, a Mapping, any other JSON value, or a BadRecord
    _batch: _BatchInFile

    @property
    def is_csv_row(self) -> bool:
        return self._batch.parsed.batch.is_csv

    def place(self, name: str | None = None) -> str:
        """Where it is, in words. `name` stands in for the file's path."""
        return self._batch.parsed.place(self.line - self._batch.lines_before, self._batch.lines_before_segment, name)

    def text(self, key: str) -> str | BadRecord:
        """The text that a job takes from it."""
        parsed = self._batch.parsed
        docs = docs_one_by_one([(1, self.value)], key, parsed.batch, parsed.options)
        if len(docs):
            return docs.texts[0]
        (bad,) = docs.as_read.bad
        return BadRecord(bad.reason, bad.detail)


def records_of(file: InputFile, options: ReadOptions, max_bytes: float = math.inf) -> Iterator[Record]:
    """Every record of a file, in order. It stops after the batch with which it has read more than `max_bytes`."""
    lines = 0
    bytes_read = 0
    for segment in range(segment_count(file, options.batch_bytes)):
        lines_before_segment = lines
        for batch in read_segment(file, segment, options):
            parsed = ParsedBatch(batch, options)
            in_file = _BatchInFile(parsed=parsed, lines_before=lines, lines_before_segment=lines_before_segment)
            for line, value in parsed.contents.records:
                yield Record(lines + line, value, in_file)
            lines += parsed.line_count
            bytes_read += batch.size
            if bytes_read > max_bytes:
                return
