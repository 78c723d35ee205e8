"""Chooses whole documents whose lengths add up to a number."""

import numpy as np

_EXCHANGES = 512  # the documents nearest to the cut, which may change sides


def fill(lengths: np.ndarray, wanted: int, slack: int) -> np.ndarray:
    """Flags documents that add up to `wanted`, give or take `slack`: the first ones, changed only as far as needed."""
    is_taken = lengths.cumsum() <= wanted
    cut = int(is_taken.sum())
    gap = wanted - int(lengths[is_taken].sum())
    for number in np.flatnonzero(~is_taken & (lengths <= gap)).tolist():
        if gap <= slack:
            break
        if lengths[number] <= gap:
            is_taken[number] = True
            gap -= int(lengths[number])
    if gap > slack:
        by_distance = np.argsort(abs(np.arange(len(lengths)) - cut), kind="stable")
        nearest = by_distance[lengths[by_distance] <= 2 * wanted][:_EXCHANGES]
        changes = np.where(is_taken[nearest], -lengths[nearest], lengths[nearest])
        is_taken[nearest[_subset_near(changes, gap, slack, 2 * wanted)]] ^= True
    return is_taken


def _subset_near(values: np.ndarray, target: int, slack: int, bound: int) -> list[int]:
    """The places of values whose sum is near `target`, from as few of the first values as will do.

    It is the usual search over reachable sums, from -`bound` to `bound`. Sums that are nearly equal share a cell, and
    only the first to reach a cell is followed up.
    """
    cell_width = slack // 8 + 1
    is_cell_reached = np.zeros(2 * bound // cell_width + 1, bool)
    is_cell_reached[bound // cell_width] = True
    # Each reached sum is that of its parent, and one value more. The first is the sum of no values.
    sums = np.zeros(1, np.int64)
    parents = np.zeros(1, np.int64)
    added_places = [-1]
    for place, value in enumerate(values.tolist()):
        in_bounds = np.flatnonzero(abs(sums + value) <= bound)
        cells = (sums[in_bounds] + value + bound) // cell_width
        is_new = ~is_cell_reached[cells]
        new_cells, firsts = np.unique(cells[is_new], return_index=True)
        new_parents = in_bounds[is_new][firsts]
        is_cell_reached[new_cells] = True
        sums = np.append(sums, sums[new_parents] + value)
        parents = np.append(parents, new_parents)
        added_places.extend(place for _ in new_parents)
        if abs(sums - target).min() <= slack:
            break
    subset = []
    state = int(abs(sums - target).argmin())
    while state:
        subset.append(added_places[state])
        state = int(parents[state])
    return subset
