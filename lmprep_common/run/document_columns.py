"""The document table and an index's columns, made from the batches' notes. Any rank can make any part of them."""

from collections.abc import Callable

import numpy as np

from lmprep_common.run.ledger import Parts
from lmprep_common.storage.corpus import TABLE_ROW, IndexColumns
from lmprep_common.storage.disk_array import DiskArray

_FEWEST_DOCUMENTS = 200_000  # with fewer, one task writes all in less time than it takes to share the work


class DocumentColumns:
    """The columns of one key, over all of `entries`. With `has_index_for_each_input`, offsets start anew in each."""

    def __init__(
        self, parts: Parts, entries: np.ndarray, key: int, token_dtype: np.dtype, has_index_for_each_input: bool
    ) -> None:
        self._parts = parts
        self._entries = entries
        self._key = key
        self._token_dtype = token_dtype
        self._documents = entries["documents"][:, key].astype(np.int64)
        self._sequences = entries["sequences"][:, key].astype(np.int64)
        self._indexes = entries["input"] if has_index_for_each_input else np.zeros(len(entries), np.uint32)
        token_bytes = entries["sizes"][:, parts.shape.ids_of(key)]
        self._lines_before = sums_before(entries["lines"], entries["input"])
        self._bytes_before = sums_before(token_bytes, self._indexes)
        self._sequences_before = sums_before(self._sequences, self._indexes)
        self._first_documents = np.append(0, np.cumsum(self._documents))
        self._first_sequences = np.append(0, np.cumsum(self._sequences))

        self.is_worth_sharing = self._first_documents[-1] >= _FEWEST_DOCUMENTS
        self.table = _column(self._documents * TABLE_ROW.itemsize, self._table_of)
        self._lengths = _column(self._sequences * 4, self._lengths_of)
        self._starts = _column(self._sequences * 8, self._starts_of)
        self._ends = _column(self._documents * 8, self._ends_of)
        self.backing_arrays = [self.table, self._lengths, self._starts, self._ends]

    def of_index(self, batches: range) -> IndexColumns | None:
        """Returns the columns of these batches, if they start one index and go no further than that."""
        if not self.is_worth_sharing or not batches:
            return None
        is_first = self._bytes_before[batches.start] == 0 and self._sequences_before[batches.start] == 0
        if not is_first or self._indexes[batches.start] != self._indexes[batches.stop - 1]:
            return None
        first_sequence, sequence_stop = self._first_sequences[[batches.start, batches.stop]].tolist()
        first_document, document_stop = self._first_documents[[batches.start, batches.stop]].tolist()
        return IndexColumns(
            token_dtype=self._token_dtype,
            sequence_lengths=self._lengths.part(4 * first_sequence, 4 * sequence_stop),
            byte_starts=self._starts.part(8 * first_sequence, 8 * sequence_stop),
            sequence_ends=self._ends.part(8 * first_document, 8 * document_stop),
        )

    def _table_of(self, batch: int) -> np.ndarray:
        stored = self._parts.rows(self._entries[batch], self._key)
        rows = np.empty(len(stored.lengths), TABLE_ROW)
        rows["length"] = stored.lengths
        rows["source"] = self._entries["input"][batch]
        rows["line"] = stored.lines + self._lines_before[batch : batch + 1]
        rows["hash"] = stored.hashes
        return rows

    def _lengths_of(self, batch: int) -> np.ndarray:
        stored = self._parts.rows(self._entries[batch], self._key)
        return (stored.lengths if stored.sequence_lengths is None else stored.sequence_lengths).astype("<i4")

    def _starts_of(self, batch: int) -> np.ndarray:
        sizes = self._lengths_of(batch).astype("<i8") * self._token_dtype.itemsize
        return np.cumsum(sizes) - sizes + self._bytes_before[batch]

    def _ends_of(self, batch: int) -> np.ndarray:
        sequences = self._parts.rows(self._entries[batch], self._key).sequences
        if sequences is None:
            sequences = np.ones(self._documents[batch], "<i8")
        return np.cumsum(sequences, dtype="<i8") + self._sequences_before[batch]


def sums_before(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Returns for each value the sum of those before it in its group. `groups` names the groups, and is sorted."""
    sums = np.cumsum(values, dtype=np.int64) - values
    return sums - sums[np.searchsorted(groups, groups)]


def _column(sizes: np.ndarray, values_of: Callable[[int], np.ndarray]) -> DiskArray:
    """Returns the bytes of each batch's values, end to end."""
    return DiskArray("u1", sizes, lambda batch, start, stop: values_of(batch).view("u1")[start:stop])
