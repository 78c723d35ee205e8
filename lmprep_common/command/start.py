"""From a script's settings to its job and the job's output folder."""

import dataclasses
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from lmprep_common import UserError
from lmprep_common.run.estimate import Effort
from lmprep_common.run.folder import OutputFolder, read_start
from lmprep_common.run.identity import Script
from lmprep_common.run.job import Job
from lmprep_common.run.runner import output_of, run_job
from lmprep_common.run.text_job import TextJob
from lmprep_common.settings import JobSettings, Role, RunSettings, TokenizingSettings, TokenSettings, rules_of
from lmprep_common.steps.decontamination import decontaminate
from lmprep_common.storage import manifest as manifests

log = logging.getLogger(__name__)


def start(build_job: Callable[[Any], Job], settings: RunSettings, script: Script) -> OutputFolder | None:
    job, output = prepare(build_job, settings, script)
    _warn_of_untracked_files(settings, script)
    if settings.dry_run:
        print(job.estimate(settings, Effort.THOROUGH).report(settings))
        return None
    run_job(job, settings, output)
    return output


def prepare(build_job: Callable[[Any], Job], settings: RunSettings, script: Script) -> tuple[Job, OutputFolder]:
    if isinstance(settings, TokenizingSettings) and not settings.tokenizer.revision:
        settings.tokenizer.revision = _revision_in_use(settings)
    if not isinstance(job := build_job(settings), Job):
        raise UserError(f"build_job returned {job!r:.40}. It must return what lm.job gives.")
    if isinstance(job, TextJob) and isinstance(settings, JobSettings) and settings.shared("decontaminate"):
        steps = job.pipeline.steps
        if not any("decontaminated" in step.recipe for step in steps):
            step = decontaminate(settings, texts_are_json=bool(job.pipeline.options.record_keys))
            steps.insert(steps.index(job.pipeline.encoder), step)
    output = output_of(job, settings, script)
    if isinstance(job, TextJob) and settings.shared("extend"):
        from lmprep_common.run.extension import extending

        job = extending(job, output)
    return job, output


def _revision_in_use(settings: TokenizingSettings) -> str | None:
    """The Hub commit with which the job in this folder began, so that all its ranks and restarts use that one."""
    folder = Path(settings.output_dir).expanduser()
    jobs = [started[0] for work in folder.glob(f".*{manifests.WORK_FOLDER}*") if (started := read_start(work))]
    for path in [] if settings.overwrite else folder.glob(f"*{manifests.MANIFEST}"):
        with suppress(UserError, OSError):
            jobs.append(manifests.load(path))
    used = (job.tokenizer for job in jobs if job.tokenizer and job.tokenizer.name == settings.tokenizer.path)
    return next((tokenizer.revision for tokenizer in used), None)


def _warn_of_untracked_files(settings: RunSettings, script: Script) -> None:
    """Such a file may also be one that the script writes, so it is not tracked unasked."""
    shared = {key.name for key in dataclasses.fields(TokenSettings)} | {"prefix", "files_filter"}
    for key, value in vars(settings).items():
        texts = [text for text in (value if isinstance(value, list) else [value]) if isinstance(text, str)]
        files = [text for text in texts if os.path.isfile(os.path.expanduser(text))]
        if files and key not in shared and rules_of(type(settings), key).role is Role.DATA:
            log.warning(
                "warning: %s=%s names a file, and a change to that file would go unnoticed. To make it part of the "
                "job's identity, declare the key as `%s: str = lm.tracked_file(...)`, from lmprep_common.api.",
                *(key, files[0], key),
            )
