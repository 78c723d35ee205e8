"""What decides a job's output, without any path, and how two jobs differ in it."""

import json
from dataclasses import dataclass
from typing import Any

from lmprep_common.identity.code import code_digest
from lmprep_common.keys import flatten
from lmprep_common.storage.manifest import Input, JobKind, MarkerIds, Upstream


@dataclass(kw_only=True)
class InputFacts:
    name: str
    size: int
    crc32: str | None  # None if it was not recorded
    version: str  # of a remote file


@dataclass(kw_only=True)
class JobFacts:
    """A recipe stores these, so they hold no path but the names of inputs below their folder."""

    script: str
    settings: dict[str, Any]  # by dotted key, those that count by their value
    code: str  # a digest that ignores comments and layout
    helpers: dict[str, str] | None  # the same for each helper module; None if they were not recorded
    tracked: dict[str, list[str]]  # by key, the digests of the files that it names
    tokenizer: str | None  # a digest
    markers: MarkerIds | None
    versions: dict[str, str]
    inputs: list[InputFacts]  # none for an export, whose inputs are the jobs before it
    documents: int
    tokens: int


def facts_of(job: Upstream) -> JobFacts:
    tracked: dict[str, list[str]] = {}
    for entry, digest in job.tracked.items():
        tracked.setdefault(entry.partition("=")[0], []).append(digest)
    helpers = None
    if job.script.helpers is not None:
        helpers = {name: code_digest(text) for name, text in job.script.helpers.items()} | job.script.compiled
    by_content = {*job.indirect_keys, *(key for key in tracked if names_files(job, key))}
    total = job.total()
    return JobFacts(
        script=job.script.name,
        settings={key: value for key, value in flatten(job.settings).items() if key not in by_content},
        code=code_digest(job.script.text),
        helpers=helpers,
        tracked={key: sorted(digests) for key, digests in tracked.items()},
        tokenizer=job.tokenizer.sha256 if job.tokenizer else None,
        markers=job.markers,
        versions=job.versions | job.script.packages,
        inputs=[] if job.kind is JobKind.EXPORT else [_input_facts(file) for file in job.inputs],
        documents=total.written,
        tokens=total.tokens,
    )


def names_files(job: Upstream, key: str) -> bool:
    """Tells whether the entries of `key` in `job.tracked` stand for files. A step may track other things there."""
    return any(entry.startswith(f"{key}=") for entry in job.tracked)


def differences(ours: list[JobFacts], theirs: list[JobFacts]) -> list[str]:
    """Says in words how two chains of jobs differ. Each ends with the job that wrote the output."""
    if len(ours) != len(theirs):
        chains = " and ".join(f"[{', '.join(job.script for job in jobs)}]" for jobs in (ours, theirs))
        return [f"they were made by different chains of jobs: {chains}"]
    found = []
    for number, (one, other) in enumerate(zip(ours, theirs, strict=True), 1):
        where = f"in job {number} of {len(ours)} ({one.script}), " if len(ours) > 1 else ""
        found += [where + clause for clause in _job_differences(one, other)]
        if number < len(ours) and (one.documents, one.tokens) != (other.documents, other.tokens):
            documents = f"{one.documents:,} and {other.documents:,} documents"
            found.append(f"{where}the results differ: {documents}, {one.tokens:,} and {other.tokens:,} tokens")
    return found


def _input_facts(file: Input) -> InputFacts:
    return InputFacts(name=file.name, size=file.size, crc32=file.crc32, version=file.version)


def _job_differences(one: JobFacts, other: JobFacts) -> list[str]:
    found = []
    for key in _differing(one.settings, other.settings):
        found.append(f"the setting {key} is {_spelled(one.settings.get(key))} and {_spelled(other.settings.get(key))}")
    if one.code != other.code:
        found.append(f"the code of the script {one.script} differs")
    if one.helpers is not None and other.helpers is not None:
        found += [f"the code of {name} differs" for name in _differing(one.helpers, other.helpers)]
    found += [f"the files of {key} differ" for key in _differing(one.tracked, other.tracked)]
    if one.tokenizer and other.tokenizer and one.tokenizer != other.tokenizer:
        found.append("the tokenizer differs")
    if one.markers and other.markers and one.markers != other.markers:
        found.append(f"the markers are {one.markers}, and {other.markers}")
    found += _input_differences(one.inputs, other.inputs)
    for name in sorted(one.versions.keys() & other.versions.keys()):
        if one.versions[name] != other.versions[name]:
            found.append(f"the version of {name} is {one.versions[name]} and {other.versions[name]}")
    return found


def _input_differences(ours: list[InputFacts], theirs: list[InputFacts]) -> list[str]:
    """Pairs inputs by name. If there are as many on each side and no name is shared, it pairs them in order."""
    first = {file.name: file for file in ours}
    second = {file.name: file for file in theirs}
    if len(ours) == len(theirs) and not first.keys() & second.keys():
        second = dict(zip(first, theirs, strict=True))
    found = []
    for name in sorted(first.keys() | second.keys()):
        if name not in second:
            found.append(f"the input {name} is only in the first")
        elif name not in first:
            found.append(f"the input {name} is only in the second")
        elif _have_other_content(first[name], second[name]):
            found.append(f"the input {name} differs")
    return found


def _have_other_content(one: InputFacts, other: InputFacts) -> bool:
    if one.crc32 and other.crc32 and one.crc32 != other.crc32:
        return True
    if one.version and other.version and one.version != other.version:
        return True
    return one.size != other.size


def _differing(one: dict[str, Any], other: dict[str, Any]) -> list[str]:
    return [key for key in sorted(one.keys() | other.keys()) if one.get(key) != other.get(key)]


def _spelled(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
