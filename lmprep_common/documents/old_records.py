"""The records that an extended filter job takes from its old output."""

import functools
from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path

import numpy as np

from lmprep_common.documents.frames import FinishedFile
from lmprep_common.documents.record_set import RecordSet
from lmprep_common.run.kept_results import OldOutput, ranges_at_end
from lmprep_common.run.layout import ArrayRange, Layout
from lmprep_common.storage.disk_array import DiskArray, as_backing_array, from_file


class OldRecords(OldOutput):
    """Each of its files holds the records of one input, so the files are kept whole."""

    def __init__(self, manifest_path: Path, places: list[int]) -> None:
        self._set = RecordSet(manifest_path.absolute())
        super().__init__(self._set.manifest, self._set.folder, places)
        # The first record of each old input, and then the number of all.
        self._bounds = list(accumulate((source.documents for source in self._set.info.sources), initial=0))
        self._ranges: dict[Path, ArrayRange] = {}

    @functools.cached_property
    def _file_bytes(self) -> list[DiskArray]:
        self._set.require_intact(self._set.files)
        return [from_file(path, np.uint8) for path in self._set.files]

    def arrays(self) -> list[DiskArray]:
        return [as_backing_array(self._file_bytes)]

    def add_files_to(self, layout: Layout) -> None:
        self._ranges = ranges_at_end(layout, 0, self._set.files, [len(data) for data in self._file_bytes])
        layout.add_finished(self._set, self._ranges)

    def files_of(self, input: int, layout: Layout) -> Iterator[FinishedFile]:
        """Yields the files of one of the job's inputs. `layout` must have been given them by `add_files_to`."""
        records = self._records_of(input)
        firsts = self._set.first_records
        for number in range(bisect_left(firsts, records.start), bisect_left(firsts, records.stop)):
            path = self._set.files[number]
            place = self._ranges[path]
            data = layout.backing_arrays[place.array].part(place.start, place.stop)
            yield FinishedFile(path=path, data=data, records=self._set.info.documents_by_file[number])

    def rows_of(self, input: int) -> Iterator[np.ndarray]:
        """Yields the rows of one of the job's inputs, with the number that it has now."""
        records = self._records_of(input)
        for rows in self._set.table.part(records.start, records.stop).blocks():
            rows["source"] = input
            yield rows

    def _records_of(self, input: int) -> range:
        number = self.numbers[input]
        return range(self._bounds[number], self._bounds[number + 1])
