"""Exports whose separator for conversations, and whose test for equal documents, have since been corrected."""

from lmprep_common.export.job import ExportJob
from lmprep_common.export.selection import dedup
from lmprep_common.formats.format import Separator
from lmprep_common.storage.manifest import Manifest


def problem_with(job: ExportJob, manifest: Manifest) -> str | None:
    """Says how the stored export differs from what `job` would write, if it does."""
    return _other_separator(job, manifest) or _other_documents(job, manifest)


def _other_separator(job: ExportJob, manifest: Manifest) -> str | None:
    if job.format.separator is not Separator.REQUIRED or not any(recipe.chat for recipe in manifest.recipes):
        return None
    markers = manifest.streams[0].markers
    if not markers or not markers.after or markers.after[-1] == job.eos:
        return None
    stored_id = markers.after[-1]
    return (
        f"and ends its documents with the id {stored_id}, which also stands inside conversations. This command now "
        f"uses {job.eos}. With tokenizer.eos_id={stored_id}, it gets the same files again."
    )


def _other_documents(job: ExportJob, manifest: Manifest) -> str | None:
    """Documents with different hashes were never compared. Where that can matter, the inputs' tokens are read."""
    compares_documents = len(manifest.streams) > 1 or dedup in job.steps
    if not compares_documents or not job.comparison.needs_tokens:
        return None
    stored = [(info.counts.written, info.counts.tokens) for info in manifest.streams]
    if stored == [(split.counts.written, split.counts.tokens) for split in job.rehearsed_splits()]:
        return None
    return (
        "which took documents with the same tokens for different ones if their source texts differed, so it holds "
        "some twice, or in both splits."
    )
