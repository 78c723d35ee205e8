"""CSV and TSV, quoted as spreadsheets do it. The header shows which delimiter is used."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from typing import IO, ClassVar, Self

from lmprep_common import UserError
from lmprep_common.reading.batches import BadRecord, ReadOptions
from lmprep_common.reading.readers.rows import ParsedRow, RowBatch
from lmprep_common.reading.streams import rejoined

_BLANK_OR_EXCELS_HINT = re.compile(r"[\s,;]*|sep=.\s*")
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")


class CsvBatch(RowBatch):
    """Each row below the header is a record."""

    unit = "row"
    is_csv = True
    delimiters: ClassVar[str] = ",;\t|"  # of two that fit equally well, the first is taken

    @classmethod
    def of_stream(cls, head: bytes, stream: IO[bytes], place: str, options: ReadOptions) -> Iterator[Self]:
        """All the batches of a stream, from which `head` has been read already."""
        return cls.gather(_rows(_lines(rejoined(head, stream), options), cls.delimiters, place, options), options)


class TsvBatch(CsvBatch):
    """The same, with tabs as the likeliest delimiter."""

    delimiters = "\t,;|"


class _Header:
    """The line that names the columns, and how the lines below it are split."""

    def __init__(self, line: str, delimiter: str) -> None:
        self.line = line
        self.delimiter = delimiter
        # A space after a delimiter is text, unless the header has one after each.
        self.is_spaced = 0 < line.count(delimiter) == line.count(f"{delimiter} ")
        self.names = [name.strip() for name in next(csv.reader([line], delimiter=delimiter))]

    def fit(self, keys: tuple[str, ...]) -> tuple[bool, int]:
        """A score for this reading of the line: whether it has a wanted column, and then how many columns."""
        return any(key in self.names for key in keys), len(self.names)


def _lines(stream: IO[bytes], options: ReadOptions) -> Iterator[str]:
    text = io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape", newline="")
    longest = max(options.max_record_bytes, 1 << 28)
    csv.field_size_limit(longest)
    while line := text.readline(longest):
        yield line


def _rows(lines: Iterator[str], delimiters: str, place: str, options: ReadOptions) -> Iterator[ParsedRow]:
    first = ""
    for line in lines:
        if not _BLANK_OR_EXCELS_HINT.fullmatch(line):
            first = line
            break
        yield None
    keys = options.wanted_keys
    header = max((_Header(first, delimiter) for delimiter in delimiters), key=lambda header: header.fit(keys))
    reader = csv.reader(
        itertools.chain([first], lines), delimiter=header.delimiter, strict=True, skipinitialspace=header.is_spaced
    )
    last_good_line = 1
    try:
        names = [name.strip() for name in next(reader)]
        for key in keys:
            if names.count(key) > 1:
                raise UserError(f"{place} has two columns named {key!r}. Rename one.")
        yield None
        for cells in reader:
            last_good_line = reader.line_num
            yield _record(cells, names, header)
    except csv.Error as error:  # after which no one can tell where a row starts
        raise UserError(
            f"{place} is cut or wrongly quoted in the row after line {last_good_line} ({error}). A field that starts "
            "with a quote must end with one, and double those inside. If quotes are plain text in this file, take its "
            "column out, as `tail -n +2 | cut -f N` does, and read that with input_format=lines."
        ) from None


def _record(cells: list[str], names: list[str], header: _Header) -> ParsedRow:
    joined = "".join(cells)
    if not cells or (len(names) > 1 and not joined.strip()):
        return None
    if not joined.isascii() and _UNDECODED_BYTE.search(joined):
        return BadRecord("invalid UTF-8", 'save the file as UTF-8, which Excel calls "CSV UTF-8"')
    if len(cells) != len(names):
        return BadRecord(
            "wrong number of fields",
            f"{len(cells)} here, {len(names)} in {header.line.strip()[:80]!r}. The first row must name the columns, "
            f"and a text with {header.delimiter!r} needs quotes",
        )
    if len(cells) > 1 and cells[1:] == names[1:] and cells[0].lstrip("\ufeff").strip('"') == names[0]:
        return BadRecord("repeated header", "were files joined? Name them one by one")
    return dict(zip(names, cells, strict=True))
