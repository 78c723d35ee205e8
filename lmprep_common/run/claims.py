"""How ranks share out the end of a job, through small files in one folder.

All of it is a hint. Whatever is done here may be done twice, by a task that was taken for dead, and do no harm.
"""

import functools
import os
import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path

from lmprep_common.run.liveness import heartbeat
from lmprep_common.run.pool import run_tasks, yielding
from lmprep_common.run.work_folder import fresh_listing

_BEAT_SECONDS = 0.5
_PATIENCE_SECONDS = 5.0  # without a heartbeat for this long, a task is taken for dead
_LISTING_SECONDS = 1.0  # for which a listing of the claims is reused


class TaskClaims:
    """While a task is done, it has a file `TASK.ATTEMPT.claim`. Afterwards, `TASK.RUN.done` holds its result.

    A *stage* is a series of tasks, named `STAGE-NUMBER`. A *mark* is any other file there, whose meaning is the
    caller's. Files from before this run began are not trusted: their owner may be dead, and its work damaged since.
    """

    def __init__(self, folder: Path, world_size: int) -> None:
        self._folder = folder
        self._run = secrets.token_hex(6)
        self._poll_seconds = 0.01 * world_size**0.5
        self._patience = _PATIENCE_SECONDS
        self._untrusted = set(self.names())
        self._results: dict[str, str] = {}  # the file of each task that is known to be done

    def names(self) -> list[str]:
        return fresh_listing(self._folder)

    def mark(self, name: str) -> None:
        """Sets a mark. Setting it again is its heartbeat."""
        (self._folder / name).write_text(secrets.token_hex(4))

    def unmark(self, name: str) -> None:
        (self._folder / name).unlink(missing_ok=True)

    def trust_if_alive(self, task: str) -> None:
        """Respects a claim from before this run began, if its owner shows a heartbeat within moments."""
        claims = [name for name in self._untrusted if name.startswith(f"{task}.") and name.endswith(".claim")]
        beats = {claim: self._read(claim) for claim in claims}
        deadline = time.monotonic() + min(3 * _BEAT_SECONDS, self._patience)
        while claims and time.monotonic() < deadline:
            time.sleep(self._poll_seconds)
            alive = [claim for claim in claims if self._read(claim) != beats[claim]]
            if alive:
                self._untrusted.difference_update(alive)
                return

    def run_once(self, task: str, work: Callable[[], None], is_over: Callable[[], bool]) -> None:
        """Does `work`, or waits for the rank that does, until `is_over`."""
        while not is_over():
            claim = self._try_to_claim(task)
            if claim:
                with self._heartbeat(claim):
                    try:
                        if not is_over():
                            work()
                    finally:
                        self.unmark(claim)
                return
            time.sleep(self._poll_seconds)
            self._wait_for([task], lambda: is_over() or self._claim_of(task) not in self.names())

    def run_shared(
        self,
        stage: str,
        task_count: int,
        work: Callable[[int], bytes],
        workers: int,
        on_done: Callable[[int | None], None] = lambda number: None,
    ) -> None:
        """Returns once all ranks together have done `work` for each number below `task_count`.

        `on_done` hears the number of each task that this rank has done, and None now and then.
        """
        attempt = yielding(functools.partial(self._attempt, stage, work))
        left = self.left(stage, range(task_count))
        while left:
            free = list(self._unclaimed(stage, left))
            if free:
                forks = min(workers, len(free)) if len(free) > 1 else 0
                run_tasks(attempt, self._unclaimed(stage, free), forks, on_done)
            else:
                tasks = [f"{stage}-{number}" for number in left]
                self._wait_for(tasks, functools.partial(self._is_done, stage, left[0]))
            left = self.left(stage, range(task_count))
            if left:
                time.sleep(self._poll_seconds)

    def left(self, stage: str, numbers: Iterable[int]) -> list[int]:
        """Those of a stage's tasks that no rank has done since this run began."""
        self._results |= _results_among(name for name in self.names() if name not in self._untrusted)
        return [number for number in numbers if f"{stage}-{number}" not in self._results]

    def result(self, stage: str, number: int) -> bytes:
        return (self._folder / self._results[f"{stage}-{number}"]).read_bytes()

    def earlier_result(self, stage: str, number: int) -> bytes:
        """What an earlier run left as the result of a task, which the caller must check. Empty if there is none."""
        name = self._earlier_results.get(f"{stage}-{number}")
        return self._read(name) if name else b""

    def wait_while_alive(self, name: str, is_over: Callable[[], bool]) -> bool:
        """Waits until `is_over`. Returns False if the heartbeat in the file `name` stops first."""
        beat = self._read(name)
        heard_at = time.monotonic()
        while not is_over():
            time.sleep(self._poll_seconds)
            latest = self._read(name)
            if latest != beat:
                beat = latest
                heard_at = time.monotonic()
            elif time.monotonic() - heard_at > self._patience:
                return False
        return True

    @functools.cached_property
    def _earlier_results(self) -> dict[str, str]:
        return _results_among(self._untrusted)

    def _is_done(self, stage: str, number: int) -> bool:
        return not self.left(stage, [number])

    def _attempt(self, stage: str, work: Callable[[int], bytes], number: int) -> Iterator[int]:
        """Does a task, unless another rank has claimed it, and then yields its number."""
        task = f"{stage}-{number}"
        claim = self._try_to_claim(task)
        if claim:
            with self._heartbeat(claim):
                partial = self._folder / f"{secrets.token_hex(8)}.partial"
                partial.write_bytes(work(number))
                partial.rename(self._folder / f"{task}.{self._run}.done")
                yield number

    def _unclaimed(self, stage: str, numbers: list[int]) -> Iterator[int]:
        names = set(self.names())
        listed_at = time.monotonic()
        for number in numbers:
            if time.monotonic() - listed_at > _LISTING_SECONDS:
                names = set(self.names())
                listed_at = time.monotonic()
            if self._claim_of(f"{stage}-{number}") not in names:
                yield number

    def _wait_for(self, tasks: list[str], is_over: Callable[[], bool]) -> None:
        """Watches the first task. If its owner is dead, the others have had time enough too, and all are free."""
        claims = [self._claim_of(task) for task in tasks]
        if not self.wait_while_alive(claims[0], is_over):
            self._untrusted.update(claims)
            self._patience *= 1.5  # or a slow file system could have ranks take over from each other for ever

    def _read(self, name: str) -> bytes:
        try:
            return (self._folder / name).read_bytes()
        except FileNotFoundError:
            return b""

    def _claim_of(self, task: str) -> str:
        """The name of the task's first attempt that is not known to be dead."""
        attempt = 0
        while f"{task}.{attempt}.claim" in self._untrusted:
            attempt += 1
        return f"{task}.{attempt}.claim"

    def _try_to_claim(self, task: str) -> str | None:
        claim = self._claim_of(task)
        try:
            os.close(os.open(self._folder / claim, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666))
        except FileExistsError:
            return None
        return claim

    def _heartbeat(self, claim: str) -> AbstractContextManager[None]:
        def beat() -> None:
            with (self._folder / claim).open("r+") as file:  # not created, so a claim that was given up stays gone
                file.write(secrets.token_hex(4))

        return heartbeat(beat, _BEAT_SECONDS)


def _results_among(names: Iterable[str]) -> dict[str, str]:
    """For each task that has a result among these files, that file."""
    return {name.partition(".")[0]: name for name in names if name.endswith(".done")}
