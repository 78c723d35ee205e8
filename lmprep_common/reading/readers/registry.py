"""The formats of text, any of which may be compressed or lie in an archive. A new one is a line of `TEXT_FORMATS`."""

from collections.abc import Iterator
from typing import IO, NamedTuple, Protocol

from lmprep_common.reading.batches import Batch, ReadOptions
from lmprep_common.reading.readers.csv_rows import CsvBatch, TsvBatch
from lmprep_common.reading.readers.json_records import JsonlBatch, JsonValuesBatch
from lmprep_common.reading.readers.lines import BlocksBatch, LineBatch, PlainLinesBatch
from lmprep_common.reading.readers.wet import WetBatch
from lmprep_common.reading.readers.whole import WholeBatch

JSON_VALUES = "json_values"  # what a file named as JSONL is read as, if its first bytes show an array or indenting
PLAIN_TEXT_FORMATS = ("lines", "blocks", "whole")  # whose records have no fields


class Reader(Protocol):
    """A class of batches that can cut a stream into them."""

    def of_stream(self, head: bytes, stream: IO[bytes], place: str, options: ReadOptions) -> Iterator[Batch]:
        """All the batches of a stream, from which `head` has been read already. `place` names it in messages."""


class TextFormat(NamedTuple):
    reader: Reader
    endings: tuple[str, ...] = ()  # of the names that mean this format


# By the value of `input_format`.
TEXT_FORMATS = {
    "jsonl": TextFormat(JsonlBatch, (".jsonl", ".json", ".ndjson", ".jsonlines", ".ldjson")),
    "csv": TextFormat(CsvBatch, (".csv",)),
    "tsv": TextFormat(TsvBatch, (".tsv",)),
    "wet": TextFormat(WetBatch, (".wet", ".warc", ".wat")),  # its reader refuses the last two by their records
    "lines": TextFormat(PlainLinesBatch),
    "blocks": TextFormat(BlocksBatch),
    "whole": TextFormat(WholeBatch),
}
INPUT_FORMATS = ("auto", *TEXT_FORMATS, "parquet", "arrow")


def reader_of(format: str) -> Reader:
    if format == JSON_VALUES:
        return JsonValuesBatch
    return TEXT_FORMATS[format].reader


def line_batch_of(format: str) -> type[LineBatch] | None:
    """The format's class of batches, if a plain file of it can be entered anywhere."""
    if format not in TEXT_FORMATS:
        return None
    reader = TEXT_FORMATS[format].reader
    if isinstance(reader, type) and issubclass(reader, LineBatch):
        return reader
    return None
