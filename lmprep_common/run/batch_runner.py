"""One rank's reading and encoding of batches, on its workers."""

import functools
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

import numpy as np

from lmprep_common.formats.file_layout import FileLayout, FileUnit
from lmprep_common.messages import counted, format_bytes
from lmprep_common.run.batch_writer import BatchWriter, OffsetTable, Synced
from lmprep_common.run.input_checksums import checksum_of_batch
from lmprep_common.run.job import Run
from lmprep_common.run.ledger import Parts
from lmprep_common.run.liveness import heartbeat
from lmprep_common.run.pool import Report, run_tasks
from lmprep_common.run.progress import Progress
from lmprep_common.run.work_plan import PendingWork, SegmentRange, Task, WorkPlan
from lmprep_common.settings import JobSettings
from lmprep_common.steps.pipeline import Pipeline

log = logging.getLogger(__name__)

_COPY_BYTES_PER_SECOND = 200e6  # a cautious rate for one task, to bound the wait for other ranks
_FEW_LEDGERS = 8
_LEAST_PART_BYTES = 4 << 20
_MOST_PART_BYTES = 1 << 30
_PARTS_PER_WORKER = 32
_BEAT_SECONDS = 1.0


class BatchRunner:
    """A rank is known to the others as `WORLD_SIZE-RANK`. That starts the names of its ledgers and of its two marks."""

    def __init__(
        self,
        run: Run,
        plan: WorkPlan,
        parts: Parts,
        pipeline: Pipeline,
        format: FileLayout,
        dtype: np.dtype,
        announcement: str,
    ) -> None:
        self._run = run
        self._plan = plan
        self._parts = parts
        self._pipeline = pipeline
        self._format = format
        self._dtype = dtype
        self._announcement = announcement  # is logged if there is work to do
        self._world = f"{run.world_size}-"
        self._name = f"{self._world}{run.rank}"

    def do_share(self) -> bool:
        """Does this rank's batches. Returns False if the end of the job must be left to other ranks."""
        shares = self._plan.shares(self._run.world_size, self._format.unit)
        # Ranks of the same world size never do each other's batches, so their ledgers need not be read.
        ledgers = [name for name in self._parts.ledgers() if self._is_own(name) or not name.startswith(self._world)]
        self._do(shares[self._run.rank], self._parts.committed(ledgers))
        self._run.claims.mark(f"{self._name}.finished")

        ranks = [f"{self._world}{rank}" for rank, share in enumerate(shares) if share]
        if not self._unfinished(ranks) or self._is_all_in_ledgers():
            return True
        left = self._wait_for(ranks)
        if left:
            log.info("Rank %d is done. Still to finish: %s.", self._run.rank, counted(len(left), "other rank"))
        return not left

    def all_entries(self) -> np.ndarray:
        """Returns every batch of the job, in order. Every rank is done, so what is missing was lost, and is redone."""
        entries = self._parts.committed(self._parts.ledgers(), self._run.verify_all)
        redone = self._do(self._plan.everything(), entries)
        if redone:
            entries = np.concatenate([entries, *redone])
            entries = entries[np.lexsort((entries["batch"], entries["segment"]))]
        return entries[np.isin(entries["input"], self._plan.to_read)]

    # The other ranks.

    def _is_own(self, ledger: str) -> bool:
        return ledger.startswith(f"{self._name}.")

    def _unfinished(self, ranks: list[str]) -> list[str]:
        marks = set(self._run.claims.names())
        return [rank for rank in ranks if f"{rank}.finished" not in marks]

    def _is_all_in_ledgers(self) -> bool:
        """Runs with another world size may have done the rest. If every rank looked, reads would grow as a square."""
        ledgers = self._parts.ledgers()
        if len(ledgers) > _FEW_LEDGERS and all(name.startswith(self._world) for name in ledgers):
            return False
        return not self._plan.pending(self._plan.everything(), self._parts.committed(ledgers)).tasks

    def _wait_for(self, ranks: list[str]) -> list[str]:
        """Waits while all the unfinished ranks are running, and returns those that are unfinished then.

        The end of the job goes quicker with this rank, so it waits, but no longer than that end would take alone.
        """
        claims = self._run.claims
        own_bytes = int(self._parts.committed(filter(self._is_own, self._parts.ledgers()))["sizes"].sum())
        deadline = time.monotonic() + own_bytes * len(ranks) / _COPY_BYTES_PER_SECOND
        left = self._unfinished(ranks)

        def has_waited_enough() -> bool:
            return time.monotonic() > deadline or not self._unfinished(left[:1])

        while left and time.monotonic() < deadline:
            have_all_begun = {f"{rank}.live" for rank in left} <= set(claims.names())
            if not have_all_begun or not claims.wait_while_alive(f"{left[0]}.live", has_waited_enough):
                break
            left = self._unfinished(ranks)
        return self._unfinished(ranks)

    # This rank's batches.

    def _do(self, share: list[SegmentRange], entries: np.ndarray) -> list[np.ndarray]:
        """Does what `entries` lack of a share, and returns the new entries."""
        run = self._run
        plan = self._plan
        pending = plan.pending(share, entries)
        if not pending.tasks:
            return []
        run.claims.unmark(f"{self._name}.finished")
        mark_live = functools.partial(run.claims.mark, f"{self._name}.live")
        mark_live()
        work_bytes = int(sum(plan.weight(task.input) for task in pending.tasks))
        workers = run.workers
        if run.settings.workers is None:  # a small job does not fork for every core of a large machine
            workers = min(workers, len(pending.tasks) + work_bytes // plan.options.batch_bytes)
        self._announce(pending, workers)

        header_bytes = self._format.header_bytes(self._dtype) if self._format.unit else 0
        offsets = OffsetTable(self._parts.shape.for_each_array(header_bytes, 0), self._format.unit is FileUnit.MEMBER)
        part_bytes = work_bytes // (_PARTS_PER_WORKER * max(1, workers))
        part_bytes = min(_MOST_PART_BYTES, max(_LEAST_PART_BYTES, part_bytes))
        log_interval = run.settings.log_interval if isinstance(run.settings, JobSettings) else None
        counts_tokens = self._pipeline.tokenizer is not None
        progress = Progress(pending.total_bytes, pending.done_bytes, log_interval, counts_tokens)
        job_bytes = max(1, sum(file.size for file in plan.inputs))
        done = []

        @contextmanager
        def session(report: Report) -> Iterator[Callable[[Task], None]]:
            with BatchWriter(self._parts, offsets, part_bytes, report) as writer:
                yield lambda task: self._do_task(task, writer)

        def receive(synced: Synced | None) -> None:
            if synced:
                done.append(self._parts.commit(synced.entries, self._name))
                progress.totals.add(synced.totals)
                run.recorder.note_progress(progress.text_bytes_per_second(), progress.seconds_left())
                share_done = progress.totals.stored_bytes / job_bytes
                if 0 < share_done < 1:  # the layout checks the whole
                    self._pipeline.check_counts(progress.totals.counts, share_done)
            progress.show_if_due()

        tasks = plan.tasks(plan.assign_in_place(pending.tasks, self._format.unit, workers), workers)
        with closing(progress), closing(offsets), heartbeat(mark_live, _BEAT_SECONDS):
            run_tasks(session, tasks, workers, receive)
        run.text_bytes += progress.totals.counts.text_bytes
        return done

    def _do_task(self, task: Task, writer: BatchWriter) -> None:
        segment = self._plan.first_segments[task.input] + task.segment
        for read in self._plan.read(task):
            checksum = checksum_of_batch(read.batch, read.stored)
            encoded = self._pipeline.encode(read.batch, self._dtype)
            if self._run.rank == 0 and task.task_index == 0 and read.number == 0:
                self._pipeline.advise(encoded)
            writer.put(task, segment, read, checksum, encoded)

    def _announce(self, pending: PendingWork, workers: int) -> None:
        resumed = f"; resuming with {format_bytes(pending.done_bytes)} done" if pending.done_bytes else ""
        files = counted(len({task.input for task in pending.tasks}), "file")
        size = format_bytes(pending.total_bytes)
        log.info("Working on %s in %s with %s%s.", size, files, counted(workers, "worker"), resumed)
        if self._announcement:
            log.info("%s", self._announcement)
