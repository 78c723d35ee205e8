"""The state of jobs, as anyone can tell it from their folders, in any shell and on any node."""

import os
import shlex
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple

from lmprep_common import UserError
from lmprep_common.run.liveness import slurm_states
from lmprep_common.run.status_records import (
    LAUNCH_FILE,
    TASK_SUFFIX,
    LaunchRecord,
    QueuedTask,
    TaskRecord,
    TaskState,
    modified_at,
    read_record,
)
from lmprep_common.run.work_folder import STATUS_FOLDER, hidden_name, prefix_of
from lmprep_common.status.unfinished import unfinished_job
from lmprep_common.storage import manifest as manifests
from lmprep_common.storage.manifest import Counts, Manifest

_SLURM_WAITING = ("PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD", "SUSPENDED")
_SLURM_FAILED = ("FAILED", "OUT_OF_MEMORY", "BOOT_FAIL")


class State(StrEnum):
    """A job whose tasks differ has the first of their states, in this order."""

    RUNNING = "running"
    QUEUED = "queued"
    FAILED = "failed"
    STOPPED = "stopped"  # killed or interrupted
    FINISHED = "finished"


@dataclass(kw_only=True)
class JobStatus:
    folder: Path
    prefix: str  # tells apart jobs that share a folder
    state: State
    # It is whole if the job is finished, and else as it was described before any work, if the job got so far.
    manifest: Manifest | None = None
    command: str = ""  # which does all of this job, from any working directory
    settings: dict[str, Any] = field(default_factory=dict)  # those that decide the data
    counts: Counts | None = None  # of all the token sets of a finished job
    share_done: float | None = None  # of the input's bytes; None for an export, and while the files are assembled
    missing_inputs: list[str] = field(default_factory=list)  # the names of those that are not read to the end
    text_bytes_per_second: float | None = None
    seconds_left: float | None = None
    cause: str | None = None
    log: str | None = None

    @property
    def manifest_path(self) -> Path:
        return self.folder / manifests.prefixed(self.prefix, manifests.MANIFEST)


def statuses_below(root: Path) -> list[JobStatus]:
    """Returns the status of every job in `root` or any folder below it."""
    folders = []
    seen = set()
    for folder, subfolders, _ in os.walk(root, followlinks=True):
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        if os.path.realpath(folder) in seen:
            subfolders.clear()
            continue
        seen.add(os.path.realpath(folder))
        folders.append(Path(folder))
    return statuses_in(folders)


def statuses_in(folders: Iterable[Path]) -> list[JobStatus]:
    """Returns the status of every job whose `output_dir` is one of these folders."""
    traces = [each for folder in folders for each in _traces_in(folder)]
    queued = [task for each in traces if each.launch for task in each.launch.tasks]
    slurm = slurm_states([task.slurm_id for task in queued])
    statuses = [_status_of(each, slurm) for each in traces]
    return [status for status in statuses if status]


def command_of(job: Manifest | LaunchRecord, folder: Path, *more: str) -> str:
    """Returns the command that does all of the job in `folder`, from anywhere. The stored one may be one rank's."""
    if not job.command:
        return " with ".join(["the call of lm.run that started it", *more])
    words = [word for word in shlex.split(job.command) if not word.startswith("rank=")]
    if any(word.startswith(("--rank", "--world_size")) for word in words):
        words.append("rank=null")
    # An older manifest has the command of its whole sweep, which names its own folders.
    is_sweep = bool({"-m", "--multirun", "cluster=slurm"} & set(words))
    if not (is_sweep and isinstance(job, Manifest) and not job.arguments):
        words = [word for word in words if not word.startswith("output_dir=")]
        words.append(f"output_dir={os.path.abspath(folder)}")  # it may have moved
    return f"cd {shlex.quote(job.working_directory)} && {shlex.join([*words, *more])}"


class _Traces(NamedTuple):
    """Where one job has left its marks."""

    folder: Path
    prefix: str
    work: list[Path]
    launch: LaunchRecord | None

    @property
    def status_folder(self) -> Path:
        return self.folder / hidden_name(self.prefix, STATUS_FOLDER)

    @property
    def manifest_path(self) -> Path:
        return self.folder / manifests.prefixed(self.prefix, manifests.MANIFEST)


class _Task(NamedTuple):
    state: State  # FINISHED means that it has done its share
    cause: str | None = None
    log: str | None = None
    record: TaskRecord | None = None


def _traces_in(folder: Path) -> list[_Traces]:
    try:
        names = os.listdir(folder)
    except OSError:
        return []
    prefixes = {name: prefix_of(name) for name in names}
    traces = []
    for prefix in sorted({prefix for prefix in prefixes.values() if prefix is not None}):
        work = [folder / name for name in names if name.startswith(hidden_name(prefix, manifests.WORK_FOLDER))]
        launch = read_record(folder / hidden_name(prefix, STATUS_FOLDER) / LAUNCH_FILE, LaunchRecord)
        traces.append(_Traces(folder, prefix, work, launch))
    return traces


def _status_of(traces: _Traces, slurm: dict[str, str] | None) -> JobStatus | None:
    if not _has_own_manifest(traces):
        status = _unfinished(traces, slurm)
        if not _has_own_manifest(traces):  # or it was finished while we looked
            return status if traces.launch or traces.work else None
    return _finished(traces)


def _has_own_manifest(traces: _Traces) -> bool:
    written_at = modified_at(traces.manifest_path)
    return written_at is not None and (traces.launch is None or traces.launch.older_manifest != written_at)


def _finished(traces: _Traces) -> JobStatus | None:
    status = JobStatus(folder=traces.folder, prefix=traces.prefix, state=State.FAILED)
    try:
        content = traces.manifest_path.read_bytes()
        if b'"lmprep_format"' not in content and not any(traces.folder.glob(f"*{manifests.TABLE}")):
            return None  # another tool's
        manifest = manifests.decode(content, traces.manifest_path)
    except (OSError, UserError) as error:
        status.cause = str(error)
        return status
    status.manifest = manifest
    status.command = command_of(manifest, traces.folder)
    status.settings = manifest.settings
    problems = manifests.missing_or_resized(manifest, traces.folder)
    if problems:
        status.cause = f"The finished output is damaged: {problems[0]}."
        return status
    status.state = State.FINISHED
    status.counts = Counts()
    for info in manifest.streams:
        status.counts.add(info.counts)
    return status


def _unfinished(traces: _Traces, slurm: dict[str, str] | None) -> JobStatus:
    status = JobStatus(folder=traces.folder, prefix=traces.prefix, state=State.STOPPED)
    for work in traces.work:
        with suppress(OSError):  # it is being removed
            job = unfinished_job(work)
            if job:
                status.manifest = job.job
                status.command = command_of(job.job, traces.folder)
                status.settings = job.job.settings
                status.share_done = job.share_done
                status.missing_inputs = job.missing_inputs
    if traces.launch:
        status.command = command_of(traces.launch, traces.folder)
        status.settings = traces.launch.settings or status.settings

    tasks = [task for task in _tasks_of(traces, slurm) if task.state is not State.FINISHED]
    tasks.sort(key=lambda task: list(State).index(task.state))
    if not tasks:
        status.cause = "No task is running or queued."
        return status
    status.state = tasks[0].state
    # A rank that has failed is worth knowing of while the others still run.
    telling = next((task for task in tasks if task.cause), tasks[0])
    status.cause = telling.cause
    status.log = telling.log

    reading = [task.record for task in tasks if task.record and task.record.seconds_left is not None]
    if reading:
        status.text_bytes_per_second = sum(record.text_bytes_per_second for record in reading)
        status.seconds_left = max(record.seconds_left or 0 for record in reading)
    return status


def _tasks_of(traces: _Traces, slurm: dict[str, str] | None) -> list[_Task]:
    tasks: dict[int, _Task] = {}
    for path in traces.status_folder.glob(f"*{TASK_SUFFIX}"):
        record = read_record(path, TaskRecord)
        if record:
            tasks[record.rank] = _by_own_record(record, path)
    launch = traces.launch
    if launch and launch.tasks:
        for queued in launch.tasks:
            rank = queued.rank or 0
            tasks[rank] = _on_slurm(queued, tasks.get(rank), slurm)
    elif launch and launch.launcher and all(task.state is State.FINISHED for task in tasks.values()):
        if launch.launcher.is_alive(traces.status_folder / LAUNCH_FILE):
            return [_Task(State.QUEUED)]
        return [_Task(State.STOPPED, "The command that was to run it has ended.")]
    return [tasks[rank] for rank in sorted(tasks)]


def _by_own_record(record: TaskRecord, path: Path) -> _Task:
    if record.state is TaskState.DONE:
        return _Task(State.FINISHED)
    if record.state is TaskState.FAILED:
        return _Task(State.FAILED, record.cause, record.log)
    if record.state is TaskState.INTERRUPTED:
        return _Task(State.STOPPED, "It was interrupted.", record.log)
    if record.process and record.process.is_alive(path):
        return _Task(State.RUNNING, log=record.log, record=record)
    return _Task(State.STOPPED, "It was killed.", record.log)


def _on_slurm(queued: QueuedTask, own: _Task | None, slurm: dict[str, str] | None) -> _Task:
    """Joins what a task says of itself, if it has begun, with what Slurm says of it."""
    if slurm is None:
        return own or _Task(State.QUEUED, log=queued.log)
    state = slurm.get(queued.slurm_id)
    if own and own.state in (State.FAILED, State.FINISHED):
        return own._replace(log=queued.log or own.log)
    if state in _SLURM_WAITING:
        return _Task(State.QUEUED, log=queued.log)
    if state == "RUNNING":
        return _Task(State.RUNNING, log=queued.log, record=own.record if own else None)
    said = f"Slurm says that {queued.slurm_id} is {state or 'gone from the queue'}."
    if own is None and state in _SLURM_FAILED:
        return _Task(State.FAILED, said, queued.log)
    return _Task(State.STOPPED, f"It was killed. {said}", queued.log)
