"""Shares the input among ranks, from file names and sizes alone, and turns a rank's share into tasks.

A *segment* is the smallest part of an input that can be read alone: a range of a plain file, some row groups of a
table, or all of a compressed file. It gives one or more batches.
"""

import heapq
import itertools
from collections import Counter
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lmprep_common.formats.file_layout import FileUnit
from lmprep_common.reading.batches import Batch, ReadOptions
from lmprep_common.reading.files import InputFile, read_ahead
from lmprep_common.reading.segments import expected_text_bytes, read_segment, segment_count, segment_text_bytes
from lmprep_common.run.ledger import complete_segments

HELD_BATCHES = 16  # that a worker may keep in memory until it knows where they go
_FILE_COST_BYTES = 1 << 14  # opening a file takes about as long as tokenizing this much
_RANGES_PER_RANK = 32
# How many workers one unpacking process keeps busy, by compression. None is Parquet's own.
_WORKERS_FED = {"zst": 4, "gz": 3, None: 4}
_WORKERS_FED_OTHERWISE = 2


class SegmentRange(NamedTuple):
    input: int
    segments: range  # counted within the file


class NumberedBatch(NamedTuple):
    number: int  # within its segment
    batch: Batch
    stored: range  # the bytes of the input file that it stands for


class Task(NamedTuple):
    """A segment for a worker to read, leaving out the batches in `done`; or one batch of it, already read."""

    input: int
    segment: int
    done: frozenset[int] = frozenset()
    batch: NumberedBatch | None = None
    in_place_file: int | None = None  # the file in which its tokens will stay, if they are written in place
    task_index: int = 0  # counts the tasks of a run
    first_task_of_file: int = 0  # the index of the first task with the same `in_place_file`


@dataclass(kw_only=True)
class PendingWork:
    """What is left of a share. The sizes count bytes of the input files."""

    tasks: list[Task]
    total_bytes: int = 0
    done_bytes: int = 0


class WorkPlan:
    """The inputs whose numbers are in `skipped` are in nobody's share."""

    def __init__(self, inputs: list[InputFile], options: ReadOptions, skipped: Container[int] = ()) -> None:
        self.inputs = inputs
        self.options = options
        self._segment_counts = [segment_count(file, options.batch_bytes) for file in inputs]
        self.to_read = [input for input in range(len(inputs)) if input not in skipped]
        # Across the job, segments are numbered in input order.
        self.first_segments = [0, *itertools.accumulate(self._segment_counts)]
        self.segment_count = self.first_segments[-1]

    def weight(self, input: int) -> float:
        """The work expected in one segment of an input."""
        return (expected_text_bytes(self.inputs[input]) + _FILE_COST_BYTES) / self._segment_counts[input]

    def everything(self) -> list[SegmentRange]:
        """The share of a job's only rank."""
        return [SegmentRange(input, range(self._segment_counts[input])) for input in self.to_read]

    def all_tasks(self) -> list[Task]:
        return _tasks_of(self.everything())

    def shares(self, world_size: int, unit: FileUnit | None = None) -> list[list[SegmentRange]]:
        """The share of each rank. Largest first, each range goes to the rank with the least work so far."""
        if world_size == 1:
            return [self.everything()]
        ranges = sorted(self._ranges_to_share(world_size, unit), key=self._weight_of_range, reverse=True)
        loads = [(0.0, rank) for rank in range(world_size)]
        shares: list[list[SegmentRange]] = [[] for _ in range(world_size)]
        for each in ranges:
            load, rank = loads[0]
            heapq.heapreplace(loads, (load + self._weight_of_range(each), rank))
            shares[rank].append(each)
        for share in shares:
            share.sort(key=lambda each: (each.input, each.segments.start))
        return shares

    def pending(self, share: list[SegmentRange], entries: np.ndarray) -> PendingWork:
        """What the ledger's `entries`, which are in input order, lack of a share."""
        is_complete = complete_segments(entries, self.segment_count)
        first_entries = np.searchsorted(entries["segment"], np.arange(self.segment_count + 1))  # of each segment
        bytes_before = np.append(0, np.cumsum(entries["stored_bytes"]))[first_entries]
        work = PendingWork(tasks=[])
        for input, segments in share:
            start = self.first_segments[input] + segments.start
            stop = self.first_segments[input] + segments.stop
            work.total_bytes += self.inputs[input].size * len(segments) // self._segment_counts[input]
            work.done_bytes += int(bytes_before[stop] - bytes_before[start])
            for segment in (start + np.flatnonzero(~is_complete[start:stop])).tolist():
                task = Task(input, segment - self.first_segments[input])
                done = entries["batch"][first_entries[segment] : first_entries[segment + 1]].tolist()
                # The others share one empty set: there may be millions.
                work.tasks.append(task._replace(done=frozenset(done)) if done else task)
        return work

    def assign_in_place(self, pending: list[Task], unit: FileUnit | None, workers: int) -> list[Task]:
        """Sets `in_place_file` for each output file that `pending` holds from its first batch to its last."""
        if unit is None:
            return pending
        fresh = Counter(task.input for task in pending if not task.done)
        if unit is FileUnit.JOB:
            if fresh.total() == self.segment_count and self._can_feed_in_order(workers):
                return [task._replace(in_place_file=0) for task in pending]
            return pending
        whole = {input for input, count in fresh.items() if count == self._segment_counts[input]}
        return [task._replace(in_place_file=task.input) if task.input in whole else task for task in pending]

    def is_in_place(self, world_size: int, unit: FileUnit | None, workers: int) -> bool:
        """Whether a job that is never interrupted copies nothing."""
        for share in self.shares(world_size, unit):
            if any(task.in_place_file is None for task in self.assign_in_place(_tasks_of(share), unit, workers)):
                return False
        return True

    def tasks(self, pending: list[Task], workers: int) -> Iterator[Task]:
        """The tasks to hand out, with their indexes set."""
        first_task_of_file: dict[int | None, int] = {}
        for index, task in enumerate(self._split_for_feeding(pending, workers)):
            first = first_task_of_file.setdefault(task.in_place_file, index)
            yield task._replace(task_index=index, first_task_of_file=first)

    def read(self, task: Task) -> Iterator[NumberedBatch]:
        if task.batch:
            yield task.batch
            return
        file = self.inputs[task.input]
        stored = self._stored_range(task)
        start = stored.start
        for number, batch in enumerate(read_segment(file, task.segment, self.options)):
            stop = stored.stop if batch.last else min(stored.stop, start + batch.stored_bytes)
            if number not in task.done:
                yield NumberedBatch(number, batch, stored=range(start, stop))
            start = stop

    def _stored_range(self, task: Task) -> range:
        """The bytes of its file that a task's segment stands for. Its records lie there, or near there."""
        size = self.inputs[task.input].size
        segments = self._segment_counts[task.input]
        return range(size * task.segment // segments, size * (task.segment + 1) // segments)

    def _weight_of_range(self, each: SegmentRange) -> float:
        return self.weight(each.input) * len(each.segments)

    def _ranges_to_share(self, world_size: int, unit: FileUnit | None) -> Iterator[SegmentRange]:
        """If each input gives a file, a rank takes whole inputs, but for one that would give it twice its share."""
        everything = self.everything()
        fair_weight = sum(map(self._weight_of_range, everything)) / world_size
        for whole in everything:
            if unit is FileUnit.INPUT and self._weight_of_range(whole) <= 2 * fair_weight:
                yield whole
                continue
            step = max(1, int(fair_weight / _RANGES_PER_RANK / self.weight(whole.input)))
            for start in whole.segments[::step]:
                yield SegmentRange(whole.input, whole.segments[start : start + step])

    def _can_feed_in_order(self, workers: int) -> bool:
        """To keep the order, one process unpacks each large file in turn. Too many workers would wait for it."""
        packed = [file for file in self.inputs if file.compression or file.format == "parquet"]
        large = [file for file in packed if expected_text_bytes(file) > HELD_BATCHES * self.options.batch_bytes]
        if len(large) < 2:
            return True
        return all(workers <= _WORKERS_FED.get(file.compression, _WORKERS_FED_OTHERWISE) for file in large)

    def _split_for_feeding(self, pending: list[Task], workers: int) -> Iterator[Task]:
        """A worker reads its own segment. If the others would wait for it, it is read here, and all are fed."""
        batch_bytes = self.options.batch_bytes
        remaining = sum(self.weight(task.input) for task in pending)
        tasks_in_file = Counter(task.in_place_file for task in pending)
        for task in pending:
            most_bytes = max(remaining / max(1, workers), 2 * batch_bytes)
            if task.in_place_file is not None and tasks_in_file[task.in_place_file] > 1:
                most_bytes = min(most_bytes, HELD_BATCHES * batch_bytes)  # later tasks wait to learn its size
            if workers > 1 and segment_text_bytes(self.inputs[task.input], task.segment, batch_bytes) > most_bytes:
                for batch in self.read(task):
                    yield task._replace(batch=batch)
            else:
                # Tasks are handed out a few before their turn, which is time enough for the disk.
                read_ahead(self.inputs[task.input], self._stored_range(task)[: 2 * batch_bytes])
                yield task
            remaining -= self.weight(task.input)


def _tasks_of(share: Iterable[SegmentRange]) -> list[Task]:
    tasks: list[Task] = []
    for input, segments in share:
        tasks += [Task(input, segment) for segment in segments]
    return tasks
