"""Blocks of document rows: making them where there is no table, and reading the tokens that they describe."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from lmprep_common import UserError
from lmprep_common.storage.corpus import ROW
from lmprep_common.storage.disk_array import DiskArray

ROWS_AT_ONCE = 1 << 16
_WINDOW_TOKENS = 1 << 22


class Window(NamedTuple):
    """Documents that lie end to end, with their tokens."""

    rows: np.ndarray
    ids: np.ndarray
    ends: np.ndarray  # where in `ids` each document ends


def windows(blocks: Iterable[np.ndarray], tokens: DiskArray) -> Iterator[Window]:
    """Goes through documents that lie end to end in `tokens`, a few megabytes at a time."""
    for block in blocks:
        cuts = np.flatnonzero(np.diff(block["start"] // _WINDOW_TOKENS)) + 1
        for rows in np.split(block, cuts):
            start = int(rows["start"][0])
            ends = np.cumsum(rows["length"], dtype=np.int64)
            yield Window(rows, tokens.read(start, start + int(ends[-1])), ends)


def new_rows(lengths: np.ndarray, *, sequences: np.ndarray | int, source: int, first_line: int) -> np.ndarray:
    """A block of ROW for consecutive documents of one source. Their offsets are not set yet."""
    if lengths.max() >= 2**31:
        raise UserError("A document has over 2^31 tokens. Is tokenizer.eos_id the right separator?")
    rows = np.zeros(len(lengths), ROW)
    rows["length"] = lengths
    rows["sequences"] = sequences
    rows["source"] = source
    rows["line"] = np.arange(first_line, first_line + len(rows))
    return rows


def rows_by_separator(pieces: Sequence[DiskArray], eos_id: int) -> Iterator[np.ndarray]:
    """Cuts the tokens after each EOS. What follows the last one is a document too.

    A document's source is the piece in which it ends.
    """
    total = sum(len(piece) for piece in pieces)
    position = 0
    last_end = 0
    for source, piece in enumerate(pieces):
        line = 1
        for block in piece.blocks():
            ends = position + np.flatnonzero(block == eos_id) + 1
            position += len(block)
            if position == total:
                ends = np.union1d(ends, [position])
            for first in range(0, len(ends), ROWS_AT_ONCE):
                some_ends = ends[first : first + ROWS_AT_ONCE]
                yield new_rows(np.diff(some_ends, prepend=last_end), sequences=1, source=source, first_line=line)
                line += len(some_ends)
                last_end = int(some_ends[-1])
