"""Runs one rank of a job: its share of the batches and then, if no batch is missing, the assembly."""

import dataclasses
import functools
import logging
import math
import time
import unicodedata
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any

import numpy as np

from lmprep_common import UserError
from lmprep_common.formats import manifest as manifests
from lmprep_common.formats.manifest import Manifest
from lmprep_common.running.assembly import assemble
from lmprep_common.running.job import Job, process_batch
from lmprep_common.running.output import Output, Script, describe_job
from lmprep_common.running.parts import Parts, complete_segments
from lmprep_common.running.planning import Plan, Task
from lmprep_common.running.pool import results_of, usable_cpus
from lmprep_common.running.progress import Progress
from lmprep_common.running.results import NoTokens, write_results
from lmprep_common.settings import JobSettings
from lmprep_common.words import counted, megabytes

log = logging.getLogger(__name__)

_COMMIT_SECONDS = 0.5
_HIGH_UNKNOWN_SHARE = 0.02


def output_of(job: Job, settings: JobSettings, script: Script) -> Output:
    libraries = [
        *job.libraries,
        *["ftfy"] * job.clean.use_ftfy,
        *([job.tokenizer.library] if job.tokenizer else []),
    ]
    description = describe_job(script, settings.data_settings(), job.inputs, libraries)
    if job.clean.use_ftfy or job.clean.normalizer:
        description["versions"]["unicode"] = unicodedata.unidata_version
    description["tokenizer"] = job.tokenizer and job.tokenizer.describe()
    description["markers"] = {"before": job.markers.before, "after": job.markers.after}
    return Output(settings.output_dir, job.prefix, job.file_patterns, description, settings.overwrite)


def run_job(job: Job, settings: JobSettings, script: Script) -> None:
    started = time.monotonic()
    output = output_of(job, settings, script)
    if manifest := output.finished():
        output.clean_up()
        if not job.reading.skip_bad and any(stream["counts"]["bad_records"] for stream in manifest["streams"]):
            raise UserError(
                f"{output.folder} is finished, but was made with on_bad_record=skip and left bad records out."
            )
        log.info("This job is already finished.\n%s", manifests.summary(manifest, output.folder))
        return
    try:
        manifest, text_bytes = _run(job, settings, output)
    except NoTokens:
        output.clean_up()  # nothing is worth resuming, and it would block the corrected command
        raise
    except (OSError, UserError):
        if not (manifest := output.finished()):
            raise
        text_bytes = 0  # another task finished the job, and removed the work folder from under this one
    if manifest := manifest or output.finished():
        output.clean_up()
        seconds = time.monotonic() - started
        rate = f"{megabytes(text_bytes)} of text in {seconds:.1f} s, {text_bytes / 1e6 / seconds:.1f} MB/s"
        log.info("Finished. This run took %s.\n%s", rate, manifests.summary(manifest, output.folder))
        _warn(manifest, output)


def _run(job: Job, settings: JobSettings, output: Output) -> tuple[Manifest | None, int]:
    plan = Plan(job.inputs, job.reading)
    details = {"batch_bytes": job.reading.batch_bytes, "segments": plan.first_segments, "keys": job.reading.keys}
    batch_bytes = output.claim(**details)["batch_bytes"]
    if batch_bytes != job.reading.batch_bytes:
        log.info("Keeping batch_bytes=%d, with which this job was started.", batch_bytes)
        job = dataclasses.replace(job, reading=dataclasses.replace(job.reading, batch_bytes=batch_bytes))
        plan = Plan(job.inputs, job.reading)
    with closing(Parts(output.work / "parts", len(job.reading.keys))) as parts:
        totals = _do_share(job, settings, plan, parts)
    parts.refresh()
    entries = parts.committed()
    if missing := int(np.count_nonzero(~complete_segments(entries, plan.segment_count))):
        if settings.rank is None:
            raise UserError(f"Files vanished from {output.work} while the job ran. The same command redoes them.")
        log.info(
            "Rank %d is done. Other ranks have %d of %d segments to go.", settings.rank, missing, plan.segment_count
        )
        return None, 0
    build = functools.partial(write_results, job, parts, entries)
    if not (
        manifest := assemble(output, build, settings.rank or 0, 1 if settings.rank is None else settings.world_size)
    ):
        log.info("Rank %s is done. Another rank assembles the output.", settings.rank)
    return manifest, totals["text_bytes"]


def _do_share(job: Job, settings: JobSettings, plan: Plan, parts: Parts) -> Counter[str]:
    pending, total_bytes, done_bytes = _pending(plan, settings, parts.committed())
    if not pending:
        return Counter()
    workers = usable_cpus() if settings.workers is None else settings.workers
    if settings.workers is None:  # a small job does not fork for every core of a large machine
        workers = min(
            workers, len(pending) + int(sum(plan.weight(t.input) for t in pending) // job.reading.batch_bytes)
        )
    resumed = f"; resuming with {megabytes(done_bytes)} done" if done_bytes else ""
    files = counted(len({task.input for task in pending}), "file")
    log.info("Reading %s in %s with %s%s.", megabytes(total_bytes), files, counted(workers, "worker"), resumed)
    if job.tokenizer:
        after = ", ".join(f"{job.tokenizer.id_to_token(marker)} ({marker})" for marker in job.markers.after)
        log.info("Tokenizer %s; after each document: %s.", job.tokenizer.name, after or "nothing")

    def work(task: Task) -> Iterator[tuple[tuple[Any, ...], Counter[str]]]:
        for number, batch in plan.batches(task):
            result = process_batch(job, job.inputs[task.input], task.segment, batch)
            segment = plan.first_segments[task.input] + task.segment
            yield parts.append(task.input, segment, number, batch, result), result.totals

    uncommitted: list[tuple[Any, ...]] = []
    committed_at = -math.inf  # at once, so that the ledger has its first block before a disk can fill
    progress = Progress(total_bytes, done_bytes, getattr(settings, "log_interval", None))
    try:
        with closing(progress), results_of(work, plan.tasks(pending, workers), workers) as results:
            for result in results:
                if result:
                    uncommitted.append(result[0])
                progress.update(result[1] if result else None)
                if uncommitted and time.monotonic() - committed_at > _COMMIT_SECONDS:
                    parts.commit(uncommitted)
                    committed_at = time.monotonic()
    except BaseException:
        with suppress(OSError):
            parts.commit(uncommitted)
        raise
    parts.commit(uncommitted)
    return progress.totals


def _pending(plan: Plan, settings: JobSettings, entries: np.ndarray) -> tuple[list[Task], int, int]:
    """This rank's unfinished segments, the bytes in its share, and how many of those are done."""
    complete = complete_segments(entries, plan.segment_count)
    bounds = np.searchsorted(entries["segment"], np.arange(plan.segment_count + 1))
    stored = np.concatenate([[0], np.cumsum(entries["stored_bytes"])])
    pending = []
    total = done = 0
    for input, segments in plan.share(settings.rank, settings.world_size):
        first, end = plan.first_segments[input : input + 2]
        total += plan.inputs[input].size * len(segments) // (end - first)
        done += int(stored[bounds[first + segments.stop]] - stored[bounds[first + segments.start]])
        for segment in segments:
            if not complete[number := first + segment]:
                batches = entries["batch"][bounds[number] : bounds[number + 1]].tolist()
                pending.append(Task(input, segment, frozenset(batches)) if batches else Task(input, segment))
    return pending, total, done


def _warn(manifest: Manifest, output: Output) -> None:
    counts: Counter[str] = Counter()
    for stream in manifest["streams"]:
        counts.update({name: count for name, count in stream["counts"].items() if name != "dropped"})
    if counts["bad_records"]:
        listing = output.folder / manifests.prefixed(output.prefix, manifests.BAD_RECORDS)
        log.warning("warning: left out %s. See %s.", counted(counts["bad_records"], "bad record"), listing)
    if counts["surrogates_replaced"]:
        log.warning("warning: %s became U+FFFD.", counted(counts["surrogates_replaced"], "lone surrogate"))
    if matches := counts["special_tokens_in_text"]:
        times = counted(matches, "time")
        log.warning("warning: text that spells a special token became that token %s. See special_tokens.", times)
    if (share := counts["unknown_tokens"] / counts["tokens"]) > _HIGH_UNKNOWN_SHARE:
        log.warning("warning: %.0f%% of the tokens are unknown. Does this tokenizer cover the language?", 100 * share)
