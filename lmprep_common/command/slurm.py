"""What launching on Slurm needs beyond submitit: checks, the true state of tasks, and the causes of failures."""

import copyreg
import functools
import re
import shutil
import subprocess
import time
from pathlib import Path
from typing import Any

import submitit
from submitit.slurm.slurm import SlurmInfoWatcher

from lmprep_common import UserError

_FINAL = ("COMPLETED", "CANCELLED", "FAILED")
_ENDED = (*_FINAL, "TIMEOUT", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "BOOT_FAIL", "DEADLINE")
_GONE = "gone from the queue"


def get_ready(tasks: int) -> None:
    if not all(map(shutil.which, ("sbatch", "srun", "scontrol", "squeue"))):
        raise UserError("cluster=slurm needs Slurm's sbatch, srun, squeue and scontrol. Run it on the login node.")
    shown = subprocess.run(["scontrol", "show", "config"], capture_output=True, text=True)
    if shown.returncode:
        raise UserError(f"Slurm does not answer: {shown.stderr.strip()}")
    limits = re.findall(r"(?:MaxArraySize\s*= |max_array_tasks=)(\d+)", shown.stdout)
    if limits and tasks > max(1, limit := min(map(int, limits))):
        raise UserError(f"This sweep has {tasks} tasks, but this site allows arrays of {limit}. Lower world_size.")
    submitit.SlurmJob.watcher = _QueueWatcher(delay_s=30)
    copyreg.pickle(type(functools.cache(len)), _reduce_cached)


class _QueueWatcher(SlurmInfoWatcher):
    """submitit asks sacct, which not every site has, and takes SUSPENDED for an end and PREEMPTED for none."""

    def is_done(self, job_id: str, mode: str = "standard") -> bool:
        self.get_info(job_id, mode)
        return job_id in self._finished

    def update(self) -> None:
        if not (waiting := self._registered - self._finished):
            return
        arrays = ",".join({job_id.partition("_")[0] for job_id in waiting})
        command = ["squeue", "--noheader", "--array", "--states=all", "--format=%i|%T", f"--jobs={arrays}"]
        shown, self._last_status_check = subprocess.run(command, capture_output=True, text=True), time.time()
        if shown.returncode and "Invalid job id" not in shown.stderr:
            return  # the controller does not answer, which says nothing of the tasks
        states = dict(line.strip().partition("|")[::2] for line in shown.stdout.splitlines())
        for job_id in waiting:
            before = self._info_dict.get(job_id, {}).get("State")
            state = states.get(job_id) or (before if before in _ENDED else _GONE)
            # A task that is being requeued may show its last end for a moment.
            if state in (*_ENDED, _GONE) and (state == before or state in _FINAL):
                self._finished.add(job_id)
            self._info_dict[job_id] = {"State": state}


def _reduce_cached(function: Any) -> Any:
    """A cached function is pickled by its name, which a compute node cannot look up if it is the script's own."""
    if function.__module__ != "__main__" and "<locals>" not in function.__qualname__:
        return function.__qualname__
    return _cached, (function.__wrapped__, function.cache_parameters())


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def failures(logs: Path, tasks: list[str], error: Exception) -> str:
    """Waits for every task, since the launcher gives up at the first that fails."""
    ids = [path.name.removesuffix("_submitted.pkl") for path in logs.glob("*/*_submitted.pkl")]
    if not ids:
        return f"Slurm did not take the job: {str(error).strip()}"
    lines = []
    for index, job_id in sorted((int(job_id.partition("_")[2] or 0), job_id) for job_id in ids):
        job: Any = submitit.SlurmJob(logs / "%j", job_id)
        job.wait()
        if not job.paths.result_pickle.exists() or job.exception():
            text = job.paths.stdout.read_text(errors="replace") if job.paths.stdout.exists() else ""
            causes = re.findall(
                r"^error: (?:A worker failed(?s:.*?)^(?=\w+(?:Error|Exception)\b))?(.*)", text, re.MULTILINE
            )
            cause = causes[-1] if causes else f"Slurm says it is {job.get_info(mode='force').get('State', _GONE)}."
            lines.append(f"  {tasks[index]} (job {job_id}): {cause}\n    log: {job.paths.stdout}")
    heading = f"{len(lines)} of {len(ids)} tasks failed. The same command does only what is missing."
    return "\n".join([heading, *lines[:10]]) if lines else ""
