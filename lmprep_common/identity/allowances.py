"""The differences between a stored job and a new one that do not count, because the bytes would be the same.

They only ever let a stored job pass. Unfinished work is still shared only by jobs with the very same facts.
"""

import copy
import dataclasses
import functools
import json
from pathlib import Path
from typing import Any

from lmprep_common.identity.code import code_digest
from lmprep_common.identity.script import helper_digests
from lmprep_common.keys import Role, flatten, keys_of, scrubbed
from lmprep_common.messages import some_of
from lmprep_common.settings import RecordSettings, RunSettings, TokenSettings
from lmprep_common.storage.manifest import Manifest

# The `code_digest` of each script as it ships. tests/identity/list_scripts.py writes the file.
SHIPPED_SCRIPTS = Path(__file__).with_name("shipped_scripts.json")
_CLOCK_SLACK_NS = 2 * 10**9  # Files that are copied together get times that differ a little.


def in_terms_of(new: Manifest, old: Manifest, settings: RunSettings) -> tuple[Manifest, list[str]]:
    """Returns `old` with the facts of `new` wherever a difference does not count, and doubts that do, in words."""
    old = copy.copy(old)
    old.script = copy.copy(old.script)
    if not (old.variant and new.variant):
        old.variant = new.variant
    if old.script.is_superseded and _shipped_digests().get(old.script.shipped_as) == code_digest(new.script.text):
        old.script.text = new.script.text
    is_code_changed = old.script.text != new.script.text and code_digest(old.script.text) != code_digest(
        new.script.text
    )
    if is_code_changed or not (old.script.values and new.script.values):  # A command line records no values.
        old.script.values = new.script.values
    doubts = _marker_doubts(new, old, settings)
    values = _settings_in_terms_of(new, old, settings)
    if old.script.helpers is None:
        doubts += _take_unrecorded_code(new, old, settings)
    old.settings = values
    old.indirect_keys = new.indirect_keys
    old.aliases = {key: alias for key, alias in old.aliases.items() if values.get(key) != new.settings.get(key)}
    old.aliases |= {key: alias for key, alias in new.aliases.items() if values.get(key) == new.settings.get(key)}
    return old, doubts


def _settings_in_terms_of(new: Manifest, old: Manifest, settings: RunSettings) -> dict[str, Any]:
    """Keys come and go with lmprep's releases. One that `old` lacks had its default, and one that is gone did nothing.

    A key that comes or goes with an edit of the user's script is noticed by that edit.
    """
    now = flatten(new.settings)
    defaults = flatten(scrubbed(_defaults(type(settings))))
    values = {key: value for key, value in defaults.items() if key in now}
    for key, value in flatten(old.settings).items():
        if key in now or (key.partition(".")[0] in new.settings and key not in old.indirect_keys):
            values[key] = value
    if isinstance(settings, TokenSettings) and _treats_special_tokens_alike(old, settings):
        values["special_tokens"] = settings.special_tokens
    if "special_tokens" in now and any(recipe.has_older_chat_rules for recipe in old.recipes):
        values["special_tokens"] = now["special_tokens"]  # older/ compares such a job's tokens themselves.
    if isinstance(settings, RecordSettings) and {file.format for file in old.inputs} == {settings.input_format}:
        values["input_format"] = settings.input_format  # It only spells out how the inputs were read.
    values |= {key: now[key] for key in old.indirect_keys if key in now}
    return values


def _defaults(settings_class: type) -> dict[str, Any]:
    defaults: dict[str, Any] = {}
    for key in dataclasses.fields(settings_class):
        value = key.default_factory() if callable(key.default_factory) else key.default
        if dataclasses.is_dataclass(value):
            defaults[key.name] = vars(value)
        elif not isinstance(value, type(dataclasses.MISSING)):  # A class sent to a compute node has a copy of it.
            defaults[key.name] = value
    return defaults


def _treats_special_tokens_alike(old: Manifest, settings: TokenSettings) -> bool:
    """Tells whether a finished job has the bytes that `settings.special_tokens` would give, whatever its own was."""
    if not old.recipes or old.recipes[0].special_tokens is None:
        return False
    if old.recipes[0].special_tokens != "match":
        return settings.special_tokens != "match"
    if old.recipes[0].chat:  # A template's own tokens are matched, whatever the key says.
        return True
    is_counted = not any(recipe.own_encoding for recipe in old.recipes)
    return is_counted and not any(stream.counts.special_tokens_in_text for stream in old.streams)


def _marker_doubts(new: Manifest, old: Manifest, settings: RunSettings) -> list[str]:
    """A key such as add_bos_token counts only through the markers, unless the script's own encoder may have read it."""
    if not any(recipe.own_encoding for recipe in old.recipes):
        return []
    was = flatten(old.settings)
    keys = [key for key in keys_of(settings) if key.rules.role is Role.MARKERS]
    return [f"{key.name} changed" for key in keys if was.get(key.name, key.value) != key.value]


def _take_unrecorded_code(new: Manifest, old: Manifest, settings: RunSettings) -> list[str]:
    """A manifest without helpers lacks the files of plain keys too. They are trusted unless they are newer than it."""
    plain_keys = {key.name for key in keys_of(settings) if key.rules.role is Role.DATA}
    was = flatten(old.settings)
    now = flatten(new.settings)
    files = {}
    for entry, digest in new.tracked.items():
        key = entry.partition("=")[0]
        if key in plain_keys and was.get(key, now.get(key)) == now.get(key):
            files[entry] = digest
    old.tracked = old.tracked | files
    old.script.helpers = new.script.helpers
    old.script.compiled = new.script.compiled
    unrecorded = [*helper_digests(new.script), *files]
    if not unrecorded or new.code_time_ns <= old.code_time_ns + _CLOCK_SLACK_NS:
        return []
    return [
        f"{some_of(unrecorded)} may have changed: something there is newer than the manifest, which does not record it "
        "(touch the manifest if nothing has changed)"
    ]


@functools.cache
def _shipped_digests() -> dict[str | None, str]:
    return json.loads(SHIPPED_SCRIPTS.read_bytes())
