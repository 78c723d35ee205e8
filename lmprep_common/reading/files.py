"""An input file, here or remote: what is known of it without opening it, and opening it."""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from lmprep_common import UserError
from lmprep_common.reading.remote.store import Stamp, require_same
from lmprep_common.reading.streams import compression_of, signs_of_damage
from lmprep_common.urls import is_url

TABLE_FORMATS = ("parquet", "arrow")
_ADVISED_BYTES = 1 << 17  # Linux heeds no more in one call than its window for reading ahead, by default this


@dataclass(frozen=True, slots=True)
class InputFile:
    path: str  # a URL is without its secrets
    size: int
    mtime_ns: int
    format: str  # see `format_of`
    version: str = ""  # of a remote object: its ETag or commit
    # Its name gave the format, not the user. Then text that looks like JSON is refused.
    is_format_guessed: bool = field(default=False, compare=False)

    @property
    def outer_format(self) -> str:
        """For an archive, "tar" or "zip"; else its format."""
        return self.format.partition(":")[0]

    @property
    def member_format(self) -> str:
        """The `input_format` that applies to an archive's members."""
        return self.format.partition(":")[2]

    @property
    def compression(self) -> str | None:
        if self.format in TABLE_FORMATS:  # which are often named after the compression inside them
            return None
        return compression_of(self.path)


def describe(path: str, format: str) -> InputFile:
    """Looks up a file's size, and its time or version."""
    if is_url(path):
        from lmprep_common.reading.remote.listing import stamp_of  # on use, for start-up time

        stamp = stamp_of(path)
        return InputFile(path, stamp.size, 0, format, stamp.version)
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise UserError(f"{path} is not a regular file. A job must be able to read its input again to resume.")
    return InputFile(path, status.st_size, status.st_mtime_ns, format)


def opened(file: InputFile, ranges: Iterable[tuple[int, int]] = ()) -> Any:
    """Opens a file without a buffer. `ranges` are the bytes that will be read, which a remote file fetches ahead."""
    if is_url(file.path):
        from lmprep_common.reading.remote.file import RemoteFile  # on use, for start-up time

        return RemoteFile(file.path, Stamp(file.size, file.version), ranges)
    return open(file.path, "rb", buffering=0)


def read_ahead(file: InputFile, stored: range) -> None:
    """Has the system fetch these bytes of a local file in the background, so that their reader need not wait."""
    is_read_whole = file.format not in TABLE_FORMATS  # most of a table may be columns that nobody reads
    if is_url(file.path) or not is_read_whole or not hasattr(os, "posix_fadvise"):
        return
    with suppress(OSError), open(file.path, "rb", buffering=0) as raw:  # the reader will report what is wrong
        for start in stored[::_ADVISED_BYTES]:
            os.posix_fadvise(raw.fileno(), start, _ADVISED_BYTES, os.POSIX_FADV_WILLNEED)


def require_unchanged(file: InputFile) -> None:
    if not is_url(file.path):  # which is checked with each request
        require_same(file.path, describe(file.path, file.format) == file)


@contextmanager
def translate_read_errors(place: str) -> Iterator[None]:
    """Turns the errors of reading a damaged or unreadable file into a message that names `place`."""
    try:
        yield
    except signs_of_damage() as error:
        if isinstance(error, OSError) and error.errno:
            raise UserError(f"Cannot read {place}: {error.strerror}.") from None
        raise UserError(
            f"{place} is truncated, corrupt or not what its name says ({error}). Fetch it again or leave it out."
        ) from None
