"""Hashes of documents' ids, for telling whether two documents have the same tokens."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from lmprep_common.storage.corpus import Corpus
from lmprep_common.storage.row_order import splitmix64
from lmprep_common.storage.spans import positions_within

_TOKENS_AT_ONCE = 1 << 17
_MASK_BIT = 31  # no id is that large


def digests(ids: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """A 64-bit hash for each of the documents that lie end to end in `ids`."""
    placed_ids = (positions_within(lengths) + 1) << 32 | ids
    sums = np.append(np.uint64(0), np.cumsum(splitmix64(placed_ids.astype(np.uint64))))
    ends = np.cumsum(lengths, dtype=np.int64)
    return sums[ends] - sums[ends - lengths]


def digests_of_rows(
    rows: np.ndarray, corpus: Corpus, *, with_mask: bool = False, ignored_ids: Sequence[int] = ()
) -> np.ndarray:
    """A 64-bit hash of the ids of each of these documents, and perhaps of its loss mask."""
    found = [np.empty(0, np.uint64)]
    for run in runs_of(rows["length"], _TOKENS_AT_ONCE):
        some = rows[run]
        lengths = some["length"]
        ids = corpus.tokens.gather(some["start"], lengths)
        values = ids.astype(np.int64)
        if with_mask and corpus.mask is not None:
            values |= corpus.mask.gather(some["start"], lengths).astype(np.int64) << _MASK_BIT
        if ignored_ids:
            values, lengths = without(values, lengths, np.isin(ids, ignored_ids))
        found.append(digests(values, lengths))
    return np.concatenate(found)


def without(ids: np.ndarray, lengths: np.ndarray, is_left_out: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Takes some values out of documents that lie end to end. Returns the others, and the documents' new lengths."""
    ends = np.cumsum(lengths, dtype=np.int64)
    left_out_before_ends = np.searchsorted(np.flatnonzero(is_left_out), ends)
    return ids[~is_left_out], np.diff(ends - left_out_before_ends, prepend=0)


def runs_of(sizes: np.ndarray, total: int) -> Iterator[slice]:
    """Cuts a list into runs whose sizes add up to about `total`. A run exceeds that by at most its first size."""
    if len(sizes):
        cuts = np.flatnonzero(np.diff(np.cumsum(sizes, dtype=np.int64) // total)) + 1
        for start, stop in pairwise([0, *cuts.tolist(), len(sizes)]):
            yield slice(start, stop)
