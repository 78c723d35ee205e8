"""Tells the format of another tool's token files, which have no manifest, from their names and first bytes."""

import re
from pathlib import Path
from typing import NamedTuple

from lmprep_common import UserError
from lmprep_common.formats.flat import LlmC, NanoGpt
from lmprep_common.formats.format import Format
from lmprep_common.formats.hdf5 import Hdf5
from lmprep_common.formats.megatron import Megatron
from lmprep_common.formats.npy import Npy
from lmprep_common.formats.olmo import MASK_STEM, Olmo

_FORMATS_BY_SUFFIX: dict[str, type[Format]] = {
    ".h5": Hdf5,
    ".hdf5": Hdf5,
    ".idx": Megatron,
    ".bin": Megatron,
    ".npy": Npy,
}
_BARE_DTYPES = ("uint8", "uint16", "uint32", "int32", "int64")
_SPLIT = re.compile(r"(?<![a-z])(train|val|test)(?:id|idation)?(?![a-z])")


class ForeignFiles(NamedTuple):
    format: type[Format]
    files: list[Path]  # in the order in which their trainer reads them


def files_named_by(path: Path) -> list[Path]:
    """The file at `path`; or the Megatron pair, if `path` is one of its files or its prefix."""
    if not path.exists():
        prefix = path
    elif _FORMATS_BY_SUFFIX.get(path.suffix) is Megatron:
        prefix = path.with_suffix("")
    else:
        return [path]
    pair = [Path(f"{prefix}.bin"), Path(f"{prefix}.idx")]
    return [file for file in pair if file.exists()]


def detect(candidates: list[Path], named: Path, dtype: str | None) -> ForeignFiles:
    """The token files among `candidates`, which the user named as `named`. `dtype` is for files of bare ids."""
    files = [path for path in candidates if path.suffix in _FORMATS_BY_SUFFIX and not path.name.startswith(".")]
    kind = _format_by_suffix(files, named)
    _require_one_split(files, named)
    if kind is Npy:
        files = [path for path in files if not path.name.startswith(MASK_STEM)] or files
        if not _head_of(min(files)).startswith(b"\x93NUMPY"):
            _require_bare_ids(min(files), dtype, "OLMo")
            kind = Olmo
        return ForeignFiles(kind, sorted(files, key=_with_padded_numbers))  # slices are numbered without padding
    if kind is Megatron and all(path.suffix == ".bin" for path in files):
        _require_bare_ids(min(files), dtype, "nanoGPT, or Megatron without its .idx")
        kind = NanoGpt
    elif kind is Megatron:
        _require_whole_pairs(files)
    # HDF5 files and Megatron prefixes sort as text, as in their trainers.
    return ForeignFiles(kind, sorted(files, key=lambda path: (path.stem, path.suffix)))


def _format_by_suffix(files: list[Path], named: Path) -> type[Format]:
    kinds = {_FORMATS_BY_SUFFIX[path.suffix] for path in files}
    if not kinds:
        raise UserError(f"There are no token files at {named}: no manifest, .h5, .npy, or .bin with its .idx.")
    if len(kinds) > 1:
        names = sorted(kind.name for kind in kinds)
        raise UserError(f"{named} holds both {' and '.join(names)} files. Name the ones to read.")
    return kinds.pop()


def _require_one_split(files: list[Path], named: Path) -> None:
    examples = {}
    for path in files:
        found = _SPLIT.search(path.stem)
        if found:
            examples[found[1]] = path.name
    if len(examples) > 1:
        raise UserError(f"{named} holds several splits, as in {' and '.join(sorted(examples.values()))}. Name one.")


def _require_bare_ids(path: Path, dtype: str | None, written_for: str) -> None:
    if LlmC.has_header(_head_of(path)):
        raise UserError(f"{path} is an llm.c shard. Those are read only with their lmprep manifest.")
    if dtype not in _BARE_DTYPES:
        choices = ", ".join(f"dtype={name}" for name in _BARE_DTYPES)
        raise UserError(
            f"{path} has no header, and its index is missing. If it holds bare ids, as for {written_for}, "
            f"give their dtype: one of {choices}."
        )


def _require_whole_pairs(files: list[Path]) -> None:
    partners = {path.with_suffix(".idx" if path.suffix == ".bin" else ".bin") for path in files}
    missing = partners.difference(files)
    if missing:
        raise UserError(f"{min(missing)} is missing.")


def _head_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(8)


def _with_padded_numbers(path: Path) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(20), path.stem)
