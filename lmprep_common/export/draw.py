"""Draws a mix: how many tokens each source owes, and which of its documents pay them. Only rows are read.

A source gives whole passes, then its documents in the order of their seeded hashes until its quota is met. That order
is never built: the rows are counted into buckets of it, and only those near the cut are sorted.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction

import numpy as np

from lmprep_common import UserError
from lmprep_common.storage.manifest import Share
from lmprep_common.storage.row_order import scramble

TOLERANCE = 0.001
_BUCKET_BITS = 12
_ROWS_NEAR_CUTS = 1 << 19  # on either side, for all sources together
_EXCHANGES = 512  # the documents nearest to a cut, which may change sides
_BLOCK_ROWS = 1 << 17


class Draw:
    """Fills in `shares`. `rows()` gives the same blocks each time; `share_of` has the share of each `source`."""

    def __init__(
        self,
        rows: Callable[[], Iterable[np.ndarray]],
        share_of: np.ndarray,
        shares: list[Share],
        total: int | None,
        seed: int,
    ) -> None:
        self._rows, self._share_of, self._seed = rows, share_of, seed
        documents, tokens = np.zeros((2, len(shares), 1 << _BUCKET_BITS), np.int64)
        for block, owners, _, buckets in self._keyed():
            cells = owners << _BUCKET_BITS | buckets
            np.add.at(documents.reshape(-1), cells, 1)
            np.add.at(tokens.reshape(-1), cells, block["length"].astype(np.int64))
        for share, available in zip(shares, tokens.sum(axis=1).tolist(), strict=True):
            share.available = available
        set_quotas(shares, total)
        self._passes, self._low, self._high = np.zeros((3, len(shares)), np.int64)
        self.documents, reach = 0, _ROWS_NEAR_CUTS // len(shares)
        for number, share in enumerate(shares):
            passes, rest = divmod(share.asked, share.available or 1)
            cut, counts = tokens[number].cumsum().searchsorted(rest), documents[number].cumsum()
            low = counts.searchsorted(counts[cut] - documents[number, cut] - reach) if rest else 0
            high = counts.searchsorted(counts[cut] + reach) + 1 if rest else 0
            self._passes[number], self._low[number], self._high[number] = passes, low, high
            share.got = passes * share.available + int(tokens[number, :low].sum())
            self.documents += passes * int(counts[-1]) + int(documents[number, :low].sum())
        self._taken = self._settle(shares)  # for each row near a cut, in the order of `rows`
        self.documents += int(self._taken.sum())
        self.most_copies = int(self._passes.max()) + 1
        if not (got := sum(share.got for share in shares)):
            raise UserError(f"No document fits the quotas of {sum(s.asked for s in shares):,} tokens in all.")
        for share in shares:
            share.share, share.epochs = share.got / got, share.got / (share.available or 1)

    def copies(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each block of rows, with how often each is in the mix."""
        done = 0
        for block, owners, _, buckets in self._keyed():
            copies, near = self._passes[owners] + (buckets < self._low[owners]), self._near(owners, buckets)
            copies[near] += self._taken[done : done + len(near)]
            done += len(near)
            yield block, copies

    def _keyed(self) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]]:
        for block in self._rows():
            keys = scramble(block["hash"], "mix", self._seed)
            yield block, self._share_of[block["source"]], keys, (keys >> 64 - _BUCKET_BITS).view(np.int64)

    def _near(self, owners: np.ndarray, buckets: np.ndarray) -> np.ndarray:
        return np.flatnonzero((buckets >= self._low[owners]) & (buckets < self._high[owners]))

    def _settle(self, shares: list[Share]) -> np.ndarray:
        columns = []
        for block, owners, keys, buckets in self._keyed():
            near = self._near(owners, buckets)
            columns.append((owners[near], keys[near], block["length"][near].astype(np.int64)))
        owners, keys, lengths = map(np.concatenate, zip(*columns, strict=True))
        taken, order = np.zeros(len(keys), bool), np.lexsort((keys, owners))
        for share, own in zip(shares, np.split(order, owners[order].searchsorted(range(1, len(shares)))), strict=True):
            taken[own] = fill(lengths[own], share.asked - share.got, int(share.asked * TOLERANCE))
            share.got += int(lengths[own][taken[own]].sum())
        return taken


def set_quotas(shares: list[Share], total: int | None) -> None:
    weights = [Fraction(str(share.weight)) for share in shares]  # as typed: 0.1 is a tenth
    if not (whole := sum(weights)):
        raise UserError("Every weight is 0. Give one source a weight above 0.")
    limits = [math.floor(Fraction(str(share.max_epochs)) * share.available) for share in shares]
    most = min(math.floor(limit * whole / weight) for limit, weight in zip(limits, weights, strict=True) if weight)
    for share, weight in zip(shares, weights, strict=True):
        share.asked = round((total or most) * weight / whole)
        if weight and not share.available:
            raise UserError(
                f"The source {share.name} has no tokens left after dedup and val_fraction. Give it weight=0."
            )
    if short := [share for share, limit in zip(shares, limits, strict=True) if share.asked > limit]:
        lines = [
            f"\n  {share.name} has {share.available:,} tokens and is asked for {share.asked:,}, which needs "
            f"sources.{share.name}.max_epochs={math.ceil(100 * Fraction(share.asked, share.available)) / 100} "
            f"(now {share.max_epochs:g})."
            for share in short
        ]
        raise UserError(
            f"The sources cannot fill total_tokens={total}.{''.join(lines)}\nThe most that fits is total_tokens={most}."
        )


def fill(lengths: np.ndarray, wanted: int, slack: int) -> np.ndarray:
    """Which documents add up to `wanted`, give or take `slack`: the first ones, changed only as far as that needs."""
    taken = lengths.cumsum() <= wanted
    cut, gap = int(taken.sum()), wanted - int(lengths[taken].sum())
    for number in np.flatnonzero(~taken & (lengths <= gap)).tolist():
        if gap > slack and lengths[number] <= gap:
            taken[number], gap = True, gap - int(lengths[number])
    if gap > slack:
        nearest = np.argsort(abs(np.arange(len(lengths)) - cut), kind="stable")
        nearest = nearest[lengths[nearest] <= 2 * wanted][:_EXCHANGES]
        changes = np.where(taken[nearest], -lengths[nearest], lengths[nearest])
        taken[nearest[_subset_near(changes, gap, slack, 2 * wanted)]] ^= True
    return taken


def _subset_near(values: np.ndarray, target: int, slack: int, bound: int) -> list[int]:
    """Subset sum, over as few of the first values as will do. Sums that are nearly equal share a cell."""
    width, sums, parents = slack // 8 + 1, np.zeros(1, np.int64), np.zeros(1, np.int64)
    known, added_by = np.zeros(2 * bound // width + 1, bool), [-1]
    known[bound // width] = True
    for number, value in enumerate(values.tolist()):
        new = np.flatnonzero(abs(sums + value) <= bound)
        new = new[~known[(sums[new] + value + bound) // width]]
        cells, firsts = np.unique((sums[new] + value + bound) // width, return_index=True)
        known[cells] = True
        sums, parents = np.append(sums, sums[new[firsts]] + value), np.append(parents, new[firsts])
        added_by += [number] * len(cells)
        if abs(sums - target).min() <= slack:
            break
    subset, state = [], int(abs(sums - target).argmin())
    while state:
        subset.append(added_by[state])
        state = parents[state]
    return subset


def repeated(blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Each row as often as its `copy` says, which then numbers the copies from 0."""
    for block in blocks:
        for some in np.split(block, np.flatnonzero(np.diff(block["copy"].cumsum() // _BLOCK_ROWS)) + 1):
            copies = some["copy"].astype(np.int64)
            rows = some.repeat(copies) if (copies != 1).any() else some
            rows["copy"] = np.arange(len(rows)) - (copies.cumsum() - copies).repeat(copies)
            yield rows
