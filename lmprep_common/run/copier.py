"""Carries out a plan of files, on all ranks and workers: checks what is stored, then copies the pieces."""

import functools
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import numpy as np

from lmprep_common.run.job import Job, Run, UnresumableError
from lmprep_common.run.layout import CopyPlan
from lmprep_common.storage.corpus import SPAN
from lmprep_common.storage.disk_array import close_files, from_file
from lmprep_common.storage.files import CorruptDataError, Writer, as_bytes, checksum_of, crc32

_LEAST_TASK_BYTES = 4 << 20
_LEAST_CHECK_BYTES = 32 << 20


def check(plan: CopyPlan, run: Run) -> None:
    """Before any piece is copied, or the copy's checksum would vouch for damaged tokens."""

    def work(task: int) -> bytes:
        for number, offset, size, crc in tasks[task].tolist():
            file, path = plan.files[number], place_of(plan, run, number)
            if file.root >= 0 and not path.exists():
                continue  # removed once it was copied. If not, the copy fails
            if checksum_of(path, offset, size) != crc:
                if file.is_input:
                    shown = run.output.folder / file.name if file.name else path
                    raise UnresumableError(f"An input is damaged: {shown} does not match its checksum.")
                raise CorruptDataError(f"{path} does not match its checksum.")
        return b""

    tasks = _tasks(plan.checks, 4 * plan.world_size, _LEAST_CHECK_BYTES)
    run.claims.share(f"check-{plan.folder.name}", len(tasks), work, run.workers, lambda _: None)


def copy(plan: CopyPlan, job: Job, run: Run) -> tuple[Callable[[], np.ndarray], int]:
    """Gives the way to every piece's checksum, and how many bytes this rank did."""
    stage, tasks = f"copy-{plan.folder.name}", _tasks(plan.pieces, 16 * plan.world_size, _LEAST_TASK_BYTES)
    roots, old_result = functools.cache(lambda: job.backing_arrays(run, plan.state)), run.claims.old_results(stage)

    def work(task: int) -> bytes:
        ranges, earlier = tasks[task][["file", "offset", "size"]].tolist(), old_result(task)
        if earlier and earlier == _as_result([checksum_of(place_of(plan, run, n), *at) or 0 for n, *at in ranges]):
            return earlier
        crcs, all_spans = [], from_file(run.output.work / plan.files[0].path, SPAN)
        with Writer() as writer:
            for number, offset, _, root, dtype, first, count, _ in tasks[task].tolist():
                spans = all_spans.read(first, first + count)
                if (spans["start"] + spans["length"]).max() > len(roots()[root]):
                    raise CorruptDataError("The output that this job was extending is gone.")
                data = as_bytes(roots()[root].gather(spans["start"], spans["length"]).astype(dtype, copy=False))
                crcs.append(crc32(data))
                writer.write(run.output.work / plan.files[number].path, offset, data, create=False)
        close_files()  # or a removed part would keep its room
        return _as_result(crcs)

    removable, mine = _removable_after(plan, tasks), set[int]()
    done_bytes, looked_at = 0, 0.0

    def did(task: int | None) -> None:
        """Whoever copies a part's last piece removes it, once all earlier pieces are safe too."""
        nonlocal done_bytes, looked_at
        if task is not None:
            done_bytes += int(tasks[task]["size"].sum())
            mine.update(removable.keys() & {task})
        if mine and time.monotonic() - looked_at > 0.001 * run.world_size:
            safe, looked_at = min(run.claims.left(stage, range(len(tasks))), default=len(tasks)), time.monotonic()
            for task in [task for task in mine if task < safe]:
                mine.remove(task)
                for path in removable[task]:
                    with suppress(FileNotFoundError):
                        (run.output.work / path).unlink()

    def checksums() -> np.ndarray:
        results = b"".join(run.claims.result(stage, task) for task in range(len(tasks)))
        if len(results) != 4 * len(plan.pieces):
            raise CorruptDataError("The checksums of the copied pieces are damaged.")
        return np.frombuffer(results, "<u4")

    run.claims.share(stage, len(tasks), work, run.workers, did)
    return checksums, done_bytes


def place_of(plan: CopyPlan, run: Run, number: int) -> Path:
    """A task that was stopped while it published has moved some files to where they belong."""
    file = plan.files[number]
    path = run.output.work / file.path
    return run.output.folder / file.name if file.name and not path.exists() else path


def _as_result(crcs: list[int]) -> bytes:
    return np.array(crcs, "<u4").tobytes()


def _tasks(ranges: np.ndarray, count: int, least_bytes: int) -> list[np.ndarray]:
    """Runs of ranges, about equal in bytes: `count` of them, or 64 if that is more."""
    starts = np.cumsum(ranges["size"]) - ranges["size"]
    step = max(least_bytes, int(ranges["size"].sum()) // max(64, count))
    cuts = (np.flatnonzero(np.diff(starts // step)) + 1).tolist()
    return [ranges[first:stop] for first, stop in pairwise([0, *cuts, len(ranges)]) if stop]


def _removable_after(plan: CopyPlan, tasks: list[np.ndarray]) -> dict[int, list[str]]:
    """For each task, the part files that no later task reads."""
    removable: dict[int, list[str]] = {}
    for root in {file.root for file in plan.files} - {-1}:
        lows = [task["low"][task["root"] == root].min(initial=2**62) for task in tasks]
        lowest_from_here = np.minimum.accumulate(np.array(lows, np.int64)[::-1])[::-1]
        for file in plan.files:
            if file.root == root:
                last_reader = max(0, int(np.searchsorted(lowest_from_here, file.stop)) - 1)
                removable.setdefault(last_reader, []).append(file.path)
    return removable
