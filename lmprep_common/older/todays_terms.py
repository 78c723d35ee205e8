"""Describes an older job as today's release would, so that it is compared like any other.

Where its record lacks something, or differs in a way that cannot change the bytes, it takes the new job's value.
"""

import copy
import json
import os
import sys
from pathlib import Path

from lmprep_common.identity.code import code_digest
from lmprep_common.identity.imports import imports_of_modules, module_name
from lmprep_common.identity.same_job import helper_digests
from lmprep_common.keys import Role, flatten, keys_of
from lmprep_common.older.manifests import released_name
from lmprep_common.run.folder import OutputFolder
from lmprep_common.settings import RecordSettings, RunSettings, TokenSettings
from lmprep_common.storage.manifest import JobKind, Manifest
from lmprep_common.urls import is_url

# The `code_digest` of each script as it ships. tests/identity/list_scripts.py writes the file.
SHIPPED_SCRIPTS = Path(__file__).with_name("shipped_scripts.json")
_CLOCK_SLACK_NS = 2 * 10**9  # Files that are copied together get times that differ a little.


def translated(stored: Manifest, output: OutputFolder) -> Manifest:
    """Returns a copy of `stored` for the comparison with the job of `output`."""
    new = output.job
    old = copy.copy(stored)
    old.script = copy.copy(stored.script)
    _succeed_shipped_script(old, new)
    if old.rules >= 3:  # The rest is for releases 0.1 and 0.2.
        return old
    old.settings = copy.deepcopy(stored.settings)
    old.inputs = [copy.copy(file) for file in stored.inputs]
    old.variant = stored.variant or new.variant
    _take_unrecorded_values(old, new)
    _translate_inputs(old, new)
    _translate_settings(old, new, output.settings)
    if old.script.helpers is None:
        _trust_unrecorded_files(old, output)
    return old


def _succeed_shipped_script(old: Manifest, new: Manifest) -> None:
    """Today's unedited script does the job of the one that shipped under its name."""
    if json.loads(SHIPPED_SCRIPTS.read_bytes()).get(released_name(old.script.text)) == code_digest(new.script.text):
        old.script.text = new.script.text


def _take_unrecorded_values(old: Manifest, new: Manifest) -> None:
    """Values in memory follow from the script, unless another program has imported that."""
    old.script.data = new.script.data
    program = getattr(sys.modules["__main__"], "__file__", None) or ""
    if new.command or Path(program).stem == new.script.name:
        old.script.values = new.script.values


def _translate_inputs(old: Manifest, new: Manifest) -> None:
    """An export recorded no versions of its inputs, and unfinished work of release 0.1 no formats."""
    formats = {file.name: file.format for file in new.inputs}
    for file in old.inputs:
        file.format = file.format or formats.get(file.name)
    if old.kind is JobKind.EXPORT:
        for was, now in zip(old.inputs, new.inputs, strict=False):
            was.version = was.version or now.version


def _translate_settings(old: Manifest, new: Manifest, settings: RunSettings) -> None:
    old.indirect_keys = new.indirect_keys
    old.settings = {key: value for key, value in old.settings.items() if key in new.settings}  # The rest did nothing.
    if old.kind is JobKind.PREPARE:  # It recorded its markers, whichever keys choose them today.
        for key in keys_of(settings):
            if key.rules.role is Role.MARKERS:
                *groups, name = key.name.split(".")
                values = old.settings
                for group in groups:
                    values = values.setdefault(group, {})
                values.setdefault(name, key.value)
    if "special_tokens" in new.settings and _treats_special_tokens_alike(old, settings):
        old.settings["special_tokens"] = new.settings["special_tokens"]
    if any(recipe.chat for recipe in old.recipes) and "ignore_keys" in new.settings and _can_be_checked(old):
        old.settings["ignore_keys"] = new.settings["ignore_keys"]
    if isinstance(settings, RecordSettings):
        _translate_input_format(old, settings.input_format)
    was = flatten(old.settings)
    now = flatten(new.settings)
    old.aliases = {key: alias for key, alias in new.aliases.items() if was.get(key, now[key]) == now[key]}


def _treats_special_tokens_alike(old: Manifest, settings: RunSettings) -> bool:
    """Tells whether the job has the bytes that `settings.special_tokens` would give, whatever its own was."""
    if not old.recipes:  # Its unfinished work is done again, so the default that it began with binds nobody.
        return True
    recipe = old.recipes[0]
    if recipe.chat:  # checks.py compares such a job's tokens themselves.
        return True
    if recipe.special_tokens is None or not isinstance(settings, TokenSettings):
        return False
    if recipe.special_tokens != "match":
        return settings.special_tokens != "match"
    is_counted = not any(each.own_encoding for each in old.recipes)
    return is_counted and not any(stream.counts.special_tokens_in_text for stream in old.streams)


def _translate_input_format(old: Manifest, input_format: str) -> None:
    """The key may only spell out how the inputs were read. For an archive's members, checks.py makes sure of that."""
    inputs = old.inputs
    if any((file.format or "").endswith(":auto") for file in inputs) and _can_be_checked(old):
        inputs = [copy.copy(file) for file in inputs]
        for file in inputs:
            file.format = file.format and file.format.replace(":auto", f":{input_format}")
    if {(file.format or "").rpartition(":")[2] for file in inputs} == {input_format}:
        old.settings["input_format"] = input_format
        old.inputs = inputs


def _can_be_checked(old: Manifest) -> bool:
    """Tells whether checks.py will read the inputs again, and refuse the output if a key changes what they give."""
    paths = [os.path.join(old.input_root, file.name) for file in old.inputs]
    return bool(old.streams) and all(is_url(path) or os.path.exists(path) for path in paths)


def _trust_unrecorded_files(old: Manifest, output: OutputFolder) -> None:
    """Helpers and the files of plain keys were not recorded. They are trusted, unless one is newer than the output."""
    new = output.job
    plain_keys = {key.name for key in keys_of(output.settings) if key.rules.role is Role.DATA}
    was = flatten(old.settings)
    now = flatten(new.settings)
    tracked = {}
    for entry, digest in new.tracked.items():
        key = entry.partition("=")[0]
        if key in plain_keys and was.get(key, now.get(key)) == now.get(key):
            tracked[entry] = digest

    helpers = helper_digests(new.script)
    origins = imports_of_modules(map(module_name, helpers)).origins
    paths = [origins.get(helper, "") for helper in helpers] + [entry.partition("=")[2] for entry in tracked]
    if old.streams and not all(_is_older(path, output.manifest_path) for path in paths):
        return
    old.tracked = old.tracked | tracked
    old.script.helpers = new.script.helpers
    old.script.compiled = new.script.compiled


def _is_older(path: str, manifest_path: Path) -> bool:
    try:
        return os.stat(path).st_mtime_ns <= manifest_path.stat().st_mtime_ns + _CLOCK_SLACK_NS
    except FileNotFoundError:
        return False
