"""Common Crawl's WET files, with warcio's parser but not its iterator, which ends quietly on a cut file."""

from collections.abc import Iterator
from typing import IO, Any, Self

from lmprep_common import UserError
from lmprep_common.reading.batches import BadRecord, ReadOptions, decode_record
from lmprep_common.reading.readers.rows import ParsedRow, RowBatch
from lmprep_common.reading.streams import read_at_most, rejoined

_HEADERS = {
    "url": "WARC-Target-URI",
    "id": "WARC-Record-ID",
    "date": "WARC-Date",
    "language": "WARC-Identified-Content-Language",
}


class WetBatch(RowBatch):
    """Each conversion record is a document."""

    unit = "record"

    @classmethod
    def of_stream(cls, head: bytes, stream: IO[bytes], place: str, options: ReadOptions) -> Iterator[Self]:
        """All the batches of a stream, from which `head` has been read already."""
        return cls.gather(_rows(rejoined(head, stream), place, options), options)


def _rows(stream: IO[bytes], place: str, options: ReadOptions) -> Iterator[ParsedRow]:
    from warcio.recordloader import ArcWarcRecordLoader

    loader = ArcWarcRecordLoader()
    while line := stream.readline(1 << 16):
        if line.isspace():
            continue
        record = loader.parse_record_stream(stream, line, "warc", no_record_parse=True)
        if record.length is None:
            raise EOFError("a record has no length")
        if record.rec_type not in ("conversion", "warcinfo"):
            raise UserError(
                f"{place} holds {record.rec_type} records, not text. Extract the pages' text first, or take the "
                "crawl's WET files."
            )
        data = read_at_most(record.raw_stream, options.max_record_bytes + 1)
        while record.raw_stream.read(1 << 20):  # the rest of one that is too large
            pass
        if stream.readline(2) not in (b"\r\n", b"\n"):
            raise EOFError("a record does not end where its length says")
        if record.rec_type == "warcinfo":
            yield None
        else:
            yield _fields(data, record.rec_headers, options)


def _fields(data: bytes, headers: Any, options: ReadOptions) -> ParsedRow:
    text = decode_record(data, options)
    if isinstance(text, BadRecord):
        return text
    fields = {"text": text}
    for name, header in _HEADERS.items():
        value = headers.get_header(header)
        if value:
            fields[name] = value
    return fields
