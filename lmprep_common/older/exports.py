"""Exports of conversations, whose separator and whose test for duplicates have since been corrected."""

from lmprep_common.export.job import ExportJob
from lmprep_common.formats.format import Separator
from lmprep_common.storage.manifest import Manifest


def problem_with(job: ExportJob, manifest: Manifest) -> str | None:
    """Says how the stored export differs from what `job` would write, if it does."""
    markers = manifest.streams[0].markers
    if job.format.separator is Separator.REQUIRED and markers and markers.after and markers.after[-1] != job.eos:
        stored_id = markers.after[-1]
        return (
            f"and ends its documents with the id {stored_id}, which also stands inside conversations. This command now "
            f"uses {job.eos}. With tokenizer.eos_id={stored_id}, it gets the same files again."
        )
    stored = [(info.counts.written, info.counts.tokens) for info in manifest.streams]
    if stored != [(split.counts.written, split.counts.tokens) for split in job.rehearsed_splits()]:
        return (
            "which took conversations that differ only in their layout for different ones, so it may hold one twice, "
            "or in both splits."
        )
    return None
