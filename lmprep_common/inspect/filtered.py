"""The way from a document back to its raw file, through the outputs of filter_documents.py."""

import functools
from typing import NamedTuple, NotRequired, TypedDict

from lmprep_common.documents.record_set import RecordSet
from lmprep_common.inspect.history import reopened
from lmprep_common.storage.manifest import JobKind
from lmprep_common.tokens.document_set import DocumentSet


class Place(TypedDict):
    """Where a job read a document and, if a filter job wrote that file, where the document first came from."""

    file: str
    line: int
    raw_file: NotRequired[str]
    raw_line: NotRequired[int]
    origin: str  # all of that in words


class _FilteredFile(NamedTuple):
    records: RecordSet
    number: int  # among its job's files


def place_of(document_set: DocumentSet, source: int, line: int) -> Place:
    """Describes a line of one of a set's sources. It is followed back through the filter jobs that are in place."""
    place = Place(file=document_set.info.sources[source].path, line=line, origin=document_set.origin(source, line))
    filtered = _filtered_files_behind(document_set).get(place["file"])
    if filtered is None:
        return place
    earlier = filtered.records
    number = earlier.first_records[filtered.number] + line - 1
    (row,) = earlier.table.read(number, number + 1)
    before = place_of(earlier, int(row["source"]), int(row["line"]))
    place["raw_file"] = before.get("raw_file", before["file"])
    place["raw_line"] = before.get("raw_line", before["line"])
    place["origin"] += f", from {before['origin']}"
    return place


@functools.lru_cache(maxsize=64)
def _filtered_files_behind(document_set: DocumentSet) -> dict[str, _FilteredFile]:
    """Gives, by path, the files of the filter jobs in a set's lineage. A job that was replaced has other lines now."""
    lineage = document_set.lineage
    places = [job.manifest for job in lineage]
    files: dict[str, _FilteredFile] = {}
    for job in lineage:
        if job.kind is JobKind.FILTER and places.count(job.manifest) == 1:
            for earlier in reopened(job):
                assert isinstance(earlier, RecordSet)
                files |= {str(path): _FilteredFile(earlier, number) for number, path in enumerate(earlier.files)}
    return files
