"""CSV, TSV and WET. Only their parser can tell where a record ends, so their batches hold parsed records."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from typing import IO, Any

from lmprep_common import UserError
from lmprep_common.reading.batches import BadRecord, Batch, ReadOptions, decode, read_at_most

_WET_FIELDS = {
    "url": "WARC-Target-URI",
    "id": "WARC-Record-ID",
    "date": "WARC-Date",
    "language": "WARC-Identified-Content-Language",
}


def row_batches(stream: IO[bytes], format: str, place: str, options: ReadOptions) -> Iterator[Batch]:
    """A payload is (its size, its records), with None for a record that holds no document, such as a header."""
    records = _wet_records(stream, place, options) if format == "wet" else _csv_rows(stream, format, place, options)
    held, size, before = [], 0, 0
    for record in records:
        held.append(record)
        size += 16 + (sum(map(len, record.values())) if isinstance(record, dict) else 0)
        if size >= options.batch_bytes:
            yield Batch(format, (size, held), before)
            held, size, before = [], 0, before + len(held)
    if held:
        yield Batch(format, (size, held), before)


def _csv_rows(stream: IO[bytes], format: str, place: str, options: ReadOptions) -> Iterator[Any]:
    text = io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape", newline="")
    csv.field_size_limit(max(options.max_record_bytes, 1 << 28))
    lines, number = iter(lambda: text.readline(csv.field_size_limit()), ""), 0
    while (first := next(lines, "")) and re.fullmatch(r"[\s,;]*|sep=.\s*", first):  # Excel's hint
        yield None
    keys = options.record_keys or options.keys

    def fit(delimiter: str) -> tuple[bool, int]:
        names = list(map(str.strip, next(csv.reader([first], delimiter=delimiter))))
        return any(key in names for key in keys), len(names)

    delimiter = max("\t,;|" if format == "tsv" else ",;\t|", key=fit)
    is_spaced = 0 < first.count(delimiter) == first.count(f"{delimiter} ")  # elsewhere a leading space is text
    rows = csv.reader(itertools.chain([first], lines), delimiter=delimiter, strict=True, skipinitialspace=is_spaced)
    try:
        header = list(map(str.strip, next(rows)))
        if twice := [key for key in keys if header.count(key) > 1]:
            raise UserError(f"{place} has two columns named {twice[0]!r}. Rename one.")
        yield None
        for row in rows:
            number, joined = rows.line_num, "".join(row)
            if not row or (len(header) > 1 and not joined.strip()):
                yield None
            elif not joined.isascii() and re.search("[\udc80-\udcff]", joined):
                yield BadRecord("invalid UTF-8", 'save the file as UTF-8, which Excel calls "CSV UTF-8"')
            elif len(row) != len(header):
                detail = (
                    f"{len(row)} here, {len(header)} in {first.strip()[:80]!r}. The first row must name the columns"
                )
                yield BadRecord("wrong number of fields", f"{detail}, and a text with {delimiter!r} needs quotes")
            elif len(row) > 1 and row[1:] == header[1:] and row[0].lstrip("\ufeff").strip('"') == header[0]:
                yield BadRecord("repeated header", "were files joined? Name them one by one")
            else:
                yield dict(zip(header, row, strict=True))
    except csv.Error as error:  # after which no one can tell where a row starts
        raise UserError(
            f"{place} is cut or wrongly quoted in the row after line {number or 1} ({error}). A field that starts with "
            "a quote must end with one, and double those inside. If quotes are plain text in this file, take its "
            "column out, as `tail -n +2 | cut -f N` does, and read that with input_format=lines."
        ) from None


def _wet_records(stream: IO[bytes], place: str, options: ReadOptions) -> Iterator[Any]:
    """With warcio's parser but not its iterator, which ends quietly on a cut file."""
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
        while record.raw_stream.read(1 << 20):
            pass
        if stream.readline(2) not in (b"\r\n", b"\n"):
            raise EOFError("a record does not end where its length says")
        if record.rec_type == "warcinfo":
            yield None
        elif len(data) > options.max_record_bytes:
            yield options.too_large
        else:
            found = {name: record.rec_headers.get_header(header) for name, header in _WET_FIELDS.items()}
            text = decode(data)
            yield text if isinstance(text, BadRecord) else {"text": text} | {k: v for k, v in found.items() if v}
