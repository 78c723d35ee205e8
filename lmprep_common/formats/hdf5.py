"""Cerebras's HDF5 corpus: in each file, one rank-1 dataset named `data`. h5py is imported on use, for start-up time."""

import functools
import io
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lmprep_common import UserError
from lmprep_common.formats.format import Format, folder_of, slices
from lmprep_common.storage.corpus import Corpus, JobCorpus, Written
from lmprep_common.storage.disk_array import DiskArray, OutputFile, from_file, require_unchanged, stamp_of

NAMES = "[0-9]*-[0-9]*.h5"


@dataclass
class Hdf5(Format):
    """`00-00.h5` and so on: one for each input or, with `token_per_file`, for each so many tokens."""

    token_per_file: float | None = None
    side_files: Sequence[OutputFile] = ()

    name = "hdf5"

    @property
    def unit(self) -> str | None:
        return None if self.token_per_file else "input"

    def dtype(self, vocab_size: int, max_id: int) -> np.dtype:
        return dtype_for(vocab_size, max_id)

    def header_bytes(self, dtype: np.dtype) -> int:
        return len(_header(dtype, 1))

    def patterns(self, key: str) -> list[str]:
        return ["*.h5"]  # the trainer reads them all

    def write(self, corpus: Corpus) -> Written:
        if isinstance(corpus, JobCorpus) and not self.token_per_file:
            pieces = [piece.tokens for piece in corpus.by_input()]
        else:
            pieces = slices(corpus, self.token_per_file or 1e9, corpus.tokens)
        files = (write(folder_of(corpus) + file_name(n, len(pieces)), piece) for n, piece in enumerate(pieces))
        return Written(self.name, files, corpus.rows(), list(self.side_files))

    @staticmethod
    def read(path: Path, dtype: str | None) -> DiskArray:
        return read(path)

    @staticmethod
    def trainer_line(files: list[Path], path: str) -> str:
        return f"data_dir: {json.dumps(str(files[0].parent), ensure_ascii=False)}"


def dtype_for(vocab_size: int, max_id: int) -> np.dtype:
    size = max(vocab_size, max_id)
    return np.dtype("u1" if size < 256 else "<u2" if size < 65536 else "<u4")


def file_name(number: int, count: int) -> str:
    """Padded so that the names sort as text, which is how the trainer orders them."""
    return f"{number:0{max(2, len(str(count - 1)))}d}-00.h5"


def write(name: str, tokens: DiskArray) -> OutputFile:
    return OutputFile(name, [_header(tokens.dtype, len(tokens)), tokens])


def _header(dtype: np.dtype, count: int) -> bytes:
    """h5py lays out the header and the tokens follow as plain bytes, so no HDF5 lock is ever taken."""
    import h5py

    layout = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    layout.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    layout.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
    layout.set_obj_track_times(False)
    buffer = io.BytesIO()
    with h5py.File(buffer, "w") as file:
        file["first"] = h5py.SoftLink("/")  # makes HDF5 allocate its table of names now, ahead of the tokens
        space = h5py.h5s.create_simple((count,))
        offset = h5py.h5d.create(file.id, b"data", h5py.h5t.py_create(dtype), space, layout).get_offset()
        del file["first"]
    header = buffer.getvalue()
    if offset is not None and len(header) > offset:
        raise RuntimeError(f"HDF5 {h5py.version.hdf5_version} put metadata after the tokens")
    return header.ljust(offset or 0, b"\0")


def read(path: Path) -> DiskArray:
    import h5py

    try:
        with h5py.File(path, locking=False) as file:
            data = file["data"]
            if data.ndim != 1 or data.dtype.kind not in "iu":
                raise UserError(f"{path} holds {data.dtype} of shape {data.shape}, not a row of token ids.")
            dtype, count, offset = data.dtype, len(data), data.id.get_offset()
    except (OSError, KeyError, RuntimeError, ValueError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is not an HDF5 file with a dataset `data`: {error}") from None
    if offset is not None:
        return from_file(path, dtype, offset, count)
    stamp = stamp_of(path)

    def read_chunks(_: int, start: int, stop: int) -> np.ndarray:
        try:
            return _chunked(path, os.getpid(), stamp)[start:stop]
        except OSError as error:
            raise UserError(f"{path} is damaged: {error}") from None

    return DiskArray(dtype, [count], read_chunks)


@functools.lru_cache(maxsize=32)
def _chunked(path: Path, pid: int, stamp: tuple[int, ...]) -> Any:
    """Chunked or compressed data needs h5py, whose handles must not be used across a fork."""
    import h5py

    require_unchanged(path, stamp)
    return h5py.File(path, locking=False)["data"]
