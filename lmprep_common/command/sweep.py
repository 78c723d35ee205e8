"""Around a sweep: every point is checked before any runs or is queued, and a failure on Slurm is explained."""

import logging
import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

import hydra
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf, open_dict

from lmprep_common import UserError
from lmprep_common.command.config import to_settings
from lmprep_common.running.estimate import Estimate, free_bytes
from lmprep_common.running.job import Job
from lmprep_common.running.output import Output, Script
from lmprep_common.running.runner import output_of
from lmprep_common.words import megabytes

log = logging.getLogger(__name__)


@dataclass
class _Sweep:
    script: Script
    build_job: Callable[[Any], Job] | None
    errors_as_messages: Callable[[], AbstractContextManager[None]]
    tasks: list[str] = field(default_factory=list)  # what each task of the array is
    outputs: list[Output] = field(default_factory=list)  # those that must be finished in the end
    slurm_logs: Path | None = None


class CheckBeforeLaunch(Callback):
    sweep: ClassVar[_Sweep]

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        with self.sweep.errors_as_messages():  # Hydra would turn an exception into a warning, and launch
            _check(self.sweep, config)


@contextmanager
def supervised(
    script: Script, build_job: Callable[[Any], Job] | None, errors_as_messages: Callable[[], Any]
) -> Iterator[None]:
    sweep = CheckBeforeLaunch.sweep = _Sweep(script, build_job, errors_as_messages)
    callback = {"check": {"_target_": f"{__name__}.{CheckBeforeLaunch.__name__}"}}
    ConfigStore.instance().store(name="sweep_checks", node=callback, package="hydra.callbacks")
    try:
        yield
    except KeyboardInterrupt:
        if sweep.slurm_logs:
            print("The queued tasks carry on, and will finish the job. `scancel` stops them.", file=sys.stderr)
        raise
    except Exception as error:
        if not sweep.slurm_logs or not type(error).__module__.startswith("submitit"):
            raise
        if failures := _slurm_failures(sweep, error):
            raise UserError(failures) from None
    if unfinished := [str(output.folder) for output in sweep.outputs if not output.finished()]:
        raise UserError(f"Every task ended, but {', '.join(unfinished)} is not finished. Run the same command again.")


def _check(sweep: _Sweep, config: DictConfig) -> None:
    if not sweep.build_job:
        return
    if config.dry_run:  # one report a point, here and now
        _run_locally_without_ranks(config)
    parser = OverridesParser.create(GlobalHydra.instance().config_loader())
    params = [f"{key}={value}" for key, value in (config.hydra.sweeper.params or {}).items()]
    typed: Any = OmegaConf.to_container(config.hydra.overrides.task)  # unresolved: ${key} differs from point to point
    overrides = parser.parse_overrides([*params, *typed])
    swept = {override.key_or_group for override in overrides if override.is_sweep_override()}
    if forbidden := sorted(key for key in swept if key in ("world_size", "dry_run") or key.startswith("cluster")):
        raise UserError(f"{forbidden[0]} cannot be swept: it belongs to the launch. Give it one value.")

    tasks = [task for batch in BasicSweeper.split_arguments(overrides, None) for task in batch]
    points = Counter(tuple(item for item in task if not item.startswith("rank=")) for task in tasks)
    for task in tasks:
        sweep.tasks.append(" ".join(item for item in task if item.partition("=")[0] in swept | {"rank"}))
    ranks = {item.removeprefix("rank=") for task in tasks for item in task if item.startswith("rank=")}
    if outside := [rank for rank in ranks if rank.isdigit() and int(rank) >= config.world_size]:
        raise UserError(f"rank={outside[0]} must be below world_size={config.world_size}: ranks count from 0.")
    on_slurm = config.cluster.name == "slurm" and not config.dry_run
    if on_slurm:
        _check_slurm(len(tasks))

    outputs: dict[str, tuple[str, Output]] = {}
    pending: list[tuple[Output, Job]] = []
    for point in points:
        label = " ".join(item for item in point if item.partition("=")[0] in swept)
        try:
            composed = hydra.compose(config.hydra.job.config_name, list(point), return_hydra_config=True)
            HydraConfig.instance().set_config(composed)
            settings = to_settings(composed, composed.hydra, sweep.script.name)
            if settings.world_size != config.world_size:
                raise UserError("world_size cannot differ within a sweep. Give it on the command line.")
            job = sweep.build_job(settings)
            output = output_of(job, settings, sweep.script)
            if (place := os.path.realpath(output.manifest_path)) in outputs:
                raise UserError(
                    f"It would write to {output.folder}, as would {outputs[place][0]}. Sweep only over keys that "
                    "change the data, and leave output_dir unset or use ${key} in it."
                )
            outputs[place] = label, output
            if not settings.dry_run and not output.finished():
                output.check()
                _require_readable(job, output)
                pending.append((output, job))
        except UserError as error:
            raise UserError(f"With {label}: {error}" if label else str(error)) from None
    _check_space(pending)
    if not config.dry_run and ("null" in ranks or len(ranks) == config.world_size):
        sweep.outputs = [output for _, output in outputs.values()]
    if on_slurm:
        sweep.slurm_logs = Path(config.hydra.launcher.submitit_folder).parent


def _run_locally_without_ranks(config: DictConfig) -> None:
    with open_dict(config.hydra):
        config.hydra.sweeper.params.rank = "null"
        config.hydra.launcher = {"_target_": "hydra._internal.core_plugins.basic_launcher.BasicLauncher"}


def _require_readable(job: Job, output: Output) -> None:
    if unreadable := next((file.path for file in job.inputs if not os.access(file.path, os.R_OK)), None):
        raise UserError(f"Cannot read {unreadable}: permission denied.")
    existing = next(path for path in (output.folder.absolute(), *output.folder.absolute().parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise UserError(f"Cannot write in {existing}. Choose another output_dir.")


def _check_space(pending: list[tuple[Output, Job]]) -> None:
    """The estimates are rough, so only a clear lack is refused. Points are taken to share a file system."""
    if not pending:
        return
    used = sum(file.stat().st_size for output, _ in pending for file in output.work.glob("parts/*.part"))
    free = free_bytes(pending[0][0].folder)
    # A script's own function may be too heavy for a login node, so it runs here only if its drops could matter.
    size = sum(Estimate(replace(job, process=lambda text, _: text), seconds=0).output_bytes for _, job in pending)
    if free + used < 2 * size:
        size = sum(Estimate(job, seconds=0).output_bytes for _, job in pending)
    message = f"The output should be about {megabytes(size)}, twice that at the peak; {megabytes(free)} is free."
    if free + used < size:
        raise UserError(f"{message} Make room, or choose another output_dir.")
    if free + used < 2 * size:
        log.warning("warning: %s", message)


def _check_slurm(tasks: int) -> None:
    if not all(map(shutil.which, ("sbatch", "srun", "scontrol"))):
        raise UserError("cluster=slurm needs Slurm's sbatch, srun and scontrol. Run it on the cluster's login node.")
    shown = subprocess.run(["scontrol", "show", "config"], capture_output=True, text=True)
    if shown.returncode:
        raise UserError(f"Slurm does not answer: {shown.stderr.strip()}")
    limits = re.findall(r"(?:MaxArraySize\s*= |max_array_tasks=)(\d+)", shown.stdout)
    if limits and tasks > max(1, limit := min(map(int, limits))):
        raise UserError(f"This sweep has {tasks} tasks, but this site allows arrays of {limit}. Lower world_size.")


def _slurm_failures(sweep: _Sweep, error: Exception) -> str:
    """Waits for every task, since the launcher gives up at the first that fails."""
    import submitit

    assert sweep.slurm_logs
    ids = [path.name.removesuffix("_submitted.pkl") for path in sweep.slurm_logs.glob("*/*_submitted.pkl")]
    if not ids:
        return f"Slurm did not take the job: {str(error).strip()}"
    lines = []
    for index, job_id in sorted((int(job_id.partition("_")[2] or 0), job_id) for job_id in ids):
        job: Any = submitit.SlurmJob(sweep.slurm_logs / "%j", job_id)
        job.wait()
        if not job.paths.result_pickle.exists() or job.exception():
            text = job.paths.stdout.read_text(errors="replace") if job.paths.stdout.exists() else ""
            causes = re.findall(
                r"^error: (?:A worker failed(?s:.*?)^(?=\w+(?:Error|Exception)\b))?(.*)", text, re.MULTILINE
            )
            cause = causes[-1] if causes else f"Slurm says {job.get_info(mode='force').get('State', 'nothing')}."
            lines.append(f"  {sweep.tasks[index]} (job {job_id}): {cause}\n    log: {job.paths.stdout}")
    heading = f"{len(lines)} of {len(ids)} tasks failed. The same command does only what is missing."
    return "\n".join([heading, *lines[:10]]) if lines else ""
