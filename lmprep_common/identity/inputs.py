"""When a job's inputs are those of a stored job. Their contents count, and their times and places do not."""

import functools
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from lmprep_common.reading.files import InputFile
from lmprep_common.storage.files import checksum_of
from lmprep_common.storage.manifest import Input, JobKind, Manifest
from lmprep_common.urls import is_url, without_secrets


class InputChanges(NamedTuple):
    """How a job's inputs differ from those of a stored job."""

    changed: list[str]  # What became of the stored job's inputs, in words.
    added: list[str]  # The new inputs, in words.
    kept: list[int]  # The place that each unchanged input now has.


def describe_inputs(files: Sequence[InputFile]) -> tuple[str, list[Input]]:
    """Returns the folder that holds all the files, and what is known of each without reading it."""
    paths = [without_secrets(file.path) if is_url(file.path) else file.path for file in files]
    root = os.path.commonprefix(paths).rpartition("/")[0]  # noqa: RUF071  # commonpath would spoil a URL
    inputs = []
    for path, file in zip(paths, files, strict=True):
        name = path.removeprefix(root).lstrip("/")
        inputs.append(
            Input(name=name, size=file.size, mtime_ns=file.mtime_ns, version=file.version, format=file.format)
        )
    return root or "/", inputs


def input_changes(old: Manifest, new: Manifest) -> InputChanges:
    """Compares the inputs of the job `new` with those of a stored job. A file is read if its time or place differs."""
    places = _places_now(old, new)
    changed = []
    kept = []
    for was, place in zip(old.inputs, places, strict=True):
        if place is None:
            changed.append(f"the input {was.name} is gone")
            continue
        change = _change(old, was, new, new.inputs[place])
        if change:
            changed.append(f"the input {new.inputs[place].name} {change}")
        else:
            kept.append(place)
    if kept != sorted(kept):
        changed.append("the order of the inputs changed")
    taken = set(places)
    added = [f"the input {file.name} is new" for place, file in enumerate(new.inputs) if place not in taken]
    return InputChanges(changed, added, kept)


def _places_now(old: Manifest, new: Manifest) -> list[int | None]:
    """Returns the place among the new inputs of each old one, or None if it is gone."""
    if new.kind is JobKind.EXPORT and len(old.inputs) == len(new.inputs):
        return list(range(len(new.inputs)))  # When one source of a mix moves, the names of all change.
    unmatched = {file.name: place for place, file in enumerate(new.inputs)}
    places = [unmatched.pop(name, None) for name in _names_under_new_root(old, new)]

    # A file may also have been renamed.
    by_size = defaultdict(list)
    for place in unmatched.values():
        by_size[new.inputs[place].size].append(place)
    for number, was in enumerate(old.inputs):
        if places[number] is not None or not was.crc32:
            continue
        for place in by_size[was.size]:
            now = new.inputs[place]
            is_known = was.seen_at == _path(new, now)  # `_change` reads it if its time differs.
            if is_known or _checksum(new, now) == was.crc32:
                places[number] = place
                by_size[was.size].remove(place)
                break
    return places


def _names_under_new_root(old: Manifest, new: Manifest) -> list[str]:
    """Returns the names of the old inputs. New files from further away move the root, which lengthens the names."""
    names = [file.name for file in old.inputs]
    new_root = new.input_root.rstrip("/") + "/"
    if not old.input_root.startswith(new_root):
        return names
    between = old.input_root.removeprefix(new_root)
    longer = [f"{between}/{name}" for name in names]
    return longer if any(file.name == longer[0] for file in new.inputs) else names


def _change(old: Manifest, was: Input, new: Manifest, now: Input) -> str | None:
    if was.size != now.size:
        return "has another size"
    if was.format != now.format:
        return f"was read as {was.format}, is {now.format}"
    if was.version != now.version:
        is_export = old.kind is JobKind.EXPORT
        return "has another loss mask, document table, split or source" if is_export else "has another version"

    is_touched = was.mtime_ns != now.mtime_ns
    is_moved = (was.seen_at or _path(old, was)) != _path(new, now)
    if was.crc32 and (now.crc32 or is_touched or is_moved):
        checksum = _checksum(new, now)
        if checksum:
            return None if checksum == was.crc32 else "has other contents"
    if is_touched:
        return "has another modification time, and no checksum of it was stored"
    if is_moved and os.path.basename(was.name) != os.path.basename(now.name):
        return f"stands in place of {was.name}"
    return None


def _path(job: Manifest, file: Input) -> str:
    return os.path.join(job.input_root, file.name)


def _checksum(job: Manifest, file: Input) -> str | None:
    """Returns None for a remote file, and for one that is gone, which an extended job still lists."""
    if file.crc32:
        return file.crc32
    path = _path(job, file)
    if not os.path.isfile(path):
        return None
    return _read_checksum(path, file.size, file.mtime_ns, os.stat(path).st_ctime_ns)


@functools.cache
def _read_checksum(path: str, size: int, modified_ns: int, changed_ns: int) -> str | None:
    """The times are arguments only so that a file which changes is read again."""
    checksum = checksum_of(Path(path), 0, size)
    return None if checksum is None else f"{checksum:08x}"
