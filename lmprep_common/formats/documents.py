"""The finished files of filter_documents.py, as other jobs and tools see them. documents/ writes them.

Such a job stores each batch of records as one compressed *frame*, where another job stores the batch's tokens. So its
`Counts.tokens` are bytes, and its manifest names them `stored_bytes`. In its document table, the last record of a batch
has the frame's size for its length, and the others have 0.
"""

import os
import shlex
from abc import abstractmethod
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from lmprep_common import UserError
from lmprep_common.formats.format import Format, Holds, Separator
from lmprep_common.reading.docs import Docs
from lmprep_common.storage import manifest as manifests
from lmprep_common.storage.disk_array import DiskArray, from_file
from lmprep_common.storage.manifest import Manifest, TokenSetInfo

# `datasets` takes files of such names for the data, and then leaves the bookkeeping files alone.
FOLDER = "data"
STEM = f"{FOLDER}/train-"
FRAME_BYTES_KEY = b"lmprep.frame_bytes"  # in a Parquet file's footer: the size of the frames that it was made from


class DocumentFiles(Format):
    """Files of whole records, in JSONL or Parquet."""

    name = "documents"
    separator = Separator.OPTIONAL
    holds = Holds.RECORDS

    def dtype(self, vocab_size: int, max_id: int) -> np.dtype:
        return np.dtype(np.uint8)

    @abstractmethod
    def frame_of(self, docs: Docs) -> bytes:
        """Returns the stored form of one batch's records, of which there is at least one."""

    @abstractmethod
    def frame_versions(self) -> dict[str, str]:
        """Returns the version of the library that makes the frames, since another may give other bytes."""

    @classmethod
    def read(cls, path: Path, dtype: str | None) -> DiskArray:
        """Returns a file's frames. A file of JSONL is those frames; one of Parquet has only their size."""
        if path.suffix != ".parquet":
            return from_file(path, "u1")
        import pyarrow.parquet

        try:
            size = int(pyarrow.parquet.read_metadata(path).metadata[FRAME_BYTES_KEY])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(f"{path} is damaged: {error}") from None

        def refuse(_: int, start: int, stop: int) -> np.ndarray:
            raise UserError(f"{path} holds records, not tokens. Read it as Parquet, or give it to a preparing script.")

        return DiskArray("u1", [size], refuse)

    @classmethod
    def path_of(cls, files: list[Path]) -> str:
        return str(files[0].parent.parent)

    @classmethod
    def trainer_lines(cls, manifest: Manifest, info: TokenSetInfo, folder: Path) -> list[str]:
        return [f"{shlex.quote(f'input={folder.absolute()}')}  # for any script that reads a corpus"]


def manifests_behind(paths: Iterable[str]) -> list[tuple[Path, Manifest]]:
    """Returns the path and content of the manifest of each filter job that wrote one of these input files."""
    names_by_folder: dict[Path, set[str]] = {}
    for path in paths:
        parent, separator, rest = os.path.abspath(path).rpartition(f"/{STEM}")
        if separator and "://" not in path:
            names_by_folder.setdefault(Path(parent or "/"), set()).add(STEM + rest)
    found = []
    for folder, names in names_by_folder.items():
        path_of_manifest = folder / manifests.MANIFEST
        if path_of_manifest.is_file() and b'"lmprep_format"' in path_of_manifest.read_bytes():
            manifest = manifests.load(path_of_manifest)
            if any(info.format == DocumentFiles.name and names & set(info.files) for info in manifest.streams):
                found.append((path_of_manifest, manifest))
    return found
