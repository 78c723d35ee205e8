"""The inputs of a finished output that have been deleted since. `extend=true` keeps their tokens."""

import os

from lmprep_common.identity.inputs import input_changes
from lmprep_common.reading.files import InputFile
from lmprep_common.storage.manifest import Input, Manifest
from lmprep_common.urls import is_url


def last_place(job: Manifest, file: Input) -> str:
    """Returns where one of a stored job's inputs was last found."""
    return file.seen_at or os.path.join(job.input_root, file.name)


def deleted_inputs(old: Manifest, new: Manifest) -> list[InputFile]:
    """Returns the inputs of the stored job `old` that no longer exist, and that `new` does not find elsewhere."""
    if not input_changes(old, new).changed:
        return []
    new_paths = {os.path.join(new.input_root, file.name) for file in new.inputs}
    new_names = {file.name for file in new.inputs}
    # Where `input` has changed, a file of the same name may be the old one, moved and then edited.
    may_have_moved = old.settings.get("input") != new.settings.get("input")
    deleted = []
    for file in old.inputs:
        path = last_place(old, file)
        if path in new_paths or (may_have_moved and file.name in new_names):
            continue
        if is_url(path) or os.path.exists(path):  # the command no longer names it, which may be a mistake
            continue
        deleted.append(InputFile(path=path, size=file.size, mtime_ns=file.mtime_ns, format=file.format or ""))
    return deleted
