"""A job's source and steps, and the way of one batch through them."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from lmprep_common import UserError
from lmprep_common.formats.chunking import Chunking
from lmprep_common.formats.contents import Contents, Vocabulary
from lmprep_common.formats.documents import DocumentFiles
from lmprep_common.formats.format import Format
from lmprep_common.reading.batches import Batch, RawTexts
from lmprep_common.reading.docs import Docs
from lmprep_common.reading.records import ParsedBatch
from lmprep_common.settings import RunSettings
from lmprep_common.steps.absent_fields import describe_absent_fields
from lmprep_common.steps.encoded_batch import (
    BadRecordNote,
    BatchMeta,
    EncodedBatch,
    bad_lines_of,
    counts_of,
    tokens_of,
)
from lmprep_common.steps.encoding import store_records
from lmprep_common.steps.guard import run_step
from lmprep_common.steps.source import Reading
from lmprep_common.steps.step import EncodeStep, Step
from lmprep_common.steps.where import WhereSettings, WhereStep, conditions_of
from lmprep_common.storage.manifest import Counts, Manifest, Recipe
from lmprep_common.text.advice import warn_of_lost_text

_SAMPLE_TEXTS = 20
_LONGEST_SAMPLE_TEXT = 1 << 16


class Pipeline:
    """The steps are `Step`s or a script's bare functions. Exactly one encodes, unless `format` holds records."""

    def __init__(self, reading: Reading, steps: Sequence[Callable[[Docs], Docs]], format: Format | None = None) -> None:
        self.inputs = reading.inputs
        self.options = reading.options
        self.steps = [step if isinstance(step, Step) else Step(apply=step, is_user_code=True) for step in steps]
        if isinstance(format, DocumentFiles):
            if self._encoders():
                raise UserError(f"format={format.name} holds no tokens. Take the step that encodes out of the job.")
            self.steps.append(store_records(format))
        encoders = self._encoders()
        if len(encoders) != 1:
            raise UserError(f"A job needs exactly one step that encodes, such as lm.encode, but has {len(encoders)}.")
        self.encoder = encoders[0]
        self.tokenizer = self.encoder.tokenizer

    # Before any work.

    @property
    def is_decontaminating(self) -> bool:
        return self.recipe(self.options.keys[0]).decontaminated is not None

    def with_step_before_encoder(self, step: Step) -> "Pipeline":
        steps = list(self.steps)
        steps.insert(steps.index(self.encoder), step)
        return Pipeline(Reading(self.inputs, self.options), steps)

    def check_settings(self, settings: RunSettings) -> None:
        """Refuses a condition that no step would apply."""
        conditions = conditions_of(settings) if isinstance(settings, WhereSettings) else []
        if conditions and not any(isinstance(step, WhereStep) for step in self.steps):
            raise UserError(f"{conditions[0]} would do nothing. Put lm.where(settings) among the script's steps.")

    def contents(self) -> Contents:
        """Describes the tokens to come, for `Format.check`."""
        recipe = self.recipe(self.options.keys[0])
        tokenizer = self.tokenizer
        return Contents(
            keys=self.options.keys,
            vocabulary=Vocabulary(tokenizer.vocab_size, tokenizer.max_id) if tokenizer else None,
            markers=self.encoder.markers,
            has_own_encoding=bool(recipe.own_encoding),
            has_mask=self.encoder.has_mask,
            sentences=None if recipe.own_encoding and not recipe.sentences else recipe.sentences,
            chunking=Chunking(**recipe.chunking) if recipe.chunking else None,
        )

    def recipe(self, key: str, edited_by_script: bool = False) -> Recipe:
        """Says how the texts at `key` become tokens. Only the finished job knows whether the script edited any."""
        after_encoder = self.steps[self.steps.index(self.encoder) :]
        recipe = Recipe(
            key=key,
            reading=self.options.stored(),
            special_tokens=self.tokenizer.special_tokens if self.tokenizer else None,
            edited_by_script=edited_by_script,
            own_encoding=any(step.is_user_code for step in after_encoder),
        )
        for step in self.steps:
            step.fill_recipe(recipe)
        return recipe

    # In a worker.

    def encode(self, batch: Batch, dtype: np.dtype) -> EncodedBatch:
        """Takes a batch through all steps, once for each key. The ids come out as `dtype`."""
        parsed = ParsedBatch(batch, self.options)
        meta = BatchMeta(member=batch.member, lines_before=batch.lines_before)
        keys = []
        bad_notes = set()  # a record that is bad for several keys is listed once
        sample: RawTexts = []
        for key in self.options.keys:
            docs = parsed.select(key, as_utf8=all(step.takes_utf8 for step in self.steps))
            docs.to_prose = self.encoder.to_prose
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
            tokens = tokens_of(docs, dtype, self.encoder.has_mask)
            account = counts_of(docs, bad)
            if self.tokenizer and self.tokenizer.unk_id is not None:
                account.counts.unknown_tokens = int(np.count_nonzero(tokens.ids == self.tokenizer.unk_id))
            keys.append(tokens)
            meta.keys.append(account)
            sample = sample or docs.raw_texts[:: max(1, len(docs) // _SAMPLE_TEXTS)]
        meta.bad = sorted(bad_notes)
        # Only now is the number of lines known without a parsing of its own.
        return EncodedBatch(keys=keys, meta=meta, line_count=parsed.line_count, sample=sample)

    def advise(self, batch: EncodedBatch) -> None:
        """Warns if the tokenizer loses some of the texts in `batch`."""
        if not self.tokenizer or self.encoder.has_mask:
            return
        sample = []
        for text in batch.sample:
            if len(text) < _LONGEST_SAMPLE_TEXT:
                sample.append(text.decode() if isinstance(text, bytes) else text)
        warn_of_lost_text(self.tokenizer, sample)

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

    def _encoders(self) -> list[EncodeStep]:
        return [step for step in self.steps if isinstance(step, EncodeStep)]
