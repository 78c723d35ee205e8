"""From what a job's inputs gave to its layout: the counts, the format's files and the lists of what was left out."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

import numpy as np

from lmprep_common.formats import npy
from lmprep_common.formats.format import Format
from lmprep_common.run.layout import Layout
from lmprep_common.storage import manifest as manifests
from lmprep_common.storage.corpus import DROPPED_ROW, Corpus, Inputs, joined_corpora
from lmprep_common.storage.disk_array import DiskArray, OutputFile
from lmprep_common.storage.manifest import Counts, Source, prefixed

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


class InputResults(ABC):
    """What some of a job's inputs gave. They were read by this job, or are kept from the output that it extends.

    Inputs and keys are given by their numbers in the job.
    """

    inputs: Sequence[int]
    totals: list[KeyTotals]  # for each key

    @abstractmethod
    def add_files_to(self, layout: Layout) -> None:
        """Names the files that hold the tokens, so that they are checked, and taken over where they can be."""

    @abstractmethod
    def corpus(self, key: int, inputs: Sequence[int]) -> Corpus:
        """Returns the documents of these inputs, in the order given."""

    def table_bytes(self, key: int) -> DiskArray | None:
        """Returns the document table of all `inputs` in their order, if a backing array has it."""
        return None

    @abstractmethod
    def members(self, key: int, input: int) -> Iterator[tuple[str, Corpus]]:
        """Yields the name and documents of an input or, if it is an archive, of each member that is a file of them."""

    @abstractmethod
    def dropped(self, key: int, input: int, causes: dict[Cause, int]) -> Iterator[np.ndarray]:
        """Yields blocks of DROPPED_ROW, in the order of their lines. `causes` gives the number of each cause."""

    @abstractmethod
    def bad_records(self, input: int) -> Iterator[bytes]:
        """Yields a line of JSON for each record that could not be read."""

    @abstractmethod
    def checksum(self, input: int) -> str | None:
        """Returns the CRC-32 of the input file, if it is known."""


class _RowsInInputOrder:
    """A corpus's `rows`. It remembers what it gave, to tell whether a format hands just that back as its order.

    The format cannot be asked: a script's subclass may shuffle the corpus, and then have its base class write that.
    """

    def __init__(self, corpus: Corpus) -> None:
        self._rows = corpus.rows
        self.latest: Iterator[np.ndarray] | None = None

    def __call__(self) -> Iterator[np.ndarray]:
        self.latest = self._rows()
        return self.latest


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

    def lay_out(self, format: Format) -> None:
        for part in self._parts:
            part.add_files_to(self._layout)
        for input, described in enumerate(self._layout.manifest.inputs):
            described.crc32 = self._part_of[input].checksum(input)
        for key in range(len(self._keys)):
            self._add_token_set(key, format)
        if self.has_bad_records:
            self._layout.add(OutputFile(prefixed(format.prefix, manifests.BAD_RECORDS), self.bad_records()))

    def _add_token_set(self, key: int, format: Format) -> None:
        total = self.totals[key]
        stem = prefixed(format.prefix, self._keys[key] if len(self._keys) > 1 else "")
        inputs = Inputs(
            count=len(self._inputs),
            select=functools.partial(self._corpus, key),
            members=functools.partial(self._members, key),
        )
        whole = self._corpus(key, self._inputs)
        rows = _RowsInInputOrder(whole)
        corpus = replace(whole, inputs=inputs, rows=rows)
        written = format.write(corpus)
        keeps_order = written.rows is rows.latest and len(self._parts) == 1
        info = self._layout.add_token_set(
            name=self._keys[key],
            stem=stem,
            written=written,
            corpus=corpus,
            markers=self._layout.manifest.markers,
            counts=total.counts,
            sources=[total.sources[input] for input in self._inputs],
            table_bytes=self._parts[0].table_bytes(key) if keeps_order else None,
        )
        if total.causes and total.lists_drops:  # half a list would mislead
            info.causes = sorted(total.causes)
            count = sum(total.counts.dropped.values())
            dropped = self._dropped(key, info.causes)
            info.dropped_table = self._layout.add(
                npy.write_chunks(prefixed(stem, manifests.DROPPED), DROPPED_ROW, count, dropped)
            )

    def _corpus(self, key: int, inputs: Sequence[int]) -> Corpus:
        runs = [part.corpus(key, list(run)) for part, run in groupby(inputs, self._part_of.__getitem__)]
        return self._for_format(key, joined_corpora(runs))

    def _members(self, key: int) -> Iterator[tuple[str, Corpus]]:
        for input in self._inputs:
            for name, corpus in self._part_of[input].members(key, input):
                yield name, self._for_format(key, corpus)

    def _for_format(self, key: int, corpus: Corpus) -> Corpus:
        return replace(corpus, key=self._keys[key], scratch=self._layout.scratch)

    def _dropped(self, key: int, causes: list[Cause]) -> Iterator[np.ndarray]:
        numbers = {cause: number for number, cause in enumerate(causes)}
        for input in self._inputs:
            yield from self._part_of[input].dropped(key, input, numbers)
