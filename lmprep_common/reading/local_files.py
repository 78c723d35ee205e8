"""Globs, folders and links on a file system."""

import functools
import glob
import os
from collections import Counter
from collections.abc import Iterator

from lmprep_common.reading.files import InputFile
from lmprep_common.reading.side_files import NO_DATA_FOLDER
from lmprep_common.urls import is_url


def expand(pattern: str) -> list[str]:
    """The files and folders that a path or glob names."""
    if os.path.lexists(pattern):
        return [pattern]
    # Brackets that exist on disk are part of a name, not a character class.
    return list(_glob(pattern.replace("[", "[[]"))) or list(_glob(pattern))


def walk(path: str, named: str, never_entered: set[str], left_out: set[str]) -> Iterator[str]:
    """The file `path`, or those below it. Folders that hold no data go to `left_out`, unless the user `named` them."""
    if not os.path.isdir(path):
        yield path
        return
    real = os.path.realpath(path)
    is_named = os.path.normpath(path) == os.path.normpath(named)
    if not is_named and (real in never_entered or NO_DATA_FOLDER.fullmatch(os.path.basename(path))):
        left_out.add(path)
        return
    for entry in list(os.scandir(path)):
        if entry.is_dir():  # a link back to a parent must not be followed for ever
            yield from walk(entry.path, named, never_entered | {real}, left_out)
        else:
            yield entry.path


def each_once(files: list[InputFile]) -> tuple[list[InputFile], list[str]]:
    """The distinct files, sorted, and in words those that repeat one of them.

    Of several paths to one file, the one nearest to its real path is kept, since a link such as `latest` may move.
    """
    alike = Counter((file.size, file.mtime_ns) for file in files)  # spares the look-ups for nearly all files
    real_folder = functools.cache(os.path.realpath)
    by_target: dict[str, list[InputFile]] = {}
    for file in files:
        target = file.path
        if not is_url(file.path) and alike[file.size, file.mtime_ns] > 1:
            if os.path.islink(target):
                target = os.path.realpath(target)
            folder, name = os.path.split(target)
            target = os.path.join(real_folder(folder), name)
        by_target.setdefault(target, []).append(file)
    kept = []
    repeats = []
    for target, same in by_target.items():
        if len(same) > 1:
            same.sort(key=functools.partial(_distance, target))
        first, *others = same
        kept.append(first)
        for file in others:
            repeats.append(file.path if file.path == first.path else f"{file.path} (as {first.path})")
    return sorted(kept, key=lambda file: file.path), sorted(repeats)


def _distance(target: str, file: InputFile) -> tuple[int, str]:
    """How many names in a file's path are not in its real path. The path itself breaks a tie."""
    foreign_names = set(file.path.split("/")) - set(target.split("/"))
    return len(foreign_names), file.path


def _glob(pattern: str, above: frozenset[str] = frozenset()) -> Iterator[str]:
    """Like `glob.glob`, but `**` does not follow a link back to a folder above."""
    before, stars, after = f"/{pattern}/".partition("/**/")
    if not stars:
        yield from glob.glob(pattern)
        return
    rest = after.removesuffix("/")
    folders = glob.glob(f"{before[1:]}/") if before else [""]
    for folder in folders:
        real = os.path.realpath(folder)
        if real not in above:
            yield from _glob(glob.escape(folder) + (rest or "*"))
            yield from _glob(f"{glob.escape(folder)}*/**/{rest}".removesuffix("/"), above | {real})
