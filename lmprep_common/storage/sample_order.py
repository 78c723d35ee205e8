"""The order in which a training run sees its samples. It needs no torch, so that the tools can retrace a step."""

import numpy as np

from lmprep_common.storage.row_order import scramble

_ROUNDS = 8


def permuted(positions: np.ndarray, samples: int, seed: int, epoch: int) -> np.ndarray:
    """The samples that stand at these positions of an epoch. The whole order is never held in memory.

    A Feistel network permutes the numbers below a power of four. One that lands past the samples goes through again.
    """
    half_bits = np.uint64(max(3, -(-samples.bit_length() // 2)))
    half_mask = (np.uint64(1) << half_bits) - np.uint64(1)
    values = positions.astype(np.uint64)
    pending = np.arange(len(positions))
    while len(pending):
        left = values[pending] >> half_bits
        right = values[pending] & half_mask
        for number in range(_ROUNDS):
            mixed = left ^ (scramble(right, int(seed), int(epoch), number) & half_mask)
            left = right
            right = mixed
        values[pending] = left << half_bits | right
        pending = pending[values[pending] >= samples]
    return values
