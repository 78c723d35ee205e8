"""Text whose records end at a line's end. It is cut into batches without being parsed, and can be entered anywhere."""

import codecs
import io
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any, ClassVar, NamedTuple, Self

import numpy as np

from lmprep_common.reading.batches import AllTexts, Batch, BatchRecords, ReadOptions, decode, decode_record

_PIECE_BYTES = 1 << 16


class _Tail(NamedTuple):
    """The rest of a record, from where a batch's bytes were used up."""

    data: bytes
    is_cut_short: bool


@dataclass(kw_only=True)
class LineBatch(Batch):
    """The base of JSONL, lines and blocks."""

    ends_at_blank_line: ClassVar[bool] = False  # as opposed to any line's end

    data: bytes
    is_cut_short: bool = False  # the final record was too large to read whole
    offset: int | None = None  # in a plain file, if `data` is exactly the bytes that lie there

    @classmethod
    def of_range(cls, raw: IO[bytes], start: int, file_size: int, options: ReadOptions) -> Self:
        """The records of a plain file from the first cut after `start` to the first cut after the range's end."""
        end = min(start + options.batch_bytes, file_size)
        batch = cls(data=b"", lines_before=None if start else 0, is_range=True, stored_bytes=end - start)
        raw.seek(start)
        if start and not cls._seek_cut(raw, end, options):
            return batch
        first = raw.tell()
        raw.seek(end)
        tail = cls._rest_of_record(raw, options)
        raw.seek(first)
        if tail.is_cut_short:
            batch.is_cut_short = True
            batch.data = raw.read(max(0, end - first)) + tail.data[max(0, first - end) :]
        else:  # reading the tail again saves a copy of the whole range
            batch.data = raw.read(max(0, end + len(tail.data) - first))
            batch.offset = first
        return batch

    @classmethod
    def of_stream(cls, head: bytes, stream: IO[bytes], place: str, options: ReadOptions) -> Iterator[Self]:
        """All the batches of a stream, from which `head` has been read already."""
        lines_before = 0
        while (body := stream.read(max(0, options.batch_bytes - len(head)))) or head:
            tail = cls._rest_of_record(stream, options)
            data = b"".join([head, body, tail.data])
            head = b""
            batch = cls(data=data, is_cut_short=tail.is_cut_short, lines_before=lines_before)
            yield batch
            if tail.is_cut_short and not options.skip_bad:
                return  # that batch fails the job
            lines_before += batch.count_lines()

    @property
    def size(self) -> int:
        return len(self.data)

    def count_lines(self) -> int:
        """Counts the line ends, without parsing."""
        count = int(np.count_nonzero(np.frombuffer(self.data, np.uint8) == ord("\n")))
        if not self.ends_at_blank_line and b"\r" in self.data:
            count += self.data.count(b"\r") - self.data.count(b"\r\n")
        return count

    def parse(self, options: ReadOptions) -> BatchRecords:
        lines = self.lines()
        records = list(self._records(lines, options))
        if self.is_cut_short:
            last_line, _ = records[-1]
            records[-1] = (last_line, options.too_large)
        return BatchRecords(records=records, line_count=len(lines))

    @abstractmethod
    def _records(self, lines: list[bytes], options: ReadOptions) -> Iterator[tuple[int, Any]]:
        """Each record, with the line on which it starts."""

    def lines(self) -> list[bytes]:
        """The lines with their ends, which have become LF."""
        data = self.data
        if self.lines_before == 0:
            data = data.removeprefix(codecs.BOM_UTF8)
        return io.BytesIO(self._with_lf(data)).readlines()  # several times faster than `split`

    def _with_lf(self, data: bytes) -> bytes:
        return with_lf(data)

    @classmethod
    def _seek_cut(cls, raw: IO[bytes], end: int, options: ReadOptions) -> bool:
        """Moves to where `_rest_of_record` would stop. It is False if that would stop there from `end`, too."""
        if not raw.readline(end - raw.tell()).endswith(b"\n"):
            return False
        if not cls.ends_at_blank_line:
            return True
        while raw.tell() <= end and (line := raw.readline(options.batch_bytes + options.max_record_bytes)):
            if line.isspace() and line.endswith(b"\n"):
                return True
        return False

    @classmethod
    def _rest_of_record(cls, stream: IO[bytes], options: ReadOptions) -> _Tail:
        """Reads the rest of the line, or of the block and its blank line, and keeps no more than a record may hold."""
        kept = bytearray()
        is_cut_short = False
        unkept_lines = 0
        line_is_blank = False  # a line that is entered in its middle never counts as blank
        while piece := stream.readline(_PIECE_BYTES):
            line_is_blank = line_is_blank and piece.isspace()
            line_ended = piece.endswith(b"\n")
            if len(kept) <= options.max_record_bytes + 2 or (line_is_blank and not is_cut_short):
                kept += piece
            else:
                is_cut_short = True
                if line_ended:
                    unkept_lines += 1
                if not options.skip_bad:
                    break
            if line_ended:
                if line_is_blank or not cls.ends_at_blank_line:
                    break
                line_is_blank = True  # the next one, so far
        if is_cut_short:  # a stand-in for the rest, after which lines keep their numbers
            kept += b"..." + b"\n" * unkept_lines
        return _Tail(bytes(kept), is_cut_short)


class PlainLinesBatch(LineBatch):
    """Each line is a document. It hashes alike whether or not a script strips it."""

    is_stripped_for_hash = True

    def all_texts(self, key: str, options: ReadOptions, as_utf8: bool) -> AllTexts | None:
        if self.is_cut_short or len(options.keys) > 1:
            return None
        lines = self.lines()
        try:
            texts = list(map(bytes.decode, lines))
        except UnicodeDecodeError:
            return None
        stripped = list(map(str.strip, texts))
        if options.strip_lines:
            texts = stripped
        return AllTexts(texts=texts, hashed=stripped, text_bytes=sum(map(len, lines)), has_fields=False)

    def _records(self, lines: list[bytes], options: ReadOptions) -> Iterator[tuple[int, Any]]:
        longest = options.max_record_bytes + 1  # with its line end
        for number, line in enumerate(lines, 1):
            if len(line) > longest:
                yield number, options.too_large
            else:
                yield number, decode(line)


class BlocksBatch(LineBatch):
    """The lines between two blank lines are a document."""

    ends_at_blank_line = True

    def _records(self, lines: list[bytes], options: ReadOptions) -> Iterator[tuple[int, Any]]:
        start = 0
        for number, line in enumerate([*lines, b"\n"]):
            if line.isspace():
                if start < number:
                    block = b"".join(lines[start:number]).removesuffix(b"\n")
                    yield start + 1, decode_record(block, options)
                start = number + 1

    def _with_lf(self, data: bytes) -> bytes:
        """A lone CR is text, as in OpenWebText's articles, unless it is the file's only kind of line end."""
        if b"\n" in data or self.lines_before != 0:
            return data.replace(b"\r\n", b"\n")
        return with_lf(data)


def with_lf(data: bytes) -> bytes:
    """`data` with LF in place of each CRLF and CR."""
    if b"\r" not in data:
        return data
    return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
