"""Whether a task still lives: by its process on this node, by Slurm's queue, or else by its heartbeat."""

import os
import subprocess
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

BEAT_SECONDS = 2.0
_SILENCE_SECONDS = 60.0  # which allows for a busy file server, and for clocks that differ
_SLURM_SECONDS = 30
# Places in /proc/PID/stat, counted from the field after the program's name.
_STATE_FIELD = 0
_START_FIELD = 19


@contextmanager
def heartbeat(beat: Callable[[], object], seconds: float) -> Iterator[None]:
    """Calls `beat` every so often, in a thread. A beat that cannot be written is skipped."""
    stopped = threading.Event()

    def repeat() -> None:
        while not stopped.wait(seconds):
            with suppress(OSError):
                beat()

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()


@dataclass(kw_only=True)
class Process:
    pid: int
    node: str | None  # names the running kernel and its set of pids; None without /proc
    started: str | None  # tells it from a later process with the same pid

    @classmethod
    def current(cls) -> Self:
        return cls(pid=os.getpid(), node=_this_node(), started=_start_of(os.getpid()))

    def is_alive(self, heartbeat: Path) -> bool:
        """`heartbeat` is a file that the process keeps touching."""
        if self.node and self.node == _this_node() and not _is_hidden(self.pid):
            return _start_of(self.pid) == self.started
        try:
            with heartbeat.open("rb") as file:  # unlike stat, opening makes NFS ask the server
                return time.time() - os.fstat(file.fileno()).st_mtime < _SILENCE_SECONDS
        except OSError:
            return False


def slurm_states(task_ids: Collection[str]) -> dict[str, str] | None:
    """Returns the state of each task that Slurm still remembers, or None if Slurm cannot be asked from here."""
    if not task_ids:
        return {}
    arrays = ",".join(sorted({task_id.partition("_")[0] for task_id in task_ids}))
    command = ["squeue", "--noheader", "--array", "--states=all", "--format=%i|%T", f"--jobs={arrays}"]
    try:
        shown = subprocess.run(command, capture_output=True, text=True, timeout=_SLURM_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return None
    if shown.returncode and "Invalid job id" not in shown.stderr:
        return None
    states = {}
    for line in shown.stdout.splitlines():
        task_id, _, state = line.strip().partition("|")
        states[task_id] = state
    return states


def _this_node() -> str | None:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    except OSError:
        return None


def _start_of(pid: int) -> str | None:
    """Returns None for a process that has ended, also if its parent has not yet heard of that."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
    except OSError:
        return None
    return None if fields[_STATE_FIELD] in "ZX" else fields[_START_FIELD]


def _is_hidden(pid: int) -> bool:
    """Many clusters keep other users' processes out of /proc."""
    try:
        os.kill(pid, 0)  # sends nothing
    except OSError as error:
        return isinstance(error, PermissionError)
    return False
