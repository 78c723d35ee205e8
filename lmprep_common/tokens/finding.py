"""Finds finished token files: ours by their manifest, other tools' by their names."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from lmprep_common import UserError
from lmprep_common.formats.foreign import detect, files_named_by
from lmprep_common.formats.registry import FORMATS
from lmprep_common.reading.inputs import expand, patterns_of
from lmprep_common.settings import TokenizerSettings
from lmprep_common.storage import manifest as manifests
from lmprep_common.tokens.foreign import ForeignTokenSet, PartialTokenSet
from lmprep_common.tokens.given_tokenizer import GivenTokenizer
from lmprep_common.tokens.own import OwnTokenSet
from lmprep_common.tokens.token_set import TokenSet

PathName = str | os.PathLike[str]

_SPLIT_FOLDERS = ("train", "val")  # of an export, whose manifest lies above them
# A job's work folder, or the one that records its state.
_HIDDEN_FOLDER = re.compile(r"\.(?P<prefix>.*)lmprep-(work-.*|status)", re.DOTALL)


class UnfinishedError(UserError):
    """The path leads to a job that has been launched and has no manifest yet. `folder` is its `output_dir`."""

    def __init__(self, folder: Path) -> None:
        super().__init__(f"The job in {folder} is not finished. inspect_tokens.py action=summary says what is missing.")
        self.folder = folder


class NoTokensError(UserError):
    """The path leads to an output of records, which documents/ opens."""

    def __init__(self, folder: Path) -> None:
        super().__init__(f"{folder} holds records, not tokens. Read its files, or give it to a preparing script.")


class Finder:
    """Opens the token sets at any number of paths, and reads each folder's manifests once.

    A path is a folder, a manifest, a token file, or the prefix that some files share. `tokenizer` is for files that
    carry none, and `dtype` for those without a header.
    """

    def __init__(self, tokenizer: TokenizerSettings | None = None, dtype: str | None = None) -> None:
        self._given = GivenTokenizer.of(tokenizer)
        self._dtype = dtype
        self._by_folder: dict[Path, list[OwnTokenSet]] = {}

    def all_at(self, path: PathName) -> list[TokenSet]:
        found = self._find(absolute(path))
        for token_set in found:
            token_set.require_given_tokenizer_fits()
        return found

    def one_at(self, path: PathName) -> TokenSet:
        """The only set at `path`, for callers that must not mix, say, training and validation data."""
        found = self.all_at(path)
        if len(found) > 1:
            names = ", ".join(token_set.path for token_set in found)
            raise UserError(f"{path} holds several sets of tokens. Name one: {names}.")
        return found[0]

    def of_manifest(self, path: Path) -> list[OwnTokenSet]:
        manifest = manifests.load(path)
        if not manifest.streams:
            raise UserError(f"{path} is damaged.")
        if manifest.kind is manifests.JobKind.FILTER:
            raise NoTokensError(path.parent)
        token_sets = []
        for info in manifest.streams:
            if info.format not in FORMATS:
                raise UserError(f"{path} has the format {info.format}, which only its own script can read.")
            token_sets.append(OwnTokenSet(path, manifest, info, FORMATS[info.format], self._given))
        return token_sets

    def ours_in(self, folder: Path) -> list[OwnTokenSet]:
        """The sets of the manifests in `folder` or, if it is a split's folder, those of its export that lie in it."""
        if folder not in self._by_folder:
            ours = []
            for path in manifests_in(folder):
                with suppress(NoTokensError):  # another job's tokens may lie beside those
                    ours += self.of_manifest(path)
            if not ours and _may_be_a_split(folder):
                ours = [each for each in self.ours_in(folder.parent) if each.files[0].is_relative_to(folder)]
            self._by_folder[folder] = ours
        return self._by_folder[folder]

    def _find(self, path: Path) -> list[TokenSet]:
        if path.is_file() and path.name.endswith(manifests.MANIFEST):
            return list(self.of_manifest(path))
        if path.is_dir():
            return self._in_folder(path)
        if not path.parent.is_dir():
            raise UserError(f"There is nothing at {path}.")
        return self._by_name(path)

    def _in_folder(self, folder: Path) -> list[TokenSet]:
        ours = self.ours_in(folder)
        _require_finished(folder, ours)
        if ours:
            return list(ours)
        if manifests_in(folder):
            raise NoTokensError(folder)
        return [self._foreign(list(folder.iterdir()), folder)]

    def _by_name(self, path: Path) -> list[TokenSet]:
        """`path` is a file or a prefix."""
        ours = self.ours_in(path.parent)
        named: list[TokenSet] = [token_set for token_set in ours if _is_named_by(token_set, path)]
        if named:
            return named
        for whole in ours:
            if path in whole.files:
                return [self._part_of(whole, path)]
        _require_finished(path.parent, ours)
        return [self._foreign(files_named_by(path), path)]

    def _part_of(self, whole: OwnTokenSet, path: Path) -> TokenSet:
        if whole.info.packing:
            raise UserError(f"{path} is only a part of a packed output. Name all of it: {whole.path}.")
        stem = path.stem
        return PartialTokenSet(whole, [file for file in whole.files if file.stem == stem], self._given)

    def _foreign(self, candidates: list[Path], named: Path) -> TokenSet:
        found = detect(candidates, named, self._dtype)
        return ForeignTokenSet(found.format, found.files, self._dtype, self._given)


def find_token_set(path: PathName, tokenizer: TokenizerSettings | None = None, dtype: str | None = None) -> TokenSet:
    """Opens an output's folder, a token file or a prefix. The rest is only for other tools' files."""
    return Finder(tokenizer, dtype).one_at(path)


def token_sets_of(manifest_path: PathName) -> list[OwnTokenSet]:
    """The sets of one finished job, in the order of its keys or splits."""
    return Finder().of_manifest(absolute(manifest_path))


def paths_of(given: Any) -> list[str]:
    """The paths that an `input` key names, absolute and sorted. A prefix is kept although no file has that name.

    Our own files are replaced by the path of their set, since its table and checksums are for all of them.
    """
    paths: set[Path] = set()
    for pattern in patterns_of(given):
        paths.update(absolute(path) for path in expand(pattern) or [pattern])
    finder = Finder()
    for folder in {path.parent for path in paths if path.is_file()}:
        for token_set in finder.ours_in(folder):
            named = paths.intersection(token_set.files)
            if not named:
                continue
            if {path.stem for path in named} != {path.stem for path in token_set.files}:
                raise UserError(f"{min(named)} is only a part of an output. Name all of it: {token_set.path}.")
            paths -= named
            paths.add(Path(token_set.path))
    return sorted(str(path) for path in paths)


def absolute(path: PathName) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))


def _may_be_a_split(folder: Path) -> bool:
    """Tells whether the folder is named as an export's `train`, `val` or `val/SOURCE`."""
    return folder.name in _SPLIT_FOLDERS or folder.parent.name == "val"


def manifests_in(folder: Path) -> list[Path]:
    """Lists our manifests in a folder. Another tool may have a manifest.json too."""
    found = sorted(folder.glob(f"*{manifests.MANIFEST}"))
    marked = [path for path in found if b'"lmprep_format"' in path.read_bytes()]
    if not marked and any(folder.glob(f"*{manifests.TABLE}")):
        return found  # beside our table they must be ours, so loading will say that they are damaged
    return marked


def _is_named_by(token_set: OwnTokenSet, path: Path) -> bool:
    """Whether `path` is the set's own path, its job's prefix, or its only file or pair."""
    if str(path) == token_set.path or Path(f"{path}.{manifests.MANIFEST}") == token_set.manifest_path:
        return True
    return len(token_set.token_files) == 1 and path in token_set.files


def _require_finished(folder: Path, ours: list[OwnTokenSet]) -> None:
    """Refuses a folder whose files would otherwise pass for all the tokens, or for another tool's."""
    places = [folder]
    while _may_be_a_split(places[-1]):
        places.append(places[-1].parent)
    for place in places:
        for hidden in place.glob(".*lmprep-*"):
            of_job = _HIDDEN_FOLDER.fullmatch(hidden.name)
            if of_job and not (place / f"{of_job['prefix']}{manifests.MANIFEST}").exists():
                raise UnfinishedError(place)
    tables = {path.name for path in folder.glob(f"*{manifests.TABLE}")}
    orphans = tables - {token_set.info.table for token_set in ours}
    if manifests.TABLE in orphans and folder / manifests.MANIFEST in manifests_in(folder):
        orphans.remove(manifests.TABLE)  # it is of an output without tokens
    if orphans:
        raise UserError(f"{folder} has {min(orphans)} but not its {manifests.MANIFEST}, so it may be a partial copy.")
