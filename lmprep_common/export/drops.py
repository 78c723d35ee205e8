"""The documents that an export's steps drop, kept on disk until the splits are known."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lmprep_common.storage.corpus import ROW
from lmprep_common.storage.disk_array import DiskArray, from_file, scratch_path
from lmprep_common.storage.kept_table import KEPT_ROW

DROP = np.dtype([*((name, ROW[name]) for name in ("start", "hash", "line", "source", "copy")), ("kept", KEPT_ROW)])


class DropList(NamedTuple):
    """The documents that one split lost for one reason."""

    reason: str
    size: int
    repeats: int  # of those, how many were a second or later copy in a mix
    blocks: Callable[[], Iterator[np.ndarray]]  # of DROP, in no certain order


class DropLedger:
    """Has a file for each reason, in the order of the steps."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._paths: dict[str, Path] = {}

    def add_reason(self, reason: str) -> None:
        """Gives a reason its place in the order. Steps run lazily, so their first drops may come in any order."""
        if reason not in self._paths:
            self._paths[reason] = scratch_path(self._scratch)
            self._paths[reason].touch()

    def has_reason(self, reason: str) -> bool:
        """Whether a step drops for this reason, even if it has found nothing to drop."""
        return reason in self._paths

    def record(
        self, reason: str, rows: np.ndarray, kept: np.ndarray | None = None, similarity: np.ndarray | float = 1.0
    ) -> None:
        """Notes dropped rows. For duplicates, `kept` has the row of each one's kept copy."""
        if not len(rows):
            return
        drops = np.zeros(len(rows), DROP)
        for name in ("start", "hash", "line", "source", "copy"):
            drops[name] = rows[name]
        if kept is None:
            drops["kept"]["similarity"] = np.nan
        else:
            drops["kept"]["source"] = kept["source"]
            drops["kept"]["line"] = kept["line"]
            drops["kept"]["similarity"] = similarity
        with self._paths[reason].open("ab") as file:
            file.write(drops.data)

    def by_split(self, split_of: Callable[[np.ndarray], np.ndarray], split_count: int) -> list[list[DropList]]:
        """The drops of each split, once the steps are done. `split_of` gives the number of each row's split."""
        lists: list[list[DropList]] = [[] for _ in range(split_count)]
        for reason, path in self._paths.items():
            drops = from_file(path, DROP)
            sizes = np.zeros(split_count, np.int64)
            repeats = np.zeros(split_count, np.int64)
            for block in drops.blocks():
                numbers = split_of(block)
                sizes += np.bincount(numbers, minlength=split_count)
                repeats += np.bincount(numbers[block["copy"] > 0], minlength=split_count)
            for number in np.flatnonzero(sizes).tolist():
                blocks = _of_split(drops, split_of, number)
                lists[number].append(DropList(reason, int(sizes[number]), int(repeats[number]), blocks))
        return lists


def _of_split(
    drops: DiskArray, split_of: Callable[[np.ndarray], np.ndarray], number: int
) -> Callable[[], Iterator[np.ndarray]]:
    return lambda: (block.compress(split_of(block) == number) for block in drops.blocks())
