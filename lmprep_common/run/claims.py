"""How ranks share out the end of a job, through small files in one folder.

All of it is a hint. Whatever is done here may be done twice, by a task that was taken for dead, and do no harm.
"""

import os
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from lmprep_common.run.pool import run_tasks, yielding

_BEAT_SECONDS = 0.5
_PATIENCE_SECONDS = 5.0  # without a heartbeat for this long, a task is taken for dead


class TaskClaims:
    """A task is `NAME.K.claim` while it is done, and then `NAME.RUN.done`, which holds its result.

    What was there before this run began is not trusted: its owner may be dead, and its work damaged since.
    """

    def __init__(self, folder: Path, world_size: int) -> None:
        self._folder, self._run = folder, secrets.token_hex(6)
        self._poll_seconds, self._patience = 0.01 * world_size**0.5, _PATIENCE_SECONDS
        self._old = set(self.names())
        self._done: dict[str, str] = {}

    def names(self) -> list[str]:
        return fresh_listing(self._folder)

    def mark(self, name: str, is_there: bool = True) -> None:
        """Writing a mark again is its heartbeat."""
        path = self._folder / name
        path.write_text(secrets.token_hex(4)) if is_there else path.unlink(missing_ok=True)

    def lead(self, task: str, work: Callable[[], None], is_over: Callable[[], bool]) -> None:
        """Does `work`, or waits for the rank that does."""
        while not is_over():
            with self._claimed(task) as claim:
                if claim:
                    try:
                        return None if is_over() else work()
                    finally:
                        self.mark(claim, False)
            time.sleep(self._poll_seconds)
            self._wait_for([task], lambda: is_over() or self._claim_of(task) not in self.names())

    def share(
        self, stage: str, total: int, work: Callable[[int], bytes], workers: int, did: Callable[[int | None], None]
    ) -> None:
        """Returns once all ranks together have done `work` for each number. `did` hears of those done here."""

        def attempt(number: int) -> Iterator[int]:
            with self._claimed(task := f"{stage}-{number}") as claim:
                if claim:
                    partial = self._folder / f"{secrets.token_hex(8)}.partial"
                    partial.write_bytes(work(number))
                    partial.rename(self._folder / f"{task}.{self._run}.done")
                    yield number

        def unclaimed(numbers: list[int]) -> Iterator[int]:
            names, listed_at = set(), 0.0
            for number in numbers:
                if time.monotonic() - listed_at > 1:
                    names, listed_at = set(self.names()), time.monotonic()
                if self._claim_of(f"{stage}-{number}") not in names:
                    yield number

        for round in count():
            if not (left := self.left(stage, range(total))):
                return
            time.sleep(self._poll_seconds * bool(round))
            if free := list(unclaimed(left)):
                run_tasks(yielding(attempt), unclaimed(free), min(workers, len(free)) * (len(free) > 1), did)
            else:
                self._wait_for([f"{stage}-{n}" for n in left], lambda: not self.left(stage, left[:1]))

    def left(self, stage: str, numbers: range | list[int]) -> list[int]:
        self._done |= {n.partition(".")[0]: n for n in self.names() if n.endswith(".done") and n not in self._old}
        return [number for number in numbers if f"{stage}-{number}" not in self._done]

    def result(self, stage: str, number: int) -> bytes:
        return (self._folder / self._done[f"{stage}-{number}"]).read_bytes()

    def old_results(self, stage: str) -> Callable[[int], bytes]:
        names = {name.partition(".")[0]: name for name in self._old if name.endswith(".done")}
        return lambda number: self._read(names.get(f"{stage}-{number}"))

    def wait_while_alive(self, name: str, is_over: Callable[[], bool]) -> bool:
        """False if the heartbeat at `name` stops first."""
        beat, heard_at = self._read(name), time.monotonic()
        while not is_over():
            time.sleep(self._poll_seconds)
            if (latest := self._read(name)) != beat:
                beat, heard_at = latest, time.monotonic()
            elif time.monotonic() - heard_at > self._patience:
                return False
        return True

    def _wait_for(self, tasks: list[str], is_over: Callable[[], bool]) -> None:
        """Watches the first. If that is dead, the others have had time enough too."""
        claims = list(map(self._claim_of, tasks))
        if not self.wait_while_alive(claims[0], is_over):
            self._old.update(claims)
            self._patience *= 1.5  # or a slow file system could have ranks take over from each other for ever

    def _read(self, name: str | None) -> bytes:
        with suppress(FileNotFoundError):
            return (self._folder / name).read_bytes() if name else b""
        return b""

    def _claim_of(self, task: str) -> str:
        return next(name for attempt in count() if (name := f"{task}.{attempt}.claim") not in self._old)

    @contextmanager
    def _claimed(self, task: str) -> Iterator[str | None]:
        try:
            descriptor = os.open(
                self._folder / (claim := self._claim_of(task)), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666
            )
        except FileExistsError:
            descriptor = None
        if descriptor is None:
            yield None
            return
        os.close(descriptor)

        def beat() -> None:
            while not stopped.wait(_BEAT_SECONDS):
                with suppress(OSError), (self._folder / claim).open("r+") as file:
                    file.write(secrets.token_hex(4))

        stopped = threading.Event()
        threading.Thread(target=beat, daemon=True).start()
        try:
            yield claim
        finally:
            stopped.set()


def fresh_listing(folder: Path) -> list[str]:
    """NFS may answer from its cache until this node changes the folder."""
    with suppress(OSError):
        os.utime(folder)
    return os.listdir(folder)
