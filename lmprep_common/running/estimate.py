"""What to expect of a job, from a sample of its input. Nothing is written."""

import shutil
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import numpy as np

from lmprep_common.formats.corpus import TABLE_ROW
from lmprep_common.formats.manifest import megabytes
from lmprep_common.reading.batches import Batch
from lmprep_common.reading.segments import expected_text_bytes, read_segment, segment_count
from lmprep_common.running.job import Job, process_batch

_GOLDEN_RATIO = 0.6180339887498949  # orders segments so that any first few are evenly spread


@dataclass
class Estimate:
    sampled: Counter[str]
    scale: float  # the whole input over the sample
    seconds: float  # spent on the sample's documents
    example: list[int]
    output_bytes: float


def estimate(job: Job, seconds: float) -> Estimate:
    """Samples for about `seconds`. A compressed file can only be sampled as far as it unpacks in that time."""
    sampled: Counter[str] = Counter()
    example: list[int] = []
    busy = covered = 0.0
    deadline = time.monotonic() + seconds
    for input, segment, batch in _sample(job):
        file = job.inputs[input]
        started = time.monotonic()
        result = process_batch(job, file, segment, batch)
        busy += time.monotonic() - started
        tokens, rows = result.arrays[:2]
        sampled += result.totals + Counter(written=sum(map(len, result.arrays[1::3])))
        covered += batch.stored_bytes * expected_text_bytes(file) / max(1, file.size)
        if len(rows) and not example:
            example = tokens[: rows["length"][0]].tolist()
        if time.monotonic() > deadline and covered:
            scale = sum(map(expected_text_bytes, job.inputs)) / covered
            break
    else:
        scale = 1.0
    output_bytes = scale * (sampled["tokens"] * job.dtype.itemsize + sampled["written"] * TABLE_ROW.itemsize)
    return Estimate(sampled, scale, busy, example, output_bytes)


def free_bytes(folder: Path) -> int:
    return shutil.disk_usage(
        next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    ).free


def dry_run_report(job: Job, folder: Path, cores: int) -> str:
    found = estimate(job, seconds=3)
    whole = {name: round(count * found.scale) for name, count in found.sampled.items()}
    seconds = found.seconds * found.scale / cores
    duration = (
        f"{seconds / 3600:.1f} h"
        if seconds > 5400
        else f"{seconds / 60:.0f} min"
        if seconds > 90
        else f"{seconds:.0f} s"
    )
    lines = [
        f"Dry run, from {1 / found.scale:.1%} of the input. Nothing was written to {folder}.",
        f"  input      {len(job.inputs):,} files, {megabytes(whole.get('text_bytes', 0))} of text",
        f"  documents  {whole.get('read', 0):,} read, {whole.get('written', 0):,} written",
        *([f"  tokens     {whole.get('tokens', 0):,} as {job.dtype.name}"] if job.tokenizer else []),
        f"  disk       {megabytes(found.output_bytes)}, twice that at the peak; {megabytes(free_bytes(folder))} free",
        f"  time       {duration} on {cores} cores like this one, plus start-up and one copy of the output",
    ]
    if job.tokenizer and found.example:
        names = [str(job.tokenizer.id_to_token(token)) for token in found.example]
        ids, tokens = (
            items if len(items) <= 20 else [*items[:12], ..., *items[-8:]] for items in (found.example, names)
        )
        lines += [
            f"  a document {tokens}".replace("Ellipsis", "..."),
            f"  its ids    {ids}".replace("Ellipsis", "..."),
        ]
    elif found.example:
        lines.append(f"  a document {bytes(found.example[:200]).decode(errors='ignore')!r}")
    return "\n".join(lines)


def _sample(job: Job) -> Iterator[tuple[int, int, Batch]]:
    """Every batch in the end, with the first ones spread over the whole input."""
    counts = [segment_count(file, job.reading.batch_bytes) for file in job.inputs]
    firsts = [0, *accumulate(counts)]
    order = np.argsort(np.arange(firsts[-1]) * _GOLDEN_RATIO % 1)
    for number in order.tolist():
        input = int(np.searchsorted(firsts, number, "right")) - 1
        segment = number - firsts[input]
        yield from ((input, segment, batch) for batch in read_segment(job.inputs[input], segment, job.reading))
