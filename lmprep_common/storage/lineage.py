"""What an output remembers of the jobs before it."""

import os
from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path

from lmprep_common.storage.manifest import JobKind, JobRecord, Manifest, Upstream


def lineage_of(earlier: Iterable[tuple[Path, Manifest]]) -> list[Upstream]:
    """The `Manifest.lineage` of a job that reads these outputs, each given as its manifest's path and content."""
    jobs: dict[str, Upstream] = {}
    for path, manifest in dict(earlier).items():
        for job in [*manifest.lineage, as_upstream(path, manifest)]:
            jobs.setdefault(repr(job), job)  # not by path: a folder may have held two jobs in turn
    return list(jobs.values())


def as_upstream(path: Path, job: Manifest) -> Upstream:
    """Describes the job whose manifest lies at `path`, without the jobs before it."""
    own_recipes = [] if job.kind is JobKind.EXPORT else job.recipes
    recorded = {each.name: getattr(job, each.name) for each in fields(JobRecord)}
    recorded["recipes"] = own_recipes
    return Upstream(
        manifest=os.path.abspath(path),
        counts={info.name: info.counts for info in job.streams},
        decontaminated=own_recipes[0].decontaminated if own_recipes else None,
        **recorded,
    )
