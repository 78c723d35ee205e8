"""Finds the input files. None of them is opened here."""

import functools
import glob
import logging
import os
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from lmprep_common import OUTPUTS_DIR, UserError
from lmprep_common.messages import counted, some_of
from lmprep_common.reading import remote, side_files
from lmprep_common.reading.detect import format_of
from lmprep_common.reading.files import InputFile, describe
from lmprep_common.reading.urls import is_url, without_secrets

__all__ = ["InputFile", "describe", "expand", "find_inputs", "format_of", "patterns_of"]

log = logging.getLogger(__name__)


def patterns_of(given: object) -> list[str]:
    """The `input` key as a list."""
    return [os.path.expanduser(str(item)) for item in (given if isinstance(given, list) else [given])]


def find_inputs(
    given_input: Any,
    format_for: Callable[[str], str | None],
    files_filter: str | None = None,
    *,
    output_dir: str | None = None,
    download_from: str | None = None,
    key: str = "input",
    is_format_given: bool = False,
    may_overlap: bool = False,
) -> list[InputFile]:
    """Every file that `input` names, once and sorted. `format_for` gives None for a file that the script cannot use."""
    if hasattr(given_input, "output_dir"):  # REMOVE
        given_input, output_dir, download_from = given_input.input, given_input.output_dir, given_input.download_from
    never_entered = {os.path.realpath(output_dir or OUTPUTS_DIR / "logs"), os.path.realpath(OUTPUTS_DIR / "logs")}
    left_out: list[str] = []
    inputs: list[InputFile] = []
    given: dict[str, str] = {}
    for pattern in patterns_of(given_input):
        objects = {}
        if is_url(pattern):
            if given.setdefault(url := without_secrets(pattern), pattern) != pattern:
                raise UserError(f"Two inputs differ only in the login or query of {url}. Download them first.")
            pattern, objects = url, remote.listing(pattern, files_filter)
            found = list(objects)
        elif os.path.isfile(pattern):
            found = [pattern]
        else:
            matches = expand(os.path.join(pattern, files_filter or "") if os.path.isdir(pattern) else pattern)
            found = list({path: 0 for match in matches for path in _walk(match, pattern, never_entered, left_out)})
        formats = {path: format for path in found if (format := format_for(path))}
        usable = list(formats) if found == [pattern] else side_files.data_among(found, formats, pattern)
        left_out += set(found).difference(usable)
        if not usable:
            raise UserError(
                _nothing_found(pattern, files_filter, left_out, download_from).replace(" input=", f" {key}=")
            )
        for path in usable:
            if objects:
                inputs.append(InputFile(path, objects[path][0], 0, formats[path], objects[path][1]))
            else:
                inputs.append(describe(os.path.abspath(path), formats[path]))
    if left_out:
        log.info("Left out, as not data: %s", some_of(sorted(set(left_out)), 10))
    inputs = _each_once(inputs)
    kinds = Counter(".".join(filter(None, [file.format.removesuffix(":auto"), file.compression])) for file in inputs)
    log.info("Reading %s.", ", ".join(f"{counted(count, 'file')} as {kind}" for kind, count in kinds.items()))
    for doubt in side_files.doubts(inputs):
        log.warning("warning: %s", doubt)
    return inputs


def expand(pattern: str) -> list[str]:
    if os.path.lexists(pattern):
        return [pattern]
    # Brackets that exist on disk are part of a name, not a character class.
    return list(_glob(pattern.replace("[", "[[]"))) or list(_glob(pattern))


def _glob(pattern: str, above: frozenset[str] = frozenset()) -> Iterator[str]:
    """`glob.glob`, but `**` does not follow a link back to a folder above."""
    before, stars, after = f"/{pattern}/".partition("/**/")
    if not stars:
        yield from glob.glob(pattern)
        return
    for folder in glob.glob(f"{before[1:]}/") if before else [""]:
        if (real := os.path.realpath(folder)) not in above:
            yield from _glob(glob.escape(folder) + (after[:-1] or "*"))
            yield from _glob(f"{glob.escape(folder)}*/**/{after[:-1]}".removesuffix("/"), above | {real})


def _walk(path: str, named: str, never_entered: set[str], left_out: list[str]) -> Iterator[str]:
    if not os.path.isdir(path):
        yield path
        return
    real, was_named = os.path.realpath(path), os.path.normpath(path) == os.path.normpath(named)
    if not was_named and (real in never_entered or side_files.NO_DATA_FOLDER.fullmatch(os.path.basename(path))):
        left_out.append(path)
        return
    for entry in list(os.scandir(path)):  # a link back to a parent must not be followed for ever
        yield from _walk(entry.path, named, never_entered | {real}, left_out) if entry.is_dir() else [entry.path]


def _each_once(inputs: list[InputFile]) -> list[InputFile]:
    """A file keeps its own name, since a link such as `latest` may move."""
    alike = Counter((file.size, file.mtime_ns) for file in inputs)  # spares the look-ups for nearly all files
    real_folder = functools.cache(os.path.realpath)

    def real(file: InputFile) -> str:
        if is_url(file.path) or alike[file.size, file.mtime_ns] == 1:
            return file.path
        folder, name = os.path.split(os.path.realpath(file.path) if os.path.islink(file.path) else file.path)
        return os.path.join(real_folder(folder), name)

    kept: dict[str, InputFile] = {}
    repeats = []
    pairs = sorted(((real(file), file) for file in inputs), key=lambda pair: pair[1].path)
    for target, file in sorted(pairs, key=lambda pair: len({*pair[1].path.split("/")} - {*pair[0].split("/")})):
        if target in kept:
            repeats.append(file.path if file.path == kept[target].path else f"{file.path} (as {kept[target].path})")
        kept.setdefault(target, file)
    if repeats:
        log.warning("warning: named or linked twice, but read once: %s. mix_tokens repeats data.", some_of(repeats, 3))
    return sorted(kept.values(), key=lambda file: file.path)


def _nothing_found(pattern: str, files_filter: str | None, left_out: list[str], download_from: str | None) -> str:
    message = f"No input files at {pattern if is_url(pattern) else os.path.abspath(pattern)}"
    is_filtered = files_filter and (os.path.isdir(pattern) or is_url(pattern))
    message += f" match files_filter={files_filter}." if is_filtered else "."
    if left_out:
        message += f" Left out, as not data: {some_of(sorted(left_out))}."
    if download_from:
        message += f" Get the corpus from {download_from} and put it there, or set $LMPREP_DATA or data_root."
    return message + " input= takes a file, a folder, a glob, a URL or a list of them."
