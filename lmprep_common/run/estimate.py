"""What to expect of a job before it runs."""

import enum
import shutil
from dataclasses import dataclass
from pathlib import Path

from lmprep_common.messages import format_bytes
from lmprep_common.run.summary import Line, Summary, as_text
from lmprep_common.settings import RunSettings
from lmprep_common.storage.files import nearest_existing

ORDERING_BYTES = 64  # that a document takes on disk while its row is sorted or shuffled


class Effort(enum.Enum):
    """How much work an estimate may cost."""

    ROUGH = enum.auto()  # Errs upward, and runs none of a script's code, which may be too heavy for a login node.
    QUICK = enum.auto()  # Runs the script's steps too, on little data.
    THOROUGH = enum.auto()  # May take some seconds, and warns of what it finds. For a dry run.


@dataclass(kw_only=True)
class Estimate:
    """The disk that a job needs. A thorough estimate also summarizes the output that it expects."""

    output_bytes: int
    peak_bytes: int  # the output and the unfinished work together
    basis: str = ""  # ends the sentence "Dry run, from ..."
    summary: Summary | None = None

    def report(self, settings: RunSettings) -> str:
        """What a dry run prints."""
        free = format_bytes(free_bytes(Path(settings.output_dir).expanduser()))
        lines = list(self.summary.lines()) if self.summary else []
        sizes = f"{format_bytes(self.output_bytes)}, {format_bytes(self.peak_bytes)} at the peak"
        lines.append(Line("disk", f"{sizes}; {free} free"))
        heading = f"Dry run, from {self.basis}. Nothing was written to {settings.output_dir}."
        return f"{heading}\n{as_text(lines, indent='  ')}"


def free_bytes(folder: Path) -> int:
    """The room on the file system of `folder`, which need not exist yet."""
    return shutil.disk_usage(nearest_existing(folder)).free
