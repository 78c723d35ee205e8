"""Where the samples of a `TokenDataset` lie: windows over the tokens, or packed rows."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from lmprep_common import UserError
from lmprep_common.storage.disk_array import concatenate
from lmprep_common.tokens.packed import PackedRows
from lmprep_common.tokens.token_set import TokenSet

_ONE_START = np.zeros(1, np.int64)


class SampleSpan(NamedTuple):
    """The offsets of a sample in `Samples.tokens`."""

    start: int
    stop: int
    document_starts: np.ndarray  # counted from `start`, which is one of them


class Samples(ABC):
    """The stored tokens and masks of several token sets, end to end."""

    count: int
    pad_id = 0

    def __init__(self, token_sets: list[TokenSet]) -> None:
        tokens = [token_set.stored_tokens for token_set in token_sets]
        self.tokens = tokens[0] if len(tokens) == 1 else concatenate(tokens)
        self.mask = concatenate([token_set.stored_mask for token_set in token_sets])
        self._offsets = list(accumulate(map(len, tokens), initial=0))

    @abstractmethod
    def span(self, index: int) -> SampleSpan: ...


class Rows(Samples):
    """Each sample is one row of a packed output."""

    def __init__(self, token_sets: list[TokenSet], tables: list[PackedRows]) -> None:
        super().__init__(token_sets)
        self._tables = tables
        self._first_rows = list(accumulate((table.packing.rows for table in tables), initial=0))
        self.count = self._first_rows[-1]
        self.pad_id = tables[0].packing.pad_id

    def span(self, index: int) -> SampleSpan:
        number = bisect_right(self._first_rows, index) - 1
        pieces = self._tables[number].pieces_in(index - self._first_rows[number])
        places = pieces["place"]
        start = self._offsets[number] + int(places[0])
        return SampleSpan(start, start + int(pieces["length"].sum()), places - places[0])


class Windows(Samples):
    """Each sample is `length` + 1 tokens, and shares its last one with the next."""

    def __init__(self, token_sets: list[TokenSet], length: int, finds_documents: bool) -> None:
        super().__init__(token_sets)
        self._length = length
        self.count = (len(self.tokens) - 1) // length
        self._starts = []
        if finds_documents:
            for token_set in token_sets:
                if not token_set.lists_documents:
                    raise UserError(
                        f"The documents of {token_set.path} are not known. Name a whole output, or export it."
                    )
                self._starts.append(token_set.starts)  # which reads its table now, and not in each forked worker

    def span(self, index: int) -> SampleSpan:
        start = index * self._length
        stop = start + self._length + 1
        if not self._starts:
            return SampleSpan(start, stop, _ONE_START)
        found = [_ONE_START]
        first_set = bisect_right(self._offsets, start) - 1
        last_set = bisect_right(self._offsets, stop - 1) - 1
        for number in range(first_set, last_set + 1):
            offset = self._offsets[number]
            starts = self._starts[number].between(max(0, start - offset), stop - offset)
            found.append(starts + offset - start)
        return SampleSpan(start, stop, np.concatenate(found))
