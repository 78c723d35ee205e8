"""Finds the line of a CSV file that names the columns, and the delimiter."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

_BLANK_OR_EXCELS_HINT = re.compile(r"[\s,;]*|sep=.\s*")
_NUMBER = re.compile(r"[-+]?[\d.,]*\d")


@dataclass(frozen=True, kw_only=True)
class Header:
    """One way to read a line as the header."""

    number: int  # of the line, from 0
    line: str
    delimiter: str
    names: list[str]

    @property
    def is_spaced(self) -> bool:
        """A space after a delimiter is text, unless the header has one after each."""
        return 0 < self.line.count(self.delimiter) == self.line.count(f"{self.delimiter} ")

    def has_any(self, keys: Sequence[str]) -> bool:
        """Whether it names one of these columns, in any letter case."""
        names = {name.casefold() for name in self.names}
        return any(key.casefold() in names for key in keys)


def is_blank(line: str) -> bool:
    return bool(_BLANK_OR_EXCELS_HINT.fullmatch(line))


def find_header(lines: list[str], delimiters: str, keys: Sequence[str]) -> Header | None:
    """The header among a file's first lines, or None if all are blank.

    It is the first line that is filled, unless only a later one names a wanted column and all above it look like a
    title. Of two delimiters that fit equally well, the earlier in `delimiters` is taken.
    """
    filled = [number for number, line in enumerate(lines) if not is_blank(line)]
    if not filled:
        return None
    first = _best_reading(lines, filled[0], delimiters, keys)
    if any(key in first.names for key in keys) or (first.has_any(keys) and len(first.names) > 1):
        return first
    for position, number in enumerate(filled[1:], 1):
        header = _best_reading(lines, number, delimiters, keys)
        if not header.has_any(keys):
            continue
        titles = [lines[above] for above in filled[:position]]
        is_set_apart = is_blank(lines[number - 1])
        if first.has_any(keys) and len(header.names) == 1:  # a file of one column, and a text that spells its name
            break
        if _may_stand_under(titles, header, is_set_apart):
            return header
        break
    return first


def likeliest_delimiter(lines: list[str], delimiters: str) -> str:
    """For a file that may have no header: the delimiter by which most rows have the same number of cells."""

    def agreeing_rows(delimiter: str) -> int:
        widths = Counter(len(cells) for cells in csv.reader(lines, delimiter=delimiter) if len(cells) > 1)
        return max(widths.values(), default=0)

    return max(delimiters, key=agreeing_rows)


def spelled_as_keys(names: list[str], keys: Sequence[str]) -> list[str]:
    """The columns' names. One that differs from a wanted key only in letter case becomes that key."""
    absent = {key.casefold(): key for key in keys if key not in names}
    return [name if name in keys else absent.get(name.casefold(), name) for name in names]


def _best_reading(lines: list[str], number: int, delimiters: str, keys: Sequence[str]) -> Header:
    readings = []
    for delimiter in delimiters:
        names = _cells(lines[number], delimiter)
        readings.append(Header(number=number, line=lines[number], delimiter=delimiter, names=names))
    return max(readings, key=lambda header: (header.has_any(keys), len(header.names)))


def _may_stand_under(titles: list[str], header: Header, is_set_apart: bool) -> bool:
    """False where `header` could also be a row of data, in which a cell happens to spell a key."""
    if any(map(_NUMBER.fullmatch, header.names)):
        return False
    if len(header.names) == 1:
        return is_set_apart or len(titles) == 1
    for title in titles:
        cells = _cells(title, header.delimiter)
        is_one_cell = not any(cells[1:])
        is_as_wide = len(cells) == len(header.names)
        is_full = sum(map(bool, cells)) >= len(header.names) - 1
        if not is_one_cell and is_as_wide and is_full and not is_set_apart:
            return False
    return True


def _cells(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip() for cell in cells]
