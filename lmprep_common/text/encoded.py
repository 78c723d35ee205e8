"""The ids of many texts, in one array."""

from typing import NamedTuple

import numpy as np


class EncodedTexts(NamedTuple):
    ids: np.ndarray  # the texts' ids end to end, with their markers
    lengths: np.ndarray  # how many of those each text has, as int64


def end_to_end(ids_of_each: list[np.ndarray], before: np.ndarray, after: np.ndarray) -> EncodedTexts:
    """Joins the texts' ids, each between the markers `before` and `after`, whose dtype the result takes."""
    parts = []
    for ids in ids_of_each:
        if len(before):
            parts.append(before)
        parts.append(ids)
        if len(after):
            parts.append(after)
    joined = np.concatenate(parts or [np.empty(0)], dtype=before.dtype, casting="unsafe")
    lengths = np.fromiter(map(len, ids_of_each), np.int64, len(ids_of_each))
    return EncodedTexts(joined, lengths + len(before) + len(after))
