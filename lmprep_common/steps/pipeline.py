"""A job's source and steps, and the way of one batch through them."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from itertools import takewhile
from typing import Self

import numpy as np

from lmprep_common import UserError
from lmprep_common.reading.batches import Batch, RawTexts
from lmprep_common.reading.docs import Docs
from lmprep_common.reading.records import ParsedBatch
from lmprep_common.steps.absent_fields import describe_absent_fields
from lmprep_common.steps.encoded_batch import (
    BadRecordNote,
    BatchMeta,
    EncodedBatch,
    KeyData,
    bad_lines_of,
    counts_of,
)
from lmprep_common.steps.guard import run_step
from lmprep_common.steps.source import Reading
from lmprep_common.steps.step import Step
from lmprep_common.storage.manifest import Counts, HashOf, Manifest, Recipe
from lmprep_common.text.tokenizer import Tokenizer

_SAMPLE_TEXTS = 20


class Pipeline(ABC):
    """The steps are `Step`s or a script's bare functions. A subclass says what is stored of the documents they keep."""

    tokenizer: Tokenizer | None = None
    has_mask = False
    hash_of = HashOf.TEXT
    _to_prose: Callable[[str], str] | None = None

    def __init__(self, reading: Reading, steps: Sequence[Callable[[Docs], Docs]]) -> None:
        self.inputs = reading.inputs
        self.options = reading.options
        self.steps = [step if isinstance(step, Step) else Step(apply=step) for step in steps]

    # Before any work.

    @property
    def is_decontaminating(self) -> bool:
        return self.recipe(self.options.keys[0]).decontaminated is not None

    def add_last_text_step(self, step: Step) -> None:
        """Adds a step that sees the texts as they are stored or encoded."""
        self.steps.append(step)

    def check_inputs(self) -> None:
        """Lets the steps refuse the inputs, up to the first of the script's own, which may add fields."""
        for step in takewhile(lambda step: not step.is_user_code, self.steps):
            step.check_inputs(self.inputs)

    def without_user_code(self) -> Self:
        """Returns a copy that lacks the script's steps."""
        rough = copy.copy(self)
        rough.steps = [step for step in self.steps if not step.is_user_code]
        return rough

    def recipe(self, key: str, counts: Counts | None = None) -> Recipe:
        """Says how the texts at `key` are treated. Only a finished job's `counts` tell what the script's steps did."""
        counts = counts or Counts()
        recipe = Recipe(
            key=key,
            reading=self.options.stored(),
            special_tokens=self.tokenizer.special_tokens if self.tokenizer else None,
            edited_by_script=counts.edited_by_script > 0,
            own_encoding=counts.ids_edited_by_script > 0,
        )
        for step in self.steps:
            step.fill_recipe(recipe)
        return recipe

    # In a worker.

    def encode(self, batch: Batch, dtype: np.dtype) -> EncodedBatch:
        """Takes a batch through all steps, once for each key. Its values come out as `dtype`."""
        parsed = ParsedBatch(batch, self.options)
        meta = BatchMeta(member=batch.member, lines_before=batch.lines_before)
        keys = []
        bad_notes = set()  # a record that is bad for several keys is listed once
        sample: RawTexts = []
        for key in self.options.keys:
            docs = parsed.select(key, as_utf8=all(step.takes_utf8 for step in self.steps))
            docs.to_prose = self._to_prose
            for step in self.steps:
                docs = run_step(step, docs, parsed.place)
            bad = bad_lines_of(docs)
            if bad and not self.options.skip_bad:
                first = min(bad)
                raise UserError(
                    f"{parsed.place(first.line)}: {first.reason}: {first.detail}. "
                    "on_bad_record=skip leaves such records out."
                )
            for record in bad:
                bad_notes.add(BadRecordNote(record.line, record.reason, record.detail, parsed.member(record.line)))
            keys.append(self._data_of(docs, dtype, parsed.place))
            meta.keys.append(counts_of(docs, bad))
            sample = sample or docs.raw_texts[:: max(1, len(docs) // _SAMPLE_TEXTS)]
        meta.bad = sorted(bad_notes)
        # Only now is the number of lines known without a parsing of its own.
        return EncodedBatch(keys=keys, meta=meta, line_count=parsed.line_count, sample=sample)

    @abstractmethod
    def _data_of(self, docs: Docs, dtype: np.dtype, place: Callable[[int], str]) -> KeyData:
        """Returns what is stored of documents that have been through all steps. `place` words one of their lines."""

    def advise(self, batch: EncodedBatch) -> None:  # noqa: B027  # optional
        """Warns of what the job's first batch shows."""

    # On the results.

    def check_counts(self, counts: Counts, share_done: float) -> None:
        """Lets each step stop the job. `counts` cover `share_done` of the whole job, from 0 to 1."""
        for step in self.steps:
            step.check_counts(counts, share_done)

    def explain_no_tokens(self, metas: Iterable[BatchMeta]) -> str:
        """Returns sentences to add to the message of a job that gave no tokens, or none."""
        return describe_absent_fields(key.fields for meta in metas for key in meta.keys)

    def warn_about(self, manifest: Manifest) -> None:
        """Lets each step warn of what may surprise in the finished output."""
        for step in self.steps:
            step.warn_about(manifest)
