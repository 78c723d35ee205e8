"""When two jobs are the same job."""

import dataclasses
import functools
import hashlib
import json
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import lmprep_common
from lmprep_common import UserError
from lmprep_common.reading.inputs import InputFile, expand, patterns_of
from lmprep_common.reading.urls import without_secrets
from lmprep_common.settings import RunSettings, flatten, rule, scrubbed
from lmprep_common.storage.manifest import Input, Manifest, ScriptText

WORK_VERSION = 2  # of the work folder. Unfinished work of another version is done again.
# The tokenizer counts by its contents and the inputs by name, size and time, wherever they are.
_LOCATION_KEYS = ("input", "tokenizer.path", "tokenizer.revision", "tokenizer.vocab_file", "tokenizer.merge_file")


@dataclasses.dataclass(frozen=True)
class Script:
    name: str
    text: str
    command: str


def describe_job(script: Script, settings: RunSettings, inputs: Sequence[InputFile]) -> Manifest:
    """The part of the manifest that any job knows before any work."""
    paths = [without_secrets(file.path) for file in inputs]
    root = os.path.commonprefix(paths).rpartition("/")[0]  # noqa: RUF071  # commonpath would spoil a URL
    return Manifest(
        lmprep_version=lmprep_common.__version__,
        command=script.command,
        working_directory=os.getcwd(),
        settings=settings.data_settings(),
        versions={},
        tracked=_tracked_files(settings),
        script=ScriptText(script.name, script.text),
        input_root=root or "/",
        inputs=[
            Input(path[len(root) :].lstrip("/"), file.size, file.mtime_ns, file.version, file.format)
            for path, file in zip(paths, inputs, strict=True)
        ],
    )


def fingerprint(job: Manifest) -> str:
    facts = [job.script.text, job.tokenizer and job.tokenizer.sha256, _settings(job), job.variant, job.tracked]
    text = json.dumps([WORK_VERSION, *facts, job.inputs, job.versions], sort_keys=True, default=vars)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def changes(old: Manifest, new: Manifest, settings: RunSettings) -> list[str]:
    """All but those of the inputs. A key that `old` lacks was added since, and had its default."""
    found = []
    if old.script.text != new.script.text and not same_released_script(old.script.text, new.script.text):
        found.append("the script text changed")
    if (old.tokenizer and old.tokenizer.sha256) != (new.tokenizer and new.tokenizer.sha256):
        found.append("the tokenizer's contents changed")
    if old.variant and new.variant and old.variant != new.variant:
        found.append(f"the output was {old.variant}, is {new.variant}")
    was, now = _settings(old), _settings(new)
    was = {key: value for key, value in flatten(scrubbed(_defaults(type(settings)))).items() if key in now} | was
    # A copy of a released script lacks the keys that its successor gained. Those default to off.
    found += differences({key: value for key, value in was.items() if value or key in now}, now)
    files = sorted(old.tracked.keys() | new.tracked.keys())
    return found + [f"the file of {name} changed" for name in files if old.tracked.get(name) != new.tracked.get(name)]


def differences(was: dict[str, Any], now: dict[str, Any]) -> list[str]:
    return [
        "{} was {}, is {}".format(key, *(json.dumps(side.get(key), ensure_ascii=False) for side in (was, now)))
        for key in sorted(was.keys() | now.keys())
        if was.get(key) != now.get(key)
    ]


def input_changes(old: Manifest, new: Manifest) -> tuple[list[str], list[str], list[int]]:
    """What became of `old`'s inputs, which inputs are new, and the place in `new` of each that is unchanged."""
    places = {file.name: place for place, file in enumerate(new.inputs)}
    names = [file.name for file in old.inputs]
    if old.input_root.startswith(new.input_root.rstrip("/") + "/"):  # files from further away have moved the root
        longer = [f"{old.input_root[len(new.input_root) :].lstrip('/')}/{name}" for name in names]
        names = longer if longer[0] in places else names
    formats = [file.format for file in old.inputs]
    if old.streams and formats[0] is None and new.inputs[0].format != "tokens":  # as release 0.1 recorded them
        formats = [source.format for source in old.streams[0].sources]
    changed, kept = [], []
    for name, was, format in zip(names, old.inputs, formats, strict=False):
        if (place := places.pop(name, None)) is None:
            changed.append(f"the input {name} is gone")
            continue
        now = new.inputs[place]
        facts = {"size": (was.size, now.size), "modification time": (was.mtime_ns, now.mtime_ns)}
        if fact := next((f for f, (a, b) in (facts | {"version": (was.version, now.version)}).items() if a != b), None):
            changed.append(f"the input {name} has another {fact}")
        elif format not in (None, now.format):
            changed.append(f"the input {name} was read as {format}, is {now.format}")
        else:
            kept.append(place)
    changed += ["the order of the inputs changed"] * (kept != sorted(kept))
    return changed, [f"the input {name} is new" for name in places], kept


@functools.cache
def released_name(text: str) -> str | None:
    """The script that this is a shipped text of. The table lists every text that gives the same data."""
    table = json.loads((Path(lmprep_common.__file__).parent / "storage" / "released_scripts.json").read_bytes())
    digest = hashlib.sha256(text.encode()).hexdigest()
    return next((name for name, digests in table.items() if digest in digests), None)


def same_released_script(text: str, other: str) -> bool:
    return (name := released_name(text)) is not None and name == released_name(other)


def digests_of(key: str, paths: Iterable[str]) -> dict[str, str]:
    """For `Manifest.tracked`."""
    digests = {}
    for path in paths:
        with open(path, "rb") as file:
            digests[f"{key}={path}"] = hashlib.file_digest(file, "sha256").hexdigest()
    return digests


def _tracked_files(settings: RunSettings) -> dict[str, str]:
    tracked: dict[str, str] = {}
    for key, value in vars(settings).items():
        for pattern in patterns_of(value) if value and rule(type(settings), key, "tracked") else []:
            if not (paths := sorted(map(Path, expand(pattern)))):
                raise UserError(f"{key}={pattern} names no file. The working directory is {os.getcwd()}.")
            files = (file for path in paths for file in (sorted(path.rglob("*")) if path.is_dir() else [path]))
            tracked |= digests_of(key, (str(file) for file in files if not file.is_dir()))
    return tracked


def _settings(job: Manifest) -> dict[str, Any]:
    settings = {key: value for key, value in flatten(job.settings).items() if key not in _LOCATION_KEYS}
    settings = {key: value for key, value in settings.items() if not re.fullmatch(r"sources[.][^.]+[.]input", key)}
    settings.pop("own_markers", None)  # it counts by the markers that it gives, which are often none
    return settings | {"markers": job.markers and vars(job.markers)}


def _defaults(settings: type) -> dict[str, Any]:
    defaults = {}
    for key in dataclasses.fields(settings):
        value = key.default_factory() if callable(key.default_factory) else key.default
        if not isinstance(value, type(dataclasses.MISSING)):  # a class sent to a compute node has a copy of it
            defaults[key.name] = vars(value) if dataclasses.is_dataclass(value) else value
    return defaults
