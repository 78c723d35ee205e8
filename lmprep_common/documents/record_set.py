"""The finished output of a filter job, opened."""

import functools
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate, islice
from pathlib import Path

import numpy as np

from lmprep_common import UserError
from lmprep_common.documents.format import Documents
from lmprep_common.reading.batches import BadRecord, ReadOptions
from lmprep_common.reading.detect import format_of
from lmprep_common.reading.files import describe
from lmprep_common.reading.records import Record, records_of
from lmprep_common.storage import manifest as manifests
from lmprep_common.storage.corpus import ROW, with_columns, with_offsets
from lmprep_common.tokens.own_set import OwnSet


class RecordSet(OwnSet):
    """The records that a filter job kept. They count from 0 across its files, as the rows of its table do."""

    def __init__(self, manifest_path: Path) -> None:
        manifest = manifests.load(manifest_path)
        if len(manifest.streams) != 1 or len(manifest.streams[0].files) != len(manifest.streams[0].documents_by_file):
            raise UserError(f"{manifest_path} is damaged.")
        super().__init__(manifest_path, manifest, manifest.streams[0], Documents)

    @functools.cached_property
    def first_records(self) -> list[int]:
        """The number of each file's first record."""
        return list(accumulate(self.info.documents_by_file[:-1], initial=0))

    def rows(self) -> Iterator[np.ndarray]:
        return with_offsets(with_columns(block, ROW) for block in self.table.blocks())

    def records(self) -> Iterator[Record]:
        for path in self.files:
            yield from self._records_in(path)

    def text(self, number: int) -> str:
        file = bisect_right(self.first_records, number) - 1
        path = self.files[file]
        for record in islice(self._records_in(path), number - self.first_records[file], None):
            text = record.text(self.recipes[0].key)
            if not isinstance(text, BadRecord):
                return text
            break
        raise UserError(f"The text of record {number} cannot be read from {path}. action=verify looks for damage.")

    def _records_in(self, path: Path) -> Iterator[Record]:
        self.require_intact([path])
        return records_of(describe(str(path), format_of(str(path))), ReadOptions.from_stored(self.recipes[0].reading))
