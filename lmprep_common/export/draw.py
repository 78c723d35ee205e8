"""Draws a mix: which documents of each source pay its quota. Only rows are read.

A source gives whole passes, then its documents in the order of their seeded hashes until its quota is met. That order
is never built: the rows are counted into buckets of it, and only those in the buckets near the cut are sorted.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lmprep_common import UserError
from lmprep_common.export.fill import fill
from lmprep_common.export.quotas import TOLERANCE
from lmprep_common.storage.manifest import Share
from lmprep_common.storage.row_order import scramble

_BUCKET_BITS = 12
_ROWS_NEAR_CUTS = 1 << 19  # on either side, for all sources together
_BLOCK_ROWS = 1 << 17


class _Keyed(NamedTuple):
    """A block of rows, and for each the number of its share, its key in the drawing order, and that key's bucket."""

    rows: np.ndarray
    shares: np.ndarray
    keys: np.ndarray
    buckets: np.ndarray


class Supply:
    """Counts what the sources have. `rows()` gives the same blocks each time; `share_of` has each `source`'s share."""

    def __init__(
        self, rows: Callable[[], Iterable[np.ndarray]], share_of: np.ndarray, share_count: int, seed: int
    ) -> None:
        self._rows = rows
        self._share_of = share_of
        self._seed = seed
        # For each share and bucket.
        self.documents = np.zeros((share_count, 1 << _BUCKET_BITS), np.int64)
        self.tokens = np.zeros((share_count, 1 << _BUCKET_BITS), np.int64)
        for block in self.blocks():
            cells = block.shares << _BUCKET_BITS | block.buckets
            np.add.at(self.documents.reshape(-1), cells, 1)
            np.add.at(self.tokens.reshape(-1), cells, block.rows["length"].astype(np.int64))

    def blocks(self) -> Iterator[_Keyed]:
        for rows in self._rows():
            keys = scramble(rows["hash"], "mix", self._seed)
            buckets = (keys >> (64 - _BUCKET_BITS)).view(np.int64)
            yield _Keyed(rows, self._share_of[rows["source"]], keys, buckets)


class Draw:
    """Meets the `quotas` from the `supply`. Afterwards, `shares` also says what each source gave."""

    def __init__(self, supply: Supply, quotas: list[Share]) -> None:
        self._supply = supply
        # For each share: its whole passes; and the buckets near its cut. All those below them are taken once more.
        self._passes = np.zeros(len(quotas), np.int64)
        self._first_near = np.zeros(len(quotas), np.int64)
        self._stop_near = np.zeros(len(quotas), np.int64)
        self.documents = 0
        got = [self._take_whole_buckets(number, share) for number, share in enumerate(quotas)]
        self._is_near_row_taken, near_tokens = self._settle_cuts(quotas, got)
        self.documents += int(self._is_near_row_taken.sum())
        got = [whole + near for whole, near in zip(got, near_tokens, strict=True)]
        if not any(got):
            raise UserError(f"No document fits the quotas of {sum(share.asked for share in quotas):,} tokens in all.")
        total = sum(got)
        self.shares = [
            replace(share, got=tokens, share=tokens / total, epochs=tokens / (share.available or 1))
            for share, tokens in zip(quotas, got, strict=True)
        ]

    def copies(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Gives each block of rows, with how often each row is in the mix."""
        done = 0
        for block in self._supply.blocks():
            copies = self._passes[block.shares] + (block.buckets < self._first_near[block.shares])
            near = self._near_cuts(block)
            copies[near] += self._is_near_row_taken[done : done + len(near)]
            done += len(near)
            yield block.rows, copies

    def _take_whole_buckets(self, number: int, share: Share) -> int:
        """Takes a share's whole passes and the buckets well before its cut. Returns their tokens."""
        documents = self._supply.documents[number]
        tokens = self._supply.tokens[number]
        passes, rest = divmod(share.asked, share.available or 1)
        self._passes[number] = passes
        if rest:
            reach = _ROWS_NEAR_CUTS // len(self._passes)
            cut = tokens.cumsum().searchsorted(rest)
            documents_so_far = documents.cumsum()
            self._first_near[number] = documents_so_far.searchsorted(documents_so_far[cut] - documents[cut] - reach)
            self._stop_near[number] = documents_so_far.searchsorted(documents_so_far[cut] + reach) + 1
        before = slice(0, self._first_near[number])
        self.documents += passes * int(documents.sum()) + int(documents[before].sum())
        return passes * share.available + int(tokens[before].sum())

    def _near_cuts(self, block: _Keyed) -> np.ndarray:
        is_near = (block.buckets >= self._first_near[block.shares]) & (block.buckets < self._stop_near[block.shares])
        return np.flatnonzero(is_near)

    def _settle_cuts(self, quotas: list[Share], got: list[int]) -> tuple[np.ndarray, list[int]]:
        """Says which rows near the cuts are taken, in the supply's order, and how many tokens that gives each share."""
        columns = []
        for block in self._supply.blocks():
            near = self._near_cuts(block)
            columns.append((block.shares[near], block.keys[near], block.rows["length"][near].astype(np.int64)))
        shares, keys, lengths = (np.concatenate(column) for column in zip(*columns, strict=True))
        order = np.lexsort((keys, shares))
        by_share = np.split(order, shares[order].searchsorted(range(1, len(quotas))))
        is_taken = np.zeros(len(keys), bool)
        tokens = []
        for quota, so_far, own in zip(quotas, got, by_share, strict=True):
            is_taken[own] = fill(lengths[own], quota.asked - so_far, int(quota.asked * TOLERANCE))
            tokens.append(int(lengths[own][is_taken[own]].sum()))
        return is_taken, tokens


def repeated(rows: np.ndarray, copies: np.ndarray) -> Iterator[np.ndarray]:
    """Gives each row as often as `copies` says, in blocks of bounded size. The column `copy` counts them from 0."""
    if copies.max(initial=0) <= 1:
        yield rows if copies.all() else rows.compress(copies)
        return
    ends = np.cumsum(copies)
    starts = ends - copies
    for start in range(0, int(ends[-1]), _BLOCK_ROWS):
        stop = min(start + _BLOCK_ROWS, int(ends[-1]))
        some = slice(np.searchsorted(ends, start, "right"), np.searchsorted(starts, stop))
        counts = np.minimum(ends[some], stop) - np.maximum(starts[some], start)
        block = rows[some].repeat(counts)
        block["copy"] = np.arange(start, stop) - starts[some].repeat(counts)
        yield block
