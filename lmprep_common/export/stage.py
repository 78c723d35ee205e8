"""Work that all ranks share before the layout, and whose results are kept until the job is finished."""

from collections.abc import Callable
from pathlib import Path

from lmprep_common.run.job import Run
from lmprep_common.run.work_folder import PARTS, STAGE_SUFFIX
from lmprep_common.storage.files import crc32, save

_CRC_BYTES = 4


class Stage:
    """`work(number)` gives the result of each task below `task_count`, and must give the same bytes in any run.

    A result is held in memory, and stored with a checksum. One that is damaged or lost is made again.
    """

    def __init__(self, run: Run, name: str, task_count: int, work: Callable[[int], bytes]) -> None:
        self._run = run
        self._name = name
        self._task_count = task_count
        self._work = work

    def complete(self) -> None:
        """Returns once all ranks and their workers together have stored every result."""
        self._run.claims.run_shared(self._name, self._task_count, self._store, self._run.workers)

    def read(self, number: int) -> bytes:
        """Returns the result of one task."""
        try:
            stored = self._path(number).read_bytes()
        except FileNotFoundError:
            stored = b""
        result = stored[:-_CRC_BYTES]
        if stored[-_CRC_BYTES:] != _checksum(result, number):
            result = self._work(number)
            save(self._path(number), result + _checksum(result, number))
        return result

    def _store(self, number: int) -> bytes:
        if not self._path(number).exists():
            self.read(number)
        return b""

    def _path(self, number: int) -> Path:
        return self._run.output.work / PARTS / f"{self._name}-{number}-of-{self._task_count}{STAGE_SUFFIX}"


def _checksum(result: bytes, number: int) -> bytes:
    return crc32(result, number + 1).to_bytes(_CRC_BYTES, "little")
