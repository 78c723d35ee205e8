"""Cuts text into batches of whole records, without parsing it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import numpy as np

BY_LINE = ("jsonl", "lines", "blocks")
BY_ROW = ("csv", "tsv", "wet")


class BadRecord(NamedTuple):
    reason: str  # counted under this
    detail: str = ""


@dataclass(frozen=True)
class ReadOptions:
    max_record_bytes: int
    batch_bytes: int
    skip_bad: bool = False
    keys: tuple[str, ...] = ("text",)
    join_lists: bool = True  # False: a list of strings is a bad record
    strip_lines: bool = False
    record_keys: tuple[str, ...] = ()  # if any, a document's text is the JSON of these fields

    @classmethod
    def from_stored(cls, stored: dict[str, Any], batch_bytes: int = 2 << 20) -> "ReadOptions":
        """The options with which to read a finished job's input again. `stored` is its `Recipe.reading`."""
        values = {name: tuple(value) if isinstance(value, list) else value for name, value in stored.items()}
        return cls(batch_bytes=batch_bytes, skip_bad=True, **values)  # type: ignore[arg-type]

    def stored(self) -> dict[str, Any]:
        """The options that decide which documents a file holds, for the manifest's `Recipe.reading`."""
        stored = {name: getattr(self, name) for name in ("max_record_bytes", "keys", "join_lists", "strip_lines")}
        if self.record_keys:
            stored["record_keys"] = self.record_keys
        return stored

    @property
    def too_large(self) -> BadRecord:
        return BadRecord("record too large", f"over max_record_bytes={self.max_record_bytes}")


@dataclass
class Batch:
    kind: str
    payload: Any  # table: Arrow rows; members: (name, bytes) pairs; BY_ROW: see `row_batches`; any other kind: bytes
    lines_before: int | None = 0  # None for a range of a plain file, which is read without counting up to it
    member: str = ""  # the file inside an archive
    stored_bytes: int = 0  # how much of the input file this batch accounts for
    cut_short: bool = False  # the final record was too large to read whole
    last: bool = False
    unread: Any = None  # a table's other columns
    lines_in_segment: int = 0  # before this batch, where `lines_before` is None
    file: Any = None
    segment: int = 0
    is_range: bool = False

    @property
    def is_shard(self) -> bool:
        return self.kind == "shard"

    @property
    def size(self) -> int:
        """In bytes, unpacked; but a shard is unpacked only by the worker."""
        if self.kind == "members":
            return sum(len(data or b"") for _, data in self.payload)
        if self.kind in BY_ROW:
            return int(self.payload[0])
        return int(self.payload.nbytes) if self.kind == "table" else len(self.payload)


def plain_range(raw: IO[bytes], format: str, start: int, size: int, options: ReadOptions) -> Batch:
    """The records from the first cut after `start` to the first cut after the range's end."""
    end = min(start + options.batch_bytes, size)
    batch = Batch(format, b"", None if start else 0, stored_bytes=end - start, is_range=True)
    raw.seek(start)
    if not start or _seek_cut(raw, format, end, options):
        first = raw.tell()
        raw.seek(end)
        tail, batch.cut_short = _rest_of_record(raw, format, options)
        raw.seek(first)
        if batch.cut_short:
            batch.payload = raw.read(max(0, end - first)) + tail[max(0, first - end) :]
        else:  # reading the tail again saves a copy of the whole range
            batch.payload = raw.read(max(0, end + len(tail) - first))
    return batch


def stream_batches(head: bytes, stream: IO[bytes], format: str, options: ReadOptions) -> Iterator[Batch]:
    """`head` has been read from the stream already."""
    if head and format not in BY_LINE:
        yield Batch(format, head + read_at_most(stream, options.max_record_bytes + 1))
        return
    lines_before = 0
    while (body := stream.read(max(0, options.batch_bytes - len(head)))) or head:
        tail, cut_short = _rest_of_record(stream, format, options)
        data, head = b"".join([head, body, tail]), b""
        yield Batch(format, data, lines_before, cut_short=cut_short)
        if cut_short and not options.skip_bad:
            return  # that batch fails the job
        lines_before += count_lines(data, format)


def decode(data: bytes) -> str | BadRecord:
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start)
        where = f"on line {line + 1} of the document" if line else f"at offset {error.start}"
        return BadRecord("invalid UTF-8", f"byte 0x{data[error.start]:02x} {where}; save the file as UTF-8")


def count_lines(data: bytes, format: str) -> int:
    count = int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))
    if format != "blocks" and b"\r" in data:
        count += data.count(b"\r") - data.count(b"\r\n")
    return count


def read_at_most(stream: IO[bytes], limit: int) -> bytes:
    """In steps, because `read(limit)` would allocate the limit for every small file."""
    steps: list[bytes] = []
    while limit > 0 and (step := stream.read(min(limit, 1 << 16))):
        steps.append(step)
        limit -= len(step)
    return b"".join(steps)


def _seek_cut(raw: IO[bytes], format: str, end: int, options: ReadOptions) -> bool:
    """Moves to where `_rest_of_record` would stop. False if that is where it would stop from `end`, too."""
    if not raw.readline(end - raw.tell()).endswith(b"\n"):
        return False
    while format == "blocks":
        if raw.tell() > end or not (line := raw.readline(options.batch_bytes + options.max_record_bytes)):
            return False
        if line.isspace() and line.endswith(b"\n"):
            break
    return True


def _rest_of_record(stream: IO[bytes], format: str, options: ReadOptions) -> tuple[bytes, bool]:
    """The rest of the line, or of the block and its blank line; and whether that was too much to keep."""
    kept = bytearray()
    unkept_lines: int | None = None
    line_is_blank = False  # a line entered in its middle never counts as blank
    while piece := stream.readline(1 << 16):
        line_is_blank = line_is_blank and piece.isspace()
        line_ended = piece.endswith(b"\n")
        if len(kept) <= options.max_record_bytes + 2 or (line_is_blank and unkept_lines is None):
            kept += piece
        else:
            unkept_lines = (unkept_lines or 0) + line_ended
            if not options.skip_bad:
                break
        if line_ended and (line_is_blank or format != "blocks"):
            break
        line_is_blank = line_is_blank or line_ended
    if unkept_lines is not None:  # a stand-in for the rest, after which lines keep their numbers
        kept += b"..." + b"\n" * unkept_lines
    return bytes(kept), unkept_lines is not None
