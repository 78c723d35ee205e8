"""The two tables of a packed set, which lead from its rows to its documents and back.

A piece is a document, or a part of one that is longer than a row. It has a `start` among the documents laid end to
end, and a `place` in the files.
"""

import functools
from bisect import bisect_left
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from lmprep_common.formats import npy
from lmprep_common.storage.disk_array import DiskArray
from lmprep_common.storage.manifest import Packing
from lmprep_common.storage.spans import Spans, map_spans


class PackedRows:
    """The rows of a packed set, and the pieces of documents in each."""

    def __init__(self, folder: Path, packing: Packing) -> None:
        self.packing = packing
        self._folder = folder

    def pieces_in(self, row: int) -> np.ndarray:
        """The PIECE_ROWs of one row, in its order."""
        table = self._by_row
        return table.rows.read(table.count_below(row), table.count_below(row + 1))

    def all_pieces(self) -> Iterator[np.ndarray]:
        """Blocks of PIECE_ROW, row after row."""
        return self._by_row.rows.blocks()

    def unpacked(self, stored: DiskArray, token_count: int) -> DiskArray:
        """Tokens or a mask that are `stored` row after row, as whole documents end to end."""
        table = _SortedTable(self._folder / self.packing.places, "start")

        def read(_: int, start: int, stop: int) -> np.ndarray:
            pieces = table.rows.read(table.count_below(start + 1) - 1, table.count_below(stop))
            places = Spans(pieces["place"], pieces["length"].astype(np.int64))
            wanted = Spans(np.array([start - pieces["start"][0]]), np.array([stop - start]))
            return stored.gather(*map_spans(places, wanted))

        return DiskArray(stored.dtype, [token_count], read)

    @functools.cached_property
    def _by_row(self) -> "_SortedTable":
        return _SortedTable(self._folder / self.packing.table, "row")


class _SortedTable:
    """A table that is searched on disk, by the column in whose order it is."""

    def __init__(self, path: Path, column: str) -> None:
        rows = npy.read(path)

        # Every search starts with the same few rows.
        @functools.lru_cache(maxsize=1 << 16)
        def value_at(number: int) -> int:
            return int(rows.read(number, number + 1)[column][0])

        self.rows = rows
        self._value_at = value_at

    def count_below(self, value: int) -> int:
        return bisect_left(range(len(self.rows)), value, key=self._value_at)
