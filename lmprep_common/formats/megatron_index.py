"""Writes and reads the three layouts of Megatron's .idx, which docs/formats.md gives. Indexes are streamed."""

import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

import numpy as np

from lmprep_common import UserError
from lmprep_common.formats.chunking import Chunking
from lmprep_common.storage.corpus import Corpus
from lmprep_common.storage.disk_array import Chunk, DiskArray, from_file, running_totals


class IndexLayout(StrEnum):
    """The values of the `dataset_impl` key."""

    MMAP = "mmap"
    LAZY = "lazy"
    CACHED = "cached"  # the same files as lazy
    RETMMAP = "retmmap"


_MMAP_MAGIC = b"MMIDIDX\0\0"
_LAZY_MAGIC = b"TNTIDX\0\0"
_RETRIEVAL_MAGIC = b"MMIDRET\0\0"
_VERSION = 1
_MMAP_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype, sequences, documents + 1
_LAZY_HEADER = struct.Struct("<8s6Q")  # magic, version, dtype, token bytes, sequences (twice), documents + 1
_RETRIEVAL_HEADER = struct.Struct("<9sIIBQQQ?")  # magic, version, stride, dtype, entries, chunk size, chunks, db
_DTYPES = {code: np.dtype(name) for code, name in {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}.items()}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_VALUES_AT_ONCE = 1 << 20


def mmap_index(corpus: Corpus) -> Iterator[Chunk]:
    lengths = corpus.sequence_lengths
    dtype = corpus.tokens.dtype
    yield _MMAP_HEADER.pack(_MMAP_MAGIC, _VERSION, _CODES[dtype], len(lengths), corpus.documents + 1)
    columns = corpus.index_columns
    if columns and columns.token_dtype == dtype:
        yield from (columns.sequence_lengths, columns.byte_starts, np.zeros(1, "<i8"), columns.sequence_ends)
        return
    yield from (block.astype("<i4") for block in lengths.blocks())
    yield from (starts * dtype.itemsize for starts in running_totals(lengths.blocks()))
    yield from _bounds(rows["sequences"] for rows in corpus.rows())


def lazy_index(corpus: Corpus) -> Iterator[Chunk]:
    lengths = corpus.sequence_lengths
    dtype = corpus.tokens.dtype
    count = len(lengths)
    yield _LAZY_HEADER.pack(_LAZY_MAGIC, _VERSION, _CODES[dtype], dtype.itemsize, count, count, corpus.documents + 1)
    yield from _counting(count + 1)
    yield from _bounds(lengths.blocks())
    yield from (block.astype("<i8") for block in lengths.blocks())
    yield from _bounds(rows["sequences"] for rows in corpus.rows())


def retrieval_index(corpus: Corpus, chunking: Chunking) -> Iterator[Chunk]:
    """The index of a corpus whose sequences were padded by `chunking`. Each sequence is one entry."""
    lengths = corpus.sequence_lengths
    dtype = corpus.tokens.dtype

    def chunk_counts() -> Iterator[np.ndarray]:
        for block in lengths.blocks():
            yield (block - chunking.continuation - chunking.size) // chunking.stride + 1

    total = sum(int(counts.sum(dtype=np.int64)) for counts in chunk_counts())
    yield _RETRIEVAL_HEADER.pack(
        _RETRIEVAL_MAGIC,
        _VERSION,
        chunking.stride,
        _CODES[dtype],
        len(lengths),
        chunking.size,
        total,
        chunking.retrieval_db,
    )
    yield from ((block - chunking.continuation).astype("<i4") for block in lengths.blocks())
    yield from (starts * dtype.itemsize for starts in running_totals(lengths.blocks()))
    yield from running_totals(chunk_counts())
    for entry_starts, counts in zip(running_totals(lengths.blocks()), chunk_counts(), strict=True):
        ends = np.cumsum(counts, dtype=np.int64)
        for chunks in _counting(int(ends[-1])):
            entries = np.searchsorted(ends, chunks, "right")
            place_in_entry = chunks - ends[entries] + counts[entries]
            yield (entry_starts[entries] + place_in_entry * chunking.stride) * dtype.itemsize


def _counting(stop: int) -> Iterator[np.ndarray]:
    """The numbers from 0 up to `stop`, in blocks."""
    for start in range(0, stop, _VALUES_AT_ONCE):
        yield np.arange(start, min(start + _VALUES_AT_ONCE, stop), dtype="<i8")


def _bounds(lengths: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """A zero, and then the total after each length."""
    yield np.zeros(1, "<i8")
    yield from running_totals(lengths, inclusive=True)


@dataclass(kw_only=True)
class Index:
    """An opened .idx."""

    layout: IndexLayout  # cached cannot be told from lazy
    version: int
    dtype: np.dtype
    sequence_lengths: DiskArray  # as stored, so that they add up to the tokens
    document_bounds: DiskArray  # in sequences; retmmap stores none, so each entry counts as a document
    sequence_starts: DiskArray  # as the index states them: in tokens, times `start_unit`
    start_unit: int


@dataclass(kw_only=True)
class Pair(Index):
    """An opened .idx with the tokens of its .bin."""

    tokens: DiskArray


def read_pair(prefix: str) -> Pair:
    """Opens `{prefix}.idx` and `{prefix}.bin`, and checks what can be checked without reading the whole index."""
    path = Path(f"{prefix}.idx")
    index = _read_index(path)
    count = len(index.sequence_lengths)
    bounds = index.document_bounds
    covers_all = len(bounds) > 0 and bounds.read(0, 1)[0] == 0 and _last(bounds) == count
    if index.version != _VERSION or not covers_all:
        raise UserError(f"{path} has an unknown version, or its documents do not cover its sequences.")
    tokens = from_file(Path(f"{prefix}.bin"), index.dtype)
    indexed = 0
    if count:
        indexed = _last(index.sequence_starts) // index.start_unit + _last(index.sequence_lengths)
    if indexed != len(tokens):
        raise UserError(f"{prefix}.bin has {len(tokens):,} tokens, but {path} describes {indexed:,}.")
    return Pair(tokens=tokens, **vars(index))


def _last(array: DiskArray) -> int:
    return int(array.read(len(array) - 1, len(array))[0])


class _Sections:
    """Opens the arrays that follow one another in a file."""

    def __init__(self, path: Path, offset: int) -> None:
        self._path = path
        self._offset = offset

    def take(self, dtype: str, count: int) -> DiskArray:
        array = from_file(self._path, dtype, self._offset, count)
        self._offset += array.dtype.itemsize * count
        return array


def _read_index(path: Path) -> Index:
    with path.open("rb") as file:
        head = file.read(64)
    try:
        if head.startswith(_MMAP_MAGIC):
            return _read_mmap_index(path, head)
        if head.startswith(_LAZY_MAGIC):
            return _read_lazy_index(path, head)
        if head.startswith(_RETRIEVAL_MAGIC):
            return _read_retrieval_index(path, head)
    except (struct.error, KeyError):
        raise UserError(f"{path} has a damaged header, or a dtype that is not an integer.") from None
    raise UserError(f"{path} is not a Megatron index.")


def _read_mmap_index(path: Path, head: bytes) -> Index:
    _, version, code, count, bound_count = _MMAP_HEADER.unpack_from(head)
    sections = _Sections(path, _MMAP_HEADER.size)
    lengths = sections.take("<i4", count)
    starts = sections.take("<i8", count)
    bounds = sections.take("<i8", bound_count)
    return Index(
        layout=IndexLayout.MMAP,
        version=version,
        dtype=_DTYPES[code],
        sequence_lengths=lengths,
        document_bounds=bounds,
        sequence_starts=starts,
        start_unit=_DTYPES[code].itemsize,
    )


def _read_lazy_index(path: Path, head: bytes) -> Index:
    _, version, code, _, count, _, bound_count = _LAZY_HEADER.unpack_from(head)
    sections = _Sections(path, _LAZY_HEADER.size)
    sections.take("<i8", count + 1)  # the numbers from 0 to count
    starts = sections.take("<i8", count)
    sections.take("<i8", 1)  # where the last sequence ends
    lengths = sections.take("<i8", count)
    bounds = sections.take("<i8", bound_count)
    return Index(
        layout=IndexLayout.LAZY,
        version=version,
        dtype=_DTYPES[code],
        sequence_lengths=lengths,
        document_bounds=bounds,
        sequence_starts=starts,
        start_unit=1,
    )


def _read_retrieval_index(path: Path, head: bytes) -> Index:
    _, version, _, code, count, chunk_size, chunks, is_db = _RETRIEVAL_HEADER.unpack_from(head)
    sections = _Sections(path, _RETRIEVAL_HEADER.size)
    sizes = sections.take("<i4", count)
    starts = sections.take("<i8", count)
    sections.take("<i8", count + chunks)  # the chunks' tables are not needed, but must be there
    continuation = np.int64(chunk_size if is_db else 0)
    return Index(
        layout=IndexLayout.RETMMAP,
        version=version,
        dtype=_DTYPES[code],
        sequence_lengths=DiskArray("<i8", [count], lambda _, start, stop: sizes.read(start, stop) + continuation),
        document_bounds=DiskArray("<i8", [count + 1], lambda _, start, stop: np.arange(start, stop)),
        sequence_starts=starts,
        start_unit=_DTYPES[code].itemsize,
    )
