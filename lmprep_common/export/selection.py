"""Which documents an export keeps, and on which side. Everything streams, in blocks of rows."""

import dataclasses
import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

import numpy as np

from lmprep_common import UserError
from lmprep_common.storage.corpus import ROW, Corpus
from lmprep_common.storage.disk_array import DiskArray, from_file
from lmprep_common.storage.row_order import scramble, selection, shuffled_rows, sorted_rows, splitmix64

_DIGEST_TOKENS = 1 << 21
Dropping = Callable[[np.ndarray], object]  # is told of the rows that a step drops


@dataclass
class Side:
    name: str  # train or val
    corpus: Corpus
    dropped: dict[str, int]
    chosen: DiskArray | None = None  # its documents' rows in the corpus that they were chosen from
    listed: dict[str, Iterator[np.ndarray]] = field(default_factory=dict)  # by reason, the rows of those dropped


class Split:
    """Holds out by the source text alone. A larger fraction holds out the same documents, and more."""

    def __init__(self, val_fraction: float) -> None:
        self._limit = np.uint64(int(val_fraction * 2**64))
        self._names = ["train", "val"] if val_fraction else ["train"]
        self._left_after: dict[str, np.ndarray] = {}
        self._lists: dict[tuple[int, str], Path] = {}  # by side and reason

    def counting(self, step: str, blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """What is missing since the step before counts as dropped, with `step` as the reason."""
        left = self._left_after[step] = np.zeros(2, np.int64)

        def count(rows: np.ndarray) -> np.ndarray:
            left[:] += np.bincount(self.is_val(rows), minlength=2)
            return rows

        return map(count, blocks)

    def listing(self, reason: str, scratch: Path) -> Dropping:
        """For a step that can name the rows that it drops."""

        def note(rows: np.ndarray) -> None:
            for side in np.unique(is_val := self.is_val(rows)).tolist():
                with self._lists.setdefault((side, reason), scratch / secrets.token_hex(8)).open("ab") as file:
                    file.write(rows[is_val == side].data)

        return note

    def sides(self, corpus: Corpus, blocks: Iterable[np.ndarray]) -> list[Side]:
        paths, sides, total = [corpus.scratch / f"{secrets.token_hex(8)}.rows" for _ in self._names], [], 0
        with ExitStack() as stack:
            files = [stack.enter_context(path.open("wb")) for path in paths]
            for rows in blocks:
                total, is_val = total + len(rows), self.is_val(rows)
                for number, file in enumerate(files):
                    file.write((rows if len(files) == 1 else rows[is_val == number]).tobytes())
        for number, name in enumerate(self._names):
            part = selection(corpus, chosen := from_file(paths[number], ROW))
            part.split = name if len(self._names) > 1 else ""
            if not len(part.tokens):
                advice = "Lower val_fraction" if name == "train" else "Raise val_fraction, above any earlier export's"
                raise UserError(f"None of the {total:,} chosen documents falls to {name}. {advice}, or choose more.")
            steps = pairwise(self._left_after.items())
            dropped = {step: int(before[number] - after[number]) for (_, before), (step, after) in steps}
            dropped, listed = {reason: count for reason, count in dropped.items() if count}, {}
            for reason, count in dropped.items():
                if path := self._lists.get((number, reason)):
                    listed[reason] = in_input_order(
                        from_file(path, ROW).blocks(), count, corpus.scratch, len(corpus.tokens)
                    )
            sides.append(Side(name, part, dropped, chosen, listed))
        return sides

    def is_val(self, rows: np.ndarray) -> np.ndarray:
        return splitmix64(rows["hash"]) < self._limit if self._limit else np.zeros(len(rows), bool)


@dataclass
class Rows:
    """The documents of a corpus that are still chosen, as they pass from step to step. No token is moved."""

    corpus: Corpus
    blocks: Iterable[np.ndarray]
    count: int  # at most
    hash_decides_tokens: bool  # all went the same way from source text to tokens
    split: Split = field(default_factory=lambda: Split(0))
    needs_sorting: bool = False  # back into the input's order

    def then(self, reason: str, blocks: Iterable[np.ndarray]) -> "Rows":
        """Those missing from `blocks` count as dropped."""
        return dataclasses.replace(self, blocks=self.split.counting(reason, blocks), needs_sorting=True)

    def sides(self) -> list[Side]:
        blocks, corpus = self.blocks, self.corpus
        blocks = (
            in_input_order(blocks, self.count, corpus.scratch, len(corpus.tokens)) if self.needs_sorting else blocks
        )
        return self.split.sides(corpus, blocks)


RowStep = Callable[[Rows], Rows]


def hold_out(val_fraction: float) -> RowStep:
    """The first step, so that the later ones count what they drop from each side."""
    if val_fraction >= 1:
        raise UserError(f"val_fraction={val_fraction} must be below 1.")

    def step(rows: Rows) -> Rows:
        split = Split(val_fraction)
        return dataclasses.replace(rows, blocks=split.counting("read", rows.blocks), split=split)

    return step


def dedup(rows: Rows) -> Rows:
    """Keeps the first of the documents that have the same source text and the same tokens."""
    tokens = None if rows.hash_decides_tokens else rows.corpus.tokens
    dropping = rows.split.listing("duplicate", scratch := rows.corpus.scratch)
    return rows.then("duplicate", without_repeats(rows.blocks, rows.count, scratch, tokens, dropping))


def budget(max_tokens: int, seed: int) -> RowStep:
    def step(rows: Rows) -> Rows:
        dropping = rows.split.listing("over max_tokens", scratch := rows.corpus.scratch)
        return rows.then("over max_tokens", within_budget(rows.blocks, rows.count, scratch, max_tokens, seed, dropping))

    return step


def shuffle(seed: int) -> RowStep:
    def step(rows: Rows) -> Rows:
        blocks = shuffled_rows(rows.blocks, rows.count, rows.corpus.scratch, seed)
        return dataclasses.replace(rows, blocks=blocks, needs_sorting=False)

    return step


def without_repeats(
    blocks: Iterable[np.ndarray], count: int, scratch: Path, tokens: DiskArray | None = None, dropping: Dropping = len
) -> Iterator[np.ndarray]:
    """The sort is stable, so the first of each text is kept. With `tokens`, those are compared too."""
    held = np.empty(0, ROW)  # the kept rows of the last hash, whose run may go on in the next block
    for block in sorted_rows(blocks, count, lambda rows: rows["hash"], scratch):
        if len(block):
            rows = np.concatenate([held, block]) if len(held) else block
            is_kept = np.append(True, rows["hash"][1:] != rows["hash"][:-1])
            if tokens is not None and len(repeated := np.flatnonzero(~(is_kept & np.append(is_kept[1:], True)))):
                keys = rows["hash"][repeated] ^ _digests(rows[repeated], tokens)
                is_kept[repeated[np.unique(keys, return_index=True)[1]]] = True
            dropping(block[~is_kept[len(held) :]])
            yield block[is_kept[len(held) :]]
            held = rows[is_kept & (rows["hash"] == rows["hash"][-1])]


def _digests(rows: np.ndarray, tokens: DiskArray) -> np.ndarray:
    digests = []
    for some in np.split(rows, np.flatnonzero(np.diff(np.cumsum(rows["length"]) // _DIGEST_TOKENS)) + 1):
        ends = np.cumsum(some["length"], dtype=np.int64)
        places = np.arange(ends[-1]) - np.repeat(ends - some["length"], some["length"]) + 1
        values = splitmix64((places << 32 | tokens.gather(some["start"], some["length"])).astype(np.uint64))
        sums = np.append(np.uint64(0), np.cumsum(values))
        digests.append(sums[ends] - sums[ends - some["length"]])
    return np.concatenate(digests)


def within_budget(
    blocks: Iterable[np.ndarray], count: int, scratch: Path, budget: float, seed: int, dropping: Dropping = len
) -> Iterator[np.ndarray]:
    """Draws documents until one does not fit. Filling up with others would favour short ones."""
    for rows in sorted_rows(blocks, count, lambda rows: scramble(rows["start"], "budget", seed), scratch):
        totals = np.cumsum(rows["length"], dtype=np.int64)
        yield rows[totals <= budget]
        dropping(rows[totals > budget])
        budget -= int(rows["length"].sum(dtype=np.int64))


def in_input_order(blocks: Iterable[np.ndarray], count: int, scratch: Path, tokens: int) -> Iterator[np.ndarray]:
    return sorted_rows(blocks, count, lambda rows: rows["start"].astype(np.uint64), scratch, (0, tokens + 1))
