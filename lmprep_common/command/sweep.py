"""Runs the checked points of a sweep, here or on Slurm, and ends with the table of their states."""

import os
import shlex
import sys
from collections.abc import Collection, Sequence

from omegaconf import DictConfig

from lmprep_common import SCRIPTS_DIR, UserError
from lmprep_common.command import slurm
from lmprep_common.command.points import Point
from lmprep_common.command.start import BuildJob
from lmprep_common.command.sweep_checks import check_points
from lmprep_common.command.tasks import SweepTask, SweptJob, run_locally
from lmprep_common.identity.installed import is_installed
from lmprep_common.messages import counted, printable, some_of
from lmprep_common.run.folder import OutputFolder
from lmprep_common.run.status_records import QueuedTask, keeping_queued, record_failure, record_queued
from lmprep_common.status.jobs import JobStatus, State, statuses_in
from lmprep_common.status.table import rows_of, table_text

_MOST_FAILURES_SHOWN = 10


def run_sweep(points: Sequence[Point], ranks: Sequence[int | None], build_job: BuildJob, config: DictConfig) -> None:
    """Runs `ranks` of every point that is not finished. `config` has what all the points share."""
    is_on_slurm = config.cluster.name == "slurm" and not config.dry_run
    has_all_ranks = None in ranks or len(set(ranks)) == config.world_size
    if is_on_slurm:
        slurm.require_room_for(len(ranks))
    sweep = check_points(points, build_job)
    pending = _without_those_under_way(sweep.pending) if config.detach and has_all_ranks else sweep.pending
    tasks = [SweepTask(job, rank) for job in pending for rank in ranks]
    if is_on_slurm:
        slurm.require_room_for(len(tasks))

    # The other points only report: a dry run, that they are finished, or what the script raised.
    failed = _run_here(
        [SweepTask(job, None) for job in sweep.jobs if job not in sweep.pending], first_number=len(tasks)
    )
    for output in pending.values():
        record_queued(output)
    details = ""
    if not is_on_slurm:
        with keeping_queued(list(pending.values())):
            failed |= _run_here(tasks, first_number=0)
    elif tasks:
        queued = _queue(tasks, pending, config)
        print(f"Queued {counted(len(queued), 'task')} as Slurm job {slurm.array_id(queued)}. To see their states:")
        print(f"  {_status_command(sweep.jobs)}", flush=True)
        causes = {} if config.detach else _wait(queued)
        failed |= {tasks[number].job for number in causes}
        details = _describe_failures(tasks, queued, causes)

    if not (config.dry_run or config.detach):
        print(table_text(rows_of(list(_statuses(sweep.jobs).values()))), flush=True)
        if has_all_ranks:  # Then every output must be there, whatever its tasks have said.
            failed |= {job for job, output in pending.items() if not output.finished()}
    if failed:
        names = [job.point.label or str(job.folder) for job in sweep.jobs if job in failed]
        raise UserError(
            f"{len(failed)} of {counted(len(points), 'point')} failed: {some_of(names, _MOST_FAILURES_SHOWN)}. "
            f"The same command does only what is missing.{details}"
        )


def _run_here(tasks: Sequence[SweepTask], first_number: int) -> set[SweptJob]:
    """Returns the jobs of the tasks that failed."""
    failed = set()
    for number, task in enumerate(tasks, first_number):
        print(printable(f"#{number} {task.label}"), file=sys.stderr, flush=True)
        if not run_locally(task, number):
            failed.add(task.job)
    return failed


def _queue(
    tasks: Sequence[SweepTask], outputs: dict[SweptJob, OutputFolder], config: DictConfig
) -> list[slurm.QueuedJob]:
    for job, output in outputs.items():
        output.claim()  # This records the tokenizer's commit for all ranks.
        job.work_name = output.work.name
    try:
        queued = slurm.submit(tasks, config)
    except UserError as error:
        for job in outputs:
            record_failure(job.folder, command=job.point.script.command, cause=str(error))
        raise
    by_job: dict[SweptJob, list[QueuedTask]] = {job: [] for job in outputs}
    for task, entry in zip(tasks, queued, strict=True):
        by_job[task.job].append(QueuedTask(task.rank, entry.slurm_id, str(entry.log)))
    for job, output in outputs.items():
        record_queued(output, by_job[job])
    return queued


def _wait(queued: Sequence[slurm.QueuedJob]) -> dict[int, str]:
    try:
        return slurm.wait_for(queued)
    except KeyboardInterrupt:
        stop = f"scancel {slurm.array_id(queued)}"
        print(f"The queued tasks carry on, and will finish the job. `{stop}` stops them.", file=sys.stderr)
        raise


def _describe_failures(tasks: Sequence[SweepTask], queued: Sequence[slurm.QueuedJob], causes: dict[int, str]) -> str:
    if not causes:
        return ""
    lines = ["", f"{len(causes)} of {counted(len(tasks), 'task')} failed."]
    for number in sorted(causes)[:_MOST_FAILURES_SHOWN]:
        lines.append(f"  {tasks[number].label} (job {queued[number].slurm_id}): {causes[number]}")
        lines.append(f"    log: {queued[number].log}")
    return "\n".join(lines)


def _statuses(jobs: Collection[SweptJob]) -> dict[SweptJob, JobStatus]:
    """Returns the states of these jobs. Their folders may hold others, under other prefixes."""
    found = statuses_in(dict.fromkeys(job.folder for job in jobs))
    by_place = {(os.path.abspath(status.folder), status.prefix): status for status in found}
    places = {job: (os.path.abspath(job.folder), job.prefix) for job in jobs}
    return {job: by_place[place] for job, place in places.items() if place in by_place}


def _without_those_under_way(pending: dict[SweptJob, OutputFolder]) -> dict[SweptJob, OutputFolder]:
    """Leaves out the jobs that an earlier launch is still busy with."""
    left = dict(pending)
    for job, status in _statuses(pending).items():
        if status.state in (State.QUEUED, State.RUNNING) and pending[job].has_work():
            print(printable(f"{job.folder} is still {status.state}, and is not queued again."))
            del left[job]
    return left


def _status_command(jobs: Sequence[SweptJob]) -> str:
    folders = [os.path.abspath(job.folder) for job in jobs]
    if is_installed(str(SCRIPTS_DIR)):
        program = ["lmprep-inspect"]
    else:
        program = ["python", _short_path(str(SCRIPTS_DIR / "inspect_tokens.py"))]
    return printable(shlex.join([*program, f"input={_short_path(os.path.commonpath(folders))}", "action=status"]))


def _short_path(path: str) -> str:
    relative = os.path.relpath(path)
    return path if relative.startswith("..") else relative
