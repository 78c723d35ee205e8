"""Outputs of filter_documents.py, which hold records and no tokens, and the way back through them to the raw files."""

import functools
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate, islice
from pathlib import Path
from typing import NamedTuple, NotRequired, TypedDict

import numpy as np

from lmprep_common import UserError
from lmprep_common.formats.format import Holds
from lmprep_common.inspect.history import reopened
from lmprep_common.reading.batches import BadRecord, ReadOptions
from lmprep_common.reading.detect import format_of
from lmprep_common.reading.files import describe
from lmprep_common.reading.records import Record, records_of
from lmprep_common.storage.manifest import JobKind
from lmprep_common.tokens.own import OwnTokenSet
from lmprep_common.tokens.token_set import TokenSet


class Place(TypedDict):
    """Where a job read a document and, if a filter job wrote that file, where the document first came from."""

    file: str
    line: int
    raw_file: NotRequired[str]
    raw_line: NotRequired[int]
    origin: str  # all of that in words


class RecordFiles:
    """The records that a filter job kept. They count from 0 across its files, as the rows of its table do."""

    def __init__(self, token_set: OwnTokenSet) -> None:
        self.token_set = token_set

    @functools.cached_property
    def first_records(self) -> list[int]:
        """The number of each file's first record. A file ends with the record at which the lengths reach its size."""
        file_ends = np.array(list(accumulate(map(len, self.token_set.pieces))), np.int64)
        counts = np.zeros(len(file_ends), np.int64)
        for rows in self.token_set.rows():
            counts += np.searchsorted(rows["start"], file_ends)
        return [0, *counts[:-1].tolist()]

    def records(self) -> Iterator[Record]:
        for path in self.token_set.files:
            yield from self._records_in(path)

    def text(self, number: int) -> str:
        file = bisect_right(self.first_records, number) - 1
        path = self.token_set.files[file]
        for record in islice(self._records_in(path), number - self.first_records[file], None):
            text = record.text(self.token_set.recipes[0].key)
            if not isinstance(text, BadRecord):
                return text
            break
        raise UserError(f"The text of record {number} cannot be read from {path}. action=verify looks for damage.")

    def _records_in(self, path: Path) -> Iterator[Record]:
        options = ReadOptions.from_stored(self.token_set.recipes[0].reading)
        return records_of(describe(str(path), format_of(str(path))), options)


class _FilteredFile(NamedTuple):
    records: RecordFiles
    number: int  # among its job's files


def record_files_of(token_set: TokenSet) -> RecordFiles | None:
    """Gives the records of a filter job's output, and None for any other set."""
    if isinstance(token_set, OwnTokenSet) and token_set.format.holds is Holds.RECORDS:
        return RecordFiles(token_set)
    return None


def place_of(token_set: TokenSet, source: int, line: int) -> Place:
    """Describes a line of one of a set's sources. It is followed back through the filter jobs that are in place."""
    place = Place(file=token_set.info.sources[source].path, line=line, origin=token_set.origin(source, line))
    filtered = _filtered_files_behind(token_set).get(place["file"])
    if filtered is None:
        return place
    earlier = filtered.records.token_set
    number = filtered.records.first_records[filtered.number] + line - 1
    (row,) = earlier.table.read(number, number + 1)
    before = place_of(earlier, int(row["source"]), int(row["line"]))
    place["raw_file"] = before.get("raw_file", before["file"])
    place["raw_line"] = before.get("raw_line", before["line"])
    place["origin"] += f", from {before['origin']}"
    return place


@functools.lru_cache(maxsize=64)
def _filtered_files_behind(token_set: TokenSet) -> dict[str, _FilteredFile]:
    """Gives, by path, the files of the filter jobs in a set's lineage. A job that was replaced has other lines now."""
    lineage = token_set.lineage
    places = [job.manifest for job in lineage]
    files: dict[str, _FilteredFile] = {}
    for job in lineage:
        if job.kind is JobKind.FILTER and places.count(job.manifest) == 1:
            for earlier in reopened(job):
                records = RecordFiles(earlier)
                files |= {str(path): _FilteredFile(records, number) for number, path in enumerate(earlier.files)}
    return files
