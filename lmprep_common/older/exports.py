"""Exports whose separators, and whose test for equal documents, have since been corrected."""

from lmprep_common.export.job import ExportJob
from lmprep_common.export.selection import dedup
from lmprep_common.formats.format import Separator
from lmprep_common.storage.manifest import Manifest


def problem_with(job: ExportJob, manifest: Manifest) -> str | None:
    """Says how the stored export differs from what `job` would write, if it does."""
    return _other_separator(job, manifest) or _other_documents(job, manifest)


def _other_separator(job: ExportJob, manifest: Manifest) -> str | None:
    """It could be an id that stands inside conversations, and tokenizer.eos_token could be ignored."""
    markers = manifest.streams[0].markers
    if job.format.separator is Separator.OPTIONAL or job.eos is None or not markers:
        return None
    stored = markers.before[:1] if job.format.starts_with_separator else markers.after[-1:]
    if stored in ([], [job.eos]):
        return None
    return (
        f"and parts its documents by the id {stored[0]}. This command now uses {job.eos}. "
        f"With tokenizer.eos_id={stored[0]}, it gets the same files again."
    )


def _other_documents(job: ExportJob, manifest: Manifest) -> str | None:
    """Runs the job's steps, which reads the inputs' tokens, but only where a corrected rule applies."""
    faults = []
    compares_documents = len(manifest.streams) > 1 or dedup in job.steps
    if compares_documents and job.comparison.needs_tokens:
        faults.append("could keep documents with the same tokens twice, or in both splits")
    has_unsure_markers = any(recipe.own_encoding is not False for recipe in manifest.recipes)
    if has_unsure_markers and job.format.separator is not Separator.OPTIONAL:
        faults.append("could give a document that a script's code had encoded two EOS, or none")
    if not faults:
        return None
    stored = [(info.counts.written, info.counts.tokens) for info in manifest.streams]
    if stored == [(split.counts.written, split.counts.tokens) for split in job.rehearsed_splits()]:
        return None
    return f"which {', and '.join(faults)}. Today this command gives other tokens."
