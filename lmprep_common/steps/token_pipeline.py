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
from lmprep_common.storage.manifest import Counts, MarkerIds
from lmprep_common.text.advice import warn_of_lost_text
from lmprep_common.text.tokenizer import Tokenizer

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
        self._separators = None  # if the documents' ends are checked: the ids of which one must end each
        if self.tokenizer and self.format.checks_ends(contents):
            self._separators = _separators_of(self.tokenizer, self.encoder.markers, self.format)

    def add_last_text_step(self, step: Step) -> None:
        self.steps.insert(self.steps.index(self.encoder), step)

    def contents(self) -> Contents:
        """Describes the tokens to come, for `Format.check`."""
        recipe = self.recipe(self.options.keys[0])
        tokenizer = self.tokenizer
        has_own_encoder = bool(recipe.own_encoding)
        has_later_steps = self._has_later_steps()
        return Contents(
            keys=self.options.keys,
            vocabulary=Vocabulary(tokenizer.vocab_size, tokenizer.max_id) if tokenizer else None,
            markers=self.encoder.markers,
            has_own_encoder=has_own_encoder,
            has_later_steps=has_later_steps,
            has_mask=self.has_mask,
            sentences=None if (has_own_encoder or has_later_steps) and not recipe.sentences else recipe.sentences,
            chunking=Chunking(**recipe.chunking) if recipe.chunking else None,
        )

    def _has_later_steps(self) -> bool:
        return any(step.is_user_code for step in self.steps[self.steps.index(self.encoder) :])

    def without_user_code(self) -> Self:
        rough = super().without_user_code()
        rough._separators = None  # one of those steps may add them
        return rough

    def _data_of(self, docs: Docs, dtype: np.dtype, place: Callable[[int], str]) -> KeyData:
        tokens = tokens_of(docs, dtype, self.has_mask)
        if self._separators is not None:
            self._require_separators(tokens, self._separators, place)
        if self.tokenizer and self.tokenizer.unk_id is not None:
            docs.totals.unknown_tokens = int(np.count_nonzero(tokens.values == self.tokenizer.unk_id))
        return tokens

    def _require_separators(self, tokens: KeyData, separators: list[int], place: Callable[[int], str]) -> None:
        has_ids = tokens.rows.lengths > 0
        last_ids = tokens.values[np.cumsum(tokens.rows.lengths, dtype=np.int64)[has_ids] - 1]
        lines = tokens.rows.lines[has_ids][~np.isin(last_ids, separators)]
        if len(lines):
            raise UserError(
                f"format={self.format.name} needs an EOS between documents, but the script's code leaves the one at "
                f"{place(int(lines[0]))} without. Give lm.encode the argument after=[tokenizer.eos_id], and have any "
                "code that makes or cuts ids end each document with that id."
            )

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


def _separators_of(tokenizer: Tokenizer, markers: MarkerIds, format: Format) -> list[int]:
    """Any special token shows a trainer where a document ends. A format that moves that id needs the same in all."""
    eos_id = tokenizer.facts().eos_id
    eos = markers.after[-1:] or ([] if eos_id is None else [eos_id])
    if format.starts_with_separator:
        return eos
    return eos + [token_id for token_id, token in tokenizer.added_tokens.items() if token.special]
