"""What to expect of a job, from a sample of its input. Nothing is written."""

import dataclasses
import math
import shutil
import time
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from itertools import count
from pathlib import Path

from lmprep_common.formats.corpus import TABLE_ROW
from lmprep_common.reading.batches import BY_LINE, Batch
from lmprep_common.reading.inputs import InputFile
from lmprep_common.reading.segments import expected_text_bytes, is_splittable, read_segment
from lmprep_common.running.job import Job, process_batch
from lmprep_common.running.planning import Plan
from lmprep_common.words import counted, megabytes

_BATCH_BYTES = 1 << 17  # many small samples say more than a few large ones
_LEAST_BYTES = 4 << 20  # read from a compressed file, to learn its ratio
_FEWEST_FILES = 8
_GOLDEN_RATIO = 0.6180339887498949


class Estimate:
    """Samples for about `seconds`. A compressed file is sampled only as far as it unpacks in that time."""

    def __init__(self, job: Job, seconds: float) -> None:
        self._job = dataclasses.replace(job, reading=dataclasses.replace(job.reading, batch_bytes=_BATCH_BYTES))
        self._sampled: Counter[str] = Counter()
        self.example: list[int] = []
        self._busy = 0.0
        job.encode("The tokenizer loads on first use, which is no part of the rate.")
        whole = sum(map(expected_text_bytes, job.inputs))
        started = time.monotonic()
        covered = seen = processed = 0.0  # in expected text, and twice in unpacked bytes
        is_all_seen = True
        for file, segment in _spread(Plan(job.inputs, self._job.reading)):
            if seen > _LEAST_BYTES and time.monotonic() - started > seconds:
                is_all_seen = False
                break
            leave_at, seen_before = time.monotonic() + seconds / min(_FEWEST_FILES, len(job.inputs)), seen
            for number, batch in enumerate(read_segment(file, segment, self._job.reading)):
                size = _size(batch)
                is_range = is_splittable(file) and batch.kind in BY_LINE
                covered += size if is_range else batch.stored_bytes * expected_text_bytes(file) / max(1, file.size)
                seen += size
                # Unpacking is quicker than tokenizing, so leaving batches out lets the sample reach further.
                if not number or self._busy <= max(time.monotonic() - started, seconds * covered / max(1, whole)) / 2:
                    self._process(file, segment, batch)
                    processed += size
                if seen - seen_before > _LEAST_BYTES and time.monotonic() > leave_at and not batch.last:
                    is_all_seen = False
                    break
        self.scale = (1 if is_all_seen else whole / max(1, covered)) * (seen / processed if processed else 1)

    def total(self, name: str) -> int:
        return round(self._sampled[name] * self.scale)

    @property
    def output_bytes(self) -> int:
        return self.total("tokens") * self._job.dtype.itemsize + self.total("written") * TABLE_ROW.itemsize

    @property
    def core_seconds(self) -> float:
        return self._busy * self.scale

    def _process(self, file: InputFile, segment: int, batch: Batch) -> None:
        started = time.monotonic()
        result = process_batch(self._job, file, segment, batch)
        self._busy += time.monotonic() - started
        tokens, rows = result.arrays[:2]
        self._sampled += result.totals + Counter(written=sum(map(len, result.arrays[1::3])))
        if len(rows) and not self.example:
            self.example = tokens[: rows["length"][0]].tolist()


def free_bytes(folder: Path) -> int:
    existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    return shutil.disk_usage(existing).free


def dry_run_report(job: Job, folder: Path, cores: int) -> str:
    found = Estimate(job, seconds=4)
    seconds = found.core_seconds / cores
    unit, scale = ("h", 3600) if seconds > 5400 else ("min", 60) if seconds > 90 else ("s", 1)
    lines = [
        f"Dry run, from {1 / found.scale:.1%} of the input. Nothing was written to {folder}.",
        f"  input      {counted(len(job.inputs), 'file')}, {megabytes(found.total('text_bytes'))} of text",
        f"  documents  {found.total('read'):,} read, {found.total('written'):,} written",
        *([f"  tokens     {found.total('tokens'):,} as {job.dtype.name}"] if job.tokenizer else []),
        f"  disk       {megabytes(found.output_bytes)}, twice that at the peak; {megabytes(free_bytes(folder))} free",
        f"  time       {seconds / scale:.1f} {unit} on {counted(cores, 'core')}, plus one copy of the output",
    ]
    if job.tokenizer and found.example:
        lines.append(f"  a document {_ends([repr(job.tokenizer.id_to_token(token)) for token in found.example])}")
        lines.append(f"  its ids    {_ends(list(map(str, found.example)))}")
    elif found.example:
        lines.append(f"  a document {bytes(found.example[:200]).decode(errors='ignore')!r}")
    return "\n".join(lines)


def _ends(items: list[str]) -> str:
    return " ".join(items if len(items) <= 20 else [*items[:12], "...", *items[-8:]])


def _spread(plan: Plan) -> Iterator[tuple[InputFile, int]]:
    """Every segment in the end, in an order whose every start is spread evenly over the input."""
    total = plan.segment_count
    step = next(step for step in count(round(total * _GOLDEN_RATIO)) if math.gcd(step, total) == 1)
    for number in (position * step % total for position in range(total)):
        input = bisect_right(plan.first_segments, number) - 1
        yield plan.inputs[input], number - plan.first_segments[input]


def _size(batch: Batch) -> int:
    if batch.kind == "members":
        return sum(len(data) for _, data in batch.payload)
    return int(batch.payload.nbytes) if batch.kind == "parquet" else len(batch.payload)
