"""The steps that hold out, drop and order an export's documents."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from lmprep_common import UserError
from lmprep_common.export.comparison import Digest
from lmprep_common.export.hold_out import HoldOut, require_folder_names
from lmprep_common.export.rows import Rows, RowStep, StepWithHooks
from lmprep_common.messages import warn
from lmprep_common.storage.corpus import ROW, with_columns
from lmprep_common.storage.kept_table import COPY_OF_VALIDATION, DUPLICATE
from lmprep_common.storage.manifest import Manifest
from lmprep_common.storage.row_order import joined_rows, scramble, shuffled_rows, sorted_rows

OVER_BUDGET = "over max_tokens"
_NEARLY_ALL = 0.99
_DIGESTED_ROW = np.dtype([*ROW.descr, ("digest", "<u8")])


def hold_out(val_fraction: float, by_source: bool = False) -> RowStep:
    """A step that sets a share of the documents aside for validation, by the hash of their source text.

    With `by_source`, each source of a mix gets a validation split of its own.
    """
    if val_fraction >= 1:
        raise UserError(f"val_fraction={val_fraction} must be below 1.")

    def step(rows: Rows) -> Rows:
        inputs = rows.workplace.inputs
        if rows.shares:
            raise UserError(
                "lm.hold_out must come before the mix's draw, or validation would be weighted and repeated."
            )
        if by_source:
            if not all(each.mix_source for each in inputs):
                raise UserError("Only a mix has sources to hold out by. Use mix_tokens.py.")
            require_folder_names([each.mix_source for each in inputs])
        rule = HoldOut(inputs, val_fraction, by_source)
        if by_source and not rule.has_validation:
            raise UserError("val_by_source=true needs documents to hold out. Give val_fraction, such as 0.001.")
        rows = replace(rows, hold_out=rule)
        return _without_copies_by_tokens(rows) if val_fraction else rows  # those with one hash fall to one split

    return step


def dedup(rows: Rows) -> Rows:
    """A step that keeps the first of the documents that have the same tokens and the same loss mask."""
    rows.drops.add_reason(DUPLICATE)
    return rows.disordered(_first_of_each_key(rows, _keyed(rows, rows.comparison.for_duplicates())))


def without_copies_of_validation(rows: Rows) -> Rows:
    """Drops the training documents that have the hash or the tokens of a validation document."""
    rows.drops.add_reason(COPY_OF_VALIDATION)
    rows = rows.disordered(_unless_in_validation(rows, _keyed(rows, digest=None)))
    return _without_copies_by_tokens(rows)


def _without_copies_by_tokens(rows: Rows) -> Rows:
    digest = rows.comparison.for_copies_of_validation()
    if digest is None:
        return rows
    rows.drops.add_reason(COPY_OF_VALIDATION)
    return rows.disordered(_unless_in_validation(rows, _keyed(rows, digest)))


class _Keyed(NamedTuple):
    """Rows that are the same document where they have the same value in `column`."""

    blocks: Iterable[np.ndarray]
    dtype: np.dtype
    column: str


def _keyed(rows: Rows, digest: Digest | None) -> _Keyed:
    if digest is None:
        return _Keyed(rows.blocks, ROW, "hash")

    def digested() -> Iterator[np.ndarray]:
        for block in rows.in_input_order().blocks:  # in which the tokens are quickest to read
            wider = with_columns(block, _DIGESTED_ROW)
            wider["digest"] = digest(block, rows.corpus)
            yield wider

    return _Keyed(digested(), _DIGESTED_ROW, "digest")


def _first_of_each_key(rows: Rows, keyed: _Keyed) -> Iterator[np.ndarray]:
    def key(block: np.ndarray) -> np.ndarray:
        return block[keyed.column]

    carried = np.empty(0, keyed.dtype)  # the first row of the last key, whose run may go on in the next block
    for block in sorted_rows(keyed.blocks, rows.count, key, rows.corpus.scratch, dtype=keyed.dtype):
        both = joined_rows([carried, block], keyed.dtype)
        firsts = first_of_runs(key(both))
        is_kept = firsts == np.arange(len(both))
        rows.drops.record(DUPLICATE, both.compress(~is_kept), kept=both.take(firsts[~is_kept]))
        yield _as_rows(block.compress(is_kept[len(carried) :]))
        carried = both[firsts[-1:]]


def _unless_in_validation(rows: Rows, keyed: _Keyed) -> Iterator[np.ndarray]:
    def validation_first(block: np.ndarray) -> np.ndarray:
        return block[keyed.column] << 1 | ~rows.hold_out.is_validation(block)

    carried = np.empty(0, keyed.dtype)  # the first row of the last key, whose run may go on in the next block
    for block in sorted_rows(keyed.blocks, rows.count, validation_first, rows.corpus.scratch, dtype=keyed.dtype):
        both = joined_rows([carried, block], keyed.dtype)
        firsts = first_of_runs(validation_first(both) >> 1)
        is_validation = rows.hold_out.is_validation(both)
        is_dropped = is_validation[firsts] & ~is_validation
        rows.drops.record(COPY_OF_VALIDATION, both.compress(is_dropped), kept=both.take(firsts[is_dropped]))
        yield _as_rows(block.compress(~is_dropped[len(carried) :]))
        carried = both[firsts[-1:]]


def _as_rows(block: np.ndarray) -> np.ndarray:
    return block if block.dtype == ROW else with_columns(block, ROW)


def first_of_runs(keys: np.ndarray) -> np.ndarray:
    """For each of some sorted keys, the place of the first that is equal to it."""
    places = np.arange(len(keys))
    places[1:][keys[1:] == keys[:-1]] = 0
    return np.maximum.accumulate(places)


def budget(max_tokens: int, seed: int) -> RowStep:
    """A step that draws documents at random until one does not fit. Filling up with others would favour short ones."""
    return _Budget(max_tokens, seed)


@dataclass
class _Budget(StepWithHooks):
    max_tokens: int
    seed: int

    def __call__(self, rows: Rows) -> Rows:
        def key(block: np.ndarray) -> np.ndarray:
            return scramble(block["start"], "budget", self.seed)

        def kept() -> Iterator[np.ndarray]:
            room = self.max_tokens
            for block in sorted_rows(rows.blocks, rows.count, key, rows.corpus.scratch):
                fits = np.cumsum(block["length"], dtype=np.int64) <= room
                rows.drops.record(OVER_BUDGET, block.compress(~fits))
                yield block.compress(fits)
                room -= int(block["length"].sum(dtype=np.int64))

        rows.drops.add_reason(OVER_BUDGET)
        return rows.disordered(kept())

    def warn_about(self, manifest: Manifest) -> None:
        got = sum(info.counts.tokens for info in manifest.streams)
        if got < _NEARLY_ALL * self.max_tokens:
            is_cut = any(OVER_BUDGET in info.counts.dropped for info in manifest.streams)
            cause = "the next document drawn did not fit" if is_cut else "the inputs have no more"
            warn(f"max_tokens asks for {self.max_tokens:,} tokens, but {got:,} were written: {cause}.")


def shuffle(seed: int) -> RowStep:
    """A step that shuffles the documents across the whole corpus."""

    def shuffled(rows: Rows) -> Iterable[np.ndarray]:
        return shuffled_rows(rows.blocks, rows.count, rows.corpus.scratch, seed)

    return lambda rows: rows.ordered_by(shuffled)
