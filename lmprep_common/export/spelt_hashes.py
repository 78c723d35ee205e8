"""Matches conversations that were prepared under the first rules for chat, which hashed a record as it was spelt.

Where such a conversation has the tokens of another, it takes that one's hash.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from lmprep_common import UserError
from lmprep_common.export.digests import digests, without
from lmprep_common.export.merge import Merged
from lmprep_common.export.text_hashes import TextHashes
from lmprep_common.storage.row_order import sorted_rows
from lmprep_common.tokens.rows import windows
from lmprep_common.tokens.token_set import TokenSet

# The lowest bit of `key` is set for a hash of the spelling, so that a conversation's own hash sorts first.
_CONVERSATION = np.dtype([("key", "<u8"), ("hash", "<u8")])


class _Replacements(NamedTuple):
    old: np.ndarray  # sorted
    new: np.ndarray


class SpeltHashes(TextHashes):
    def __init__(self, merged: Merged, tokenizer_source: TokenSet | None) -> None:
        super().__init__(merged)
        self._merged = merged
        self._tokenizer_source = tokenizer_source

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        hashes = rows["hash"]
        if not len(self._replacements.old):
            return hashes
        old, new = self._replacements
        places = np.searchsorted(old, hashes).clip(max=len(old) - 1)
        return np.where(old[places] == hashes, new[places], hashes)

    def require_comparable(self) -> None:
        recipes = self._merged.recipes
        renderings = [_rendering(recipe.chat) for recipe in recipes if recipe.chat and not recipe.has_older_chat_rules]
        for source in self._merged.sources:
            recipe = None if source.recipe is None else recipes[source.recipe]
            if recipe is None or recipe.chat is None or not recipe.has_older_chat_rules:
                continue
            if any(rendering != _rendering(recipe.chat) for rendering in renderings):
                raise UserError(
                    f"The conversations from {source.path} were prepared by an earlier release, and with another "
                    "template, truncation or reasoning than the others. A conversation that is among both could "
                    "be trained on and validated on. Prepare them again."
                )

    @functools.cached_property
    def _replacements(self) -> _Replacements:
        corpus = self._merged.corpus
        old = [np.empty(0, np.uint64)]
        new = [np.empty(0, np.uint64)]
        leader = np.empty(0, _CONVERSATION)  # the first of the last run of equal tokens, which may go on
        blocks = sorted_rows(
            self._conversations(), corpus.documents, lambda rows: rows["key"], corpus.scratch, dtype=_CONVERSATION
        )
        for block in blocks:
            rows = np.concatenate([leader, block])
            _, firsts, runs = np.unique(rows["key"] >> 1, return_index=True, return_inverse=True)
            leading_hashes = rows["hash"][firsts[runs]]
            is_replaced = (rows["key"] & 1 == 1) & (rows["hash"] != leading_hashes)
            old.append(rows["hash"][is_replaced])
            new.append(leading_hashes[is_replaced])
            leader = rows[firsts[-1:]]
        distinct, places = np.unique(np.concatenate(old), return_index=True)
        return _Replacements(distinct, np.concatenate(new)[places])

    def _conversations(self) -> Iterator[np.ndarray]:
        """Special tokens do not count: an export may have added an EOS, and later rules may add an end of turn."""
        merged = self._merged
        recipes = [None if source.recipe is None else merged.recipes[source.recipe] for source in merged.sources]
        is_chat = np.array([bool(recipe and recipe.chat) for recipe in recipes])
        is_spelt = np.array([bool(recipe and recipe.has_older_chat_rules) for recipe in recipes])
        tokenizer = self._tokenizer_source.tokenizer if self._tokenizer_source else None
        assert tokenizer
        special_ids = [number for number, token in tokenizer.added_tokens.items() if token.special]
        for block in merged.corpus.rows():
            if not is_chat[block["source"]].any():
                continue
            for rows, ids, _ in windows([block], merged.corpus.tokens):
                found = np.empty(len(rows), _CONVERSATION)
                found["key"] = digests(*without(ids, rows["length"], np.isin(ids, special_ids))) << 1
                found["key"] |= is_spelt[rows["source"]]
                found["hash"] = rows["hash"]
                yield found[is_chat[rows["source"]]]


def _rendering(chat: dict[str, Any]) -> list[Any]:
    """The settings of a chat's recipe that decide a conversation's tokens."""
    cut_at = chat.get("max_length") if chat.get("on_too_long") == "truncate" else None
    return [chat["templates"], chat.get("reasoning", "keep"), cut_at]
