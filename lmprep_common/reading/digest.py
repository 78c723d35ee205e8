"""A file's source digest, which changes when any of its texts changes or moves, wherever its batches were cut."""

from dataclasses import dataclass

import numpy as np

# The sum of a batch's text hashes, and the sum of each hash times its line in the batch. Both wrap at 64 bits.
BatchDigest = tuple[int, int]


def batch_digest(hashes: np.ndarray, lines: np.ndarray) -> BatchDigest:
    """Both arrays hold uint64."""
    return int(hashes.sum()), int((hashes * lines).sum())


@dataclass
class SourceDigest:
    """The sum of hash * (2 * line + 1) over a file's documents."""

    value: int = 0
    lines: int = 0

    def add(self, digest: BatchDigest, line_count: int) -> None:
        """Takes the file's next batch."""
        hashes, hashes_by_line = digest
        self.value = (self.value + 2 * hashes_by_line + (2 * self.lines + 1) * hashes) % 2**64
        self.lines += line_count
