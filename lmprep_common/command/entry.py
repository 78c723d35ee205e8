"""The entry points: from a command line, or from Python, to a script's settings and its job."""

import gc
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from lmprep_common import UserError
from lmprep_common.command import config as configs
from lmprep_common.command import hidden_urls, overrides
from lmprep_common.command.arguments import OriginalFlags
from lmprep_common.command.commands import JobCommand, ToolCommand
from lmprep_common.command.errors import as_messages
from lmprep_common.command.points import PointMaker
from lmprep_common.command.start import start
from lmprep_common.identity.installed import is_installed
from lmprep_common.identity.script import Script
from lmprep_common.run.job import Job
from lmprep_common.settings import RunSettings
from lmprep_common.storage.manifest import JobKind

if TYPE_CHECKING:
    from lmprep_common.tokens.token_set import TokenSet

Settings = TypeVar("Settings")
JobSettings = TypeVar("JobSettings", bound=RunSettings)


def main(
    settings: type[JobSettings], build_job: Callable[[JobSettings], Job], flags: OriginalFlags | None = None
) -> None:
    """Runs the job that the command line asks for: here, as a sweep, or on Slurm."""
    with as_messages():
        JobCommand(_script_globals(), settings, flags or OriginalFlags(), build_job).run()
    gc.freeze()  # The interpreter's last collection would take longer than a small job.


def tool(settings: type[Settings], act: Callable[[Settings], None]) -> None:
    """Calls `act` with the settings that the command line gives. It is for a script that writes no output."""
    with as_messages():
        ToolCommand(_script_globals(), settings, act).run()
    gc.freeze()


def run(settings: type[JobSettings], build_job: Callable[[JobSettings], Job], /, **keys: Any) -> "TokenSet | None":
    """Runs a job in this process and its workers, and opens the result: of several keys or splits, the first.

    It gives None after a dry run, while other ranks are still to finish, and for an output that holds no tokens.
    """
    from lmprep_common.tokens.finding import token_sets_of  # on use, for start-up time

    script = Script.from_python(settings, build_job)
    maker = PointMaker(config_name="lmprep_run", settings_class=settings, script=script)
    given = overrides.from_python(settings, keys)
    configs.register(maker.config_name, settings)
    with configs.composing(script.name):
        config = configs.compose(maker.config_name, settings, given)
        if config.cluster.name != "local":
            raise UserError("lm.run works on this machine. To launch on Slurm, run a script that calls lm.main.")
        point = maker.point(config, [hidden_urls.with_public_urls(word) for word in given], command="")
    point.choose_folder(build_job)
    output = start(build_job, point.settings, point.script)
    manifest = output.finished() if output else None
    if not (output and manifest) or manifest.kind is JobKind.FILTER:
        return None
    return token_sets_of(output.manifest_path)[0]


def _script_globals() -> dict[str, Any]:
    """The script is the program that the user started. For an installed command, it is what called `main` or `tool`."""
    program = vars(sys.modules["__main__"])
    file = program.get("__file__") or ""
    if file.endswith(".py") and not is_installed(file):
        return program
    return sys._getframe(2).f_globals
