"""The .bin files without an index: nanoGPT's bare uint16, and llm.c's shards with their header."""

from itertools import chain
from pathlib import Path

import numpy as np

from lmprep_common import UserError
from lmprep_common.formats.disk_array import DiskArray, OutputFile, from_file

NANOGPT_DTYPE = np.dtype("<u2")
LLMC_MOST_TOKENS = 2**31 - 1
_LLMC_HEADER_VALUES = 256
_LLMC_SIGNATURES = {"uint16": [20240520, 1], "uint32": [20240801, 7]}  # magic and version


def llmc_dtype_for(max_id: int) -> np.dtype:
    return np.dtype("<u2" if max_id < 2**16 else "<u4")


def write_llmc(name: str, tokens: DiskArray) -> OutputFile:
    header = np.zeros(_LLMC_HEADER_VALUES, "<i4")
    header[:3] = *_LLMC_SIGNATURES[tokens.dtype.name], len(tokens)
    return OutputFile(name, chain([header], tokens.chunks()))


def read_llmc(path: Path) -> DiskArray:
    *signature, count = from_file(path, "<i4", 0, _LLMC_HEADER_VALUES).read(0, 3).tolist()
    for dtype, expected in _LLMC_SIGNATURES.items():
        if signature == expected:
            return from_file(path, dtype, 4 * _LLMC_HEADER_VALUES, count)
    raise UserError(f"{path} does not start with an llm.c header.")


def write_nanogpt(name: str, tokens: DiskArray) -> OutputFile:
    return OutputFile(name, tokens.chunks())


def read_nanogpt(path: Path) -> DiskArray:
    return from_file(path, NANOGPT_DTYPE)
