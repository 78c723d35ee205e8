"""Packs whole documents into rows by best fit, longest first (Ding et al., "Fewer Truncations", arXiv 2404.10830).

A *piece* is a document, or a part of one that is longer than a row. Pieces of one length are interchangeable, so the
fit is made on their counts alone, and each piece then looks up its row. Nothing is held in memory for each document.
"""

from bisect import bisect_left, insort
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np

from lmprep_common.export.merge import Backing
from lmprep_common.formats import npy
from lmprep_common.storage.corpus import PIECE_ROW, PLACE_ROW, ROW, SPAN, Corpus, with_columns, with_offsets
from lmprep_common.storage.disk_array import DiskArray, OutputFile, concatenate, from_file, scratch_path, spill
from lmprep_common.storage.manifest import Packing
from lmprep_common.storage.row_order import SpanTable, scramble, sorted_rows
from lmprep_common.storage.spans import offsets_of, positions_within

# `origin` is where its tokens are taken from. `row` is a key to shuffle by, until the rows are numbered.
_PIECE = np.dtype([("row", "<u8"), ("start", "<i8"), ("origin", "<i8"), ("length", "<u4")])


@dataclass(frozen=True, kw_only=True)
class PackingRequest:
    """How an export is to be packed."""

    length: int  # of a row, in tokens
    seed: int  # shuffles the rows
    on_too_long: str = "fail"  # for a conversation that is longer than a row; or "drop" or "truncate"


class Placement(NamedTuple):
    """Pieces of one length that are shared evenly by some consecutive rows."""

    pieces: int
    first_row: int
    rows: int


class _OpenRows(NamedTuple):
    """Consecutive rows that each have the same room left. They sort by that room."""

    room: int
    first_row: int
    rows: int


def best_fit(counts: np.ndarray) -> tuple[list[Placement], int]:
    """Places `counts[n]` pieces of each length n, in rows as long as the last n. Also returns the number of rows."""
    length = len(counts) - 1
    placements = []
    row_count = 0
    open_rows: list[_OpenRows] = []
    for size in np.flatnonzero(counts)[::-1].tolist():
        left = int(counts[size])
        while left:
            tightest = bisect_left(open_rows, _OpenRows(size, 0, 0))
            if tightest < len(open_rows):
                room, first_row, rows = open_rows.pop(tightest)
            else:
                room = length
                first_row = row_count
                rows = -(-left // (length // size))
                row_count += rows
            pieces_a_row = min(left, room // size)  # a row that takes one piece is the best fit for the next too
            used = min(rows, left // pieces_a_row)
            placements.append(Placement(used * pieces_a_row, first_row, used))
            left -= used * pieces_a_row
            filled = _OpenRows(room - pieces_a_row * size, first_row, used)
            untouched = _OpenRows(room, first_row + used, rows - used)
            for rest in (filled, untouched):
                if rest.room and rest.rows:
                    insort(open_rows, rest)
    return placements, row_count


class Fit:
    """Fits the documents in `chosen`, a table of ROW, to rows of `length` tokens."""

    def __init__(self, chosen: DiskArray, length: int, pad_id: int) -> None:
        self._chosen = chosen
        self._counts = np.zeros(length + 1, np.int64)  # of the pieces of each length
        cuts = 0
        concatenation_cuts = 0
        for rows in with_offsets(chosen.blocks()):
            is_filled = rows["length"] > 0
            starts = rows["start"][is_filled]
            lengths = rows["length"][is_filled].astype(np.int64)
            full_pieces, rest = np.divmod(lengths - 1, length)
            np.add.at(self._counts, rest + 1, 1)
            cuts += int(full_pieces.sum())
            concatenation_cuts += int(((starts + lengths - 1) // length - starts // length).sum())
        self._counts[length] += cuts
        self._placements, row_count = best_fit(self._counts)
        self.piece_count = int(self._counts.sum())
        self.facts = Packing(
            length=length,
            rows=row_count,
            padding=row_count * length - int(self._counts @ np.arange(length + 1)),
            cuts=cuts,
            pad_id=pad_id,
            concatenation_cuts=concatenation_cuts,
        )

    def pieces(self, seed: int) -> Iterator[np.ndarray]:
        """Gives blocks of pieces in the order of their documents, each with a random key for its row.

        A piece's *rank* is its place among all pieces, from the longest down. The placements follow the ranks.
        """
        length = self.facts.length
        placed_pieces, first_rows, row_counts = np.array(self._placements, np.int64).reshape(-1, 3).T
        first_ranks = offsets_of(placed_pieces)
        next_ranks = self.piece_count - np.cumsum(self._counts)  # for each length
        start = 0
        for block in self._chosen.blocks():
            pieces = _cut(block, length)
            if not len(pieces):
                continue
            lengths = pieces["length"].astype(np.int64)
            pieces["start"] = start + offsets_of(lengths)
            by_length = np.argsort(lengths.astype(np.min_scalar_type(length)), kind="stable")
            counts = np.bincount(lengths, minlength=length + 1)
            ranks = (next_ranks - offsets_of(counts))[lengths[by_length]] + np.arange(len(pieces))
            placement = np.searchsorted(first_ranks, ranks, "right") - 1
            # They are dealt in turn, so that neighbours in the corpus do not share a row.
            rows = first_rows[placement] + (ranks - first_ranks[placement]) % row_counts[placement]
            pieces["row"][by_length] = scramble(rows, "pack", seed)
            next_ranks += counts
            start += int(lengths.sum())
            yield pieces


def _cut(documents: np.ndarray, length: int) -> np.ndarray:
    """The pieces of a block of ROW, as yet with only their `origin` and `length`."""
    piece_counts = -(-documents["length"].astype(np.int64) // length)
    offsets = positions_within(piece_counts) * length
    pieces = np.empty(len(offsets), _PIECE)
    pieces["origin"] = np.repeat(documents["start"], piece_counts) + offsets
    pieces["length"] = np.minimum(np.repeat(documents["length"], piece_counts) - offsets, length)
    return pieces


class Packed(NamedTuple):
    """A corpus whose documents are the rows and whose sequences are the pieces, and the two tables of those pieces."""

    corpus: Corpus
    by_row: OutputFile
    by_start: OutputFile


class _RowTables(NamedTuple):
    pieces: DiskArray  # of PIECE_ROW
    spans: DiskArray  # of the tokens and the padding to copy, in the order of the files
    rows: DiskArray  # of ROW


def pack(fit: Fit, source: Corpus, seed: int, padding: Backing | None) -> Packed:
    """Orders the rows. `source` is what the chosen documents point into. `padding` is a row of it, if rows get any."""
    scratch = source.scratch
    tables = _row_tables(fit, seed, source, is_padded=padding is not None)
    tokens = source.tokens
    mask = source.mask
    if padding:
        tokens = concatenate([tokens, padding.tokens])
        if mask is not None and padding.mask is not None:
            mask = concatenate([mask, padding.mask])
    spans = SpanTable(tables.spans)
    corpus = Corpus(
        tokens=spans.view_of(tokens),
        sequence_lengths=tables.pieces.column("length", "<i4"),
        documents=len(tables.rows),
        rows=lambda: with_offsets(tables.rows.blocks()),
        scratch=scratch,
        mask=None if mask is None else spans.view_of(mask),
        row_length=fit.facts.length,
    )

    places = sorted_rows(
        (with_columns(block, PLACE_ROW) for block in tables.pieces.blocks()),
        fit.piece_count,
        lambda pieces: pieces["start"].astype(np.uint64),
        scratch,
        bounds=(0, fit.facts.rows * fit.facts.length + 1),
        dtype=PLACE_ROW,
    )
    sorting = ThreadPoolExecutor(1).submit(spill, places, PLACE_ROW, scratch)  # while the token files are laid out

    def sorted_places() -> Iterator[np.ndarray]:
        yield from sorting.result().blocks()

    return Packed(
        corpus=corpus,
        by_row=npy.write_chunks("rows.table", PIECE_ROW, fit.piece_count, tables.pieces.blocks()),
        by_start=npy.write_chunks("places.table", PLACE_ROW, fit.piece_count, sorted_places()),
    )


def _row_tables(fit: Fit, seed: int, source: Corpus, is_padded: bool) -> _RowTables:
    """Sorts the pieces by their rows' keys, and numbers the rows. Padding is taken from just past `source`'s tokens."""
    scratch = source.scratch
    shuffled = sorted_rows(fit.pieces(seed), fit.piece_count, lambda pieces: pieces["row"], scratch, dtype=_PIECE)
    pieces_path = scratch_path(scratch)
    spans_path = scratch_path(scratch)
    rows_path = scratch_path(scratch)
    row_count = 0
    place = 0
    with pieces_path.open("wb") as pieces_file, spans_path.open("wb") as spans_file, rows_path.open("wb") as rows_file:
        for _, blocks in groupby(shuffled, lambda pieces: pieces["row"][0]):  # a row of very many comes in parts
            found = np.concatenate(list(blocks))
            firsts = np.flatnonzero(np.append(True, found["row"][1:] != found["row"][:-1]))
            filled = np.add.reduceat(found["length"], firsts).astype(np.int64)
            gaps = fit.facts.length - filled if is_padded else np.zeros_like(filled)

            rows = np.zeros(len(firsts), ROW)
            rows["length"] = filled + gaps
            rows["sequences"] = np.diff(firsts, append=len(found))
            rows_file.write(rows.data)

            row_of_piece = np.repeat(np.arange(len(rows)), rows["sequences"])
            pieces = with_columns(found, PIECE_ROW)
            pieces["row"] = row_count + row_of_piece
            pieces["place"] = place + offsets_of(found["length"]) + offsets_of(gaps)[row_of_piece]
            pieces_file.write(pieces.data)

            has_gap = gaps > 0
            spans = _spans(found["origin"], found["length"])
            pads = _spans(len(source.tokens), gaps[has_gap])
            spans_file.write(np.insert(spans, (firsts + rows["sequences"])[has_gap], pads).data)

            row_count += len(rows)
            place += int(rows["length"].sum())
    return _RowTables(from_file(pieces_path, PIECE_ROW), from_file(spans_path, SPAN), from_file(rows_path, ROW))


def _spans(starts: np.ndarray | int, lengths: np.ndarray) -> np.ndarray:
    spans = np.empty(len(lengths), SPAN)
    spans["start"] = starts
    spans["length"] = lengths
    return spans
