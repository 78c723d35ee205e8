"""The steps that scripts are made of. Each says of itself what the manifest and `verify` need to know."""

import operator
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np

from lmprep_common import UserError
from lmprep_common.formats.megatron import Chunking
from lmprep_common.reading.docs import Docs, Drop
from lmprep_common.settings import TokenSettings
from lmprep_common.storage.manifest import Manifest, MarkerIds
from lmprep_common.text.cleaner import Cleaner
from lmprep_common.text.sentences import sentence_splitter
from lmprep_common.text.tokenizer import Tokenizer


@dataclass
class Step:
    """A function from `Docs` to `Docs`, with its description. A script's bare function becomes `Step(function)`."""

    apply: Callable[[Docs], Docs]
    is_own: bool = True  # a script's code: its results are checked, and `verify` cannot repeat it
    takes_utf8: bool = False  # if all of a job's steps do, texts may stay bytes, which saves a fifth of its time
    recipe: dict[str, Any] = field(default_factory=dict)  # fields of the manifest's `Recipe`
    libraries: Sequence[str] = ()  # those whose version can change the output
    versions: dict[str, str] = field(default_factory=dict)  # the same, for what is no package
    tracked: dict[str, str] = field(default_factory=dict)  # as in the manifest
    warnings: Callable[[Manifest], list[str]] = lambda manifest: []  # about the finished job
    # Of the step that encodes:
    markers: MarkerIds | None = None
    tokenizer: Tokenizer | None = None
    has_mask: bool = False

    def __call__(self, docs: Docs) -> Docs:
        return self.apply(docs)


NO_STEP = Step(lambda docs: docs, is_own=False, takes_utf8=True)


def clean(settings: TokenSettings) -> Step:
    """Applies the keys `ftfy` and `normalizer`."""
    return cleaning(Cleaner(settings.ftfy, settings.normalizer, settings.engine))


def cleaning(cleaner: Cleaner) -> Step:
    is_on = cleaner.use_ftfy or cleaner.normalizer

    def apply(docs: Docs) -> Docs:
        if is_on:
            before, docs.texts = docs.texts, cleaner.fix_batch(docs.texts)
            docs.counts["cleaned"] += sum(map(operator.ne, before, docs.texts))
        return docs

    recipe = {"ftfy": cleaner.use_ftfy, "normalizer": cleaner.normalizer}
    versions = {"unicode": unicodedata.unidata_version} if is_on else {}
    return Step(apply, False, True, recipe, ["ftfy"] * cleaner.use_ftfy, versions)


def each(function: Callable[..., str | Drop], *arguments: Any) -> Step:
    """Calls `function(text, fields, *arguments)` for each document. It returns the text to keep, or a `Drop`."""

    def apply(docs: Docs) -> Docs:
        results = [function(text, fields, *arguments) for text, fields in zip(docs.texts, docs.fields, strict=True)]
        if odd := [result for result in results if not isinstance(result, str | Drop)]:
            raise UserError(f"The script's function returned {odd[0]!r:.40}, not a text or Drop('a reason').")
        docs.texts = [old if isinstance(new, Drop) else new for old, new in zip(docs.texts, results, strict=True)]
        for drop in dict.fromkeys(result for result in results if isinstance(result, Drop)):
            docs = docs.drop([result == drop for result in results], drop.reason)
            results = [result for result in results if result != drop]
        return docs

    code = getattr(function, "__code__", None)
    is_unchanged = code and code.co_code == (lambda text: text).__code__.co_code and not hasattr(function, "__self__")
    return NO_STEP if is_unchanged else Step(apply)


def encode(
    tokenizer: Tokenizer,
    before: Sequence[int] = (),
    after: Sequence[int] = (),
    *,
    keep_empty: bool = False,
    sentences: bool = False,
    keep_newlines: bool = False,
    chunking: Chunking | None = None,
) -> Step:
    """Tokenizes, and puts the ids `before` and `after` around each document.

    A document without tokens is dropped, unless `keep_empty`. With `sentences`, each is a sequence of its own.
    """
    markers = MarkerIds(list(map(int, before)), list(map(int, after)))
    if unknown := [marker for marker in (*markers.before, *markers.after) if not 0 <= marker <= tokenizer.max_id]:
        raise UserError(f"The marker {unknown[0]} is not in {tokenizer.name}, whose ids end at {tokenizer.max_id}.")
    split = sentence_splitter(keep_newlines) if sentences else None
    narrow = np.dtype("<u2" if tokenizer.max_id < 1 << 16 else "<u4")

    def apply(docs: Docs) -> Docs:
        if not split:
            docs.ids, docs.lengths = tokenizer.encode_batch(docs.texts, markers.before, markers.after, narrow)
            is_empty = docs.lengths == len(markers.before) + len(markers.after)
            return _padded(docs if keep_empty else docs.drop(is_empty, "no tokens"), chunking)
        pieces = list(map(split, docs.texts))
        docs.ids, lengths = tokenizer.encode_batch(list(chain.from_iterable(pieces)), dtype=narrow)
        owners = np.repeat(np.arange(len(docs)), list(map(len, pieces)))[lengths > 0]
        docs.sequences, docs.sequence_lengths = np.bincount(owners, minlength=len(docs)), lengths[lengths > 0]
        docs.lengths = _sums(docs.sequence_lengths, docs.sequences)
        return _padded(_marked(docs.drop(docs.lengths == 0, "no tokens"), markers), chunking)

    recipe = {"sentences": sentences, "keep_newlines": keep_newlines, "chunking": chunking and chunking.describe()}
    return Step(apply, False, not sentences, recipe, ["nltk"] * sentences, markers=markers, tokenizer=tokenizer)


def encode_with(function: Callable[[str], Sequence[np.ndarray]], tokenizer: Tokenizer | None = None) -> Step:
    """A script's own encoding: `function` gives a text's sequences of ids. With none, the document is dropped."""

    def apply(docs: Docs) -> Docs:
        encoded = [function(text) or () for text in docs.texts]
        sequences = list(chain.from_iterable(encoded))
        docs.ids = np.concatenate([ids for ids in sequences if len(ids)] or [np.empty(0, np.uint8)])
        docs.sequences = np.array(list(map(len, encoded)), np.int64)
        docs.sequence_lengths = np.array(list(map(len, sequences)), np.int64)
        docs.lengths = _sums(docs.sequence_lengths, docs.sequences)
        return docs.drop(docs.sequences == 0, "no tokens")

    return Step(apply, False, recipe={"own_encoding": True}, markers=MarkerIds([], []), tokenizer=tokenizer)


def _sums(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Of each run of so many values."""
    return np.diff(np.append(0, np.cumsum(values))[np.append(0, np.cumsum(counts))])


def _marked(docs: Docs, markers: MarkerIds) -> Docs:
    """Of documents in sentences. The markers join the first and the last."""
    assert docs.ids is not None and docs.lengths is not None
    assert docs.sequences is not None and docs.sequence_lengths is not None
    ends, lasts = np.cumsum(docs.lengths), np.cumsum(docs.sequences) - 1
    places = np.repeat(np.stack([ends - docs.lengths, ends], 1), [len(markers.before), len(markers.after)], 1)
    docs.ids = np.insert(docs.ids, places.ravel(), (markers.before + markers.after) * len(docs))
    docs.lengths = docs.lengths + places.shape[1]
    docs.sequence_lengths[lasts + 1 - docs.sequences] += len(markers.before)
    docs.sequence_lengths[lasts] += len(markers.after)
    return docs


def _padded(docs: Docs, chunking: Chunking | None) -> Docs:
    if chunking:
        lengths = docs.lengths if docs.sequence_lengths is None else docs.sequence_lengths
        assert docs.ids is not None and lengths is not None
        padding = chunking.padding(lengths)
        docs.ids = np.insert(docs.ids, np.repeat(np.cumsum(lengths), padding), chunking.pad_id)
        docs.sequences = np.ones(len(docs), np.int64) if docs.sequences is None else docs.sequences
        docs.sequence_lengths = lengths + padding
        docs.lengths = _sums(docs.sequence_lengths, docs.sequences)
    return docs
