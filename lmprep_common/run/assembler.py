"""Writes a plan's assembled files, on all ranks and workers. A task is one file, and gives its size and checksum."""

import functools
import struct

from lmprep_common.run.copier import checksum_on_disk
from lmprep_common.run.copy_plan import Check, CopyPlan, StoredArray
from lmprep_common.run.job import Job, Run
from lmprep_common.storage.corpus import SPAN
from lmprep_common.storage.disk_array import DiskArray, close_files, concatenate, from_file
from lmprep_common.storage.files import CorruptDataError, Writer, crc32
from lmprep_common.storage.row_order import SpanTable

_RESULT = struct.Struct("<QI")  # a file's size and checksum


class Assembler:
    def __init__(self, plan: CopyPlan, job: Job, run: Run) -> None:
        self._plan = plan
        self._job = job
        self._run = run
        self._stage = f"assemble-{plan.folder.name}"
        self._numbers = [number for number, file in enumerate(plan.files) if file.made_from]

    def assemble(self) -> None:
        """Returns once all ranks together have written every file."""
        if self._numbers:
            self._run.claims.run_shared(self._stage, len(self._numbers), self._do_task, self._run.workers)

    def checksums(self) -> list[Check]:
        """The checksum of each whole file, as it was taken from memory."""
        checks = []
        for task, number in enumerate(self._numbers):
            result = self._run.claims.result(self._stage, task)
            if len(result) != _RESULT.size:
                raise CorruptDataError("The checksums of the assembled files are damaged.")
            size, crc = _RESULT.unpack(result)
            checks.append(Check(number, 0, size, crc))
        return checks

    @functools.cached_property
    def _backing_arrays(self) -> list[DiskArray]:
        return self._job.backing_arrays(self._run, self._plan.state)

    def _do_task(self, task: int) -> bytes:
        file = self._plan.files[self._numbers[task]]
        earlier = self._run.claims.earlier_result(self._stage, task)
        if len(earlier) == _RESULT.size:
            size, crc = _RESULT.unpack(earlier)
            if size and checksum_on_disk(file, 0, size, self._run) == crc:
                return earlier
        arrays = {name: self._open(stored) for name, stored in file.made_from.items()}
        size = 0
        crc = 0
        with Writer() as writer:
            for chunk in self._job.format.assemble(arrays):
                writer.write(self._run.output.work / file.path, size, chunk, create=False)
                size += len(chunk)
                crc = crc32(chunk, crc)
        close_files()
        return _RESULT.pack(size, crc)

    def _open(self, stored: StoredArray) -> DiskArray:
        path = self._run.output.work / self._plan.files[stored.file].path
        if stored.backing_array is None:
            return from_file(path, stored.dtype, count=stored.count)
        spans = from_file(path, SPAN, count=stored.count)
        backing = self._backing_arrays[stored.backing_array]
        if any((block["start"] + block["length"]).max() > len(backing) for block in spans.blocks()):
            raise CorruptDataError("The output that this job was extending is gone.")
        return concatenate([SpanTable(spans).view_of(backing)], stored.dtype)
