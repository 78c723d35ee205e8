"""Times whole commands, and samples the memory of all their processes."""

import os
import select
import shutil
import statistics
import subprocess
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Measured:
    seconds: float
    process_mb: float  # the peak resident size of the largest process
    total_mb: float  # the peak of the sum over all processes, which counts shared pages once for each
    printed: str


def measure(*commands, folder):
    """Runs the commands side by side, in `folder`."""
    os.sync()  # so that no run pays for the writes of the one before
    with tempfile.TemporaryFile("w+") as log:
        started = time.perf_counter()
        running = [subprocess.Popen(list(map(str, c)), cwd=folder, stdout=log, stderr=log) for c in commands]
        largest = total = 0
        for process in running:
            ended = os.pidfd_open(process.pid)  # `wait` with a timeout polls, and would notice up to 50 ms late
            while not select.select([ended], [], [], 0.1)[0]:
                sizes = _resident_sizes(running)
                largest, total = max([largest, *sizes]), max(total, sum(sizes))
            os.close(ended)
            process.wait()
        seconds = time.perf_counter() - started
        log.seek(0)
        printed = log.read()
    if any(process.returncode for process in running):
        raise SystemExit(f"{commands} failed:\n{printed}")
    return Measured(seconds, largest / 1e6, total / 1e6, printed)


def compare(contenders, folder, rounds):
    """Takes turns, so that a slow spell of the machine hits all alike. Each writes to a folder of its own name.

    Gives the median time and the highest memory.
    """
    runs = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, commands in contenders.items():
            shutil.rmtree(folder / name, ignore_errors=True)
            (folder / name).mkdir()
            runs[name].append(measure(*commands, folder=folder))
    return {
        name: Measured(
            statistics.median(run.seconds for run in taken),
            max(run.process_mb for run in taken),
            max(run.total_mb for run in taken),
            taken[-1].printed,
        )
        for name, taken in runs.items()
    }


def _resident_sizes(roots):
    """From /proc directly: psutil would scan every process of the machine, and take a twentieth of two cores."""
    sizes, waiting = [], [root.pid for root in roots]
    while waiting:
        with suppress(OSError):
            folder = Path("/proc", str(pid := waiting.pop()))
            sizes.append(int((folder / "statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE"))
            waiting += (folder / "task" / str(pid) / "children").read_text().split()
    return sizes
