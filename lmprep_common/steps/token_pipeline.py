"""The pipeline of a job that encodes its documents."""

from collections.abc import Callable, Sequence

import numpy as np

from lmprep_common import UserError
from lmprep_common.formats.chunking import Chunking
from lmprep_common.formats.contents import Contents, Vocabulary
from lmprep_common.reading.docs import Docs
from lmprep_common.steps.encoded_batch import EncodedBatch, KeyData, tokens_of
from lmprep_common.steps.pipeline import Pipeline
from lmprep_common.steps.source import Reading
from lmprep_common.steps.step import EncodeStep, Step
from lmprep_common.storage.manifest import Recipe
from lmprep_common.text.advice import warn_of_lost_text

_LONGEST_SAMPLE_TEXT = 1 << 16


class TokenPipeline(Pipeline):
    """Exactly one of the steps encodes, and the ids are stored."""

    def __init__(self, reading: Reading, steps: Sequence[Callable[[Docs], Docs]]) -> None:
        super().__init__(reading, steps)
        encoders = [step for step in self.steps if isinstance(step, EncodeStep)]
        if len(encoders) != 1:
            raise UserError(f"A job needs exactly one step that encodes, such as lm.encode, but has {len(encoders)}.")
        self.encoder = encoders[0]
        self.tokenizer = self.encoder.tokenizer
        self.has_mask = self.encoder.has_mask
        self.hash_of = self.encoder.hash_of
        self._to_prose = self.encoder.to_prose

    def add_last_text_step(self, step: Step) -> None:
        self.steps.insert(self.steps.index(self.encoder), step)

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
        recipe = super().recipe(key, edited_by_script)
        recipe.special_tokens = self.tokenizer.special_tokens if self.tokenizer else None
        if any(step.is_user_code for step in self.steps[self.steps.index(self.encoder) :]):
            recipe.own_encoding = True
        return recipe

    def _data_of(self, docs: Docs, dtype: np.dtype, place: Callable[[int], str]) -> KeyData:
        tokens = tokens_of(docs, dtype, self.has_mask)
        if self.tokenizer and self.tokenizer.unk_id is not None:
            docs.totals.unknown_tokens = int(np.count_nonzero(tokens.values == self.tokenizer.unk_id))
        return tokens

    def advise(self, batch: EncodedBatch) -> None:
        """Warns if the tokenizer loses some of the texts in `batch`."""
        if not self.tokenizer or self.has_mask:
            return
        sample = []
        for text in batch.sample:
            if len(text) < _LONGEST_SAMPLE_TEXT:
                sample.append(text.decode() if isinstance(text, bytes) else text)
        warn_of_lost_text(self.tokenizer, sample)
