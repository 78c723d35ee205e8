"""Finds and opens finished token files: ours by their manifest, other tools' by their names."""
# REMOVE: token_set.py and finding.py replace this file.

import functools
import os
import re
from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from lmprep_common import UserError
from lmprep_common.formats import flat, hdf5, megatron, npy, olmo, parquet, text
from lmprep_common.formats.format import Format
from lmprep_common.storage import manifest as manifests
from lmprep_common.storage.disk_array import DiskArray, Spans, concatenate, through
from lmprep_common.storage.manifest import Manifest, Packing, TokenSetInfo

FORMATS: dict[str, type[Format]] = {
    kind.name: kind
    for kind in (megatron.Megatron, hdf5.Hdf5, npy.Npy, flat.NanoGpt, flat.LlmC, parquet.Parquet, olmo.Olmo, text.Text)
}
_FORMATS_BY_SUFFIX = {".h5": "hdf5", ".hdf5": "hdf5", ".idx": "megatron", ".bin": "megatron", ".npy": "npy"}
_BARE_DTYPES = "uint8", "uint16", "uint32", "int32", "int64"
_SPLIT = re.compile(r"(?<![a-z])(train|val|test)(?:id|idation)?(?![a-z])")


class Unfinished(UserError):
    def __init__(self, work: Path) -> None:
        super().__init__(
            f"The job in {work.parent} is not finished. inspect_tokens.py action=summary says what is missing."
        )
        self.work = work


@dataclass
class Stream:
    """Files that are read as one run of tokens. A job has one for each JSON key; an export, one for each split."""

    format: str
    files: list[Path]
    manifest_path: Path | None = None  # None for another tool's files, and then the next two are empty
    manifest: Manifest | None = None
    entry: TokenSetInfo | None = None  # its part of the manifest
    part_of: "Stream | None" = None  # for one of our files, taken without the others
    dtype: str | None = None  # of files that do not state theirs

    @property
    def folder(self) -> Path:
        return (self.manifest_path or self.files[0]).parent

    @functools.cached_property
    def path(self) -> str:
        """What names this stream alone, as far as a path can."""
        is_named = self.entry or len(self.token_files) == 1 < len(self.files)  # by us, or as one pair
        return self.kind.path_of(self.files) if is_named else Format.path_of(self.files)

    @property
    def kind(self) -> type[Format]:
        if self.format not in FORMATS:
            raise UserError(f"{self.manifest_path} has the format {self.format}, which only its own script can read.")
        return FORMATS[self.format]

    @functools.cached_property
    def token_files(self) -> list[Path]:
        return [path for path in self.files if path.suffix != ".idx"]

    @functools.cached_property
    def pairs(self) -> list[megatron.Pair]:
        return [megatron.read(str(path.with_suffix(""))) for path in self.files if path.suffix == ".idx"]

    @property
    def packing(self) -> Packing | None:
        return self.entry.packing if self.entry else None

    @functools.cached_property
    def pieces(self) -> list[DiskArray]:
        """The tokens of each file or pair, as they are stored."""
        if manifest := (whole := self.part_of or self).manifest:
            names = {path.name for path in self.files}
            manifest = replace(manifest, outputs=[o for o in manifest.outputs if o.name.rpartition("/")[2] in names])
            if problems := manifests.missing_or_resized(manifest, whole.folder, self.files):
                raise UserError(f"The output is damaged: {problems[0]}.")
        if self.packing and self.kind.holds_rows == "padded":
            return [npy.read(path, 2) for path in self.files]
        return [pair.tokens for pair in self.pairs] or [self.kind.read(path, self.dtype) for path in self.files]

    @functools.cached_property
    def stored(self) -> list[DiskArray]:
        """The tokens as they lie in the files; and then any mask, a byte for each: 1 where the loss falls."""
        tokens = self.pieces[0] if len(self.pieces) == 1 else concatenate(self.pieces)
        if entry := (whole := self.part_of or self).entry:
            pairs = zip(whole.token_files, entry.masks, strict=False)
            paths = [whole.folder / name for file, name in pairs if whole is self or file in self.files]
        else:
            paths = [path for path in map(olmo.mask_of, self.files) if self.format == "olmo" and path.exists()]
        if missing := [path for path in paths if not path.exists()]:
            raise UserError(f"The output is damaged: {missing[0]} is missing.")
        if paths and len(mask := concatenate(list(map(self.kind.read_mask, paths)))) != len(tokens):
            raise UserError(f"The output is damaged: {paths[0]} does not match its tokens.")
        return [tokens, mask] if paths else [tokens]

    @functools.cached_property
    def tokens(self) -> DiskArray:
        """Whole documents end to end, also where they are stored in packed rows."""
        return self._unpacked(self.stored[0])

    @functools.cached_property
    def mask(self) -> DiskArray | None:
        return self._unpacked(self.stored[1]) if self.stored[1:] else None

    @functools.cached_property
    def pieces_by_row(self) -> "SortedTable":
        assert self.packing
        return SortedTable(self.folder / self.packing.table, "row")

    def row_spans(self, number: int) -> Spans:
        """Where in `tokens` the pieces of a packed row lie."""
        pieces = self.pieces_by_row.between(number, number + 1)
        return pieces["start"], pieces["length"].astype(np.int64)

    def _unpacked(self, stored: DiskArray) -> DiskArray:
        if not (self.entry and self.packing):
            return stored
        places = SortedTable(self.folder / self.packing.places, "start")

        def read(_: int, start: int, stop: int) -> np.ndarray:
            pieces = places.between(start + 1, stop, before=1)
            wanted = np.array([start - pieces["start"][0]]), np.array([stop - start])
            return stored.gather(*through((pieces["place"], pieces["length"].astype(np.int64)), wanted))

        return DiskArray(stored.dtype, [self.entry.counts.tokens], read)


class SortedTable:
    """Searched on disk, by the column in whose order it is."""

    def __init__(self, path: Path, column: str) -> None:
        self.rows = rows = npy.read(path)
        self._value = functools.lru_cache(maxsize=1 << 16)(lambda at: int(rows.read(at, at + 1)[column][0]))

    def between(self, low: int, high: int, before: int = 0) -> np.ndarray:
        first, stop = (bisect_left(range(len(self.rows)), value, key=self._value) for value in (low, high))
        return self.rows.read(first - before, stop)


def find_streams(
    given: str | os.PathLike[str], dtype: str | None = None, seen: dict[Path, list[Stream]] | None = None
) -> list[Stream]:
    """`given` is a folder, a manifest, a token file, or the prefix that some files share.

    `dtype` is for another tool's bare ids. Calls that share `seen` read each folder's manifests once.
    """
    path = Path(os.path.abspath(os.path.expanduser(given)))
    if path.is_file() and path.name.endswith(manifests.MANIFEST):
        return _streams_of(path)
    folder = path if path.is_dir() else path.parent
    if not folder.is_dir():
        raise UserError(f"There is nothing at {path}.")
    seen = {} if seen is None else seen
    ours = seen[folder] = seen[folder] if folder in seen else _streams_in(folder)
    if path == folder:
        _require_finished(folder, ours)
        return ours or [_foreign(list(folder.iterdir()), path, dtype)]
    if named := [stream for stream in ours if _is_named(stream, path)]:
        return named
    if whole := next((stream for stream in ours if path in stream.files), None):
        if whole.packing:
            raise UserError(f"{path} is only a part of a packed output. Name all of it: {whole.path}.")
        files = [file for file in whole.files if file.stem == path.stem]
        return [Stream(whole.format, files, part_of=whole, dtype=whole.dtype)]
    _require_finished(folder, ours)
    is_pair = _FORMATS_BY_SUFFIX.get(path.suffix) == "megatron" or not path.exists()
    prefix = path.with_suffix("") if path.exists() else path
    candidates = [Path(f"{prefix}.bin"), Path(f"{prefix}.idx")] if is_pair else [path]
    return [_foreign([file for file in candidates if file.exists()], path, dtype)]


def find_stream(
    given: str | os.PathLike[str], dtype: str | None = None, seen: dict[Path, list[Stream]] | None = None
) -> Stream:
    """For callers that must not mix, say, training and validation data."""
    streams = find_streams(given, dtype, seen)
    if len(streams) > 1:
        raise UserError(f"{given} holds several sets of tokens. Name one: {', '.join(s.path for s in streams)}.")
    return streams[0]


def as_whole_outputs(given: Iterable[str]) -> list[str]:
    """Absolute and sorted, with our files under their stream's name: its table and checksums are for all of them."""
    paths = {Path(os.path.abspath(path)) for path in given}
    for folder in {path.parent for path in paths if path.is_file()}:
        for stream in _streams_in(folder):
            if named := paths.intersection(stream.files):
                if {path.stem for path in named} != {path.stem for path in stream.files}:
                    raise UserError(f"{min(named)} is only a part of an output. Name all of it: {stream.path}.")
                paths = paths - named | {Path(stream.path)}
    return sorted(map(str, paths))


def _streams_of(path: Path) -> list[Stream]:
    manifest = manifests.load(path)
    if not manifest.streams:
        raise UserError(f"{path} is damaged.")
    return [
        Stream(each.format, [path.parent / n for n in each.files], path, manifest, each, dtype=each.dtype)
        for each in manifest.streams
    ]


def _streams_in(folder: Path) -> list[Stream]:
    """Another tool may have a manifest.json too."""
    found = sorted(folder.glob(f"*{manifests.MANIFEST}"))
    marked = [path for path in found if b'"lmprep_format"' in path.read_bytes()]
    is_damaged = not marked and any(folder.glob(f"*{manifests.TABLE}"))
    ours = [stream for path in (found if is_damaged else marked) for stream in _streams_of(path)]
    if not ours and folder.name in ("train", "val"):  # a split of an export
        return [stream for stream in _streams_in(folder.parent) if stream.files[0].parent == folder]
    return ours


def _is_named(stream: Stream, path: Path) -> bool:
    by_file = path in stream.files and len(stream.token_files) == 1
    return by_file or str(path) == stream.path or Path(f"{path}.{manifests.MANIFEST}") == stream.manifest_path


def _require_finished(folder: Path, ours: list[Stream]) -> None:
    for place in [folder, *[folder.parent] * (folder.name in ("train", "val"))]:
        for work in place.glob(f".*{manifests.WORK_FOLDER}*"):
            prefix = work.name[1:].rpartition(manifests.WORK_FOLDER)[0]
            if not (place / f"{prefix}{manifests.MANIFEST}").exists():
                raise Unfinished(work)
    listed = {stream.entry.table for stream in ours if stream.entry}
    if orphans := sorted({path.name for path in folder.glob(f"*{manifests.TABLE}")} - listed):
        raise UserError(f"{folder} has {orphans[0]} but not its {manifests.MANIFEST}, so it may be a partial copy.")


def _foreign(candidates: list[Path], named: Path, dtype: str | None) -> Stream:
    files = [path for path in candidates if path.suffix in _FORMATS_BY_SUFFIX and not path.name.startswith(".")]
    formats = {_FORMATS_BY_SUFFIX[path.suffix] for path in files}
    if not formats:
        raise UserError(f"There are no token files at {named}: no manifest, .h5, .npy, or .bin with its .idx.")
    if len(formats) > 1:
        raise UserError(f"{named} holds both {' and '.join(sorted(formats))} files. Name the ones to read.")
    (format,) = formats
    splits = {found[1]: path.name for path in files if (found := _SPLIT.search(path.stem))}
    if len(splits) > 1:
        raise UserError(f"{named} holds several splits, as in {' and '.join(sorted(splits.values()))}. Name one.")
    if format == "npy":
        files = [path for path in files if not path.name.startswith(olmo.MASK)] or files
    with min(files).open("rb") as file:
        head = file.read(8)
    is_bare = not head.startswith(b"\x93NUMPY") if format == "npy" else {path.suffix for path in files} == {".bin"}
    if is_bare:
        format, like = ("olmo", "OLMo") if format == "npy" else ("nanogpt", "nanoGPT, or Megatron without its .idx")
        if flat.has_llmc_header(head):
            raise UserError(f"{min(files)} is an llm.c shard. Those are read only with their lmprep manifest.")
        if dtype not in _BARE_DTYPES:
            raise UserError(
                f"{min(files)} has no header, and its index is missing. If it holds bare ids, as for {like}, "
                f"give their dtype: one of {', '.join(f'dtype={name}' for name in _BARE_DTYPES)}."
            )
    elif format == "megatron":
        partners = {path.with_suffix(".idx" if path.suffix == ".bin" else ".bin") for path in files}
        if missing := sorted(partners.difference(files)):
            raise UserError(f"{missing[0]} is missing.")
    # HDF5 files and Megatron prefixes sort as text, as in their trainers. Slices are numbered without padding.
    width = 20 if format in ("npy", "olmo") else 0
    files.sort(key=lambda path: (re.sub(r"\d+", lambda number: number[0].zfill(width), path.stem), path.suffix))
    return Stream(format, files, dtype=dtype)
