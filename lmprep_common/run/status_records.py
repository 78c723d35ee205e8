"""What a job's tasks write down about themselves, so that status/ can tell its state from any shell or node.

The records lie in a hidden folder inside `output_dir`, which goes when the job is finished:

launch.json    the job's command and settings and, if it was queued, who is to run it
N.task.json    what rank N is doing, or how it ended

They are only for people to read. No job depends on them, so a record that cannot be written stops nothing.
"""

import json
import logging
import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec

from lmprep_common import UserError
from lmprep_common.run.folder import OutputFolder
from lmprep_common.run.liveness import BEAT_SECONDS, Process, heartbeat
from lmprep_common.run.pool import WorkerError
from lmprep_common.run.work_folder import STATUS_FOLDER, hidden_name, prefix_of
from lmprep_common.storage import manifest as manifests
from lmprep_common.storage.files import remove_tree
from lmprep_common.urls import without_secrets

LAUNCH_FILE = "launch.json"
TASK_SUFFIX = ".task.json"

Record = TypeVar("Record")


class QueuedTask(NamedTuple):
    """One of a job's tasks in Slurm's queue."""

    rank: int | None
    slurm_id: str
    log: str | None = None


@dataclass(kw_only=True)
class LaunchRecord:
    command: str
    working_directory: str
    settings: dict[str, Any] = field(default_factory=dict)
    # The modification time of the manifest that the job is to replace, if there is one. Any other is the job's own.
    older_manifest: int | None = None
    launcher: Process | None = None  # which queued the job, if one did; it runs the job, unless Slurm does
    tasks: list[QueuedTask] = field(default_factory=list)


class TaskState(StrEnum):
    RUNNING = "running"  # unless it was killed since
    DONE = "done"  # with its share, which leaves the end to other ranks
    FAILED = "failed"
    INTERRUPTED = "interrupted"


@dataclass(kw_only=True)
class TaskRecord:
    state: TaskState
    rank: int = 0
    process: Process | None = None
    log: str | None = None
    cause: str | None = None
    # While it reads text:
    text_bytes_per_second: float = 0.0
    seconds_left: float | None = None


def record_queued(output: OutputFolder, tasks: Sequence[QueuedTask] = ()) -> None:
    """Notes that a job is about to run: in this process or its children, or else as these tasks of Slurm's."""
    with suppress(OSError):
        if not tasks:  # Slurm's may have begun already
            remove_tree(output.status_folder)
            output.status_folder.mkdir(parents=True, exist_ok=True)
        launch = _launch_of(output)
        launch.launcher = Process.current()
        launch.tasks = list(tasks)
        earlier = read_record(output.status_folder / LAUNCH_FILE, LaunchRecord)
        if earlier:
            launch.older_manifest = earlier.older_manifest
        _write(output.status_folder / LAUNCH_FILE, launch)


@contextmanager
def keeping_queued(outputs: Sequence[OutputFolder]) -> Iterator[None]:
    """Shows other nodes that the process which queued these jobs still lives."""

    def touch_all() -> None:
        for output in outputs:
            with suppress(OSError):  # it is finished
                os.utime(output.status_folder / LAUNCH_FILE)

    with heartbeat(touch_all, 5 * BEAT_SECONDS):
        yield


def record_failure(
    folder: Path,
    *,
    command: str,
    cause: str,
    rank: int | None = None,
    log: str | None = None,
    settings: dict[str, Any] | None = None,
) -> None:
    """Notes that the job with this command and `output_dir` has failed, however early."""
    with suppress(OSError):
        status_folder = _status_folder_of(folder, command)
        if status_folder is None:
            if any(folder.glob(f"*{manifests.MANIFEST}")):
                return  # the folder's state is that of its finished output
            status_folder = folder / hidden_name("", STATUS_FOLDER)
            status_folder.mkdir(parents=True, exist_ok=True)
            launch = LaunchRecord(command=command, working_directory=os.getcwd(), settings=settings or {})
            _write(status_folder / LAUNCH_FILE, launch)
        record = TaskRecord(state=TaskState.FAILED, rank=rank or 0, cause=cause, log=log or _own_log())
        _write(status_folder / f"{record.rank}{TASK_SUFFIX}", record)


def cause_of(error: BaseException) -> str:
    """Returns what went wrong, without a traceback."""
    if isinstance(error, WorkerError):
        cause = error.cause
    elif isinstance(error, UserError):
        cause = str(error)
    else:
        cause = f"{type(error).__name__}: {error}"
    return without_secrets(" ".join([cause, *getattr(error, "__notes__", [])]))


class TaskRecorder:
    """Keeps the record of this process's work on a job."""

    def __init__(self, output: OutputFolder, rank: int, world_size: int, is_on_slurm: bool) -> None:
        self._output = output
        self._world_size = world_size
        self._is_on_slurm = is_on_slurm
        self._path = output.status_folder / f"{rank}{TASK_SUFFIX}"
        self._record = TaskRecord(state=TaskState.RUNNING, rank=rank, process=Process.current(), log=_own_log())

    @contextmanager
    def running(self) -> Iterator[None]:
        with suppress(OSError):
            self._begin()
        self._save()
        try:
            with heartbeat(self._save, BEAT_SECONDS):
                yield
            self._record.state = TaskState.DONE
        except Exception as error:
            self._record.state = TaskState.FAILED
            self._record.cause = cause_of(error)
            raise
        except BaseException:  # Ctrl-C, or the exit of a task that Slurm is to start again
            self._record.state = TaskState.INTERRUPTED
            raise
        finally:
            self._save()

    def note_progress(self, text_bytes_per_second: float, seconds_left: float | None) -> None:
        is_first = seconds_left is not None and self._record.seconds_left is None
        self._record.text_bytes_per_second = text_bytes_per_second
        self._record.seconds_left = seconds_left
        if is_first:
            self._save()

    def was_queued(self) -> bool:
        launch = read_record(self._output.status_folder / LAUNCH_FILE, LaunchRecord)
        return launch is not None and launch.launcher is not None

    def _begin(self) -> None:
        output = self._output
        output.status_folder.mkdir(exist_ok=True)
        launch = read_record(output.status_folder / LAUNCH_FILE, LaunchRecord)
        if launch is None or not self._is_started_by(launch):
            _write(output.status_folder / LAUNCH_FILE, _launch_of(output))
        for path in output.status_folder.glob(f"*{TASK_SUFFIX}"):
            if int(path.name.removesuffix(TASK_SUFFIX)) >= self._world_size:  # left by a launch with more ranks
                path.unlink(missing_ok=True)
        # A failure that came before the job knew its prefix was recorded without one.
        if output.prefix and not _has_job_without_prefix(output.folder):
            remove_tree(output.folder / hidden_name("", STATUS_FOLDER))

    def _is_started_by(self, launch: LaunchRecord) -> bool:
        """The record may be that of an earlier launch, if the job has been started again by hand."""
        if launch.launcher is None:
            return False
        if self._is_on_slurm:
            return True
        return not launch.tasks and launch.launcher.is_alive(self._output.status_folder / LAUNCH_FILE)

    def _save(self) -> None:
        with suppress(OSError):  # the job is finished, or the disk is full
            _write(self._path, self._record)


def _has_job_without_prefix(folder: Path) -> bool:
    return any(prefix_of(name) == "" and not name.endswith(STATUS_FOLDER) for name in os.listdir(folder))


def read_record(path: Path, record_type: type[Record]) -> Record | None:
    """Returns None if the record is missing or damaged."""
    try:
        return msgspec.convert(json.loads(path.read_bytes()), record_type)
    except (OSError, ValueError, msgspec.ValidationError):
        return None


def modified_at(path: Path) -> int | None:
    try:
        return path.stat().st_mtime_ns
    except OSError:
        return None


def _launch_of(output: OutputFolder) -> LaunchRecord:
    job = output.job
    return LaunchRecord(
        command=job.command,
        working_directory=job.working_directory,
        settings=job.settings,
        older_manifest=modified_at(output.manifest_path),
    )


def _status_folder_of(folder: Path, command: str) -> Path | None:
    """Returns the status folder of the job with this command, or else of the only job there."""
    candidates = list(folder.glob(f".*{STATUS_FOLDER}"))
    for candidate in candidates:
        launch = read_record(candidate / LAUNCH_FILE, LaunchRecord)
        if launch and launch.command == command:
            return candidate
    return candidates[0] if len(candidates) == 1 else None


def _own_log() -> str | None:
    for handler in logging.getLogger().handlers:
        if isinstance(handler, logging.FileHandler):
            return handler.baseFilename
    return None


def _write(path: Path, record: LaunchRecord | TaskRecord) -> None:
    partial = path.with_name(f"{secrets.token_hex(8)}.partial")
    try:
        partial.write_text(json.dumps(record, default=vars))
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
