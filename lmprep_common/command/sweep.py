"""Around a sweep: every point is checked before any runs or is queued, and a failure on Slurm is explained."""

import logging
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import hydra
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf, open_dict

from lmprep_common import UserError
from lmprep_common.command.config import to_settings
from lmprep_common.command.errors import as_messages
from lmprep_common.command.start import prepare
from lmprep_common.messages import format_bytes
from lmprep_common.reading.urls import is_url
from lmprep_common.run.estimate import Effort, free_bytes
from lmprep_common.run.folder import OutputFolder
from lmprep_common.run.identity import Script
from lmprep_common.run.job import Job
from lmprep_common.settings import RunSettings
from lmprep_common.storage.files import nearest_existing

log = logging.getLogger(__name__)


@dataclass
class _Sweep:
    script: Script
    build_job: Callable[[Any], Job] | None
    tasks: list[str] = field(default_factory=list)  # what each task of the array is
    outputs: list[OutputFolder] = field(default_factory=list)  # those that must be finished in the end
    slurm_logs: Path | None = None


class CheckBeforeLaunch(Callback):
    sweep: ClassVar[_Sweep]

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        with as_messages():  # Hydra would turn an exception into a warning, and launch
            _check(self.sweep, config)


@contextmanager
def supervised(script: Script, build_job: Callable[[Any], Job] | None) -> Iterator[None]:
    sweep = CheckBeforeLaunch.sweep = _Sweep(script, build_job)
    try:
        yield
    except KeyboardInterrupt:
        if sweep.slurm_logs:
            print("The queued tasks carry on, and will finish the job. `scancel` stops them.", file=sys.stderr)
        raise
    except Exception as error:
        if not sweep.slurm_logs or not type(error).__module__.startswith("submitit"):
            raise
        from lmprep_common.command import slurm

        if failures := slurm.failures(sweep.slurm_logs, sweep.tasks, error):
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
    swept = {override.get_key_element() for override in overrides if override.is_sweep_override()}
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
        from lmprep_common.command import slurm

        slurm.get_ready(len(tasks))

    outputs: dict[str, tuple[str, OutputFolder]] = {}
    pending: list[tuple[OutputFolder, Job, RunSettings]] = []
    for point in points:
        label = " ".join(item for item in point if item.partition("=")[0] in swept)
        try:
            composed = hydra.compose(config.hydra.job.config_name, list(point), return_hydra_config=True)
            HydraConfig.instance().set_config(composed)
            settings = to_settings(composed, composed.hydra, sweep.script.name)
            if settings.world_size != config.world_size:
                raise UserError("world_size cannot differ within a sweep. Give it on the command line.")
            job, output = prepare(sweep.build_job, settings, sweep.script)
            if (place := os.path.realpath(output.manifest_path)) in outputs:
                raise UserError(
                    f"It would write to {output.folder}, as would {outputs[place][0]}. Sweep only over keys that "
                    "change the data, and leave output_dir unset or use ${key} in it."
                )
            outputs[place] = label, output
            if not settings.dry_run and not output.finished():
                output.check()
                _require_readable(job, output)
                pending.append((output, job, settings))
        except UserError as error:
            raise UserError(f"With {label}: {error}" if label else str(error)) from None
    _check_space(pending)
    for output, _, _ in pending if on_slurm else []:
        output.claim()  # which records the tokenizer's commit for all ranks
    if not config.dry_run and ("null" in ranks or len(ranks) == config.world_size):
        sweep.outputs = [output for _, output in outputs.values()]
    if on_slurm:
        sweep.slurm_logs = Path(config.hydra.launcher.submitit_folder).parent


def _run_locally_without_ranks(config: DictConfig) -> None:
    with open_dict(config.hydra):
        config.hydra.sweeper.params.rank = "null"
        config.hydra.launcher = {"_target_": "hydra._internal.core_plugins.basic_launcher.BasicLauncher"}


def _require_readable(job: Job, output: OutputFolder) -> None:
    local = (file.path for file in job.inputs if not is_url(file.path))
    if unreadable := next((path for path in local if not os.access(path, os.R_OK)), None):
        raise UserError(f"Cannot read {unreadable}: permission denied.")
    existing = nearest_existing(output.folder)
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise UserError(f"Cannot write in {existing}. Choose another output_dir.")


def _check_space(pending: list[tuple[OutputFolder, Job, RunSettings]]) -> None:
    """The estimates are rough, so only a clear lack is refused. Points are taken to share a file system."""
    if not pending:
        return
    used = sum(file.stat().st_size for output, _, _ in pending for file in output.work.glob("parts/*.part"))
    free = free_bytes(pending[0][0].folder)
    for effort in (Effort.ROUGH, Effort.QUICK):
        estimates = [job.estimate(settings, effort) for _, job, settings in pending]
        size = sum(estimate.output_bytes for estimate in estimates)
        peak = sum(estimate.peak_bytes for estimate in estimates)
        if free + used >= peak:
            return
    expected = f"about {format_bytes(size)}, and {format_bytes(peak)} at the peak"
    message = f"The output should be {expected}; {format_bytes(free)} is free."
    if free + used < size:
        raise UserError(f"{message} Make room, or choose another output_dir.")
    log.warning("warning: %s", message)
