"""The hash by which an export knows a document's text, for holding it out and for finding its duplicates."""

import numpy as np

from lmprep_common.export.merge import Merged


class TextHashes:
    """Called with a block of ROW, it gives the hash of each document: the one in its input's document table."""

    def __init__(self, merged: Merged) -> None:
        # Whether documents have the same hash just if they have the same tokens. If not, the tokens are compared.
        self.stands_for_tokens = _all_went_one_plain_way(merged)

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        return rows["hash"]

    def require_comparable(self) -> None:
        """May refuse inputs in which one document could have two hashes and two sets of tokens."""


def _all_went_one_plain_way(merged: Merged) -> bool:
    """Whether every hash is that of the very text that was tokenized, and all were tokenized alike."""
    recipes = merged.recipes
    if any(source.recipe is None for source in merged.sources):  # another tool's documents have a hash of their ids
        return False
    if any(recipe.ftfy or recipe.normalizer or recipe.edited_by_script or recipe.chat for recipe in recipes):
        return False
    ways = {repr(vars(recipe) | {"key": "", "reading": {}}) for recipe in recipes}
    return len(ways) == 1 and recipes[0].own_encoding is False
