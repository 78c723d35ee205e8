"""What one file of records is made from: frames that this job has stored, or a file of the output that it extends."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lmprep_common.storage.disk_array import DiskArray


class Frames(NamedTuple):
    """Frames that follow one another. As they lie end to end, those of JSONL are a file already."""

    data: DiskArray
    sizes: np.ndarray  # the bytes of each
    records: int


class FinishedFile(NamedTuple):
    """A file of the output that is being extended."""

    path: Path
    data: DiskArray  # its bytes
    records: int


FileContent = Frames | FinishedFile


def cut_into_files(data: DiskArray, sizes: np.ndarray, records: np.ndarray, bytes_per_file: float) -> Iterator[Frames]:
    """Cuts after each frame that brings a file to `bytes_per_file`. `sizes` and `records` are those of each batch."""
    has_frame = records > 0
    sizes = sizes[has_frame]
    records = records[has_frame]
    starts = np.append(0, np.cumsum(sizes))
    first = 0
    while first < len(sizes):
        stop = int(np.searchsorted(starts, starts[first] + bytes_per_file))
        stop = min(len(sizes), max(stop, first + 1))
        count = int(records[first:stop].sum(dtype=np.int64))
        yield Frames(data=data.part(int(starts[first]), int(starts[stop])), sizes=sizes[first:stop], records=count)
        first = stop
