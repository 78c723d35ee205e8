"""The order in which a training run sees its samples. It needs no torch, so that the tools can retrace a step."""

import numpy as np

from lmprep_common.storage.row_order import scramble

_ROUNDS = 8


def permuted(positions: np.ndarray, samples: int, seed: int, epoch: int) -> np.ndarray:
    """A Feistel network permutes a power of four. A value that lands past the samples goes through again."""
    half = np.uint64(max(3, -(-samples.bit_length() // 2)))
    mask = (np.uint64(1) << half) - np.uint64(1)
    values, pending = positions.astype(np.uint64), np.arange(len(positions))
    while len(pending):
        left, right = values[pending] >> half, values[pending] & mask
        for number in range(_ROUNDS):
            left, right = right, left ^ (scramble(right, int(seed), int(epoch), number) & mask)
        values[pending] = left << half | right
        pending = pending[values[pending] >= samples]
    return values
