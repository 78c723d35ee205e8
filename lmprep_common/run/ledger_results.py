"""What the inputs that a job has read gave, from its ledger and the files that this lists."""

from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise

import numpy as np

from lmprep_common.reading.digest import SourceDigest
from lmprep_common.reading.files import InputFile
from lmprep_common.run.document_columns import DocumentColumns, sums_before
from lmprep_common.run.input_checksums import RangeChecksum, checksum_of_file
from lmprep_common.run.layout import CHECK_BYTES, Layout, TokenRange
from lmprep_common.run.ledger import Parts
from lmprep_common.run.results import Cause, InputResults, KeyTotals
from lmprep_common.steps.encoded_batch import BatchMeta
from lmprep_common.storage import manifest as manifests
from lmprep_common.storage.corpus import DROPPED_ROW, ROW, Corpus, joined_corpora, with_offsets
from lmprep_common.storage.disk_array import DiskArray
from lmprep_common.storage.files import combined
from lmprep_common.storage.manifest import HashOf, Source
from lmprep_common.urls import without_secrets


class LedgerResults(InputResults):
    """`entries` holds every batch of the inputs in `files`, in order. Their values start each of `backing_arrays`.

    `columns` has those of each key.
    """

    def __init__(
        self,
        files: dict[int, InputFile],
        parts: Parts,
        entries: np.ndarray,
        backing_arrays: list[DiskArray],
        columns: list[DocumentColumns],
        hash_of: HashOf,
        verify_all: bool,
    ) -> None:
        self.inputs = list(files)
        self._files = files
        self._parts = parts
        self._entries = entries
        self._backing_arrays = backing_arrays
        self._columns = columns
        self._hash_of = hash_of
        self._verify_all = verify_all
        self._first_batches = np.searchsorted(entries["input"], np.arange(max(files) + 2)).tolist()  # of each input
        self._lines_before = sums_before(entries["lines"], entries["input"]).astype(np.uint64)
        # Where each batch starts in each backing array. The last row is where they all end.
        widths = [array.dtype.itemsize for array in backing_arrays]
        self._starts = np.pad(entries["sizes"], ((1, 0), (0, 0))).cumsum(axis=0) // widths
        self.totals = self._sum_up()

    def metas(self) -> Iterator[BatchMeta]:
        return (self._parts.meta(entry) for entry in self._entries)

    def add_files_to(self, layout: Layout) -> None:
        for array in range(len(self._backing_arrays)):
            batches = np.flatnonzero(self._entries["sizes"][:, array])
            batches = batches[np.argsort(self._entries["part"][batches], kind="stable")]
            cuts = np.flatnonzero(np.diff(self._entries["part"][batches])) + 1
            for of_part in np.split(batches, cuts):
                if len(of_part):
                    self._add_part(layout, array, of_part)

    def corpus(self, key: int, inputs: Sequence[int]) -> Corpus:
        runs: list[range] = []
        for input in inputs:
            batches = self._batches_of(input)
            if runs and runs[-1].stop == batches.start:
                runs[-1] = range(runs[-1].start, batches.stop)
            else:
                runs.append(batches)
        return joined_corpora([self._corpus_of(key, batches) for batches in runs])

    def table_bytes(self, key: int) -> DiskArray | None:
        return self._columns[key].table if self._columns[key].is_worth_sharing else None

    def members(self, key: int, input: int) -> Iterator[tuple[str, Corpus]]:
        def member_of(batch: int) -> str:
            return self._parts.meta(self._entries[batch]).member

        for member, group in groupby(self._batches_of(input), member_of):
            batches = list(group)
            yield member or self._files[input].path, self._corpus_of(key, range(batches[0], batches[-1] + 1))

    def dropped(self, key: int, input: int, causes: dict[Cause, int]) -> Iterator[np.ndarray]:
        for batch in self._batches_of(input):
            blocks = [np.empty(0, DROPPED_ROW)]
            for drop in self._parts.meta(self._entries[batch]).keys[key].drops:
                block = np.empty(len(drop.lines), DROPPED_ROW)
                block["source"] = input
                block["line"] = np.array(drop.lines, np.uint64) + self._lines_before[batch]
                block["cause"] = [causes[drop.reason, detail] for detail in drop.details or [""]]
                blocks.append(block)
            rows = np.concatenate(blocks)
            yield rows[np.argsort(rows["line"], kind="stable")]

    def bad_records(self, input: int) -> Iterator[bytes]:
        for batch in self._batches_of(input):
            meta = self._parts.meta(self._entries[batch])
            lines_before = int(self._lines_before[batch])
            if meta.member:  # within an archive's member, lines count from the member's start
                lines_before = meta.lines_before or 0
            for bad in meta.bad:
                record: dict[str, str | int] = {"file": without_secrets(self._files[input].path)}
                member = "/".join(filter(None, [meta.member, bad.member]))
                if member:
                    record["member"] = member
                record |= {"line": lines_before + bad.line, "reason": bad.reason, "detail": bad.detail}
                yield manifests.encode(record, indent=None)

    def checksum(self, input: int) -> str | None:
        batches = self._batches_of(input)
        columns = self._entries[batches.start : batches.stop][["input_offset", "input_size", "input_crc"]]
        return checksum_of_file(self._files[input], map(RangeChecksum._make, columns.tolist()))

    def _batches_of(self, input: int) -> range:
        return range(self._first_batches[input], self._first_batches[input + 1])

    def _sum_up(self) -> list[KeyTotals]:
        totals = [KeyTotals() for _ in range(self._parts.shape.keys)]
        for input, file in self._files.items():
            digests = [SourceDigest() for _ in totals]
            path = without_secrets(file.path)
            for key, total in enumerate(totals):
                total.sources[input] = Source(path=path, format=file.format, recipe=key, hash_of=self._hash_of)
            for batch in self._batches_of(input):
                entry = self._entries[batch]
                for total, digest, found in zip(totals, digests, self._parts.meta(entry).keys, strict=True):
                    total.counts.add(found.counts)
                    total.sources[input].documents += found.counts.written
                    total.sources[input].tokens += found.counts.tokens
                    digest.add(found.digest, int(entry["lines"]))
                    for drop in found.drops:
                        total.causes.update((drop.reason, detail) for detail in drop.details or [""])
            for total, digest in zip(totals, digests, strict=True):
                total.sources[input].digest = f"{digest.value:016x}"
        return totals

    def _add_part(self, layout: Layout, array: int, batches: np.ndarray) -> None:
        """Adds the part file that holds these batches' values of one array."""
        entries = self._entries[batches]
        path = self._parts.path(entries["part"][0], array)
        offsets = entries["offsets"][:, array]
        sizes = entries["sizes"][:, array]
        crcs = entries["crcs"][:, array]

        has_gap_after = offsets[1:] != (offsets + sizes)[:-1]
        cuts = np.flatnonzero(has_gap_after | (np.diff(offsets // CHECK_BYTES) != 0)) + 1
        ranges = []
        for first, stop in pairwise([0, *cuts.tolist(), len(batches)]):
            crc = combined(zip(sizes[first:stop].tolist(), crcs[first:stop].tolist(), strict=True))
            ranges.append(RangeChecksum(int(offsets[first]), int(sizes[first:stop].sum()), crc))

        tokens = TokenRange(array, int(self._starts[batches[0], array]), int(self._starts[batches[-1] + 1, array]))
        token_bytes = (tokens.stop - tokens.start) * self._backing_arrays[array].dtype.itemsize
        is_whole = entries["is_in_place"][0] and not has_gap_after.any() and token_bytes == sizes.sum()
        if is_whole and self._verify_all:  # it may go on past its last batch
            is_whole = path.stat().st_size == offsets[-1] + sizes[-1]
        layout.add_part(path, ranges, tokens, bool(is_whole))

    def _corpus_of(self, key: int, batches: range) -> Corpus:
        entries = self._entries[batches.start : batches.stop]

        def rows() -> Iterator[np.ndarray]:
            for batch, entry in zip(batches, entries, strict=True):
                if entry["documents"][key]:
                    stored = self._parts.rows(entry, key)
                    block = np.zeros(len(stored.lengths), ROW)
                    block["length"] = stored.lengths
                    block["hash"] = stored.hashes
                    block["source"] = entry["input"]
                    block["line"] = stored.lines.astype(np.uint64) + self._lines_before[batch]
                    block["sequences"] = 1 if stored.sequences is None else stored.sequences
                    yield block

        def sequence_lengths(number: int, start: int, stop: int) -> np.ndarray:
            stored = self._parts.rows(entries[number], key)
            lengths = stored.lengths if stored.sequence_lengths is None else stored.sequence_lengths
            return lengths[start:stop]

        def values(array: int) -> DiskArray:
            starts = self._starts[:, array]
            return self._backing_arrays[array].part(int(starts[batches.start]), int(starts[batches.stop]))

        mask = self._parts.shape.mask_of(key)
        return Corpus(
            tokens=values(self._parts.shape.ids_of(key)),
            mask=None if mask is None else values(mask),
            sequence_lengths=DiskArray("<i4", entries["sequences"][:, key], sequence_lengths),
            documents=int(entries["documents"][:, key].sum(dtype=np.int64)),
            rows=lambda: with_offsets(rows()),
            index_columns=self._columns[key].of_index(batches),
        )
