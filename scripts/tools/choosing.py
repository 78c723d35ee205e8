"""Which documents an export keeps, and on which side. Everything streams, in blocks of rows."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

from lmprep_common import UserError
from lmprep_common.formats.corpus import Corpus
from lmprep_common.formats.reordering import mix, scramble, selection, sorted_rows, spilled_rows


@dataclass
class Side:
    name: str  # train or val
    corpus: Corpus
    dropped: dict[str, int]


class Split:
    """Holds out by the source text alone. A larger fraction holds out the same documents, and more."""

    def __init__(self, val_fraction: float) -> None:
        self._limit = np.uint64(int(val_fraction * 2**64))
        self._names = ["train", "val"] if val_fraction else ["train"]
        self._left_after: dict[str, np.ndarray] = {}

    def counting(self, step: str, blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """What is missing since the step before counts as dropped, with `step` as the reason."""
        left = self._left_after[step] = np.zeros(2, np.int64)

        def count(rows: np.ndarray) -> np.ndarray:
            left[:] += np.bincount(self._side_of(rows), minlength=2)
            return rows

        return map(count, blocks)

    def sides(self, corpus: Corpus, blocks: Iterable[np.ndarray]) -> list[Side]:
        chosen, sides = spilled_rows(blocks, corpus.scratch), []
        for number, name in enumerate(self._names):
            part = selection(corpus, (rows[self._side_of(rows) == number] for rows in chosen.blocks()))
            if not len(part.tokens):
                raise UserError(
                    f"None of the {len(chosen):,} chosen documents falls to {name}. Change val_fraction or max_tokens. "
                    "An earlier export's train side has none left for val at that export's fraction."
                )
            steps = pairwise(self._left_after.items())
            dropped = {step: int(before[number] - after[number]) for (_, before), (step, after) in steps}
            sides.append(Side(name, part, {reason: count for reason, count in dropped.items() if count}))
        return sides

    def _side_of(self, rows: np.ndarray) -> np.ndarray:
        return mix(rows["hash"]) < self._limit


def without_repeats(blocks: Iterable[np.ndarray], count: int, scratch: Path) -> Iterator[np.ndarray]:
    """The sort is stable, so the first of each text is kept."""
    previous = None
    for rows in sorted_rows(blocks, count, lambda rows: rows["hash"], scratch):
        if len(hashes := rows["hash"]):
            yield rows[np.append(hashes[0] != previous, hashes[1:] != hashes[:-1])]
            previous = hashes[-1]


def within_budget(
    blocks: Iterable[np.ndarray], count: int, scratch: Path, budget: float, seed: int
) -> Iterator[np.ndarray]:
    """Draws documents until one does not fit. Filling up with others would favour short ones."""
    for rows in sorted_rows(blocks, count, lambda rows: scramble(rows["start"], "budget", seed), scratch):
        totals = np.cumsum(rows["length"], dtype=np.int64)
        yield rows[totals <= budget]
        if len(rows) and (budget := budget - int(totals[-1])) < 0:
            return


def in_input_order(blocks: Iterable[np.ndarray], count: int, scratch: Path, tokens: int) -> Iterator[np.ndarray]:
    return sorted_rows(blocks, count, lambda rows: rows["start"].astype(np.uint64), scratch, (0, tokens + 1))
