"""The files that a job's keys name, such as a list of words or a classifier. They count by their contents."""

import ast
import dataclasses
import functools
import glob
import hashlib
import itertools
import os
import re
import stat
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from lmprep_common import UserError
from lmprep_common.identity.code import OUR_PACKAGE, syntax_tree
from lmprep_common.identity.script import Script
from lmprep_common.keys import Key, Role, keys_of, texts_of
from lmprep_common.messages import format_bytes
from lmprep_common.reading.inputs import expand, patterns_of
from lmprep_common.settings import RunSettings
from lmprep_common.storage.manifest import MANIFEST

_SMALL_FILE_BYTES = 1 << 20  # The manifest keeps the text of such files, up to this much in all.
# A folder that is larger is not read unasked, since a word such as source=web may name one by chance.
_MOST_FILES_UNASKED = 10_000
_MOST_BYTES_UNASKED = 20 * 10**9
_NEVER_ENTERED = ("__pycache__", ".git", ".cache", ".ipynb_checkpoints")
_PATH_LIKE = re.compile(r"/|\w\.\w+$|\*\.\w+$")


class NamedFile(NamedTuple):
    key: str
    path: str
    is_declared: bool  # The key is a `tracked_file`.

    @property
    def entry(self) -> str:
        """Its name in `Manifest.tracked`."""
        return f"{self.key}={self.path}"


def named_files(settings: RunSettings, script: Script, inputs: Collection[str]) -> list[NamedFile]:
    """Returns the files of each `tracked_file`, and those that any other key of the script's own happens to name."""
    found = []
    own_keys = _own_keys(type(settings))
    for key in keys_of(settings):
        if key.rules.role is Role.TRACKED and key.value:
            found += [NamedFile(key.name, path, is_declared=True) for path in _declared_files(key)]
        elif key.rules.role is Role.DATA and not key.rules.choices and key.name.partition(".")[0] in own_keys:
            paths = _undeclared_files(key, script, settings.output_dir, inputs)
            found += [NamedFile(key.name, path, is_declared=False) for path in paths]
    return found


def digest_of(path: str) -> str:
    """Returns the SHA-256 of a file. The points of a sweep mostly share it, so it is read once."""
    status = os.stat(path)
    if status.st_size <= _SMALL_FILE_BYTES:
        return _read_digest(path)
    return _remembered_digest(os.path.abspath(path), status.st_size, status.st_ctime_ns)


def small_texts(files: Sequence[NamedFile]) -> dict[str, str]:
    """Returns the texts to store with the output. A file that only its owner may read could be a credential."""
    texts = {}
    room = _SMALL_FILE_BYTES
    for file in files:
        status = os.stat(file.path)
        is_private = not status.st_mode & (stat.S_IRGRP | stat.S_IROTH)
        if status.st_size > room or (is_private and not file.is_declared):
            continue
        try:
            texts[file.entry] = Path(file.path).read_bytes().decode()
        except UnicodeDecodeError:
            continue
        room -= status.st_size
    return texts


def contents_by_key(tracked: dict[str, str]) -> dict[str, list[str]]:
    """Returns what counts of `Manifest.tracked`: contents, and names only where they tell a key's files apart."""
    entries: dict[str, list[tuple[str, str]]] = {}
    for entry, digest in tracked.items():
        key, _, path = entry.partition("=")
        entries.setdefault(key, []).append((os.path.basename(path), digest))
    contents = {}
    for key, files in entries.items():
        contents[key] = [digest if len(files) == 1 else f"{name} {digest}" for name, digest in files]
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


def _undeclared_files(key: Key, script: Script, output_dir: str, inputs: Collection[str]) -> list[str]:
    files = []
    for text in texts_of(key.value):
        if not re.search(r"\w", text):  # A separator such as "~" or "*" is no path.
            continue
        path = os.path.expanduser(text)
        if os.path.isfile(path):
            if os.path.abspath(path) not in inputs:
                files.append(path)
        elif os.path.isdir(path):
            if _may_be_opened(key, script) and not _is_data_folder(path, output_dir, inputs):
                files += _within_limits(key, _files_below(path))
        elif glob.has_magic(path) and _PATH_LIKE.search(path) and _may_be_opened(key, script):
            files += _within_limits(key, filter(os.path.isfile, glob.iglob(path, recursive=True)))
    return files


def _may_be_opened(key: Key, script: Script) -> bool:
    """Tells whether the code may take a key's value for a path. One that it only compares or gives to us is a name."""
    name = key.name.rpartition(".")[2]
    uses = set()
    harmless = set()
    for text in [script.text, *script.imports.helpers.values()]:
        tree = syntax_tree(text)
        for node in ast.walk(tree) if tree else []:
            if isinstance(node, ast.Attribute) and node.attr == name:
                uses.add(node)
            harmless.update(_operands_taken_as_names(node))
    return not uses or not uses <= harmless


def _operands_taken_as_names(node: ast.AST) -> list[ast.expr]:
    if isinstance(node, ast.Compare):
        return [node.left, *node.comparators]
    if isinstance(node, ast.Call) and ast.unparse(node.func).startswith("lm."):
        if ast.unparse(node.func) == "lm.each":  # It hands its arguments on to the script's function.
            return []
        operands = [*node.args, *(keyword.value for keyword in node.keywords)]
        for operand in list(operands):
            if isinstance(operand, ast.List):
                operands += operand.elts
        return operands
    return []


def _is_data_folder(folder: str, output_dir: str, inputs: Collection[str]) -> bool:
    """Tells whether a folder holds this job's input or output, the working directory, or another job's output."""
    inside = os.path.join(os.path.abspath(folder), "")
    places = [os.path.abspath(os.path.expanduser(output_dir)), os.getcwd(), *inputs]
    if any(os.path.join(place, "").startswith(inside) for place in places):
        return True
    return any(Path(folder).glob("*documents.table")) and any(Path(folder).glob(f"*{MANIFEST}"))


def _files_below(folder: str) -> Iterator[str]:
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if name not in _NEVER_ENTERED]
        paths = [os.path.join(parent, name) for name in names]
        yield from filter(os.path.isfile, paths)


def _within_limits(key: Key, paths: Iterator[str]) -> list[str]:
    files = sorted(itertools.islice(paths, _MOST_FILES_UNASKED + 1))
    if len(files) > _MOST_FILES_UNASKED or sum(map(os.path.getsize, files)) > _MOST_BYTES_UNASKED:
        raise UserError(
            f"{key.name}={key.value} names over {_MOST_FILES_UNASKED:,} files or {format_bytes(_MOST_BYTES_UNASKED)}. "
            "If the job reads them, give the key the default lm.tracked_file(...), which checks them at every start. "
            "If not, give it lm.plain_value(...)."
        )
    return files
