"""From a script's settings to its job and the job's output folder."""

import copy
import dataclasses
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from lmprep_common import UserError
from lmprep_common.identity.loading import only_code_of
from lmprep_common.identity.script import Script
from lmprep_common.run.estimate import Effort
from lmprep_common.run.folder import OutputFolder
from lmprep_common.run.job import Job
from lmprep_common.run.runner import output_of, run_job
from lmprep_common.run.work_folder import read_start
from lmprep_common.settings import RunSettings, TokenizingSettings
from lmprep_common.storage import manifest as manifests

BuildJob = Callable[[Any], Job]
Settings = TypeVar("Settings", bound=RunSettings)


def start(build_job: BuildJob, settings: RunSettings, script: Script) -> OutputFolder | None:
    """Does what this rank can do of the job. After a dry run, it returns None."""
    with only_code_of(script):
        job, output = prepare(build_job, settings, script)
        if settings.dry_run:
            print(job.estimate(settings, Effort.THOROUGH).report(settings))
            return None
        run_job(job, settings, output)
    return output


def prepare(build_job: BuildJob, settings: RunSettings, script: Script) -> tuple[Job, OutputFolder]:
    """Builds the job and describes it to its folder. Nothing is written."""
    if isinstance(settings, TokenizingSettings) and not settings.tokenizer.revision:
        tokenizer = dataclasses.replace(settings.tokenizer, revision=_revision_in_use(settings))
        settings = with_values(settings, tokenizer=tokenizer)
    job = build_job(settings)
    if not isinstance(job, Job):
        raise UserError(f"build_job returned {job!r:.40}. It must return what lm.job gives.")
    return job, output_of(job, settings, script)


def folder_in_use(build_job: BuildJob, settings: RunSettings, script: Script, others: Sequence[str]) -> str:
    """Returns the job's output_dir, unless that is not there and one of `others` holds this very job."""
    if not Path(settings.output_dir).expanduser().exists():
        for folder in others:
            if not Path(folder).expanduser().is_dir():
                continue
            with suppress(UserError), only_code_of(script):
                _, output = prepare(build_job, with_values(settings, output_dir=folder), script)
                if output.finished() or output.has_work() or output.extendable():
                    return folder
    return settings.output_dir


def with_values(settings: Settings, **values: Any) -> Settings:
    """Returns a copy. Unlike `dataclasses.replace`, it does not run a script's `__post_init__` a second time."""
    changed = copy.copy(settings)
    vars(changed).update(values)
    return changed


def _revision_in_use(settings: TokenizingSettings) -> str | None:
    """Returns the Hub commit with which the job in this folder began, so that all its ranks and restarts use it."""
    folder = Path(settings.output_dir).expanduser()
    starts = map(read_start, folder.glob(f".*{manifests.WORK_FOLDER}*"))
    jobs = [started.job for started in starts if started]
    if not settings.overwrite:
        for path in folder.glob(f"*{manifests.MANIFEST}"):
            with suppress(UserError, OSError):
                jobs.append(manifests.load(path))
    for job in jobs:
        if job.tokenizer and job.tokenizer.name == settings.tokenizer.path:
            return job.tokenizer.revision
    return None
