"""Refuses an older output that has its job's identity, but that the job would no longer write."""

from collections.abc import Sequence
from pathlib import Path

from lmprep_common import UserError
from lmprep_common.export.job import ExportJob
from lmprep_common.older import chat, exports, markup
from lmprep_common.reading.files import InputFile
from lmprep_common.run.job import Job
from lmprep_common.run.text_job import TextJob
from lmprep_common.storage.manifest import Manifest


def require_same_bytes(job: Job, inputs: Sequence[InputFile], manifest: Manifest, folder: Path) -> None:
    """`inputs` are those of the job's from which the output in `folder` was made."""
    is_chat = any(recipe.chat for recipe in manifest.recipes)
    problem = None
    if isinstance(job, TextJob) and is_chat:
        problem = chat.problem_with(job.pipeline, inputs, manifest, folder)
    elif isinstance(job, TextJob):
        problem = markup.problem_with(inputs, job.pipeline.options)
    elif isinstance(job, ExportJob):
        problem = exports.problem_with(job, manifest)
    if problem:
        raise UserError(
            f"{folder} was made by lmprep {manifest.lmprep_version}, {problem} "
            "It still opens and exports. To make it anew, give another output_dir, or overwrite=true."
        )
