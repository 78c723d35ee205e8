"""A script's source and steps, and the running of them on one batch."""

import logging
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from lmprep_common import UserError
from lmprep_common.reading.batches import Batch, ReadOptions
from lmprep_common.reading.docs import Docs
from lmprep_common.reading.inputs import InputFile, describe, find_inputs, format_of, patterns_of
from lmprep_common.reading.records import Found, Records
from lmprep_common.reading.segments import count_lines_before
from lmprep_common.settings import JobSettings
from lmprep_common.steps.builtin import Step
from lmprep_common.storage.manifest import Counts, Recipe
from lmprep_common.text.tokenizer import Markers

log = logging.getLogger(__name__)


@dataclass
class Reading:
    inputs: list[InputFile]
    options: ReadOptions


def read(
    settings: JobSettings,
    keys: Sequence[str] | None = None,
    *,
    txt: str = "lines",
    unnamed: str = "jsonl",
    only: Callable[[str], str | None] | None = None,
    files_filter: str | None = None,
    **options: Any,
) -> Reading:
    """The corpus at `input`, with one stream of tokens for each of `keys`, by default `text_key`.

    A .txt file has the format `txt`, and a file whose name says nothing `unnamed`. `only` replaces both: it gives
    each name's format, or None to leave the file out. `options` are those of `ReadOptions`, such as `strip_lines`.
    """
    input_format = getattr(settings, "input_format", "auto")
    inputs = find_inputs(settings, only or (lambda name: format_of(name, input_format, txt, unnamed)), files_filter)
    return Reading(inputs, read_options(settings, *(keys or [getattr(settings, "text_key", "text")]), **options))


def is_one_file(given: Any) -> bool:
    """Whether `input` names a single file that is no archive."""
    patterns = patterns_of(given)
    if len(patterns) != 1 or format_of(patterns[0]).startswith(("zip", "tar")):
        return False
    with suppress(OSError, UserError):
        return bool(describe(patterns[0], ""))
    return False


def read_options(settings: JobSettings, *keys: str, **options: Any) -> ReadOptions:
    skip_bad = settings.on_bad_record == "skip"
    return ReadOptions(settings.max_record_bytes, settings.batch_bytes, skip_bad, tuple(dict.fromkeys(keys)), **options)


@dataclass
class Tally:
    """What is noted of one key's documents in a batch. Lines count from 1 within the batch."""

    counts: Counts
    digest: tuple[int, int]
    drops: list[tuple[str, list[int], list[str] | None]]  # a reason, its lines, and perhaps a detail for each


@dataclass
class Notes:
    member: str
    lines_before: int | None
    tallies: list[Tally] = field(default_factory=list)
    bad: list[tuple[int, str, str, str]] = field(default_factory=list)  # line, reason, detail, member


@dataclass
class Encoded:
    """One key's documents in a batch."""

    arrays: list[np.ndarray]  # the ids, and the mask if there is one
    lengths: np.ndarray
    hashes: np.ndarray
    lines: np.ndarray
    sequences: np.ndarray | None  # None if each document is one
    sequence_lengths: np.ndarray | None


@dataclass
class BatchResult:
    streams: list[Encoded]
    notes: Notes
    line_count: int = 0
    sample: list[Any] = field(default_factory=list)  # a few of the texts, as they were encoded

    def total(self, name: str) -> int:
        return sum(getattr(tally.counts, name) for tally in self.notes.tallies)


class Pipeline:
    def __init__(self, reading: Reading, steps: Sequence[Callable[[Docs], Docs]]) -> None:
        self.inputs, self.options = reading.inputs, reading.options
        self.steps = [step if isinstance(step, Step) else Step(step) for step in steps]
        encoders = [step for step in self.steps if step.markers]
        if len(encoders) != 1:
            raise UserError(f"A job needs exactly one step that encodes, such as lm.encode, but has {len(encoders)}.")
        self.encoder, self.tokenizer = encoders[0], encoders[0].tokenizer

    def recipe(self, key: str, edited_by_script: bool) -> Recipe:
        facts: dict[str, Any] = {"own_encoding": any(s.is_own for s in self.steps[self.steps.index(self.encoder) :])}
        for step in self.steps:
            edited_by_script |= "ftfy" in facts and "ftfy" in step.recipe  # `verify` cleans only once
            facts |= step.recipe
        reading = {name: value for name, value in vars(self.options).items() if name not in ("batch_bytes", "skip_bad")}
        reading = {name: value for name, value in reading.items() if value != ()}  # which release 0.1 would refuse
        special_tokens = self.tokenizer.special_tokens if self.tokenizer else None
        return Recipe(key, reading, special_tokens=special_tokens, edited_by_script=edited_by_script, **facts)

    def process(self, file: InputFile, segment: int, batch: Batch, dtype: np.dtype) -> BatchResult:
        records = Records(batch, file.path, self.options)
        result = BatchResult([], Notes(batch.member, batch.lines_before))

        def place(line: int) -> str:
            before = batch.lines_before
            return records.place(line, count_lines_before(file, segment, self.options) if before is None else before)

        for key in self.options.keys:
            found = records.select(key, may_stay_utf8=all(step.takes_utf8 for step in self.steps))
            lines = np.asarray(found.lines, np.uint32)
            matches_before = self.tokenizer.special_matches if self.tokenizer else 0
            docs = self._through_steps(Docs(found.texts, np.arange(len(lines)), found.fields), lines, place)
            bad = [(line, record.reason, record.detail) for line, record in found.bad]
            for drop in (drop for drop in docs.dropped if drop.is_bad):
                bad += [
                    (n, drop.reason, d) for n, d in zip(lines[drop.numbers].tolist(), drop.details or (), strict=True)
                ]
            if bad and not self.options.skip_bad:
                line, reason, detail = min(bad)
                raise UserError(f"{place(line)}: {reason}: {detail}. on_bad_record=skip leaves such records out.")
            result.notes.bad = sorted({*result.notes.bad, *((*record, records.member(record[0])) for record in bad)})
            result.sample += [text for text in docs.texts[:: max(1, len(docs) // 20)] if len(text) < 1 << 16]
            result.streams.append(_encoded(docs, found, lines, dtype, self.encoder.has_mask))
            result.notes.tallies.append(tally := _tally(docs, found, lines, bad))
            if self.tokenizer:
                ids, unknown = result.streams[-1].arrays[0], self.tokenizer.unk_id
                tally.counts.special_tokens_in_text = self.tokenizer.special_matches - matches_before
                tally.counts.unknown_tokens = 0 if unknown is None else int(np.count_nonzero(ids == unknown))
        result.line_count = records.line_count  # only now, when it needs no parsing of its own
        return result

    def advise(self, result: BatchResult) -> None:
        """Warns of what may surprise about the tokenizer on such text."""
        if self.tokenizer and (markers := self.encoder.markers) and not self.encoder.has_mask:
            sample = [text.decode() if isinstance(text, bytes) else text for text in result.sample]
            for warning in self.tokenizer.warnings(Markers(markers.before, markers.after), sample):
                log.warning("warning: %s", warning)

    def _through_steps(self, docs: Docs, lines: np.ndarray, place: Callable[[int], str]) -> Docs:
        for step in self.steps:
            given = replace(docs, texts=list(docs.texts) if step.is_own else docs.texts)
            try:
                docs = _checked(step, docs, given) if step.is_own else step(docs)
            except Exception as error:
                if len(suspects := _culprits(step, given, type(error))):
                    subject = (
                        "The document is" if len(suspects) == 1 else f"The batch of {len(suspects)} documents starts"
                    )
                    error.add_note(f"{subject} at {place(int(lines[suspects[0]]))}.")
                raise
        return docs


def _checked(step: Step, docs: Docs, given: Docs) -> Docs:
    docs = step(docs)
    if not isinstance(docs, Docs):
        raise UserError(f"A step of the script returned {docs!r:.40}. It must return the Docs, or what drop() gave.")
    docs.texts = list(docs.texts)
    if len(docs.texts) != len(docs) or not all(isinstance(text, str) for text in docs.texts):
        raise UserError("A step of the script must leave one str in docs.texts for each document. Use docs.drop().")
    before = given.texts if len(docs) == len(given) else given.only(np.isin(given.numbers, docs.numbers)).texts
    if (edited := sum(map(operator.ne, before, docs.texts))) and given.ids is not None:
        raise UserError("A step of the script changes texts that are encoded already. Put it before lm.encode.")
    docs.counts["edited_by_script"] += edited
    return docs


def _culprits(step: Step, docs: Docs, kind: type[Exception]) -> np.ndarray:
    """A step sees whole batches, so the document that fails it is found by halving."""
    while len(docs) > 1 and kind.__name__ != "BdbQuit":
        first_half = np.arange(len(docs)) < len(docs) // 2
        for half in (first_half, ~first_half):
            try:
                _checked(step, docs.only(half), docs.only(half)) if step.is_own else step(docs.only(half))
            except Exception as error:
                if type(error) is kind:
                    docs = docs.only(half)
                    break
        else:
            break
    return docs.numbers


def _encoded(docs: Docs, found: Found, lines: np.ndarray, dtype: np.dtype, has_mask: bool) -> Encoded:
    ids, lengths = docs.ids, docs.lengths
    if ids is None or lengths is None or len(lengths) != len(docs) or lengths.sum() != len(ids):
        raise UserError("After the script's steps, docs.lengths does not match the documents and docs.ids.")
    if len(docs) + sum(len(drop.numbers) for drop in docs.dropped) != len(lines):
        raise UserError("A step of the script lost documents without docs.drop().")
    if (docs.mask is not None) != has_mask or (docs.mask is not None and len(docs.mask) != len(ids)):
        raise UserError("docs.mask needs a value for each id, and an encoding step that says has_mask.")
    may_not_fit = len(ids) and not np.can_cast(ids.dtype, dtype)
    if may_not_fit and (ids.max() > np.iinfo(dtype).max or (ids.dtype.kind != "u" and ids.min() < 0)):
        raise UserError(f"The script gave ids from {ids.min()} to {ids.max()}, which {dtype} cannot hold.")
    ids = ids.view(dtype) if ids.dtype.kind in "iu" and ids.dtype.itemsize == dtype.itemsize else ids.astype(dtype)
    arrays = [ids, *([] if docs.mask is None else [docs.mask.astype(np.uint8, copy=False)])]
    hashes = np.asarray(found.hashes, np.uint64)[docs.numbers]
    is_split = docs.sequences is not None and (docs.sequences != 1).any()
    sequences = (docs.sequences, docs.sequence_lengths) if is_split else (None, None)
    return Encoded(arrays, lengths, hashes, lines[docs.numbers], *sequences)


def _tally(docs: Docs, found: Found, lines: np.ndarray, bad: list[tuple[int, str, str]]) -> Tally:
    drops = [(d.reason, lines[d.numbers].tolist(), list(d.details or ()) or None) for d in docs.dropped if not d.is_bad]
    drops += [(reason, [line], None) for line, reason, _ in bad]
    dropped: Counter[str] = Counter()
    for reason, its_lines, _ in drops:
        dropped[reason] += len(its_lines)
    noted = {name: int(count) for name, count in docs.counts.items() if count}
    counts = Counts(
        read=len(lines) + len(found.bad),
        written=len(docs),
        dropped=dict(dropped),
        tokens=0 if docs.ids is None else len(docs.ids),
        sequences=len(docs if docs.sequence_lengths is None else docs.sequence_lengths),
        text_bytes=int(found.text_bytes),
        bad_records=len(bad),
        cleaned=noted.pop("cleaned", 0),
        edited_by_script=noted.pop("edited_by_script", 0),
        surrogates_replaced=found.surrogates_replaced,
        noted=noted,
    )
    return Tally(counts, found.digest(), drops)
