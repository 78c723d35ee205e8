"""NumPy's .npy, one-dimensional, or a table of packed rows."""

import glob
import io
import math
import tokenize
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np

from lmprep_common import UserError
from lmprep_common.formats.format import Format, folder_of, slices
from lmprep_common.storage.corpus import Corpus, JobCorpus, Written, regrouped, slice_bounds
from lmprep_common.storage.disk_array import Chunk, DiskArray, OutputFile, from_file
from lmprep_common.storage.row_order import permutation, selection, shuffled_rows


@dataclass
class Npy(Format):
    """`{prefix}_slice_{n}.npy`, each closed by the document that brings it to `token_per_file`; or one `{prefix}.npy`.

    With `shuffle_seed`, the inputs are taken in shuffled order, and each slice is shuffled within itself.
    """

    prefix: str = "corpus"
    token_per_file: float | None = 1e9
    shuffle_seed: int | None = None

    name = "npy"
    holds_rows = "padded"
    mask_bytes = 1

    @property
    def variant(self) -> str:
        return "slices" if self.token_per_file else "one file"

    def dtype(self, vocab_size: int, max_id: int) -> np.dtype:
        return dtype_for(vocab_size, max_id)

    def patterns(self, key: str) -> list[str]:
        return [glob.escape(self.prefix) + ending for ending in (".npy", "_slice_*.npy", ".mask", "_slice_*.mask")]

    def write(self, corpus: Corpus) -> Written:
        size, seed, stem = self.token_per_file or math.inf, self.shuffle_seed, folder_of(corpus) + self.prefix
        if seed is None:
            ordered = [corpus]
            pieces, masks = (slices(corpus, size, array) for array in (corpus.tokens, corpus.mask))
        else:
            if isinstance(corpus, JobCorpus):
                corpus = corpus.of_inputs(permutation(corpus.input_count, "files", seed))
            bounds = [documents for documents, _ in slice_bounds(corpus.rows(), size)]
            groups = zip(regrouped(corpus.rows(), bounds), np.diff(bounds).tolist(), strict=True)
            ordered = [selection(corpus, shuffled_rows(rows, count, corpus.scratch, seed)) for rows, count in groups]
            pieces, masks = [each.tokens for each in ordered], [each.mask for each in ordered if each.mask is not None]
        names = [f"{stem}_slice_{n}" for n in range(len(pieces))] if self.token_per_file else [stem]
        files = [
            write(f"{name}.npy", piece, self.pack and self.pack[0]) for name, piece in zip(names, pieces, strict=True)
        ]
        mask_files = [OutputFile(f"{name}.mask", [mask]) for name, mask in zip(names, masks, strict=False)]
        return Written(self.name, files, (rows for piece in ordered for rows in piece.rows()), masks=mask_files)

    @staticmethod
    def read(path: Path, dtype: str | None) -> DiskArray:
        return read(path)

    @staticmethod
    def path_of(files: list[Path]) -> str:
        return str(files[0]).rpartition("_slice_")[0] if "_slice_" in files[0].name else Format.path_of(files)

    @staticmethod
    def trainer_line(files: list[Path], path: str) -> str:
        _, *row = _mapped(files[0]).shape
        options = f"{row[0] - 1}, document_boundaries=True" if row else "2048"
        return f"TokenDataset({path!r}, sequence_length={options})"


def dtype_for(vocab_size: int, max_id: int) -> np.dtype:
    largest = max(vocab_size - 1, max_id)
    return np.dtype("<i2" if largest < 2**15 else "<u2" if largest < 2**16 else "<u4")


def write(name: str, tokens: DiskArray, row: int | None = None) -> OutputFile:
    return write_chunks(name, tokens.dtype, (len(tokens) // row, row) if row else len(tokens), tokens.chunks())


def write_chunks(name: str, dtype: np.dtype, count: int | tuple[int, int], chunks: Iterable[Chunk]) -> OutputFile:
    header, shape = io.BytesIO(), count if isinstance(count, tuple) else (count,)
    description = {"descr": np.lib.format.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(header, description)
    return OutputFile(name, chain([header.getvalue()], chunks))


def read(path: Path, dimensions: int = 1) -> DiskArray:
    mapped = _mapped(path)
    if mapped.ndim != dimensions or mapped.dtype.kind not in "iuV":
        raise UserError(f"{path} holds {mapped.dtype} of shape {mapped.shape}, not a row of token ids.")
    return from_file(path, mapped.dtype, mapped.offset, mapped.size)


def _mapped(path: Path) -> np.memmap:
    try:
        return np.lib.format.open_memmap(path, "r")
    except (ValueError, SyntaxError, tokenize.TokenError) as error:
        raise UserError(f"{path} is not a whole .npy file: {error}") from None
