"""What becomes of a conversation that is longer than a packed row. Unlike plain text, it is never cut into pieces."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from lmprep_common import UserError
from lmprep_common.export.inputs import chat_sources
from lmprep_common.export.pack import PackingRequest
from lmprep_common.export.rows import Rows
from lmprep_common.storage.corpus import Corpus
from lmprep_common.storage.disk_array import DiskArray
from lmprep_common.storage.manifest import Recipe

TOO_LONG = "too long"
NOTHING_TO_TRAIN_ON = "nothing to train on"
TRUNCATED = "truncated"


def fit_conversations(rows: Rows, packing: PackingRequest) -> Rows:
    """Drops or truncates those that are too long. It precedes all other steps, so that they count the true tokens."""
    is_chat = chat_sources(rows.workplace.inputs)
    if packing.on_too_long == "fail" or not is_chat.any():
        return rows

    def is_too_long(block: np.ndarray) -> np.ndarray:
        return is_chat[block["source"]] & (block["length"] > packing.length)

    if packing.on_too_long == "drop":
        return rows.drop(is_too_long, TOO_LONG)

    def has_only_a_prompt_left(block: np.ndarray) -> np.ndarray:
        flags = is_too_long(block)
        for number in np.flatnonzero(flags).tolist():
            start = int(block["start"][number])
            flags[number] = not rows.corpus.full_mask.read(start, start + packing.length).any()
        return flags

    trainable = rows.drop(has_only_a_prompt_left, NOTHING_TO_TRAIN_ON)

    def truncated() -> Iterator[np.ndarray]:
        for block in trainable.blocks:
            block["length"][is_too_long(block)] = packing.length
            yield block

    return replace(trainable, blocks=truncated())


def count_truncated(chosen: DiskArray, corpus: Corpus, is_chat: np.ndarray, length: int) -> int:
    """How many of the `chosen` rows of `corpus` were truncated. It refuses a conversation that is still too long."""
    longest = 0
    truncated = 0
    for block in chosen.blocks():
        conversations = block[is_chat[block["source"]]]
        longest = max(longest, int(conversations["length"].max(initial=0)))
        full = conversations[conversations["length"] == length]
        truncated += int((corpus.sequence_lengths.take(full["first_sequence"]) > length).sum())
    if longest > length:
        raise UserError(
            f"A conversation has {longest:,} tokens, and none is split between rows. Give pack={longest}, or "
            "on_too_long=drop to leave out the longer ones, or on_too_long=truncate to keep their start."
        )
    return truncated


def with_truncation(recipe: Recipe, length: int) -> Recipe:
    """The recipe that gives a source's documents after conversations were truncated, so that `verify` agrees."""
    if recipe.chat is None or (recipe.chat.get("max_length") or length + 1) <= length:
        return recipe
    return replace(recipe, chat=recipe.chat | {"max_length": length, "on_too_long": "truncate"})
