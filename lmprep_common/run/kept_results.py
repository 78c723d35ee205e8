"""What an extended job takes from its old output: the data and the account of the old inputs."""

import json
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from lmprep_common.formats import npy
from lmprep_common.reading.files import InputFile
from lmprep_common.run.layout import ArrayRange, Layout
from lmprep_common.run.results import Cause, InputResults, KeyTotals
from lmprep_common.storage import manifest as manifests
from lmprep_common.storage.corpus import DROPPED_ROW
from lmprep_common.storage.disk_array import DiskArray
from lmprep_common.storage.manifest import Manifest, Recipe, TokenSetInfo
from lmprep_common.urls import without_secrets


class OldOutput(ABC):
    """The output that is extended. `places` has the number that each of its inputs has in the job."""

    def __init__(self, manifest: Manifest, folder: Path, places: list[int]) -> None:
        self.manifest = manifest
        self.folder = folder
        self.places = places
        self.numbers = {place: number for number, place in enumerate(places)}  # the other way round

    @abstractmethod
    def arrays(self) -> list[DiskArray]:
        """Returns what it holds of each of the job's arrays. In a backing array, that follows the new values."""

    @abstractmethod
    def add_files_to(self, layout: Layout) -> None:
        """Names its files to the layout, each with the range of a backing array that it holds."""


def ranges_at_end(layout: Layout, array: int, paths: list[Path], sizes: list[int]) -> dict[Path, ArrayRange]:
    """Returns where each of an old output's files lies in a backing array. They hold `sizes` values, and end it."""
    ranges = {}
    start = len(layout.backing_arrays[array]) - sum(sizes)
    for path, size in zip(paths, sizes, strict=True):
        ranges[path] = ArrayRange(array, start, start + size)
        start += size
    return ranges


class KeptResults(InputResults):
    """The account of the old output. `files` are all of the job's inputs."""

    def __init__(self, old: OldOutput, files: list[InputFile]) -> None:
        self.inputs = old.places
        self._old = old
        self._files = files
        self._bad_records = _bad_records_by_path(old)
        self.totals = [self._totals_of(info) for info in old.manifest.streams]

    def add_recipes_to(self, recipes: list[Recipe]) -> None:
        """`recipes` has the job's own for each key. Old inputs that were treated in another way keep theirs."""
        for key, total in enumerate(self.totals):
            numbers = {_way_of(recipes[key]): key}
            for source in total.sources.values():
                assert source.recipe is not None
                recipe = self._old.manifest.recipes[source.recipe]
                if _way_of(recipe) not in numbers:
                    numbers[_way_of(recipe)] = len(recipes)
                    recipes.append(recipe)
                source.recipe = numbers[_way_of(recipe)]

    def add_files_to(self, layout: Layout) -> None:
        self._old.add_files_to(layout)

    def dropped(self, key: int, input: int, causes: dict[Cause, int]) -> Iterator[np.ndarray]:
        info = self._old.manifest.streams[key]
        if not info.dropped_table:
            return
        table = npy.read(self._old.folder / info.dropped_table)
        new_causes = np.array([causes[cause] for cause in info.causes])

        def first_row_of(source: int) -> int:
            return bisect_left(range(len(table)), source, key=lambda row: table.read(row, row + 1)["source"][0])

        number = self._old.numbers[input]
        for rows in table.part(first_row_of(number), first_row_of(number + 1)).blocks():
            rows["source"] = input
            rows["cause"] = new_causes[rows["cause"]]
            yield rows.astype(DROPPED_ROW)

    def bad_records(self, input: int) -> Iterator[bytes]:
        old_path = self._old.manifest.streams[0].sources[self._old.numbers[input]].path
        for line in self._bad_records[old_path]:
            record = json.loads(line) | {"file": without_secrets(self._files[input].path)}
            yield manifests.encode(record, indent=None)

    def checksum(self, input: int) -> str | None:
        return self._old.manifest.inputs[self._old.numbers[input]].crc32

    def _totals_of(self, info: TokenSetInfo) -> KeyTotals:
        totals = KeyTotals(counts=info.counts, causes=set(info.causes))
        totals.lists_drops = bool(info.dropped_table) or not info.counts.dropped
        for place, source in zip(self._old.places, info.sources, strict=True):
            totals.sources[place] = replace(source, path=without_secrets(self._files[place].path))
        return totals


def _bad_records_by_path(old: OldOutput) -> dict[str, list[bytes]]:
    lines = defaultdict(list)
    for file in old.manifest.outputs:
        if file.name.endswith(manifests.BAD_RECORDS):
            for line in (old.folder / file.name).read_bytes().splitlines():
                lines[json.loads(line)["file"]].append(line)
    return lines


def _way_of(recipe: Recipe) -> str:
    """Returns a text that is equal for recipes that treat a document alike."""
    return json.dumps(replace(recipe, edited_by_script=False), default=vars, sort_keys=True)
