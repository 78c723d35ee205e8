"""The entry points that scripts call."""

import argparse
import bdb
import errno
import gc
import logging
import os
import shlex
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from lmprep_common import CONF_DIR, UserError
from lmprep_common.command import arguments, config, sweep
from lmprep_common.command.arguments import OriginalFlags
from lmprep_common.command.help import groups_of, help_text
from lmprep_common.running.estimate import dry_run_report
from lmprep_common.running.job import Job
from lmprep_common.running.output import Script
from lmprep_common.running.pool import tune_allocators, usable_cpus
from lmprep_common.running.runner import run_job
from lmprep_common.settings import JobSettings

__all__ = ["OriginalFlags", "run_preparation", "run_tool"]

log = logging.getLogger(__name__)

Settings = TypeVar("Settings")
PreparationSettings = TypeVar("PreparationSettings", bound=JobSettings)


def run_preparation(
    config_name: str,
    settings: type[PreparationSettings],
    build_job: Callable[[PreparationSettings], Job],
    flags: OriginalFlags | None = None,
) -> None:
    """Runs a script that reads a corpus. `config_name` is its YAML in conf/, which a copy of the script shares."""

    def act(chosen: Any, script: Script) -> None:
        job = build_job(chosen)
        if chosen.dry_run:
            print(dry_run_report(job, Path(chosen.output_dir), chosen.workers or usable_cpus()))
        else:
            run_job(job, chosen, script)

    _run(config_name, settings, act, build_job, flags or OriginalFlags(), sys._getframe(1).f_globals)


def run_tool(config_name: str, settings: type[Settings], act: Callable[[Settings, Script], None]) -> None:
    """Runs a script that works on finished outputs."""
    _run(config_name, settings, act, None, OriginalFlags(), sys._getframe(1).f_globals)


@dataclass
class _Task:
    """What Hydra runs, here or on a compute node."""

    act: Callable[[Any, Script], None]
    script: Script
    from_flags: list[str]

    def __call__(self, composed: DictConfig) -> None:
        logging.raiseExceptions = False  # a full disk is reported once, by the job
        tune_allocators()  # a compute node starts here
        # Hydra would swallow an exception, and Slurm would call the task COMPLETED.
        with _errors_as_messages():
            if self.from_flags:
                log.info("In Hydra's spelling: %s", shlex.join(self.from_flags))
            self.act(config.to_settings(composed, HydraConfig.get(), self.script.name), self.script)


def _run(
    config_name: str,
    settings: type,
    act: Callable[[Any, Script], None],
    build_job: Callable[[Any], Job] | None,
    flags: OriginalFlags,
    script_globals: dict[str, Any],
) -> None:
    tune_allocators()
    path = Path(script_globals["__file__"])
    program = ["python", sys.argv[0]] if sys.argv[0].endswith(".py") else [Path(sys.argv[0]).name]
    script = Script(path.stem, path.read_text("utf-8"), shlex.join([*program, *sys.argv[1:]]))
    types = arguments.key_types(settings)
    with _errors_as_messages():
        parsed = arguments.parse(sys.argv[1:], types, groups_of(config_name), flags)
        if {"-h", "--help"} & set(parsed.hydra_flags):
            print(help_text(script, script_globals["__doc__"] or "", config_name, types, flags))
            return
        config.register(settings)
        task = _Task(act, script, parsed.from_flags)

        def run_task(composed: DictConfig) -> None:
            task(composed)

        sys.argv[1:] = [*parsed.overrides, f"hydra.job.name={arguments.quoted(script.name)}", *parsed.hydra_flags]
        os.environ["HYDRA_FULL_ERROR"] = "1"  # so that errors reach us
        # On a compute node, the script's folder is not where imports look.
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), _import_folder(path)]))
        if sys.version_info >= (3, 14):  # whose argparse rejects a help string of Hydra 1.3
            argparse.ArgumentParser._check_help = lambda *_: None  # type: ignore[method-assign]
        with sweep.supervised(script, build_job, _errors_as_messages):
            hydra.main(str(CONF_DIR), config_name, version_base="1.3")(run_task)()
    gc.freeze()  # the interpreter's last collection would take longer than a small job


def _import_folder(script: Path) -> str | None:
    return str(script.resolve().parent) if Path(sys.argv[0]).name == script.name else None


@contextmanager
def _errors_as_messages() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        print("Interrupted. The same command goes on from here.", file=sys.stderr)
        sys.exit(130)
    except bdb.BdbQuit:
        sys.exit(1)
    except BrokenPipeError:  # as in `... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except Exception as error:
        if not isinstance(error, UserError | OSError | HydraException | OmegaConfBaseException):
            if "pdb" in sys.modules or sys.gettrace():
                raise
            traceback.print_exception(error)
        print("error: " + "\n".join([_message(error).strip(), *getattr(error, "__notes__", [])]), file=sys.stderr)
        sys.exit(1)


def _message(error: Exception) -> str:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"Cannot write {error.filename or 'the output'}: {error.strerror}. Make room; the same command resumes."
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    if isinstance(error, HydraException | OmegaConfBaseException):
        causes = [error, *([error.__cause__] if isinstance(error.__cause__, OmegaConfBaseException) else [])]
        text = ": ".join(str(cause).split("Config search path")[0].split("    reference_type")[0] for cause in causes)
        return " ".join(text.split("object_type=")[0].replace("full_key:", "for the key").split())
    return str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
