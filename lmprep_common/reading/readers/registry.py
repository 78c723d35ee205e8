"""The formats of text, any of which may be compressed or lie in an archive. A new one is a line of `TEXT_FORMATS`."""

import functools
import pkgutil
from collections.abc import Iterator
from typing import IO, Any, NamedTuple, Protocol

from lmprep_common.reading.batches import Batch, ReadOptions
from lmprep_common.reading.readers.lines import LineBatch

JSON_VALUES = "json_values"  # what a file named as JSONL is read as, if its first bytes show an array or indenting
PLAIN_TEXT_FORMATS = ("lines", "blocks", "whole")  # whose records have no fields


class Reader(Protocol):
    """A class of batches that can cut a stream into them."""

    unit: str

    def of_stream(self, head: bytes, stream: IO[bytes], place: str, options: ReadOptions) -> Iterator[Batch]:
        """All the batches of a stream, from which `head` has been read already. `place` names it in messages."""


class TextFormat(NamedTuple):
    reader: str  # "module:class" of a `Reader` in this folder
    endings: tuple[str, ...] = ()  # of the names that mean this format


# By the value of `input_format`.
TEXT_FORMATS = {
    "jsonl": TextFormat("json_records:JsonlBatch", (".jsonl", ".json", ".ndjson", ".jsonlines", ".ldjson")),
    "csv": TextFormat("csv_rows:CsvBatch", (".csv",)),
    "tsv": TextFormat("csv_rows:TsvBatch", (".tsv",)),
    "wet": TextFormat("wet:WetBatch", (".wet", ".warc", ".wat")),  # its reader refuses the last two
    "lines": TextFormat("lines:PlainLinesBatch"),
    "blocks": TextFormat("lines:BlocksBatch"),
    "whole": TextFormat("whole:WholeBatch"),
}
INPUT_FORMATS = ("auto", *TEXT_FORMATS, "parquet", "arrow")


@functools.cache
def imported(name: str) -> Any:
    """Finds "module:name" in this folder. With such names in the tables, a job loads only the readers it needs."""
    return pkgutil.resolve_name(f"{__package__}.{name}")


def reader_of(format: str) -> Reader:
    if format == JSON_VALUES:
        return imported("json_records:JsonValuesBatch")
    return imported(TEXT_FORMATS[format].reader)


def unit_of(format: str) -> str:
    """What a document table's `line` counts in an input of this format. It is the word of its batches' messages."""
    if format in TEXT_FORMATS:
        return reader_of(format).unit
    if format in ("parquet", "arrow"):
        return imported("tables:TableBatch").unit
    return imported("archives:MembersBatch").unit  # counted through the whole archive, whatever its members are


def line_batch_of(format: str) -> type[LineBatch] | None:
    """The format's class of batches, if a plain file of it can be entered anywhere."""
    if format not in TEXT_FORMATS:
        return None
    reader = reader_of(format)
    if isinstance(reader, type) and issubclass(reader, LineBatch):
        return reader
    return None
