"""A job that reads text: each rank's share of the batches."""

import dataclasses
import logging
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from lmprep_common import UserError
from lmprep_common.formats.format import Format
from lmprep_common.messages import counted, format_bytes
from lmprep_common.reading.docs import Docs
from lmprep_common.run.batch_writer import Homes, Store
from lmprep_common.run.estimate import Effort, Estimate
from lmprep_common.run.job import Job, Run
from lmprep_common.run.layout import Layout
from lmprep_common.run.ledger import Parts, complete_segments
from lmprep_common.run.pool import Report, run_tasks
from lmprep_common.run.progress import Progress
from lmprep_common.run.results import Results
from lmprep_common.run.sampling import estimate_from_sample
from lmprep_common.run.work_plan import Span, Task, WorkPlan
from lmprep_common.settings import RunSettings
from lmprep_common.steps.pipeline import Pipeline, Reading
from lmprep_common.storage import manifest as manifests
from lmprep_common.storage.disk_array import DiskArray
from lmprep_common.storage.manifest import Manifest, TokenizerFacts

log = logging.getLogger(__name__)

_COPY_BYTES_A_SECOND = 200e6  # a cautious rate for one task, to bound the wait for other ranks
_FEW_LEDGERS = 8
_LEAST_PART_BYTES, _MOST_PART_BYTES = 4 << 20, 1 << 30
_HIGH_UNKNOWN_SHARE = 0.02


class TextJob(Job):
    """Every batch of `reading` goes through `steps`, in a worker. Then `format` lays out the files."""

    left_out: Collection[int] = ()  # inputs that need no reading

    def __init__(self, reading: Reading, steps: Sequence[Callable[[Docs], Docs]], format: Format) -> None:
        self.pipeline, self.inputs, self.format = Pipeline(reading, steps), reading.inputs, format
        tokenizer, encoder = self.pipeline.tokenizer, self.pipeline.encoder
        self.dtype = format.checked_dtype(*((tokenizer.vocab_size, tokenizer.max_id) if tokenizer else (0, 0)))
        if not tokenizer and format.holds_tokens:
            raise UserError(f"Give lm.encode_with the tokenizer, whose size decides the dtype of {format.name}.")
        if encoder.has_mask and not format.mask_bytes:
            raise UserError(f"format={format.name} cannot hold a loss mask.")
        assert encoder.markers
        self.markers = format.stored_markers(encoder.markers)
        self.dtypes = [self.dtype, *[np.dtype(np.uint8)] * encoder.has_mask] * len(reading.options.keys)

    def patterns(self) -> list[str]:
        return [pattern for key in self.pipeline.options.keys for pattern in self.format.patterns(key)]

    def describe(self, manifest: Manifest, folder: Path) -> None:
        from importlib.metadata import version

        steps, tokenizer = self.pipeline.steps, self.pipeline.tokenizer
        libraries = [*(name for step in steps for name in step.libraries), *([tokenizer.library] if tokenizer else [])]
        manifest.versions = {library: version(library) for library in libraries}
        for step in steps:
            manifest.versions |= step.versions
            manifest.tracked |= step.tracked
        manifest.tokenizer = TokenizerFacts(**tokenizer.describe()) if tokenizer else None
        manifest.markers = self.markers

    def estimate(self, settings: RunSettings, effort: Effort) -> Estimate:
        return estimate_from_sample(self.pipeline, self.dtype, self.format, settings, effort)

    def do_share(self, run: Run) -> bool:
        """A rank reads other ranks' ledgers only if they may hold some of its work, or all of the rest."""
        plan, parts = self._plan(run)
        shares = plan.shares(run.world_size, self.format.unit, self.left_out)
        own, world = f"{run.world_size}-{run.rank}", f"{run.world_size}-"
        ledgers = [name for name in parts.ledgers() if name.startswith(f"{own}.") or not name.startswith(world)]
        self._do(run, plan, parts, shares[run.rank], parts.committed(ledgers))
        run.claims.mark(f"{own}.finished")
        others = [f"{world}{rank}" for rank, share in enumerate(shares) if share]

        def unfinished() -> list[str]:
            names = set(run.claims.names())
            return [rank for rank in others if f"{rank}.finished" not in names]

        if not (left := unfinished()):
            return True
        ledgers = parts.ledgers()
        if len(ledgers) <= _FEW_LEDGERS or not all(name.startswith(world) for name in ledgers):
            everything = plan.shares(1, left_out=self.left_out)[0]
            if not self._pending(plan, everything, parts.committed(ledgers))[0]:
                return True
        # The end of the job goes quicker with this rank, so it waits, but no longer than that would take alone.
        own_bytes = int(parts.committed(name for name in ledgers if name.startswith(f"{own}."))["sizes"].sum())
        deadline = time.monotonic() + own_bytes * len(others) / _COPY_BYTES_A_SECOND

        def has_waited_enough() -> bool:
            return time.monotonic() > deadline or left[0] not in unfinished()

        while left and time.monotonic() < deadline and {f"{rank}.live" for rank in left} <= set(run.claims.names()):
            if not run.claims.wait_while_alive(f"{left[0]}.live", has_waited_enough):
                break
            left = unfinished()
        if left := unfinished():
            log.info("Rank %d is done. Still to finish: %s.", run.rank, counted(len(left), "other rank"))
        return not left

    def lay_out(self, run: Run, layout: Layout) -> None:
        """Every rank is done, so whatever is missing now was lost, and is done here."""
        plan, parts = self._plan(run)
        entries = parts.committed(parts.ledgers(), run.verify_all)
        everything = plan.shares(1, left_out=self.left_out)[0]
        if again := self._do(run, plan, parts, everything, entries):
            entries = np.concatenate([entries, np.array(again, parts.entry_type)])
            entries = entries[np.lexsort((entries["batch"], entries["segment"]))]
        layout.state = entries = entries[~np.isin(entries["input"], list(self.left_out))]
        layout.roots = self.roots(run, entries)
        self.results(parts, entries, layout).lay_out(self.format, run.verify_all)

    def results(self, parts: Parts, entries: np.ndarray, layout: Layout) -> Results:
        return Results(self.pipeline, parts, entries, layout)

    def roots(self, run: Run, state: np.ndarray) -> list[DiskArray]:
        parts = self._parts(run)
        return [parts.array(state, array, dtype) for array, dtype in enumerate(self.dtypes)]

    def remarks(self, manifest: Manifest, folder: Path, settings: RunSettings) -> list[str]:
        def total(name: str) -> int:
            return sum(getattr(stream.counts, name) for stream in manifest.streams)

        warnings = []
        if bad_records := total("bad_records"):
            if not self.pipeline.options.skip_bad:
                raise UserError(f"{folder} is finished, but was made with on_bad_record=skip and left bad records out.")
            listing = folder / manifests.prefixed(self.format.prefix, manifests.BAD_RECORDS)
            warnings.append(f"left out {counted(bad_records, 'bad record')}. See {listing}.")
        if replaced := total("surrogates_replaced"):
            warnings.append(f"{counted(replaced, 'lone surrogate')} became U+FFFD.")
        if matches := total("special_tokens_in_text"):
            times, advice = counted(matches, "time"), "" if self.pipeline.encoder.has_mask else " See special_tokens."
            warnings.append(f"text that spells a special token became that token {times}.{advice}")
        if (share := total("unknown_tokens") / total("tokens")) > _HIGH_UNKNOWN_SHARE:
            warnings.append(f"{share:.0%} of the tokens are unknown. Does this tokenizer cover the language?")
        for step in self.pipeline.steps:
            warnings += step.warnings(manifest)
        return [f"warning: {warning}" for warning in warnings]

    def _plan(self, run: Run) -> tuple[WorkPlan, Parts]:
        options, first = self.pipeline.options, run.output.started_with("batch_bytes")
        if isinstance(first, int) and first >= 1024 and first != options.batch_bytes:
            log.info("Keeping batch_bytes=%d, with which this job was started.", first)
            options = self.pipeline.options = dataclasses.replace(options, batch_bytes=first)
        return WorkPlan(self.inputs, options), self._parts(run)

    def _parts(self, run: Run) -> Parts:
        options = self.pipeline.options
        return Parts(run.output.work / "parts", (len(options.keys), len(self.dtypes)), options.batch_bytes)

    def _do(
        self, run: Run, plan: WorkPlan, parts: Parts, share: list[Span], entries: np.ndarray
    ) -> list[tuple[Any, ...]]:
        """Does what `entries` lack of the share, and returns its entries."""
        pending, total_bytes, done_bytes = self._pending(plan, share, entries)
        if not pending:
            return []
        own, work_bytes = f"{run.world_size}-{run.rank}", sum(plan.weight(task.input) for task in pending)
        run.claims.mark(f"{own}.finished", False)
        run.claims.mark(f"{own}.live")
        workers = run.workers
        if run.settings.workers is None:  # a small job does not fork for every core of a large machine
            workers = min(workers, len(pending) + int(work_bytes // plan.options.batch_bytes))
        self._announce(pending, workers, total_bytes, done_bytes)
        header = self.format.header_bytes(self.dtype) if self.format.unit else 0
        homes = Homes([header, *[0] * self.pipeline.encoder.has_mask] * len(plan.options.keys), self.format.unit)
        part_bytes = min(_MOST_PART_BYTES, max(_LEAST_PART_BYTES, int(work_bytes) // (32 * max(1, workers))))

        @contextmanager
        def session(report: Report) -> Iterator[Callable[[Task], None]]:
            def do(task: Task) -> None:
                for number, batch in plan.batches(task):
                    result = self.pipeline.process(self.inputs[task.input], task.segment, batch, self.dtype)
                    if not (run.rank or task.turn or number):
                        self.pipeline.advise(result)
                    store.put(task, plan.first_segments[task.input] + task.segment, number, batch, result)

            with Store(parts, homes, part_bytes, report) as store:
                yield do

        progress = Progress(total_bytes, done_bytes, run.settings.shared("log_interval"))
        done: list[tuple[Any, ...]] = []
        beaten_at = time.monotonic()

        def receive(result: tuple[list[tuple[Any, ...]], Counter[str]] | None) -> None:
            nonlocal beaten_at
            if result:
                parts.commit(result[0], own)
                done.extend(result[0])
            progress.update(result[1] if result else None)
            if time.monotonic() - beaten_at > 1:
                run.claims.mark(f"{own}.live")
                beaten_at = time.monotonic()

        with closing(progress), closing(homes):
            run_tasks(
                session, plan.tasks(plan.with_homes(pending, self.format.unit, workers), workers), workers, receive
            )
        run.text_bytes += progress.totals["text_bytes"]
        return done

    def _announce(self, pending: list[Task], workers: int, total_bytes: int, done_bytes: int) -> None:
        resumed = f"; resuming with {format_bytes(done_bytes)} done" if done_bytes else ""
        files = counted(len({task.input for task in pending}), "file")
        log.info("Reading %s in %s with %s%s.", format_bytes(total_bytes), files, counted(workers, "worker"), resumed)
        if tokenizer := self.pipeline.tokenizer:
            after = ", ".join(f"{tokenizer.id_to_token(marker)} ({marker})" for marker in self.markers.after)
            log.info("Tokenizer %s; after each document: %s.", tokenizer.name, after or "nothing")

    @staticmethod
    def _pending(plan: WorkPlan, share: list[Span], entries: np.ndarray) -> tuple[list[Task], int, int]:
        """The share's unfinished segments, its bytes, and how many of those are done."""
        complete = complete_segments(entries, plan.segment_count)
        bounds = np.searchsorted(entries["segment"], np.arange(plan.segment_count + 1))
        stored = np.concatenate([[0], np.cumsum(entries["stored_bytes"])])
        pending = []
        total = done = 0
        for input, segments in share:
            first, end = plan.first_segments[input : input + 2]
            total += plan.inputs[input].size * len(segments) // (end - first)
            done += int(stored[bounds[first + segments.stop]] - stored[bounds[first + segments.start]])
            for segment in np.flatnonzero(~complete[first + segments.start : first + segments.stop]) + segments.start:
                batches = entries["batch"][bounds[first + segment] : bounds[first + segment + 1]].tolist()
                pending.append(Task(input, int(segment), frozenset(batches)) if batches else Task(input, int(segment)))
        return pending, total, done
