"""What the inputs that a job has read gave, from its ledger and the files that this lists."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from lmprep_common.reading.digest import SourceDigest
from lmprep_common.reading.files import InputFile
from lmprep_common.run.document_columns import DocumentColumns, sums_before
from lmprep_common.run.input_checksums import RangeChecksum, checksum_of_file
from lmprep_common.run.layout import CHECK_BYTES, ArrayRange, Layout
from lmprep_common.run.ledger import Parts
from lmprep_common.run.results import Cause, InputResults, KeyTotals
from lmprep_common.steps.encoded_batch import BatchMeta
from lmprep_common.storage import manifest as manifests
from lmprep_common.storage.corpus import DROPPED_ROW, ROW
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
        self.files = files
        self.parts = parts
        self.entries = entries
        self._backing_arrays = backing_arrays
        self.columns = columns
        self._hash_of = hash_of
        self._verify_all = verify_all
        self._first_batches = np.searchsorted(entries["input"], np.arange(max(files) + 2)).tolist()  # of each input
        self._lines_before = sums_before(entries["lines"], entries["input"]).astype(np.uint64)
        # Where each batch starts in each backing array. The last row is where they all end.
        widths = [array.dtype.itemsize for array in backing_arrays]
        self._starts = np.pad(entries["sizes"], ((1, 0), (0, 0))).cumsum(axis=0) // widths
        self.totals = self._sum_up()

    def metas(self) -> Iterator[BatchMeta]:
        return (self.parts.meta(entry) for entry in self.entries)

    def add_files_to(self, layout: Layout) -> None:
        for array in range(len(self._backing_arrays)):
            batches = np.flatnonzero(self.entries["sizes"][:, array])
            batches = batches[np.argsort(self.entries["part"][batches], kind="stable")]
            cuts = np.flatnonzero(np.diff(self.entries["part"][batches])) + 1
            for of_part in np.split(batches, cuts):
                if len(of_part):
                    self._add_part(layout, array, of_part)

    def table_bytes(self, key: int) -> DiskArray | None:
        """Returns the document table of all `inputs` as a backing array, if it is large enough for ranks to share."""
        return self.columns[key].table if self.columns[key].is_worth_sharing else None

    def batches_of(self, input: int) -> range:
        """Returns the numbers of an input's batches, which count in `entries`."""
        return range(self._first_batches[input], self._first_batches[input + 1])

    def values(self, array: int, batches: range) -> DiskArray:
        """Returns what these batches stored in one array."""
        starts = self._starts[:, array]
        return self._backing_arrays[array].part(int(starts[batches.start]), int(starts[batches.stop]))

    def rows(self, key: int, batches: range) -> Iterator[np.ndarray]:
        """Yields blocks of ROW for the documents of these batches. Their offsets are not set yet."""
        for batch in batches:
            entry = self.entries[batch]
            if entry["documents"][key]:
                stored = self.parts.rows(entry, key)
                block = np.zeros(len(stored.lengths), ROW)
                block["length"] = stored.lengths
                block["hash"] = stored.hashes
                block["source"] = entry["input"]
                block["line"] = stored.lines.astype(np.uint64) + self._lines_before[batch]
                block["sequences"] = 1 if stored.sequences is None else stored.sequences
                yield block

    def dropped(self, key: int, input: int, causes: dict[Cause, int]) -> Iterator[np.ndarray]:
        for batch in self.batches_of(input):
            blocks = [np.empty(0, DROPPED_ROW)]
            for drop in self.parts.meta(self.entries[batch]).keys[key].drops:
                block = np.empty(len(drop.lines), DROPPED_ROW)
                block["source"] = input
                block["line"] = np.array(drop.lines, np.uint64) + self._lines_before[batch]
                block["cause"] = [causes[drop.reason, detail] for detail in drop.details or [""]]
                blocks.append(block)
            rows = np.concatenate(blocks)
            yield rows[np.argsort(rows["line"], kind="stable")]

    def bad_records(self, input: int) -> Iterator[bytes]:
        for batch in self.batches_of(input):
            meta = self.parts.meta(self.entries[batch])
            lines_before = int(self._lines_before[batch])
            if meta.member:  # within an archive's member, lines count from the member's start
                lines_before = meta.lines_before or 0
            for bad in meta.bad:
                record: dict[str, str | int] = {"file": without_secrets(self.files[input].path)}
                member = "/".join(filter(None, [meta.member, bad.member]))
                if member:
                    record["member"] = member
                record |= {"line": lines_before + bad.line, "reason": bad.reason, "detail": bad.detail}
                yield manifests.encode(record, indent=None)

    def checksum(self, input: int) -> str | None:
        batches = self.batches_of(input)
        columns = self.entries[batches.start : batches.stop][["input_offset", "input_size", "input_crc"]]
        return checksum_of_file(self.files[input], map(RangeChecksum._make, columns.tolist()))

    def _sum_up(self) -> list[KeyTotals]:
        totals = [KeyTotals() for _ in range(self.parts.shape.keys)]
        for input, file in self.files.items():
            digests = [SourceDigest() for _ in totals]
            path = without_secrets(file.path)
            for key, total in enumerate(totals):
                total.sources[input] = Source(path=path, format=file.format, recipe=key, hash_of=self._hash_of)
            for batch in self.batches_of(input):
                entry = self.entries[batch]
                for total, digest, found in zip(totals, digests, self.parts.meta(entry).keys, strict=True):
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
        entries = self.entries[batches]
        path = self.parts.path(entries["part"][0], array)
        offsets = entries["offsets"][:, array]
        sizes = entries["sizes"][:, array]
        crcs = entries["crcs"][:, array]

        has_gap_after = offsets[1:] != (offsets + sizes)[:-1]
        cuts = np.flatnonzero(has_gap_after | (np.diff(offsets // CHECK_BYTES) != 0)) + 1
        ranges = []
        for first, stop in pairwise([0, *cuts.tolist(), len(batches)]):
            crc = combined(zip(sizes[first:stop].tolist(), crcs[first:stop].tolist(), strict=True))
            ranges.append(RangeChecksum(int(offsets[first]), int(sizes[first:stop].sum()), crc))

        values = ArrayRange(array, int(self._starts[batches[0], array]), int(self._starts[batches[-1] + 1, array]))
        value_bytes = (values.stop - values.start) * self._backing_arrays[array].dtype.itemsize
        is_whole = entries["is_in_place"][0] and not has_gap_after.any() and value_bytes == sizes.sum()
        if is_whole and self._verify_all:  # it may go on past its last batch
            is_whole = path.stat().st_size == offsets[-1] + sizes[-1]
        layout.add_part(path, ranges, values, bool(is_whole))
