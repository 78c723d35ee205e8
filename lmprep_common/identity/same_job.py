"""Records what a job is made of, and compares two records. `_facts_of` lists all that counts, but for the inputs."""

import dataclasses
import hashlib
import json
import os
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import lmprep_common
from lmprep_common.identity.code import code_digest
from lmprep_common.identity.inputs import describe_inputs
from lmprep_common.identity.named_files import contents_by_key, declared_texts, digest_of, named_files
from lmprep_common.identity.script import Script
from lmprep_common.keys import Role, flatten, keys_of, rules_of, scrubbed
from lmprep_common.messages import some_of
from lmprep_common.reading.files import InputFile
from lmprep_common.settings import RunSettings
from lmprep_common.storage.manifest import RULES, JobKind, Manifest, ScriptText

WORK_VERSION = 3  # The version of the work folder. Unfinished work of another version is done again.


class _Facts(NamedTuple):
    """All that decides a job's bytes, its inputs aside."""

    digests: dict[str, Any]  # By a phrase that fits before "changed".
    choices: dict[str, str | None]  # By a phrase that fits before "was".
    settings: dict[str, Any]  # By dotted key, those that count by their values.
    files: dict[str, list[str]]  # By the key that names them.


def describe_job(
    script: Script, settings: RunSettings, inputs: Sequence[InputFile], kind: JobKind, *, knows_markers: bool
) -> Manifest:
    """Returns the part of the manifest that any job knows before any work.

    Unless the job `knows_markers` by then, the keys that choose them count by their values.
    """
    indirect_roles = [Role.INDIRECT, Role.MARKERS] if knows_markers else [Role.INDIRECT]
    keys = list(keys_of(settings))
    input_root, described_inputs = describe_inputs(inputs)

    files = named_files(settings, {file.path for file in inputs})
    indirect_keys = [key.name for key in keys if key.rules.role in indirect_roles]
    indirect_keys += dict.fromkeys(file.key for file in files if file.stands_for_key)
    code = script.record(settings)
    code.files = declared_texts(files)
    return Manifest(
        lmprep_version=lmprep_common.__version__,
        rules=RULES,
        kind=kind,
        command=script.command,
        arguments=list(script.arguments),
        working_directory=os.getcwd(),
        settings=settings.data_settings(),
        indirect_keys=indirect_keys,
        aliases={key.name: key.rules.aliases[key.value] for key in keys if key.value in list(key.rules.aliases)},
        versions=dict(code.packages),
        tracked={file.entry: digest_of(file.path) for file in files},
        script=code,
        input_root=input_root,
        inputs=described_inputs,
    )


def fingerprint(job: Manifest) -> str:
    """Returns a short name that only jobs which can share unfinished work have in common."""
    inputs = [[file.name, file.size, file.mtime_ns, file.version, file.format] for file in job.inputs]
    facts = _facts_of(job, is_from_python=not job.command)
    text = json.dumps([WORK_VERSION, facts, inputs, job.versions], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def changes(old: Manifest, new: Manifest, settings: RunSettings) -> list[str]:
    """Says in words how the job `new`, which has `settings`, differs from a stored one, its inputs aside."""
    obstacle = new.script.obstacle or old.script.obstacle
    if obstacle and old.script.values != new.script.values:
        return [f"the code uses {obstacle}, which cannot be compared with what made it"]
    old = _with_defaults(old, new, type(settings))
    is_from_python = not (old.command and new.command)
    was = _facts_of(old, is_from_python=is_from_python)
    now = _facts_of(new, is_from_python=is_from_python)
    found = [f"{name} changed" for name in _differing(was.digests, now.digests)]
    found += [
        f"{name} was {was.choices[name]}, is {now.choices[name]}" for name in _differing(was.choices, now.choices)
    ]
    keys = _differing(was.settings, now.settings)
    found += differences(_given(old, keys), _given(new, keys))
    found += [_file_change(key, old, new, settings) for key in _differing(was.files, now.files)]
    return found


def differences(was: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Says in words which values differ."""
    found = []
    for key in _differing(was, now):
        old_value = json.dumps(was.get(key), ensure_ascii=False)
        new_value = json.dumps(now.get(key), ensure_ascii=False)
        found.append(f"{key} was {old_value}, is {new_value}")
    return found


def helper_digests(script: ScriptText) -> dict[str, str]:
    """Returns a digest of each helper, by its path. Comments, docstrings and layout do not change it."""
    of_texts = {name: code_digest(text) for name, text in (script.helpers or {}).items()}
    return of_texts | script.compiled


def _facts_of(job: Manifest, *, is_from_python: bool) -> _Facts:
    script = job.script
    in_memory: dict[str, str | None] = {f"the data in {name}": digest for name, digest in script.data.items()}
    if is_from_python:
        in_memory = {"the code, or a value that it uses,": script.values}
    digests = {
        "the script text": code_digest(script.text) if script.is_file else None,
        **{f"the imported code in {name}": digest for name, digest in helper_digests(script).items()},
        **in_memory,
        "the tokenizer's contents": job.tokenizer.sha256 if job.tokenizer else None,
        **job.derived,
    }
    choices = {
        "the output": job.variant or "of another format",
        "the choice of markers": str(job.markers) if job.markers else None,
    }
    files = contents_by_key(job.tracked)
    settings = {}
    for key, value in (flatten(job.settings) | job.aliases).items():
        if key not in job.indirect_keys and key.partition(".")[0] not in job.indirect_keys:
            settings[key] = value
    return _Facts(digests, choices, settings, files)


def _with_defaults(old: Manifest, new: Manifest, settings_class: type) -> Manifest:
    """A key that was added after `old` was made had its default."""
    defaults: dict[str, Any] = {}
    for key in dataclasses.fields(settings_class):
        value = key.default_factory() if callable(key.default_factory) else key.default
        is_missing = isinstance(value, type(dataclasses.MISSING))  # A class sent to a compute node has a copy of it.
        if key.name in new.settings and not is_missing:
            defaults[key.name] = vars(value) if dataclasses.is_dataclass(value) else value
    now = flatten(new.settings)
    added = {key: value for key, value in flatten(scrubbed(defaults)).items() if key in now}
    return dataclasses.replace(old, settings=added | flatten(old.settings))


def _differing(was: dict[str, Any], now: dict[str, Any]) -> list[str]:
    return [name for name in was | now if was.get(name) != now.get(name)]


def _given(job: Manifest, keys: Collection[str]) -> dict[str, Any]:
    """Returns the values as the user gave them, where the comparison went by an alias."""
    values = flatten(job.settings)
    return {key: values.get(key) for key in sorted(keys)}


def _file_change(key: str, old: Manifest, new: Manifest, settings: RunSettings) -> str:
    entries = [entry for entry in old.tracked | new.tracked if entry.partition("=")[0] == key]
    changed = [entry for entry in entries if old.tracked.get(entry) != new.tracked.get(entry)]
    change = f"the file of {some_of(changed or entries, 3)} changed"
    is_undeclared = key in new.settings and rules_of(type(settings), key).role is Role.DATA
    if is_undeclared and not old.tracked.keys() >= set(changed):
        change += " (if the job does not read it, give the key the default lm.plain_value(...))"
    return change
