"""From the tokens that a job's inputs gave to the `Corpus` that its format writes."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np

from lmprep_common.formats.format import Format
from lmprep_common.run.layout import Layout
from lmprep_common.run.ledger_results import LedgerResults
from lmprep_common.run.results import SetToWrite
from lmprep_common.storage.corpus import Corpus, Inputs, WatchedRows, joined_corpora, with_offsets
from lmprep_common.storage.disk_array import DiskArray
from lmprep_common.storage.manifest import TokenSetInfo


class InputTokens(ABC):
    """The tokens of some of a job's inputs, for one key. Inputs are given by their numbers in the job."""

    inputs: Sequence[int]

    @abstractmethod
    def corpus(self, inputs: Sequence[int]) -> Corpus:
        """Returns the documents of these inputs, in the order given."""

    @abstractmethod
    def members(self, input: int) -> Iterator[tuple[str, Corpus]]:
        """Yields the name and documents of an input or, if it is an archive, of each member that is a file of them."""


class LedgerTokens(InputTokens):
    """The tokens of the inputs that this job has read."""

    def __init__(self, read: LedgerResults, key: int) -> None:
        self.inputs = read.inputs
        self._read = read
        self._key = key

    def corpus(self, inputs: Sequence[int]) -> Corpus:
        runs: list[range] = []
        for input in inputs:
            batches = self._read.batches_of(input)
            if runs and runs[-1].stop == batches.start:
                runs[-1] = range(runs[-1].start, batches.stop)
            else:
                runs.append(batches)
        return joined_corpora([self._corpus_of(batches) for batches in runs])

    def members(self, input: int) -> Iterator[tuple[str, Corpus]]:
        read = self._read

        def member_of(batch: int) -> str:
            return read.parts.meta(read.entries[batch]).member

        for member, group in groupby(read.batches_of(input), member_of):
            batches = list(group)
            yield member or read.files[input].path, self._corpus_of(range(batches[0], batches[-1] + 1))

    def _corpus_of(self, batches: range) -> Corpus:
        read = self._read
        key = self._key
        entries = read.entries[batches.start : batches.stop]

        def sequence_lengths(number: int, start: int, stop: int) -> np.ndarray:
            stored = read.parts.rows(entries[number], key)
            lengths = stored.lengths if stored.sequence_lengths is None else stored.sequence_lengths
            return lengths[start:stop]

        mask = read.parts.shape.mask_of(key)
        return Corpus(
            tokens=read.values(read.parts.shape.ids_of(key), batches),
            mask=None if mask is None else read.values(mask, batches),
            sequence_lengths=DiskArray("<i4", entries["sequences"][:, key], sequence_lengths),
            documents=int(entries["documents"][:, key].sum(dtype=np.int64)),
            rows=lambda: with_offsets(read.rows(key, batches)),
            index_columns=read.columns[key].of_index(batches),
        )


def add_token_set(
    layout: Layout, format: Format, to_write: SetToWrite, parts: list[InputTokens], table_bytes: DiskArray | None
) -> TokenSetInfo:
    """Has `format` write the tokens of `parts`. `table_bytes` is their table in input order, if an array has that."""
    part_of = {input: part for part in parts for input in part.inputs}
    all_inputs = range(len(part_of))

    def for_format(corpus: Corpus) -> Corpus:
        return replace(corpus, key=to_write.name, scratch=layout.scratch)

    def select(inputs: Sequence[int]) -> Corpus:
        runs = [part.corpus(list(run)) for part, run in groupby(inputs, part_of.__getitem__)]
        return for_format(joined_corpora(runs))

    def members() -> Iterator[tuple[str, Corpus]]:
        for input in all_inputs:
            for name, corpus in part_of[input].members(input):
                yield name, for_format(corpus)

    whole = select(all_inputs)
    rows = WatchedRows(whole)
    corpus = replace(whole, inputs=Inputs(count=len(all_inputs), select=select, members=members), rows=rows)
    written = format.write(corpus)
    return layout.add_token_set(
        name=to_write.name,
        stem=to_write.stem,
        written=written,
        corpus=corpus,
        markers=layout.manifest.markers,
        counts=to_write.counts,
        sources=to_write.sources,
        table_bytes=table_bytes if written.rows is rows.latest else None,
    )
