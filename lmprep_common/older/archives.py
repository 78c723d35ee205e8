"""Archives were read whole, even where they held a test set or hidden files, and their text files kept any BOM and CR.

Their manifests do not list members.
"""

import dataclasses
import logging
from collections.abc import Sequence
from itertools import zip_longest

from lmprep_common import UserError
from lmprep_common.reading.batches import ReadOptions, decode_record
from lmprep_common.reading.detect import SHARD_ENDING, format_of
from lmprep_common.reading.files import InputFile
from lmprep_common.reading.readers.archives import MembersBatch
from lmprep_common.reading.readers.whole import text_of_file
from lmprep_common.reading.segments import read_segment
from lmprep_common.storage.manifest import Manifest
from lmprep_common.text.cleaner import Cleaner

log = logging.getLogger(__name__)


def problem_with(inputs: Sequence[InputFile], options: ReadOptions, recorded: Manifest) -> str | None:
    """Names an archive that is now refused or read otherwise."""
    guessed = {file.format for file in recorded.inputs if (file.format or "").endswith(":auto")}
    for file in inputs:
        if file.outer_format not in ("tar", "zip"):
            continue
        is_now_given = file.member_format != "auto" and f"{file.outer_format}:auto" in guessed
        if is_now_given and not _is_read_as_guessed(file, options):
            return f"which did not read every member of {file.path} as {file.member_format}."
        is_shard = file.path.lower().endswith(SHARD_ENDING)  # It is never refused, and is read as it always was.
        if file.member_format in ("auto", "whole") and not is_shard:
            problem = _problem_with_members(file, options, use_ftfy=bool(recorded.settings.get("ftfy")))
            if problem:
                return problem
    return None


def _problem_with_members(file: InputFile, options: ReadOptions, use_ftfy: bool) -> str | None:
    log.info("Checking the members of %s against today's rules.", file.path)
    cleaner = Cleaner(use_ftfy, normalizer=None)
    try:
        for batch in read_segment(file, 0, options):
            if not isinstance(batch, MembersBatch) or batch.is_verbatim:
                continue
            for name, data in batch.members:
                if data and _gives_other_text(data, options, cleaner):
                    return f"which tokenized the BOM or the carriage returns of {name} in {file.path}."
    except UserError as error:
        return f"which read every member of an archive that is now refused. {error}"
    return None


def _gives_other_text(data: bytes, options: ReadOptions, cleaner: Cleaner) -> bool:
    """ftfy takes out a BOM and carriage returns too, so with it the tokens are nearly always the same."""
    was = decode_record(data, options)
    now = text_of_file(data, options)
    if not isinstance(was, str) or not isinstance(now, str) or was == now:
        return False
    return cleaner.fix(was) != cleaner.fix(now)


def _is_read_as_guessed(file: InputFile, options: ReadOptions) -> bool:
    """Tells whether the format that is now given is the one that each member's name or first bytes gave it."""
    as_guessed = dataclasses.replace(file, format=f"{file.outer_format}:auto", is_format_guessed=False)
    for was, now in zip_longest(read_segment(as_guessed, 0, options), read_segment(file, 0, options)):
        if type(was) is not type(now) or was.member != now.member:
            return False
        if was.member and format_of(was.member, unnamed="") not in ("", "tar:auto", file.member_format):
            return False
    return True
