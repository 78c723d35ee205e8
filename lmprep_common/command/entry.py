"""The entry points: from a command line, or from Python, to a script's settings and its job."""

import argparse
import gc
import logging
import os
import shlex
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import hydra
from hydra._internal.hydra import Hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from lmprep_common import CONF_DIR, UserError
from lmprep_common.command import arguments, config, sweep
from lmprep_common.command.arguments import OriginalFlags
from lmprep_common.command.errors import as_messages
from lmprep_common.command.help import help_text
from lmprep_common.command.script_text import script_of
from lmprep_common.command.start import start
from lmprep_common.reading.urls import without_secrets
from lmprep_common.run.identity import Script
from lmprep_common.run.job import Job
from lmprep_common.run.pool import tune_allocators
from lmprep_common.settings import RunSettings
from lmprep_common.tokens.finished import find_streams
from lmprep_common.tokens.opened import Tokens

log = logging.getLogger(__name__)

Settings = TypeVar("Settings")
JobSettings = TypeVar("JobSettings", bound=RunSettings)


def main(
    settings: type[JobSettings], build_job: Callable[[JobSettings], Job], flags: OriginalFlags | None = None
) -> None:
    """Runs the job that the command line asks for: here, as a sweep, or on Slurm."""
    Command(sys._getframe(1).f_globals, settings, build_job=build_job, flags=flags or OriginalFlags()).run()


def tool(settings: type[Settings], act: Callable[[Settings], None]) -> None:
    """The same for a script that writes no output of tokens."""
    Command(sys._getframe(1).f_globals, settings, act=lambda chosen, _: act(chosen)).run()


def run(settings: type[JobSettings], build_job: Callable[[JobSettings], Job], /, **keys: Any) -> Tokens | None:
    """Runs a job in this process and its workers, and opens the result: of several keys or splits, the first.

    It gives None after a dry run, or while other ranks are still to finish.
    """
    script = script_of(settings, build_job)
    config.register(name := "lmprep_run", settings)
    with config.own_hydra():
        overrides = arguments.from_python(keys, arguments.key_types(settings), config.groups_of(settings))
        composed = hydra.compose(name, overrides, return_hydra_config=True)
        HydraConfig.instance().set_config(composed)
        chosen = config.to_settings(composed, composed.hydra, script.name)
    if chosen.cluster.name != "local":
        raise UserError("lm.run works on this machine. To launch on Slurm, run a script that calls lm.main.")
    output = start(build_job, chosen, script)
    return Tokens(find_streams(output.manifest_path)[0]) if output and output.finished() else None


@dataclass
class Command:
    script_globals: dict[str, Any]
    settings: type
    build_job: Callable[[Any], Job] | None = None
    act: Callable[[Any, Script], None] | None = None  # of a script without a job
    flags: OriginalFlags = field(default_factory=OriginalFlags)
    config_name: str | None = None  # of a copy of a released script, whose defaults were in conf/

    def run(self) -> None:
        tune_allocators()
        path = Path(self.script_globals["__file__"])
        program = ["python", sys.argv[0]] if sys.argv[0].endswith(".py") else [Path(sys.argv[0]).name]
        command = shlex.join([*program, *map(without_secrets, sys.argv[1:])])
        script = Script(path.stem, path.read_text("utf-8"), command, path)
        name = self.config_name or (script.name if script.name.isidentifier() else "script")
        with as_messages():
            types = arguments.key_types(self.settings)
            parsed = arguments.parse(sys.argv[1:], types, config.groups_of(self.settings), self.flags)
            if {"-h", "--help"} & set(parsed.hydra_flags):
                print(help_text(self.script_globals["__doc__"] or "", self.settings, self.flags, self.config_name))
                return
            config.register(name, self.settings, self.config_name, parsed.config_dir)
            task = _Task(self.build_job, self.act, script, parsed.from_flags)

            def run_task(composed: DictConfig) -> None:
                task(composed)

            sys.argv[1:] = [*parsed.overrides, f"hydra.job.name={arguments.quoted(script.name)}", *parsed.hydra_flags]
            os.environ["HYDRA_FULL_ERROR"] = "1"  # so that errors reach us
            if Path(sys.argv[0]).name == path.name:  # on a compute node, imports would not look in the script's folder
                folders = os.environ.get("PYTHONPATH"), str(path.resolve().parent)
                os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
            if sys.version_info >= (3, 14):  # whose argparse rejects a help string of Hydra 1.3
                argparse.ArgumentParser._check_help = lambda *_: None  # type: ignore[method-assign]
            if not parsed.is_sweep:
                Hydra.get_mode = _mode_of_a_single_run  # type: ignore[method-assign, assignment]
            with sweep.supervised(script, self.build_job):
                hydra.main(str(CONF_DIR), name, version_base="1.3")(run_task)()
        gc.freeze()  # the interpreter's last collection would take longer than a small job


@dataclass
class _Task:
    """What Hydra runs, here or on a compute node."""

    build_job: Callable[[Any], Job] | None
    act: Callable[[Any, Script], None] | None
    script: Script
    from_flags: list[str]

    def __call__(self, composed: DictConfig) -> None:
        logging.raiseExceptions = False  # a full disk is reported once, by the job
        tune_allocators()  # a compute node starts here
        with as_messages():  # Hydra would swallow an exception, and Slurm would call the task COMPLETED
            if self.from_flags:
                log.info("In Hydra's spelling: %s", shlex.join(self.from_flags))
            settings = config.to_settings(composed, HydraConfig.get(), self.script.name)
            if self.build_job:
                start(self.build_job, settings, self.script)
            elif self.act:
                self.act(settings, self.script)


def _mode_of_a_single_run(hydra: Any, config_name: str, overrides: list[str], ask: Any = Hydra.get_mode) -> Any:
    """Hydra composes the config to learn whether it asks for a sweep, and then again to run it. Once will do."""
    try:
        composed = hydra.compose_config(config_name, overrides, RunMode.RUN, with_log_configuration=True)
    except Exception:  # Hydra will say why, unless it is a sweep after all
        return ask(hydra, config_name, overrides)

    def compose_once(**_: Any) -> DictConfig:
        del hydra.compose_config
        return composed

    if composed.hydra.mode != RunMode.MULTIRUN:
        hydra.compose_config = compose_once
    return composed.hydra.mode
