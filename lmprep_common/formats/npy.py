"""NumPy's .npy, one-dimensional."""

import io
import tokenize
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

import numpy as np

from lmprep_common import UserError
from lmprep_common.formats.disk_array import Chunk, DiskArray, OutputFile, from_file


def dtype_for(vocab_size: int, max_id: int) -> np.dtype:
    largest = max(vocab_size - 1, max_id)
    return np.dtype("<i2" if largest < 2**15 else "<u2" if largest < 2**16 else "<u4")


def write(name: str, tokens: DiskArray) -> OutputFile:
    return write_chunks(name, tokens.dtype, len(tokens), tokens.chunks())


def write_chunks(name: str, dtype: np.dtype, count: int, chunks: Iterable[Chunk]) -> OutputFile:
    header = io.BytesIO()
    description = {"descr": np.lib.format.dtype_to_descr(dtype), "fortran_order": False, "shape": (count,)}
    np.lib.format.write_array_header_1_0(header, description)
    return OutputFile(name, chain([header.getvalue()], chunks))


def read(path: Path) -> DiskArray:
    try:
        mapped = np.lib.format.open_memmap(path, "r")
    except (ValueError, SyntaxError, tokenize.TokenError) as error:
        raise UserError(f"{path} is not a whole .npy file: {error}") from None
    if mapped.ndim != 1 or mapped.dtype.kind not in "iuV":
        raise UserError(f"{path} holds {mapped.dtype} of shape {mapped.shape}, not a row of token ids.")
    return from_file(path, mapped.dtype, mapped.offset, len(mapped))
