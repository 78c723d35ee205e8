"""Queues a sweep's tasks as one Slurm array, through submitit, and follows them to their ends."""

import copyreg
import dataclasses
import functools
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from hydra.core.utils import setup_globals
from omegaconf import DictConfig, OmegaConf

import lmprep_common
from lmprep_common import UserError
from lmprep_common.command import hidden_urls
from lmprep_common.command.config import register_resolvers
from lmprep_common.command.errors import as_messages
from lmprep_common.command.tasks import SweepTask, SweptJob
from lmprep_common.identity.loading import only_code_of
from lmprep_common.identity.script import Script
from lmprep_common.run.liveness import slurm_states
from lmprep_common.run.pool import tune_allocators
from lmprep_common.run.status_records import cause_of, record_failure

_FINAL_STATES = ("COMPLETED", "CANCELLED", "FAILED")
_GONE = "gone from the queue"
# A task that is being requeued may show one of these for a moment, so it counts only when it is seen twice.
_LAST_STATES = ("TIMEOUT", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "BOOT_FAIL", "DEADLINE", _GONE)
_RESULT_POLL_SECONDS = 0.3
_MOST_QUEUE_POLL_SECONDS = 30
# Variables that the user has set to reach Slurm or as defaults, as opposed to those that describe an allocation.
_USERS_VARIABLES = ("SLURM_CONF", "SLURM_JWT", "SLURM_CLUSTERS", "SBATCH_")
_LAST_ERROR = re.compile(r"^error: (?:A worker failed(?s:.*?)^(?=\w+(?:Error|Exception)\b))?(.*)", re.MULTILINE)


class QueuedJob(NamedTuple):
    slurm_id: str
    log: Path
    submitted: Any  # submitit's `Job`


def require_room_for(task_count: int) -> None:
    """Refuses unless Slurm answers, and takes an array of this size."""
    if not all(map(shutil.which, ("sbatch", "srun", "scontrol", "squeue"))):
        raise UserError("cluster=slurm needs Slurm's sbatch, srun, squeue and scontrol. Run it on the login node.")
    shown = subprocess.run(["scontrol", "show", "config"], capture_output=True, text=True)
    if shown.returncode:
        raise UserError(f"Slurm does not answer: {shown.stderr.strip()}")
    for limit in map(int, re.findall(r"(?:MaxArraySize\s*= |max_array_tasks=)(\d+)", shown.stdout)):
        if task_count > max(1, limit):
            raise UserError(
                f"This sweep has at least {task_count} tasks, but this site allows arrays of {limit}. Lower world_size."
            )


def submit(tasks: Sequence[SweepTask], config: DictConfig) -> list[QueuedJob]:
    """Queues the tasks, with the resources that `hydra.launcher` asks for."""
    import submitit  # on use, for start-up time

    copyreg.pickle(type(functools.cache(len)), _reduce_cached)
    parcels = {job: _Parcel.of(job) for job in dict.fromkeys(task.job for task in tasks)}
    arguments = [[parcels[task.job] for task in tasks], [task.rank for task in tasks], range(len(tasks))]
    try:
        with _outside_any_allocation():
            jobs = _executor(config).map_array(_Runner(), *arguments)
    except (submitit.core.utils.FailedJobError, submitit.core.utils.FailedSubmissionError) as error:
        raise UserError(f"Slurm did not take the job: {str(error).strip()}") from None
    return [QueuedJob(job.job_id, job.paths.stdout, job) for job in jobs]


def array_id(queued: Sequence[QueuedJob]) -> str:
    return queued[0].slurm_id.partition("_")[0]


def wait_for(queued: Sequence[QueuedJob]) -> dict[int, str]:
    """Waits until every task has ended. Returns the cause of each failure, by the task's place in `queued`.

    submitit's own waiting asks sacct, which not every site has, and takes SUSPENDED for an end and PREEMPTED for none.
    """
    waiting = set(range(len(queued)))
    states = dict.fromkeys(waiting, "PENDING")
    started = time.monotonic()
    next_poll = started
    while waiting:
        time.sleep(_RESULT_POLL_SECONDS)
        while waiting and _has_result(queued[min(waiting)]):  # A look at every task's file would burden the server.
            waiting.remove(min(waiting))
        now = time.monotonic()
        if not waiting or now < next_poll:
            continue
        next_poll = now + min(_MOST_QUEUE_POLL_SECONDS, 1 + (now - started) / 10)
        in_queue = slurm_states([array_id(queued)])
        if in_queue is None:  # The controller does not answer, which says nothing of the tasks.
            continue
        for number in sorted(waiting):
            before = states[number]
            state = in_queue.get(queued[number].slurm_id) or (before if before in _LAST_STATES else _GONE)
            if state in _FINAL_STATES or (state in _LAST_STATES and state == before):
                waiting.remove(number)
            states[number] = state
    failed = [number for number, task in enumerate(queued) if not _has_succeeded(task, states[number])]
    return {number: _cause(queued[number], states[number]) for number in failed}


def _has_result(task: QueuedJob) -> bool:
    return task.submitted.paths.result_pickle.exists()


def _has_succeeded(task: QueuedJob, state: str) -> bool:
    if _has_result(task):
        return task.submitted.exception() is None
    return state == "COMPLETED"  # This node may not see the file yet.


def _cause(task: QueuedJob, state: str) -> str:
    errors = _LAST_ERROR.findall(task.log.read_text(errors="replace")) if task.log.exists() else []
    if errors:
        return errors[-1]
    return "It ended with an error." if _has_result(task) else f"Slurm says it is {state}."


def _executor(config: DictConfig) -> Any:
    """Reads the keys of Hydra's submitit launcher. That launcher itself cannot return before its jobs have ended."""
    import submitit
    from hydra_plugins.hydra_submitit_launcher.config import BaseQueueConf

    given: Any = OmegaConf.to_container(config.hydra.launcher, resolve=True)
    del given["_target_"]
    executor = submitit.AutoExecutor(
        given.pop("submitit_folder"), cluster="slurm", slurm_max_num_timeout=given.pop("max_num_timeout")
    )
    general = {field.name for field in dataclasses.fields(BaseQueueConf)}
    executor.update_parameters(**{key if key in general else f"slurm_{key}": value for key, value in given.items()})
    return executor


@contextmanager
def _outside_any_allocation() -> Iterator[None]:
    """Hides the variables of an allocation that the launcher runs in. They would bind or break the tasks' srun."""
    import submitit

    kept = {name: value for name, value in os.environ.items() if name.startswith(_USERS_VARIABLES)}
    with submitit.helpers.clean_env():
        os.environ.update(kept)
        yield


@dataclass(kw_only=True)
class _Parcel:
    """A job on its way to a node. It stays pickled until the node is ready to import the launched code."""

    script: bytes
    job: bytes
    version: str
    import_folders: list[str]
    output_dir: Path

    @classmethod
    def of(cls, job: SweptJob) -> "_Parcel":
        try:
            content = hidden_urls.pickled(job)
        except Exception as error:  # Each class refuses in its own way.
            raise UserError(
                f"The script cannot be sent to Slurm: {error}. Make such values inside a function, not at the top."
            ) from None
        return cls(
            script=hidden_urls.pickled(job.point.script),
            job=content,
            version=lmprep_common.__version__,
            import_folders=[os.path.abspath(folder) for folder in sys.path],
            output_dir=job.folder,
        )


class _Runner:
    """What submitit calls on a node."""

    def __call__(self, parcel: _Parcel, rank: int | None, number: int) -> None:
        tune_allocators()
        setup_globals()
        register_resolvers()
        sys.path[:] = dict.fromkeys([*parcel.import_folders, *sys.path])
        with as_messages():
            script = hidden_urls.unpickled(parcel.script)
            try:
                _require_same_packages(script, parcel.version)
                with only_code_of(script):
                    job = hidden_urls.unpickled(parcel.job)
            except Exception as error:
                record_failure(parcel.output_dir, command=script.command, cause=cause_of(error), rank=rank)
                raise
        job.run(rank, number)

    def checkpoint(self, *arguments: Any) -> Any:
        """Tells submitit to queue the same call again when a task is preempted or runs out of time."""
        import submitit

        return submitit.helpers.DelayedSubmission(self, *arguments)


def _require_same_packages(script: Script, lmprep_version: str) -> None:
    from importlib import metadata

    versions = {"lmprep": (lmprep_version, lmprep_common.__version__)}
    for name, launched in script.imports.packages.items():
        versions[name] = (launched, metadata.version(name))
    for name, (launched, here) in versions.items():
        if launched != here:
            raise UserError(f"The job was launched with {name} {launched}, but finds {here}. Run the command again.")


def _reduce_cached(function: Any) -> Any:
    """A cached function is pickled by its name, which a compute node cannot look up if it is the script's own."""
    if function.__module__ != "__main__" and "<locals>" not in function.__qualname__:
        return function.__qualname__
    return _cached, (function.__wrapped__, function.cache_parameters())


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)
