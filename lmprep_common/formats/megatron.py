"""Megatron's and NeMo's .bin and .idx pairs. docs/formats.md gives the layouts. Indexes are streamed."""

import glob
import json
import re
import shlex
import struct
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from lmprep_common import UserError
from lmprep_common.formats.format import Format, folder_of
from lmprep_common.storage.corpus import Corpus, JobCorpus, Written
from lmprep_common.storage.disk_array import Chunk, DiskArray, OutputFile, from_file, running_totals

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
        return np.concatenate([ids, np.full(self.padding(len(ids)), self.pad_id)])

    def padding(self, length: Any) -> Any:
        return self.size - length % self.size + self.continuation

    @classmethod
    def of(cls, layout: str, size: int, stride: int, retrieval_db: bool, pad_id: int | None) -> "Chunking | None":
        """None for the layouts without chunks."""
        if layout != "retmmap":
            if retrieval_db:
                raise UserError("retrieval_db=true needs dataset_impl=retmmap.")
            return None
        if pad_id is None:
            raise UserError("dataset_impl=retmmap pads its chunks, so it needs need_pad_id=true.")
        if size % stride:
            raise UserError(f"chunk_stride_size={stride} must divide chunk_size={size}.")
        return cls(size, stride, retrieval_db, pad_id)

    def describe(self) -> dict[str, int]:
        return asdict(self)


@dataclass
class Megatron(Format):
    """A pair named `{prefix}_{key}_{level}`; with `shards`, a pair `{prefix}_{n:05d}_{key}_{level}` for each input."""

    prefix: str = "corpus"
    level: str | None = "document"  # or sentence; None lets an export choose
    layout: str = "mmap"
    chunking: Chunking | None = None
    shards: bool = False

    name = "megatron"
    mask_bytes = 1
    index_bytes = 20
    separator = "optional"

    @property
    def unit(self) -> str:
        return "input" if self.shards else "job"

    def dtype(self, vocab_size: int, max_id: int) -> np.dtype:
        return dtype_for(vocab_size, max_id, self.layout)

    def patterns(self, key: str) -> list[str]:
        stem = f"{glob.escape(self.prefix)}_{'[0-9]' * 5 + '*_' if self.shards else ''}{glob.escape(key)}"
        return [f"{stem}_{self.level or '*'}.{ending}" for ending in ("bin", "idx", "mask")]

    def fitted_to(self, sides: list[Corpus]) -> Self:
        is_split = any(len(side.sequence_lengths) > side.documents for side in sides)
        return replace(self, level=self.level or ("sentence" if is_split else "document"))

    def write(self, corpus: Corpus) -> Written:
        level, pieces = self.level or "document", {"": corpus}
        if self.shards and isinstance(corpus, JobCorpus):  # Megatron cannot map an empty file
            pieces = {f"{number:05d}_": piece for number, piece in enumerate(corpus.by_input()) if piece.documents}
        named = {f"{folder_of(corpus)}{self.prefix}_{n}{corpus.key}_{level}": piece for n, piece in pieces.items()}
        files = [file for name, piece in named.items() for file in write(name, piece, self.layout, self.chunking)]
        masks = [OutputFile(f"{name}.mask", [piece.mask]) for name, piece in named.items() if piece.mask is not None]
        return Written(self.name, files, corpus.rows(), masks=masks)

    @staticmethod
    def path_of(files: list[Path]) -> str:
        stem = str(files[0].with_suffix(""))
        return stem if len(files) == 2 else re.sub(r"(.*)_\d{5,}_", r"\1_", stem)

    @staticmethod
    def trainer_line(files: list[Path], path: str) -> str:
        prefixes = [str(path.with_suffix("")) for path in files if path.suffix == ".idx"]
        if files[0].with_suffix(".mask").exists():
            return f"TokenDataset({path!r}, sequence_length=2048)  # Megatron's GPTDataset would ignore the mask"
        if (layout := read(prefixes[0]).layout) == "mmap":
            return shlex.join(["--data-path", *prefixes])
        return shlex.join([f"model.data.data_impl={layout}", f"model.data.data_prefix={json.dumps(prefixes)}"])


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
