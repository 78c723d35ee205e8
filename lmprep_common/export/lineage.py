"""What an export or a mix remembers of the jobs before it."""

import logging
import os

from lmprep_common.messages import some_of
from lmprep_common.storage.manifest import Manifest, Upstream
from lmprep_common.tokens.documents import Documents

log = logging.getLogger(__name__)


def upstream_of(outputs: list[Documents]) -> list[Upstream]:
    """For `Manifest.lineage`. It warns if the outputs were not all checked against the same evaluation items."""
    _warn_of_unequal_checks(outputs)
    jobs: dict[str, Upstream] = {}
    for stream in (each.stream for each in outputs):
        if stream.manifest and stream.manifest_path:
            for job in [*stream.manifest.lineage, _as_upstream(stream.manifest, os.path.abspath(stream.manifest_path))]:
                jobs.setdefault(repr(job), job)  # not by path: a folder may have held two jobs in turn
    return list(jobs.values())


def _as_upstream(job: Manifest, path: str) -> Upstream:
    return Upstream(
        path,
        job.input_root,
        job.lmprep_version,
        job.command,
        job.settings,
        job.script,
        job.tracked,
        {stream.name: stream.counts for stream in job.streams},
        job.recipes[0].decontaminated if job.recipes and not job.lineage else None,
        job.mix,
    )


def _warn_of_unequal_checks(outputs: list[Documents]) -> None:
    paths: dict[tuple[str, int] | None, dict[str, None]] = {}
    for each in outputs:
        for source in each.origins:
            check = None if source.recipe is None else each.recipes[source.recipe].decontaminated
            if source.documents or source.recipe is None:
                paths.setdefault((check.digest, check.ngram) if check else None, {})[str(each.stream.path)] = None
    names = {check: some_of(list(found), 3) for check, found in paths.items()}
    if (unchecked := names.pop(None, None)) and names:
        log.warning(
            "warning: decontaminated tokens (%s) are mixed with unchecked ones (%s), which may hold evaluation items. "
            "Prepare those with decontaminate= too.",
            *("; ".join(names.values()), unchecked),
        )
    if len(names) > 1:
        log.warning("warning: these were decontaminated with different items or ngram: %s.", "; ".join(names.values()))
