"""What to expect of a job, from a sample of its input. Nothing is written."""

import dataclasses
import math
import shutil
import time
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from itertools import count, groupby
from operator import itemgetter
from pathlib import Path

import numpy as np

from lmprep_common.formats.format import Format
from lmprep_common.messages import counted, format_bytes, printable
from lmprep_common.reading.batches import BY_LINE, Batch
from lmprep_common.reading.inputs import InputFile
from lmprep_common.reading.segments import expected_text_bytes, is_splittable, read_segment
from lmprep_common.run.pool import usable_cpus
from lmprep_common.run.work_plan import WorkPlan
from lmprep_common.settings import RunSettings
from lmprep_common.steps.pipeline import BatchResult, Pipeline, Reading
from lmprep_common.storage.corpus import TABLE_ROW
from lmprep_common.storage.files import nearest_existing
from lmprep_common.text.tokenizer import Tokenizer

_BATCH_BYTES = 1 << 17  # many small samples say more than a few large ones
_LEAST_BYTES = 4 << 20  # read from a compressed file, to learn its ratio
_FEWEST_FILES = 8
ORDERING_BYTES = 64  # of a document, while its row is moved
_NOTES_BYTES = 16
_GOLDEN_RATIO = 0.6180339887498949


class Estimate:
    """Samples for about `seconds`. A compressed file is sampled only as far as it unpacks in that time."""

    def __init__(self, pipeline: Pipeline, dtypes: list[np.dtype], seconds: float, is_rough: bool = False) -> None:
        """A script's own steps may be too heavy for a login node, so a rough estimate leaves them out."""
        options, inputs = dataclasses.replace(pipeline.options, batch_bytes=_BATCH_BYTES), pipeline.inputs
        steps = [step for step in pipeline.steps if not (is_rough and step.is_own)]
        self._pipeline, self._dtypes = Pipeline(Reading(inputs, options), steps), dtypes
        self._sampled: Counter[str] = Counter()
        self.example: BatchResult | None = None
        self._busy = 0.0
        if pipeline.tokenizer:
            pipeline.tokenizer.encode_batch(["The tokenizer loads on first use, which is no part of the rate."])
        whole = sum(map(expected_text_bytes, inputs))
        started = time.monotonic()
        covered = seen = processed = 0.0  # in expected text, and twice in unpacked bytes
        is_all_seen = True
        for file, segment in _spread(WorkPlan(inputs, options)):
            if seen > _LEAST_BYTES and time.monotonic() - started > seconds:
                is_all_seen = False
                break
            leave_at, seen_before = time.monotonic() + seconds / min(_FEWEST_FILES, len(inputs)), seen
            for number, batch in enumerate(read_segment(file, segment, options)):
                size = batch.size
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

    def disk_bytes(self, format: Format, settings: RunSettings) -> tuple[int, int]:
        """Of the output, and at the peak, as docs/jobs.md states it."""
        documents, tokens = self.total("written"), self.total("bytes")
        output = tokens + documents * (TABLE_ROW.itemsize + format.index_bytes)
        if format.unit is None:
            return output, output + tokens + documents * (_NOTES_BYTES + ORDERING_BYTES)
        workers, plan = settings.workers or usable_cpus(), WorkPlan(self._pipeline.inputs, self._pipeline.options)
        if plan.is_in_place(settings.world_size, format.unit, workers):
            return output, output + documents * _NOTES_BYTES
        in_flight = min(tokens, tokens // 4 + settings.world_size * workers * (16 << 20))
        return output, output + documents * _NOTES_BYTES + in_flight

    @property
    def core_seconds(self) -> float:
        return self._busy * self.scale

    def _process(self, file: InputFile, segment: int, batch: Batch) -> None:
        started = time.monotonic()
        result = self._pipeline.process(file, segment, batch, self._dtypes[0])
        self._busy += time.monotonic() - started
        self._sampled.update({name: result.total(name) for name in ("read", "written", "text_bytes", "tokens")})
        self._sampled["bytes"] += sum(array.nbytes for stream in result.streams for array in stream.arrays)
        if len(result.streams[0].lengths) and not self.example:
            self.example = result


def free_bytes(folder: Path) -> int:
    return shutil.disk_usage(nearest_existing(folder)).free


def disk_line(output: int, peak: int, settings: RunSettings) -> str:
    free = format_bytes(free_bytes(Path(settings.output_dir).expanduser()))
    return f"  disk       {format_bytes(output)}, {format_bytes(peak)} at the peak; {free} free"


def dry_run_report(pipeline: Pipeline, dtypes: list[np.dtype], format: Format, settings: RunSettings) -> str:
    found, cores, tokenizer = Estimate(pipeline, dtypes, 4), settings.workers or usable_cpus(), pipeline.tokenizer
    seconds = found.core_seconds / cores
    unit, scale = ("h", 3600) if seconds > 5400 else ("min", 60) if seconds > 90 else ("s", 1)
    lines = [
        f"Dry run, from {1 / found.scale:.1%} of the input. Nothing was written to {settings.output_dir}.",
        f"  input      {counted(len(pipeline.inputs), 'file')}, {format_bytes(found.total('text_bytes'))} of text",
        f"  documents  {found.total('read'):,} read, {found.total('written'):,} written",
        *([f"  tokens     {found.total('tokens'):,} as {dtypes[0].name}"] if tokenizer else []),
        disk_line(*found.disk_bytes(format, settings), settings),
        f"  time       {seconds / scale:.1f} {unit} on {counted(cores, 'core')}",
    ]
    if not found.example:
        return "\n".join(lines)
    pipeline.advise(found.example)
    example = found.example.streams[0].arrays[0][: found.example.streams[0].lengths[0]].tolist()
    if tokenizer:
        lines.append(f"  a document {_ends([repr(tokenizer.id_to_token(token)) for token in example])}")
        lines.append(f"  its ids    {_ends(list(map(str, example)))}")
        for mask in found.example.streams[0].arrays[1:]:
            lines.append(f"  «trained»  {_trained(tokenizer, example, mask[: len(example)].tolist())}")
    else:
        lines.append(f"  a document {bytes(example[:200]).decode(errors='ignore')!r}")
    return "\n".join(lines)


def _trained(tokenizer: Tokenizer, ids: list[int], mask: list[int]) -> str:
    """The text, with both ends of each run of trained or untrained tokens."""
    shown = []
    for is_trained, run in groupby(zip(mask, ids, strict=True), itemgetter(0)):
        text = printable(tokenizer.decode([token for _, token in run])).replace("\n", "\\n")
        text = text if len(text) <= 200 else f"{text[:120]} ... {text[-70:]}"
        shown.append(f"«{text}»" if is_trained else text)
    return "".join(shown if len(shown) <= 12 else [*shown[:8], " ... ", *shown[-4:]])


def _ends(items: list[str]) -> str:
    return " ".join(items if len(items) <= 20 else [*items[:12], "...", *items[-8:]])


def _spread(plan: WorkPlan) -> Iterator[tuple[InputFile, int]]:
    """Every segment in the end, in an order whose every start is spread evenly over the input."""
    total = plan.segment_count
    step = next(step for step in count(round(total * _GOLDEN_RATIO)) if math.gcd(step, total) == 1)
    for number in (position * step % total for position in range(total)):
        input = bisect_right(plan.first_segments, number) - 1
        yield plan.inputs[input], number - plan.first_segments[input]
