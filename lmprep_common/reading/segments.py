"""Reads any input file as batches. The cuts depend on its bytes and `batch_bytes` alone.

A *segment* is what can be read without reading what precedes it, and is known from the file's size: a byte range
of plain text, the Parquet row groups that start in a byte range, or all of a compressed file. A segment gives one
or more *batches*, the units of work and of resuming.
"""

import functools
import io
from collections.abc import Generator, Iterator
from typing import IO

from lmprep_common.reading.batches import Batch, ReadOptions
from lmprep_common.reading.detect import HEAD_BYTES, actual_format, require_kind
from lmprep_common.reading.files import InputFile, opened, require_unchanged, translate_read_errors
from lmprep_common.reading.readers.lines import LineBatch
from lmprep_common.reading.readers.registry import imported, line_batch_of
from lmprep_common.reading.readers.text import text_batches
from lmprep_common.urls import is_url

_TYPICAL_COMPRESSION = 3
_REMOTE_BATCHES = 16  # in a segment, whose first request is the only one waited for

# The readers of binary formats that are read from their start. Each takes the file, its stream and the options.
_CONTAINER_READERS = {
    "arrow": "arrow:arrow_batches",
    "tar": "archives:tar_batches",
    "zip": "archives:zip_batches",
    "dat": "archives:dat_batches",
}


def is_splittable(file: InputFile) -> bool:
    """Whether the file can have more than one segment."""
    if file.format == "parquet":
        return True
    return line_batch_of(file.format) is not None and not file.compression


def segment_count(file: InputFile, batch_bytes: int) -> int:
    if not is_splittable(file) or not file.size:
        return 1
    return (file.size - 1) // _segment_bytes(file, batch_bytes) + 1


def expected_text_bytes(file: InputFile) -> int:
    """A rough measure of the work in a file, from its name and size."""
    if file.compression or file.outer_format in ("parquet", "zip"):
        return file.size * _TYPICAL_COMPRESSION
    return file.size


def segment_text_bytes(file: InputFile, segment: int, batch_bytes: int) -> int:
    """A rough measure of the work in a segment. It opens a Parquet file, since one row group may be all of it."""
    segment_bytes = _segment_bytes(file, batch_bytes)
    if file.format == "parquet" and file.size > segment_bytes:
        from lmprep_common.reading.readers.parquet import parquet_bytes  # on use, for start-up time

        with translate_read_errors(file.path):
            return parquet_bytes(file, segment, segment_bytes) * _TYPICAL_COMPRESSION
    return expected_text_bytes(file) // segment_count(file, batch_bytes)


def read_segment(file: InputFile, segment: int, options: ReadOptions) -> Generator[Batch, None, None]:
    """The segment's batches. There is at least one, and the final one is marked `last`."""
    with translate_read_errors(file.path):
        held: Batch | None = None
        for batch in _segment_batches(file, segment, options):
            if held:
                require_unchanged(file)
                yield _placed(held, file, segment)
            held = batch
        require_unchanged(file)
    if not held:
        from lmprep_common.reading.readers.archives import MembersBatch  # on use, for start-up time

        held = MembersBatch()
    final = _placed(held, file, segment)
    final.last = True
    yield final


def count_lines_before(file: InputFile, segment: int, options: ReadOptions) -> int:
    """Reads a plain file up to a segment. It is slow, and meant for an error message."""
    count = 0
    for earlier in range(segment):
        for batch in read_segment(file, earlier, options):
            if isinstance(batch, LineBatch):
                count += batch.count_lines()
    return count


def _placed(batch: Batch, file: InputFile, segment: int) -> Batch:
    batch.file = file
    batch.segment = segment
    return batch


def _segment_bytes(file: InputFile, batch_bytes: int) -> int:
    if is_url(file.path):
        return batch_bytes * _REMOTE_BATCHES
    return batch_bytes


def _segment_batches(file: InputFile, segment: int, options: ReadOptions) -> Iterator[Batch]:
    if not file.size:
        return
    segment_bytes = _segment_bytes(file, options.batch_bytes)
    if file.format == "parquet":
        from lmprep_common.reading.readers.parquet import parquet_batches  # on use, for start-up time

        yield from parquet_batches(file, segment, segment_bytes, options)
        return
    start = segment * segment_bytes
    end = min(start + segment_bytes, file.size) if is_splittable(file) else file.size
    likely_overhang = segment_bytes // 256  # of the record that the segment's end cuts
    with io.BufferedReader(opened(file, [(start, end + likely_overhang)])) as raw:
        if segment:
            head = _head_of(file)
        else:
            head = raw.raw.read(HEAD_BYTES) or b""
            raw.raw.seek(0)
        batch_type = None
        if is_splittable(file):
            batch_type = line_batch_of(actual_format(head, file.format, file.path, is_guessed=file.is_format_guessed))
        if batch_type:
            yield from _range_batches(batch_type, file, raw, range(start, end, options.batch_bytes), options)
        elif segment == 0:  # a JSON array has segments by its name, yet can only be read from the start
            yield from _with_stored_bytes(_whole_file_batches(file, raw, head, options), raw)


@functools.lru_cache(maxsize=2)
def _head_of(file: InputFile) -> bytes:
    """A file's first bytes. They are kept, or each segment of a remote file would cost one more request."""
    with opened(file, [(0, HEAD_BYTES)]) as raw:
        return bytes(raw.read(HEAD_BYTES))


def _range_batches(
    batch_type: type[LineBatch], file: InputFile, raw: IO[bytes], starts: range, options: ReadOptions
) -> Iterator[Batch]:
    lines = 0
    for start in starts:
        batch = batch_type.of_range(raw, start, file.size, options)
        batch.lines_in_segment = lines
        yield batch
        if start != starts[-1]:  # most segments are one batch, whose lines need no counting
            lines += batch.count_lines()


def _whole_file_batches(file: InputFile, raw: IO[bytes], head: bytes, options: ReadOptions) -> Iterator[Batch]:
    require_kind(head, file.compression or file.outer_format, file.path)
    if file.outer_format in _CONTAINER_READERS:
        return imported(_CONTAINER_READERS[file.outer_format])(file, raw, options)
    return text_batches(raw, file.compression, file.format, file.path, options, file.is_format_guessed)


def _with_stored_bytes(batches: Iterator[Batch], raw: IO[bytes]) -> Iterator[Batch]:
    """Gives each batch the bytes by which it took the reading further. A zip is not read in order."""
    furthest = 0
    for batch in batches:
        position = max(furthest, raw.tell())
        batch.stored_bytes = position - furthest
        furthest = position
        yield batch
