"""The account of what a job's inputs gave: the counts, and the lists of what was left out."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from lmprep_common.formats import npy
from lmprep_common.run.layout import Layout
from lmprep_common.storage import manifest as manifests
from lmprep_common.storage.corpus import DROPPED_ROW
from lmprep_common.storage.disk_array import OutputFile
from lmprep_common.storage.manifest import Counts, Source, TokenSetInfo, prefixed

Cause = tuple[str, str]  # of a drop: its reason, and a detail that may be empty


@dataclass(kw_only=True)
class KeyTotals:
    """What some inputs gave for one JSON key."""

    counts: Counts = field(default_factory=Counts)
    sources: dict[int, Source] = field(default_factory=dict)  # by the input's number
    causes: set[Cause] = field(default_factory=set)
    lists_drops: bool = True  # whether each dropped document is known, and not only their number

    def add(self, other: "KeyTotals") -> None:
        self.counts.add(other.counts)
        self.sources |= other.sources
        self.causes |= other.causes
        self.lists_drops = self.lists_drops and other.lists_drops


@dataclass(frozen=True, kw_only=True)
class SetToWrite:
    """The documents of one JSON key, which become one of the manifest's `streams`."""

    key: int
    name: str  # of that key
    stem: str  # starts the names of its tables
    counts: Counts
    sources: list[Source]  # one for each of the job's inputs


class InputResults(ABC):
    """What some of a job's inputs gave. They were read by this job, or are kept from the output that it extends.

    Inputs and keys are given by their numbers in the job.
    """

    inputs: Sequence[int]
    totals: list[KeyTotals]  # for each key

    @abstractmethod
    def add_files_to(self, layout: Layout) -> None:
        """Names the files that hold the data, so that they are checked, and taken over where they can be."""

    @abstractmethod
    def dropped(self, key: int, input: int, causes: dict[Cause, int]) -> Iterator[np.ndarray]:
        """Yields blocks of DROPPED_ROW, in the order of their lines. `causes` gives the number of each cause."""

    @abstractmethod
    def bad_records(self, input: int) -> Iterator[bytes]:
        """Yields a line of JSON for each record that could not be read."""

    @abstractmethod
    def checksum(self, input: int) -> str | None:
        """Returns the CRC-32 of the input file, if it is known."""


class Results:
    """What all of a job's inputs gave. Each input is in exactly one of `parts`."""

    def __init__(self, parts: list[InputResults], keys: Sequence[str], layout: Layout) -> None:
        self._parts = parts
        self._keys = keys
        self._layout = layout
        self._inputs = range(len(layout.manifest.inputs))
        self._part_of: dict[int, InputResults] = {}
        self.totals = [KeyTotals() for _ in keys]
        for part in parts:
            self._part_of |= dict.fromkeys(part.inputs, part)
            for total, of_part in zip(self.totals, part.totals, strict=True):
                total.add(of_part)

    @property
    def has_bad_records(self) -> bool:
        return any(total.counts.bad_records for total in self.totals)

    def bad_records(self) -> Iterator[bytes]:
        for input in self._inputs:
            yield from self._part_of[input].bad_records(input)

    def checksum(self, input: int) -> str | None:
        return self._part_of[input].checksum(input)

    def lay_out(self, prefix: str, add_set: Callable[[SetToWrite], TokenSetInfo]) -> None:
        """Adds the bookkeeping to the layout. `add_set` adds a key's data, its table and its part of the manifest."""
        for part in self._parts:
            part.add_files_to(self._layout)
        for key, total in enumerate(self.totals):
            name = self._keys[key]
            stem = prefixed(prefix, name if len(self._keys) > 1 else "")
            sources = [total.sources[input] for input in self._inputs]
            info = add_set(SetToWrite(key=key, name=name, stem=stem, counts=total.counts, sources=sources))
            if total.causes and total.lists_drops:  # half a list would mislead
                info.causes = sorted(total.causes)
                count = sum(total.counts.dropped.values())
                dropped = self._dropped(key, info.causes)
                info.dropped_table = self._layout.add(
                    npy.write_chunks(prefixed(stem, manifests.DROPPED), DROPPED_ROW, count, dropped)
                )
        if self.has_bad_records:
            self._layout.add(OutputFile(prefixed(prefix, manifests.BAD_RECORDS), self.bad_records()))

    def _dropped(self, key: int, causes: list[Cause]) -> Iterator[np.ndarray]:
        numbers = {cause: number for number, cause in enumerate(causes)}
        for input in self._inputs:
            yield from self._part_of[input].dropped(key, input, numbers)
