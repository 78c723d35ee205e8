"""A finished output as a sequence of documents, for Python code."""
# REMOVE: token_set.py and finding.py replace this file.

import functools
import operator
import os

import numpy as np

from lmprep_common.settings import TokenizerSettings
from lmprep_common.storage.manifest import MarkerIds
from lmprep_common.tokens.documents import Documents
from lmprep_common.tokens.finished import Stream, find_stream

_STRIDE = 1 << 10  # one document in so many has its start kept in memory


class Tokens:
    """`len()` is the number of documents, `[i]` a document's ids with its markers, and `text(i)` its text."""

    def __init__(self, stream: Stream, tokenizer: TokenizerSettings | None = None) -> None:
        self._documents = Documents(stream, tokenizer or TokenizerSettings())
        self.path, self.manifest = stream.path, stream.manifest

    def __len__(self) -> int:
        return self._documents.count

    def __getitem__(self, number: int) -> np.ndarray:
        return self._documents.stream.tokens.read(*self._span(number))

    def text(self, number: int) -> str:
        """Decoded, without its markers."""
        ids, markers = self[number].tolist(), self._documents.markers or MarkerIds([], [])
        if (table := self._documents.table) is not None:
            row = table.read(at := number % len(self), at + 1)[0]
            markers = MarkerIds([], []) if self._documents.is_chat[row["source"]] else markers
        return self._documents.decode(ids[len(markers.before) : len(ids) - len(markers.after)])

    def mask(self, number: int) -> np.ndarray | None:
        """For each of its ids, whether the loss falls on it. None if the output has no mask."""
        mask = self._documents.stream.mask
        return None if mask is None else mask.read(*self._span(number)).astype(bool)

    def starts_between(self, low: int, high: int) -> np.ndarray:
        """The offsets in this range of the tokens at which documents start."""
        table, (first, stop) = self._documents.table, np.searchsorted(self._starts, [low + 1, high]).tolist()
        starts = self._starts[first - 1 : stop]
        if table is not None:
            lengths = table.read((first - 1) * _STRIDE, min(stop * _STRIDE, len(table)))["length"]
            starts = starts[0] + np.cumsum(lengths, dtype=np.int64) - lengths
        return starts[(low <= starts) & (starts < high)]

    def _span(self, number: int) -> tuple[int, int]:
        if not -len(self) <= (number := operator.index(number)) < len(self):
            raise IndexError(f"There is no document {number} among {len(self):,}.")
        table, number = self._documents.table, number % len(self)
        if table is None:
            return int(self._starts[number]), int(self._starts[number + 1])
        lengths = table.read(number - number % _STRIDE, number + 1)["length"]
        stop = int(self._starts[number // _STRIDE] + lengths.sum(dtype=np.int64))
        return stop - int(lengths[-1]), stop

    @functools.cached_property
    def _starts(self) -> np.ndarray:
        """Without a document table to read the others from, all are kept."""
        stride, first, kept = 1 if self._documents.table is None else _STRIDE, 0, []
        for rows in self._documents.rows():
            kept.append(rows["start"][-first % stride :: stride].copy())
            first += len(rows)
        return np.concatenate([*kept, [len(self._documents.stream.tokens)]])


def open(path: str | os.PathLike[str], tokenizer: TokenizerSettings | None = None, dtype: str | None = None) -> Tokens:
    """`path` is an output's folder, a token file or a prefix. The rest is only for other tools' files."""
    return Tokens(find_stream(path, dtype), tokenizer)
