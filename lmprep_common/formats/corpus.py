"""Tokens with their documents: what a script's writer is given, and what it hands back."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from lmprep_common.formats.disk_array import DiskArray, OutputFile

# The document table on disk: a row a document, in the order of the tokens.
TABLE_ROW = np.dtype([("length", "<u4"), ("source", "<u4"), ("line", "<u8"), ("hash", "<u8")])
# The same in memory, with where its tokens and its sequences' lengths lie in the corpus.
ROW = np.dtype([*TABLE_ROW.descr, ("start", "<i8"), ("first_sequence", "<i8"), ("sequences", "<i8")])


@dataclass
class Corpus:
    tokens: DiskArray
    sequence_lengths: DiskArray  # a document is one sequence, unless it was split into sentences
    documents: int
    rows: Callable[[], Iterator[np.ndarray]]  # blocks of ROW
    scratch: Path = Path()  # a folder for temporary files


@dataclass
class Written:
    format: str
    files: Iterable[OutputFile]
    rows: Iterable[np.ndarray]  # the documents, in the order written
    side_files: list[OutputFile] = field(default_factory=list)  # those that hold no tokens


def placed(blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Sets `start` and `first_sequence` in blocks of ROW whose documents lie end to end."""
    tokens = sequences = 0
    for rows in blocks:
        lengths = rows["length"].astype(np.int64)
        rows["start"] = tokens + np.cumsum(lengths) - lengths
        rows["first_sequence"] = sequences + np.cumsum(rows["sequences"]) - rows["sequences"]
        tokens += int(lengths.sum())
        sequences += int(rows["sequences"].sum())
        yield rows


def slice_bounds(blocks: Iterable[np.ndarray], token_per_file: float) -> list[tuple[int, int]]:
    """The documents and tokens before each slice, and in all. A slice closes with the document that fills it."""
    bounds = [(0, 0)]
    documents = tokens = 0
    for rows in blocks:
        ends = tokens + np.cumsum(rows["length"], dtype=np.int64)
        while (last := int(np.searchsorted(ends, bounds[-1][1] + token_per_file))) < len(rows):
            bounds.append((documents + last + 1, int(ends[last])))
        documents, tokens = documents + len(rows), tokens + int(rows["length"].sum(dtype=np.int64))
    return bounds + [(documents, tokens)] * (documents > bounds[-1][0])


def with_columns(rows: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A copy in another row type. Columns that `rows` lacks are zero."""
    converted = np.zeros(len(rows), dtype)
    for name in set(dtype.names or ()) & set(rows.dtype.names or ()):
        converted[name] = rows[name]
    return converted
