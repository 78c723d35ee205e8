"""The jobs that an output came from, opened again where they are still in place."""

from pathlib import Path

from lmprep_common import UserError
from lmprep_common.inspect.opening import own_sets_of
from lmprep_common.storage.lineage import as_upstream
from lmprep_common.storage.manifest import Input, JobRecord, Upstream
from lmprep_common.tokens.document_set import DocumentSet
from lmprep_common.tokens.own_set import OwnSet
from lmprep_common.urls import is_url


def reopened(job: Upstream) -> list[OwnSet]:
    """Opens the sets of an earlier job. There are none if it has been moved or replaced."""
    try:
        document_sets = own_sets_of(job.manifest)
    except (OSError, UserError):
        return []
    now = document_sets[0].manifest
    counts = {info.name: info.counts for info in now.streams}
    has_same_files = not job.outputs or now.outputs == job.outputs
    if has_same_files and now.settings == job.settings and now.tracked == job.tracked and counts == job.counts:
        return document_sets
    return []


def with_upstream(document_sets: list[DocumentSet]) -> list[DocumentSet | Upstream]:
    """Gives the sets after those of all earlier jobs, each once. A job that cannot be opened stays a description."""
    earlier: dict[str, list[Upstream]] = {}
    for document_set in document_sets:
        for job in document_set.lineage:
            in_same_place = earlier.setdefault(job.manifest, [])
            if job not in in_same_place:
                in_same_place.append(job)

    history: dict[str | int, DocumentSet | Upstream] = {}
    for jobs in earlier.values():
        for job in jobs:
            opened = reopened(job)
            history.update({document_set.path: document_set for document_set in opened})
            if not opened:
                history[id(job)] = job
    history.update({document_set.path: document_set for document_set in document_sets})
    return list(history.values())


def chain_of(document_set: OwnSet) -> list[Upstream]:
    """Describes every job that an output came from, its own last. A scant record is filled in from its manifest."""
    chain = []
    for job in document_set.manifest.lineage:
        opened = [] if job.inputs else reopened(job)
        chain.append(as_upstream(opened[0].manifest_path, opened[0].manifest) if opened else job)
    return [*chain, as_upstream(document_set.manifest_path, document_set.manifest)]


def input_path(job: JobRecord, file: Input) -> str:
    """Gives the path or URL that a job read one of its inputs from."""
    if is_url(file.name):  # beside local inputs, with which it shares no root
        return file.name
    return f"{job.input_root.rstrip('/')}/{file.name}"


def folder_of(job: Upstream) -> Path:
    """Gives the folder that an earlier job's output was in, when a later job read it."""
    return Path(job.manifest).parent
