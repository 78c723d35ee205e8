"""A worker's writing of its batches, in a thread, so that it tokenizes while the disk works.

A batch with a home is written where it will stay. Its place there is known once the sizes of all earlier tasks are.
"""

import os
import queue
import secrets
import threading
import time
from collections import Counter
from contextlib import suppress
from typing import Any, Self

import numpy as np

from lmprep_common.reading.batches import Batch
from lmprep_common.run.ledger import Parts, notes_bytes
from lmprep_common.run.pool import Report
from lmprep_common.run.work_plan import HELD_BATCHES, Task
from lmprep_common.steps.pipeline import BatchResult
from lmprep_common.storage.files import Writer, as_bytes, crc32, unnamed_file

_SYNC_SECONDS = 0.25


class Homes:
    """The sizes of a run's tasks, in a file in memory that its workers share. Made before they fork."""

    def __init__(self, header_bytes: list[int], unit: str | None) -> None:
        self.is_by_member = unit == "member"
        self.header_bytes = np.array(header_bytes, np.int64)  # for each array
        self.first_part = secrets.randbits(63)
        self._file = unnamed_file()
        self._record = np.dtype([("is_known", "<i8"), ("sizes", "<i8", (len(header_bytes),))])

    def announce(self, turn: int, sizes: np.ndarray) -> None:
        os.pwrite(self._file.fileno(), sizes.tobytes(), turn * self._record.itemsize + 8)
        os.pwrite(self._file.fileno(), b"\1", turn * self._record.itemsize)

    def total(self, turns: range) -> np.ndarray | None:
        """None until all are known. Read again then, since a size is written before its flag."""
        first = self._read(turns)
        return self._read(turns)["sizes"].sum(0) if np.count_nonzero(first["is_known"]) == len(turns) else None

    def _read(self, turns: range) -> np.ndarray:
        size = self._record.itemsize
        data = os.pread(self._file.fileno(), len(turns) * size, turns.start * size)
        return np.frombuffer(data, self._record, len(data) // size)

    def close(self) -> None:
        self._file.close()


class Store:
    """Reports ledger entries, with their totals, once their bytes are synced."""

    def __init__(self, parts: Parts, homes: Homes, part_bytes: int, report: Report) -> None:
        self._parts, self._homes, self._part_bytes, self._report = parts, homes, part_bytes, report
        self._nothing = np.zeros_like(homes.header_bytes)
        self._in_task = self._nothing  # the bytes that the task in hand has given so far
        self._waiting: queue.Queue[Any] = queue.Queue(HELD_BATCHES)
        self._thread = threading.Thread(target=self._write_all, daemon=True)
        self._failure: Exception | None = None
        self._is_abandoned = False
        # The rest is the thread's.
        self._writer, self._unsynced, self._totals = Writer(), list[tuple[Any, ...]](), Counter[str]()
        self._part, self._part_ends = secrets.randbits(64), self._nothing
        self._notes, self._notes_end = secrets.randbits(64), 0
        self._summed, self._sum = range(0), self._nothing

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, kind: Any, *_: Any) -> None:
        self._is_abandoned = kind is not None
        self._waiting.put(None)
        self._thread.join()
        if self._failure and kind is None:
            raise self._failure

    def put(self, task: Task, segment: int, number: int, batch: Batch, result: BatchResult) -> None:
        if self._failure:
            raise self._failure
        arrays = [as_bytes(array) for stream in result.streams for array in stream.arrays]
        sizes, crcs = np.array(list(map(len, arrays))), list(map(crc32, arrays))
        counts = [[getattr(tally.counts, name) for tally in result.notes.tallies] for name in ("written", "sequences")]
        head = task.input, segment, number, batch.last, result.line_count, batch.stored_bytes, *counts
        totals = Counter({name: result.total(name) for name in ("read", "text_bytes", "tokens")})
        totals["stored_bytes"] = batch.stored_bytes
        place = task._replace(batch=None), self._in_task
        if self._homes.is_by_member and batch.kind == "shard":  # all of a file, which waits for no other
            place = Task(0, 0, home=secrets.randbits(62)), self._nothing
        self._in_task = self._in_task + sizes
        if batch.last or task.batch:  # before the queue can block, as other workers may be waiting
            self._end(task)
        self._waiting.put((*place, head, arrays, sizes, crcs, notes_bytes(result), totals))

    def _end(self, task: Task) -> None:
        if task.home is not None:
            self._homes.announce(task.turn, self._in_task)
        self._in_task = self._nothing

    def _write_all(self) -> None:
        synced_at, item = time.monotonic(), ()
        while item is not None:
            try:
                item = self._waiting.get(timeout=_SYNC_SECONDS)
            except queue.Empty:
                item = ()
            try:
                if item and not self._failure:
                    self._write(*item)
                if item is None or time.monotonic() - synced_at > _SYNC_SECONDS:
                    self._sync()
                    synced_at = time.monotonic()
            except Exception as error:
                self._failure = self._failure or error
                with suppress(OSError):  # on a full disk, what was written before is worth keeping
                    self._sync()

    def _write(self, task: Task, in_task: np.ndarray, head: tuple[Any, ...], *batch: Any) -> None:
        arrays, sizes, crcs, notes, totals = batch
        if task.home is None:
            if self._part_ends.sum() > self._part_bytes:  # small parts can be removed sooner, as they are copied
                self._part, self._part_ends = secrets.randbits(64), self._nothing
            part, offsets = self._part, self._part_ends
            self._part_ends = offsets + sizes
        elif (before := self._before(task)) is None:
            return
        else:
            part, offsets = self._homes.first_part + task.home, self._homes.header_bytes + before + in_task
        for array, data in enumerate(arrays):
            if data:
                self._writer.write(self._parts.path(part, array), int(offsets[array]), data)
        self._writer.write(self._parts.notes_path(self._notes), self._notes_end, notes)
        tokens = part, task.home is not None, offsets.tolist(), sizes.tolist(), crcs
        self._unsynced.append((*head, *tokens, self._notes, self._notes_end, len(notes), crc32(notes), 0))
        self._notes_end += len(notes)
        self._totals.update(totals)

    def _before(self, task: Task) -> np.ndarray | None:
        """The bytes of the earlier tasks with the same home. None if the job has failed meanwhile."""
        if self._summed.start != task.first_turn or self._summed.stop > task.turn:
            self._summed, self._sum = range(task.first_turn, task.first_turn), self._nothing
        started = time.monotonic()
        while (more := self._homes.total(range(self._summed.stop, task.turn))) is None:
            if self._is_abandoned:
                return None
            if time.monotonic() - started > _SYNC_SECONDS:
                self._sync()
            time.sleep(0.005)
        self._summed, self._sum = range(task.first_turn, task.turn), self._sum + more
        return self._sum

    def _sync(self) -> None:
        entries, totals, self._unsynced, self._totals = self._unsynced, self._totals, [], Counter()
        self._writer.sync()
        if entries:
            self._report((entries, totals))
