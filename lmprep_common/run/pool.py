"""Forked workers that stream results back, and that never hang or outlive their job.

Forking lets them inherit the loaded tokenizer and any function, even a lambda. The standard pools do not fit:
one hangs when a worker is killed, and neither lets a task report as it goes.
"""

import ctypes
import gc
import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, TypeVar

from lmprep_common import UserError
from lmprep_common.storage.files import unnamed_file

Task = TypeVar("Task")
Report = Callable[[Any], None]
# In each worker, a session gives the function that does a task. Any of the worker's threads may report.
Session = Callable[[Report], AbstractContextManager[Callable[[Task], None]]]

_TICK_SECONDS = 0.25
_NO_MORE = 0xFFFF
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


def yielding(work: Callable[[Task], Iterable[Any]]) -> Session[Task]:
    """The session of a function that yields its results."""

    def do(report: Report, task: Task) -> None:
        for result in work(task):
            report(result)

    return lambda report: nullcontext(lambda task: do(report, task))


def run_tasks(session: Session[Task], tasks: Iterable[Task], workers: int, receive: Report) -> None:
    """Tasks start in the order given. `receive` gets all that is reported, and None when nothing is for a moment."""
    if not workers:
        with session(_one_at_a_time(receive)) as do:
            for task in tasks:
                do(task)
        return
    context, processes, failures = multiprocessing.get_context("fork"), {}, list[Exception]()
    with suppress(AttributeError):  # or every worker would inherit what loading a tokenizer left free
        ctypes.CDLL(None).malloc_trim(0)
    tray = _Tray(workers + 1)
    feeder = threading.Thread(target=tray.fill, args=(tasks, workers, failures), daemon=True)
    try:
        for _ in range(workers):  # every fork comes before the feeder's thread
            ours, theirs = context.Pipe(duplex=False)
            process = context.Process(target=_serve, args=(session, tray, theirs))
            with _signals_held():
                process.start()
                processes[ours] = process
            theirs.close()
        feeder.start()
        busy = set(processes)
        while busy and not failures:
            ready: list[Any] = multiprocessing.connection.wait(busy, _TICK_SECONDS)
            for connection in ready:
                kind, value = _next_event(connection, processes[connection])
                if kind == "error":
                    raise value
                receive(value) if kind == "result" else busy.remove(connection)
            if not ready:
                receive(None)
            # A process that the script started may hold a dead worker's pipe open.
            if dead := [processes[each] for each in busy if processes[each].exitcode is not None and not each.poll()]:
                raise _death_of(dead[0])
        if failures:
            raise failures[0]
    finally:
        for process in processes.values():
            process.kill()
        for process in processes.values():
            process.join()
        tray.close(feeder)


class _Tray:
    """Tasks wait in files in memory, and pipes carry only the files' numbers. A batch is too large for a pipe."""

    def __init__(self, slots: int) -> None:
        self._files = ExitStack()
        self._slots = [self._files.enter_context(unnamed_file()) for _ in range(slots)]
        (self._take, self._offer), (self._reuse, self._free) = (
            (self._open(reading, "rb"), self._open(writing, "wb")) for reading, writing in (os.pipe(), os.pipe())
        )
        self._is_closed = False
        self._free.write(b"".join(slot.to_bytes(2) for slot in range(slots)))

    def _open(self, descriptor: int, mode: str) -> Any:
        return self._files.enter_context(open(descriptor, mode, buffering=0))

    def fill(self, tasks: Iterable[Any], workers: int, failures: list[Exception]) -> None:
        try:
            for task in tasks:
                slot = int.from_bytes(self._reuse.read(2))
                if self._is_closed:
                    return
                self._slots[slot].seek(0)
                pickle.dump(task, self._slots[slot], pickle.HIGHEST_PROTOCOL)
                self._offer.write(slot.to_bytes(2))
            self._offer.write(_NO_MORE.to_bytes(2) * workers)
        except Exception as error:
            failures.append(error)

    def tasks(self) -> Iterator[Any]:
        while (slot := int.from_bytes(self._take.read(2))) != _NO_MORE:
            self._slots[slot].seek(0)
            task = pickle.load(self._slots[slot])
            self._free.write(slot.to_bytes(2))
            yield task

    def close(self, feeder: threading.Thread) -> None:
        self._is_closed = True
        self._free.write(bytes(2))
        if feeder.is_alive():  # a thread left inside a C library can crash the interpreter's exit
            feeder.join(1)
        self._files.close()


def _one_at_a_time(function: Report) -> Report:
    def call(value: Any, lock: Any = threading.Lock()) -> None:  # noqa: B008
        with lock:
            function(value)

    return call


@contextmanager
def _signals_held() -> Iterator[None]:
    """So that a signal cannot reach a new worker before it ignores them."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _IGNORED_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _next_event(connection: Any, process: Any) -> tuple[str, Any]:
    try:
        return connection.recv()
    except (EOFError, OSError):
        process.join()
        raise _death_of(process) from None


def _death_of(process: Any) -> UserError:
    code = process.exitcode
    cause = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
    hint = " If memory ran out, use fewer workers." if code == -signal.SIGKILL else ""
    return UserError(f"Worker {process.pid} {cause}.{hint} The same command resumes the job.")


def _serve(session: Session[Any], tray: _Tray, connection: Any) -> None:
    for number in _IGNORED_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _IGNORED_SIGNALS)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    gc.freeze()  # collecting inherited objects would copy every page that holds one
    send = _one_at_a_time(connection.send)
    with suppress(BrokenPipeError):
        try:
            with session(lambda result: send(("result", result))) as do:
                for task in tray.tasks():
                    do(task)
        except Exception as error:
            send(("error", _portable(error)))
        else:
            send(("done", None))


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _portable(error: Exception) -> Exception:
    """Our own errors cross to the parent as they are. One from a script's code needs its traceback."""
    is_ours = isinstance(error, UserError) and type(error).__module__.startswith("lmprep_common")
    if is_ours or (isinstance(error, OSError) and error.errno and not hasattr(error, "__notes__")):
        return error
    return UserError(
        "A worker failed. workers=0 runs it under a debugger.\n" + "".join(traceback.format_exception(error))
    )
