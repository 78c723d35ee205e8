"""What running a job and opening its output need to know of its files, whatever those hold."""

import glob
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path
from typing import ClassVar

import numpy as np

from lmprep_common.storage.disk_array import DiskArray
from lmprep_common.storage.manifest import Manifest, TokenSetInfo


class FileUnit(StrEnum):
    """What one file holds, where that is stored data in input order."""

    JOB = "job"
    INPUT = "input"
    MEMBER = "member"  # of an archive


class FileLayout(ABC):
    """The names of an output's files, and how they are cut. `Format` adds all that concerns tokens."""

    name: ClassVar[str]  # the value of the `format` key, and of `format` in manifests
    prefix: str = ""  # starts the names of the bookkeeping files too
    index_bytes: ClassVar[int] = 0  # for each document
    series_number: ClassVar[str | None] = None  # a regular expression for the number in a file's name

    # Writing.

    @abstractmethod
    def patterns(self, key: str) -> list[str]:
        """Globs for the files that a trainer would take for those of this JSON key."""

    @property
    def unit(self) -> FileUnit | None:
        """What one file holds, if that is stored data in input order. Workers then write it where it will stay."""
        return None

    def header_bytes(self, dtype: np.dtype) -> int:
        """The bytes before a file's data. It matters only with a `unit`."""
        return 0

    @property
    def variant(self) -> str | None:
        """Part of a job's identity, for a choice that a script may make from more than its settings."""
        return None

    def assemble(self, arrays: dict[str, DiskArray]) -> Iterator[bytes]:
        """Makes the bytes of one file, on any rank. Only a format that writes an `AssembledFile` needs this."""
        raise NotImplementedError

    # Finished files.

    @classmethod
    def path_of(cls, files: list[Path]) -> str:
        """What names these files and no others of their output, as far as a path can."""
        if len(files) == 1:
            return str(files[0])
        return str(files[0].parent)

    @classmethod
    def series_glob(cls, name: str) -> str:
        """A glob for the files that a trainer reads along with this one: their names differ only in a number."""
        if cls.series_number is None:
            return glob.escape(name)
        return re.sub(cls.series_number, "*", glob.escape(name))

    # The hand-over to the trainer.

    @classmethod
    def trainer_lines(cls, manifest: Manifest, info: TokenSetInfo, folder: Path) -> list[str]:
        """What to give the trainer, so that it reads the files of `info` in the output `folder`."""
        return [cls.path_of(paths_in(folder, info))]

    @classmethod
    def trainer_notes(cls, manifest: Manifest, folder: Path) -> list[str]:
        """What else the user must know to train rightly on this output, such as a cache that we cannot see."""
        return []


def paths_in(folder: Path, info: TokenSetInfo) -> list[Path]:
    """The absolute paths of a token set's files, in the output `folder`."""
    return [folder.absolute() / name for name in info.files]
