"""Estimates a job that reads text, by running its steps on a sample of the input. Nothing is written."""

import copy
import dataclasses
import math
import time
from bisect import bisect_right
from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter

import numpy as np

from lmprep_common.formats.file_layout import FileLayout
from lmprep_common.messages import counted, format_bytes, printable
from lmprep_common.reading.batches import Batch
from lmprep_common.reading.files import InputFile
from lmprep_common.reading.segments import expected_text_bytes, read_segment
from lmprep_common.run.estimate import ORDERING_BYTES, Effort, Estimate
from lmprep_common.run.pool import usable_cpus
from lmprep_common.run.progress import format_seconds
from lmprep_common.run.summary import Line, Summary, TokenSetSummary
from lmprep_common.run.work_plan import WorkPlan
from lmprep_common.settings import RunSettings
from lmprep_common.steps.encoded_batch import BatchMeta, EncodedBatch
from lmprep_common.steps.pipeline import Pipeline
from lmprep_common.storage.corpus import TABLE_ROW
from lmprep_common.storage.manifest import Counts
from lmprep_common.text.tokenizer import Tokenizer

_THOROUGH_SECONDS = 4
_BATCH_BYTES = 1 << 17  # many small samples say more than a few large ones
_LEAST_BYTES = 4 << 20  # read from a compressed file, to learn its ratio
_FEWEST_FILES = 8  # that share the time, if there are so many
_METADATA_BYTES = 16  # of a document, in the work folder
_IN_FLIGHT_BYTES = 16 << 20  # that a worker has copied, but whose part file is not yet removed
_GOLDEN_RATIO = 0.6180339887498949


def estimate_from_sample(
    pipeline: Pipeline, dtype: np.dtype, format: FileLayout, settings: RunSettings, effort: Effort
) -> Estimate:
    sample = _Sample(pipeline, dtype, effort)
    sample.take()
    workers = settings.workers or usable_cpus()
    documents = sample.scaled(sample.counts.written)
    data_bytes = sample.scaled(sample.data_bytes)
    output_bytes = data_bytes + documents * (TABLE_ROW.itemsize + format.index_bytes)

    # The three cases are the rows of the table in docs/jobs.md.
    work_bytes = documents * _METADATA_BYTES
    if format.unit is None:
        work_bytes += data_bytes + documents * ORDERING_BYTES
    elif not WorkPlan(pipeline.inputs, pipeline.options).is_in_place(settings.world_size, format.unit, workers):
        work_bytes += min(data_bytes, data_bytes // 4 + settings.world_size * workers * _IN_FLIGHT_BYTES)

    estimate = Estimate(output_bytes=output_bytes, peak_bytes=output_bytes + work_bytes)
    if effort is Effort.THOROUGH:
        estimate.basis = f"{1 / sample.scale:.1%} of the input"
        estimate.summary = _summary_of(sample, pipeline, dtype, workers)
        if sample.example:
            pipeline.advise(sample.example)
        pipeline.check_counts(sample.counts, min(1.0, 1 / sample.scale))
    return estimate


class _Sample:
    """Batches from all over the input. A compressed file is sampled only as far as it unpacks in the time given."""

    def __init__(self, pipeline: Pipeline, dtype: np.dtype, effort: Effort) -> None:
        self._pipeline = pipeline.without_user_code() if effort is Effort.ROUGH else copy.copy(pipeline)
        self._pipeline.options = dataclasses.replace(pipeline.options, batch_bytes=_BATCH_BYTES)
        self._dtype = dtype
        self._seconds = _THOROUGH_SECONDS if effort is Effort.THOROUGH else 0
        self._started = 0.0
        self._is_all_read = True
        # These two count the text that the files' sizes lead one to expect.
        self._expected_bytes = sum(map(expected_text_bytes, pipeline.inputs))
        self._covered_bytes = 0.0
        # These two count unpacked bytes.
        self._read_bytes = 0
        self._processed_bytes = 0

        self.counts = Counts()
        self.metas: list[BatchMeta] = []  # of the batches before the example
        self.data_bytes = 0
        self.busy_seconds = 0.0
        self.example: EncodedBatch | None = None  # the first batch that kept a document

    @property
    def scale(self) -> float:
        """How many times larger the whole input is than what went through the steps."""
        scale = 1.0
        if not self._is_all_read:
            scale = self._expected_bytes / max(1, self._covered_bytes)
        if self._processed_bytes:
            scale *= self._read_bytes / self._processed_bytes
        return scale

    def scaled(self, count: int) -> int:
        return round(count * self.scale)

    def take(self) -> None:
        pipeline = self._pipeline
        if pipeline.tokenizer:
            pipeline.tokenizer.encode_batch(["The tokenizer loads on first use, which is no part of the rate."])
        self._started = time.monotonic()
        for file, segment in _sample_order(WorkPlan(pipeline.inputs, pipeline.options)):
            if self._read_bytes > _LEAST_BYTES and time.monotonic() - self._started > self._seconds:
                self._is_all_read = False
                return
            self._take_from(file, segment)

    def _take_from(self, file: InputFile, segment: int) -> None:
        leave_at = time.monotonic() + self._seconds / min(_FEWEST_FILES, len(self._pipeline.inputs))
        read_before = self._read_bytes
        for number, batch in enumerate(read_segment(file, segment, self._pipeline.options)):
            self._read_bytes += batch.size
            if batch.is_range:
                self._covered_bytes += batch.size
            else:
                self._covered_bytes += batch.stored_bytes * expected_text_bytes(file) / max(1, file.size)
            if number == 0 or self._has_time_to_process():
                self._process(batch)
            if self._read_bytes - read_before > _LEAST_BYTES and time.monotonic() > leave_at and not batch.last:
                self._is_all_read = False
                return

    def _has_time_to_process(self) -> bool:
        """Unpacking is quicker than tokenizing, so leaving batches out lets the sample reach further."""
        elapsed = time.monotonic() - self._started
        earned = self._seconds * self._covered_bytes / max(1, self._expected_bytes)
        return self.busy_seconds <= max(elapsed, earned) / 2

    def _process(self, batch: Batch) -> None:
        self._processed_bytes += batch.size
        started = time.monotonic()
        result = self._pipeline.encode(batch, self._dtype)
        self.busy_seconds += time.monotonic() - started
        for key in result.meta.keys:
            self.counts.add(key.counts)
        for encoded in result.keys:
            self.data_bytes += sum(array.nbytes for array in encoded.arrays)
        if not self.example and len(result.keys[0].rows.lengths):
            self.example = result
        if not self.example:
            self.metas.append(result.meta)


def _sample_order(plan: WorkPlan) -> Iterator[tuple[InputFile, int]]:
    """Every segment, in such an order that however few are taken, they are spread evenly over the input."""
    total = plan.segment_count
    step = round(total * _GOLDEN_RATIO)
    while math.gcd(step, total) != 1:
        step += 1
    for position in range(total):
        segment = position * step % total
        input = bisect_right(plan.first_segments, segment) - 1
        yield plan.inputs[input], segment - plan.first_segments[input]


def _summary_of(sample: _Sample, pipeline: Pipeline, dtype: np.dtype, workers: int) -> Summary:
    tokenizer = pipeline.tokenizer
    counts = Counts(
        read=sample.scaled(sample.counts.read),
        written=sample.scaled(sample.counts.written),
        dropped={reason: sample.scaled(count) for reason, count in sample.counts.dropped.items()},
        tokens=sample.scaled(sample.counts.tokens),
    )
    token_set = TokenSetSummary(
        counts=counts, dtype=dtype.name, holds_tokens=bool(tokenizer), tokenizer=tokenizer.name if tokenizer else None
    )
    text_size = format_bytes(sample.scaled(sample.counts.text_bytes))
    summary = Summary(token_sets=[token_set])
    summary.before.append(Line("input", f"{counted(len(pipeline.inputs), 'file')}, {text_size} of text"))
    if sample.example:
        summary.after += _first_document(sample.example, tokenizer)
    elif explanation := pipeline.explain_no_tokens(sample.metas):
        summary.after.append(Line("none kept", explanation.strip()))
    duration = format_seconds(sample.busy_seconds * sample.scale / workers)
    summary.after.append(Line("time", f"{duration} on {counted(workers, 'core')}"))
    return summary


def _first_document(batch: EncodedBatch, tokenizer: Tokenizer | None) -> Iterator[Line]:
    encoded = batch.keys[0]
    if not tokenizer:
        text = batch.sample[0][:200]
        yield Line("a document", repr(text.decode(errors="ignore") if isinstance(text, bytes) else text))
        return
    length = encoded.rows.lengths[0]
    ids = encoded.values[:length].tolist()
    yield Line("a document", _both_ends([repr(tokenizer.id_to_token(token)) for token in ids]))
    yield Line("its ids", _both_ends([str(token) for token in ids]))
    if encoded.mask is not None:
        yield Line("«trained»", _with_trained_marked(tokenizer, ids, encoded.mask[:length].tolist()))


def _with_trained_marked(tokenizer: Tokenizer, ids: list[int], mask: list[int]) -> str:
    """The text, with both ends of each run of trained or untrained tokens."""
    shown = []
    for is_trained, run in groupby(zip(mask, ids, strict=True), itemgetter(0)):
        text = printable(tokenizer.decode([token for _, token in run])).replace("\n", "\\n")
        if len(text) > 200:
            text = f"{text[:120]} ... {text[-70:]}"
        shown.append(f"«{text}»" if is_trained else text)
    if len(shown) > 12:
        shown = [*shown[:8], " ... ", *shown[-4:]]
    return "".join(shown)


def _both_ends(items: list[str]) -> str:
    if len(items) > 20:
        items = [*items[:12], "...", *items[-8:]]
    return " ".join(items)
