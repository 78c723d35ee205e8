"""Finished batches on disk, until they are assembled.

Each worker appends its batches to a part file of its own. Each run of a rank has a ledger, and enters a batch there
only after its bytes are synced. No file has two writers, so no lock is needed, and a batch done twice does no harm.
"""

import functools
import json
import os
import secrets
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from lmprep_common.formats.corpus import ROW, placed, with_columns
from lmprep_common.formats.disk_array import DiskArray, RawFile
from lmprep_common.reading.batches import Batch
from lmprep_common.running.job import BATCH_ROW, SEQUENCE_LENGTH, BatchResult, Job, JobCorpus

_ARRAYS_PER_KEY = 3


def entry_type(keys: int) -> np.dtype:
    """A ledger entry. `sizes` has the bytes of each array and then of the notes, which lie in a row at `offset`."""
    which = [("input", "<u4"), ("segment", "<i8"), ("batch", "<i4"), ("last", "?")]
    where = [("part", "<u8"), ("offset", "<i8"), ("sizes", "<i8", (keys * _ARRAYS_PER_KEY + 1,))]
    return np.dtype([*which, ("lines", "<u4"), ("stored_bytes", "<i8"), *where])


class Parts:
    def __init__(self, folder: Path, keys: int) -> None:
        self._folder, self.entry_type = folder, entry_type(keys)
        self._ledger = folder / f"{secrets.token_hex(8)}.ledger"
        self._own: tuple[int, Any] | None = None  # each worker makes its own after the fork
        self.file = functools.cache(lambda part: RawFile(self._path(part)))

    def _path(self, part: int) -> Path:
        return self._folder / f"{part:016x}.part"

    def append(self, input: int, segment: int, number: int, batch: Batch, result: BatchResult) -> tuple[Any, ...]:
        """In a worker. The entry that it returns is for `commit`."""
        if not self._own:
            part = secrets.randbits(64)
            self._own = part, os.open(self._path(part), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        part, descriptor = self._own
        pieces: list[Any] = [*(array.view(np.uint8) for array in result.arrays), json.dumps(result.notes).encode()]
        with open(descriptor, "wb", closefd=False) as file:
            offset = file.tell()
            file.writelines(pieces)
        sizes = [len(piece) for piece in pieces]
        return input, segment, number, batch.last, result.line_count, batch.stored_bytes, part, offset, sizes

    def commit(self, entries: list[tuple[Any, ...]]) -> None:
        if not entries:
            return
        records = np.array(entries, self.entry_type)
        entries.clear()  # never twice: a failed write may have left half an entry, after which none may follow
        for part in set(records["part"].tolist()):
            sync(self._path(part))
        with self._ledger.open("ab") as ledger:
            ledger.write(records.tobytes())
        sync(self._ledger)

    def close(self) -> None:
        if self._own:
            os.close(self._own[1])
            self._own = None

    def committed(self) -> np.ndarray:
        """Every rank's entries whose bytes are still there, in input order, each batch once."""
        found = [np.empty(0, self.entry_type)]
        for ledger in self._folder.glob("*.ledger"):
            data = ledger.read_bytes()
            found.append(np.frombuffer(data, self.entry_type, len(data) // self.entry_type.itemsize))
        entries = np.concatenate(found)
        del found
        parts, part_of_entry = np.unique(entries["part"], return_inverse=True)
        sizes = np.array([_size(self._path(part)) for part in parts.tolist()], np.int64)
        usable = np.flatnonzero(entries["offset"] + entries["sizes"].sum(1) <= sizes[part_of_entry])
        keys = entries["segment"][usable] << 31 | entries["batch"][usable]
        return entries[usable[np.unique(keys, return_index=True)[1]]]

    def refresh(self) -> None:
        """NFS caches a folder's listing until this node changes the folder. A stale one would hide another rank."""
        marker = self._ledger.with_suffix(".seen")
        marker.touch()
        marker.unlink()

    def notes(self, entry: Any) -> dict[str, Any]:
        start, size = int(entry["offset"] + entry["sizes"][:-1].sum()), int(entry["sizes"][-1])
        return json.loads(self.file(int(entry["part"])).read(np.dtype("u1"), start, size).tobytes())

    def array(self, entries: np.ndarray, number: int, dtype: np.dtype) -> DiskArray:
        """One of the batches' arrays, joined across `entries`."""
        parts, offsets = entries["part"], entries["offset"] + entries["sizes"][:, :number].sum(1)

        def read(piece: int, start: int, stop: int) -> np.ndarray:
            return self.file(int(parts[piece])).read(dtype, int(offsets[piece]) + start * dtype.itemsize, stop - start)

        return DiskArray(dtype, entries["sizes"][:, number] // dtype.itemsize, read)


def complete_segments(entries: np.ndarray, segment_count: int) -> np.ndarray:
    """For each segment, whether its last batch and all before it are among `entries`."""
    needed = np.full(segment_count, -1)
    last = entries[entries["last"]]
    needed[last["segment"]] = last["batch"] + 1
    return np.bincount(entries["segment"], minlength=segment_count) == needed


def corpus_of(job: Job, key: str, parts: Parts, entries: np.ndarray, scratch: Path) -> JobCorpus:
    """`entries` must hold all batches of the job, in order."""
    first_array = job.reading.keys.index(key) * _ARRAYS_PER_KEY
    bounds = np.searchsorted(entries["input"], np.arange(len(job.inputs) + 1))
    lines_before = np.cumsum(entries["lines"], dtype=np.uint64) - entries["lines"]
    lines_before -= lines_before[bounds[entries["input"]]]

    def select(numbers: np.ndarray) -> JobCorpus:
        chosen = entries[numbers]
        batch_rows = parts.array(chosen, first_array + 1, BATCH_ROW)
        ends = np.cumsum(chosen["sizes"][:, first_array + 1] // BATCH_ROW.itemsize)

        def rows() -> Iterator[np.ndarray]:
            for start in range(0, len(batch_rows), 1 << 16):
                block = with_columns(batch_rows.read(start, min(start + (1 << 16), len(batch_rows))), ROW)
                batch = np.searchsorted(ends, np.arange(start, start + len(block)), "right")
                block["source"] = chosen["input"][batch]
                block["line"] += lines_before[numbers[batch]]
                yield block

        def by_member() -> Iterator[tuple[str, JobCorpus]]:
            def origin(number: int) -> tuple[int, str]:
                return int(entries["input"][number]), parts.notes(entries[number])["member"]

            for (input, member), group in groupby(numbers.tolist(), origin):
                yield member or job.inputs[input].path, select(np.array(list(group)))

        return JobCorpus(
            tokens=parts.array(chosen, first_array, job.dtype),
            sequence_lengths=parts.array(chosen, first_array + 2, SEQUENCE_LENGTH),
            documents=len(batch_rows),
            rows=lambda: placed(rows()),
            scratch=scratch,
            key=key,
            of_inputs=of_inputs,
            by_member=by_member,
        )

    def of_inputs(inputs: Sequence[int]) -> JobCorpus:
        return select(np.concatenate([np.arange(bounds[number], bounds[number + 1]) for number in inputs]))

    return select(np.arange(len(entries)))


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _size(path: Path) -> int:
    try:
        with path.open("rb", buffering=0) as file:  # unlike stat, opening makes NFS ask the server
            return os.fstat(file.fileno()).st_size
    except FileNotFoundError:
        return -1
