"""The steps that hold out, drop and order an export's documents."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from lmprep_common import UserError
from lmprep_common.export.digests import digests_of_rows
from lmprep_common.export.hold_out import HoldOut, require_folder_names
from lmprep_common.export.rows import Rows, RowStep, StepWithHooks
from lmprep_common.messages import warn
from lmprep_common.storage.corpus import ROW, with_columns
from lmprep_common.storage.kept_table import COPY_OF_VALIDATION, DUPLICATE
from lmprep_common.storage.manifest import Manifest
from lmprep_common.storage.row_order import SortKey, scramble, shuffled_rows, sorted_rows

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
        rule = HoldOut(inputs, rows.text_hashes, val_fraction, by_source)
        if by_source and not rule.has_validation:
            raise UserError("val_by_source=true needs documents to hold out. Give val_fraction, such as 0.001.")
        rows = replace(rows, hold_out=rule)
        return without_leaks(rows, compares_texts=False) if val_fraction else rows  # one text falls to one split

    return step


def dedup(rows: Rows) -> Rows:
    """A step that keeps the first of the documents that have the same tokens and the same loss mask."""
    rows.drops.add_reason(DUPLICATE)
    if rows.text_hashes.stands_for_tokens:
        return rows.disordered(_first_of_each_key(rows, rows.blocks, rows.text_hashes, ROW))
    blocks = _first_of_each_key(rows, _with_digests(rows, with_mask=True), _digest, _DIGESTED_ROW)
    return rows.disordered(with_columns(block, ROW) for block in blocks)


def _first_of_each_key(rows: Rows, blocks: Iterable[np.ndarray], key: SortKey, dtype: np.dtype) -> Iterator[np.ndarray]:
    carried = np.empty(0, dtype)  # the first row of the last key, whose run may go on in the next block
    for block in sorted_rows(blocks, rows.count, key, rows.corpus.scratch, dtype=dtype):
        both = np.concatenate([carried, block]) if len(carried) else block
        firsts = first_of_runs(key(both))
        is_kept = firsts == np.arange(len(both))
        rows.drops.record(DUPLICATE, both[~is_kept], kept=both[firsts[~is_kept]])
        yield block[is_kept[len(carried) :]]
        carried = both[firsts[-1:]]


def _with_digests(rows: Rows, with_mask: bool) -> Iterator[np.ndarray]:
    """The rows in input order, in which their tokens are quickest to read, each with a hash of those."""
    for block in rows.in_input_order().blocks:
        digested = with_columns(block, _DIGESTED_ROW)
        digested["digest"] = digests_of_rows(block, rows.corpus, with_mask)
        yield digested


def _digest(block: np.ndarray) -> np.ndarray:
    return block["digest"]


def first_of_runs(keys: np.ndarray) -> np.ndarray:
    """For each of some sorted keys, the place of the first that is equal to it."""
    places = np.arange(len(keys))
    places[1:][keys[1:] == keys[:-1]] = 0
    return np.maximum.accumulate(places)


def without_leaks(rows: Rows, compares_texts: bool) -> Rows:
    """Drops the training documents that have the tokens of a validation document or, if asked, its text."""
    rows.drops.add_reason(COPY_OF_VALIDATION)
    if compares_texts:
        rows = rows.disordered(_unless_in_validation(rows, rows.blocks, rows.text_hashes, ROW))
    if rows.text_hashes.stands_for_tokens:
        return rows
    blocks = _unless_in_validation(rows, _with_digests(rows, with_mask=False), _digest, _DIGESTED_ROW)
    return rows.disordered(with_columns(block, ROW) for block in blocks)


def _unless_in_validation(
    rows: Rows, blocks: Iterable[np.ndarray], key: SortKey, dtype: np.dtype
) -> Iterator[np.ndarray]:
    def validation_first(block: np.ndarray) -> np.ndarray:
        return key(block) << 1 | ~rows.hold_out.is_validation(block)

    carried = np.empty(0, dtype)  # the first row of the last key, whose run may go on in the next block
    for block in sorted_rows(blocks, rows.count, validation_first, rows.corpus.scratch, dtype=dtype):
        both = np.concatenate([carried, block])
        firsts = first_of_runs(validation_first(both) >> 1)
        is_validation = rows.hold_out.is_validation(both)
        is_dropped = is_validation[firsts] & ~is_validation
        rows.drops.record(COPY_OF_VALIDATION, both[is_dropped], kept=both[firsts[is_dropped]])
        yield block[~is_dropped[len(carried) :]]
        carried = both[firsts[-1:]]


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
                rows.drops.record(OVER_BUDGET, block[~fits])
                yield block[fits]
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

    def shuffled(rows: Rows) -> Iterator[np.ndarray]:
        return shuffled_rows(rows.blocks, rows.count, rows.corpus.scratch, seed)

    return lambda rows: rows.ordered_by(shuffled)
