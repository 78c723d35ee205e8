"""The steps that hold out, drop and order an export's documents."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from lmprep_common import UserError
from lmprep_common.export.digests import digests_of_rows
from lmprep_common.export.hold_out import HoldOut, require_folder_names
from lmprep_common.export.rows import Rows, RowStep, StepWithHooks
from lmprep_common.messages import warn
from lmprep_common.storage.corpus import ROW
from lmprep_common.storage.kept_table import COPY_OF_VALIDATION, DUPLICATE
from lmprep_common.storage.manifest import Manifest
from lmprep_common.storage.row_order import scramble, shuffled_rows, sorted_rows

OVER_BUDGET = "over max_tokens"
_NEARLY_ALL = 0.99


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
        return replace(rows, hold_out=rule)

    return step


def dedup(rows: Rows) -> Rows:
    """A step that keeps the first of the documents that have the same source text and the same tokens."""

    def kept() -> Iterator[np.ndarray]:
        carried = np.empty(0, ROW)  # the kept rows of the last hash, whose run may go on in the next block
        for block in sorted_rows(rows.blocks, rows.count, rows.text_hashes, rows.corpus.scratch):
            if not len(block):
                continue
            both = np.concatenate([carried, block]) if len(carried) else block
            hashes = rows.text_hashes(both)
            firsts = _first_copies(both, hashes, rows)
            is_kept = firsts == np.arange(len(both))
            rows.drops.record(DUPLICATE, both[~is_kept], kept=both[firsts[~is_kept]])
            yield block[is_kept[len(carried) :]]
            carried = both[is_kept & (hashes == hashes[-1])]

    rows.drops.add_reason(DUPLICATE)
    return rows.disordered(kept())


def _first_copies(block: np.ndarray, hashes: np.ndarray, rows: Rows) -> np.ndarray:
    """For each row of a block that is stably sorted by its `hashes`, the place of the first row of that document."""
    firsts = first_of_runs(hashes)
    if not rows.text_hashes.decides_tokens:
        is_shared = np.bincount(firsts)[firsts] > 1
        shared = np.flatnonzero(is_shared)
        keys = hashes[shared] ^ digests_of_rows(block[shared], rows.corpus)
        _, first_of_key, key_numbers = np.unique(keys, return_index=True, return_inverse=True)
        firsts[shared] = shared[first_of_key[key_numbers]]
    return firsts


def first_of_runs(keys: np.ndarray) -> np.ndarray:
    """For each of some sorted keys, the place of the first that is equal to it."""
    places = np.arange(len(keys))
    places[1:][keys[1:] == keys[:-1]] = 0
    return np.maximum.accumulate(places)


def without_copies_of_validation(rows: Rows) -> Rows:
    """Drops the training documents whose text is in an input's validation split, as another input's may be."""

    def key(block: np.ndarray) -> np.ndarray:  # of each text, the validation documents come first
        return rows.text_hashes(block) << 1 | ~rows.hold_out.is_validation(block)

    def kept() -> Iterator[np.ndarray]:
        carried = np.empty(0, ROW)  # the first row of the last text, whose run may go on in the next block
        for block in sorted_rows(rows.blocks, rows.count, key, rows.corpus.scratch):
            both = np.concatenate([carried, block])
            firsts = first_of_runs(key(both) >> 1)
            is_validation = rows.hold_out.is_validation(both)
            is_dropped = is_validation[firsts] & ~is_validation
            rows.drops.record(COPY_OF_VALIDATION, both[is_dropped], kept=both[firsts[is_dropped]])
            yield block[~is_dropped[len(carried) :]]
            carried = both[firsts[-1:]]

    rows.drops.add_reason(COPY_OF_VALIDATION)
    return rows.disordered(kept())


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
