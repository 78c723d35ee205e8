"""Refuses an older output that has its job's identity, but that the job would no longer write."""

import json
import os
from collections.abc import Sequence

import lmprep_common
from lmprep_common import UserError
from lmprep_common.export.job import ExportJob
from lmprep_common.older import archives, chat, exports, markup
from lmprep_common.reading.files import InputFile
from lmprep_common.run.folder import OutputFolder
from lmprep_common.run.job import Job
from lmprep_common.run.text_job import TextJob
from lmprep_common.storage import manifest as manifests
from lmprep_common.storage.manifest import Manifest
from lmprep_common.urls import is_url

_CHECKED_KEY = "checked_for"  # In an older manifest: the release and the job for which it has passed these checks.


def require_same_bytes(stored: Manifest, output: OutputFolder, job: Job, inputs: Sequence[InputFile]) -> None:
    """`inputs` are those of the job's from which the output was made."""
    if stored.rules >= 3 or _is_noted(output):  # These checks are for releases 0.1 and 0.2.
        return
    problem = None
    if isinstance(job, TextJob):
        problem = _problem_with_corpus(stored, output, job, inputs)
    elif isinstance(job, ExportJob):
        problem = exports.problem_with(job, stored)
    if problem:
        raise UserError(
            f"{output.folder} was made by lmprep {stored.lmprep_version}, {problem} "
            "It still opens and exports. To make it anew, give another output_dir, or overwrite=true."
        )


def note_as_checked(stored: Manifest, output: OutputFolder) -> None:
    if not _is_noted(output):
        output.amend_manifest(stored, lambda values: values.update({_CHECKED_KEY: _note_for(output)}))


def _problem_with_corpus(
    stored: Manifest, output: OutputFolder, job: TextJob, inputs: Sequence[InputFile]
) -> str | None:
    if any(recipe.chat for recipe in stored.recipes):
        return chat.problem_with(job.pipeline, inputs, stored, output.folder)
    present = [file for file in inputs if is_url(file.path) or os.path.exists(file.path)]  # `extend` allows fewer.
    options = job.pipeline.options
    recorded = manifests.load(output.manifest_path)  # `stored` has the formats that the inputs are given today.
    return markup.problem_with(present, options) or archives.problem_with(present, options, recorded)


def _is_noted(output: OutputFolder) -> bool:
    return json.loads(output.manifest_path.read_bytes()).get(_CHECKED_KEY) == _note_for(output)


def _note_for(output: OutputFolder) -> str:
    return f"{lmprep_common.__version__} {output.fingerprint}"
