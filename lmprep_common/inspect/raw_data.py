"""Finds a recipe's raw files below the folder that the user names, and checks them."""

import hashlib
from collections import Counter
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from lmprep_common import UserError
from lmprep_common.decontamination.files import read_evaluation
from lmprep_common.inspect.moved_files import files_named
from lmprep_common.inspect.recipe_file import RawFile, RawGroup
from lmprep_common.reading.detect import format_of
from lmprep_common.reading.files import describe
from lmprep_common.storage.files import checksum_of


class Located(NamedTuple):
    """Where a group's files are, and a clause for each one that is missing or different."""

    paths: list[str]
    problems: list[str]


class RawData:
    """The folder of raw data. It may be the one that held the files, or any above it."""

    def __init__(self, folder: Path, groups: list[RawGroup]) -> None:
        self._folder = folder
        names = [PurePosixPath(file.name).name for group in groups for file in group.files]
        self._by_name = files_named(folder, names)
        self._checksums: dict[Path, str] = {}  # several jobs may have read one file

    def locate(self, group: RawGroup) -> Located:
        """Takes the first likely folder whose files are all right. If none is, it reports on the likeliest."""
        attempts = []
        for root in self._likely_roots(group):
            attempts.append(self._check(group, root))
            if not attempts[-1].problems:
                return attempts[-1]
        if group.url:
            return _remote(group)
        return attempts[0] if attempts else self._check(group, self._folder)

    def _likely_roots(self, group: RawGroup) -> list[Path]:
        """Lists the folders that hold most of the group's files, those named most like its own first."""
        held: Counter[Path] = Counter()
        by_name = {file.name: file for file in group.files}
        depths = {len(PurePosixPath(name).parts) for name in by_name}
        for last_name in {PurePosixPath(name).name for name in by_name}:
            for path in self._by_name[last_name]:
                for depth in depths:
                    if "/".join(path.parts[-depth:]) in by_name:
                        held[path.parents[depth - 1]] += 1
        most = max(held.values(), default=0)
        roots = sorted(root for root, count in held.items() if count == most)
        return sorted(roots, key=lambda root: -_shared_ending(root.parts, PurePosixPath(group.folder).parts))

    def _check(self, group: RawGroup, root: Path) -> Located:
        paths = [root / file.name for file in group.files]
        problems = [self._problem(file, path) for file, path in zip(group.files, paths, strict=True)]
        found = [problem for problem in problems if problem]
        return Located(list(map(str, paths)), found or item_problems(group, root))

    def _problem(self, file: RawFile, path: Path) -> str | None:
        if not path.is_file():
            return f"{path} is missing"
        size = path.stat().st_size
        if file.size is not None and size != file.size:
            return f"{path} is different: it has {size:,} bytes, not {file.size:,}"
        if file.crc32:
            if path not in self._checksums:
                self._checksums[path] = f"{checksum_of(path, 0, size) or 0:08x}"
            if self._checksums[path] != file.crc32:
                return f"{path} is different: it has the right size, but not the recorded checksum"
        if file.sha256:
            with path.open("rb") as opened:
                if hashlib.file_digest(opened, "sha256").hexdigest() != file.sha256:
                    return f"{path} is different: it does not have the recorded checksum"
        return None


def item_problems(group: RawGroup, root: Path) -> list[str]:
    """Names those of a group's files below `root` whose evaluation items are not the recorded ones."""
    if group.item_options is None:
        return []
    paths = [str(root / file.name) for file in group.files]
    try:
        files = [describe(path, format_of(path, text="lines")) for path in paths]
        digests = read_evaluation(files, group.item_options).digests
    except UserError as error:
        return [f"the evaluation items in {root} are different: {error}"]
    changed = [file.name for file in group.files if digests.get(file.name) != file.items]
    return [f"{root / name} is different: it holds other evaluation items" for name in changed]


def _remote(group: RawGroup) -> Located:
    """Checks files that are to be read from where they were. No login or signature was recorded for them."""
    urls = [f"{group.url}/{file.name}" for file in group.files]
    problems = []
    for url, file in zip(urls, group.files, strict=True):
        try:
            now = describe(url, "")
        except (OSError, UserError) as error:
            problems.append(f"{url} is missing: download it into the folder of raw data ({error})")
            break
        if now.size != file.size:
            problems.append(f"{url} is different: it has {now.size:,} bytes, not {file.size:,}")
        elif now.version != file.version:
            problems.append(f"{url} has another version. If its content is the same, download it to the raw data")
    return Located(urls, problems)


def _shared_ending(one: tuple[str, ...], other: tuple[str, ...]) -> int:
    count = 0
    for first, second in zip(reversed(one), reversed(other), strict=False):
        if first != second:
            break
        count += 1
    return count
