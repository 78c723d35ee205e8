"""What is checked of every point of a sweep, before any of them runs or is queued."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field

from lmprep_common import UserError
from lmprep_common.command.points import Point, in_point
from lmprep_common.command.start import BuildJob, prepare
from lmprep_common.command.tasks import SweptJob
from lmprep_common.identity.loading import only_code_of
from lmprep_common.messages import format_bytes, warn
from lmprep_common.run import work_folder
from lmprep_common.run.estimate import Effort, Estimate, free_bytes
from lmprep_common.run.folder import OutputFolder
from lmprep_common.run.job import Job
from lmprep_common.storage.files import nearest_existing
from lmprep_common.urls import is_url


@dataclass(kw_only=True)
class CheckedSweep:
    """It holds no `Job`, since a sweep may have a thousand, each with a tokenizer."""

    jobs: list[SweptJob] = field(default_factory=list)  # Of every point.
    pending: dict[SweptJob, OutputFolder] = field(default_factory=dict)  # Those that have work to do.
    peak_bytes: int = 0  # A rough estimate for those, which errs upward.
    labels: dict[str, str] = field(default_factory=dict)  # Of each point, by the place of its manifest.


def check_points(points: Sequence[Point], build_job: BuildJob) -> CheckedSweep:
    """A mistake in the command refuses the whole sweep. An exception in the script's code fails only its point."""
    sweep = CheckedSweep()
    for point in points:
        swept = SweptJob(point=point, build_job=build_job)
        sweep.jobs.append(swept)
        try:
            point.choose_folder(build_job)
            with only_code_of(point.script):
                _check(swept, sweep)
        except UserError as error:
            raise in_point(point.label, error) from None
        except Exception as error:
            swept.error = error
    errors = [job.error for job in sweep.jobs if job.error]
    if len(errors) == len(points):
        raise errors[0]
    if sweep.pending:
        _check_space(sweep)
    return sweep


def _check(swept: SweptJob, sweep: CheckedSweep) -> None:
    point = swept.point
    job, output = prepare(swept.build_job, point.settings, point.script)
    swept.prefix = output.prefix
    place = os.path.realpath(output.manifest_path)
    if place in sweep.labels:
        raise UserError(
            f"It would write to {output.folder}, as would {sweep.labels[place]}. Sweep only over keys that change the "
            "data, and leave output_dir unset or use ${key} in it."
        )
    sweep.labels[place] = point.label
    if point.settings.dry_run or output.finished():
        return
    output.check()
    _require_access(job, output)
    sweep.pending[swept] = output
    sweep.peak_bytes += _estimate(job, point, Effort.ROUGH).peak_bytes


def _require_access(job: Job, output: OutputFolder) -> None:
    for file in job.inputs:
        if not is_url(file.path) and os.path.exists(file.path) and not os.access(file.path, os.R_OK):
            raise UserError(f"Cannot read {file.path}: permission denied.")
    existing = nearest_existing(output.folder)
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise UserError(f"Cannot write in {existing}. Choose another output_dir.")


def _estimate(job: Job, point: Point, effort: Effort) -> Estimate:
    try:
        return job.estimate(point.settings, effort)
    except Exception:  # A bad record, or the script's code, will fail this point's run, which reports it.
        return Estimate(output_bytes=0, peak_bytes=0)


def _check_space(sweep: CheckedSweep) -> None:
    """The estimates are rough, so only a clear lack is refused. The points are taken to share a file system."""
    free = free_bytes(next(iter(sweep.pending)).folder)
    room = free
    for output in sweep.pending.values():
        room += sum(file.stat().st_size for file in output.work.glob(f"{work_folder.PARTS}/*.part"))
    if room >= sweep.peak_bytes:
        return

    size = 0
    peak = 0
    for swept in sweep.pending:
        with only_code_of(swept.point.script):
            job, _ = prepare(swept.build_job, swept.point.settings, swept.point.script)
            estimate = _estimate(job, swept.point, Effort.QUICK)
        size += estimate.output_bytes
        peak += estimate.peak_bytes
    message = (
        f"The output should be about {format_bytes(size)}, and {format_bytes(peak)} at the peak; "
        f"{format_bytes(free)} is free."
    )
    if room < size:
        raise UserError(f"{message} Make room, or choose another output_dir.")
    if room < peak:
        warn(message)
