"""One batch of documents, as it passes from step to step."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from lmprep_common import UserError
from lmprep_common.reading.records import Fields, column


class Drop(NamedTuple):
    """Return this instead of a text to leave the document out. The manifest counts drops by reason."""

    reason: str


class Dropped(NamedTuple):
    numbers: np.ndarray
    reason: str
    details: Sequence[str] | None
    is_bad: bool


@dataclass
class Docs:
    """A step may change `texts` and drop documents. It may not add or reorder any."""

    texts: list[str]
    numbers: np.ndarray  # of each document, in the batch as it was read
    records: Sequence[Fields]  # by those numbers
    dropped: tuple[Dropped, ...] = ()
    counts: Counter[str] = field(default_factory=Counter)  # a step's own are shown in the summary
    # Once they are encoded:
    ids: np.ndarray | None = None  # of all documents, end to end
    lengths: np.ndarray | None = None  # how many of those each has
    mask: np.ndarray | None = None  # for each id, whether the loss falls on it
    sequences: np.ndarray | None = None  # how many each has, unless that is one for all
    sequence_lengths: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.numbers)

    @property
    def fields(self) -> Sequence[Fields]:
        """Each document's whole record."""
        return self.records if len(self) == len(self.records) else [self.records[n] for n in self.numbers.tolist()]

    def column(self, path: str) -> list[Any]:
        """Each record's value at a name or dotted path, or None where it has none."""
        return column(self.fields, path)

    def drop(self, mask: Any, reason: str, details: Sequence[str] | None = None) -> "Docs":
        """The rest, without those for which `mask` is true. `details` has a note on each that goes."""
        return self._without(mask, reason, details, is_bad=False)

    def reject(self, mask: Any, reason: str, details: Sequence[str]) -> "Docs":
        """The same for bad records, which fail the job unless on_bad_record=skip."""
        return self._without(mask, reason, details, is_bad=True)

    def only(self, kept: np.ndarray) -> "Docs":
        """A copy with some of the documents. The others are not counted as dropped."""
        some = dataclasses.replace(self, texts=list(compress(self.texts, kept.tolist())), numbers=self.numbers[kept])
        if self.ids is not None and self.lengths is not None:
            ids = np.repeat(kept, self.lengths) if self.lengths[~kept].any() else slice(None)
            some.ids, some.lengths = self.ids[ids], self.lengths[kept]
            some.mask = None if self.mask is None else self.mask[ids]
        if self.sequences is not None and self.sequence_lengths is not None:
            some.sequences = self.sequences[kept]
            some.sequence_lengths = self.sequence_lengths[np.repeat(kept, self.sequences)]
        return some

    def _without(self, mask: Any, reason: str, details: Sequence[str] | None, is_bad: bool) -> "Docs":
        gone = np.array(mask if hasattr(mask, "__len__") else list(mask), bool)
        if gone.shape != (len(self),):
            raise UserError(f"drop() needs true or false for each of {len(self)} documents, but got {gone.size}.")
        if not gone.any():
            return self
        rest = self.only(~gone)
        rest.dropped = (*self.dropped, Dropped(self.numbers[gone], str(reason), details, is_bad))
        return rest
