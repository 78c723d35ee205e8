"""Runs a job from Python, without a command line."""

from collections.abc import Callable
from typing import Any, TypeVar

from lmprep_common import UserError
from lmprep_common.command import config as configs
from lmprep_common.command import hidden_urls, overrides
from lmprep_common.command.points import PointMaker
from lmprep_common.command.start import start
from lmprep_common.identity.script import Script
from lmprep_common.run.job import Job
from lmprep_common.settings import RunSettings
from lmprep_common.storage.manifest import JobKind
from lmprep_common.tokens.finding import token_sets_of
from lmprep_common.tokens.token_set import TokenSet

JobSettings = TypeVar("JobSettings", bound=RunSettings)


def run(settings: type[JobSettings], build_job: Callable[[JobSettings], Job], /, **keys: Any) -> TokenSet | None:
    """Runs a job in this process and its workers, and opens the result: of several keys or splits, the first.

    It gives None after a dry run, while other ranks are still to finish, and for an output that holds no tokens.
    """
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
