"""Decides by which runs of words each evaluation item is known, and indexes those."""

import functools
import gc
import hashlib
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from lmprep_common.decontamination.files import Evaluation, Item, ItemOptions, read_evaluation
from lmprep_common.decontamination.items import question_of, wordings_of
from lmprep_common.decontamination.ngrams import NgramIndex, Opening
from lmprep_common.decontamination.words import count_words
from lmprep_common.reading.files import InputFile
from lmprep_common.storage.manifest import Decontamination
from lmprep_common.text.cleaner import Cleaner

_SHORT_ITEMS_LISTED = 100
_CHARACTERS_FOR_A_WORD = 8


class EvaluationIndex(NamedTuple):
    ngrams: NgramIndex
    places: list[str]  # by the numbers that `ngrams.matches` gives
    facts: Decontamination
    digests: dict[str, str]  # by the files' names


@functools.lru_cache(1)  # the points of a sweep mostly share it
def index_of(files: tuple[InputFile, ...], options: ItemOptions, min_words: int, use_ftfy: bool) -> EvaluationIndex:
    """With `use_ftfy`, the items are repaired as the documents are."""
    # The items are millions of small objects without cycles, and looking for cycles takes a third of the time.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        return _index(read_evaluation(files, options), options, min_words, use_ftfy)
    finally:
        if was_collecting:
            gc.enable()


def _index(evaluation: Evaluation, options: ItemOptions, min_words: int, use_ftfy: bool) -> EvaluationIndex:
    items = evaluation.items
    cleaner = Cleaner(use_ftfy, None)
    min_words = min(min_words, options.ngram)
    openings = _openings_of(items, cleaner, min_words, options.ngram) if options.as_published else []
    sources = items + evaluation.surroundings
    ngrams = NgramIndex(cleaner.fix_batch([source.text for source in sources]), options.ngram, openings)

    can_match = ngrams.has_runs[: len(items)].copy()
    can_match[[opening.item for opening in openings]] = True
    too_short = np.flatnonzero(~can_match).tolist()
    facts = Decontamination(
        ngram=options.ngram,
        items=len(items),
        too_short=len(too_short),
        digest=_digest_of(item.text for item in items),
        rule=_rule_of(evaluation, openings),
        min_words=min_words if options.as_published else None,
        short_places=[items[number].place for number in too_short[:_SHORT_ITEMS_LISTED]],
    )
    return EvaluationIndex(ngrams, [source.place for source in sources], facts, evaluation.digests)


def _openings_of(items: list[Item], cleaner: Cleaner, min_words: int, ngram: int) -> list[Opening]:
    """What the items' runs of `ngram` words would miss. A question of that many words needs nothing more."""
    questions = cleaner.fix_batch([question_of(item.value) for item in items])
    lengths = _count_words_up_to(questions, ngram)
    is_whole = (lengths >= min_words) & (lengths < ngram)
    openings = [Opening(questions[number], number) for number in np.flatnonzero(is_whole).tolist()]

    # A shorter question is known only with what follows it. Labels do not count towards `min_words`.
    owners = []
    wordings = []
    for number in np.flatnonzero(lengths < min_words).tolist():
        for wording in wordings_of(items[number].value):
            owners.append(number)
            wordings.append(wording)
    plain_lengths = count_words(cleaner.fix_batch([wording.plain for wording in wordings]))
    texts = []
    owners_of_texts = []
    for number, wording, length in zip(owners, wordings, plain_lengths.tolist(), strict=True):
        if length >= min_words:
            for text in (wording.plain, *wording.marked):
                texts.append(text)
                owners_of_texts.append(number)
    openings += map(Opening, cleaner.fix_batch(texts), owners_of_texts)
    return list(dict.fromkeys(openings))


def _count_words_up_to(texts: list[str], most: int) -> np.ndarray:
    """The start of a long text mostly shows that it has `most` words, which spares reading the rest."""
    start_length = most * _CHARACTERS_FOR_A_WORD
    counts = count_words([text[:start_length] for text in texts])
    unsure = [number for number in np.flatnonzero(counts < most).tolist() if len(texts[number]) > start_length]
    counts[unsure] = count_words([texts[number] for number in unsure])
    return np.minimum(counts, most)


def _rule_of(evaluation: Evaluation, openings: list[Opening]) -> str:
    """A digest of all that is matched besides runs in the records' strings. It is empty if there is nothing."""
    texts = [opening.text for opening in openings]
    if evaluation.is_regrouped:
        texts += [item.text for item in evaluation.items]
    return _digest_of(texts) if texts else ""


def _digest_of(texts: Iterable[str]) -> str:
    encoded = sorted(text.encode(errors="surrogatepass") for text in texts)  # bytes sort and join faster than text
    return hashlib.sha256(b"\0".join(encoded)).hexdigest()
