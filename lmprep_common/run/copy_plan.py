"""A committed layout: the job's files, what to check of the bytes that are stored, and what is still to be copied."""

import io
import json
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

import msgspec
import numpy as np

from lmprep_common import UserError
from lmprep_common.storage import manifest as manifests
from lmprep_common.storage.files import CorruptDataError, save
from lmprep_common.storage.manifest import Manifest

SPANS_FILE = 0  # the number of the file that lists the spans of all pieces
# The folder in a plan's own into which an older output's files are moved. Once it is gone, nothing can be.
FENCE = "old"
_PLAN_FILE = "plan.npz"


class DamagedInputError(UserError):
    """A finished file that the job reads is not what its manifest says, so doing the work again cannot help."""

    @property
    def problem(self) -> str:
        """A clause that names the file."""
        return self.args[0]


@dataclass(kw_only=True)
class StoredArray:
    """An array that a file is assembled from. One of the plan's files has its values, or else their spans."""

    file: int
    count: int  # of those values or spans
    dtype: str
    backing_array: int | None


@dataclass(kw_only=True)
class PlannedFile:
    """A file that is read from, or published, or both."""

    path: str  # from the work folder
    name: str | None = None  # in the output, if it is to be published
    size: int = 0
    input_path: str | None = None  # where the user has it, if it is another job's finished file
    # Of a part file that is only copied from: its backing array, and where in that array its last token ends.
    # It may be removed once all pieces that are still to be copied lie past there.
    array: int | None = None
    stop: int = 0
    made_from: dict[str, StoredArray] = field(default_factory=dict)  # if its format assembles it; its size comes then


class Check(NamedTuple):
    """A range of a file's bytes whose checksum is known."""

    file: int
    offset: int
    size: int
    crc: int


class Piece(NamedTuple):
    """A range of a file's bytes that any rank can fill, from spans of a backing array."""

    file: int
    offset: int
    size: int
    array: int
    dtype: str
    first_span: int  # in the spans file
    span_count: int
    lowest_start: int  # of those spans


# Plans keep these records in arrays, whose columns are the records' fields.
CHECK = np.dtype([(name, "<i8") for name in Check._fields])
PIECE = np.dtype([(name, "<U3" if name == "dtype" else "<i8") for name in Piece._fields])


@dataclass(kw_only=True)
class CopyPlan:
    folder: Path  # its name is never used twice
    manifest: Manifest  # complete but for its `outputs`
    files: list[PlannedFile]
    checks: np.ndarray  # of CHECK
    pieces: np.ndarray  # of PIECE
    state: np.ndarray  # what the job needs to open its backing arrays again
    world_size: int  # for which the tasks are cut

    def save(self) -> None:
        details = json.dumps({"files": self.files, "world_size": self.world_size}, default=vars).encode()
        buffer = io.BytesIO()
        np.savez(
            buffer,
            details=np.frombuffer(details, np.uint8),
            manifest=np.frombuffer(manifests.encode(self.manifest), np.uint8),
            checks=self.checks,
            pieces=self.pieces,
            state=self.state,
        )
        save(self.folder / _PLAN_FILE, buffer.getvalue())

    @classmethod
    def load(cls, folder: Path) -> Self:
        try:
            with np.load(io.BytesIO((folder / _PLAN_FILE).read_bytes())) as stored:
                if stored.zip.testzip():  # a zip has checksums of its own
                    raise zipfile.BadZipFile
                details = json.loads(stored["details"].tobytes())
                return cls(
                    folder=folder,
                    manifest=manifests.decode(stored["manifest"].tobytes(), folder),
                    files=msgspec.convert(details["files"], list[PlannedFile]),
                    checks=stored["checks"],
                    pieces=stored["pieces"],
                    state=stored["state"],
                    world_size=details["world_size"],
                )
        except (ValueError, KeyError, EOFError, OSError, RuntimeError, zipfile.BadZipFile):
            raise CorruptDataError(f"The plan in {folder} is damaged.") from None
