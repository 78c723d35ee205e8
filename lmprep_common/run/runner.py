"""Runs one rank of a job: its share of the batches and then, with the ranks that are there, the end of the job."""

import copy
import logging
import os
import time
from contextlib import suppress
from pathlib import Path

from lmprep_common import UserError, older_rules
from lmprep_common.identity.same_job import describe_job
from lmprep_common.identity.script import Script
from lmprep_common.messages import format_bytes, warn
from lmprep_common.reading.files import InputFile
from lmprep_common.run.assembler import Assembler
from lmprep_common.run.claims import TaskClaims
from lmprep_common.run.copier import Copier, check_stored_bytes
from lmprep_common.run.copy_plan import CopyPlan, DamagedInputError
from lmprep_common.run.folder import OutputFolder
from lmprep_common.run.job import Job, Run, UnresumableError
from lmprep_common.run.layout import Layout
from lmprep_common.run.pool import usable_cpus
from lmprep_common.run.publisher import publish
from lmprep_common.run.status_records import TaskRecorder
from lmprep_common.run.summary import Summary, as_text
from lmprep_common.run.work_folder import CLAIMS, DRAFT_PREFIX, current_plan, fresh_listing
from lmprep_common.settings import RunSettings
from lmprep_common.storage.disk_array import close_files
from lmprep_common.storage.files import CorruptDataError, remove_tree
from lmprep_common.storage.manifest import Manifest

log = logging.getLogger(__name__)

_MOST_REPAIRS = 4
_LEAST_BYTES_FOR_RATE = 1e6
_LAYOUT_TASK = "layout"
_CACHE_SECONDS = 70  # NFS may remember for a minute that a file is missing
_POLL_SECONDS = 0.1


def output_of(job: Job, settings: RunSettings, script: Script) -> OutputFolder:
    """Makes the job ready to run, and describes it to its folder. Nothing is written."""

    def described_with(inputs: list[InputFile]) -> OutputFolder:
        description = describe_job(script, settings, inputs, job.kind, knows_markers=job.knows_markers)
        description.variant = job.format.variant
        job.describe(description, Path(settings.output_dir).expanduser())
        return OutputFolder(settings, job.format.prefix, job.patterns(), description)

    job.configure(settings)
    output = job.open_folder(settings, described_with)
    if settings.overwrite:
        _reject_if_refused(job, output)
    return output


def _check_finished(job: Job, manifest: Manifest, output: OutputFolder) -> None:
    job.check_finished(manifest, output.folder)
    older_rules.require_same_bytes(manifest, output, job, job.inputs)


def _reject_if_refused(job: Job, output: OutputFolder) -> None:
    """A finished output that has this job's identity, but that the job refuses, is replaced like another job's."""
    manifest = output.finished()
    if manifest:
        try:
            _check_finished(job, manifest, output)
        except UserError:
            output.rejected = manifest


def run_job(job: Job, settings: RunSettings, output: OutputFolder) -> None:
    """Does what this rank can do of the job, and prints the summary if the job is finished then."""
    started = time.monotonic()
    heading = "This job is already finished."
    manifest = output.finished()
    if not manifest:
        text_bytes = _run_rank(job, settings, output)
        manifest = output.finished()
        if not manifest:
            return
        heading = f"Finished. {_time_and_rate(time.monotonic() - started, text_bytes)}"
    output.note_where_inputs_are(manifest)
    output.clean_up()
    _check_finished(job, manifest, output)
    older_rules.note_as_checked(manifest, output)
    summary = Summary.of_output(manifest, output.folder, job.format)
    log.info("%s\n%s", heading, as_text(summary.lines(), indent="  "))
    job.warn_about(manifest, output.folder, settings)


def _time_and_rate(seconds: float, text_bytes: int) -> str:
    if not text_bytes:
        return f"This run took {seconds:.1f} s."
    rate = f", {text_bytes / 1e6 / seconds:.1f} MB/s" if text_bytes > _LEAST_BYTES_FOR_RATE else ""
    return f"Read {format_bytes(text_bytes)} of text in {seconds:.1f} s{rate}."


def _run_rank(job: Job, settings: RunSettings, output: OutputFolder) -> int:
    """Returns how many bytes of text were read."""
    run = None
    try:
        output.claim()
        run = _new_run(settings, output)
        with run.recorder.running():
            job.begin(run)
            if current_plan(output.work) or job.do_share(run):
                _finish(job, run)
    except UnresumableError:
        output.clean_up(keep_status=run is not None and run.recorder.was_queued())  # a sweep's table needs the cause
        raise
    except (OSError, UserError) as error:
        # Another task may have finished the job, and removed the work from under this one.
        is_refusal = run is None and not isinstance(error, FileNotFoundError)
        manifest = _finished_once_visible(output) if is_refusal else output.wait_if_published()
        if not manifest:
            if run and isinstance(error, FileNotFoundError | CorruptDataError):
                output.require_work()
            raise
    return run.text_bytes if run else 0


def _finished_once_visible(output: OutputFolder) -> Manifest | None:
    """A file that is listed but cannot be looked up was just published by another node, so this waits for it."""
    manifest = output.manifest()
    deadline = time.monotonic() + _CACHE_SECONDS
    for file in manifest.outputs if manifest else ():
        path = output.folder / file.name
        while not os.path.lexists(path):
            if time.monotonic() > deadline or not path.parent.is_dir() or path.name not in fresh_listing(path.parent):
                return None
            time.sleep(_POLL_SECONDS)
    return output.finished()


def _new_run(settings: RunSettings, output: OutputFolder) -> Run:
    world_size = 1 if settings.rank is None else settings.world_size  # without a rank, this process does it all
    return Run(
        settings=settings,
        output=output,
        claims=TaskClaims(output.work / CLAIMS, world_size),
        recorder=TaskRecorder(output, settings.rank or 0, world_size, settings.cluster.name == "slurm"),
        rank=settings.rank or 0,
        world_size=world_size,
        workers=usable_cpus() if settings.workers is None else settings.workers,
    )


def _finish(job: Job, run: Run) -> None:
    """Lays out, copies and publishes. Damage voids the plan, and the next one does again what is lost."""
    output = run.output
    for repairs in range(_MOST_REPAIRS + 1):
        plan_folder = None
        try:
            plan_folder = _agree_on_plan(job, run)
            if plan_folder:
                _carry_out(CopyPlan.load(plan_folder), job, run)
                return
        except DamagedInputError as error:
            _start_over(job, run, plan_folder)
            job.do_without(error)
            warn(f"{error.problem}. What it held is done again.")
        except (CorruptDataError, FileNotFoundError) as error:
            if repairs == _MOST_REPAIRS or not output.has_work() or output.finished():
                raise
            cause = error if isinstance(error, CorruptDataError) else f"{error.filename} is missing."
            _start_over(job, run, plan_folder)
            warn(f"{cause} What is lost is done again.")
    raise UserError(f"Other tasks keep finding damage in {output.work}. Stop them all, and run the command again.")


def _start_over(job: Job, run: Run, plan_folder: Path | None) -> None:
    job.check_can_start_over()
    run.verify_all = True
    close_files()
    if plan_folder:
        with suppress(FileNotFoundError):  # another task has voided it
            voided = plan_folder.rename(run.output.work / f"void-{plan_folder.name}")
            remove_tree(voided)
    run.output.restore_work_dirs()


def _agree_on_plan(job: Job, run: Run) -> Path | None:
    """Makes the layout, or waits for the task that does. Gives None if another task has voided it already."""
    work = run.output.work
    if not current_plan(work):
        run.claims.trust_if_alive(_LAYOUT_TASK)  # the same command may have been started twice
    run.claims.run_once(_LAYOUT_TASK, lambda: _lay_out(job, run), lambda: current_plan(work) is not None)
    return current_plan(work)


def _lay_out(job: Job, run: Run) -> None:
    # The drafts of runs that were killed take room. After a repair they stay: the damage may have been another
    # live run's removing this one's draft, and the two would go on removing each other's.
    if run.world_size == 1 and not run.verify_all:
        for draft in run.output.work.glob(f"{DRAFT_PREFIX}*"):
            remove_tree(draft)
    layout = Layout(run.output.work, copy.deepcopy(run.output.job), run.world_size)
    try:
        job.lay_out(run, layout)
        layout.commit()
    finally:
        layout.discard()


def _carry_out(plan: CopyPlan, job: Job, run: Run) -> None:
    output = run.output
    started = time.monotonic()
    check_stored_bytes(plan, run)
    assembler = Assembler(plan, job, run)
    assembler.assemble()  # first, since copying removes the part files
    copier = Copier(plan, job, run)
    copier.copy()
    if copier.copied_bytes:
        share = f"{format_bytes(copier.copied_bytes)} of {format_bytes(int(plan.pieces['size'].sum()))}"
        level = logging.INFO if run.world_size > 1 else logging.DEBUG
        log.log(level, "Rank %d copied %s in %.1f s.", run.rank, share, time.monotonic() - started)

    def publish_unless_finished() -> None:
        if not output.finished():
            publish(plan, assembler.checksums() + copier.checksums(), output)

    def is_plan_gone() -> bool:
        return current_plan(output.work) != plan.folder

    run.claims.run_once(f"publish-{plan.folder.name}", publish_unless_finished, is_plan_gone)
    if not output.finished():
        raise CorruptDataError("Another task gave up the plan.")
