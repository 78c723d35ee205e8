"""Writing that reaches the disk or raises, and checksums."""

import os
import secrets
import shutil
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Self

import numpy as np
from zlib_ng.zlib_ng import crc32, crc32_combine

from lmprep_common import UserError

_MOST_OPEN = 64
_CHECKSUM_BUFFER_BYTES = 1 << 18
_REMOVAL_ATTEMPTS = 5


class CorruptDataError(UserError):
    """Stored bytes are not what was written. In a work folder, that only means work to do again."""


class Writer:
    """Writes by position, and syncs through the descriptors that wrote: another might not hear of a failed write."""

    def __init__(self) -> None:
        self._open: dict[Path, int] = {}

    def write(self, path: Path, offset: int, data: Any, create: bool = True) -> None:
        if path not in self._open:
            if len(self._open) >= _MOST_OPEN:
                self.sync()
            flags = os.O_WRONLY | os.O_CREAT if create else os.O_WRONLY
            self._open[path] = os.open(path, flags, 0o666)
        rest = as_bytes(data)
        while rest:
            done = os.pwrite(self._open[path], rest, offset)
            rest = rest[done:]
            offset += done

    def sync(self) -> None:
        """Syncs the files and closes them, which is what shows their contents to other NFS clients."""
        while self._open:
            _, descriptor = self._open.popitem()
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, *_: Any) -> None:
        try:
            if kind is None:
                self.sync()
        finally:
            self.close()

    def close(self) -> None:
        """Closes the files without syncing them."""
        while self._open:
            _, descriptor = self._open.popitem()
            os.close(descriptor)


def save(path: Path, content: bytes, through: Path | None = None) -> None:
    """Writes a file so that it is either whole or absent. It is drafted in the folder `through`, or in its own."""
    partial = (through or path.parent) / f"{secrets.token_hex(8)}.partial"
    with Writer() as writer:
        writer.write(partial, 0, content)
    partial.rename(path)


def unnamed_file() -> IO[bytes]:
    """Opens a file for forked processes to share. It is in memory, unless Python was built without that."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("lmprep"), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)


def nearest_existing(path: Path) -> Path:
    """The path itself if it exists, or else the nearest folder above it that does."""
    return next(each for each in (path.absolute(), *path.absolute().parents) if each.exists())


def sync_folder(folder: Path) -> None:
    """Makes the names in a folder reach the disk."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def as_bytes(data: Any) -> memoryview:
    """The bytes of an array or a buffer, without a copy where possible."""
    if isinstance(data, np.ndarray):
        return np.ascontiguousarray(data).reshape(-1).view(np.uint8).data
    return memoryview(data)


def checksum_of(path: Path, offset: int, size: int) -> int | None:
    """The CRC-32 of a range, or None if the file ends sooner."""
    checksum = 0
    buffer = memoryview(bytearray(min(size, _CHECKSUM_BUFFER_BYTES)))
    with path.open("rb", buffering=0) as file:
        file.seek(offset)
        while size:
            count = file.readinto(buffer[:size])
            if not count:
                return None
            checksum = crc32(buffer[:count], checksum)
            size -= count
    return checksum


def combined(ranges: Iterable[tuple[int, int]]) -> int:
    """The CRC-32 of ranges laid end to end, from the size and CRC-32 of each."""
    checksum = 0
    for size, of_range in ranges:
        checksum = crc32_combine(checksum, of_range, size)
    return checksum


def remove_tree(folder: Path) -> None:
    """Removes as much of a folder as it can, also while a task on another node does the same."""
    for _ in range(_REMOVAL_ATTEMPTS):
        # `ignore_errors` does not cover a subfolder that vanishes once it is open, which only a network mount reports.
        with suppress(OSError):
            shutil.rmtree(folder, ignore_errors=True)
            return
