"""From all the finished batches to the layout: the counts, the format's files and the lists of what was left out."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby, pairwise

import numpy as np

from lmprep_common import UserError
from lmprep_common.formats import npy
from lmprep_common.formats.format import Format
from lmprep_common.reading.records import SourceDigest
from lmprep_common.reading.urls import without_secrets
from lmprep_common.run.job import UnresumableError
from lmprep_common.run.layout import Layout
from lmprep_common.run.ledger import Parts
from lmprep_common.steps.pipeline import Pipeline
from lmprep_common.storage import manifest as manifests
from lmprep_common.storage.corpus import DROPPED_ROW, ROW, Corpus, JobCorpus, joined_corpora, placed
from lmprep_common.storage.disk_array import DiskArray, OutputFile
from lmprep_common.storage.files import combined
from lmprep_common.storage.manifest import Counts, Source, prefixed

_CHECK_BYTES = 32 << 20

Cause = tuple[str, str]


class Results:
    """`entries` must hold all batches of the job, in order."""

    def __init__(self, pipeline: Pipeline, parts: Parts, entries: np.ndarray, layout: Layout) -> None:
        self.pipeline, self.layout, self.keys = pipeline, layout, pipeline.options.keys
        self._parts, self._entries = parts, entries
        self._bounds = np.searchsorted(entries["input"], np.arange(len(pipeline.inputs) + 1))
        self._lines_before = np.cumsum(entries["lines"], dtype=np.uint64) - entries["lines"]
        self._lines_before -= self._lines_before[self._bounds[entries["input"]]]
        self.arrays = entries["sizes"].shape[1] // len(self.keys)  # of each key
        sizes = np.pad(entries["sizes"], ((1, 0), (0, 0))).cumsum(0)
        self._starts = sizes // [root.dtype.itemsize for root in layout.roots]  # of each batch, in each root

    def lay_out(self, format: Format, verify_all: bool) -> None:
        manifest, tallies = self.layout.manifest, self.tallies()
        has_bad_records = any(counts.bad_records for counts, _, _ in tallies)
        for key, (counts, _, _) in zip(self.keys, tallies, strict=True):
            if not counts.tokens:
                read = f"{counts.read:,} records read{counts.drops()}"
                example = f" The first bad record: {next(self._bad_lines()).decode()}" if has_bad_records else ""
                raise UnresumableError(f"The job gave no tokens for {key!r}: {read}.{example}")
        if has_bad_records and not self.pipeline.options.skip_bad:
            raise UserError("This job skipped bad records earlier. Finish it with on_bad_record=skip.")
        self.add_sources(verify_all)
        for number, (key, (counts, sources, causes)) in enumerate(zip(self.keys, tallies, strict=True)):
            stem = prefixed(format.prefix, key if len(self.keys) > 1 else "")
            corpus = self._corpus(number, [self.of_inputs(number, range(len(self.pipeline.inputs)))])
            stream = self.layout.add_stream(key, stem, format.write(corpus), corpus, manifest.markers, counts, sources)
            if causes:
                stream.causes, inputs = sorted(causes), range(len(self.pipeline.inputs))
                numbers = {cause: place for place, cause in enumerate(stream.causes)}
                rows = (rows for input in inputs for rows in self.dropped(number, input, numbers))
                name, count = prefixed(stem, manifests.DROPPED), sum(counts.dropped.values())
                stream.dropped_table = self.layout.add(npy.write_chunks(name, DROPPED_ROW, count, rows))
            manifest.recipes.append(self.pipeline.recipe(key, counts.edited_by_script > 0))
        if has_bad_records:
            self.layout.add(OutputFile(prefixed(format.prefix, manifests.BAD_RECORDS), self._bad_lines()))
        if self.pipeline.tokenizer:
            self.layout.add_tokenizer(format.prefix, self.pipeline.tokenizer.saved)

    def tallies(self) -> list[tuple[Counts, list[Source], set[Cause]]]:
        """For each key."""
        inputs = [(without_secrets(file.path), file.format) for file in self.pipeline.inputs]
        found = [(Counts(), [Source(*file, key) for file in inputs], set[Cause]()) for key in range(len(self.keys))]
        digests = [[SourceDigest() for _ in inputs] for _ in self.keys]
        for entry in self._entries:
            for key, tally in enumerate(self._parts.notes(entry).tallies):
                counts, sources, causes = found[key]
                counts.add(tally.counts)
                digests[key][entry["input"]].add(tally.digest, int(entry["lines"]))
                sources[entry["input"]].documents += tally.counts.written
                sources[entry["input"]].tokens += tally.counts.tokens
                causes.update((reason, detail) for reason, _, details in tally.drops for detail in details or [""])
        for (_, sources, _), of_key in zip(found, digests, strict=True):
            for source, digest in zip(sources, of_key, strict=True):
                source.digest = f"{digest.value:016x}"
        return found

    def add_sources(self, verify_all: bool) -> None:
        """Every part file, with the checksums of its ranges and the stretch of its root that it holds."""
        for root in range(self._entries["sizes"].shape[1]):
            numbers = np.flatnonzero(self._entries["sizes"][:, root])
            numbers = numbers[np.argsort(self._entries["part"][numbers], kind="stable")]
            for same in np.split(numbers, np.flatnonzero(np.diff(self._entries["part"][numbers])) + 1):
                if len(same):
                    self._add_source(root, same, verify_all)

    def of_inputs(self, key: int, inputs: Iterable[int]) -> Corpus:
        runs: list[list[int]] = []
        for input in inputs:
            if runs and runs[-1][1] == self._bounds[input]:
                runs[-1][1] = self._bounds[input + 1]
            else:
                runs.append([self._bounds[input], self._bounds[input + 1]])
        return joined_corpora([self._of_batches(key, first, stop) for first, stop in runs])

    def dropped(self, key: int, input: int, causes: dict[Cause, int]) -> Iterator[np.ndarray]:
        for number in range(*self._bounds[input : input + 2]):
            blocks = [np.empty(0, DROPPED_ROW)]
            for reason, lines, details in self._parts.notes(self._entries[number]).tallies[key].drops:
                blocks.append(rows := np.empty(len(lines), DROPPED_ROW))
                rows["source"], rows["line"] = input, np.array(lines, np.uint64) + self._lines_before[number]
                rows["cause"] = [causes[reason, detail] for detail in details] if details else causes[reason, ""]
            rows = np.concatenate(blocks)
            yield rows[np.argsort(rows["line"], kind="stable")]

    def bad_records(self, input: int) -> Iterator[bytes]:
        """JSON lines. Within an archive's member, lines count from the member's start."""
        for number in range(*self._bounds[input : input + 2]):
            notes, path = self._parts.notes(self._entries[number]), without_secrets(self.pipeline.inputs[input].path)
            for line, reason, detail, document in notes.bad:
                line += (notes.lines_before or 0) if notes.member else int(self._lines_before[number])
                member = {"member": names} if (names := "/".join(filter(None, [notes.member, document]))) else {}
                record = {"file": path, **member, "line": line, "reason": reason, "detail": detail}
                yield manifests.encode(record, indent=None)

    def _bad_lines(self) -> Iterator[bytes]:
        return (line for input in range(len(self.pipeline.inputs)) for line in self.bad_records(input))

    def _add_source(self, root: int, numbers: np.ndarray, verify_all: bool) -> None:
        entries, path = self._entries[numbers], self._parts.path(self._entries["part"][numbers[0]], root)
        offsets, sizes, crcs = (entries[column][:, root] for column in ("offsets", "sizes", "crcs"))
        is_apart = offsets[1:] != (offsets + sizes)[:-1]
        cuts = np.flatnonzero(is_apart | (np.diff(offsets // _CHECK_BYTES) != 0)) + 1
        batches, bounds = np.stack([sizes, crcs], axis=1), pairwise([0, *cuts.tolist(), len(numbers)])
        ranges = [(int(offsets[a]), int(sizes[a:b].sum()), combined(batches[a:b].tolist())) for a, b in bounds]
        start, stop = int(self._starts[numbers[0], root]), int(self._starts[numbers[-1] + 1, root])
        is_whole = entries["is_home"][0] and not is_apart.any()
        is_whole = is_whole and (stop - start) * self.layout.roots[root].dtype.itemsize == sizes.sum()
        is_whole = is_whole and not (verify_all and path.stat().st_size != offsets[-1] + sizes[-1])
        self.layout.add_part(path, ranges, root, start, stop, bool(is_whole))

    def _corpus(self, key: int, parts: Sequence[Corpus]) -> JobCorpus:
        def by_member() -> Iterator[tuple[str, JobCorpus]]:
            origins = [(int(entry["input"]), self._parts.notes(entry).member) for entry in self._entries]
            for (input, member), group in groupby(range(len(origins)), origins.__getitem__):
                numbers = list(group)
                part = self._of_batches(key, numbers[0], numbers[-1] + 1)
                yield member or self.pipeline.inputs[input].path, self._corpus(key, [part])

        return JobCorpus(
            **vars(replace(joined_corpora(parts), key=self.keys[key], scratch=self.layout.scratch)),
            of_inputs=lambda inputs: self._corpus(key, [self.of_inputs(key, inputs)]),
            by_member=by_member,
            input_count=len(self.pipeline.inputs),
        )

    def _of_batches(self, key: int, first: int, stop: int) -> Corpus:
        entries = self._entries[first:stop]

        def rows() -> Iterator[np.ndarray]:
            for number, entry in enumerate(entries, first):
                if entry["documents"][key]:
                    batch = self._parts.encoded(entry, key)
                    block = np.zeros(len(batch.lengths), ROW)
                    block["length"], block["hash"], block["source"] = batch.lengths, batch.hashes, entry["input"]
                    block["line"] = batch.lines.astype(np.uint64) + self._lines_before[number]
                    block["sequences"] = 1 if batch.sequences is None else batch.sequences
                    yield block

        def sequence_lengths(number: int, start: int, stop: int) -> np.ndarray:
            batch = self._parts.encoded(entries[number], key)
            return (batch.lengths if batch.sequence_lengths is None else batch.sequence_lengths)[start:stop]

        roots = range(key * self.arrays, (key + 1) * self.arrays)
        tokens, *mask = (
            self.layout.roots[n].part(int(self._starts[first, n]), int(self._starts[stop, n])) for n in roots
        )
        lengths = DiskArray("<i4", entries["sequences"][:, key], sequence_lengths)
        documents = int(entries["documents"][:, key].sum(dtype=np.int64))
        return Corpus(tokens, lengths, documents, lambda: placed(rows()), mask=next(iter(mask), None))
