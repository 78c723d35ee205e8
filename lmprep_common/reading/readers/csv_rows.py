"""CSV and TSV, quoted as spreadsheets do it. The header shows which delimiter is used."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from typing import IO, ClassVar, Self

from lmprep_common import UserError
from lmprep_common.reading.batches import BadRecord, ReadOptions
from lmprep_common.reading.readers.csv_header import Header, find_header, is_blank, likeliest_delimiter, spelled_as_keys
from lmprep_common.reading.readers.rows import ParsedRow, RowBatch
from lmprep_common.reading.streams import rejoined

_LINES_SEARCHED = 20
_NOT_UTF8 = BadRecord("invalid UTF-8", 'save the file as UTF-8, which Excel calls "CSV UTF-8"')
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")


class CsvBatch(RowBatch):
    """Each row below the header is a record."""

    unit = "row"
    is_csv = True
    delimiters: ClassVar[str] = ",;\t|"  # of two that fit equally well, the first is taken

    @classmethod
    def of_stream(cls, head: bytes, stream: IO[bytes], place: str, options: ReadOptions) -> Iterator[Self]:
        """All the batches of a stream, from which `head` has been read already."""
        lines = _lines(rejoined(head, stream), options)
        if options.rows_as_lists:
            return cls.gather(_rows_as_lists(lines, cls.delimiters, place), options)
        return cls.gather(_rows(lines, cls.delimiters, place, options), options)


class TsvBatch(CsvBatch):
    """The same, with tabs as the likeliest delimiter."""

    delimiters = "\t,;|"


def _lines(stream: IO[bytes], options: ReadOptions) -> Iterator[str]:
    text = io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape", newline="")
    longest = max(options.max_record_bytes, 1 << 28)
    csv.field_size_limit(longest)
    while line := text.readline(longest):
        yield line


def _rows(lines: Iterator[str], delimiters: str, place: str, options: ReadOptions) -> Iterator[ParsedRow]:
    first_lines = _first_lines(lines, place)
    header = find_header(first_lines, delimiters, options.wanted_keys)
    if header is None:
        return
    yield from itertools.repeat(None, header.number + 1)
    rest = itertools.chain(first_lines[header.number :], lines)
    rows = _cells_of_rows(rest, header.delimiter, header.is_spaced, place, lines_before=header.number)
    written_names = [name.strip() for name in next(rows)]
    names = spelled_as_keys(written_names, options.wanted_keys)
    for key in options.wanted_keys:
        if names.count(key) > 1:
            raise UserError(f"{place} has two columns named {key!r}. Rename one.")
    for cells in rows:
        joined = "".join(cells)
        if not cells or (len(names) > 1 and not joined.strip()):
            yield None
        else:
            yield _fault_of(cells, joined, written_names, header) or dict(zip(names, cells, strict=True))


def _rows_as_lists(lines: Iterator[str], delimiters: str, place: str) -> Iterator[ParsedRow]:
    first_lines = _first_lines(lines, place)
    blank_lines = len(list(itertools.takewhile(is_blank, first_lines)))
    yield from itertools.repeat(None, blank_lines)
    del first_lines[:blank_lines]
    delimiter = likeliest_delimiter(first_lines, delimiters)
    # Typed with a space after each delimiter, a quote would not be seen to start its cell.
    is_spaced = bool(first_lines) and 0 < first_lines[0].count(delimiter) == first_lines[0].count(f"{delimiter} ")
    for cells in _cells_of_rows(itertools.chain(first_lines, lines), delimiter, is_spaced, place, blank_lines):
        joined = "".join(cells)
        if not joined.strip():
            yield None
        else:
            yield _NOT_UTF8 if _UNDECODED_BYTE.search(joined) else cells


def _first_lines(lines: Iterator[str], place: str) -> list[str]:
    """Enough lines to hold the header."""
    first_lines = []
    filled = 0
    for line in lines:
        first_lines.append(line)
        if not is_blank(line):
            filled += 1
        if filled == 1 and line.startswith("```"):
            raise UserError(f"{place} starts with Markdown's code fence. Remove that line, and the one that closes it.")
        if filled == _LINES_SEARCHED:
            break
    return first_lines


def _cells_of_rows(
    lines: Iterator[str], delimiter: str, is_spaced: bool, place: str, lines_before: int
) -> Iterator[list[str]]:
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=is_spaced)
    good_lines = 0
    try:
        for cells in reader:
            good_lines = reader.line_num
            yield cells
    except csv.Error as error:  # after which no one can tell where a row starts
        raise UserError(
            f"{place} is cut or wrongly quoted in the row after line {lines_before + good_lines} ({error}). A field "
            "that starts with a quote must end with one, and double those inside. If quotes are plain text in this "
            "file, take its column out, as `tail -n +2 | cut -f N` does, and read that with input_format=lines."
        ) from None


def _fault_of(cells: list[str], joined: str, names: list[str], header: Header) -> BadRecord | None:
    if not joined.isascii() and _UNDECODED_BYTE.search(joined):
        return _NOT_UTF8
    if len(cells) != len(names):
        return BadRecord(
            "wrong number of fields",
            f"{len(cells)} here, {len(names)} in {header.line.strip()[:80]!r}. The first row must name the columns, "
            f"and a text with {header.delimiter!r} needs quotes",
        )
    if len(cells) > 1 and cells[1:] == names[1:] and cells[0].lstrip("\ufeff").strip('"') == names[0]:
        return BadRecord("repeated header", "were files joined? Name them one by one")
    return None
