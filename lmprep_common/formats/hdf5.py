"""Cerebras's HDF5 corpus: in each file, one rank-1 dataset named `data`. h5py is imported on use, for start-up time."""

import functools
import io
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from lmprep_common import UserError
from lmprep_common.formats.contents import Contents
from lmprep_common.formats.file_layout import FileUnit, paths_in
from lmprep_common.formats.format import Format
from lmprep_common.storage.corpus import Corpus, Written
from lmprep_common.storage.disk_array import DiskArray, OutputFile, from_file, require_unchanged, stamp_of
from lmprep_common.storage.manifest import Manifest, TokenSetInfo

_EXPORT_FILE_TOKENS = 10**9


@dataclass
class Hdf5(Format):
    """Cerebras's `00-00.h5` and so on: one for each input file or, with `token_per_file`, for each so many tokens.

    Each document needs an EOS. `side_files` are further files to put into the output's folder.
    """

    token_per_file: float | None = None
    side_files: Sequence[OutputFile] = ()

    name = "hdf5"
    series_number = r"\d+-00(?=\.h5$)"

    @classmethod
    def for_export(cls, prefix: str, token_per_file: int | None) -> Self:
        return cls(token_per_file or _EXPORT_FILE_TOKENS)

    def check(self, contents: Contents) -> Self:
        super().check(contents)
        if contents.is_export and not self.token_per_file:
            return replace(self, token_per_file=_EXPORT_FILE_TOKENS)
        return self

    def dtype(self, vocab_size: int, max_id: int) -> np.dtype:
        size = max(vocab_size, max_id)
        if size < 2**8:
            return np.dtype("u1")
        return np.dtype("<u2" if size < 2**16 else "<u4")

    def patterns(self, key: str) -> list[str]:
        return ["*.h5"]  # the trainer reads them all

    @property
    def unit(self) -> FileUnit | None:
        return None if self.token_per_file else FileUnit.INPUT

    def header_bytes(self, dtype: np.dtype) -> int:
        return len(_header(dtype, 1))

    def write(self, corpus: Corpus) -> Written:
        if self.token_per_file:
            pieces = [piece.tokens for piece in corpus.slices(self.token_per_file)]
        else:
            pieces = [piece.tokens for piece in corpus.by_input()]
        digits = max(2, len(str(len(pieces) - 1)))  # the names must sort as text, which is how the trainer orders them
        files = (
            OutputFile(f"{corpus.folder}{number:0{digits}d}-00.h5", [_header(tokens.dtype, len(tokens)), tokens])
            for number, tokens in enumerate(pieces)
        )
        return Written(self.name, files, corpus.rows(), side_files=list(self.side_files))

    @classmethod
    def read(cls, path: Path, dtype: str | None) -> DiskArray:
        import h5py

        try:
            with h5py.File(path, locking=False) as file:
                data = file["data"]
                if data.ndim != 1 or data.dtype.kind not in "iu":
                    raise UserError(f"{path} holds {data.dtype} of shape {data.shape}, not a row of token ids.")
                stated_dtype = data.dtype
                count = len(data)
                offset = data.id.get_offset()
        except (OSError, KeyError, RuntimeError, ValueError, TypeError, AttributeError) as error:
            raise UserError(f"{path} is not an HDF5 file with a dataset `data`: {error}") from None
        if offset is None:
            return _read_chunked(path, stated_dtype, count)
        return from_file(path, stated_dtype, offset, count)

    @classmethod
    def trainer_lines(cls, manifest: Manifest, info: TokenSetInfo, folder: Path) -> list[str]:
        data_dir = paths_in(folder, info)[0].parent
        return [f"data_dir: {json.dumps(str(data_dir), ensure_ascii=False)}"]


def _header(dtype: np.dtype, count: int) -> bytes:
    """The bytes of a file before its tokens. Those follow as plain bytes, so no HDF5 lock is ever taken."""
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


def _read_chunked(path: Path, dtype: np.dtype, count: int) -> DiskArray:
    """Another tool's chunked or compressed data has no one offset, so it is read through h5py."""
    stamp = stamp_of(path)

    def read(_: int, start: int, stop: int) -> np.ndarray:
        try:
            return _open_dataset(path, os.getpid(), stamp)[start:stop]
        except OSError as error:
            raise UserError(f"{path} is damaged: {error}") from None

    return DiskArray(dtype, [count], read)


@functools.lru_cache(maxsize=32)
def _open_dataset(path: Path, pid: int, stamp: tuple[int, ...]) -> Any:
    """Opens the file once in each process: `pid` is in the cache's key, as h5py's handles must not cross a fork."""
    import h5py

    require_unchanged(path, stamp)
    return h5py.File(path, locking=False)["data"]
