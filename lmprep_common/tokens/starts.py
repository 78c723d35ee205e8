"""Random access to the places of documents among their tokens."""

from collections.abc import Iterable

import numpy as np

from lmprep_common.storage.disk_array import DiskArray

_STRIDE = 1 << 10


class DocumentStarts:
    """Keeps the start of one document in `_STRIDE` in memory, and adds up the lengths in `table` for the others.

    Without a document table, it keeps them all.
    """

    def __init__(self, blocks: Iterable[np.ndarray], token_count: int, table: DiskArray | None = None) -> None:
        self._table = table
        stride = 1 if table is None else _STRIDE
        kept = []
        first = 0
        for rows in blocks:
            kept.append(rows["start"][-first % stride :: stride].copy())
            first += len(rows)
        self._kept = np.concatenate([*kept, [token_count]])

    def span_of(self, number: int) -> tuple[int, int]:
        """The offsets at which a document starts and stops."""
        if self._table is None:
            return int(self._kept[number]), int(self._kept[number + 1])
        lengths = self._table.read(number - number % _STRIDE, number + 1)["length"]
        stop = int(self._kept[number // _STRIDE] + lengths.sum(dtype=np.int64))
        return stop - int(lengths[-1]), stop

    def between(self, low: int, high: int) -> np.ndarray:
        """The offsets from `low` up to `high` at which documents start."""
        first, stop = np.searchsorted(self._kept, [low + 1, high]).tolist()
        starts = self._kept[first - 1 : stop]
        if self._table is not None:
            rows = self._table.read((first - 1) * _STRIDE, min(stop * _STRIDE, len(self._table)))
            lengths = rows["length"]
            starts = starts[0] + np.cumsum(lengths, dtype=np.int64) - lengths
        return starts[(low <= starts) & (starts < high)]
