"""When two jobs are the same job: the same code, settings, tokenizer, named files and inputs."""

import dataclasses
import hashlib
import json
import os
from collections.abc import Collection, Sequence
from typing import Any

import lmprep_common
from lmprep_common.identity.code import code_digest
from lmprep_common.identity.inputs import describe_inputs
from lmprep_common.identity.named_files import contents_by_key, digest_of, named_files, small_texts
from lmprep_common.identity.script import Script, code_changes, helper_digests
from lmprep_common.keys import Role, flatten, keys_of, scrubbed
from lmprep_common.messages import some_of
from lmprep_common.reading.files import InputFile
from lmprep_common.reading.readers.registry import PLAIN_TEXT_FORMATS
from lmprep_common.settings import RecordSettings, RunSettings, TokenSettings
from lmprep_common.storage.manifest import JobKind, Manifest

WORK_VERSION = 3  # The version of the work folder. Unfinished work of another version is done again.
_CLOCK_SLACK_NS = 2 * 10**9  # Files that are copied together get times that differ a little.


def describe_job(script: Script, settings: RunSettings, inputs: Sequence[InputFile]) -> Manifest:
    """Returns the part of the manifest that any job knows before any work."""
    kind = JobKind.EXPORT if inputs[0].format == "tokens" else JobKind.PREPARE
    # An export learns its markers only from the work, so the keys that choose them must count by their values.
    indirect_roles = [Role.LOCATION] if kind is JobKind.EXPORT else [Role.LOCATION, Role.MARKERS]
    keys = list(keys_of(settings))
    input_root, described_inputs = describe_inputs(inputs)

    files = named_files(settings, script, {file.path for file in inputs})
    code = script.record(settings)
    code.files = small_texts(files)
    code_paths = [*script.imports.origins.values(), *(file.path for file in files if not file.is_declared)]
    code_times = [os.stat(path).st_mtime_ns for path in code_paths if os.path.exists(path)]
    return Manifest(
        lmprep_version=lmprep_common.__version__,
        kind=kind,
        command=script.command,
        arguments=list(script.arguments),
        working_directory=os.getcwd(),
        settings=settings.data_settings(),
        indirect_keys=[key.name for key in keys if key.rules.role in indirect_roles],
        aliases={key.name: key.rules.aliases[key.value] for key in keys if key.value in list(key.rules.aliases)},
        versions=dict(code.packages),
        tracked={file.entry: digest_of(file.path) for file in files},
        script=code,
        code_time_ns=max(code_times, default=0),
        input_root=input_root,
        inputs=described_inputs,
    )


def fingerprint(job: Manifest) -> str:
    """Returns a short name that only jobs which can share unfinished work have in common."""
    contents = contents_by_key(job.tracked)
    facts = {
        "work_version": WORK_VERSION,
        "script": code_digest(job.script.text),
        "helpers": helper_digests(job.script),
        "tokenizer": _tokenizer_digest(job),
        "settings": _compared_settings(job, {*job.indirect_keys, *contents}),
        "markers": job.markers,
        "variant": job.variant,
        "tracked": contents,
        "derived": job.derived,
        "inputs": [[file.name, file.size, file.mtime_ns, file.version, file.format] for file in job.inputs],
        "versions": job.versions,
    }
    text = json.dumps(facts, sort_keys=True, default=vars)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def changes(old: Manifest, new: Manifest, settings: RunSettings) -> list[str]:
    """Says in words how the job `new`, which has `settings`, differs from a stored one, its inputs aside."""
    found = code_changes(old, new)
    if _tokenizer_digest(old) != _tokenizer_digest(new):
        found.append("the tokenizer's contents changed")
    if old.variant and new.variant and old.variant != new.variant:
        found.append(f"the output was {old.variant}, is {new.variant}")
    found += _setting_changes(old, new, settings)
    if old.markers and new.markers and old.markers != new.markers:
        found.append(f"the markers were {old.markers}, are {new.markers}")
    found += [f"{name} changed" for name in old.derived | new.derived if old.derived.get(name) != new.derived.get(name)]
    return found + _file_changes(old, new, settings)


def advice(old: Manifest, new: Manifest, settings: RunSettings) -> str:
    """Returns sentences that name the keys which keep a stored job, where one of lmprep's defaults is in the way."""
    keys = []
    if isinstance(settings, TokenSettings):
        keys += _keys_for_old_tokens(old, new, settings)
    if contents_by_key(old.tracked).keys() ^ contents_by_key(new.tracked).keys() == {"decontaminate_as"}:
        keys.append(f"decontaminate_as={old.settings.get('decontaminate_as', 'strings')}")
    if isinstance(settings, RecordSettings) and settings.input_format == "auto":
        keys += _keys_for_old_reading(old, new)
    return f"{' '.join(keys)} keeps it. " if keys else ""


def differences(was: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Says in words which values differ."""
    found = []
    for key in sorted(was.keys() | now.keys()):
        if was.get(key) != now.get(key):
            old_value = json.dumps(was.get(key), ensure_ascii=False)
            new_value = json.dumps(now.get(key), ensure_ascii=False)
            found.append(f"{key} was {old_value}, is {new_value}")
    return found


def _tokenizer_digest(job: Manifest) -> str | None:
    return job.tokenizer.sha256 if job.tokenizer else None


def _setting_changes(old: Manifest, new: Manifest, settings: RunSettings) -> list[str]:
    """Keys come and go with lmprep's releases. One that `old` lacks had its default, and one that is gone did nothing.

    A key that comes or goes with an edit of the user's script is noticed by that edit.
    """
    uncounted = {*old.indirect_keys, *new.indirect_keys}
    uncounted |= contents_by_key(old.tracked).keys() & contents_by_key(new.tracked).keys()
    if any(recipe.own_encoding for recipe in old.recipes):  # The script's own encoder may have read such keys.
        old_keys = flatten(old.settings)
        uncounted -= {key.name for key in keys_of(settings) if key.rules.role is Role.MARKERS and key.name in old_keys}
    if isinstance(settings, TokenSettings) and _treats_special_tokens_alike(old, settings):
        uncounted.add("special_tokens")
    if isinstance(settings, RecordSettings) and {file.format for file in old.inputs} == {settings.input_format}:
        uncounted.add("input_format")  # It only spells out how the inputs were read.

    now = _compared_settings(new, uncounted)
    defaults = flatten(scrubbed(_defaults(type(settings))))
    was = {key: value for key, value in defaults.items() if key in now}
    for key, value in _compared_settings(old, uncounted).items():
        if key in now or key.partition(".")[0] in new.settings:
            was[key] = value
    # Aliases are for comparing. The message shows what the user gave.
    changed = [key for key in was.keys() | now.keys() if was.get(key) != now.get(key)]
    given_before = was | flatten(old.settings)
    given_now = flatten(new.settings)
    return differences({key: given_before.get(key) for key in changed}, {key: given_now.get(key) for key in changed})


def _compared_settings(job: Manifest, uncounted: Collection[str]) -> dict[str, Any]:
    compared = {}
    for key, value in (flatten(job.settings) | job.aliases).items():
        if key not in uncounted and key.partition(".")[0] not in uncounted:
            compared[key] = value
    return compared


def _defaults(settings_class: type) -> dict[str, Any]:
    defaults: dict[str, Any] = {}
    for key in dataclasses.fields(settings_class):
        value = key.default_factory() if callable(key.default_factory) else key.default
        if dataclasses.is_dataclass(value):
            defaults[key.name] = vars(value)
        elif not isinstance(value, type(dataclasses.MISSING)):  # A class sent to a compute node has a copy of it.
            defaults[key.name] = value
    return defaults


def _file_changes(old: Manifest, new: Manifest, settings: RunSettings) -> list[str]:
    was = contents_by_key(old.tracked)
    now = contents_by_key(new.tracked)
    own_keys = {key.name for key in keys_of(settings) if key.rules.role is Role.DATA}
    unrecorded = []
    if old.script.helpers is None:  # Such a manifest knows only the files of a `tracked_file`.
        unrecorded = [*helper_digests(new.script), *_entries(new, own_keys)]
        now = {key: contents for key, contents in now.items() if key not in own_keys}

    found = []
    for key in sorted(was.keys() | now.keys()):
        if was.get(key) == now.get(key):
            continue
        entries = sorted({*_entries(old, [key]), *_entries(new, [key])})
        changed = [entry for entry in entries if old.tracked.get(entry) != new.tracked.get(entry)]
        change = f"the file of {some_of(changed or entries, 3)} changed"
        if key in own_keys and key not in was:
            change += " (if the script writes that file, give the key the default lm.plain_value(...))"
        found.append(change)
    if unrecorded and new.code_time_ns > old.code_time_ns + _CLOCK_SLACK_NS:
        found.append(
            f"{some_of(unrecorded)} may have changed: something there is newer than the manifest, which does not "
            "record it (touch the manifest if nothing has changed)"
        )
    return found


def _entries(job: Manifest, keys: Collection[str]) -> list[str]:
    return [entry for entry in job.tracked if entry.partition("=")[0] in keys]


def _treats_special_tokens_alike(old: Manifest, settings: TokenSettings) -> bool:
    """Tells whether a finished job has the bytes that `settings.special_tokens` would give, whatever its own was."""
    if not old.recipes or old.recipes[0].special_tokens is None:
        return False
    was_matched = old.recipes[0].special_tokens == "match"
    if not was_matched:  # An older SentencePiece model never matched, whatever the key said.
        return settings.special_tokens != "match"
    if old.recipes[0].chat:  # A template's own tokens are matched, whatever the key says.
        return True
    is_counted = not any(recipe.own_encoding for recipe in old.recipes)
    return is_counted and not any(stream.counts.special_tokens_in_text for stream in old.streams)


def _keys_for_old_reading(old: Manifest, new: Manifest) -> list[str]:
    """A plain text file may now be read otherwise, by its first bytes or by a manifest beside it."""
    old_formats = {file.format for file in old.inputs}
    is_read_otherwise = old_formats != {file.format for file in new.inputs}
    if is_read_otherwise and old.settings.get("input") == new.settings.get("input"):
        return [f"input_format={name}" for name in PLAIN_TEXT_FORMATS if old_formats == {name}]
    return []


def _keys_for_old_tokens(old: Manifest, new: Manifest, settings: TokenSettings) -> list[str]:
    if not (old.tokenizer and new.tokenizer and old.markers and new.markers):
        return []
    keys = []
    is_same_source = old.settings["tokenizer"]["path"] == new.settings["tokenizer"]["path"]
    if old.tokenizer.sha256 != new.tokenizer.sha256:
        if not is_same_source:
            return []
        if old.tokenizer.vocab_size < new.tokenizer.vocab_size and settings.tokenizer.added_tokens:
            keys.append("tokenizer.added_tokens=false")
    if old.markers.before != new.markers.before and settings.add_bos_token is None:
        keys.append(f"add_bos_token={json.dumps(bool(old.markers.before))}")
    is_eos_given = settings.tokenizer.eos_id is not None or settings.tokenizer.eos_token is not None
    if old.markers.after != new.markers.after and old.tokenizer.eos_id != new.tokenizer.eos_id and not is_eos_given:
        keys.append(f"tokenizer.declared_eos={json.dumps(not settings.tokenizer.declared_eos)}")
    was_matched = old.settings.get("special_tokens") == "match"
    if was_matched and settings.special_tokens == "auto" and not _treats_special_tokens_alike(old, settings):
        keys.append("special_tokens=match")
    return keys
