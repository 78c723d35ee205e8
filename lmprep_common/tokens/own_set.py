"""A set of documents that lmprep wrote, and that its manifest describes."""

import functools
from dataclasses import replace
from pathlib import Path

from lmprep_common import UserError
from lmprep_common.formats import npy
from lmprep_common.formats.file_layout import FileLayout
from lmprep_common.storage import manifest as manifests
from lmprep_common.storage.disk_array import DiskArray
from lmprep_common.storage.manifest import Manifest, Output, Recipe, TokenSetInfo
from lmprep_common.tokens.document_set import DocumentSet


class OwnSet(DocumentSet):
    """One of the sets in a manifest. It has a document table, and a size and checksum for each file."""

    manifest: Manifest
    manifest_path: Path

    def __init__(self, manifest_path: Path, manifest: Manifest, info: TokenSetInfo, format: type[FileLayout]) -> None:
        self.format = format
        self.files = [manifest_path.parent / name for name in info.files]
        self.manifest_path = manifest_path
        self.manifest = manifest
        self._info = info

    @property
    def info(self) -> TokenSetInfo:
        return self._info

    @functools.cached_property
    def path(self) -> str:
        return self.format.path_of(self.files)

    @property
    def folder(self) -> Path:
        return self.manifest_path.parent

    @property
    def recipes(self) -> list[Recipe]:
        return self.manifest.recipes

    @property
    def data_files(self) -> list[Path]:
        """Those of `files` that are no index."""
        return self.files

    # Checks

    def bulk_checksums(self) -> dict[Path, Output]:
        bulk = {*self.data_files, *(self.folder / name for name in self.info.masks)}
        return {path: output for path, output in self._outputs.items() if path in bulk}

    def problems_outside_bulk(self) -> list[str]:
        unread: set[Path] = set()
        for info in self.manifest.streams:
            unread.update(self.folder / name for name in [*info.files, *info.masks])
        unread -= set(self.files) - set(self.data_files)  # this set's indexes are read now
        read_now = [output for path, output in self._outputs.items() if path not in unread]
        problems = manifests.missing_or_resized(self.manifest, self.folder)
        return problems + manifests.with_wrong_checksum(read_now, self.folder)

    def size_problems(self, files: list[Path]) -> list[str]:
        """A clause for each of `files` that is missing, or differs in size from what the manifest says."""
        # Only these files are handed over, since a loader may ask for each of thousands in turn.
        only_these = replace(self.manifest, outputs=[self._outputs[path] for path in files])
        return manifests.missing_or_resized(only_these, self.folder)

    def require_intact(self, files: list[Path]) -> None:
        problems = self.size_problems(files)
        if problems:
            raise UserError(f"The output is damaged: {problems[0]}.")

    @functools.cached_property
    def _outputs(self) -> dict[Path, Output]:
        return {self.folder / output.name: output for output in self.manifest.outputs}

    # The documents

    def __len__(self) -> int:
        return self.info.counts.written

    @functools.cached_property
    def table(self) -> DiskArray:
        """The document table: a TABLE_ROW for each document."""
        return npy.read(self.folder / self.info.table)
