"""An input file, here or remote: what is known of it without opening it, and opening it."""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from lmprep_common import UserError
from lmprep_common.reading import remote
from lmprep_common.reading.detect import TABLES, compression_of
from lmprep_common.reading.streams import signs_of_damage
from lmprep_common.reading.urls import is_url


@dataclass(frozen=True, slots=True)
class InputFile:
    path: str  # a URL is without its secrets
    size: int
    mtime_ns: int
    format: str  # see `format_of`
    version: str = ""  # of a remote object: its ETag or commit

    @property
    def compression(self) -> str | None:
        """A table is often named after the compression inside it."""
        return None if self.format in TABLES else compression_of(self.path)


def describe(path: str, format: str) -> InputFile:
    if is_url(path):
        size, version = remote.size_and_version(path)
        return InputFile(path, size, 0, format, version)
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise UserError(f"{path} is not a regular file. A job must be able to read its input again to resume.")
    return InputFile(path, status.st_size, status.st_mtime_ns, format)


def opened(file: InputFile, ranges: Iterable[tuple[int, int]] = ()) -> Any:
    """Unbuffered. `ranges` are the bytes that will be read."""
    return (
        remote.RemoteFile(file.path, file.size, file.version, ranges) if is_url(file.path) else open(file.path, "rb", 0)
    )


def require_unchanged(file: InputFile) -> None:
    if not is_url(file.path):  # which is checked with each request
        remote.require_unchanged(file.path, describe(file.path, file.format) == file)


@contextmanager
def translate_read_errors(place: str) -> Iterator[None]:
    try:
        yield
    except signs_of_damage() as error:
        if isinstance(error, OSError) and error.errno:
            raise UserError(f"Cannot read {place}: {error.strerror}.") from None
        raise UserError(
            f"{place} is truncated, corrupt or not what its name says ({error}). Fetch it again or leave it out."
        ) from None
