"""What the runner asks of a job, whether that reads text or rearranges finished tokens."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lmprep_common import UserError
from lmprep_common.formats.file_layout import FileLayout
from lmprep_common.reading.files import InputFile
from lmprep_common.run.claims import TaskClaims
from lmprep_common.run.copy_plan import DamagedInputError
from lmprep_common.run.estimate import Effort, Estimate
from lmprep_common.run.folder import OutputFolder
from lmprep_common.run.layout import Layout
from lmprep_common.run.status_records import TaskRecorder
from lmprep_common.settings import RunSettings
from lmprep_common.storage.disk_array import DiskArray
from lmprep_common.storage.manifest import JobKind, Manifest


class UnresumableError(UserError):
    """None of the job's work is worth resuming, and keeping it would only block the corrected command."""


@dataclass(kw_only=True)
class Run:
    """One start of one rank."""

    settings: RunSettings
    output: OutputFolder
    claims: TaskClaims
    recorder: TaskRecorder
    rank: int
    world_size: int
    workers: int
    verify_all: bool = False  # damage was found, so nothing stored is taken on trust
    text_bytes: int = 0  # that this run has read


class Job(ABC):
    """The methods stand in the order in which they are called."""

    inputs: list[InputFile]
    format: FileLayout
    kind: JobKind
    knows_markers = False  # `describe` gives the ids around each document, and no script's code chooses others

    def configure(self, settings: RunSettings) -> None:  # noqa: B027  # optional
        """Applies the keys that hold for every job of this kind, whatever its script does."""

    def open_folder(self, settings: RunSettings, describe: Callable[[list[InputFile]], OutputFolder]) -> OutputFolder:
        """Returns the job's folder. `describe` gives it, with the job described as having these inputs."""
        return describe(self.inputs)

    @abstractmethod
    def patterns(self) -> list[str]:
        """Gives globs for the files that a trainer would take for this job's."""

    @abstractmethod
    def describe(self, manifest: Manifest, folder: Path) -> None:
        """Adds to the manifest what is known before any work. It may refuse the folder."""

    @abstractmethod
    def estimate(self, settings: RunSettings, effort: Effort) -> Estimate:
        """Says what to expect of the job, and writes nothing to its folder."""

    def begin(self, run: Run) -> None:  # noqa: B027  # optional
        """Is called in every rank, once the job has its work folder."""

    def do_share(self, run: Run) -> bool:
        """Does this rank's work before the layout. Returns False if the end must be left to other ranks."""
        return True

    @abstractmethod
    def lay_out(self, run: Run, layout: Layout) -> None:
        """Gives `layout` its backing arrays and files, and fills in its manifest. One task does this."""

    @abstractmethod
    def backing_arrays(self, run: Run, state: np.ndarray) -> list[DiskArray]:
        """Opens the layout's backing arrays again, in any rank, from the layout's `state`."""

    def check_can_start_over(self) -> None:  # noqa: B027  # optional
        """May refuse to have a damaged layout thrown away."""

    def do_without(self, error: DamagedInputError) -> None:
        """Prepares to lay out again without a finished output that turned out to be damaged, or refuses."""
        raise UnresumableError(f"An input is damaged: {error.problem}. Restore that file, or make its output again.")

    def check_finished(self, manifest: Manifest, folder: Path) -> None:  # noqa: B027  # optional
        """May refuse a finished output that has this job's identity, but that these settings would not have given."""

    @abstractmethod
    def warn_about(self, manifest: Manifest, folder: Path, settings: RunSettings) -> None:
        """Warns of what may surprise in the finished output. Is called after its summary is printed."""
