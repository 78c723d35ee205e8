"""The only way to older/, which is loaded just for an output that an earlier release made."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from lmprep_common.reading.files import InputFile
from lmprep_common.settings import RunSettings
from lmprep_common.storage.manifest import Manifest

if TYPE_CHECKING:
    from lmprep_common.run.job import Job


def require_same_bytes(job: "Job", inputs: Sequence[InputFile], manifest: Manifest, folder: Path) -> None:
    """Refuses an older output with this job's identity that `inputs` would no longer give."""
    if manifest.has_older_rules:
        from lmprep_common.older import checks

        checks.require_same_bytes(job, inputs, manifest, folder)


def advice(old: Manifest, new: Manifest, settings: RunSettings) -> str:
    """Names the keys that keep an older output, if a changed default is in the way."""
    if not old.has_older_rules:
        return ""
    from lmprep_common.older import advice as older_advice

    return older_advice.advice(old, new, settings)
