"""Arrow's stream and file formats, as `datasets` and Feather write them."""

import os
from collections.abc import Iterator
from typing import IO, Any

from lmprep_common.reading.batches import Batch, ReadOptions
from lmprep_common.reading.files import InputFile
from lmprep_common.reading.readers.tables import TableBatch, gather_rows

_FILE_MAGIC = b"ARROW1"
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


def arrow_batches(file: InputFile, raw: IO[bytes], options: ReadOptions) -> Iterator[Batch]:
    import pyarrow.ipc

    is_stream = raw.read(len(_FILE_MAGIC)) != _FILE_MAGIC
    raw.seek(0)
    one_thread = pyarrow.ipc.IpcReadOptions(use_threads=False)
    if is_stream:
        stored = iter(pyarrow.ipc.open_stream(raw, options=one_thread))
    else:
        reader = pyarrow.ipc.open_file(raw, options=one_thread)
        stored = map(reader.get_batch, range(reader.num_record_batches))
    rows_before = 0
    for rows in gather_rows(_Slicer(stored).next_rows, options.batch_bytes):
        yield TableBatch(rows=rows, lines_before=rows_before)
        rows_before += len(rows)
    if is_stream and not _ends_here(raw):
        raise EOFError("the stream's end marker is not at its end")


class _Slicer:
    """Hands out the rows of a file's record batches, however large those are, a few at a time."""

    def __init__(self, stored: Iterator[Any]) -> None:
        self._stored = stored
        self._held: Any = ()

    def next_rows(self, count: int) -> Any:
        while not len(self._held):
            try:
                self._held = next(self._stored)
            except StopIteration:
                return None
            self._held.validate(full=True)  # or a damaged offset would crash the process
        rows = self._held[:count]
        self._held = self._held[count:]
        return rows


def _ends_here(raw: IO[bytes]) -> bool:
    """Whether nothing is left to read, and the last bytes are the end marker. pyarrow asks for neither."""
    if raw.read(1):
        return False
    raw.seek(-len(_END_OF_STREAM), os.SEEK_END)
    return raw.read(len(_END_OF_STREAM)) == _END_OF_STREAM
