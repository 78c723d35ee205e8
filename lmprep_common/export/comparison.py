"""How an export tells that two of its documents are the same. No other file looks at what a hash was taken of.

A document's `hash` never changes, whatever it was taken of. So it alone picks the validation documents and orders a
mix's draw, and documents with one hash fall to one split. But equal tokens may have several hashes: after cleaning,
by a tokenizer that normalizes, or in sources of different kinds. Duplicates, and copies of validation documents, are
then found by their tokens. That would always be right, but one task has to read them all.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from lmprep_common import UserError
from lmprep_common.export.digests import digests_of_rows
from lmprep_common.export.inputs import ExportInput, tokenizer_source
from lmprep_common.export.lossless import is_lossless
from lmprep_common.storage.corpus import Corpus
from lmprep_common.storage.manifest import HashOf, Recipe

Digest = Callable[[np.ndarray, Corpus], np.ndarray]  # reads the tokens of a block of ROW, and gives a uint64 for each


class _Source(NamedTuple):
    path: str
    hash_of: HashOf
    recipe: Recipe | None


class Comparison:
    """Says by what the documents of these inputs are compared. Where it gives no `Digest`, their hashes suffice."""

    def __init__(self, inputs: Sequence[ExportInput]) -> None:
        self._inputs = inputs
        self._sources = []
        for each in inputs:
            for source in each.token_set.info.sources:
                recipe = None if source.recipe is None else each.token_set.recipes[source.recipe]
                self._sources.append(_Source(source.path, source.hash_of, recipe))
        self._kinds = {source.hash_of for source in self._sources}

    @functools.cached_property
    def needs_tokens(self) -> bool:
        """Whether equal hashes and equal tokens may fail to go together."""
        if self._kinds != {HashOf.TEXT}:
            return True
        recipes = [source.recipe for source in self._sources if source.recipe]
        if not all(_is_plain(recipe, like=recipes[0]) for recipe in recipes):
            return True
        known = tokenizer_source(self._inputs)
        return known is None or not is_lossless(known.saved_tokenizer)

    def for_duplicates(self) -> Digest | None:
        """Duplicates have the same tokens and the same loss mask."""
        if not self.needs_tokens:
            return None
        return functools.partial(digests_of_rows, with_mask=True)

    def for_copies_of_validation(self) -> Digest | None:
        """What finds the copies of a validation document that do not share its hash. Their masks do not count."""
        if not self.needs_tokens:
            return None
        if self._kinds in ({HashOf.TEXT}, {HashOf.CONVERSATION}):
            return digests_of_rows  # a copy with other markers has the same hash
        self._require_one_rendering()
        return functools.partial(digests_of_rows, ignored_ids=self._special_ids())

    def _special_ids(self) -> list[int]:
        """Another tool or an export may have added an EOS, and the older rules for chat could lack an end of turn."""
        ids: set[int] = set()
        for each in self._inputs:
            markers = each.token_set.info.markers
            if markers:
                ids.update(markers.before, markers.after)
        known = tokenizer_source(self._inputs)
        if known and known.tokenizer:
            ids.update(number for number, token in known.tokenizer.added_tokens.items() if token.special)
        return sorted(ids)

    def _require_one_rendering(self) -> None:
        """Refuses inputs in which one conversation could have both another hash and other tokens."""
        renderings = [_rendering(source) for source in self._sources if source.hash_of is HashOf.CONVERSATION]
        for source in self._sources:
            if source.hash_of is HashOf.SPELLING and any(each != _rendering(source) for each in renderings):
                raise UserError(
                    f"The conversations from {source.path} were prepared by an earlier release, and with another "
                    "template, truncation or reasoning than the others. A conversation that is among both could "
                    "be trained on and validated on. Prepare them again."
                )


def _is_plain(recipe: Recipe, like: Recipe) -> bool:
    """Whether texts went unchanged to the tokenizer, set as in `like`. A field not named here counts as an edit."""
    plain = Recipe(
        key=recipe.key,
        reading=recipe.reading,
        decontaminated=recipe.decontaminated,
        inherited_decontamination=recipe.inherited_decontamination,
        own_encoding=False,
        special_tokens=like.special_tokens,
        keep_newlines=like.keep_newlines,
    )
    return recipe == plain


def _rendering(source: _Source) -> list[Any]:
    """The settings that decide the tokens of a source's conversations."""
    assert source.recipe and source.recipe.chat
    chat = source.recipe.chat
    cut_at = chat.get("max_length") if chat.get("on_too_long") == "truncate" else None
    return [chat["templates"], chat.get("reasoning", "keep"), cut_at]
