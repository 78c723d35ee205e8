"""One command line, given to one script: Hydra composes each of its points, and then they are run."""

import functools
import gc
import logging
import os
import shlex
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import hydra
from hydra.core.utils import configure_log
from hydra.types import RunMode
from omegaconf import DictConfig, read_write

from lmprep_common import CONF_DIR, UserError
from lmprep_common.command import arguments, overrides
from lmprep_common.command import config as configs
from lmprep_common.command.arguments import Assignment
from lmprep_common.command.original_flags import OriginalFlags
from lmprep_common.command.points import Point, PointMaker, command_line, in_point
from lmprep_common.command.start import BuildJob, start
from lmprep_common.command.tasks import run_logged
from lmprep_common.identity.script import Script
from lmprep_common.urls import word_without_secrets

log = logging.getLogger(__name__)

_LAUNCH_KEYS = ("world_size", "dry_run", "detach", "cluster")
_LAUNCHER_OF_CLUSTER = {"local": "basic", "slurm": "submitit_slurm"}


class _Command(ABC):
    def __init__(self, script_globals: dict[str, Any], settings_class: type, flags: OriginalFlags) -> None:
        gc.freeze()  # What has been imported stays, so no collection need look at it again.
        self._docstring = script_globals.get("__doc__") or ""
        self._flags = flags
        self._program = ["python", sys.argv[0]] if sys.argv[0].endswith(".py") else [Path(sys.argv[0]).name]
        self._arguments = arguments.parse(sys.argv[1:], settings_class, flags)
        self._assignments = self._arguments.from_flags + self._arguments.typed
        script = Script.from_file(Path(script_globals["__file__"]))
        default_name = script.name if script.name.isidentifier() else "script"
        self._maker = PointMaker(
            config_name=self._arguments.hydra.config_name or default_name,
            settings_class=settings_class,
            script=script,
            implied_keys=frozenset(self._arguments.implied_keys),
        )
        self._config_dir = self._arguments.hydra.config_dir or self._arguments.hydra.config_path
        configs.register(default_name, settings_class, self._config_dir)

    def run(self) -> None:
        flags = self._arguments.hydra
        if self._config_dir:
            configs.search_also(self._config_dir)
        if flags.help:
            from lmprep_common.command.help import help_text  # on use, for start-up time

            print(help_text(self._docstring, self._maker.settings_class, self._flags))
        elif flags.cfg or flags.info or flags.hydra_help or flags.shell_completion:
            self._let_hydra_print()
        else:
            with configs.composing(self._maker.script.name):
                self._compose_and_run()

    @abstractmethod
    def _run_point(self, point: Point) -> None:
        """Does what the script is for."""

    @abstractmethod
    def _run_sweep(self, shared: DictConfig, assignments: dict[str, Assignment]) -> None:
        """`shared` is composed of the keys that have one value, and `assignments` has all of them, by key."""

    def _compose_and_run(self) -> None:
        swept = self._swept(self._assignments)
        config = self._maker.compose([each for each in self._assignments if each.key not in swept])
        _refuse_plugins(config)
        if self._arguments.hydra.multirun or config.hydra.mode == RunMode.MULTIRUN:
            configure_log(config.hydra.hydra_logging, config.hydra.verbose)
            # An experiment may list values to sweep, and conf/shared/job.yaml lists the ranks. The command line wins.
            by_key = {}
            for key, values in (config.hydra.sweeper.params or {}).items():
                by_key[key.lstrip("+")] = Assignment(key.lstrip("+"), f"{key}={values}", f"{key}={values}")
            self._run_sweep(config, by_key | {each.key: each for each in self._assignments})
            return
        if swept:
            raise UserError(f"{swept[0]} has several values. Add -m to run each, or write [a,b] for a list.")
        command = command_line(self._program, [word_without_secrets(word) for word in sys.argv[1:]])
        point = self._maker.point(config, [each.word for each in self._assignments], command)
        run_logged(config, lambda: self._run_point(point), config.hydra.run.dir)

    def _swept(self, assignments: Sequence[Assignment]) -> list[str]:
        return [each.key for each in assignments if self._maker.choices(each) is not None]

    def _points(self, shared: DictConfig, assignments: list[Assignment]) -> list[Point]:
        swept = self._swept(assignments)
        log_folder = shared.hydra.sweep.dir.replace("${", r"\${")  # Its name holds the time, and all points share it.
        points = []
        for chosen in self._maker.combinations(assignments):
            label = " ".join(each.word for each in chosen if each.key in swept)
            try:
                config = self._maker.compose(chosen)
                point = self._maker.point(config, [each.word for each in chosen], self._command_of(chosen), swept)
            except UserError as error:
                raise in_point(label, error) from None
            point.label = label
            with read_write(config.hydra):
                config.hydra.sweep.dir = log_folder
            points.append(point)
        if not points:
            raise UserError(f"The sweep over {', '.join(swept)} has no points.")
        return points

    def _command_of(self, chosen: Sequence[Assignment]) -> str:
        """Returns the command that runs one point of the sweep alone, with all its ranks."""
        words = [each.word for each in chosen if each not in self._arguments.from_flags and each.key != "detach"]
        hydra_words = [word for word in self._arguments.hydra_words if word not in ("-m", "--multirun")]
        return command_line(self._program, self._arguments.original_words, words, hydra_words)

    def _let_hydra_print(self) -> None:
        """Hands over a command such as `--cfg job`, which runs nothing."""
        given = overrides.with_entries(self._maker.settings_class, [each.override for each in self._assignments])
        if self._arguments.hydra.hydra_help:
            given.append("hydra/hydra_help=default")
        job_name = f"hydra.job.name={overrides.quoted(self._maker.script.name)}"
        sys.argv[1:] = [*given, job_name, *self._arguments.hydra_words]
        os.environ["HYDRA_FULL_ERROR"] = "1"  # This lets errors reach us.
        hydra.main(str(CONF_DIR), self._maker.config_name, version_base=configs.HYDRA_VERSION)(lambda _: None)()


class JobCommand(_Command):
    """The command of a script that writes an output."""

    def __init__(
        self, script_globals: dict[str, Any], settings_class: type, flags: OriginalFlags, build_job: BuildJob
    ) -> None:
        super().__init__(script_globals, settings_class, flags)
        self._build_job = build_job
        self._maker.script = self._maker.script.as_started(script_globals, settings_class, build_job)

    def _run_point(self, point: Point) -> None:
        if self._arguments.from_flags:
            log.info("In Hydra's spelling: %s", shlex.join(each.word for each in self._arguments.from_flags))
        point.choose_folder(self._build_job)
        start(self._build_job, point.settings, point.script)

    def _run_sweep(self, shared: DictConfig, assignments: dict[str, Assignment]) -> None:
        from lmprep_common.command.sweep import run_sweep  # on use, for start-up time

        ranks = self._ranks(assignments.pop("rank"), shared.world_size)
        for key in self._swept(list(assignments.values())):
            if key.partition(".")[0] in _LAUNCH_KEYS:
                raise UserError(f"{key} cannot be swept: it belongs to the launch. Give it one value.")
        points = self._points(shared, list(assignments.values()))
        if any(point.settings.world_size != shared.world_size for point in points):
            raise UserError("world_size cannot differ within a sweep. Give it on the command line.")
        run_sweep(points, ranks, self._build_job, shared)

    def _ranks(self, given: Assignment, world_size: int) -> list[int | None]:
        ranks: list[int | None] = []
        for choice in self._maker.choices(given) or [given]:
            text = choice.override.partition("=")[2]
            if text != "null" and not (text.isdecimal() and int(text) < world_size):
                raise UserError(f"rank={text} must be below world_size={world_size}: ranks count from 0.")
            ranks.append(None if text == "null" else int(text))
        return ranks


class ToolCommand(_Command):
    """The command of a script that only looks at outputs."""

    def __init__(self, script_globals: dict[str, Any], settings_class: type, act: Callable[[Any], None]) -> None:
        super().__init__(script_globals, settings_class, OriginalFlags())
        self._act = act

    def _run_point(self, point: Point) -> None:
        self._act(point.settings)

    def _run_sweep(self, shared: DictConfig, assignments: dict[str, Assignment]) -> None:
        for point in self._points(shared, list(assignments.values())):
            run_logged(point.config, functools.partial(self._run_point, point), point.config.hydra.run.dir)


def _refuse_plugins(config: DictConfig) -> None:
    """Hydra would run the points past our checks, and past the record of the code that was launched."""
    choices = config.hydra.runtime.choices
    launcher = _LAUNCHER_OF_CLUSTER.get(config.cluster.name) if "cluster" in config else "basic"
    is_plain = not (config.hydra.callbacks or config.hydra.job.chdir or config.hydra.job.env_set)
    if not is_plain or choices["hydra/sweeper"] != "basic" or launcher not in (None, choices["hydra/launcher"]):
        raise UserError(
            "Hydra's other launchers and sweepers, its callbacks, chdir and env_set are not supported. "
            "Choose cluster=local or cluster=slurm, and sweep with -m."
        )
