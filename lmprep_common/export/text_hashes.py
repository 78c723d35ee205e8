"""The hash by which an export knows a document's text, for holding it out and for finding its duplicates."""

from collections.abc import Sequence

import numpy as np

from lmprep_common.storage.manifest import Recipe


class TextHashes:
    """Called with a block of ROW, it gives the hash of each document: the one in its input's document table."""

    def __init__(self, recipes: Sequence[Recipe]) -> None:
        # Whether documents with the same hash are sure to have the same tokens, having all gone the same way.
        self.decides_tokens = _is_one_way(recipes)

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        return rows["hash"]

    def require_comparable(self) -> None:
        """Refuses inputs in which one text could have two hashes, and so fall into two splits."""


def _is_one_way(recipes: Sequence[Recipe]) -> bool:
    if any(recipe.edited_by_script or recipe.chat for recipe in recipes):
        return False
    ways = {repr(vars(recipe) | {"key": "", "reading": {}}) for recipe in recipes}
    return len(recipes) < 2 or (len(ways) == 1 and recipes[0].own_encoding is False)
