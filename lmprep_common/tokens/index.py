"""What Megatron's .idx files say about a token set's documents."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from lmprep_common import UserError
from lmprep_common.formats.megatron_index import IndexLayout, Pair
from lmprep_common.storage.disk_array import DiskArray, concatenate, running_totals
from lmprep_common.tokens.rows import ROWS_AT_ONCE, new_rows


class MegatronIndex:
    """The indexes of any number of .bin and .idx pairs, taken in order."""

    def __init__(self, paths: list[Path], pairs: list[Pair]) -> None:
        self._paths = paths
        self.pairs = pairs
        self.layouts = {pair.layout for pair in self.pairs}

    @property
    def is_retrieval(self) -> bool:
        """Whether any pair is retmmap, which pads its sequences and does not group them into documents."""
        return IndexLayout.RETMMAP in self.layouts

    def document_count(self) -> int:
        return sum(len(pair.document_bounds) - 1 for pair in self.pairs)

    def sequence_lengths(self) -> DiskArray:
        return concatenate([pair.sequence_lengths for pair in self.pairs], "<i4")

    def sequence_counts(self) -> DiskArray:
        """How many sequences each document has."""
        bounds = [pair.document_bounds for pair in self.pairs]

        def read(number: int, start: int, stop: int) -> np.ndarray:
            return np.diff(bounds[number].read(start, stop + 1))

        return DiskArray("<i8", [len(each) - 1 for each in bounds], read)

    def rows(self) -> Iterator[np.ndarray]:
        """Blocks of ROW whose offsets are not set yet. Each pair is a source."""
        for source, pair in enumerate(self.pairs):
            count = len(pair.document_bounds) - 1
            for first in range(0, count, ROWS_AT_ONCE):
                bounds = pair.document_bounds.read(first, min(first + ROWS_AT_ONCE, count) + 1)
                sequences = np.diff(bounds)
                if bounds[0] < 0 or (sequences < 0).any() or bounds[-1] > len(pair.sequence_lengths):
                    raise UserError(f"The index {self._paths[source]} is damaged: its documents are out of order.")
                sequence_lengths = pair.sequence_lengths.read(int(bounds[0]), int(bounds[-1]))
                totals = np.cumsum(np.append(0, sequence_lengths), dtype=np.int64)
                lengths = np.diff(totals[bounds - bounds[0]])
                yield new_rows(lengths, sequences=sequences, source=source, first_line=first + 1)

    def problems(self) -> list[str]:
        """Reads each index through, and gives a clause for each one that contradicts itself."""
        problems = []
        for path, pair in zip(self._paths, self.pairs, strict=True):
            problem = _sequence_problem(pair) or _document_problem(pair)
            if problem:
                problems.append(f"{path} {problem}")
        return problems


def _sequence_problem(pair: Pair) -> str | None:
    first = 0
    for starts in running_totals(pair.sequence_lengths.blocks()):
        stop = first + len(starts)
        if (pair.sequence_lengths.read(first, stop) < 0).any():
            return "has a negative length"
        if not np.array_equal(starts * pair.start_unit, pair.sequence_starts.read(first, stop)):
            return "has offsets that do not follow from its lengths"
        first = stop
    return None


def _document_problem(pair: Pair) -> str | None:
    last = 0
    for bounds in pair.document_bounds.blocks():
        if (np.diff(bounds, prepend=last) < 0).any():
            return "has documents that are out of order"
        last = int(bounds[-1])
    return None
