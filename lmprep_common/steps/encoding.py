"""The steps that turn texts into ids."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from lmprep_common import UserError
from lmprep_common.formats.chunking import Chunking
from lmprep_common.reading.docs import Docs
from lmprep_common.steps.special_tokens import count_spelled_tokens, refuse_if_often_spelled
from lmprep_common.steps.step import EncodeStep
from lmprep_common.storage.manifest import MarkerIds, Recipe
from lmprep_common.text.sentences import sentence_splitter
from lmprep_common.text.tokenizer import Tokenizer

_NO_TOKENS = "no tokens"


def encode(
    tokenizer: Tokenizer,
    before: Sequence[int] | None = None,
    after: Sequence[int] = (),
    *,
    keep_empty: bool = False,
    sentences: bool = False,
    keep_newlines: bool = False,
    chunking: Chunking | None = None,
) -> EncodeStep:
    """Tokenizes, and puts the ids `before` and `after` around each document.

    Without `before`, the key `add_bos_token` decides. A document without tokens is dropped, unless `keep_empty`.
    With `sentences`, each sentence is a sequence of its own. With `chunking`, each sequence is padded.
    """
    markers = _checked_markers(tokenizer, before, after)
    # Under special_tokens=match a text may bring its own BOS. A script that gives `before` gets just what it asks for.
    is_bos_single = before is None and len(markers.before) == 1 and tokenizer.special_tokens == "match"
    split = sentence_splitter(keep_newlines, tokenizer.use_fast_paths) if sentences else None

    def apply(docs: Docs) -> Docs:
        count_spelled_tokens(docs, tokenizer)
        if split:
            docs = _encode_sentences(docs, tokenizer, markers, split)
        else:
            docs = _encode_documents(docs, tokenizer, markers, keep_empty)
        if is_bos_single:
            _remove_second_bos(docs, markers)
        if chunking:
            _pad(docs, chunking)
        return docs

    def fill_recipe(recipe: Recipe) -> None:
        recipe.sentences = sentences
        recipe.keep_newlines = keep_newlines
        recipe.chunking = chunking.describe() if chunking else None
        recipe.is_bos_single = is_bos_single

    step = EncodeStep(
        apply=apply,
        takes_utf8=not sentences,
        applies=["add_bos_token"],
        fill_recipe=fill_recipe,
        libraries=["nltk"] if sentences else [],
        markers=markers,
        tokenizer=tokenizer,
    )
    if tokenizer.special_tokens == "auto":
        step.check_counts = refuse_if_often_spelled
    return step


def encode_with(
    function: Callable[[str], Sequence[np.ndarray]], tokenizer: Tokenizer | None = None, *, is_separated: bool = False
) -> EncodeStep:
    """Encodes with a script's own `function`, which gives a text's sequences of ids, or none to drop the document.

    `is_separated` says that it parts documents in a way of its own, so that no format asks for an EOS.
    """

    def apply(docs: Docs) -> Docs:
        if tokenizer:
            count_spelled_tokens(docs, tokenizer)
        by_document = [function(text) or () for text in docs.texts]
        sequences = list(chain.from_iterable(by_document))
        filled = [ids for ids in sequences if len(ids)]  # an empty list would turn all ids into floats
        docs.ids = np.concatenate(filled) if filled else np.empty(0, np.uint8)
        docs.sequences = np.array(list(map(len, by_document)), np.int64)
        docs.sequence_lengths = np.array(list(map(len, sequences)), np.int64)
        docs.lengths = _sums_of_runs(docs.sequence_lengths, docs.sequences)
        return docs.drop(docs.sequences == 0, _NO_TOKENS)

    def fill_recipe(recipe: Recipe) -> None:
        recipe.own_encoding = True

    step = EncodeStep(
        apply=apply,
        fill_recipe=fill_recipe,
        markers=MarkerIds(before=[], after=[]),
        tokenizer=tokenizer,
        is_separated=is_separated,
    )
    if tokenizer and tokenizer.special_tokens == "auto":
        step.check_counts = refuse_if_often_spelled
    return step


def _checked_markers(tokenizer: Tokenizer, before: Sequence[int] | None, after: Sequence[int]) -> MarkerIds:
    if before is None:
        before = tokenizer.start_ids
    elif tokenizer.add_bos_token and not len(before):
        raise UserError("add_bos_token=true would do nothing, as the script gives lm.encode `before`. Leave that out.")
    markers = MarkerIds(before=list(map(int, before)), after=list(map(int, after)))
    for marker in markers.before + markers.after:
        if not 0 <= marker <= tokenizer.max_id:
            raise UserError(f"The marker {marker} is not in {tokenizer.name}, whose ids end at {tokenizer.max_id}.")
    return markers


def _narrowest_dtype(tokenizer: Tokenizer) -> np.dtype:
    return np.dtype("<u2" if tokenizer.max_id < 2**16 else "<u4")


def _encode_documents(docs: Docs, tokenizer: Tokenizer, markers: MarkerIds, keep_empty: bool) -> Docs:
    dtype = _narrowest_dtype(tokenizer)
    docs.ids, docs.lengths = tokenizer.encode_batch(docs.raw_texts, markers.before, markers.after, dtype)
    if keep_empty:
        return docs
    return docs.drop(docs.lengths == len(markers.before) + len(markers.after), _NO_TOKENS)


def _encode_sentences(docs: Docs, tokenizer: Tokenizer, markers: MarkerIds, split: Callable[[str], list[str]]) -> Docs:
    by_document = list(map(split, docs.texts))
    sentences = list(chain.from_iterable(by_document))
    docs.ids, lengths = tokenizer.encode_batch(sentences, dtype=_narrowest_dtype(tokenizer))
    document_of_sentence = np.repeat(np.arange(len(docs)), list(map(len, by_document)))
    has_tokens = lengths > 0
    docs.sequences = np.bincount(document_of_sentence[has_tokens], minlength=len(docs))
    docs.sequence_lengths = lengths[has_tokens]
    docs.lengths = _sums_of_runs(docs.sequence_lengths, docs.sequences)
    docs = docs.drop(docs.lengths == 0, _NO_TOKENS)
    _add_markers(docs, markers)
    return docs


class _Sequences(NamedTuple):
    """The arrays of encoded documents, in one shape whether or not the documents were split."""

    ids: np.ndarray
    counts: np.ndarray  # for each document
    lengths: np.ndarray  # for each sequence

    @classmethod
    def of(cls, docs: Docs) -> "_Sequences":
        assert docs.ids is not None and docs.lengths is not None
        if docs.sequences is None or docs.sequence_lengths is None:
            return cls(docs.ids, np.ones(len(docs), np.int64), docs.lengths)
        return cls(docs.ids, docs.sequences, docs.sequence_lengths)

    @property
    def firsts(self) -> np.ndarray:
        """The number of each document's first sequence."""
        return np.cumsum(self.counts) - self.counts

    @property
    def starts(self) -> np.ndarray:
        """Where each sequence starts in `ids`."""
        return np.cumsum(self.lengths) - self.lengths

    def store_in(self, docs: Docs) -> None:
        docs.ids = self.ids
        docs.sequences = self.counts
        docs.sequence_lengths = self.lengths
        docs.lengths = _sums_of_runs(self.lengths, self.counts)


def _add_markers(docs: Docs, markers: MarkerIds) -> None:
    """The markers join each document's first sequence and its last."""
    old = _Sequences.of(docs)
    firsts = old.firsts
    lasts = firsts + old.counts - 1
    starts = old.starts
    bounds = np.stack([starts[firsts], starts[lasts] + old.lengths[lasts]], axis=1)
    places = np.repeat(bounds, [len(markers.before), len(markers.after)], axis=1)
    ids = np.insert(old.ids, places.ravel(), (markers.before + markers.after) * len(docs))
    lengths = old.lengths.copy()
    lengths[firsts] += len(markers.before)
    lengths[lasts] += len(markers.after)
    _Sequences(ids, old.counts, lengths).store_in(docs)


def _remove_second_bos(docs: Docs, markers: MarkerIds) -> None:
    """Takes the BOS that was added out of the documents whose text starts with one."""
    old = _Sequences.of(docs)
    has_text = _sums_of_runs(old.lengths, old.counts) > len(markers.before) + len(markers.after)
    firsts = old.firsts[has_text]
    starts = old.starts
    doubled = firsts[old.ids[starts[firsts] + 1] == markers.before[0]]
    if len(doubled):
        lengths = old.lengths.copy()
        lengths[doubled] -= 1
        _Sequences(np.delete(old.ids, starts[doubled]), old.counts, lengths).store_in(docs)


def _pad(docs: Docs, chunking: Chunking) -> None:
    old = _Sequences.of(docs)
    padding = chunking.padding(old.lengths)
    ids = np.insert(old.ids, np.repeat(np.cumsum(old.lengths), padding), chunking.pad_id)
    _Sequences(ids, old.counts, old.lengths + padding).store_in(docs)


def _sums_of_runs(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Cuts `values` into runs of the lengths `counts`, and returns each run's sum."""
    running_sums = np.append(0, np.cumsum(values))
    bounds = np.append(0, np.cumsum(counts))
    return np.diff(running_sums[bounds])
