"""What the runner asks of a job, whether that reads text or rearranges finished tokens."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lmprep_common import UserError
from lmprep_common.formats.format import Format
from lmprep_common.reading.inputs import InputFile
from lmprep_common.run.claims import TaskClaims
from lmprep_common.run.folder import OutputFolder
from lmprep_common.run.layout import Layout
from lmprep_common.settings import RunSettings
from lmprep_common.storage.disk_array import DiskArray
from lmprep_common.storage.manifest import Manifest


class UnresumableError(UserError):
    """None of the job's work is worth resuming, and keeping it would only block the corrected command."""


@dataclass
class Run:
    """One start of one rank."""

    settings: RunSettings
    output: OutputFolder
    board: TaskClaims
    rank: int
    world_size: int
    workers: int
    verify_all: bool = False  # damage was found, so nothing stored is taken on trust
    text_bytes: int = 0


class Job(ABC):
    inputs: list[InputFile]
    format: Format

    @abstractmethod
    def patterns(self) -> list[str]:
        """Globs for the files that a trainer would take for this job's."""

    @abstractmethod
    def describe(self, manifest: Manifest, folder: Path) -> None:
        """Adds what is known before any work. It may refuse the folder."""

    @abstractmethod
    def disk_bytes(self, settings: RunSettings, is_rough: bool) -> tuple[int, int]:
        """To expect of the output, and at the peak. A rough figure is quick, runs no script code, and errs upward."""

    @abstractmethod
    def dry_run(self, settings: RunSettings) -> str: ...

    def do_share(self, run: Run) -> bool:
        """This rank's work before the layout. False if the job must be left to other ranks."""
        return True

    @abstractmethod
    def lay_out(self, run: Run, layout: Layout) -> None:
        """In one task: gives `layout` its roots and files, and fills in its manifest."""

    @abstractmethod
    def roots(self, run: Run, state: np.ndarray) -> list[DiskArray]:
        """In any rank: the layout's roots again, from its `state`."""

    def remarks(self, manifest: Manifest, folder: Path, settings: RunSettings) -> list[str]:
        """Lines that follow the summary of the finished output. It may also refuse that output."""
        return []
