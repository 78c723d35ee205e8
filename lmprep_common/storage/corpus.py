"""Tokens with their documents: what a format is given to write, and what it hands back."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field
from itertools import accumulate, chain, pairwise
from pathlib import Path
from typing import NamedTuple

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


@dataclass(kw_only=True)
class Inputs:
    """The input files that a corpus's documents came from, in whose order they still are."""

    count: int
    select: Callable[[Sequence[int]], "Corpus"]  # the documents of some inputs, by their numbers, in the order given
    # The documents of each input with its name; of an archive, those of each member that is a file of documents.
    members: Callable[[], Iterator[tuple[str, "Corpus"]]]


class Slice(NamedTuple):
    """Whole documents that follow one another in a corpus."""

    documents: int
    tokens: DiskArray
    mask: DiskArray | None


class IndexColumns(NamedTuple):
    """What an index says of a corpus, as little-endian bytes that any rank can make, so that all share the writing."""

    token_dtype: np.dtype
    sequence_lengths: DiskArray  # an int32 for each sequence
    byte_starts: DiskArray  # an int64 for each sequence: where it starts among the tokens, in bytes
    sequence_ends: DiskArray  # an int64 for each document: how many sequences there are up to its end


@dataclass
class Corpus:
    """Encoded documents, laid end to end. The tokens stay on disk, and are read only if somebody asks for them."""

    tokens: DiskArray
    sequence_lengths: DiskArray  # a document is one sequence, unless it was split into sentences
    documents: int
    rows: Callable[[], Iterator[np.ndarray]]  # gives blocks of ROW
    scratch: Path = Path()  # a folder for temporary files
    _: KW_ONLY
    mask: DiskArray | None = None  # a byte for each token: 1 where the loss falls
    key: str = "text"  # the JSON key that the text came from
    split: str = ""  # train or val, if there are both
    row_length: int | None = None  # if each "document" is a packed row, whose sequences are the documents in it
    inputs: Inputs | None = None  # without them, the whole corpus counts as one input
    index_columns: IndexColumns | None = None  # only of a large corpus, if any rank can make them

    @property
    def folder(self) -> str:
        """What starts the names of its files: "train/" or "val/" for a split, and otherwise nothing."""
        return f"{self.split}/" if self.split else ""

    @property
    def has_sentences(self) -> bool:
        return len(self.sequence_lengths) > self.documents

    @property
    def full_mask(self) -> DiskArray:
        """The loss mask, also of plain text, which is trained on throughout."""
        return constant(1, len(self.tokens)) if self.mask is None else self.mask

    @property
    def input_count(self) -> int:
        return self.inputs.count if self.inputs else 1

    def of_inputs(self, numbers: Sequence[int]) -> "Corpus":
        """The documents of some inputs, in the order given."""
        return self.inputs.select(numbers) if self.inputs else self

    def by_input(self) -> Iterator["Corpus"]:
        """The documents of each input in turn."""
        return (self.of_inputs([number]) for number in range(self.input_count))

    def by_member(self) -> Iterator[tuple[str, "Corpus"]]:
        """The name and documents of each input; of an archive, those of each member that is a file of documents."""
        return self.inputs.members() if self.inputs else iter([(self.key, self)])

    def slices(self, token_per_file: float) -> list[Slice]:
        """Cuts the corpus after each document that brings a slice to `token_per_file` tokens."""
        slices = []
        for start, stop in pairwise(_slice_bounds(self.rows(), token_per_file)):
            tokens = self.tokens.part(start.tokens, stop.tokens)
            mask = None if self.mask is None else self.mask.part(start.tokens, stop.tokens)
            slices.append(Slice(stop.documents - start.documents, tokens, mask))
        return slices

    def rows_by_slice(self, slices: Sequence[Slice]) -> Iterator[Iterator[np.ndarray]]:
        """The blocks of ROW of each slice. Those of one must be used up before those of the next are begun."""
        bounds = list(accumulate((piece.documents for piece in slices), initial=0))
        return regrouped(self.rows(), bounds)


class WatchedRows:
    """A corpus's `rows`. It remembers what it gave, to tell whether a format hands just that back as its order.

    The format cannot be asked: a script's subclass may shuffle the corpus, and then have its base class write that.
    """

    def __init__(self, corpus: Corpus) -> None:
        self._rows = corpus.rows
        self.latest: Iterator[np.ndarray] | None = None

    def __call__(self) -> Iterator[np.ndarray]:
        self.latest = self._rows()
        return self.latest


@dataclass
class AssembledFile(OutputFile):
    """A file that is more than a copy of tokens, but that any rank can write.

    Its `chunks` must be what its format's `assemble` makes of `arrays`.
    """

    arrays: dict[str, DiskArray]


@dataclass
class Written:
    """The files that a format makes of a corpus."""

    format: str
    files: Iterable[OutputFile]
    rows: Iterable[np.ndarray]  # the documents, in the order written
    side_files: list[OutputFile] = field(default_factory=list)  # those that hold no tokens
    masks: list[OutputFile] = field(default_factory=list)


def joined_corpora(parts: Sequence[Corpus]) -> Corpus:
    """The parts, end to end. If any has a mask, the others are trained on throughout."""
    if len(parts) == 1:
        return parts[0]
    mask = None
    if any(part.mask is not None for part in parts):
        mask = concatenate([part.full_mask for part in parts])
    return Corpus(
        tokens=concatenate([part.tokens for part in parts]),
        sequence_lengths=concatenate([part.sequence_lengths for part in parts]),
        documents=sum(part.documents for part in parts),
        rows=lambda: with_offsets(chain.from_iterable(part.rows() for part in parts)),
        scratch=parts[0].scratch,
        mask=mask,
    )


def constant(value: int, count: int) -> DiskArray:
    """An array that holds one value `count` times, and takes no room."""
    dtype = np.min_scalar_type(value)
    return DiskArray(dtype, [count], lambda _, start, stop: np.full(stop - start, value, dtype))


def with_offsets(blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Sets `start` and `first_sequence` in blocks of ROW whose documents lie end to end."""
    tokens = 0
    sequences = 0
    for rows in blocks:
        token_bounds = _bounds_from(tokens, rows["length"])
        sequence_bounds = _bounds_from(sequences, rows["sequences"])
        rows["start"] = token_bounds[:-1]
        rows["first_sequence"] = sequence_bounds[:-1]
        tokens = int(token_bounds[-1])
        sequences = int(sequence_bounds[-1])
        yield rows


def _bounds_from(first: int, sizes: np.ndarray) -> np.ndarray:
    """Where each of these sizes starts, if they are laid end to end from `first`, and where the last one ends."""
    bounds = np.empty(len(sizes) + 1, np.int64)
    bounds[0] = first
    bounds[1:] = sizes
    return np.cumsum(bounds, out=bounds)


class _Position(NamedTuple):
    """How much of a corpus lies before a point."""

    documents: int
    tokens: int


def _slice_bounds(blocks: Iterable[np.ndarray], token_per_file: float) -> list[_Position]:
    """Where each slice starts, and where the last one ends."""
    bounds = [_Position(0, 0)]
    documents = 0
    tokens = 0
    for rows in blocks:
        ends = tokens + np.cumsum(rows["length"], dtype=np.int64)
        while (last := int(np.searchsorted(ends, bounds[-1].tokens + token_per_file))) < len(rows):
            bounds.append(_Position(documents + last + 1, int(ends[last])))
        documents += len(rows)
        tokens += int(rows["length"].sum(dtype=np.int64))
    if documents > bounds[-1].documents:
        bounds.append(_Position(documents, tokens))
    return bounds


def regrouped(blocks: Iterable[np.ndarray], bounds: Sequence[int]) -> Iterator[Iterator[np.ndarray]]:
    """The rows between each two of `bounds`, which start at 0. Each group must be used up before the next."""
    source = iter(blocks)
    rest = np.empty(0, ROW)

    def group(count: int) -> Iterator[np.ndarray]:
        nonlocal rest
        while count:
            if not len(rest):
                rest = next(source)
            taken = rest[:count]
            rest = rest[count:]
            count -= len(taken)
            yield taken

    return (group(stop - first) for first, stop in pairwise(bounds))


def with_columns(rows: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A copy of `rows` in another row type. Columns that `rows` lacks are zero."""
    converted = np.zeros(len(rows), dtype)
    for name in set(dtype.names or ()) & set(rows.dtype.names or ()):
        converted[name] = rows[name]
    return converted
