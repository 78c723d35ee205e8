"""The entry points of scripts: from a command line to a script's settings, and to its job.

Hydra and the runner are imported on use, so that the tokenizer can load meanwhile.
"""

import gc
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from lmprep_common import _collection_paused
from lmprep_common.command.likely_tokenizer import preload_likely_tokenizer
from lmprep_common.command.original_flags import OriginalFlags
from lmprep_common.identity.installed import is_installed
from lmprep_common.run.job import Job
from lmprep_common.run.pool import tune_allocators
from lmprep_common.settings import RunSettings

Settings = TypeVar("Settings")
JobSettings = TypeVar("JobSettings", bound=RunSettings)


def main(
    settings: type[JobSettings], build_job: Callable[[JobSettings], Job], flags: OriginalFlags | None = None
) -> None:
    """Runs the job that the command line asks for: here, as a sweep, or on Slurm."""
    tune_allocators()
    preload_likely_tokenizer(settings, sys.argv[1:])
    with _collection_paused():
        from lmprep_common.command.commands import JobCommand
        from lmprep_common.command.errors import as_messages
    with as_messages():
        JobCommand(_script_globals(), settings, flags or OriginalFlags(), build_job).run()
    gc.freeze()  # The interpreter's last collection would take longer than a small job.


def tool(settings: type[Settings], act: Callable[[Settings], None]) -> None:
    """Calls `act` with the settings that the command line gives. It is for a script that writes no output."""
    tune_allocators()
    with _collection_paused():
        from lmprep_common.command.commands import ToolCommand
        from lmprep_common.command.errors import as_messages
    with as_messages():
        ToolCommand(_script_globals(), settings, act).run()
    gc.freeze()


def _script_globals() -> dict[str, Any]:
    """The script is the program that the user started. For an installed command, it is what called `main` or `tool`."""
    program = vars(sys.modules["__main__"])
    file = program.get("__file__") or ""
    if file.endswith(".py") and not is_installed(file):
        return program
    return sys._getframe(2).f_globals
