"""Forked workers that stream results back, and that never hang or outlive their job.

Forking lets them inherit the loaded tokenizer and any function, even a lambda. The standard pools do not fit:
one hangs when a worker is killed, and neither lets a task report as it goes.
"""

import ctypes
import gc
import multiprocessing
import os
import queue
import signal
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

from lmprep_common import UserError

Task = TypeVar("Task")
Result = TypeVar("Result")

_TICK_SECONDS = 0.25
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h
# A terminal and Slurm signal every process of a job. The parent alone decides what follows.
_IGNORED_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


def usable_cpus() -> int:
    """`os.cpu_count` is the whole node's, whatever Slurm or a container allows."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    with suppress(KeyError, ValueError):
        limits.append(int(os.environ["SLURM_CPUS_PER_TASK"]))
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        limits.append(-(-int(quota) // int(period)))
    return max(1, min(limits))


def tune_allocators() -> None:
    """Batches come and go by the megabyte. Handing each back to the system costs a sixth of a job's time."""
    gc.set_threshold(50_000)
    with suppress(AttributeError):  # only glibc has mallopt
        for option, size in ((_M_TRIM_THRESHOLD, 64 << 20), (_M_MMAP_THRESHOLD, 16 << 20)):
            ctypes.CDLL(None).mallopt(option, size)


@contextmanager
def results_of(
    work: Callable[[Task], Iterable[Result]], tasks: Iterable[Task], workers: int
) -> Iterator[Iterator[Result | None]]:
    """All that `work` yields, in any order, with a None whenever nothing has come for a moment."""
    if not workers:
        yield (result for task in tasks for result in work(task))
        return
    context = multiprocessing.get_context("fork")
    waiting: queue.Queue[Any] = queue.Queue(2)
    events: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
    stopped = threading.Event()
    processes, threads = [], [threading.Thread(target=_feed, args=(tasks, waiting, events, stopped), daemon=True)]
    try:
        for _ in range(workers):  # every fork comes before the first thread
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(work, theirs))
            with _signals_held():
                process.start()
                processes.append(process)
            theirs.close()
            threads.append(threading.Thread(target=_drive, args=(ours, waiting, events, stopped), daemon=True))
        for thread in threads:
            thread.start()
        yield _collect(events, processes)
    finally:
        stopped.set()
        for process in processes:
            process.kill()
        for process in processes:
            process.join()
        if threads[0].is_alive():  # a thread left inside a C library can crash the interpreter's exit
            threads[0].join(1)


@contextmanager
def _signals_held() -> Iterator[None]:
    """So that a signal cannot reach a new worker before it ignores them."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _IGNORED_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _collect(events: queue.SimpleQueue[tuple[str, Any]], processes: list[Any]) -> Iterator[Any]:
    busy = len(processes)
    while busy:
        try:
            kind, value = events.get(timeout=_TICK_SECONDS)
        except queue.Empty:
            kind, value = "tick", None
        if kind == "error":
            raise value
        if kind != "result":
            _require_alive(processes)
        if kind == "idle":
            busy -= 1
        else:
            yield value


def _require_alive(processes: list[Any]) -> None:
    for process in processes:
        if (code := process.exitcode) is not None:
            cause = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
            hint = " If memory ran out, use fewer workers." if code == -signal.SIGKILL else ""
            raise UserError(f"Worker {process.pid} {cause}.{hint} The same command resumes the job.")


def _feed(tasks: Iterable[Any], waiting: queue.Queue[Any], events: Any, stopped: threading.Event) -> None:
    def offer(task: Any) -> bool:
        while not stopped.is_set():
            with suppress(queue.Full):
                waiting.put(task, timeout=_TICK_SECONDS)
                return True
        return False

    try:
        if all(map(offer, tasks)):
            offer(None)
    except Exception as error:
        events.put(("error", error))


def _drive(connection: Connection, waiting: queue.Queue[Any], events: Any, stopped: threading.Event) -> None:
    """Keeps one worker busy. If the worker dies, this just ends: `_collect` sees the death and names it."""
    with suppress(EOFError, OSError):
        while not stopped.is_set():
            try:
                task = waiting.get(timeout=_TICK_SECONDS)
            except queue.Empty:
                continue
            if task is None:
                waiting.put(None)  # for the next worker
                events.put(("idle", None))
                stopped.wait()  # closing the connection now would end the worker, which looks like a death
                return
            connection.send(task)
            while (event := connection.recv()) is not None:
                events.put(event)


def _serve(work: Callable[[Any], Iterable[Any]], connection: Connection) -> None:
    for number in _IGNORED_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _IGNORED_SIGNALS)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    gc.freeze()  # collecting inherited objects would copy every page that holds one
    with suppress(EOFError, ConnectionError):
        while True:
            task = connection.recv()
            try:
                for result in work(task):
                    connection.send(("result", result))
            except Exception as error:
                connection.send(("error", _portable(error)))
                threading.Event().wait()  # to be killed; ending the task would count it as done
            connection.send(None)


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _portable(error: Exception) -> Exception:
    """Our own errors cross to the parent as they are. One from a script's code needs its traceback."""
    if type(error) is UserError or (isinstance(error, OSError) and error.errno and not hasattr(error, "__notes__")):
        return error
    return UserError(
        "A worker failed. workers=0 runs it under a debugger.\n" + "".join(traceback.format_exception(error))
    )
