"""What is checked of every point of a sweep, before any of them runs or is queued."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from lmprep_common import UserError
from lmprep_common.command.points import Point, in_point
from lmprep_common.command.start import BuildJob, prepare
from lmprep_common.command.tasks import SweptJob
from lmprep_common.messages import format_bytes, warn
from lmprep_common.reading.urls import is_url
from lmprep_common.run import work_folder
from lmprep_common.run.code_loading import only_code_of
from lmprep_common.run.estimate import Effort, Estimate, free_bytes
from lmprep_common.run.folder import OutputFolder
from lmprep_common.run.job import Job
from lmprep_common.storage.files import nearest_existing


@dataclass(kw_only=True)
class CheckedJob:
    """A point after its check. It holds no `Job`, since a sweep may have a thousand, each with a tokenizer."""

    job: SweptJob
    output: OutputFolder | None = None  # None if the script raised.
    is_pending: bool = False  # There is work to do.
    estimate: Estimate | None = None


def check_points(points: Sequence[Point], build_job: BuildJob) -> list[CheckedJob]:
    """A mistake in the command refuses the whole sweep. An exception in the script's code fails only its point."""
    checked = []
    labels: dict[str, str] = {}
    for point in points:
        try:
            checked.append(_check(point, build_job, labels))
        except UserError as error:
            raise in_point(point.label, error) from None
        except Exception as error:
            checked.append(CheckedJob(job=SweptJob(point=point, build_job=build_job, error=error)))
    errors = [each.job.error for each in checked if each.job.error]
    if len(errors) == len(checked):
        raise errors[0]
    _check_space([each for each in checked if each.is_pending])
    return checked


def _check(point: Point, build_job: BuildJob, labels: dict[str, str]) -> CheckedJob:
    """`labels` gathers the points that have been checked, by the place of their manifests."""
    with only_code_of(point.script):
        job, output = prepare(build_job, point.settings, point.script)
    place = os.path.realpath(output.manifest_path)
    if place in labels:
        raise UserError(
            f"It would write to {output.folder}, as would {labels[place]}. Sweep only over keys that change the data, "
            "and leave output_dir unset or use ${key} in it."
        )
    labels[place] = point.label
    checked = CheckedJob(job=SweptJob(point=point, build_job=build_job), output=output)
    if not point.settings.dry_run and not output.finished():
        output.check()
        _require_access(job, output)
        checked.is_pending = True
        checked.estimate = _estimate(job, point, Effort.ROUGH)
    return checked


def _require_access(job: Job, output: OutputFolder) -> None:
    for file in job.inputs:
        if not is_url(file.path) and os.path.exists(file.path) and not os.access(file.path, os.R_OK):
            raise UserError(f"Cannot read {file.path}: permission denied.")
    existing = nearest_existing(output.folder)
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise UserError(f"Cannot write in {existing}. Choose another output_dir.")


def _estimate(job: Job, point: Point, effort: Effort) -> Estimate | None:
    try:
        return job.estimate(point.settings, effort)
    except Exception:  # A bad record, or the script's code, will fail this point's run, which reports it.
        return None


def _check_space(pending: Sequence[CheckedJob]) -> None:
    """The estimates are rough, so only a clear lack is refused. The points are taken to share a file system."""
    outputs = [each.output for each in pending if each.output]
    if not outputs:
        return
    free = free_bytes(outputs[0].folder)
    room = free
    for output in outputs:
        room += sum(file.stat().st_size for file in output.work.glob(f"{work_folder.PARTS}/*.part"))
    if room >= sum(each.estimate.peak_bytes for each in pending if each.estimate):
        return

    size = 0
    peak = 0
    for each in pending:
        point = each.job.point
        with only_code_of(point.script):
            job, _ = prepare(each.job.build_job, point.settings, point.script)
            estimate = _estimate(job, point, Effort.QUICK)
        if estimate:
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
