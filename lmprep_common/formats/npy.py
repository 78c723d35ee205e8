"""NumPy's .npy: one-dimensional, or a table of packed rows. The bookkeeping tables are such files too."""

import glob
import io
import math
import tokenize
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Self

import numpy as np

from lmprep_common import UserError
from lmprep_common.formats.file_layout import paths_in
from lmprep_common.formats.format import Format, RowStyle, Separator
from lmprep_common.storage.corpus import Corpus, Slice, Written
from lmprep_common.storage.disk_array import Chunk, DiskArray, OutputFile, from_file
from lmprep_common.storage.manifest import Manifest, TokenSetInfo
from lmprep_common.storage.row_order import permutation, selection, shuffled_rows


@dataclass
class Npy(Format):
    """`{prefix}_slice_{n}.npy`, each closed by the document that brings it to `token_per_file`.

    With `token_per_file=None` there is one `{prefix}.npy`. With `shuffle_seed`, the input files are taken in shuffled
    order, and each slice is shuffled within itself. A loss mask goes into a `.mask` beside each file.
    """

    prefix: str = "corpus"
    token_per_file: float | None = 1e9
    shuffle_seed: int | None = None

    name = "npy"
    separator = Separator.WANTED
    holds_rows = RowStyle.PADDED
    mask_bytes = 1
    series_number = r"(?<=_slice_)\d+(?=\.npy$)"

    @classmethod
    def for_export(cls, prefix: str, token_per_file: int | None) -> Self:
        return cls(prefix, token_per_file or cls.token_per_file)

    @property
    def shuffles(self) -> bool:
        return self.shuffle_seed is not None

    def dtype(self, vocab_size: int, max_id: int) -> np.dtype:
        largest = max(vocab_size - 1, max_id)
        if largest < 2**15:
            return np.dtype("<i2")
        return np.dtype("<u2" if largest < 2**16 else "<u4")

    def patterns(self, key: str) -> list[str]:
        return [glob.escape(self.prefix) + ending for ending in (".npy", "_slice_*.npy", ".mask", "_slice_*.mask")]

    @property
    def variant(self) -> str:
        return "slices" if self.token_per_file else "one file"

    def write(self, corpus: Corpus) -> Written:
        size = self.token_per_file or math.inf
        if self.shuffle_seed is None:
            return self._written(corpus, corpus.slices(size), corpus.rows())
        shuffled = _shuffled_slices(corpus, size, self.shuffle_seed)
        return self._written(corpus, shuffled, chain.from_iterable(part.rows() for part in shuffled))

    def _written(self, corpus: Corpus, pieces: Sequence[Corpus | Slice], rows: Iterable[np.ndarray]) -> Written:
        row_length = corpus.row_length
        files = []
        masks = []
        for number, piece in enumerate(pieces):
            stem = corpus.folder + self.prefix
            if self.token_per_file:
                stem += f"_slice_{number}"
            count = len(piece.tokens)
            shape = (count // row_length, row_length) if row_length else count
            files.append(write_chunks(f"{stem}.npy", piece.tokens.dtype, shape, [piece.tokens]))
            if piece.mask is not None:
                masks.append(OutputFile(f"{stem}.mask", [piece.mask]))
        return Written(self.name, files, rows, masks=masks)

    @classmethod
    def read(cls, path: Path, dtype: str | None) -> DiskArray:
        return read(path)

    @classmethod
    def read_packed(cls, path: Path) -> DiskArray:
        return read(path, dimensions=2)

    @classmethod
    def path_of(cls, files: list[Path]) -> str:
        if "_slice_" in files[0].name:
            return str(files[0]).rpartition("_slice_")[0]
        return super().path_of(files)

    @classmethod
    def trainer_lines(cls, manifest: Manifest, info: TokenSetInfo, folder: Path) -> list[str]:
        path = cls.path_of(paths_in(folder, info))
        if info.packing:  # a row holds a sample and its last label
            return [f"TokenDataset({path!r}, sequence_length={info.packing.length - 1}, document_boundaries=True)"]
        return [f"TokenDataset({path!r}, sequence_length=2048)"]


def _shuffled_slices(corpus: Corpus, token_per_file: float, seed: int) -> list[Corpus]:
    corpus = corpus.of_inputs(permutation(corpus.input_count, "files", seed))
    slices = corpus.slices(token_per_file)
    shuffled = []
    for piece, rows in zip(slices, corpus.rows_by_slice(slices), strict=True):
        shuffled.append(selection(corpus, shuffled_rows(rows, piece.documents, corpus.scratch, seed)))
    return shuffled


def write_chunks(name: str, dtype: np.dtype, shape: int | tuple[int, int], chunks: Iterable[Chunk]) -> OutputFile:
    """A .npy file whose values are `chunks`, laid end to end."""
    description = {
        "descr": np.lib.format.dtype_to_descr(dtype),
        "fortran_order": False,
        "shape": shape if isinstance(shape, tuple) else (shape,),
    }
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, description)
    return OutputFile(name, chain([header.getvalue()], chunks))


def read(path: Path, dimensions: int = 1) -> DiskArray:
    """The values of a .npy file of ids, or the rows of a bookkeeping table, laid end to end."""
    try:
        mapped = np.lib.format.open_memmap(path, "r")
    except (ValueError, SyntaxError, tokenize.TokenError) as error:
        raise UserError(f"{path} is not a whole .npy file: {error}") from None
    if mapped.ndim != dimensions or mapped.dtype.kind not in "iuV":
        raise UserError(f"{path} holds {mapped.dtype} of shape {mapped.shape}, not a row of token ids.")
    return from_file(path, mapped.dtype, mapped.offset, mapped.size)
