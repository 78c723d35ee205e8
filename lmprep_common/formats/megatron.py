"""Megatron's and NeMo's .bin and .idx pairs. docs/formats.md gives the layouts. Indexes are streamed."""

import struct
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from lmprep_common import UserError
from lmprep_common.formats.corpus import Corpus
from lmprep_common.formats.disk_array import Chunk, DiskArray, OutputFile, from_file, running_totals

_MMAP, _LAZY, _RETRIEVAL = b"MMIDIDX\0\0", b"TNTIDX\0\0", b"MMIDRET\0\0"
_MMAP_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype, sequences, documents + 1
_LAZY_HEADER = struct.Struct("<8s6Q")  # magic, version, dtype, token bytes, sequences (twice), documents + 1
_RETRIEVAL_HEADER = struct.Struct("<9sIIBQQQ?")  # magic, version, stride, dtype, entries, chunk size, chunks, db
_DTYPES = {code: np.dtype(name) for code, name in {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}.items()}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_STEP = 1 << 20


def dtype_for(vocab_size: int, max_id: int, layout: str = "mmap") -> np.dtype:
    is_narrow = vocab_size < 65500 and max_id < 65536 and layout not in ("lazy", "cached")
    return np.dtype("<u2" if is_narrow else "<i4")


@dataclass(frozen=True)
class Chunking:
    """How retmmap pads a sequence and cuts it into chunks."""

    size: int
    stride: int
    retrieval_db: bool
    pad_id: int

    @property
    def continuation(self) -> int:
        """Padding that follows each entry in the .bin, but is not part of it."""
        return self.size if self.retrieval_db else 0

    def pad(self, ids: np.ndarray) -> np.ndarray:
        """There is always a pad: a multiple of the chunk size gains a whole chunk."""
        return np.concatenate([ids, np.full(self.size - len(ids) % self.size + self.continuation, self.pad_id)])

    def describe(self) -> dict[str, int]:
        return asdict(self)


def write(prefix: str, corpus: Corpus, layout: str = "mmap", chunking: Chunking | None = None) -> list[OutputFile]:
    """For retmmap, the sequences must have been padded by `chunking`."""
    if chunking:
        index = _retrieval_index(corpus, chunking)
    else:
        index = _mmap_index(corpus) if layout == "mmap" else _lazy_index(corpus)
    return [OutputFile(f"{prefix}.bin", corpus.tokens.chunks()), OutputFile(f"{prefix}.idx", index)]


def _mmap_index(corpus: Corpus) -> Iterator[Chunk]:
    lengths, dtype = corpus.sequence_lengths, corpus.tokens.dtype
    yield _MMAP_HEADER.pack(_MMAP, 1, _CODES[dtype], len(lengths), corpus.documents + 1)
    yield from (block.astype("<i4") for block in lengths.blocks())
    yield from (starts * dtype.itemsize for starts in running_totals(lengths.blocks()))
    yield from _bounds(rows["sequences"] for rows in corpus.rows())


def _lazy_index(corpus: Corpus) -> Iterator[Chunk]:
    lengths, dtype = corpus.sequence_lengths, corpus.tokens.dtype
    count = len(lengths)
    yield _LAZY_HEADER.pack(_LAZY, 1, _CODES[dtype], dtype.itemsize, count, count, corpus.documents + 1)
    yield from (np.arange(at, min(at + _STEP, count + 1), dtype="<i8") for at in range(0, count + 1, _STEP))
    yield from _bounds(lengths.blocks())
    yield from (block.astype("<i8") for block in lengths.blocks())
    yield from _bounds(rows["sequences"] for rows in corpus.rows())


def _retrieval_index(corpus: Corpus, chunking: Chunking) -> Iterator[Chunk]:
    stored, dtype = corpus.sequence_lengths, corpus.tokens.dtype

    def chunk_counts() -> Iterator[np.ndarray]:
        return ((block - chunking.continuation - chunking.size) // chunking.stride + 1 for block in stored.blocks())

    total = sum(int(counts.sum(dtype=np.int64)) for counts in chunk_counts())
    fields = (chunking.stride, _CODES[dtype], len(stored), chunking.size, total, chunking.retrieval_db)
    yield _RETRIEVAL_HEADER.pack(_RETRIEVAL, 1, *fields)
    yield from ((block - chunking.continuation).astype("<i4") for block in stored.blocks())
    yield from (starts * dtype.itemsize for starts in running_totals(stored.blocks()))
    yield from running_totals(chunk_counts())
    for starts, counts in zip(running_totals(stored.blocks()), chunk_counts(), strict=True):
        ends = np.cumsum(counts, dtype=np.int64)
        for at in range(0, int(ends[-1]), _STEP):
            chunks = np.arange(at, min(at + _STEP, int(ends[-1])))
            entry = np.searchsorted(ends, chunks, "right")
            yield (starts[entry] + (chunks - ends[entry] + counts[entry]) * chunking.stride) * dtype.itemsize


def _bounds(lengths: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    yield np.zeros(1, "<i8")
    yield from running_totals(lengths, inclusive=True)


@dataclass
class Pair:
    layout: str  # mmap, lazy (which cached is too) or retmmap
    tokens: DiskArray
    sequence_lengths: DiskArray  # as stored, so that they add up to the tokens
    document_bounds: DiskArray  # in sequences; retmmap stores none, so each entry counts as a document
    sequence_starts: DiskArray  # as the index states them,
    start_unit: int  # in tokens times this


def read(prefix: str) -> Pair:
    """Checks what can be checked without reading the whole index."""
    path = Path(f"{prefix}.idx")
    with path.open("rb") as file:
        head = file.read(64)

    def arrays(offset: int, *shapes: tuple[str, int]) -> list[DiskArray]:
        offsets = offset + np.cumsum([0] + [np.dtype(dtype).itemsize * count for dtype, count in shapes], dtype=object)
        return [from_file(path, dtype, at, count) for (dtype, count), at in zip(shapes, offsets, strict=False)]

    def computed(count: int, values: Callable[[int, int], np.ndarray]) -> DiskArray:
        return DiskArray("<i8", [count], lambda _, start, stop: values(start, stop))

    try:
        if head.startswith(_MMAP):
            _, version, code, count, bound_count = _MMAP_HEADER.unpack_from(head)
            lengths, starts, bounds = arrays(_MMAP_HEADER.size, ("<i4", count), ("<i8", count), ("<i8", bound_count))
            layout, unit = "mmap", _DTYPES[code].itemsize
        elif head.startswith(_LAZY):
            _, version, code, _, count, _, bound_count = _LAZY_HEADER.unpack_from(head)
            shapes = [("<i8", size) for size in (count + 1, count, 1, count, bound_count)]
            _, starts, _, lengths, bounds = arrays(_LAZY_HEADER.size, *shapes)
            layout, unit = "lazy", 1
        elif head.startswith(_RETRIEVAL):
            _, version, _, code, count, size, chunks, is_db = _RETRIEVAL_HEADER.unpack_from(head)
            sizes, starts, _ = arrays(_RETRIEVAL_HEADER.size, ("<i4", count), ("<i8", count), ("<i8", count + chunks))
            lengths = computed(count, lambda start, stop: sizes.read(start, stop) + np.int64(size * is_db))
            bounds = computed(count + 1, np.arange)
            layout, unit = "retmmap", _DTYPES[code].itemsize
        else:
            raise UserError(f"{path} is not a Megatron index.")
        dtype = _DTYPES[code]
    except (struct.error, KeyError):
        raise UserError(f"{path} has a damaged header, or a dtype that is not an integer.") from None
    if version != 1 or not len(bounds) or bounds.read(0, 1)[0] or bounds.read(len(bounds) - 1, len(bounds))[0] != count:
        raise UserError(f"{path} has an unknown version, or its documents do not cover its sequences.")
    tokens = from_file(Path(f"{prefix}.bin"), dtype)
    indexed = int(starts.read(count - 1, count)[0]) // unit + int(lengths.read(count - 1, count)[0]) if count else 0
    if indexed != len(tokens):
        raise UserError(f"{prefix}.bin has {len(tokens):,} tokens, but {path} describes {indexed:,}.")
    return Pair(layout, tokens, lengths, bounds, starts, unit)
