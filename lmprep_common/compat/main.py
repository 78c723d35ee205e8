"""Release 0.1's lmprep_common.command.main."""

import sys
from collections.abc import Callable
from typing import Any

from lmprep_common.command.arguments import OriginalFlags
from lmprep_common.command.config import declared_by_script
from lmprep_common.command.entry import Command
from lmprep_common.compat.job import Job
from lmprep_common.running.identity import Script
from lmprep_common.settings import RunSettings

__all__ = ["OriginalFlags", "run_preparation", "run_tool"]

_SHARED_SINCE = {"extend", "decontaminate", "decontaminate_keys", "ngram"}
_SHARED_SINCE_IN_TOOLS = {"workers", "world_size", "rank", "dry_run", "data_root"}


def run_preparation(
    config_name: str, settings: type, build_job: Callable[[Any], Job], flags: OriginalFlags | None = None
) -> None:
    _note_own_keys(settings, _SHARED_SINCE)
    scope, flags = sys._getframe(1).f_globals, flags or OriginalFlags()
    Command(scope, settings, lambda chosen: build_job(chosen).as_steps(), flags=flags, config_name=config_name).run()


def run_tool(config_name: str, settings: type, act: Callable[[Any, Script], None]) -> None:
    _note_own_keys(settings, _SHARED_SINCE | _SHARED_SINCE_IN_TOOLS)
    Command(sys._getframe(1).f_globals, settings, act=act, config_name=config_name).run()


def _note_own_keys(settings: type, shared_since: set[str]) -> None:
    if issubclass(settings, RunSettings):
        settings.OWN_KEYS = declared_by_script(settings) & shared_since
