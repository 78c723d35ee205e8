"""Shares the segments among ranks, from file names and sizes alone, and turns a rank's share into tasks."""

import heapq
import itertools
import math
from collections import Counter
from collections.abc import Container, Iterator
from typing import NamedTuple

from lmprep_common.reading.batches import Batch, ReadOptions
from lmprep_common.reading.inputs import InputFile
from lmprep_common.reading.segments import expected_text_bytes, read_segment, segment_count, segment_text_bytes

_FILE_COST_BYTES = 1 << 14  # opening a file takes about as long as tokenizing this much
_SPANS_PER_RANK = 32
HELD_BATCHES = 16  # that a worker may keep in memory until it knows where they go
_WORKERS_FED = {"zst": 4, "gz": 3, None: 4}  # by one process that unpacks; any other compression feeds two


class Span(NamedTuple):
    input: int
    segments: range  # counted within the file


class Task(NamedTuple):
    """A segment for a worker to read, leaving out the batches in `done`; or one batch of it, already read."""

    input: int
    segment: int
    done: frozenset[int] = frozenset()
    batch: tuple[int, Batch] | None = None
    home: int | None = None  # the file in which its tokens will stay, if they are written in place
    turn: int = 0  # counts the tasks of a run,
    first_turn: int = 0  # and this is the first with the same home


class WorkPlan:
    def __init__(self, inputs: list[InputFile], options: ReadOptions) -> None:
        self.inputs, self.options = inputs, options
        self._counts = [segment_count(file, options.batch_bytes) for file in inputs]
        # Across the job, segments are numbered in input order.
        self.first_segments = [0, *itertools.accumulate(self._counts)]
        self.segment_count = self.first_segments[-1]

    def shares(self, world_size: int, unit: str | None = None, left_out: Container[int] = ()) -> list[list[Span]]:
        """For each rank. Largest first, each span goes to the rank with the least work so far.

        If each input gives a file, a rank takes whole inputs, but for one that would give it twice its share.
        """
        counts = {number: count for number, count in enumerate(self._counts) if number not in left_out}
        if world_size == 1:
            return [[Span(number, range(count)) for number, count in counts.items()]]
        fair_bytes = sum(self.weight(number) * count for number, count in counts.items()) / world_size
        spans = []
        for number, count in counts.items():
            weight = self.weight(number)
            is_whole = unit == "input" and weight * count <= 2 * fair_bytes
            step = count if is_whole else max(1, int(fair_bytes / _SPANS_PER_RANK / weight))
            spans += [
                (-weight * min(step, count - at), number, at, min(at + step, count)) for at in range(0, count, step)
            ]
        loads = [(0.0, owner) for owner in range(world_size)]
        shares: list[list[Span]] = [[] for _ in loads]
        for negative_weight, number, start, stop in sorted(spans):
            load, owner = loads[0]
            heapq.heapreplace(loads, (load - negative_weight, owner))
            shares[owner].append(Span(number, range(start, stop)))
        return [sorted(share, key=lambda span: (span.input, span.segments.start)) for share in shares]

    def weight(self, input: int) -> float:
        """The work expected in one segment of an input."""
        return (expected_text_bytes(self.inputs[input]) + _FILE_COST_BYTES) / self._counts[input]

    def with_homes(self, pending: list[Task], unit: str | None, workers: int) -> list[Task]:
        """Gives a home to the tasks of each output file that `pending` holds from its first batch to its last."""
        fresh = Counter(task.input for task in pending if not task.done)
        if unit == "job":
            # To keep the order, one process unpacks each large file in turn. Too many workers would wait for it.
            large = [file for file in self.inputs if file.compression or file.format == "parquet"]
            large = [file for file in large if expected_text_bytes(file) > HELD_BATCHES * self.options.batch_bytes]
            is_fed = len(large) < 2 or all(workers <= _WORKERS_FED.get(file.compression, 2) for file in large)
            is_whole = is_fed and fresh.total() == self.segment_count
            return [task._replace(home=0) for task in pending] if is_whole else pending
        whole = {input for input, count in fresh.items() if unit and count == self._counts[input]}
        return [task._replace(home=task.input) if task.input in whole else task for task in pending]

    def is_in_place(self, world_size: int, unit: str | None, workers: int) -> bool:
        """Whether a job that is never interrupted copies nothing."""
        shares = (
            [Task(span.input, n) for span in share for n in span.segments] for share in self.shares(world_size, unit)
        )
        return all(task.home is not None for share in shares for task in self.with_homes(share, unit, workers))

    def tasks(self, pending: list[Task], workers: int) -> Iterator[Task]:
        """A worker reads its own segment, unless the others would wait for it meanwhile: then all are fed."""
        remaining, sharing = sum(self.weight(task.input) for task in pending), Counter(task.home for task in pending)
        turns, first_turns, batch_bytes = itertools.count(), dict[int | None, int](), self.options.batch_bytes
        for task in pending:
            size = segment_text_bytes(self.inputs[task.input], task.segment, batch_bytes)
            most = HELD_BATCHES * batch_bytes if task.home is not None and sharing[task.home] > 1 else math.inf
            is_fed = workers > 1 and size > min(most, max(remaining / workers, 2 * batch_bytes))
            for batch in self.batches(task) if is_fed else [None]:
                turn = next(turns)
                yield task._replace(batch=batch, turn=turn, first_turn=first_turns.setdefault(task.home, turn))
            remaining -= self.weight(task.input)

    def batches(self, task: Task) -> Iterator[tuple[int, Batch]]:
        if task.batch:
            yield task.batch
            return
        for number, batch in enumerate(read_segment(self.inputs[task.input], task.segment, self.options)):
            if number not in task.done:
                yield number, batch
