"""What an export's steps take and give. Everything streams, in blocks of rows, and no token is moved."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from lmprep_common.export.comparison import Comparison
from lmprep_common.export.drops import DropLedger
from lmprep_common.export.hold_out import HoldOut
from lmprep_common.export.inputs import ExportInput
from lmprep_common.run.job import Run
from lmprep_common.storage.corpus import ROW, Corpus
from lmprep_common.storage.manifest import Manifest, Share
from lmprep_common.storage.row_order import sorted_rows


@dataclass(frozen=True, kw_only=True)
class Workplace:
    """Where the steps run."""

    inputs: Sequence[ExportInput]
    scratch: Path  # a folder for temporary files
    workers: int
    run: Run | None  # None in a dry run, which keeps no work and writes no tokens


@dataclass(frozen=True, kw_only=True)
class Rows:
    """The documents that are still chosen. A step is a function from `Rows` to `Rows`.

    Each row has the columns `length` in tokens, `source` and `line`, and `start`, its offset in `corpus.tokens`.
    """

    corpus: Corpus  # all documents of the inputs
    blocks: Iterable[np.ndarray]  # of ROW; they can be gone through once
    count: int  # at most
    comparison: Comparison
    hold_out: HoldOut
    drops: DropLedger
    workplace: Workplace
    # A step may sort the rows for its own ends. The order that was chosen last, or else the input's, then comes back.
    chosen_order: Callable[["Rows"], Iterable[np.ndarray]] | None = None
    is_in_order: bool = True
    shares: list[Share] = field(default_factory=list)  # of a mix, once it is drawn

    def drop(self, is_dropped: Callable[[np.ndarray], np.ndarray], reason: str) -> "Rows":
        """The rows for which `is_dropped` is false. It is given a block of rows, and returns a flag for each."""

        def kept() -> Iterator[np.ndarray]:
            for block in self.blocks:
                flags = np.asarray(is_dropped(block), bool)
                self.drops.record(reason, block[flags])
                yield block[~flags]

        self.drops.add_reason(reason)
        return replace(self, blocks=kept())

    def disordered(self, blocks: Iterable[np.ndarray]) -> "Rows":
        """These blocks in place of the rows, from a step that has sorted them for its own ends."""
        return replace(self, blocks=blocks, is_in_order=False)

    def ordered_by(self, order: Callable[["Rows"], Iterable[np.ndarray]]) -> "Rows":
        """The rows in the order that the output is to have, whatever steps follow. `order` gives them sorted."""
        return replace(self, blocks=order(self), chosen_order=order, is_in_order=True)

    def in_order(self) -> "Rows":
        """The rows in the order that the output is to have."""
        if self.is_in_order:
            return self
        return self.ordered_by(self.chosen_order) if self.chosen_order else self.in_input_order()

    def in_input_order(self) -> "Rows":
        if self.is_in_order and not self.chosen_order:
            return self
        blocks = sorted_by_start(self.blocks, self.count, self.corpus)
        return replace(self, blocks=blocks, is_in_order=not self.chosen_order)


RowStep = Callable[[Rows], Rows]


class StepWithHooks(ABC):
    """A step that has more to do than to take and give rows. Most steps are plain functions."""

    has_shared_work = False  # whether `do_share` does anything
    scratch_bytes = 0  # that it needs on disk for each document

    def do_share(self, workplace: Workplace) -> None:  # noqa: B027  # optional
        """Is called in every rank, before one of them runs the steps."""

    @abstractmethod
    def __call__(self, rows: Rows) -> Rows: ...

    def warn_about(self, manifest: Manifest) -> None:  # noqa: B027  # optional
        """Is called with the finished output."""


def sorted_by_start(
    blocks: Iterable[np.ndarray], count: int, corpus: Corpus, dtype: np.dtype = ROW
) -> Iterator[np.ndarray]:
    """Sorts records that have a `start` in `corpus`."""
    bounds = (0, len(corpus.tokens) + 1)
    return sorted_rows(blocks, count, lambda rows: rows["start"].astype(np.uint64), corpus.scratch, bounds, dtype)
