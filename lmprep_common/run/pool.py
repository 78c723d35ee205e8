"""Forked workers that stream results back, and that never hang or outlive their job.

Forking lets them inherit the loaded tokenizer and any function, even a lambda. The standard pools do not fit:
one hangs when a worker is killed, and neither lets a task report as it goes.
"""

import ctypes
import enum
import functools
import gc
import math
import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

from lmprep_common import UserError
from lmprep_common.storage.files import unnamed_file

Task = TypeVar("Task")
Report = Callable[[Any], None]
# In each worker, a session gives the function that does a task. Any of the worker's threads may report.
Session = Callable[[Report], AbstractContextManager[Callable[[Task], None]]]

_TICK_SECONDS = 0.25
_SLOT_BYTES = 2  # of a slot's number in a pipe
_NO_MORE = 0xFFFF  # in place of a slot's number
# Options of glibc's mallopt, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
# A terminal and Slurm signal every process of a job. The parent alone decides what follows.
_IGNORED_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


class WorkerError(UserError):
    """An exception from a script's code in a worker. Its arguments are the traceback and the exception alone."""

    def __str__(self) -> str:
        return f"A worker failed. workers=0 runs it under a debugger.\n{self.args[0]}"

    @property
    def cause(self) -> str:
        return self.args[1]


def usable_cpus() -> int:
    """How many CPUs this job may use. `os.cpu_count` is the whole node's, whatever Slurm or a container allows."""
    limits = [os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits = [len(os.sched_getaffinity(0))]
    with suppress(KeyError, ValueError):
        limits.append(int(os.environ["SLURM_CPUS_PER_TASK"]))
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        limits.append(math.ceil(int(quota) / int(period)))
    return max(1, min(limits))


def tune_allocators() -> None:
    """Keeps freed memory for reuse. Handing each batch's back to the system costs a sixth of a job's time."""
    gc.set_threshold(50_000)
    with suppress(AttributeError):  # only glibc has mallopt
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, 64 << 20)
        mallopt(_M_MMAP_THRESHOLD, 16 << 20)


def exit_with_parent() -> None:
    """Has this forked process end as soon as the one that started it does."""

    def watch() -> None:
        parent = multiprocessing.parent_process()
        if parent:
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def yielding(work: Callable[[Task], Iterable[Any]]) -> Session[Task]:
    """The session of a function that yields its results."""

    def do(report: Report, task: Task) -> None:
        for result in work(task):
            report(result)

    return lambda report: nullcontext(functools.partial(do, report))


def run_tasks(session: Session[Task], tasks: Iterable[Task], workers: int, receive: Report) -> None:
    """Starts the tasks in the order given; with no workers, in this process.

    `receive` gets all that is reported, and None when nothing is for a moment.
    """
    if not workers:
        with session(_one_at_a_time(receive)) as do:
            for task in tasks:
                do(task)
        return
    with suppress(AttributeError):  # or every worker would inherit what loading a tokenizer left free
        ctypes.CDLL(None).malloc_trim(0)
    queue = _TaskQueue(workers)
    processes: dict[Connection, BaseProcess] = {}
    try:
        for _ in range(workers):
            _fork_worker(session, queue, processes)
        queue.start_feeding(tasks)  # in a thread, so only after the last fork
        _receive_all(processes, queue, receive)
    finally:
        for process in processes.values():
            process.kill()
        for process in processes.values():
            process.join()
        queue.close()


class _Outcome(enum.Enum):
    RESULT = enum.auto()
    ERROR = enum.auto()
    DONE = enum.auto()


class _Message(NamedTuple):
    """What a worker sends to its parent."""

    outcome: _Outcome
    value: Any = None


class _SlotPipe:
    """Carries slots' numbers. Each is written and read in one call, so any number of processes may share an end."""

    def __init__(self, files: ExitStack) -> None:
        read_fd, write_fd = os.pipe()
        self._reader = files.enter_context(open(read_fd, "rb", buffering=0))  # noqa: SIM115  # the stack closes it
        self._writer = files.enter_context(open(write_fd, "wb", buffering=0))  # noqa: SIM115

    def put(self, slot: int) -> None:
        self._writer.write(slot.to_bytes(_SLOT_BYTES))

    def get(self) -> int:
        return int.from_bytes(self._reader.read(_SLOT_BYTES))


class _TaskQueue:
    """Tasks wait in *slots*, which are files in memory, since a batch is too large for a pipe."""

    def __init__(self, workers: int) -> None:
        self.failure: Exception | None = None  # raised while the tasks were made
        self._workers = workers
        self._files = ExitStack()
        self._slots: list[IO[bytes]] = [self._files.enter_context(unnamed_file()) for _ in range(workers + 1)]
        self._filled = _SlotPipe(self._files)
        self._free = _SlotPipe(self._files)
        self._feeder: threading.Thread | None = None
        self._is_closed = False
        for slot in range(len(self._slots)):
            self._free.put(slot)

    def start_feeding(self, tasks: Iterable[Any]) -> None:
        self._feeder = threading.Thread(target=self._feed, args=(tasks,), daemon=True)
        self._feeder.start()

    def tasks(self) -> Iterator[Any]:
        """In a worker: the tasks that fall to it."""
        while (slot := self._filled.get()) != _NO_MORE:
            self._slots[slot].seek(0)
            task = pickle.load(self._slots[slot])
            self._free.put(slot)
            yield task

    def close(self) -> None:
        self._is_closed = True
        self._free.put(0)  # wakes the feeder
        if self._feeder and self._feeder.is_alive():  # a thread left inside a C library can crash the exit
            self._feeder.join(1)
        self._files.close()

    def _feed(self, tasks: Iterable[Any]) -> None:
        try:
            for task in tasks:
                slot = self._free.get()
                if self._is_closed:
                    return
                self._slots[slot].seek(0)
                pickle.dump(task, self._slots[slot], pickle.HIGHEST_PROTOCOL)
                self._filled.put(slot)
            for _ in range(self._workers):
                self._filled.put(_NO_MORE)
        except Exception as error:
            self.failure = error


def _fork_worker(session: Session[Any], queue: _TaskQueue, processes: dict[Connection, BaseProcess]) -> None:
    """Enters the worker in `processes` before a signal can be handled, so that it is sure to be killed."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_serve, args=(session, queue, theirs))
    with _signals_held():
        process.start()
        processes[ours] = process
    theirs.close()


def _receive_all(processes: dict[Connection, BaseProcess], queue: _TaskQueue, receive: Report) -> None:
    busy = set(processes)
    while busy and not queue.failure:
        ready: list[Any] = multiprocessing.connection.wait(busy, _TICK_SECONDS)
        if not ready:
            receive(None)
        for connection in ready:
            message = _next_message(connection, processes[connection])
            if message.outcome is _Outcome.ERROR:
                raise message.value
            if message.outcome is _Outcome.RESULT:
                receive(message.value)
            else:
                busy.remove(connection)
        # A process that the script started may hold a dead worker's pipe open.
        for connection in busy:
            if processes[connection].exitcode is not None and not connection.poll():
                raise _death_of(processes[connection])
    if queue.failure:
        raise queue.failure


def _one_at_a_time(function: Report) -> Report:
    lock = threading.Lock()

    def call(value: Any) -> None:
        with lock:
            function(value)

    return call


@contextmanager
def _signals_held() -> Iterator[None]:
    """Blocks signals, so that none can reach a new worker before it ignores them."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _IGNORED_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _next_message(connection: Connection, process: BaseProcess) -> _Message:
    try:
        return connection.recv()
    except (EOFError, OSError):
        process.join()
        raise _death_of(process) from None


def _death_of(process: BaseProcess) -> UserError:
    code = process.exitcode or 0
    cause = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
    hint = " If memory ran out, use fewer workers." if code == -signal.SIGKILL else ""
    return UserError(f"Worker {process.pid} {cause}.{hint} The same command resumes the job.")


def _serve(session: Session[Any], queue: _TaskQueue, connection: Connection) -> None:
    """The whole life of a worker."""
    for number in _IGNORED_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _IGNORED_SIGNALS)
    exit_with_parent()
    gc.freeze()  # collecting inherited objects would copy every page that holds one
    send = _one_at_a_time(connection.send)
    with suppress(BrokenPipeError):
        try:
            with session(lambda result: send(_Message(_Outcome.RESULT, result))) as do:
                for task in queue.tasks():
                    do(task)
        except Exception as error:
            send(_Message(_Outcome.ERROR, _portable(error)))
        else:
            send(_Message(_Outcome.DONE))


def _portable(error: Exception) -> Exception:
    """The error to send to the parent. Ours cross as they are, and one from a script's code needs its traceback."""
    is_ours = isinstance(error, UserError) and type(error).__module__.startswith("lmprep_common")
    is_from_the_system = isinstance(error, OSError) and error.errno and not hasattr(error, "__notes__")
    if is_ours or is_from_the_system:
        return error
    trace = "".join(traceback.format_exception(error))
    cause = " ".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", [])])
    return WorkerError(trace, cause)
