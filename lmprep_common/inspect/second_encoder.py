"""Tokenizes one text by a manifest's recipe, with the reference libraries.

It shares no code with `steps/encoding.py` on purpose: a fault there must not be repeated by the check for it.
"""

from typing import NamedTuple

import numpy as np

from lmprep_common.chat.step import chat_from_recipe
from lmprep_common.formats.chunking import Chunking
from lmprep_common.reading.docs import Docs
from lmprep_common.storage.manifest import Recipe
from lmprep_common.text.cleaner import Cleaner
from lmprep_common.text.sentences import sentence_splitter
from lmprep_common.tokens.token_set import TokenSet


class Encoded(NamedTuple):
    """One document. Plain text has a mask of ones."""

    ids: list[int]
    mask: list[int]


class SecondEncoder:
    """Tells whether a document of `token_set` is what a recipe makes of a text."""

    def __init__(self, token_set: TokenSet, recipe: Recipe) -> None:
        tokenizer = token_set.open_tokenizer(recipe.special_tokens)
        markers = token_set.info.markers
        as_encoded = token_set.markers_with_eos_last
        assert tokenizer and markers and as_encoded
        self._tokenizer = tokenizer
        self._markers = markers
        self._single_bos = as_encoded.before if recipe.is_bos_single else []
        self._cleaner = Cleaner(recipe.ftfy, recipe.normalizer, "reference")
        self._split = sentence_splitter(recipe.keep_newlines, use_fast_path=False) if recipe.sentences else None
        self._chunking = Chunking(**recipe.chunking) if recipe.chunking else None
        self._chat = chat_from_recipe(tokenizer, **recipe.chat) if recipe.chat else None

    def gives(self, text: str, stored: Encoded) -> bool:
        text = self._cleaner.fix(text)
        if self._chat:
            return self._is_conversation(self._chat(Docs.of([text])), stored)
        return all(stored.mask) and stored.ids == self._ids_of(text)

    def _is_conversation(self, docs: Docs, stored: Encoded) -> bool:
        """Compares ids and mask. An export may have put an untrained separator after the conversation."""
        if docs.ids is None or docs.mask is None or not len(docs):
            return False
        ids = docs.ids.tolist()
        mask = docs.mask.astype(int).tolist()
        separator = self._markers.after[-1:]
        return stored in [(ids, mask), (ids + separator, mask + [0] * len(separator))]

    def _ids_of(self, text: str) -> list[int]:
        sentences = self._split(text) if self._split else [text]
        encoded = [self._tokenizer.encode(sentence).tolist() for sentence in sentences]
        sequences = [ids for ids in encoded if ids] or [[]]
        before = self._markers.before
        if self._single_bos and sequences[0][:1] == self._single_bos:  # the text spells its own BOS
            before = before[:-1]
        sequences[0] = before + sequences[0]
        sequences[-1] = sequences[-1] + self._markers.after
        joined = []
        for ids in sequences:
            if self._chunking:
                joined += self._chunking.pad(np.array(ids)).tolist()
            else:
                joined += ids
        return joined
