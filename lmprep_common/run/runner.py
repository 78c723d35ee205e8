"""Runs one rank of a job: its share of the batches and then, with the ranks that are there, the end of the job."""

import copy
import logging
import shutil
import time
from contextlib import suppress
from pathlib import Path

from lmprep_common import UserError
from lmprep_common.messages import format_bytes
from lmprep_common.run import copier
from lmprep_common.run.claims import TaskClaims, fresh_listing
from lmprep_common.run.folder import OutputFolder
from lmprep_common.run.identity import Script, describe_job
from lmprep_common.run.job import Job, Run, UnresumableError
from lmprep_common.run.layout import CopyPlan, Layout
from lmprep_common.run.pool import usable_cpus
from lmprep_common.run.publisher import publish
from lmprep_common.run.summary import Summary, as_text
from lmprep_common.settings import RunSettings
from lmprep_common.storage.disk_array import close_files
from lmprep_common.storage.files import CorruptDataError

log = logging.getLogger(__name__)

_MOST_REPAIRS = 4


def output_of(job: Job, settings: RunSettings, script: Script) -> OutputFolder:
    description = describe_job(script, settings, job.inputs)
    description.variant = job.format.variant
    job.describe(description, Path(settings.output_dir).expanduser())
    return OutputFolder(settings, job.format.prefix, job.patterns(), description)


def run_job(job: Job, settings: RunSettings, output: OutputFolder) -> None:
    started, heading, run = time.monotonic(), "This job is already finished.", None
    if not (manifest := output.finished()):
        try:
            output.claim()
            rank, world_size = (0, 1) if settings.rank is None else (settings.rank, settings.world_size)
            workers = usable_cpus() if settings.workers is None else settings.workers
            run = Run(
                settings=settings,
                output=output,
                claims=TaskClaims(output.work / "board", world_size),
                rank=rank,
                world_size=world_size,
                workers=workers,
            )
            if _plan_folder(output) or job.do_share(run):
                _finish(job, run)
        except UnresumableError:
            output.clean_up()
            raise
        except (OSError, UserError) as error:
            # Another task may have finished the job, and removed the work from under this one.
            if not (output.wait_if_published() if run or isinstance(error, FileNotFoundError) else output.finished()):
                if run and isinstance(error, FileNotFoundError | CorruptDataError):
                    output.require_work()
                raise
        if not (manifest := output.finished()):
            return
        seconds, size = time.monotonic() - started, run.text_bytes if run else 0
        rate = f"{format_bytes(size)} of text in {seconds:.1f} s, {size / 1e6 / seconds:.1f} MB/s"
        heading = f"Finished. This run took {rate if size else f'{seconds:.1f} s'}."
    output.clean_up()
    job.check_finished(manifest, output.folder)
    log.info("%s\n%s", heading, as_text(Summary.of_output(manifest, output.folder, job.format).lines(), indent="  "))
    job.warn_about(manifest, output.folder, settings)


def _finish(job: Job, run: Run) -> None:
    """Whatever is found damaged voids the plan. The next one does again what is lost."""
    output = run.output
    for repairs in range(_MOST_REPAIRS + 1):
        folder = None
        try:
            run.claims.lead("layout", lambda: _lay_out(job, run), lambda: bool(_plan_folder(output)))
            if folder := _plan_folder(output):
                return _carry_out(CopyPlan.load(folder), job, run)
        except (CorruptDataError, FileNotFoundError) as error:
            if repairs == _MOST_REPAIRS or output.work.name not in fresh_listing(output.folder) or output.finished():
                raise
            cause = error if isinstance(error, CorruptDataError) else f"{error.filename} is missing."
            log.warning("warning: %s What is lost is done again.", cause)
            run.verify_all = True
            close_files()
            if folder:
                with suppress(FileNotFoundError):
                    shutil.rmtree(folder.rename(output.work / f"void-{folder.name}"), ignore_errors=True)
            output.mend()
    raise UserError(f"Other tasks keep finding damage in {output.work}. Stop them all, and run the command again.")


def _plan_folder(output: OutputFolder) -> Path | None:
    return next((output.work / "plan" / name for name in fresh_listing(output.work / "plan")), None)


def _lay_out(job: Job, run: Run) -> None:
    for draft in run.output.work.glob("draft-*") if run.world_size == 1 else []:  # of runs that were killed
        shutil.rmtree(draft, ignore_errors=True)
    layout = Layout(run.output.work, copy.deepcopy(run.output.job), run.world_size)
    try:
        job.lay_out(run, layout)
        layout.commit()
    finally:
        layout.discard()


def _carry_out(plan: CopyPlan, job: Job, run: Run) -> None:
    started = time.monotonic()
    copier.check(plan, run)
    checksums, copied = copier.copy(plan, job, run)
    total = int(plan.pieces["size"].sum())
    if copied:
        seconds = time.monotonic() - started
        log.info("Rank %d copied %s of %s in %.1f s.", run.rank, format_bytes(copied), format_bytes(total), seconds)

    def work() -> None:
        if not run.output.finished():
            publish(plan, checksums(), run.output)

    run.claims.lead(f"publish-{plan.folder.name}", work, lambda: _plan_folder(run.output) != plan.folder)
    if not run.output.finished():
        raise CorruptDataError("Another task gave up the plan.")
