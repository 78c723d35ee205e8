"""When two jobs are the same job."""

import ast
import dataclasses
import functools
import hashlib
import json
import os
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import lmprep_common
from lmprep_common import SCRIPTS_DIR, UserError
from lmprep_common.keys import Role, flatten, keys_of, scrubbed
from lmprep_common.reading.inputs import InputFile, expand, patterns_of
from lmprep_common.reading.urls import without_secrets
from lmprep_common.settings import RunSettings
from lmprep_common.storage.manifest import Input, JobKind, Manifest, ScriptText

WORK_VERSION = 2  # The version of the work folder. Unfinished work of another version is done again.
_INDIRECT_ROLES = (Role.LOCATION, Role.MARKERS)
_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
_FUNCTION_TO_EDIT = "process_document"


@dataclasses.dataclass(frozen=True)
class Script:
    """The program that asks for a job."""

    name: str
    text: str
    command: str
    path: Path | None = None  # None for code that is in no file, as in a notebook.

    def record(self) -> ScriptText:
        """Returns what the manifest keeps of the script."""
        is_shipped = self.path is not None and self.path.resolve().parent == SCRIPTS_DIR
        return ScriptText(name=self.name, text=self.text, shipped_as=self.name if is_shipped else None)


@functools.cache
def normalized(text: str) -> str:
    """Returns a form of Python source that only a change of its syntax tree changes. Other text stays as it is."""
    tree = _parsed(text)
    return text if tree is None else ast.dump(tree)


def is_same_script(old: Manifest, new: Manifest) -> bool:
    """Tells whether the script of `new` does what the script of the stored job `old` did."""
    if old.script.text == new.script.text or normalized(old.script.text) == normalized(new.script.text):
        return True
    if not old.script.is_superseded or old.script.shipped_as != new.script.shipped_as:
        return False
    # A shipped script stands for its predecessors, unless it was edited where it lies to treat documents otherwise.
    if old.user_steps != new.user_steps:
        return False
    return not new.user_steps or _function_to_edit(old.script.text) == _function_to_edit(new.script.text)


def _function_to_edit(text: str) -> list[str]:
    """Returns the statements of the function that a script offers for editing."""
    tree = _parsed(text)
    for node in tree.body if tree else []:
        if isinstance(node, ast.FunctionDef) and node.name == _FUNCTION_TO_EDIT:
            return [ast.dump(statement) for statement in node.body]
    return []


def _parsed(text: str) -> ast.Module | None:
    """Returns the syntax tree without its docstrings, or None if `text` is not Python."""
    try:
        with warnings.catch_warnings(action="ignore"):  # Python has given them once, when it ran this code.
            tree = ast.parse(text.removeprefix("\ufeff"))
    except (SyntaxError, ValueError):
        return None
    for node in ast.walk(tree):
        if isinstance(node, _DOCUMENTED) and ast.get_docstring(node, clean=False) is not None:
            del node.body[0]
    return tree


class InputChanges(NamedTuple):
    """How a job's inputs differ from those of a stored job."""

    changed: list[str]  # What became of the stored job's inputs, in words.
    added: list[str]  # The new inputs, in words.
    kept: list[int]  # The place that each unchanged input now has.


def describe_job(script: Script, settings: RunSettings, inputs: Sequence[InputFile]) -> Manifest:
    """Returns the part of the manifest that any job knows before any work."""
    paths = [without_secrets(file.path) for file in inputs]
    root = os.path.commonprefix(paths).rpartition("/")[0]  # noqa: RUF071  # commonpath would spoil a URL
    described = []
    for path, file in zip(paths, inputs, strict=True):
        name = path.removeprefix(root).lstrip("/")
        described.append(
            Input(name=name, size=file.size, mtime_ns=file.mtime_ns, version=file.version, format=file.format)
        )
    return Manifest(
        lmprep_version=lmprep_common.__version__,
        kind=JobKind.EXPORT if inputs[0].format == "tokens" else JobKind.PREPARE,
        command=script.command,
        working_directory=os.getcwd(),
        settings=settings.data_settings(),
        indirect_keys=[key.name for key in keys_of(settings) if key.rules.role in _INDIRECT_ROLES],
        versions={},
        tracked=_tracked_files(settings),
        script=script.record(),
        input_root=root or "/",
        inputs=described,
    )


def fingerprint(job: Manifest) -> str:
    """Returns a short name that only jobs which can share unfinished work have in common."""
    facts = {
        "work_version": WORK_VERSION,
        "script": normalized(job.script.text),
        "tokenizer": _tokenizer_digest(job),
        "settings": _compared_settings(job, job.indirect_keys),
        "variant": job.variant,
        "tracked": job.tracked,
        "inputs": [[file.name, file.size, file.mtime_ns, file.version, file.format] for file in job.inputs],
        "versions": job.versions,
    }
    text = json.dumps(facts, sort_keys=True, default=vars)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def changes(old: Manifest, new: Manifest, settings: RunSettings) -> list[str]:
    """Says in words how the job `new`, which has `settings`, differs from a stored one, its inputs aside."""
    found = []
    if not is_same_script(old, new):
        found.append("the script text changed")
    if _tokenizer_digest(old) != _tokenizer_digest(new):
        found.append("the tokenizer's contents changed")
    if old.variant and new.variant and old.variant != new.variant:
        found.append(f"the output was {old.variant}, is {new.variant}")
    found += _setting_changes(old, new, settings)
    for name in sorted(old.tracked.keys() | new.tracked.keys()):
        if old.tracked.get(name) != new.tracked.get(name):
            found.append(f"the file of {name} changed")
    return found


def differences(was: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Says in words which values differ."""
    found = []
    for key in sorted(was.keys() | now.keys()):
        if was.get(key) != now.get(key):
            old_value = json.dumps(was.get(key), ensure_ascii=False)
            new_value = json.dumps(now.get(key), ensure_ascii=False)
            found.append(f"{key} was {old_value}, is {new_value}")
    return found


def input_changes(old: Manifest, new: Manifest) -> InputChanges:
    """Compares the inputs of the job `new` with those of a stored job."""
    places = {file.name: place for place, file in enumerate(new.inputs)}
    changed = []
    kept = []
    for name, was in zip(_names_under_new_root(old, new), old.inputs, strict=True):
        if name not in places:
            changed.append(f"the input {name} is gone")
            continue
        place = places.pop(name)
        change = _input_change(was, new.inputs[place])
        if change:
            changed.append(f"the input {name} {change}")
        else:
            kept.append(place)
    if kept != sorted(kept):
        changed.append("the order of the inputs changed")
    return InputChanges(changed, [f"the input {name} is new" for name in places], kept)


def released_name(text: str) -> str | None:  # REMOVE
    return None


def digests_of(key: str, paths: Iterable[str]) -> dict[str, str]:
    """Returns the entries of `Manifest.tracked` for files that `key` names."""
    digests = {}
    for path in paths:
        with open(path, "rb") as file:
            digests[f"{key}={path}"] = hashlib.file_digest(file, "sha256").hexdigest()
    return digests


def _names_under_new_root(old: Manifest, new: Manifest) -> list[str]:
    """Returns the names of the old inputs. New files from further away move the root, which lengthens the names."""
    names = [file.name for file in old.inputs]
    new_root = new.input_root.rstrip("/") + "/"
    if not old.input_root.startswith(new_root):
        return names
    between = old.input_root.removeprefix(new_root)
    longer = [f"{between}/{name}" for name in names]
    return longer if any(file.name == longer[0] for file in new.inputs) else names


def _input_change(was: Input, now: Input) -> str | None:
    if was.size != now.size:
        return "has another size"
    if was.mtime_ns != now.mtime_ns:
        return "has another modification time"
    if was.version != now.version:
        return "has another version"
    if was.format is not None and was.format != now.format:
        return f"was read as {was.format}, is {now.format}"
    return None


def _tracked_files(settings: RunSettings) -> dict[str, str]:
    tracked: dict[str, str] = {}
    for key in keys_of(settings):
        if key.rules.role is Role.TRACKED and key.value:
            for pattern in patterns_of(key.value):
                tracked |= digests_of(key.name, _files_named(key.name, pattern))
    return tracked


def _files_named(key: str, pattern: str) -> list[str]:
    paths = sorted(map(Path, expand(pattern)))
    if not paths:
        raise UserError(f"{key}={pattern} names no file. The working directory is {os.getcwd()}.")
    files = []
    for path in paths:
        if path.is_dir():
            files += [str(file) for file in sorted(path.rglob("*")) if not file.is_dir()]
        else:
            files.append(str(path))
    return files


def _tokenizer_digest(job: Manifest) -> str | None:
    return job.tokenizer.sha256 if job.tokenizer else None


def _setting_changes(old: Manifest, new: Manifest, settings: RunSettings) -> list[str]:
    """Keys come and go with lmprep's releases. One that `old` lacks had its default, and one that is gone did nothing.

    A key that comes or goes with an edit of the user's script is noticed by that edit.
    """
    defaults = flatten(scrubbed(_defaults(type(settings))))
    indirect_keys = old.indirect_keys + new.indirect_keys
    now = _compared_settings(new, indirect_keys)
    was = {key: value for key, value in defaults.items() if key in now}
    for key, value in _compared_settings(old, indirect_keys).items():
        if key in now or key.partition(".")[0] in new.settings:
            was[key] = value
    return differences(was, now)


def _compared_settings(job: Manifest, indirect_keys: Sequence[str]) -> dict[str, Any]:
    compared = {key: value for key, value in flatten(job.settings).items() if key not in indirect_keys}
    if job.markers:
        compared["markers"] = vars(job.markers)
    return compared


def _defaults(settings_class: type) -> dict[str, Any]:
    defaults = {}
    for key in dataclasses.fields(settings_class):
        value = key.default_factory() if callable(key.default_factory) else key.default
        if dataclasses.is_dataclass(value):
            defaults[key.name] = vars(value)
        elif not isinstance(value, type(dataclasses.MISSING)):  # A class sent to a compute node has a copy of it.
            defaults[key.name] = value
    return defaults
