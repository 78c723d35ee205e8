"""Keys that documents which are alike probably share: MinHash with one permutation, cut into bands.

A shingle's hash chooses one of 128 bins, and a document's *signature* is the least hash in each. Two signatures agree
in a bin with a chance equal to the documents' similarity. A *band* is a few bins, and its *key* is a hash of them.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lmprep_common.export.digests import runs_of
from lmprep_common.export.near_duplicates.shingles import Shingler, Shingles
from lmprep_common.storage.disk_array import DiskArray, spill
from lmprep_common.storage.row_order import permutation, scramble
from lmprep_common.tokens.token_set import TokenSet

NO_KEY = 0
KEY = np.dtype("<u8")
_BIN_BITS = 7
_BINS = 1 << _BIN_BITS
_VALUE_BITS = 20  # of a bin's 32. The others say where a borrowed value came from.
_EMPTY = 0xFFFFFFFF
_LENDERS = [np.array(permutation(_BINS, "lenders", number)) for number in range(31 - _VALUE_BITS)]
_BIN_FACTORS = scramble(np.arange(_BINS), "bins") | np.uint64(1)
_LEAST_CHANCE = 0.98  # that two documents just at the threshold share a key

_TOKENS_IN_CACHE = 1 << 17
_LEAST_TASK_TOKENS = 1 << 22
_USUAL_MOST_TASKS = 4096  # each leaves a file in the work folder
_MOST_TASK_KEYS = 1 << 22


class Bands(NamedTuple):
    number: int
    bins: int  # in each

    @classmethod
    def for_threshold(cls, threshold: float) -> "Bands":
        """The widest bands that still find pairs at the threshold. The wider, the fewer others are compared in vain."""
        choices = [cls(_BINS // bins, bins) for bins in range(_BINS, 0, -1)]
        return next((bands for bands in choices if bands.chance(threshold) >= _LEAST_CHANCE), choices[-1])

    def chance(self, similarity: float) -> float:
        """That two documents of this similarity share a key."""
        return 1 - (1 - similarity**self.bins) ** self.number

    def keys(self, shingles: Shingles) -> np.ndarray:
        """The documents' keys, as a row for each band. A document of one shingle has a key only in the first."""
        hashes, counts = shingles
        is_short = counts == 1
        keys = np.full((self.number, len(counts)), NO_KEY, KEY)
        if is_short.any():
            is_whole_document = np.repeat(is_short, counts)
            keys[0, is_short] = hashes[is_whole_document] | np.uint64(1)
            hashes = hashes[~is_whole_document]
        used = self.number * self.bins
        weighted = _signatures(hashes, counts[~is_short])[:used] * _BIN_FACTORS[:used, None]
        sums = weighted.reshape(self.number, self.bins, weighted.shape[1]).sum(axis=1)
        keys[:, ~is_short] = sums | np.uint64(1)
        return keys


def _signatures(hashes: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The signatures of documents with `counts` shingles each, as a row for each bin."""
    documents = len(counts)
    cells = (hashes >> (64 - _BIN_BITS)).view(np.int64) * documents
    cells += np.repeat(np.arange(documents), counts)
    values = (hashes >> (64 - _BIN_BITS - _VALUE_BITS)).astype(np.uint32)
    values &= (1 << _VALUE_BITS) - 1
    signatures = np.full((_BINS, documents), _EMPTY, np.uint32)
    np.minimum.at(signatures.reshape(-1), cells, values)
    # Short documents leave bins empty, and would agree on those. So in each round an empty bin borrows from another,
    # the same for all documents. The round's bit makes a borrowed value larger than any that a bin has already.
    for number, lenders in enumerate(_LENDERS):
        borrowed = signatures[lenders]
        borrowed |= 1 << (_VALUE_BITS + number)
        np.minimum(signatures, borrowed, out=signatures)
    return signatures


class SignatureTask(NamedTuple):
    """Consecutive documents of one input."""

    tokens: DiskArray
    lengths: DiskArray
    first_document: int  # counts through all inputs

    def keys(self, shingler: Shingler, bands: Bands) -> bytes:
        """The documents' keys, band after band."""
        lengths = self.lengths.read(0, len(self.lengths))
        keys = np.empty((bands.number, len(lengths)), KEY)
        start = 0
        for run in runs_of(lengths, _TOKENS_IN_CACHE):
            stop = start + int(lengths[run].sum())
            keys[:, run] = bands.keys(shingler.shingles(self.tokens.read(start, stop), lengths[run]))
            start = stop
        return keys.tobytes()


def signature_tasks(token_sets: Sequence[TokenSet], bands: Bands, scratch: Path) -> list[SignatureTask]:
    """Cuts the inputs into tasks. They depend on the inputs alone, so that any ranks can share and resume them."""
    task_tokens = max(_LEAST_TASK_TOKENS, sum(len(each.tokens) for each in token_sets) // _USUAL_MOST_TASKS)
    task_documents = _MOST_TASK_KEYS // bands.number
    tasks = []
    documents_before = 0
    for token_set in token_sets:
        lengths = _document_lengths(token_set, scratch)
        start = 0
        for first in range(0, len(lengths), task_documents):
            block = lengths.read(first, min(first + task_documents, len(lengths)))
            for run in runs_of(block, task_tokens):
                stop = start + int(block[run].sum())
                own_lengths = lengths.part(first + run.start, first + run.stop)
                first_document = documents_before + first + run.start
                tasks.append(SignatureTask(token_set.tokens.part(start, stop), own_lengths, first_document))
                start = stop
        documents_before += len(lengths)
    return tasks


def _document_lengths(token_set: TokenSet, scratch: Path) -> DiskArray:
    if token_set.table is not None:
        return token_set.table.column("length", np.int64)
    return spill((rows["length"] for rows in token_set.rows()), np.int64, scratch)
