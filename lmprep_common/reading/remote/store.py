"""What every kind of remote store offers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

from lmprep_common import UserError

BLOCK_BYTES = 1 << 20  # that a download hands over at a time


class Stamp(NamedTuple):
    """What tells one state of a remote file from another."""

    size: int
    version: str  # an ETag or a commit


class Entry(NamedTuple):
    """A file or folder in a listing."""

    url: str  # without a final slash
    name: str  # as a glob sees it
    is_folder: bool
    stamp: Stamp | None = None  # None where the listing does not tell


class Store(ABC):
    """Its methods take URLs without secrets. They raise their libraries' errors, which `retries` understands."""

    retries_by_itself = False
    login_advice = "Check the login"

    @abstractmethod
    def stamp(self, url: str) -> Stamp:
        """Raises `FileNotFoundError` if `url` is no file."""

    @abstractmethod
    def children(self, folder: str) -> list[Entry]:
        """What lies directly in a folder."""

    def all_files(self, folder: str) -> list[Entry] | None:
        """The files at any depth, if one listing can give them."""
        return None

    @abstractmethod
    def blocks(self, url: str, stamp: Stamp, start: int, end: int) -> Iterator[bytes]:
        """A range of the file, which must still have this stamp. It raises if the bytes end early."""


def require_same(path: str, is_same: bool) -> None:
    if not is_same:
        raise UserError(f"{path} changed while it was read. Run again, with overwrite=true, once it is whole.")
