"""Runs the checked points of a sweep, here or on Slurm, and ends with the table of their states."""

import os
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from omegaconf import DictConfig

from lmprep_common import SCRIPTS_DIR, UserError
from lmprep_common.command import slurm
from lmprep_common.command.points import Point
from lmprep_common.command.start import BuildJob
from lmprep_common.command.sweep_checks import CheckedJob, check_points
from lmprep_common.command.tasks import SweptJob, run_locally
from lmprep_common.messages import counted, printable, some_of
from lmprep_common.run.code import is_installed
from lmprep_common.run.status import JobStatus, State, statuses_in
from lmprep_common.run.status_records import QueuedTask, keeping_queued, record_failure, record_queued
from lmprep_common.run.status_table import rows_of, table_text

_MOST_TASKS_SHOWN = 10


class _Task(NamedTuple):
    checked: CheckedJob
    rank: int | None

    @property
    def label(self) -> str:
        rank = "" if self.rank is None else f"rank={self.rank}"
        return f"{self.checked.job.point.label} {rank}".strip()


def run_sweep(points: Sequence[Point], ranks: Sequence[int | None], build_job: BuildJob, config: DictConfig) -> None:
    """Runs `ranks` of every point that is not finished. `config` has what all the points share."""
    is_on_slurm = config.cluster.name == "slurm" and not config.dry_run
    has_all_ranks = None in ranks or len(set(ranks)) == config.world_size
    if is_on_slurm:
        slurm.require_room_for(len(ranks))
    checked = check_points(points, build_job)
    pending = [each for each in checked if each.is_pending]
    if config.detach and has_all_ranks:
        pending = _without_those_under_way(pending)
    tasks = [_Task(each, rank) for each in pending for rank in ranks]
    if is_on_slurm:
        slurm.require_room_for(len(tasks))

    # The other points only report: a dry run, that they are finished, or what the script raised.
    reports = [_Task(each, None) for each in checked if not each.is_pending]
    failed = _run_here(reports, first_number=len(tasks))
    if config.dry_run:
        _raise_if_any(failed, len(checked))
        return
    for each in pending:
        assert each.output
        record_queued(each.output)
    details = ""
    if not is_on_slurm:
        with keeping_queued([each.output for each in pending if each.output]):
            failed += _run_here(tasks, first_number=0)
    elif tasks:
        queued = _queue(tasks, config)
        print(f"Queued {counted(len(queued), 'task')} as Slurm job {slurm.array_id(queued)}. To see their states:")
        print(f"  {_status_command(points)}", flush=True)
        if not config.detach:
            problems = _wait(queued)
            failed += [tasks[number] for number in problems]
            details = _describe_failures(tasks, queued, problems)

    if config.detach:
        _raise_if_any(failed, len(checked))
        return
    print(table_text(rows_of(_statuses(checked))), flush=True)
    if has_all_ranks:  # Then only the outputs count: another rank may have made up for one that failed.
        failed = [task for task in failed if not task.checked.is_pending]
        failed += [_Task(each, None) for each in pending if each.output and not each.output.finished()]
    _raise_if_any(failed, len(checked), details)


def _run_here(tasks: Sequence[_Task], first_number: int) -> list[_Task]:
    """Returns the tasks that failed."""
    failed = []
    for number, task in enumerate(tasks, first_number):
        print(printable(f"#{number} {task.label}"), file=sys.stderr, flush=True)
        if not run_locally(task.checked.job, task.rank, number):
            failed.append(task)
    return failed


def _queue(tasks: Sequence[_Task], config: DictConfig) -> list[slurm.QueuedJob]:
    by_job: dict[int, list[int]] = {}
    for number, task in enumerate(tasks):
        by_job.setdefault(id(task.checked), []).append(number)
    for numbers in by_job.values():
        checked = tasks[numbers[0]].checked
        assert checked.output
        checked.output.claim()  # This records the tokenizer's commit for all ranks.
        checked.job.work_name = checked.output.work.name
    try:
        queued = slurm.submit([(task.checked.job, task.rank) for task in tasks], config)
    except UserError as error:
        for numbers in by_job.values():
            _record_refusal(tasks[numbers[0]].checked.job, error)
        raise
    for numbers in by_job.values():
        output = tasks[numbers[0]].checked.output
        assert output
        record_queued(output, [QueuedTask(tasks[n].rank, queued[n].slurm_id, str(queued[n].log)) for n in numbers])
    return queued


def _record_refusal(job: SweptJob, error: UserError) -> None:
    folder = Path(job.point.settings.output_dir).expanduser()
    record_failure(folder, command=job.point.script.command, cause=str(error))


def _wait(queued: Sequence[slurm.QueuedJob]) -> dict[int, str]:
    try:
        return slurm.wait_for(queued)
    except KeyboardInterrupt:
        stop = f"scancel {slurm.array_id(queued)}"
        print(f"The queued tasks carry on, and will finish the job. `{stop}` stops them.", file=sys.stderr)
        raise


def _describe_failures(tasks: Sequence[_Task], queued: Sequence[slurm.QueuedJob], problems: dict[int, str]) -> str:
    if not problems:
        return ""
    lines = ["", f"{len(problems)} of {counted(len(tasks), 'task')} failed."]
    for number in sorted(problems)[:_MOST_TASKS_SHOWN]:
        lines.append(f"  {tasks[number].label} (job {queued[number].slurm_id}): {problems[number]}")
        lines.append(f"    log: {queued[number].log}")
    return "\n".join(lines)


def _raise_if_any(failed: Sequence[_Task], point_count: int, details: str = "") -> None:
    points = {id(task.checked): task.checked.job.point for task in failed}
    if points:
        names = [point.label or point.settings.output_dir for point in points.values()]
        raise UserError(
            f"{len(points)} of {counted(point_count, 'point')} failed: {some_of(names, _MOST_TASKS_SHOWN)}. "
            f"The same command does only what is missing.{details}"
        )


def _statuses(checked: Sequence[CheckedJob]) -> list[JobStatus]:
    """Returns the states of these jobs. Their folders may hold others, under other prefixes."""
    prefixes: dict[str, set[str]] = {}
    for each in checked:
        folder = os.path.abspath(os.path.expanduser(each.job.point.settings.output_dir))
        prefixes.setdefault(folder, set()).add(each.output.prefix if each.output else "")
    folders = dict.fromkeys(Path(each.job.point.settings.output_dir).expanduser() for each in checked)
    return [status for status in statuses_in(folders) if status.prefix in prefixes[os.path.abspath(status.folder)]]


def _without_those_under_way(pending: Sequence[CheckedJob]) -> list[CheckedJob]:
    """Leaves out the jobs that an earlier launch is still busy with."""
    busy = set()
    for status in _statuses(pending):
        if status.state in (State.QUEUED, State.RUNNING):
            busy.add((os.path.abspath(status.folder), status.prefix))
    left = []
    for each in pending:
        assert each.output
        if (os.path.abspath(each.output.folder), each.output.prefix) in busy and each.output.has_work():
            print(printable(f"{each.output.folder} is still queued or running, and is not queued again."))
        else:
            left.append(each)
    return left


def _status_command(points: Sequence[Point]) -> str:
    folders = [os.path.abspath(os.path.expanduser(point.settings.output_dir)) for point in points]
    if is_installed(str(SCRIPTS_DIR)):
        program = ["lmprep-inspect"]
    else:
        program = ["python", _short_path(str(SCRIPTS_DIR / "inspect_tokens.py"))]
    return printable(shlex.join([*program, f"input={_short_path(os.path.commonpath(folders))}", "action=status"]))


def _short_path(path: str) -> str:
    relative = os.path.relpath(path)
    return path if relative.startswith("..") else relative
