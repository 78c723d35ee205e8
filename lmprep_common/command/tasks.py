"""Runs one task of a command: a rank of a point, with Hydra's log folder around it."""

import copy
import logging
import multiprocessing
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import configure_log
from omegaconf import DictConfig, OmegaConf, open_dict, read_write

from lmprep_common import UserError
from lmprep_common.command.config import without_hydra
from lmprep_common.command.errors import INTERRUPTED, as_messages
from lmprep_common.command.points import Point
from lmprep_common.command.start import BuildJob, prepare, start, with_values
from lmprep_common.identity import same_job
from lmprep_common.identity.inputs import input_changes
from lmprep_common.identity.loading import only_code_of
from lmprep_common.messages import some_of
from lmprep_common.run import work_folder
from lmprep_common.run.folder import OutputFolder
from lmprep_common.run.pool import exit_with_parent
from lmprep_common.run.runner import run_job
from lmprep_common.run.status_records import cause_of, record_failure
from lmprep_common.settings import RunSettings


def run_logged(config: DictConfig, work: Callable[[], object], folder: str) -> None:
    """Does `work` with the logging that the config asks for. `folder` gets the log, and a copy of the config."""
    with read_write(config.hydra), open_dict(config.hydra):
        config.hydra.runtime.output_dir = os.path.abspath(folder).replace("${", r"\${")
    HydraConfig.instance().set_config(config)
    with as_messages():  # On Slurm, only an exit makes the task FAILED.
        Path(folder).mkdir(parents=True, exist_ok=True)
        if config.hydra.output_subdir:
            saved = Path(folder, config.hydra.output_subdir)
            saved.mkdir(exist_ok=True)
            OmegaConf.save(without_hydra(config), saved / "config.yaml")
            OmegaConf.save(config.hydra.overrides.task, saved / "overrides.yaml")
        configure_log(config.hydra.job_logging, config.hydra.verbose)
        logging.raiseExceptions = False  # A full disk is reported once, by the job.
        work()


@dataclass(kw_only=True, eq=False)
class SweptJob:
    """A point of a sweep, with what the check before the launch has found."""

    point: Point
    build_job: BuildJob
    prefix: str = ""  # It tells the job from others in its folder.
    work_name: str | None = None  # Of the job as it was launched. Every rank must find the same job.
    error: Exception | None = None  # What the script raised during the check.

    @property
    def folder(self) -> Path:
        return Path(self.point.settings.output_dir).expanduser()

    def run(self, rank: int | None, number: int) -> None:
        """Runs one rank. If it fails, the process exits."""
        config = copy.deepcopy(self.point.config)
        config.rank = rank
        run_logged(config, lambda: self._run_and_record(rank), f"{config.hydra.sweep.dir}/{number}")

    def _run_and_record(self, rank: int | None) -> None:
        settings = with_values(self.point.settings, rank=rank)
        try:
            self._run(settings)
        except Exception as error:
            if not settings.dry_run:
                record_failure(
                    self.folder,
                    command=self.point.script.command,
                    cause=cause_of(error),
                    rank=rank,
                    settings=settings.data_settings(),
                )
            raise

    def _run(self, settings: RunSettings) -> None:
        script = self.point.script
        if self.error:
            raise self.error
        if self.work_name is None:
            start(self.build_job, settings, script)
            return
        with only_code_of(script):
            job, output = prepare(self.build_job, settings, script)
            if output.work.name != self.work_name and not output.finished():
                raise UserError(
                    f"The job has changed since it was launched: {_changes(output, self.work_name, settings)}. "
                    "Run the command again."
                )
            run_job(job, settings, output)


class SweepTask(NamedTuple):
    """One rank of a point. With a rank of None, it does all of the point's work."""

    job: SweptJob
    rank: int | None

    @property
    def label(self) -> str:
        if self.rank is None or self.job.point.settings.world_size == 1:
            return self.job.point.label
        return f"{self.job.point.label} rank={self.rank}".strip()


def run_locally(task: SweepTask, number: int) -> bool:
    """Runs a task in a process of its own, so that not even its death ends the sweep. Tells whether it went well."""
    job, rank = task
    if job.point.settings.workers == 0:  # A debugger needs this process's terminal.
        status = _exit_status(lambda: job.run(rank, number))
    else:
        sys.stdout.flush()
        process = multiprocessing.get_context("fork").Process(target=_run_in_child, args=(job, rank, number))
        process.start()
        try:
            process.join()
        except KeyboardInterrupt:
            process.join(5)  # The terminal has interrupted it too.
            process.kill()
            if process.exitcode != INTERRUPTED:
                raise
        status = process.exitcode
    if status == INTERRUPTED:
        sys.exit(INTERRUPTED)
    return status == 0


def _exit_status(work: Callable[[], None]) -> object:
    try:
        work()
    except SystemExit as exit:
        return exit.code or 0
    return 0


def _run_in_child(job: SweptJob, rank: int | None, number: int) -> None:
    exit_with_parent()
    job.run(rank, number)


def _changes(output: OutputFolder, work_name: str, settings: RunSettings) -> str:
    launched = work_folder.read_start(output.folder / work_name)
    found = []
    if launched:
        inputs = input_changes(launched.job, output.job)
        found = same_job.changes(launched.job, output.job, settings) + inputs.changed + inputs.added
        found += same_job.differences(launched.job.versions, output.job.versions)
    return some_of(found) or "an input, a file that a key names, or a library is not what it was"
