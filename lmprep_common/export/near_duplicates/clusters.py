"""From the documents' keys to the kept copy of each near-duplicate. All tables stay on disk.

Documents are known by their number in input order. Those that share a key form a *bucket*. Each is compared with the
first of its bucket alone, so a bucket of millions costs no more than its size.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from lmprep_common.export.near_duplicates.shingles import Shingler
from lmprep_common.export.near_duplicates.signatures import NO_KEY
from lmprep_common.export.selection import first_of_runs
from lmprep_common.run.pool import run_tasks, yielding
from lmprep_common.storage.disk_array import DiskArray, RawFile, from_file, scratch_path
from lmprep_common.storage.row_order import sorted_rows

# A document's link to an earlier one that it is like. The `distance` between their numbers is 0 if there is none.
LINK = np.dtype([("distance", "<i8"), ("similarity", "<f4")])
_ENTRY = np.dtype([("key", "<u8"), ("document", "<i8")])
_PAIR = np.dtype([("later", "<i8"), ("earlier", "<i8")])
_DOCUMENTS_A_TASK = 1 << 13


class ScratchArray(DiskArray):
    """An array of zeros in a temporary file, to which this process and its workers can write."""

    def __init__(self, dtype: np.dtype, length: int, scratch: Path) -> None:
        self._path = scratch_path(scratch)
        with self._path.open("wb") as file:
            file.truncate(length * dtype.itemsize)
        raw = RawFile(self._path)
        super().__init__(dtype, [length], lambda _, start, stop: raw.read(dtype, start * dtype.itemsize, stop - start))

    def write(self, start: int, values: np.ndarray) -> None:
        with self._path.open("r+b") as file:
            file.seek(start * self.dtype.itemsize)
            file.write(np.ascontiguousarray(values, self.dtype).data)


@dataclass(kw_only=True)
class Clusterer:
    """Links each document to the first of its cluster."""

    documents: DiskArray  # the span of each in `tokens`
    tokens: DiskArray
    shingler: Shingler
    threshold: float
    scratch: Path
    workers: int

    def links(self, keys_by_band: Sequence[DiskArray]) -> DiskArray:
        """A LINK for each document. It leads to a document without one, and has the similarity of those two."""
        links = ScratchArray(LINK, len(self.documents), self.scratch)
        self._in_workers(self._confirmed, self._candidates(keys_by_band), lambda found: _store(links, *found))
        _follow_to_the_first(links)
        self._in_workers(self._measured, _unmeasured(links), lambda found: _store(links, *found))
        return links

    def _candidates(self, keys_by_band: Sequence[DiskArray]) -> Iterator[np.ndarray]:
        """Gives the pairs that share a key, in blocks that each hold all pairs of some later documents."""
        paths = [scratch_path(self.scratch) for _ in keys_by_band]

        def write_pairs(band: int) -> None:
            with paths[band].open("wb") as file:
                for pairs in _pairs_in_buckets(keys_by_band[band], self.scratch):
                    file.write(pairs.data)

        self._in_workers(write_pairs, range(len(paths)), lambda _: None)
        tables = [from_file(path, _PAIR) for path in paths]
        pairs = sorted_rows(
            chain.from_iterable(table.blocks() for table in tables),
            sum(len(table) for table in tables),
            lambda block: block["later"].astype(np.uint64),
            self.scratch,
            bounds=(0, len(self.documents) + 1),
            dtype=_PAIR,
        )
        limits = range(_DOCUMENTS_A_TASK, len(self.documents) + _DOCUMENTS_A_TASK, _DOCUMENTS_A_TASK)
        return (block for block in cut_at(pairs, "later", limits, _PAIR) if len(block))

    def _confirmed(self, pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each later document, the earliest of its pairs that reaches the threshold; and their similarities."""
        pairs = pairs[np.lexsort((pairs["earlier"], pairs["later"]))]
        pairs = pairs[np.append(True, pairs[1:] != pairs[:-1])]
        # The earliest candidate of a true copy nearly always passes, which saves comparing the others.
        firsts = first_of_runs(pairs["later"])
        is_earliest = firsts == np.arange(len(pairs))
        similarities = np.zeros(len(pairs))
        similarities[is_earliest] = self._similarities(pairs[is_earliest])
        is_open = ~is_earliest & (similarities[firsts] < self.threshold)
        similarities[is_open] = self._similarities(pairs[is_open])
        passing = np.flatnonzero(similarities >= self.threshold)
        _, earliest = np.unique(pairs["later"][passing], return_index=True)
        return pairs[passing[earliest]], similarities[passing[earliest]]

    def _measured(self, pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return pairs, self._similarities(pairs)

    def _similarities(self, pairs: np.ndarray) -> np.ndarray:
        later = self.documents.take(pairs["later"])
        earlier = self.documents.take(pairs["earlier"])
        return self.shingler.similarities(self.tokens, later, earlier)

    def _in_workers(self, work: Callable[[Any], Any], tasks: Iterable[Any], receive: Callable[[Any], None]) -> None:
        is_one_task = len(self.documents) <= _DOCUMENTS_A_TASK
        in_workers(work, tasks, 0 if is_one_task else self.workers, receive)


def in_workers(work: Callable[[Any], Any], tasks: Iterable[Any], workers: int, receive: Callable[[Any], None]) -> None:
    """Does the tasks in any order, and hands each result that is not None to `receive`, in this process."""

    def receive_result(result: Any) -> None:
        if result is not None:
            receive(result)

    run_tasks(yielding(lambda task: [work(task)]), tasks, workers, receive_result)


def cut_at(blocks: Iterable[np.ndarray], column: str, limits: Iterable[int], dtype: np.dtype) -> Iterator[np.ndarray]:
    """Regroups rows that are sorted by `column`. For each limit in turn, it gives the rows that are left below it."""
    source = iter(blocks)
    rest = np.empty(0, dtype)
    for limit in limits:
        taken = []
        while not len(rest) or rest[column][-1] < limit:
            block = next(source, None)
            if block is None:
                break
            taken.append(rest)
            rest = block
        count = bisect_left(rest[column], limit)
        yield np.concatenate([*taken, rest[:count]])
        rest = rest[count:]


def _pairs_in_buckets(keys: DiskArray, scratch: Path) -> Iterator[np.ndarray]:
    """Pairs each document with the first that has its key."""

    def entries() -> Iterator[np.ndarray]:
        first = 0
        for block in keys.blocks():
            places = np.flatnonzero(block != NO_KEY)
            found = np.empty(len(places), _ENTRY)
            found["key"] = block[places]
            found["document"] = first + places
            first += len(block)
            yield found

    carried = np.empty(0, _ENTRY)  # the first of the last bucket, which may go on in the next block
    for block in sorted_rows(entries(), len(keys), lambda found: found["key"], scratch, dtype=_ENTRY):
        both = np.concatenate([carried, block])
        firsts = first_of_runs(both["key"])
        later = np.flatnonzero(firsts != np.arange(len(both)))
        yield _pairs(both["document"][later], both["document"][firsts[later]])
        carried = both[firsts[-1:]]


def _pairs(later: np.ndarray, earlier: np.ndarray) -> np.ndarray:
    pairs = np.empty(len(later), _PAIR)
    pairs["later"] = later
    pairs["earlier"] = earlier
    return pairs


def _store(links: ScratchArray, pairs: np.ndarray, similarities: np.ndarray) -> None:
    """Links the later documents of `pairs`, which are sorted and near each other."""
    if len(pairs):
        first = int(pairs["later"][0])
        block = links.read(first, int(pairs["later"][-1]) + 1)
        block["distance"][pairs["later"] - first] = pairs["later"] - pairs["earlier"]
        block["similarity"][pairs["later"] - first] = similarities
        links.write(first, block)


def _follow_to_the_first(links: ScratchArray) -> None:
    """Lengthens each link that leads to a linked document, until none does. Its similarity is then NaN."""
    first = 0
    for block in links.blocks():
        unsure = np.flatnonzero(block["distance"])
        while len(unsure):  # each round halves the chains within this block; earlier blocks have none left
            further = links.take(first + unsure - block["distance"][unsure])["distance"]
            unsure = unsure[further > 0]
            block["distance"][unsure] += further[further > 0]
            block["similarity"][unsure] = np.nan
            links.write(first, block)
        first += len(block)


def _unmeasured(links: DiskArray) -> Iterator[np.ndarray]:
    """The pairs whose link has no similarity, a task's worth at a time."""
    for first in range(0, len(links), _DOCUMENTS_A_TASK):
        block = links.read(first, min(first + _DOCUMENTS_A_TASK, len(links)))
        places = np.flatnonzero(np.isnan(block["similarity"]))
        if len(places):
            yield _pairs(first + places, first + places - block["distance"][places])
