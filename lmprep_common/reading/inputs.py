"""Finds the input files and tells their formats by name. No file is opened here."""

import glob
import logging
import os
import re
import stat
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from lmprep_common import OUTPUTS_DIR, UserError
from lmprep_common.settings import JobSettings
from lmprep_common.words import some_of

log = logging.getLogger(__name__)

_COMPRESSIONS = {".gz": "gz", ".tgz": "gz", ".zst": "zst", ".zstd": "zst", ".xz": "xz", ".bz2": "bz2"}
_NOT_DATA = re.compile(
    r"""[.].* | __MACOSX | __pycache__ | _SUCCESS | _(common_)?metadata | thumbs[.]db | desktop[.]ini
    | (readme|licen[cs]e|notice|copying|citation|sha\d+sums|md5sums)([.](md|txt|rst|cff|html))?
    | dataset_infos?[.]json | .*[.](md5|sha\d+|crc|ipynb|bak|orig) | .*~
    | (.*[.])?(manifest[.]json|documents[.]table|tokenizer[.]saved|bad_records[.]log)
    | preprocessing_args[.]json | metadata[.]list | report[.]html | .*[.](h5|bin|idx|npy)""",
    re.VERBOSE | re.IGNORECASE,
)


@dataclass(frozen=True, slots=True)
class InputFile:
    path: str
    size: int
    mtime_ns: int
    format: str  # see `format_of`
    version: str = ""  # of a remote object: its ETag or commit

    @property
    def compression(self) -> str | None:
        return compression_of(self.path)


def compression_of(name: str) -> str | None:
    return _COMPRESSIONS.get(name[name.rfind(".") :].lower())


def format_of(name: str, input_format: str = "auto", text: str = "whole", unnamed: str = "jsonl") -> str:
    """One of jsonl, lines, blocks, whole, parquet, dat, jsonl_or_lines, or `tar:` or `zip:` and the members' format.

    With `auto`, a .txt file has the format `text`, and a file whose name says nothing has `unnamed`.
    """
    name = name.rpartition("/")[2].lower()
    compression = compression_of(name)
    stem = name.rpartition(".")[0] if compression else name
    if stem.endswith(".tar") or name.endswith((".tgz", "_data.xz")):
        return f"tar:{input_format}"
    if name.endswith(".zip"):
        return f"zip:{input_format}"
    if stem.endswith((".parquet", ".pq")):
        return "parquet"
    if input_format != "auto":
        return input_format
    if name.endswith(".dat.zst"):
        return "dat"
    # Notepad adds .txt to any name.
    if stem.removesuffix(".txt").endswith((".jsonl", ".json", ".ndjson", ".jsonlines", ".ldjson")):
        return "jsonl"
    if stem.endswith((".txt", ".text", ".md")):
        return "lines" if compression else text  # lm_dataformat reads compressed text by lines
    # lm_dataformat takes any other .gz for lines of text, but JSONL often has no name of its own.
    return "jsonl_or_lines" if compression == "gz" and unnamed == "jsonl" else unnamed


def patterns_of(given: object) -> list[str]:
    """The `input` key as a list."""
    return [os.path.expanduser(str(item)) for item in (given if isinstance(given, list) else [given])]


def find_inputs(
    settings: JobSettings, format_for: Callable[[str], str | None], files_filter: str | None = None
) -> list[InputFile]:
    """Every file that `input` names, sorted. `format_for` gives None for a file that the script cannot use."""
    never_entered = {os.path.realpath(settings.output_dir), os.path.realpath(OUTPUTS_DIR / "logs")}
    left_out: list[str] = []
    paths: set[str] = set()
    for pattern in patterns_of(settings.input):
        if os.path.isfile(pattern):
            found = [pattern]
        else:
            matches = expand(os.path.join(pattern, files_filter or "") if os.path.isdir(pattern) else pattern)
            found = [path for match in matches for path in _walk(match, pattern, never_entered, left_out)]
        usable = [path for path in found if format_for(path)]
        left_out += set(found).difference(usable)
        if not usable:
            raise UserError(_nothing_found(pattern, files_filter, left_out, settings.download_from))
        paths.update(map(os.path.abspath, usable))
    if left_out:
        log.info("Left out, as not data: %s", some_of(sorted(set(left_out))))
    inputs = [describe(path, str(format_for(path))) for path in sorted(paths)]
    if any(file.format in ("lines", "whole") and "/openwebtext-prepared-" in file.path for file in inputs):
        log.warning("warning: to read prepare_openwebtext's files as one document an article, set input_format=blocks.")
    return inputs


def describe(path: str, format: str) -> InputFile:
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise UserError(f"{path} is not a regular file. A job must be able to read its input again to resume.")
    return InputFile(path, status.st_size, status.st_mtime_ns, format)


def expand(pattern: str) -> list[str]:
    if os.path.lexists(pattern):
        return [pattern]
    # Brackets that exist on disk are part of a name, not a character class.
    literal_brackets = pattern.replace("[", "[[]")
    return glob.glob(literal_brackets, recursive=True) or glob.glob(pattern, recursive=True)


def _walk(path: str, named: str, never_entered: set[str], left_out: list[str]) -> Iterator[str]:
    was_named = os.path.normpath(path) == os.path.normpath(named)
    if not was_named and _NOT_DATA.fullmatch(os.path.basename(path)):
        left_out.append(path)
    elif not os.path.isdir(path):
        yield path
    elif (real := os.path.realpath(path)) in never_entered and not was_named:
        left_out.append(path)
    else:
        for name in os.listdir(path):  # a link back to a parent must not be followed for ever
            yield from _walk(os.path.join(path, name), named, never_entered | {real}, left_out)


def _nothing_found(pattern: str, files_filter: str | None, left_out: list[str], download_from: str | None) -> str:
    message = f"No input files at {os.path.abspath(pattern)}"
    message += f" match files_filter={files_filter}." if files_filter and os.path.isdir(pattern) else "."
    if left_out:
        message += f" Left out, as not data: {some_of(sorted(left_out))}."
    if download_from:
        message += f" Get the corpus from {download_from} and put it there, or set $LMPREP_DATA or data_root."
    return message + " input= takes a file, a folder, a glob or a list of them."
