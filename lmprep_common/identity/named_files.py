"""The files that a job's keys name, such as a list of words or a classifier.

If a key that the script adds names a file, a folder or a glob, those files count by their contents, the job's own
inputs and output aside. The key's value counts too, unless all of it is one path.

`plain_value` says that a key is only a name, and `tracked_file` that its files must exist.
"""

import dataclasses
import functools
import glob
import hashlib
import itertools
import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from lmprep_common import OUTPUTS_DIR, UserError
from lmprep_common.identity.installed import OUR_PACKAGE
from lmprep_common.keys import Key, Role, keys_of, texts_of
from lmprep_common.messages import format_bytes
from lmprep_common.reading.inputs import expand, patterns_of
from lmprep_common.settings import RunSettings

_SMALL_FILE_BYTES = 1 << 20  # The manifest keeps the text of declared files, up to this much in all.
# A folder that is larger is not read unasked, since a word such as source=web may name one by chance.
_MOST_FILES_UNASKED = 10_000
_MOST_BYTES_UNASKED = 20 * 10**9
_NEVER_ENTERED = ("__pycache__", ".git", ".cache", ".ipynb_checkpoints")
# Not every text with a star is a glob: it may be a regular expression.
_GLOB_OF_FILES = re.compile(r"\*.*(/|\.\w+$)|/.*\*")
# Users' copies of our scripts have these keys without a declaration, and only hand them back to us. A folder
# that they name, as `prefix=corpus` may, is there by chance.
_PLAIN_IN_COPIES = ("prefix", "files_filter", "json_keys", "messages_key")


class NamedFile(NamedTuple):
    key: str
    path: str
    is_declared: bool  # The key is a `tracked_file`.
    stands_for_key: bool  # The key's value is nothing but the place of its files, and so does not count itself.

    @property
    def entry(self) -> str:
        """Its name in `Manifest.tracked`."""
        return f"{self.key}={self.path}"


def named_files(settings: RunSettings, inputs: Collection[str]) -> list[NamedFile]:
    """Returns the files of each `tracked_file`, and those that any other key of the script's own happens to name."""
    found = []
    own_keys = _own_keys(type(settings))
    for key in keys_of(settings):
        if key.rules.role is Role.TRACKED and key.value:
            found += [NamedFile(key.name, path, is_declared=True, stands_for_key=True) for path in _declared_files(key)]
        elif key.rules.role is Role.DATA and not key.rules.choices and key.name.partition(".")[0] in own_keys:
            paths = _undeclared_files(key, settings.output_dir, inputs)
            is_one_path = isinstance(key.value, str | os.PathLike)
            found += [NamedFile(key.name, path, is_declared=False, stands_for_key=is_one_path) for path in paths]
    return found


def digest_of(path: str) -> str:
    """Returns the SHA-256 of a file. The points of a sweep mostly share it, so it is read once."""
    status = os.stat(path)
    if status.st_size <= _SMALL_FILE_BYTES:
        return _read_digest(path)
    return _remembered_digest(os.path.abspath(path), status.st_size, status.st_ctime_ns)


def declared_texts(files: Sequence[NamedFile]) -> dict[str, str]:
    """Returns the texts to store with the output. A file that was not declared could be a credential."""
    texts = {}
    room = _SMALL_FILE_BYTES
    for file in files:
        size = os.path.getsize(file.path)
        if file.is_declared and size <= room:
            with suppress(UnicodeDecodeError):
                texts[file.entry] = Path(file.path).read_bytes().decode()
                room -= size
    return texts


def contents_by_key(tracked: dict[str, str]) -> dict[str, list[str]]:
    """Returns what counts of `Manifest.tracked`: contents, and of several files their paths below a common folder."""
    entries: dict[str, list[tuple[str, str]]] = {}
    for entry, digest in tracked.items():
        key, _, path = entry.partition("=")
        entries.setdefault(key, []).append((path, digest))
    contents = {}
    for key, files in entries.items():
        root = os.path.commonprefix([path for path, _ in files]).rpartition("/")[0]  # noqa: RUF071  # It may be a URL.
        named = [f"{path.removeprefix(root).lstrip('/')} {digest}" for path, digest in files]
        contents[key] = named if len(files) > 1 else [digest for _, digest in files]
    return contents


def _read_digest(path: str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@functools.cache
def _remembered_digest(path: str, size: int, changed_ns: int) -> str:
    return _read_digest(path)


def _own_keys(settings_class: type) -> set[str]:
    """Returns the keys that the script adds. The library knows what its own keys mean."""
    keys = {key.name for key in dataclasses.fields(settings_class)}
    for base in settings_class.__mro__:
        is_library = base.__module__.startswith(f"{OUR_PACKAGE}.") and ".scripts." not in base.__module__
        if is_library and dataclasses.is_dataclass(base):
            keys -= {key.name for key in dataclasses.fields(base)}
    return keys


def _declared_files(key: Key) -> list[str]:
    files = []
    for pattern in patterns_of(key.value):
        paths = sorted(map(Path, expand(pattern)))
        if not paths:
            raise UserError(f"{key.name}={pattern} names no file. The working directory is {os.getcwd()}.")
        for path in paths:
            if path.is_dir():
                files += [str(file) for file in sorted(path.rglob("*")) if not file.is_dir()]
            else:
                files.append(str(path))
    return files


def _undeclared_files(key: Key, output_dir: str, inputs: Collection[str]) -> list[str]:
    own_folders = (Path(output_dir).expanduser().absolute(), (OUTPUTS_DIR / "logs").absolute())

    def counts(path: str) -> bool:
        place = Path(os.path.abspath(path))
        return str(place) not in inputs and not any(map(place.is_relative_to, own_folders)) and place.is_file()

    files = []
    for text in texts_of(key.value):
        if re.search(r"\w", text):  # A separator such as "/" or "~" is no path.
            path = os.path.expanduser(text)
            if os.path.isfile(path) and os.path.abspath(path) not in inputs:
                files.append(path)
            if key.name not in _PLAIN_IN_COPIES:
                files += _within_limits(key, filter(counts, _paths_below(path)))
    return files


def _paths_below(path: str) -> Iterator[str]:
    """Yields what a folder holds, or what a glob matches."""
    if not os.path.exists(path):
        if _GLOB_OF_FILES.search(path) and "\0" not in path:
            yield from glob.iglob(path, recursive=True)
        return
    for parent, folders, names in os.walk(path):
        folders[:] = [name for name in folders if name not in _NEVER_ENTERED]
        yield from (os.path.join(parent, name) for name in names)


def _within_limits(key: Key, paths: Iterator[str]) -> list[str]:
    files = sorted(itertools.islice(paths, _MOST_FILES_UNASKED + 1))
    if len(files) > _MOST_FILES_UNASKED or sum(map(os.path.getsize, files)) > _MOST_BYTES_UNASKED:
        raise UserError(
            f"{key.name}={key.value} names over {_MOST_FILES_UNASKED:,} files or {format_bytes(_MOST_BYTES_UNASKED)}. "
            "If the job reads them, give the key the default lm.tracked_file(...), which checks them at every start. "
            "If not, give it lm.plain_value(...)."
        )
    return files
