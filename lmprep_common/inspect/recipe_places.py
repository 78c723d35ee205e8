"""Where the files that jobs named by path will lie during a rebuild, so that a recipe holds none of those paths.

Files are mirrored: their places keep their names, their order and the folders between them, so the globs and folders
in a job's settings still name them.
"""

import glob
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from lmprep_common.storage.manifest import Upstream

_HUB_REPOSITORY = re.compile(r"(?P<name>hf://(datasets/|spaces/)?[^/]+/[^/@]+)(@(refs/\w+/)?[^/]+)?")


@dataclass(frozen=True)
class Mirror:
    """Maps all that lay below the folder `root` to the same names below `place`."""

    root: str
    place: str

    @classmethod
    def over(cls, folders: Iterable[str], place: str) -> "Mirror":
        return cls(os.path.commonpath(list(folders) or ["/"]), place)

    def name_of(self, path: str) -> str:
        return os.path.relpath(path, self.root)

    def place_of(self, path: str) -> str:
        return os.path.normpath(os.path.join(self.place, self.name_of(path)))


def at_commit(url: str, version: str) -> str:
    """Pins a file on the Hugging Face Hub to the commit that was read, which is its `version`."""
    repository = _HUB_REPOSITORY.match(url)
    if not repository or not version:
        return url
    return f"{repository['name']}@{version}{url[repository.end() :]}"


def absolute(job: Upstream, path: str) -> str:
    return os.path.normpath(os.path.join(job.working_directory or "/", path))


def patterns_in(job: Upstream, value: Any, files: list[str]) -> list[str]:
    """Gives the absolute paths or globs in a key's value. `files` are among those that they named."""
    patterns = []
    for item in value if isinstance(value, list) else [value]:
        pattern = str(item)
        if pattern.startswith("~"):
            pattern = _with_home(pattern, files)
        patterns.append(absolute(job, pattern))
    return patterns


def fixed_start(pattern: str) -> str:
    """Gives the part of an absolute pattern before its first name with a wildcard."""
    path = PurePosixPath(pattern)
    return next(str(each) for each in (path, *path.parents) if not glob.has_magic(str(each)))


def _with_home(pattern: str, files: list[str]) -> str:
    """Expands `~` to the home of whoever ran the job, which shows in the files that the pattern named."""
    below_home = "/" + pattern.partition("/")[2]
    start = fixed_start(below_home)
    for file in files:
        if start != "/" and start in file:
            return file[: file.index(start)] + below_home
    return os.path.expanduser(pattern)
