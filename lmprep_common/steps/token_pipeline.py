"""The pipeline of a job that encodes its documents."""

from collections.abc import Callable, Sequence
from typing import Self

import numpy as np

from lmprep_common import UserError
from lmprep_common.formats.chunking import Chunking
from lmprep_common.formats.contents import Contents, Vocabulary
from lmprep_common.formats.format import Format
from lmprep_common.reading.docs import Docs
from lmprep_common.steps.encoded_batch import EncodedBatch, KeyData, tokens_of
from lmprep_common.steps.pipeline import Pipeline
from lmprep_common.steps.source import Reading
from lmprep_common.steps.step import EncodeStep, Step
from lmprep_common.steps.unknown_tokens import refuse_if_often_unknown
from lmprep_common.storage.manifest import Counts
from lmprep_common.text.advice import warn_of_lost_text

_LONGEST_SAMPLE_TEXT = 1 << 16


class TokenPipeline(Pipeline):
    """Exactly one of the steps encodes, and the ids are stored. `format` checks that it can hold them."""

    max_unknown_share = 1.0  # a larger share of unknown tokens stops the job

    def __init__(self, reading: Reading, steps: Sequence[Callable[[Docs], Docs]], format: Format) -> None:
        super().__init__(reading, steps)
        encoders = [step for step in self.steps if isinstance(step, EncodeStep)]
        if len(encoders) != 1:
            raise UserError(f"A job needs exactly one step that encodes, such as lm.encode, but has {len(encoders)}.")
        self.encoder = encoders[0]
        self.tokenizer = self.encoder.tokenizer
        self.has_mask = self.encoder.has_mask
        self.hash_of = self.encoder.hash_of
        self._to_prose = self.encoder.to_prose
        if not self.tokenizer and not format.is_text:
            raise UserError(f"Give lm.encode_with the tokenizer, whose size decides the dtype of {format.name}.")
        contents = self.contents()
        self.format = format.check(contents)
        rule = self.format.separator_rule
        is_settled = rule is None or rule.is_settled_by(contents) or self.encoder.is_separated
        self._separator_rule = None if is_settled else rule  # for the documents of each batch

    def add_last_text_step(self, step: Step) -> None:
        self.steps.insert(self.steps.index(self.encoder), step)

    def contents(self) -> Contents:
        """Describes the tokens to come, for `Format.check`."""
        recipe = self.recipe(self.options.keys[0])
        tokenizer = self.tokenizer
        later_steps = self.steps[self.steps.index(self.encoder) :]
        has_script_ids = bool(recipe.own_encoding) or any(step.is_user_code for step in later_steps)
        return Contents(
            keys=self.options.keys,
            vocabulary=Vocabulary(tokenizer.vocab_size, tokenizer.max_id) if tokenizer else None,
            markers=self.encoder.markers,
            has_script_ids=has_script_ids,
            has_script_texts=any(step.is_user_code for step in self.steps),
            has_mask=self.has_mask,
            sentences=None if has_script_ids and not recipe.sentences else recipe.sentences,
            chunking=Chunking(**recipe.chunking) if recipe.chunking else None,
        )

    def without_user_code(self) -> Self:
        rough = super().without_user_code()
        rough._separator_rule = None  # one of those steps may add the separators
        return rough

    def _data_of(self, docs: Docs, dtype: np.dtype, place: Callable[[int], str]) -> KeyData:
        tokens = tokens_of(docs, dtype, self.has_mask)
        if self._separator_rule and self.tokenizer:
            rows = tokens.rows
            self._separator_rule.check_documents(
                tokens.values,
                rows.lengths,
                self.encoder.markers,
                self.tokenizer,
                lambda number: place(int(rows.lines[number])),
            )
        if self.tokenizer and self.tokenizer.unk_id is not None:
            docs.totals.unknown_tokens = int(np.count_nonzero(tokens.values == self.tokenizer.unk_id))
        return tokens

    def check_counts(self, counts: Counts, share_done: float) -> None:
        super().check_counts(counts, share_done)
        refuse_if_often_unknown(counts, share_done, self.max_unknown_share)

    def advise(self, batch: EncodedBatch) -> None:
        """Warns if the tokenizer loses some of the texts in `batch`."""
        if not self.tokenizer or self.has_mask:
            return
        sample = []
        for text in batch.sample:
            if len(text) < _LONGEST_SAMPLE_TEXT:
                sample.append(text.decode() if isinstance(text, bytes) else text)
        warn_of_lost_text(self.tokenizer, sample)
