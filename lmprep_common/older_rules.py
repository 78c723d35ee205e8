"""The only way to older/, which holds all that is known of earlier releases, and is loaded just for their outputs."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lmprep_common.reading.files import InputFile
    from lmprep_common.run.folder import OutputFolder
    from lmprep_common.run.job import Job
    from lmprep_common.storage.manifest import Manifest


def upgrade(manifest: dict[str, Any]) -> None:
    """Fills in what an older manifest lacks. It takes the manifest as JSON gives it, and changes it in place."""
    if "kind" not in manifest:
        from lmprep_common.older import manifests

        manifests.upgrade(manifest)


def in_todays_terms(stored: "Manifest", output: "OutputFolder") -> "Manifest":
    """Returns an older job as it would be recorded today, so that it can be compared with the job of `output`."""
    if not stored.has_older_rules:
        return stored
    from lmprep_common.older import todays_terms

    return todays_terms.translated(stored, output)


def advice(stored: "Manifest", output: "OutputFolder") -> str:
    """Says what keeps an older output that is refused as another job, if anything does."""
    if not stored.has_older_rules:
        return ""
    from lmprep_common.older import advice as older_advice

    return older_advice.advice(stored, output.job, output.settings)


def require_same_bytes(stored: "Manifest", output: "OutputFolder", job: "Job", inputs: "Sequence[InputFile]") -> None:
    """Refuses an older output with this job's identity that `inputs` would no longer give."""
    if stored.has_older_rules:
        from lmprep_common.older import checks

        checks.require_same_bytes(stored, output, job, inputs)


def note_as_checked(stored: "Manifest", output: "OutputFolder") -> None:
    """Spares the next start of the same job `require_same_bytes`, which may read all of its input."""
    if stored.has_older_rules:
        from lmprep_common.older import checks

        checks.note_as_checked(stored, output)
