"""The source of a job that reads a corpus: its files, and how they are read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from lmprep_common import UserError
from lmprep_common.reading.batches import ReadOptions
from lmprep_common.reading.detect import format_of
from lmprep_common.reading.files import InputFile, describe
from lmprep_common.reading.inputs import find_inputs, patterns_of
from lmprep_common.settings import JobSettings


@dataclass
class Reading:
    """What `lm.read` returns."""

    inputs: list[InputFile]
    options: ReadOptions


def read(
    settings: JobSettings,
    keys: Sequence[str] | None = None,
    *,
    txt: str = "lines",
    unnamed: str = "jsonl",
    only: Callable[[str], str | None] | None = None,
    files_filter: str | None = None,
    **options: Any,
) -> Reading:
    """Finds the corpus at `input`. Each of `keys`, by default `text_key`, gets token files of its own.

    A .txt file has the format `txt`, and a file whose name says nothing `unnamed`. `only` replaces both: it gives
    each name's format, or None to leave the file out. `options` are those of `ReadOptions`, such as `strip_lines`.
    """
    # A script on plain `JobSettings` lacks these two keys, unless it declares them itself.
    input_format = getattr(settings, "input_format", "auto")
    keys = keys or [getattr(settings, "text_key", "text")]

    def format_by_name(name: str) -> str | None:
        return format_of(name, input_format, txt, unnamed)

    inputs = find_inputs(
        settings.input,
        only or format_by_name,
        files_filter,
        output_dir=settings.output_dir,
        download_from=settings.download_from,
        is_format_given=input_format != "auto",
    )
    return Reading(inputs, read_options(settings, *keys, **options))


def read_options(settings: JobSettings, *keys: str, **options: Any) -> ReadOptions:
    """Returns the options with which a job that has `settings` reads the texts at `keys`."""
    return ReadOptions(
        max_record_bytes=settings.max_record_bytes,
        batch_bytes=settings.batch_bytes,
        skip_bad=settings.on_bad_record == "skip",
        keys=tuple(dict.fromkeys(keys)),
        **options,
    )


def is_one_file(given: Any) -> bool:
    """Tells whether the value of `input` names a single file that is no archive."""
    patterns = patterns_of(given)
    if len(patterns) != 1 or format_of(patterns[0]).startswith(("zip", "tar")):
        return False
    try:
        return bool(describe(patterns[0], ""))
    except (OSError, UserError):
        return False
