"""A job that has new inputs for its finished output. The documents of the old inputs are taken from that output."""

import dataclasses
import functools
import json
import logging
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import accumulate, groupby

import numpy as np

from lmprep_common.export.job import add_inputs
from lmprep_common.export.merge import as_root, roots_of, with_eos_last
from lmprep_common.formats import npy
from lmprep_common.messages import counted
from lmprep_common.reading.urls import without_secrets
from lmprep_common.run import identity
from lmprep_common.run.folder import OutputFolder
from lmprep_common.run.job import Run
from lmprep_common.run.layout import Layout
from lmprep_common.run.ledger import Parts
from lmprep_common.run.results import Cause, Results
from lmprep_common.run.text_job import TextJob
from lmprep_common.settings import TokenizerSettings
from lmprep_common.storage import manifest as manifests
from lmprep_common.storage.corpus import DROPPED_ROW, Corpus, joined_corpora, placed, regrouped
from lmprep_common.storage.disk_array import DiskArray
from lmprep_common.storage.manifest import Counts, Manifest, Source
from lmprep_common.storage.row_order import selection, sorted_rows
from lmprep_common.tokens.documents import Documents
from lmprep_common.tokens.finished import find_streams

log = logging.getLogger(__name__)


def extending(job: TextJob, output: OutputFolder) -> TextJob:
    """`job` itself, if there is nothing to take over."""
    if not (old := output.extendable()):
        return job
    outputs = [Documents(stream, TokenizerSettings()) for stream in find_streams(output.manifest_path)]
    recipe, stream = outputs[0].recipes[0], outputs[0].stream
    # Text's files are named after archive members, retmmap's index lacks the documents, and a copy of a released
    # script may change tokens as it writes them.
    if not stream.kind.holds_tokens or (recipe.chunking and recipe.sentences) or recipe.own_encoding is None:
        log.warning("warning: this output cannot be taken apart, so all inputs are read again.")
        return job
    extension = Extension(job, old, outputs, identity.input_changes(old, output.job)[2])
    log.info("Keeping the tokens of %s.", counted(len(extension.left_out), "input"))
    return extension


class Extension(TextJob):
    def __init__(self, job: TextJob, old: Manifest, outputs: list[Documents], places: list[int]) -> None:
        vars(self).update(vars(job))
        self.old, self.outputs = old, outputs
        self.left_out: dict[int, int] = {place: number for number, place in enumerate(places)}  # new place: old

    def roots(self, run: Run, state: np.ndarray) -> list[DiskArray]:
        """Each has the old output's values after the new ones."""
        old = [root for each in self.outputs for root in roots_of([each])]
        return [as_root(pair) for pair in zip(super().roots(run, state), old, strict=True)]

    def results(self, parts: Parts, entries: np.ndarray, layout: Layout) -> Results:
        return _Results(self, parts, entries, layout)


class _Results(Results):
    def __init__(self, job: Extension, parts: Parts, entries: np.ndarray, layout: Layout) -> None:
        super().__init__(job.pipeline, parts, entries, layout)
        self._job, self._old, self._folder = job, job.old, job.outputs[0].stream.folder
        self._kept: dict[int, list[Corpus]] = {}
        self._bad: dict[str, list[bytes]] = defaultdict(list)
        for file in self._old.outputs:
            if file.name.endswith(manifests.BAD_RECORDS):
                for line in (self._folder / file.name).read_bytes().splitlines():
                    self._bad[json.loads(line)["file"]].append(line)

    def add_sources(self, verify_all: bool) -> None:
        super().add_sources(verify_all)
        spans = {}
        for key, each in enumerate(self._job.outputs):
            stream, first_root = each.stream, key * self.arrays
            masks = [stream.folder / name for name in self._old.streams[key].masks]
            start = len(self.layout.roots[first_root]) - len(stream.tokens)
            for number, stop in enumerate(accumulate(map(len, stream.pieces), initial=start)):
                for root, paths in enumerate([stream.token_files, masks][: self.arrays] if number else [], first_root):
                    spans[paths[number - 1]] = root, start, stop
                start = stop
        add_inputs(self._job.outputs, self.layout, spans)

    def tallies(self) -> list[tuple[Counts, list[Source], set[Cause]]]:
        tallies = super().tallies()
        for (counts, sources, causes), old in zip(tallies, self._old.streams, strict=True):
            counts.add(old.counts)
            for place, number in self._job.left_out.items():
                sources[place] = dataclasses.replace(old.sources[number], path=sources[place].path)
            causes.update(old.causes)
            if old.counts.dropped and not old.dropped_table:  # release 0.1 kept no list, and half of one would mislead
                causes.clear()
        return tallies

    def of_inputs(self, key: int, inputs: Iterable[int]) -> Corpus:
        if key not in self._kept:
            self._kept[key] = list(self._by_source(key))
        kept, parts = self._job.left_out, []
        for is_kept, group in groupby(inputs, kept.__contains__):
            run = list(group)
            parts += [self._kept[key][kept[input]] for input in run] if is_kept else [super().of_inputs(key, run)]
        return joined_corpora(parts)

    def dropped(self, key: int, input: int, causes: dict[Cause, int]) -> Iterator[np.ndarray]:
        old = self._old.streams[key]
        if input not in self._job.left_out:
            yield from super().dropped(key, input, causes)
        elif old.dropped_table:
            table, number = npy.read(self._folder / old.dropped_table), self._job.left_out[input]
            first, stop = (
                bisect_left(range(len(table)), n, key=lambda at: table.read(at, at + 1)["source"][0])
                for n in (number, number + 1)
            )
            for rows in table.part(first, stop).blocks():
                rows["source"], rows["cause"] = input, np.array([causes[c] for c in old.causes])[rows["cause"]]
                yield rows.astype(DROPPED_ROW)

    def bad_records(self, input: int) -> Iterator[bytes]:
        if input not in self._job.left_out:
            return super().bad_records(input)
        was, path = self._old.streams[0].sources[self._job.left_out[input]].path, self.pipeline.inputs[input].path
        records = (json.loads(line) | {"file": without_secrets(path)} for line in self._bad[was])
        return (manifests.encode(record, indent=None) for record in records)

    def _by_source(self, key: int) -> Iterator[Corpus]:
        """The documents of each old input, in input order, with the number that the input has now."""
        documents, sources = self._job.outputs[key], self._old.streams[key].sources
        roots = self.layout.roots[key * self.arrays : (key + 1) * self.arrays]
        arrays = [root.part(len(root) - len(documents.stream.tokens), len(root)) for root in roots]
        if documents.stream.kind.starts_with_separator:
            arrays = list(map(with_eos_last, arrays))
        assert documents.table is not None
        table, places = documents.table, np.array(list(self._job.left_out), np.uint32)
        lengths = documents.indexed_sequences or DiskArray(
            "<i4", [len(table)], lambda _, a, b: table.read(a, b)["length"]
        )
        bounds = [0, *accumulate(source.documents for source in sources)]

        def renumbered(blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
            for rows in blocks:
                rows["source"] = places[rows["source"]]
                yield rows

        def order(rows: np.ndarray) -> np.ndarray:
            return rows["source"].astype(np.uint64) << np.uint64(40) | rows["line"]

        if not _is_sorted(map(order, documents.rows())):
            whole = Corpus(arrays[0], lengths, len(table), documents.rows, self.layout.scratch, mask=_mask(arrays))
            ordered = sorted_rows(documents.rows(), len(table), order, whole.scratch, (0, len(sources) << 40))
            yield from (selection(whole, renumbered(rows)) for rows in regrouped(ordered, bounds))
            return
        token, sequence = 0, 0
        for number, source in enumerate(sources):
            span = bounds[number], bounds[number + 1]
            sequences = sum(int(rows["sequences"].sum(dtype=np.int64)) for rows in documents.table_rows(*span))
            parts = [array.part(token, token + source.tokens) for array in arrays]
            rows = functools.partial(lambda span: placed(renumbered(documents.table_rows(*span))), span)
            yield Corpus(
                parts[0], lengths.part(sequence, sequence + sequences), source.documents, rows, mask=_mask(parts)
            )
            token, sequence = token + source.tokens, sequence + sequences


def _mask(arrays: list[DiskArray]) -> DiskArray | None:
    return next(iter(arrays[1:]), None)


def _is_sorted(blocks: Iterable[np.ndarray]) -> bool:
    last = np.uint64(0)
    for keys in blocks:
        if (np.append(last, keys[:-1]) > keys).any():
            return False
        last = keys[-1]
    return True
