"""Reads any input file as batches. The cuts depend on its bytes and `batch_bytes` alone.

A *segment* is what can be read without reading what precedes it, and is known from the file's size: a byte range
of plain text, the Parquet row groups that start in a byte range, or all of a compressed file. A segment gives one
or more *batches*, the units of work and of resuming.
"""

import io
from collections.abc import Iterable, Iterator
from typing import IO

from lmprep_common import UserError
from lmprep_common.reading import tables
from lmprep_common.reading.batches import (
    BY_LINE,
    BY_ROW,
    Batch,
    ReadOptions,
    count_lines,
    plain_range,
    read_at_most,
    stream_batches,
)
from lmprep_common.reading.detect import (
    HEAD_BYTES,
    actual_format,
    compression_of,
    format_of,
    require_kind,
    say_once,
    starts_as_jsonl,
)
from lmprep_common.reading.files import InputFile, opened, require_unchanged, translate_read_errors
from lmprep_common.reading.rows import row_batches
from lmprep_common.reading.side_files import NON_DATA_NAMES
from lmprep_common.reading.streams import Member, decompressed, rejoined, tar_members, zip_members
from lmprep_common.reading.urls import is_url

_TYPICAL_COMPRESSION = 3
_REMOTE_BATCHES = 16  # in a segment, whose first request is the only one waited for


def is_splittable(file: InputFile) -> bool:
    return file.format == "parquet" or (file.format in BY_LINE and not file.compression)


def segment_count(file: InputFile, batch_bytes: int) -> int:
    return max(1, -(-file.size // _segment_bytes(file, batch_bytes))) if is_splittable(file) else 1


def expected_text_bytes(file: InputFile) -> int:
    """A rough measure of the work in a file, from its name and size."""
    packed = file.compression or file.format == "parquet" or file.format.startswith("zip")
    return file.size * (_TYPICAL_COMPRESSION if packed else 1)


def segment_text_bytes(file: InputFile, segment: int, batch_bytes: int) -> int:
    """The same for one segment. It opens a Parquet file, since one row group may be all of it."""
    if file.format == "parquet" and file.size > (segment_bytes := _segment_bytes(file, batch_bytes)):
        with translate_read_errors(file.path):
            return tables.parquet_bytes(file, segment, segment_bytes) * _TYPICAL_COMPRESSION
    return expected_text_bytes(file) // segment_count(file, batch_bytes)


def read_segment(file: InputFile, segment: int, options: ReadOptions) -> Iterator[Batch]:
    """The segment's batches: at least one, and the final one is marked `last`."""
    with translate_read_errors(file.path):
        held: Batch | None = None
        for batch in _segment_batches(file, segment, options) if file.size else ():
            if held:
                require_unchanged(file)
                yield held
            held = batch
            held.file, held.segment = file, segment
        require_unchanged(file)
    held = held or Batch("members", [])
    held.last, held.file, held.segment = True, file, segment
    yield held


def count_lines_before(file: InputFile, segment: int, options: ReadOptions) -> int:
    """For an error message about a range of a plain file."""
    earlier = (batch for number in range(segment) for batch in read_segment(file, number, options))
    return sum(count_lines(batch.payload, batch.kind) for batch in earlier if batch.payload)


def shard_batches(shard: Batch, options: ReadOptions) -> Iterator[Batch]:
    """Unpacks an OpenWebText shard found inside a tar. That is left to the worker, as xz is most of the work."""
    return _archive_batches(tar_members(decompressed(io.BytesIO(shard.payload), "xz")), "auto", "", options)


def _segment_bytes(file: InputFile, batch_bytes: int) -> int:
    return batch_bytes * (_REMOTE_BATCHES if is_url(file.path) else 1)


def _segment_batches(file: InputFile, segment: int, options: ReadOptions) -> Iterator[Batch]:
    segment_bytes = _segment_bytes(file, options.batch_bytes)
    if file.format == "parquet":
        yield from tables.parquet_batches(file, segment, segment_bytes, options)
        return
    start = segment * segment_bytes
    end = min(start + segment_bytes, file.size) if is_splittable(file) else file.size
    with io.BufferedReader(opened(file, [(0, HEAD_BYTES), (start, end + segment_bytes // 256)])) as raw:
        head = raw.raw.read(HEAD_BYTES) or b""
        raw.raw.seek(0)
        if is_splittable(file) and (format := actual_format(head, file.format, file.path)) in BY_LINE:
            lines = 0
            for at in range(start, end, options.batch_bytes):
                batch = plain_range(raw, format, at, file.size, options)
                batch.lines_in_segment = lines
                yield batch
                lines += count_lines(batch.payload, format) if at + options.batch_bytes < end else 0
        elif segment == 0:  # a JSON array has segments by its name, yet can only be read from the start
            position = 0
            for batch in _whole_file_batches(file, raw, head, options):
                batch.stored_bytes, position = max(0, raw.tell() - position), max(position, raw.tell())
                yield batch


def _whole_file_batches(file: InputFile, raw: IO[bytes], head: bytes, options: ReadOptions) -> Iterator[Batch]:
    container, _, member_format = file.format.partition(":")
    require_kind(head, file.compression or container, file.path)
    if container == "arrow":
        return tables.arrow_batches(raw, head, options)
    if container == "zip":
        return _archive_batches(zip_members(raw), member_format, file.path, options)
    if container == "tar":
        return _archive_batches(tar_members(decompressed(raw, file.compression)), member_format, file.path, options)
    if container == "dat":
        return _archive_batches(_dat_members(decompressed(raw, "zst"), options), "whole", file.path, options)
    return _text_batches(raw, file.compression, file.format, file.path, options)


def _text_batches(
    raw: IO[bytes], compression: str | None, format: str, place: str, options: ReadOptions
) -> Iterator[Batch]:
    stream = decompressed(raw, compression)
    head = stream.read(HEAD_BYTES)
    format = actual_format(head, format, place, unpacked=bool(compression))
    if format in BY_ROW:
        return row_batches(rejoined(head, stream), format, place, options)
    return stream_batches(head, stream, format, options)


def _archive_batches(members: Iterable[Member], input_format: str, place: str, options: ReadOptions) -> Iterator[Batch]:
    documents: list[tuple[str, bytes | None]] = []
    size = count = 0
    for name, file in members:
        last_part = name.rpartition("/")[2]
        if last_part.startswith(("._", ".DS_Store")):  # added by macOS to any archive it makes
            continue
        if NON_DATA_NAMES.fullmatch(last_part):
            say_once(f"Left out of an archive, as not data: {last_part}")
            continue
        if not file:
            documents.append((name, None))
            continue
        format = format_of(name, input_format, unnamed="jsonl" if compression_of(name) else "")
        if not format:  # as in wiki_zh's zip, whose JSONL members have no ending
            file = io.BufferedReader(file)  # type: ignore[type-var]
            format = "jsonl" if starts_as_jsonl(file.peek(HEAD_BYTES)) else "whole"
        is_document = format == "whole" and not compression_of(name)
        if is_document:
            documents.append((name, data := read_at_most(file, options.max_record_bytes + 1)))
            size += len(name) + len(data) + 64
        if documents and (size >= options.batch_bytes or not is_document):
            yield Batch("members", documents, count)
            documents, size, count = [], 0, count + len(documents)
        if not is_document:
            with translate_read_errors(f"{place} ({name})"):
                yield from _member_batches(name, file, format, place, options)
    if documents:
        yield Batch("members", documents, count)


def _member_batches(name: str, file: IO[bytes], format: str, place: str, options: ReadOptions) -> Iterator[Batch]:
    if name.lower().endswith("_data.xz"):
        data = read_at_most(file, options.max_record_bytes + 1)
        if len(data) > options.max_record_bytes:
            raise UserError(f"{place} ({name}) is larger than max_record_bytes. Raise that, or unpack the archive.")
        yield Batch("shard", data, member=name)
    elif format in (*BY_LINE, *BY_ROW, "whole", "jsonl_or_lines"):
        for batch in _text_batches(file, compression_of(name), format, f"{place} ({name})", options):
            batch.member = name
            yield batch
    else:
        raise UserError(f"{place} holds {name}, which cannot be read inside an archive. Unpack the archive first.")


def _dat_members(stream: IO[bytes], options: ReadOptions) -> Iterator[Member]:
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
