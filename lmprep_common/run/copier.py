"""Carries out a plan, on all ranks and workers: checks what is stored, and then copies the pieces."""

import functools
import time
from itertools import pairwise

import numpy as np

from lmprep_common.run.copy_plan import SPANS_FILE, Check, CopyPlan, DamagedInputError, Piece, PlannedFile
from lmprep_common.run.job import Job, Run
from lmprep_common.run.publisher import has_begun_publishing
from lmprep_common.storage.corpus import SPAN
from lmprep_common.storage.disk_array import DiskArray, close_files, from_file
from lmprep_common.storage.files import CorruptDataError, Writer, as_bytes, checksum_of, crc32

_LEAST_TASK_BYTES = 4 << 20
_LEAST_CHECK_BYTES = 32 << 20
_FEWEST_TASKS = 64  # of a stage that is large enough
_CRC = np.dtype("<u4")


def check_stored_bytes(plan: CopyPlan, run: Run) -> None:
    """This must come before any piece is copied, or the copy's checksum would vouch for damaged tokens."""
    tasks = _cut_into_tasks(plan.checks, 4 * plan.world_size, _LEAST_CHECK_BYTES)

    def work(task: int) -> bytes:
        for row in tasks[task].tolist():
            _check(Check(*row), plan, run)
        return b""

    run.claims.run_shared(f"check-{plan.folder.name}", len(tasks), work, run.workers)


def _check(check: Check, plan: CopyPlan, run: Run) -> None:
    file = plan.files[check.file]
    try:
        if checksum_on_disk(file, check.offset, check.size, run) == check.crc:
            return
    except FileNotFoundError:
        if file.array is not None:
            return  # it was removed once it was copied. If not, the copy fails
        if not _was_replaced(file, plan, run):
            raise
    if _was_replaced(file, plan, run):
        return
    if file.input_path:
        raise DamagedInputError(f"{file.input_path} does not match its checksum")
    raise CorruptDataError(f"{run.output.work / file.path} does not match its checksum.")


def _was_replaced(file: PlannedFile, plan: CopyPlan, run: Run) -> bool:
    """The files of an output that is extended go when publishing begins, and by then all of them is copied."""
    return bool(file.input_path) and not file.name and has_begun_publishing(plan, run.output)


class Copier:
    """One rank's part in copying the pieces. A task is a run of pieces, and its result is their checksums."""

    def __init__(self, plan: CopyPlan, job: Job, run: Run) -> None:
        self.copied_bytes = 0  # by this rank
        self._plan = plan
        self._job = job
        self._run = run
        self._stage = f"copy-{plan.folder.name}"
        self._tasks = _cut_into_tasks(plan.pieces, 16 * plan.world_size, _LEAST_TASK_BYTES)
        self._parts_by_last_reader = _parts_by_last_reader(plan, self._tasks)
        self._awaiting_removal: set[int] = set()  # tasks done here, whose part files are still there
        self._looked_at = 0.0

    def copy(self) -> None:
        """Returns once all ranks together have copied every piece."""
        self._run.claims.run_shared(self._stage, len(self._tasks), self._do_task, self._run.workers, self._on_done)

    def checksums(self) -> list[Check]:
        """The checksum of every piece, as it was taken from memory."""
        results = b"".join(self._run.claims.result(self._stage, task) for task in range(len(self._tasks)))
        if len(results) != _CRC.itemsize * len(self._plan.pieces):
            raise CorruptDataError("The checksums of the copied pieces are damaged.")
        places = self._plan.pieces[["file", "offset", "size"]].tolist()
        crcs = np.frombuffer(results, _CRC).tolist()
        return [Check(file, offset, size, crc) for (file, offset, size), crc in zip(places, crcs, strict=True)]

    @functools.cached_property
    def _backing_arrays(self) -> list[DiskArray]:
        return self._job.backing_arrays(self._run, self._plan.state)

    def _do_task(self, task: int) -> bytes:
        pieces = [Piece(*row) for row in self._tasks[task].tolist()]
        earlier = self._run.claims.earlier_result(self._stage, task)
        if earlier and earlier == self._checksums_on_disk(pieces):
            return earlier
        work = self._run.output.work
        all_spans = from_file(work / self._plan.files[SPANS_FILE].path, SPAN)
        checksums = []
        with Writer() as writer:
            for piece in pieces:
                data = self._gather(piece, all_spans)
                checksums.append(crc32(data))
                writer.write(work / self._plan.files[piece.file].path, piece.offset, data, create=False)
        close_files()  # or a removed part would keep its room
        return np.array(checksums, _CRC).tobytes()

    def _checksums_on_disk(self, pieces: list[Piece]) -> bytes:
        checksums = []
        for piece in pieces:
            file = self._plan.files[piece.file]
            checksums.append(checksum_on_disk(file, piece.offset, piece.size, self._run) or 0)
        return np.array(checksums, _CRC).tobytes()

    def _gather(self, piece: Piece, all_spans: DiskArray) -> memoryview:
        spans = all_spans.read(piece.first_span, piece.first_span + piece.span_count)
        array = self._backing_arrays[piece.array]
        if (spans["start"] + spans["length"]).max() > len(array):
            raise CorruptDataError("The output that this job was extending is gone.")
        return as_bytes(array.gather(spans["start"], spans["length"]).astype(piece.dtype, copy=False))

    def _on_done(self, task: int | None) -> None:
        if task is not None:
            self.copied_bytes += int(self._tasks[task]["size"].sum())
            if task in self._parts_by_last_reader:
                self._awaiting_removal.add(task)
        # Each look lists a folder, so many ranks look less often.
        if self._awaiting_removal and time.monotonic() - self._looked_at > 0.001 * self._run.world_size:
            self._remove_copied_parts()

    def _remove_copied_parts(self) -> None:
        """Whoever has copied a part's last piece removes that part, once all earlier pieces are safe too."""
        left = self._run.claims.left(self._stage, range(len(self._tasks)))
        self._looked_at = time.monotonic()
        first_left = min(left, default=len(self._tasks))
        for task in sorted(self._awaiting_removal):
            if task < first_left:
                self._awaiting_removal.remove(task)
                for path in self._parts_by_last_reader[task]:
                    (self._run.output.work / path).unlink(missing_ok=True)


def checksum_on_disk(file: PlannedFile, offset: int, size: int, run: Run) -> int | None:
    """Sums a range of one of the plan's files, wherever that is by now. None means that it is too short."""
    try:
        return checksum_of(run.output.work / file.path, offset, size)
    except FileNotFoundError:
        if not file.name:
            raise
        return checksum_of(run.output.folder / file.name, offset, size)  # a task has published it


def _cut_into_tasks(ranges: np.ndarray, count: int, least_bytes: int) -> list[np.ndarray]:
    """Cuts checks or pieces into `count` runs or more that are about equal in bytes, if there are bytes enough."""
    if not len(ranges):
        return []
    sizes = ranges["size"]
    starts = np.cumsum(sizes) - sizes
    task_bytes = max(least_bytes, int(sizes.sum()) // max(_FEWEST_TASKS, count))
    cuts = np.flatnonzero(np.diff(starts // task_bytes)) + 1
    return [ranges[first:stop] for first, stop in pairwise([0, *cuts.tolist(), len(ranges)])]


def _parts_by_last_reader(plan: CopyPlan, tasks: list[np.ndarray]) -> dict[int, list[str]]:
    """For each task, the part files that no later task reads."""
    parts: dict[int, list[str]] = {}
    for array in {file.array for file in plan.files if file.array is not None}:
        lowest_of_task = [task["lowest_start"][task["array"] == array].min(initial=2**62) for task in tasks]
        lowest_from_task_on = np.minimum.accumulate(np.array(lowest_of_task, np.int64)[::-1])[::-1]
        for file in plan.files:
            if file.array == array:
                last_reader = max(0, int(np.searchsorted(lowest_from_task_on, file.stop)) - 1)
                parts.setdefault(last_reader, []).append(file.path)
    return parts
