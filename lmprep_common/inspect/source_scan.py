"""Reads source files again on all workers: first for their digests, and then for the texts of a few lines."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from lmprep_common.reading.batches import ReadOptions
from lmprep_common.reading.digest import BatchDigest, SourceDigest
from lmprep_common.reading.files import InputFile
from lmprep_common.reading.records import ParsedBatch
from lmprep_common.run.pool import run_tasks, yielding
from lmprep_common.run.work_plan import Task, WorkPlan
from lmprep_common.storage.manifest import Recipe


class Line(NamedTuple):
    """A line of one of a scan's files."""

    file: int
    line: int


class _ScannedBatch(NamedTuple):
    """These sort in the order of the files' contents."""

    file: int
    segment: int
    number: int  # within its segment
    digest: BatchDigest
    line_count: int


class SourceScan:
    """One pass over files that were read by one recipe. It notes where each batch's lines start."""

    def __init__(self, files: list[InputFile], recipe: Recipe, workers: int) -> None:
        self._plan = WorkPlan(files, ReadOptions.from_stored(recipe.reading))
        self._key = recipe.key
        self._workers = workers
        self._batches = sorted(self._scan())
        self._starts = []  # for each batch, the last line before it
        digests = [SourceDigest() for _ in files]
        for batch in self._batches:
            self._starts.append(Line(batch.file, digests[batch.file].lines))
            digests[batch.file].add(batch.digest, batch.line_count)
        self.digests = [f"{digest.value:016x}" for digest in digests]

    def texts_at(self, lines: Iterable[Line]) -> dict[Line, str]:
        """Gives the text of each of these lines that has one. Only the batches that hold them are parsed again."""
        # By file and segment, then by the batch's number: the lines before that batch, and those wanted of it.
        wanted: dict[tuple[int, int], dict[int, tuple[int, list[int]]]] = defaultdict(dict)
        for line in lines:
            position = bisect_left(self._starts, line) - 1
            if position >= 0 and self._batches[position].file == line.file:
                batch = self._batches[position]
                before = self._starts[position].line
                wanted[batch.file, batch.segment].setdefault(batch.number, (before, []))[1].append(line.line)

        def work(task: Task) -> Iterator[tuple[Line, str]]:
            batches = wanted[task.input, task.segment]
            for number, batch, _ in self._plan.read(task):
                if number in batches:
                    before, lines_in_file = batches[number]
                    docs = ParsedBatch(batch, self._plan.options).select(self._key)
                    found = docs.lines.astype(np.int64) + before
                    for index in np.flatnonzero(np.isin(found, lines_in_file)).tolist():
                        yield Line(task.input, int(found[index])), docs.texts[index]
                if number == max(batches):
                    return

        texts: dict[Line, str] = {}

        def receive(result: tuple[Line, str] | None) -> None:
            if result:
                line, text = result
                texts[line] = text

        tasks = [Task(input=file, segment=segment) for file, segment in wanted]
        run_tasks(yielding(work), tasks, min(self._workers, len(tasks)), receive)
        return texts

    def _scan(self) -> list[_ScannedBatch]:
        def work(task: Task) -> Iterator[_ScannedBatch]:
            for number, batch, _ in self._plan.read(task):
                parsed = ParsedBatch(batch, self._plan.options)
                digest = parsed.select(self._key, as_utf8=True).as_read.digest()
                yield _ScannedBatch(task.input, task.segment, number, digest, parsed.line_count)

        batches = []

        def receive(result: _ScannedBatch | None) -> None:
            if result:
                batches.append(result)

        tasks = self._plan.tasks(self._plan.all_tasks(), self._workers)
        run_tasks(yielding(work), tasks, self._workers, receive)
        return batches
