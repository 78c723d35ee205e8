"""Reads any input file as batches. The cuts depend on its bytes and `batch_bytes` alone.

A *segment* is what can be read without reading what precedes it, and is known from the file's size: a byte range
of plain text, the Parquet row groups that start in a byte range, or all of a compressed file. A segment gives one
or more *batches*, the units of work and of resuming.
"""

import io
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import IO

from lmprep_common import UserError
from lmprep_common.reading import parquet
from lmprep_common.reading.batches import (
    BY_LINE,
    Batch,
    ReadOptions,
    count_lines,
    plain_range,
    read_at_most,
    stream_batches,
)
from lmprep_common.reading.first_bytes import HEAD_BYTES, actual_format, starts_as_jsonl
from lmprep_common.reading.inputs import InputFile, compression_of, format_of
from lmprep_common.reading.streams import decompressed, signs_of_damage, tar_members, zip_members

_TYPICAL_COMPRESSION = 3


def is_splittable(file: InputFile) -> bool:
    return file.format == "parquet" or (file.format in BY_LINE and not file.compression)


def segment_count(file: InputFile, batch_bytes: int) -> int:
    return max(1, -(-file.size // batch_bytes)) if is_splittable(file) else 1


def expected_text_bytes(file: InputFile) -> int:
    """A rough measure of the work in a file, from its name and size."""
    packed = file.compression or file.format == "parquet" or file.format.startswith("zip")
    return file.size * (_TYPICAL_COMPRESSION if packed else 1)


def segment_text_bytes(file: InputFile, segment: int, batch_bytes: int) -> int:
    """The same for one segment. It opens a Parquet file, since one row group may be all of it."""
    if file.format == "parquet" and file.size > batch_bytes:
        with reading(file.path):
            return parquet.stored_bytes(file.path, segment, batch_bytes) * _TYPICAL_COMPRESSION
    return expected_text_bytes(file) // segment_count(file, batch_bytes)


@contextmanager
def reading(place: str) -> Iterator[None]:
    try:
        yield
    except signs_of_damage() as error:
        if isinstance(error, OSError) and error.errno:
            raise UserError(f"Cannot read {place}: {error.strerror}.") from None
        raise UserError(
            f"{place} is truncated, corrupt or not what its name says ({error}). Fetch it again or leave it out."
        ) from None


def read_segment(file: InputFile, segment: int, options: ReadOptions) -> Iterator[Batch]:
    """The segment's batches: at least one, and the final one is marked `last`."""
    with reading(file.path), open(file.path, "rb") as raw:
        held: Batch | None = None
        for batch in _segment_batches(file, raw, segment, options):
            if held:
                yield held
            held = batch
            _require_unchanged(file, raw)
        _require_unchanged(file, raw)
    held = held or Batch("members", [])
    held.last = True
    yield held


def count_lines_before(file: InputFile, segment: int, options: ReadOptions) -> int:
    """For an error message about a range of a plain file."""
    earlier = (batch for number in range(segment) for batch in read_segment(file, number, options))
    return sum(count_lines(batch.payload, batch.kind) for batch in earlier if batch.payload)


def shard_batches(shard: Batch, options: ReadOptions) -> Iterator[Batch]:
    """Unpacks an OpenWebText shard found inside a tar. That is left to the worker, as xz is most of the work."""
    return _archive_batches(tar_members(decompressed(io.BytesIO(shard.payload), "xz")), "auto", "", options)


def _require_unchanged(file: InputFile, raw: IO[bytes]) -> None:
    status = os.fstat(raw.fileno())
    if (status.st_size, status.st_mtime_ns) != (file.size, file.mtime_ns):
        raise UserError(f"{file.path} changed while it was read. Run again, with overwrite=true, once it is whole.")


def _segment_batches(file: InputFile, raw: IO[bytes], segment: int, options: ReadOptions) -> Iterator[Batch]:
    if file.size == 0:
        return
    head = os.pread(raw.fileno(), HEAD_BYTES, 0)
    format = actual_format(head, "packed" if file.compression else file.format, file.path)
    if format == "parquet":
        for rows, rows_before, size in parquet.read_rows(file.path, segment, options.batch_bytes):
            yield Batch("parquet", rows, rows_before, stored_bytes=size)
    elif format in BY_LINE:
        yield plain_range(raw, format, segment * options.batch_bytes, file.size, options)
    elif segment == 0:  # a JSON array has segments by its name, yet can only be read from the start
        position = 0
        for batch in _whole_file_batches(file, raw, options):
            batch.stored_bytes, position = max(0, raw.tell() - position), max(position, raw.tell())
            yield batch


def _whole_file_batches(file: InputFile, raw: IO[bytes], options: ReadOptions) -> Iterator[Batch]:
    container, _, member_format = file.format.partition(":")
    if container == "zip":
        yield from _archive_batches(zip_members(raw), member_format, file.path, options)
        return
    stream = decompressed(raw, file.compression)
    if container == "tar":
        yield from _archive_batches(tar_members(stream), member_format, file.path, options)
    elif container == "dat":
        yield from _archive_batches(_dat_members(stream, options), "whole", file.path, options)
    else:
        yield from stream_batches(stream, file.format, file.path, options)


def _archive_batches(
    members: Iterable[tuple[str, IO[bytes]]], input_format: str, place: str, options: ReadOptions
) -> Iterator[Batch]:
    documents: list[tuple[str, bytes]] = []
    size = count = 0
    for name, file in members:
        if name.rpartition("/")[2].startswith(("._", ".DS_Store")):  # added by macOS to any archive it makes
            continue
        format = format_of(name, input_format, unnamed="jsonl" if compression_of(name) else "")
        if not format:  # as in wiki_zh's zip, whose JSONL members have no ending
            file = io.BufferedReader(file)  # type: ignore[type-var]
            format = "jsonl" if starts_as_jsonl(file.peek(HEAD_BYTES)) else "whole"
        is_document = format == "whole" and not compression_of(name)
        if is_document:
            documents.append((name, read_at_most(file, options.max_record_bytes + 1)))
            size += len(name) + len(documents[-1][1]) + 64
        if documents and (size >= options.batch_bytes or not is_document):
            yield Batch("members", documents, count)
            documents, size, count = [], 0, count + len(documents)
        if not is_document:
            with reading(f"{place} ({name})"):
                yield from _member_batches(name, file, format, place, options)
    if documents:
        yield Batch("members", documents, count)


def _member_batches(name: str, file: IO[bytes], format: str, place: str, options: ReadOptions) -> Iterator[Batch]:
    if name.lower().endswith("_data.xz"):
        data = read_at_most(file, options.max_record_bytes + 1)
        if len(data) > options.max_record_bytes:
            raise UserError(f"{place} ({name}) is larger than max_record_bytes. Raise that, or unpack the archive.")
        yield Batch("shard", data, member=name)
    elif format in (*BY_LINE, "whole", "jsonl_or_lines"):
        stream = decompressed(file, compression_of(name))
        for batch in stream_batches(stream, format, f"{place} ({name})", options):
            batch.member = name
            yield batch
    else:
        raise UserError(f"{place} holds {name}, which cannot be read inside an archive. Unpack the archive first.")


def _dat_members(stream: IO[bytes], options: ReadOptions) -> Iterator[tuple[str, IO[bytes]]]:
    """lm_dataformat's oldest container: 16 digits of length, then the text."""
    while header := stream.read(16):
        if len(header) < 16 or not header.isdigit():
            raise EOFError("a record does not start with 16 digits")
        remaining = int(header)
        data = stream.read(min(remaining, options.max_record_bytes + 1))
        remaining -= len(data)
        while remaining and (skipped := stream.read(min(remaining, 1 << 20))):
            remaining -= len(skipped)
        if remaining:
            raise EOFError("it ends in the middle of a record")
        yield "", io.BytesIO(data)
