"""Hashes of documents' ids, for telling whether two documents have the same tokens."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
from xxhash import xxh3_64_intdigest

from lmprep_common.storage.corpus import Corpus

_TOKENS_AT_ONCE = 1 << 17
_MASK_BIT = 31  # no id is that large


def digests(ids: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The XXH3-64 of each of the documents that lie end to end in `ids`, with each id as four bytes."""
    data = ids.astype("<u4", copy=False).tobytes()
    bounds = [0, *(4 * np.cumsum(lengths, dtype=np.int64)).tolist()]
    return np.array([xxh3_64_intdigest(data[start:stop]) for start, stop in pairwise(bounds)], np.uint64)


def digests_of_rows(
    rows: np.ndarray, corpus: Corpus, *, with_mask: bool = False, ignored_ids: Sequence[int] = ()
) -> np.ndarray:
    """A 64-bit hash of the ids of each of these documents, and perhaps of its loss mask."""
    found = [np.empty(0, np.uint64)]
    for run in runs_of(rows["length"], _TOKENS_AT_ONCE):
        some = rows[run]
        lengths = some["length"]
        ids = corpus.tokens.gather(some["start"], lengths)
        values = ids.astype(np.uint32)
        if with_mask and corpus.mask is not None:
            values |= corpus.mask.gather(some["start"], lengths).astype(np.uint32) << _MASK_BIT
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
