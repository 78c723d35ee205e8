"""A worker's writing of its batches, in a thread, so that it tokenizes while the disk works.

A batch is appended to one of the worker's own part files, or else written *in place*: in the file and at the offset
where it will stay. That offset is known once the sizes of all earlier tasks of the same file are.
"""

import os
import queue
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from lmprep_common.run.input_checksums import RangeChecksum
from lmprep_common.run.ledger import Entry, Parts, notes_bytes
from lmprep_common.run.pool import Report
from lmprep_common.run.progress import Totals
from lmprep_common.run.work_plan import HELD_BATCHES, NumberedBatch, Task
from lmprep_common.steps.encoded_batch import EncodedBatch
from lmprep_common.storage.files import Writer, as_bytes, crc32, unnamed_file

_SYNC_SECONDS = 0.25
_POLL_SECONDS = 0.005


@dataclass
class Synced:
    """What a worker reports: batches whose bytes have reached the disk."""

    entries: list[Entry] = field(default_factory=list)
    totals: Totals = field(default_factory=Totals)


class OffsetTable:
    """The sizes of a run's tasks, in a file in memory that its workers share. It is made before they fork."""

    def __init__(self, header_bytes: list[int], has_file_for_each_member: bool) -> None:
        self.header_bytes = np.array(header_bytes, np.int64)  # for each array
        self.has_file_for_each_member = has_file_for_each_member
        self.first_part = secrets.randbits(63)  # the in-place files are numbered from here
        self._file = unnamed_file()
        self._record = np.dtype([("is_known", "<i8"), ("sizes", "<i8", (len(header_bytes),))])

    def announce(self, task_index: int, sizes: np.ndarray) -> None:
        start = task_index * self._record.itemsize
        os.pwrite(self._file.fileno(), sizes.tobytes(), start + self._record["is_known"].itemsize)
        os.pwrite(self._file.fileno(), b"\1", start)

    def total(self, tasks: range) -> np.ndarray | None:
        """Returns the bytes of these tasks in each array, or None until all are known."""
        if np.count_nonzero(self._read(tasks)["is_known"]) < len(tasks):
            return None
        return self._read(tasks)["sizes"].sum(0)  # read again, as the first read may have met half a write

    def close(self) -> None:
        self._file.close()

    def _read(self, tasks: range) -> np.ndarray:
        size = self._record.itemsize
        data = os.pread(self._file.fileno(), len(tasks) * size, tasks.start * size)
        return np.frombuffer(data, self._record, len(data) // size)


class _InPlace(NamedTuple):
    """Where a batch belongs."""

    file: int
    earlier_tasks: range  # of that file
    in_task: np.ndarray  # the bytes that its own task gave before it, in each array


class _Unwritten(NamedTuple):
    entry: Entry
    arrays: list[memoryview]
    notes: bytes
    totals: Totals
    in_place: _InPlace | None


class BatchWriter:
    """Takes one worker's batches, and reports a `Synced` several times a second."""

    def __init__(self, parts: Parts, offsets: OffsetTable, part_bytes: int, report: Report) -> None:
        self._shape = parts.shape
        self._offsets = offsets
        self._no_bytes = np.zeros_like(offsets.header_bytes)
        self._in_task = self._no_bytes  # the bytes that the task in hand has given so far
        self._thread = _WritingThread(parts, offsets, part_bytes, report)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._thread.is_abandoned = error_type is not None
        self._thread.waiting.put(None)
        self._thread.join()
        if self._thread.failure and error_type is None:
            raise self._thread.failure

    def put(self, task: Task, segment: int, read: NumberedBatch, checksum: RangeChecksum, batch: EncodedBatch) -> None:
        """Queues the `batch` that `read` gave. `segment` counts across the job, and `checksum` is of the input."""
        if self._thread.failure:
            raise self._thread.failure
        arrays = [as_bytes(array) for key in batch.keys for array in key.arrays]
        notes = notes_bytes(batch)
        entry = Entry(
            input=task.input,
            segment=segment,
            batch=read.number,
            last=read.batch.last,
            lines=batch.line_count,
            stored_bytes=read.batch.stored_bytes,
            input_offset=checksum.offset,
            input_size=checksum.size,
            input_crc=checksum.crc,
            documents=[key.counts.written for key in batch.meta.keys],
            sequences=[key.counts.sequences for key in batch.meta.keys],
            sizes=[len(array) for array in arrays],
            crcs=[crc32(array) for array in arrays],
            notes_size=len(notes),
            notes_crc=crc32(notes),
        )
        totals = Totals(stored_bytes=entry.stored_bytes)
        for key in batch.meta.keys:
            totals.counts.add(key.counts)
        in_place = self._place_of(task, read)
        self._in_task = self._in_task + np.array(entry.sizes)
        if entry.last or task.batch:
            self._end(task)  # before the queue can block, as other workers may be waiting for this
        self._thread.waiting.put(_Unwritten(entry, arrays, notes, totals, in_place))

    def _place_of(self, task: Task, read: NumberedBatch) -> _InPlace | None:
        if self._offsets.has_file_for_each_member and read.batch.is_shard:  # all of a file, which waits for no other
            return _InPlace(file=secrets.randbits(62), earlier_tasks=range(0), in_task=self._no_bytes)
        if task.in_place_file is None:
            return None
        return _InPlace(task.in_place_file, range(task.first_task_of_file, task.task_index), self._in_task)

    def _end(self, task: Task) -> None:
        if task.in_place_file is not None:
            self._offsets.announce(task.task_index, self._in_task)
        self._in_task = self._no_bytes


class _WritingThread(threading.Thread):
    """Writes what is put in `waiting`, up to a None. After a failure it only empties that queue."""

    def __init__(self, parts: Parts, offsets: OffsetTable, part_bytes: int, report: Report) -> None:
        super().__init__(daemon=True)
        self.waiting: queue.Queue[_Unwritten | None] = queue.Queue(HELD_BATCHES)
        self.failure: Exception | None = None
        self.is_abandoned = False  # the worker has failed, so sizes that are awaited may never come
        self._parts = parts
        self._offsets = offsets
        self._part_bytes = part_bytes
        self._report = report
        self._writer = Writer()
        self._unsynced = Synced()
        self._synced_at = time.monotonic()
        self._no_bytes = np.zeros_like(offsets.header_bytes)
        self._part = secrets.randbits(64)
        self._part_ends = self._no_bytes
        self._notes = secrets.randbits(64)
        self._notes_end = 0
        self._summed_tasks = range(0)
        self._summed_bytes = self._no_bytes

    def run(self) -> None:
        for batch in self._batches():
            try:
                if batch and not self.failure:
                    self._write(batch)
                self._sync_if_due()
            except Exception as error:
                self._fail(error)
        try:
            self._sync()
        except Exception as error:
            self._fail(error)

    def _batches(self) -> Iterator[_Unwritten | None]:
        """Yields None whenever no batch has come for a moment."""
        while True:
            try:
                batch = self.waiting.get(timeout=_SYNC_SECONDS)
            except queue.Empty:
                yield None
                continue
            if batch is None:
                return
            yield batch

    def _fail(self, error: Exception) -> None:
        self.failure = self.failure or error
        with suppress(OSError):  # on a full disk, what was written before is worth keeping
            self._sync()

    def _write(self, batch: _Unwritten) -> None:
        if batch.in_place is None:
            if self._part_ends.sum() > self._part_bytes:  # small parts can be removed sooner, as they are copied
                self._part = secrets.randbits(64)
                self._part_ends = self._no_bytes
            part = self._part
            offsets = self._part_ends
            self._part_ends = offsets + np.array(batch.entry.sizes)
        else:
            before = self._bytes_of(batch.in_place.earlier_tasks)
            if before is None:
                return
            part = self._offsets.first_part + batch.in_place.file
            offsets = self._offsets.header_bytes + before + batch.in_place.in_task
        for array, data in enumerate(batch.arrays):
            if data:
                self._writer.write(self._parts.path(part, array), int(offsets[array]), data)
        self._writer.write(self._parts.notes_path(self._notes), self._notes_end, batch.notes)
        entry = batch.entry._replace(
            part=part,
            is_in_place=batch.in_place is not None,
            offsets=offsets.tolist(),
            notes=self._notes,
            notes_offset=self._notes_end,
        )
        self._notes_end += len(batch.notes)
        self._unsynced.entries.append(entry)
        self._unsynced.totals.add(batch.totals)

    def _bytes_of(self, tasks: range) -> np.ndarray | None:
        """Waits for the sizes of these tasks, and returns their sum. None means that the job has failed meanwhile."""
        if self._summed_tasks.start != tasks.start or self._summed_tasks.stop > tasks.stop:
            self._summed_tasks = range(tasks.start, tasks.start)
            self._summed_bytes = self._no_bytes
        while (more := self._offsets.total(range(self._summed_tasks.stop, tasks.stop))) is None:
            if self.is_abandoned:
                return None
            self._sync_if_due()
            time.sleep(_POLL_SECONDS)
        self._summed_tasks = tasks
        self._summed_bytes = self._summed_bytes + more
        return self._summed_bytes

    def _sync_if_due(self) -> None:
        if time.monotonic() - self._synced_at > _SYNC_SECONDS:
            self._sync()

    def _sync(self) -> None:
        synced = self._unsynced
        self._unsynced = Synced()  # if the sync fails, these must never be reported
        self._writer.sync()
        self._synced_at = time.monotonic()
        if synced.entries:
            self._report(synced)
