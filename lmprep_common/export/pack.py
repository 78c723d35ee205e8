"""Packs whole documents into rows by best fit, longest first (Ding et al., "Fewer Truncations", arXiv 2404.10830).

A *piece* is a document, or a part of one that is longer than a row. Pieces of one length are interchangeable, so the
fit is made on their counts alone, and each piece then looks up its row. Nothing is held in memory for each document.
"""

import secrets
from bisect import bisect_left, insort
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby

import numpy as np

from lmprep_common.formats import npy
from lmprep_common.storage.corpus import PIECE_ROW, PLACE_ROW, ROW, SPAN, Corpus, placed, with_columns
from lmprep_common.storage.disk_array import DiskArray, OutputFile, concatenate, from_file, spill
from lmprep_common.storage.manifest import Packing
from lmprep_common.storage.row_order import scramble, sorted_rows, spanned

# `origin` is where its tokens are taken from. `row` is a key to shuffle by, until the rows are numbered.
_PIECE = np.dtype([("row", "<u8"), ("start", "<i8"), ("origin", "<i8"), ("length", "<u4")])


class Fit:
    """Of the documents in `chosen`, blocks of ROW, to rows of `length`."""

    def __init__(self, chosen: DiskArray, length: int, pad_id: int) -> None:
        self._chosen, self._counts = chosen, np.zeros(length + 1, np.int64)
        self.facts = facts = Packing(length, 0, 0, 0, pad_id)
        for rows in placed(chosen.blocks()):
            starts, lengths = (values[rows["length"] > 0] for values in (rows["start"], rows["length"].astype(int)))
            cuts, rest = np.divmod(lengths - 1, length)
            np.add.at(self._counts, rest + 1, 1)
            facts.cuts += int(cuts.sum())
            facts.concatenation_cuts += int(((starts + lengths - 1) // length - starts // length).sum())
        self._counts[length] += facts.cuts
        self._runs, facts.rows = best_fit(self._counts)
        facts.padding = facts.rows * length - int(self._counts @ np.arange(length + 1))
        self.count = int(self._counts.sum())

    def pieces(self, seed: int) -> Iterator[np.ndarray]:
        """In the order of their documents."""
        length, (pieces, first_rows, rows) = self.facts.length, self._runs.T
        firsts, start = np.cumsum(pieces) - pieces, 0
        next_rank = self.count - np.cumsum(self._counts)  # ranks count from the longest piece
        for block in self._chosen.blocks():
            parts = -(-block["length"].astype(np.int64) // length)
            done = (np.arange(parts.sum()) - np.repeat(np.cumsum(parts) - parts, parts)) * length
            lengths = np.minimum(np.repeat(block["length"], parts) - done, length)
            order = np.argsort(lengths.astype(np.min_scalar_type(length)), kind="stable")
            counts = np.bincount(lengths, minlength=length + 1)
            ranks = (next_rank - np.cumsum(counts) + counts)[lengths[order]] + np.arange(len(order))
            run = np.searchsorted(firsts, ranks, "right") - 1
            found = np.empty(len(order), _PIECE)
            # Dealt in turn, so that neighbours in the corpus do not share a row.
            found["row"][order] = scramble(first_rows[run] + (ranks - firsts[run]) % rows[run], "pack", seed)
            found["start"], found["length"] = start + np.cumsum(lengths) - lengths, lengths
            found["origin"] = np.repeat(block["start"], parts) + done
            next_rank, start = next_rank + counts, start + int(lengths.sum())
            if len(found):
                yield found


def best_fit(counts: np.ndarray) -> tuple[np.ndarray, int]:
    """Runs of (pieces, first row, rows), longest pieces first, each shared evenly by its rows; and the rows in all."""
    length, runs, total = len(counts) - 1, [], 0
    spaces: list[tuple[int, int, int]] = []  # sorted: the room in each of some rows, the first of them, how many
    for size in np.flatnonzero(counts)[::-1].tolist():
        left = int(counts[size])
        while left:
            if (at := bisect_left(spaces, (size,))) == len(spaces):
                spaces.append((length, total, -(-left // (length // size))))
                total += spaces[-1][2]
            room, first, rows = spaces.pop(at)
            each = min(left, room // size)  # a row that takes one piece is the best fit for the next too
            used = min(rows, left // each)
            runs.append((used * each, first, used))
            left -= used * each
            for rest in (room - each * size, first, used), (room, first + used, rows - used):
                if rest[0] and rest[2]:
                    insort(spaces, rest)
    return np.array(runs, np.int64), total


def pack(fit: Fit, source: Corpus, seed: int, padding: list[DiskArray]) -> tuple[Corpus, list[OutputFile]]:
    """A corpus whose documents are the rows and whose sequences are the pieces; and the two tables of those pieces.

    `source` is what the chosen rows point into. Any `padding` is a row of it for the tokens, and one for a mask.
    """
    length, end, scratch = fit.facts.length, len(source.tokens), source.scratch
    paths = [scratch / secrets.token_hex(8) for _ in range(3)]
    shuffled = sorted_rows(fit.pieces(seed), fit.count, lambda pieces: pieces["row"], scratch, dtype=_PIECE)
    with paths[0].open("wb") as table, paths[1].open("wb") as all_spans, paths[2].open("wb") as all_rows:
        row_count = place = 0
        for _, same in groupby(shuffled, lambda pieces: pieces["row"][0]):  # a row of very many comes in parts
            found = np.concatenate(list(same))
            firsts = np.flatnonzero(np.append(True, found["row"][1:] != found["row"][:-1]))
            rows, pieces, spans = np.zeros(len(firsts), ROW), with_columns(found, PIECE_ROW), np.empty(len(found), SPAN)
            rows["length"] = np.add.reduceat(found["length"], firsts)
            rows["sequences"] = np.diff(firsts, append=len(found))
            spans["start"], spans["length"] = found["origin"], found["length"]
            row = np.repeat(np.arange(len(rows)), rows["sequences"])
            gaps = (length - rows["length"].astype(np.int64)) * bool(padding)
            pieces["row"], pieces["place"] = row_count + row, np.cumsum(found["length"]) - found["length"]
            pieces["place"] += place + (np.cumsum(gaps) - gaps)[row]
            pads = np.empty(np.count_nonzero(gaps), SPAN)
            pads["start"], pads["length"], rows["length"] = end, gaps[gaps > 0], rows["length"] + gaps
            table.write(pieces.data)
            all_spans.write(np.insert(spans, (firsts + rows["sequences"])[gaps > 0], pads).data)
            all_rows.write(rows.data)
            row_count, place = row_count + len(rows), place + int(rows["length"].sum())
    by_row, in_files, whole = map(from_file, paths, (PIECE_ROW, SPAN, ROW))
    arrays = [array for array in (source.tokens, source.mask) if array is not None]
    tokens, *mask = spanned([concatenate(pair) for pair in zip(arrays, padding, strict=False)] or arrays, in_files)
    lengths = DiskArray("<i4", [fit.count], lambda _, start, stop: by_row.read(start, stop)["length"])
    places = (with_columns(block, PLACE_ROW) for block in by_row.blocks())
    bounds = 0, fit.facts.rows * length + 1
    in_order = sorted_rows(
        places, fit.count, lambda pieces: pieces["start"].astype(np.uint64), scratch, bounds, PLACE_ROW
    )
    sorting = ThreadPoolExecutor(1).submit(spill, in_order, PLACE_ROW, scratch / secrets.token_hex(8))

    def by_start() -> Iterator[np.ndarray]:  # sorted while the token files are laid out
        yield from sorting.result().blocks()

    return Corpus(tokens, lengths, len(whole), lambda: placed(whole.blocks()), scratch, mask=next(iter(mask), None)), [
        npy.write_chunks("rows.table", PIECE_ROW, fit.count, by_row.blocks()),
        npy.write_chunks("places.table", PLACE_ROW, fit.count, by_start()),
    ]
