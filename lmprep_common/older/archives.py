"""Archives were read whole, even where they held a test set or hidden files. Their manifests do not list members."""

import dataclasses
import logging
from collections.abc import Sequence
from itertools import zip_longest

from lmprep_common import UserError
from lmprep_common.reading.batches import ReadOptions
from lmprep_common.reading.detect import SHARD_ENDING, format_of
from lmprep_common.reading.files import InputFile
from lmprep_common.reading.segments import read_segment
from lmprep_common.storage.manifest import Manifest

log = logging.getLogger(__name__)


def problem_with(inputs: Sequence[InputFile], options: ReadOptions, recorded: Manifest) -> str | None:
    """Names an archive whose members' formats were guessed, and that is now refused or read otherwise."""
    guessed = {file.format for file in recorded.inputs if (file.format or "").endswith(":auto")}
    for file in inputs:
        if f"{file.outer_format}:auto" not in guessed:
            continue
        if file.member_format != "auto":
            if not _is_read_as_guessed(file, options):
                return f"which did not read every member of {file.path} as {file.member_format}."
        elif not file.path.lower().endswith(SHARD_ENDING):  # OpenWebText's shards are never refused.
            refusal = _refusal_of(file, options)
            if refusal:
                return f"which read every member of an archive that is now refused. {refusal}"
    return None


def _refusal_of(file: InputFile, options: ReadOptions) -> str | None:
    log.info("Checking the members of %s against today's rules.", file.path)
    try:
        for _ in read_segment(file, 0, options):
            pass
    except UserError as error:
        return str(error)
    return None


def _is_read_as_guessed(file: InputFile, options: ReadOptions) -> bool:
    """Tells whether the format that is now given is the one that each member's name or first bytes gave it."""
    as_guessed = dataclasses.replace(file, format=f"{file.outer_format}:auto", is_format_guessed=False)
    for was, now in zip_longest(read_segment(as_guessed, 0, options), read_segment(file, 0, options)):
        if type(was) is not type(now) or was.member != now.member:
            return False
        if was.member and format_of(was.member, unnamed="") not in ("", "tar:auto", file.member_format):
            return False
    return True
