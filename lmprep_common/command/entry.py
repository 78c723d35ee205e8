"""The entry points: from a command line, or from Python, to a script's settings and its job."""

import functools
import gc
import logging
import os
import shlex
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import configure_log
from hydra.types import RunMode
from omegaconf import DictConfig, open_dict, read_write

from lmprep_common import CONF_DIR, UserError
from lmprep_common.command import arguments, hidden_urls, overrides
from lmprep_common.command import config as configs
from lmprep_common.command.arguments import Assignment, OriginalFlags
from lmprep_common.command.errors import as_messages
from lmprep_common.command.help import help_text
from lmprep_common.command.points import Point, PointMaker, command_line, in_point
from lmprep_common.command.start import BuildJob, start
from lmprep_common.command.tasks import run_logged
from lmprep_common.identity.code import is_installed
from lmprep_common.identity.loading import require_unchanged_helpers
from lmprep_common.identity.script import Script
from lmprep_common.run.job import Job
from lmprep_common.run.pool import tune_allocators
from lmprep_common.settings import RunSettings
from lmprep_common.storage.manifest import JobKind
from lmprep_common.tokens.finding import token_sets_of
from lmprep_common.tokens.token_set import TokenSet
from lmprep_common.urls import word_without_secrets

log = logging.getLogger(__name__)

Settings = TypeVar("Settings")
JobSettings = TypeVar("JobSettings", bound=RunSettings)

_OWN_PLUGINS = ("BasicSweeper", "BasicLauncher", "SlurmLauncher")  # What these would do, command/sweep.py does.
_LAUNCH_KEYS = ("world_size", "dry_run", "detach", "cluster")


def main(
    settings: type[JobSettings], build_job: Callable[[JobSettings], Job], flags: OriginalFlags | None = None
) -> None:
    """Runs the job that the command line asks for: here, as a sweep, or on Slurm."""
    with as_messages():
        _Command(sys._getframe(1).f_globals, settings, flags or OriginalFlags(), build_job=build_job).run()
    gc.freeze()  # The interpreter's last collection would take longer than a small job.


def tool(settings: type[Settings], act: Callable[[Settings], None]) -> None:
    """Calls `act` with the settings that the command line gives. It is for a script that writes no output."""
    with as_messages():
        _Command(sys._getframe(1).f_globals, settings, OriginalFlags(), act=act).run()
    gc.freeze()


def run(settings: type[JobSettings], build_job: Callable[[JobSettings], Job], /, **keys: Any) -> TokenSet | None:
    """Runs a job in this process and its workers, and opens the result: of several keys or splits, the first.

    It gives None after a dry run, while other ranks are still to finish, and for an output that holds no tokens.
    """
    script = Script.from_python(settings, build_job)
    maker = PointMaker(config_name="lmprep_run", settings_class=settings, script=script, build_job=build_job)
    given = overrides.from_python(settings, keys)
    configs.register(maker.config_name, settings)
    with configs.composing(script.name):
        config = configs.compose(maker.config_name, settings, given)
        if config.cluster.name != "local":
            raise UserError("lm.run works on this machine. To launch on Slurm, run a script that calls lm.main.")
        point = maker.point(config, [hidden_urls.with_public_urls(word) for word in given], command="")
    output = start(build_job, point.settings, point.script)
    manifest = output.finished() if output else None
    if not (output and manifest) or manifest.kind is JobKind.FILTER:
        return None
    return token_sets_of(output.manifest_path)[0]


class _Command:
    """One command line, given to one script."""

    def __init__(
        self,
        script_globals: dict[str, Any],
        settings_class: type,
        flags: OriginalFlags,
        build_job: BuildJob | None = None,
        act: Callable[[Any], None] | None = None,
    ) -> None:
        self._docstring = script_globals["__doc__"] or ""
        self._flags = flags
        self._build_job = build_job
        self._act = act
        self._program = ["python", sys.argv[0]] if sys.argv[0].endswith(".py") else [Path(sys.argv[0]).name]
        self._arguments = arguments.parse(sys.argv[1:], settings_class, flags)
        self._assignments = self._arguments.from_flags + self._arguments.typed
        script = Script.from_file(Path(script_globals["__file__"]), _callers_of(script_globals))
        default_name = script.name if script.name.isidentifier() else "script"
        self._maker = PointMaker(
            config_name=self._arguments.hydra.config_name or default_name,
            settings_class=settings_class,
            script=script,
            build_job=build_job,
            implied_keys=frozenset(self._arguments.implied_keys),
        )
        self._config_dir = self._arguments.hydra.config_dir or self._arguments.hydra.config_path
        configs.register(default_name, settings_class, self._config_dir)

    def run(self) -> None:
        tune_allocators()
        gc.freeze()  # What has been imported stays, so no collection need look at it again.
        flags = self._arguments.hydra
        if flags.help:
            print(help_text(self._docstring, self._maker.settings_class, self._flags))
            return
        if self._config_dir:
            configs.search_also(self._config_dir)
        if flags.cfg or flags.info or flags.hydra_help or flags.shell_completion or flags.experimental_rerun:
            self._leave_to_hydra()
            return
        with configs.composing(self._maker.script.name):
            swept = [each for each in self._assignments if self._maker.choices(each) is not None]
            config = self._maker.compose([each for each in self._assignments if each not in swept])
            if _uses_other_plugins(config):
                work = self._leave_to_hydra
            elif flags.multirun or config.hydra.mode == RunMode.MULTIRUN:
                work = self._sweep(config)
            elif swept:
                raise UserError(f"{swept[0].word} gives several values. Add -m to run each, or write [a,b] for a list.")
            else:
                point = self._single_point(config)
                work = functools.partial(run_logged, config, functools.partial(self._run_point, point))
        work()

    def _single_point(self, config: DictConfig) -> Point:
        command = command_line(self._program, [word_without_secrets(word) for word in sys.argv[1:]])
        return self._maker.point(config, [each.word for each in self._assignments], command)

    def _run_point(self, point: Point) -> None:
        if self._arguments.from_flags:
            log.info("In Hydra's spelling: %s", shlex.join(each.word for each in self._arguments.from_flags))
        if self._build_job:
            start(self._build_job, point.settings, point.script)
        elif self._act:
            self._act(point.settings)

    def _sweep(self, config: DictConfig) -> Callable[[], None]:
        """Makes the points, and returns what runs them."""
        from lmprep_common.command.sweep import run_sweep  # on use, for start-up time

        _fix_log_folder(config, str(config.hydra.sweep.dir))
        configure_log(config.hydra.hydra_logging, config.hydra.verbose)
        # An experiment may list values to sweep, and conf/shared/job.yaml lists the ranks. The command line wins.
        by_key = {}
        for key, values in (config.hydra.sweeper.params or {}).items():
            by_key[key.lstrip("+")] = Assignment(key.lstrip("+"), f"{key}={values}", f"{key}={values}")
        by_key |= {each.key: each for each in self._assignments}
        if not self._build_job:
            return functools.partial(self._run_each, self._points(config, list(by_key.values())))
        ranks = self._ranks(by_key.pop("rank"), config)
        points = self._points(config, list(by_key.values()))
        return functools.partial(run_sweep, points, ranks, self._build_job, config)

    def _run_each(self, points: Sequence[Point]) -> None:
        for number, point in enumerate(points):
            run_logged(point.config, functools.partial(self._run_point, point), number)

    def _ranks(self, given: Assignment, config: DictConfig) -> list[int | None]:
        ranks: list[int | None] = []
        for choice in self._maker.choices(given) or [given]:
            text = choice.override.partition("=")[2]
            if text != "null" and not (text.isdecimal() and int(text) < config.world_size):
                raise UserError(f"rank={text} must be below world_size={config.world_size}: ranks count from 0.")
            ranks.append(None if text == "null" else int(text))
        return ranks

    def _points(self, shared: DictConfig, assignments: list[Assignment]) -> list[Point]:
        swept = [each.key for each in assignments if self._maker.choices(each) is not None]
        for key in swept if self._build_job else []:
            if key.partition(".")[0] in _LAUNCH_KEYS:
                raise UserError(f"{key} cannot be swept: it belongs to the launch. Give it one value.")
        points = []
        for chosen in self._maker.combinations(assignments):
            label = " ".join(each.word for each in chosen if each.key in swept)
            try:
                config = self._maker.compose(chosen)
                point = self._maker.point(config, [each.word for each in chosen], self._command_of(chosen), swept)
                if self._build_job and config.world_size != shared.world_size:
                    raise UserError("world_size cannot differ within a sweep. Give it on the command line.")
            except UserError as error:
                raise in_point(label, error) from None
            point.label = label
            _fix_log_folder(config, str(shared.hydra.sweep.dir))
            points.append(point)
        if not points:
            raise UserError(f"The sweep over {', '.join(swept)} has no points.")
        return points

    def _command_of(self, chosen: Sequence[Assignment]) -> str:
        """Returns the command that runs one point of the sweep alone, with all its ranks."""
        words = [each.word for each in chosen if each not in self._arguments.from_flags and each.key != "detach"]
        hydra_words = [word for word in self._arguments.hydra_words if word not in ("-m", "--multirun")]
        return command_line(self._program, self._arguments.original_words, words, hydra_words)

    def _leave_to_hydra(self) -> None:
        """Hydra prints a config, or runs the command with a launcher, sweeper or callback of the user's choice."""
        given = overrides.with_entries(self._maker.settings_class, [each.override for each in self._assignments])
        job_name = f"hydra.job.name={overrides.quoted(self._maker.script.name)}"
        if self._arguments.hydra.hydra_help:
            given.append("hydra/hydra_help=default")
        sys.argv[1:] = [*given, job_name, *self._arguments.hydra_words]
        os.environ["HYDRA_FULL_ERROR"] = "1"  # This lets errors reach us.

        def run_task(config: DictConfig) -> None:
            with as_messages():
                require_unchanged_helpers(self._maker.script)  # That launcher has imported them from their files.
                hydra_part = HydraConfig.get()
                with open_dict(config):
                    config.hydra = hydra_part
                words = [hidden_urls.with_public_urls(word) for word in hydra_part.overrides.task]
                with configs.composing(self._maker.script.name):
                    point = self._maker.point(config, words, command_line(self._program, words))
                self._run_point(point)

        hydra.main(str(CONF_DIR), self._maker.config_name, version_base=configs.HYDRA_VERSION)(run_task)()


def _callers_of(script_globals: dict[str, Any]) -> list[str]:
    """Returns the name of the user's program, if that is not the script itself but has imported it."""
    program = getattr(sys.modules["__main__"], "__file__", None) or ""
    if script_globals["__name__"] == "__main__" or not program.endswith(".py") or is_installed(program):
        return []
    return [Path(program).stem]


def _uses_other_plugins(config: DictConfig) -> bool:
    plugins = [config.hydra.sweeper._target_, config.hydra.launcher._target_]
    return bool(config.hydra.callbacks) or not all(plugin.endswith(_OWN_PLUGINS) for plugin in plugins)


def _fix_log_folder(config: DictConfig, folder: str) -> None:
    """Gives all of a sweep's configs one folder for their logs. Its name holds the time."""
    with read_write(config.hydra):
        config.hydra.sweep.dir = folder.replace("${", r"\${")
