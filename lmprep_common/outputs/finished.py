"""Finds and opens finished token files: ours by their manifest, other tools' by their names."""

import functools
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from lmprep_common import UserError
from lmprep_common.formats import flat, hdf5, megatron, npy, text
from lmprep_common.formats.format import Format
from lmprep_common.storage import manifest as manifests
from lmprep_common.storage.disk_array import DiskArray, concatenate, from_file
from lmprep_common.storage.manifest import Manifest, StreamEntry

FORMATS: dict[str, type[Format]] = {
    kind.name: kind for kind in (megatron.Megatron, hdf5.Hdf5, npy.Npy, flat.NanoGpt, flat.LlmC, text.Text)
}
_FORMATS_BY_SUFFIX = {".h5": "hdf5", ".hdf5": "hdf5", ".idx": "megatron", ".bin": "megatron", ".npy": "npy"}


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
    entry: StreamEntry | None = None  # its part of the manifest
    part_of: "Stream | None" = None  # for one of our files, taken without the others

    @property
    def folder(self) -> Path:
        return (self.manifest_path or self.files[0]).parent

    @property
    def path(self) -> str:
        """What names this stream alone, as far as a path can."""
        is_named = self.entry or len(self.token_files) == 1 < len(self.files)  # by us, or as one pair
        return self.kind.path_of(self.files) if is_named else Format.path_of(self.files)

    @property
    def kind(self) -> type[Format]:
        if self.format not in FORMATS:
            raise UserError(f"{self.manifest_path} has the format {self.format}, which only its own script can read.")
        return FORMATS[self.format]

    @property
    def token_files(self) -> list[Path]:
        return [path for path in self.files if path.suffix != ".idx"]

    @functools.cached_property
    def pairs(self) -> list[megatron.Pair]:
        return [megatron.read(str(path.with_suffix(""))) for path in self.files if path.suffix == ".idx"]

    @functools.cached_property
    def pieces(self) -> list[DiskArray]:
        """The tokens of each file or pair."""
        whole = self.part_of or self
        if whole.manifest and (problems := manifests.missing_or_resized(whole.manifest, whole.folder, self.files)):
            raise UserError(f"The output is damaged: {problems[0]}.")
        return [pair.tokens for pair in self.pairs] or list(map(self.kind.read, self.files))

    @functools.cached_property
    def mask(self) -> DiskArray | None:
        """A byte for each token: 1 where the loss falls."""
        if not self.entry or not self.entry.masks:
            return None
        mask = concatenate([from_file(self.folder / name, "u1") for name in self.entry.masks])
        if len(mask) != len(self.tokens):
            raise UserError(f"The output is damaged: {self.folder / self.entry.masks[0]} does not match its tokens.")
        return mask

    @functools.cached_property
    def tokens(self) -> DiskArray:
        return self.pieces[0] if len(self.pieces) == 1 else concatenate(self.pieces)


def find_streams(given: str | os.PathLike[str]) -> list[Stream]:
    """`given` is a folder, a manifest, a token file, or the prefix that some files share."""
    path = Path(os.path.abspath(os.path.expanduser(given)))
    if path.is_file() and path.name.endswith(manifests.MANIFEST):
        return _streams_of(path)
    folder = path if path.is_dir() else path.parent
    if not folder.is_dir():
        raise UserError(f"There is nothing at {path}.")
    ours = _streams_in(folder)
    if path == folder:
        _require_finished(folder, ours)
        return ours or [_foreign(list(folder.iterdir()), path)]
    if named := [stream for stream in ours if _is_named(stream, path)]:
        return named
    if whole := next((stream for stream in ours if path in stream.files), None):
        return [Stream(whole.format, [file for file in whole.files if file.stem == path.stem], part_of=whole)]
    _require_finished(folder, ours)
    is_pair = _FORMATS_BY_SUFFIX.get(path.suffix) == "megatron" or not path.exists()
    prefix = path.with_suffix("") if path.exists() else path
    candidates = [Path(f"{prefix}.bin"), Path(f"{prefix}.idx")] if is_pair else [path]
    return [_foreign([file for file in candidates if file.exists()], path)]


def find_stream(given: str | os.PathLike[str]) -> Stream:
    """For callers that must not mix, say, training and validation data."""
    streams = find_streams(given)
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
        Stream(each.format, [path.parent / n for n in each.files], path, manifest, each) for each in manifest.streams
    ]


def _streams_in(folder: Path) -> list[Stream]:
    """Another tool may have a manifest.json too. Ours has a document table beside it."""
    has_table = any(folder.glob(f"*{manifests.TABLE}"))
    found = sorted(folder.glob(f"*{manifests.MANIFEST}"))
    ours = [s for path in found if has_table or b'"lmprep_format"' in path.read_bytes() for s in _streams_of(path)]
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


def _foreign(candidates: list[Path], named: Path) -> Stream:
    files = [path for path in candidates if path.suffix in _FORMATS_BY_SUFFIX and not path.name.startswith(".")]
    formats = {_FORMATS_BY_SUFFIX[path.suffix] for path in files}
    if not formats:
        raise UserError(f"There are no token files at {named}: no manifest, .h5, .npy, or .bin with its .idx.")
    if len(formats) > 1:
        raise UserError(f"{named} holds both {' and '.join(sorted(formats))} files. Name the ones to read.")
    (format,) = formats
    if format == "megatron":
        partners = {path.with_suffix(".idx" if path.suffix == ".bin" else ".bin") for path in files}
        if missing := sorted(partners.difference(files)):
            raise UserError(f"{missing[0]} is missing.")
    # HDF5 files and Megatron prefixes sort as text, as in their trainers. Slices are numbered without padding.
    width = 20 if format == "npy" else 0
    return Stream(format, sorted(files, key=lambda p: (re.sub(r"\d+", lambda n: n[0].zfill(width), p.stem), p.suffix)))
