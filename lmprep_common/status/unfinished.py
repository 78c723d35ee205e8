"""How far an unfinished job is, as anyone can tell from its work folder."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from lmprep_common.reading.batches import ReadOptions
from lmprep_common.reading.files import InputFile
from lmprep_common.run import work_folder
from lmprep_common.run.ledger import Parts, complete_segments
from lmprep_common.run.work_plan import WorkPlan
from lmprep_common.storage.manifest import Manifest


@dataclass(kw_only=True)
class UnfinishedJob:
    job: Manifest  # as it was described before any work
    # The share of the input's bytes that is tokenized. None for an export, and once the files are being assembled.
    share_done: float | None = None
    missing_inputs: list[str] = field(default_factory=list)  # the names of those that are not whole


def unfinished_job(work: Path) -> UnfinishedJob | None:
    """The job in the work folder `work`, or None if the record of it is lost."""
    start = work_folder.read_start(work)
    if not start:
        return None
    job = start.job
    if not start.batch_bytes or work_folder.has_plan(work):
        return UnfinishedJob(job=job)

    parts = Parts.of_any_job(work / work_folder.PARTS, start.batch_bytes)
    entries = parts.committed(parts.ledgers())
    files = []
    for file in job.inputs:
        path = f"{job.input_root}/{file.name}"
        files.append(InputFile(path=path, size=file.size, mtime_ns=file.mtime_ns, format=file.format or ""))
    plan = WorkPlan(files, ReadOptions(max_record_bytes=0, batch_bytes=start.batch_bytes))
    is_whole = np.logical_and.reduceat(complete_segments(entries, plan.segment_count), plan.first_segments[:-1])
    missing = [file.name for file, whole in zip(job.inputs, is_whole, strict=True) if not whole]
    share = 1.0
    if missing:
        total_bytes = max(1, sum(file.size for file in job.inputs))
        share = min(0.999, int(entries["stored_bytes"].sum()) / total_bytes)
    return UnfinishedJob(job=job, share_done=share, missing_inputs=missing)
