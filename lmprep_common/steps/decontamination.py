"""The way from the key `decontaminate` to its step, whose code only a job that sets the key loads."""

from lmprep_common.settings import JobSettings
from lmprep_common.steps.step import NO_STEP, Step


def decontaminate(settings: JobSettings) -> Step:
    """Applies the key `decontaminate`, and those that go with it. A job without this step gets it before encoding."""
    if not settings.decontaminate:
        return NO_STEP
    from lmprep_common.decontamination.step import decontamination_step

    return decontamination_step(settings)
