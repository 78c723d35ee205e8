"""Tokens with their documents: what a script's writer is given, and what it hands back."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field
from itertools import pairwise
from pathlib import Path

import numpy as np

from lmprep_common.storage.disk_array import DiskArray, OutputFile, concatenate

# The document table on disk: a row a document, in the order of the tokens.
TABLE_ROW = np.dtype([("length", "<u4"), ("source", "<u4"), ("line", "<u8"), ("hash", "<u8")])
# The same in memory, with where its tokens and its sequences' lengths lie in the corpus, and which repeat it is.
ROW = np.dtype([*TABLE_ROW.descr, ("start", "<i8"), ("first_sequence", "<i8"), ("sequences", "<u4"), ("copy", "<u4")])
# The table of dropped documents. `cause` counts in the manifest's list of causes.
DROPPED_ROW = np.dtype([("source", "<u4"), ("line", "<u8"), ("cause", "<u4")])
SPAN = np.dtype([("start", "<i8"), ("length", "<u4")])  # of tokens to copy
# The tables of a packed output. A piece has a `start` among the documents laid end to end, and a `place` in the files.
PLACE_ROW = np.dtype([("start", "<i8"), ("place", "<i8"), ("length", "<u4")])
PIECE_ROW = np.dtype([("row", "<u8"), *PLACE_ROW.descr])


@dataclass
class Corpus:
    tokens: DiskArray
    sequence_lengths: DiskArray  # a document is one sequence, unless it was split into sentences
    documents: int
    rows: Callable[[], Iterator[np.ndarray]]  # blocks of ROW
    scratch: Path = Path()  # a folder for temporary files
    _: KW_ONLY
    mask: DiskArray | None = None  # a byte for each token: 1 where the loss falls
    key: str = "text"  # the JSON key that the text came from
    split: str = ""  # train or val, if there are both


@dataclass(kw_only=True)
class JobCorpus(Corpus):
    """The encoded documents of one key, in input order."""

    # The corpus of some inputs, by their numbers, in the order given.
    of_inputs: Callable[[Sequence[int]], "JobCorpus"]
    # The same for each member of an archive that is a file of documents itself, with its name.
    by_member: Callable[[], Iterator[tuple[str, "JobCorpus"]]]
    input_count: int = 0

    def by_input(self) -> Iterator["JobCorpus"]:
        return (self.of_inputs([number]) for number in range(self.input_count))


@dataclass
class Written:
    format: str
    files: Iterable[OutputFile]
    rows: Iterable[np.ndarray]  # the documents, in the order written
    side_files: list[OutputFile] = field(default_factory=list)  # those that hold no tokens
    masks: list[OutputFile] = field(default_factory=list)


def joined_corpora(parts: Sequence[Corpus]) -> Corpus:
    """If any has a mask, the others are trained on throughout."""
    if len(parts) == 1:
        return parts[0]
    masks = [constant(1, len(part.tokens)) if part.mask is None else part.mask for part in parts]
    return Corpus(
        concatenate([part.tokens for part in parts]),
        concatenate([part.sequence_lengths for part in parts]),
        sum(part.documents for part in parts),
        lambda: placed(rows for part in parts for rows in part.rows()),
        parts[0].scratch,
        mask=concatenate(masks) if any(part.mask is not None for part in parts) else None,
    )


def constant(value: int, count: int) -> DiskArray:
    dtype = np.min_scalar_type(value)
    return DiskArray(dtype, [count], lambda _, start, stop: np.full(stop - start, value, dtype))


def placed(blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Sets `start` and `first_sequence` in blocks of ROW whose documents lie end to end."""
    tokens = sequences = 0
    for rows in blocks:
        lengths = rows["length"].astype(np.int64)
        rows["start"] = tokens + np.cumsum(lengths) - lengths
        rows["first_sequence"] = sequences + np.cumsum(rows["sequences"], dtype=np.int64) - rows["sequences"]
        tokens += int(lengths.sum())
        sequences += int(rows["sequences"].sum(dtype=np.int64))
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


def regrouped(blocks: Iterable[np.ndarray], bounds: Sequence[int]) -> Iterator[Iterator[np.ndarray]]:
    """The rows between each two of `bounds`, which start at 0. Each group must be used up before the next."""
    source, rest = iter(blocks), np.empty(0, ROW)

    def group(count: int) -> Iterator[np.ndarray]:
        nonlocal rest
        while count:
            rest = rest if len(rest) else next(source)
            taken, rest = rest[:count], rest[count:]
            count -= len(taken)
            yield taken

    return (group(stop - first) for first, stop in pairwise(bounds))


def with_columns(rows: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A copy in another row type. Columns that `rows` lacks are zero."""
    converted = np.zeros(len(rows), dtype)
    for name in set(dtype.names or ()) & set(rows.dtype.names or ()):
        converted[name] = rows[name]
    return converted
