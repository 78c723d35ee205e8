"""Looks in a folder for files that a manifest knows under other paths."""

import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from lmprep_common import UserError


def files_named(folder: str | Path, names: Iterable[str]) -> dict[str, list[Path]]:
    """Gives, for each of these file names, the files of that name anywhere below `folder`."""
    root = Path(os.path.abspath(os.path.expanduser(folder)))
    if not root.is_dir():
        raise UserError(f"{root} is not a folder.")
    wanted = set(names)
    found: dict[str, list[Path]] = {name: [] for name in wanted}
    entered = set()
    for place, folders, files in os.walk(root, followlinks=True):
        real = os.path.realpath(place)
        if real in entered:  # by a link
            folders.clear()
            continue
        entered.add(real)
        folders.sort()
        for name in wanted.intersection(files):
            found[name].append(Path(place, name))
    return found


def new_places(paths: Iterable[str], folder: str) -> dict[str, str]:
    """Gives the place below `folder` of each of `paths` that has one: the file whose path ends most like its own.

    A file that suits several of them goes to those that it suits best.
    """
    old = {path: PurePosixPath(path) for path in paths}
    candidates = files_named(folder, (path.name for path in old.values()))
    # Thousands of files may share a name, so they are looked up by their endings, never compared in pairs.
    by_ending: dict[tuple[str, ...], Path] = {}
    for files in candidates.values():
        for file in files:
            for length in range(1, len(file.parts) + 1):
                by_ending.setdefault(file.parts[-length:], file)

    claims: dict[Path, dict[str, int]] = defaultdict(dict)
    for path, pure in old.items():
        for length in range(len(pure.parts), 0, -1):
            if pure.parts[-length:] in by_ending:
                claims[by_ending[pure.parts[-length:]]][path] = length
                break
    places = {}
    for file, lengths in claims.items():
        best = max(lengths.values())
        places.update({path: str(file) for path, length in lengths.items() if length == best})
    return places
