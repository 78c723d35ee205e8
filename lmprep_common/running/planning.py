"""Shares the segments among ranks, from file names and sizes alone, and turns a rank's share into tasks."""

import heapq
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from lmprep_common.reading.batches import Batch, ReadOptions
from lmprep_common.reading.inputs import InputFile
from lmprep_common.reading.segments import expected_text_bytes, read_segment, segment_count, segment_text_bytes

_FILE_COST_BYTES = 1 << 14  # opening a file takes about as long as tokenizing this much
_SPANS_PER_RANK = 32


class Span(NamedTuple):
    input: int
    segments: range  # counted within the file


class Task(NamedTuple):
    """A segment for a worker to read, leaving out the batches in `done`; or one batch of it, already read."""

    input: int
    segment: int
    done: frozenset[int] = frozenset()
    batch: tuple[int, Batch] | None = None


class Plan:
    def __init__(self, inputs: list[InputFile], options: ReadOptions) -> None:
        self.inputs, self.options = inputs, options
        self._counts = [segment_count(file, options.batch_bytes) for file in inputs]
        # Across the job, segments are numbered in input order.
        self.first_segments = [0, *accumulate(self._counts)]
        self.segment_count = self.first_segments[-1]

    def share(self, rank: int | None, world_size: int) -> list[Span]:
        """Largest first, each span goes to the rank with the least work so far."""
        if rank is None:
            return [Span(number, range(count)) for number, count in enumerate(self._counts)]
        span_bytes = sum(map(expected_text_bytes, self.inputs)) / (world_size * _SPANS_PER_RANK)
        spans = []
        for number, count in enumerate(self._counts):
            weight = self.weight(number)
            step = max(1, int(span_bytes / weight))
            spans += [
                (-weight * min(step, count - at), number, at, min(at + step, count)) for at in range(0, count, step)
            ]
        loads = [(0.0, owner) for owner in range(world_size)]
        mine = []
        for negative_weight, number, start, stop in sorted(spans):
            load, owner = loads[0]
            heapq.heapreplace(loads, (load - negative_weight, owner))
            if owner == rank:
                mine.append((number, start, stop))
        return [Span(number, range(start, stop)) for number, start, stop in sorted(mine)]

    def weight(self, input: int) -> float:
        """The work expected in one segment of an input."""
        return (expected_text_bytes(self.inputs[input]) + _FILE_COST_BYTES) / self._counts[input]

    def tasks(self, pending: list[Task], workers: int) -> Iterator[Task]:
        """A worker reads its own segment, unless the others would run out of work meanwhile: then all are fed."""
        remaining = sum(self.weight(task.input) for task in pending)
        for task in pending:
            size = segment_text_bytes(self.inputs[task.input], task.segment, self.options.batch_bytes)
            if workers > 1 and size > max(remaining / workers, 2 * self.options.batch_bytes):
                yield from (Task(task.input, task.segment, batch=batch) for batch in self.batches(task))
            else:
                yield task
            remaining -= self.weight(task.input)

    def batches(self, task: Task) -> Iterator[tuple[int, Batch]]:
        if task.batch:
            yield task.batch
            return
        for number, batch in enumerate(read_segment(self.inputs[task.input], task.segment, self.options)):
            if number not in task.done:
                yield number, batch
