"""The points of a command. A point is one choice of settings: a sweep has several, and any other command has one."""

import dataclasses
import itertools
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf

from lmprep_common import OUTPUTS_DIR, UserError
from lmprep_common.command import config as configs
from lmprep_common.command import hidden_urls, overrides
from lmprep_common.command.arguments import Assignment
from lmprep_common.command.folder_names import FolderNames
from lmprep_common.command.start import BuildJob, folder_in_use, with_values
from lmprep_common.identity.script import Script
from lmprep_common.settings import RunSettings


@dataclass(kw_only=True)
class Point:
    """One choice of settings, ready to run here or on another machine."""

    config: DictConfig  # Hydra saves it beside the log, and takes the log's place from it.
    settings: Any
    script: Script  # It has the command for this point alone.
    other_folders: list[str]  # Where the same job may have been made.
    label: str = ""  # The words that tell it from the other points.

    def choose_folder(self, build_job: BuildJob) -> None:
        """Moves output_dir to one of the other folders, if the job is there."""
        folder = folder_in_use(build_job, self.settings, self.script, self.other_folders)
        self.settings = with_values(self.settings, output_dir=folder)


@dataclass(kw_only=True)
class PointMaker:
    """Makes the points of one command. It needs `config.composing`."""

    config_name: str
    settings_class: type
    script: Script
    implied_keys: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        self._folder_names = FolderNames(self.settings_class)

    def compose(self, assignments: Sequence[Assignment]) -> DictConfig:
        return configs.compose(self.config_name, self.settings_class, [each.override for each in assignments])

    def point(self, config: DictConfig, words: Sequence[str], command: str, swept: Sequence[str] = ()) -> Point:
        """`words` are the point's keys with their values, and `swept` are the keys in which other points differ."""
        configs.require_values(config)
        other_folders = self._set_folder(config, swept) if issubclass(self.settings_class, RunSettings) else []
        settings = configs.to_settings(config, self.settings_class)
        script = dataclasses.replace(self.script, command=command, arguments=tuple(words))
        return Point(config=config, settings=settings, script=script, other_folders=other_folders)

    def choices(self, assignment: Assignment) -> list[Assignment] | None:
        """Returns an assignment for each value of a sweep, or None if this assignment is no sweep."""
        parser = OverridesParser.create(GlobalHydra.instance().config_loader())
        (parsed,) = parser.parse_overrides([assignment.override])
        if not parsed.is_sweep_override():
            return None
        if not parsed.is_discrete_sweep():
            raise UserError(f"{assignment.word} is no list of values. Write them out, or use range(start,stop).")
        typed_key = assignment.word.partition("=")[0]
        choices = []
        for value in parsed.sweep_string_iterator():
            override = f"{parsed.get_key_element()}={value}"
            choices.append(Assignment(assignment.key, self._word(typed_key, value, override), override))
        return choices

    def combinations(self, assignments: Sequence[Assignment]) -> list[tuple[Assignment, ...]]:
        """Returns the assignments of each point, in the order that Hydra gives them: the last key changes first."""
        return list(itertools.product(*(self.choices(each) or [each] for each in assignments)))

    def _set_folder(self, config: DictConfig, swept: Sequence[str]) -> list[str]:
        """Completes output_dir. Returns the other folders in which the same job may have been made."""
        if OmegaConf.is_missing(config, "output_dir"):
            names = self._folder_names.names(config, self.implied_keys, swept)
            folder, *others = (str(OUTPUTS_DIR / self.script.name / name) for name in names)
            config.output_dir = folder.replace("${", r"\${")
            return others
        with_decimals = config.output_dir
        if OmegaConf.is_interpolation(config, "output_dir"):
            config.output_dir = self._folder_names.with_whole_numbers(config)
        return [] if config.output_dir == with_decimals else [with_decimals]

    def _word(self, key: str, value: str, override: str) -> str:
        """Returns one value of a sweep as a user would type it: without Hydra's quotes, unless it needs them."""
        public = hidden_urls.with_public_urls(value)
        bare = public.replace('"', "")
        if public != value or value == bare or overrides.from_typed(self.settings_class, key, bare, True) == override:
            return f"{key}={bare}"
        return f"{key}={value}"


def command_line(*parts: Sequence[str]) -> str:
    return shlex.join(itertools.chain(*parts))


def in_point(label: str, error: Exception) -> UserError:
    """Returns the error that refuses a whole sweep for a mistake in one point."""
    return UserError(f"With {label}: {error} No point was started." if label else str(error))
