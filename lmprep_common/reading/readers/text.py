"""Reads a file or an archive's member in any format of text: unpacks it, checks its first bytes, picks the reader."""

from collections.abc import Iterator
from typing import IO

from lmprep_common import UserError
from lmprep_common.reading.batches import Batch, ReadOptions
from lmprep_common.reading.detect import HEAD_BYTES, actual_format, is_text_format
from lmprep_common.reading.readers.registry import reader_of
from lmprep_common.reading.streams import decompressed


def text_batches(
    raw: IO[bytes], compression: str | None, format: str, place: str, options: ReadOptions, is_guessed: bool
) -> Iterator[Batch]:
    """`place` names the stream in messages. `is_guessed` says that only its name gave the format."""
    if not is_text_format(format):
        raise UserError(f"The script gives {place} the format {format!r}. docs/input.md lists those that there are.")
    stream = decompressed(raw, compression)
    head = stream.read(HEAD_BYTES)
    format = actual_format(head, format, place, unpacked=bool(compression), is_guessed=is_guessed)
    return reader_of(format).of_stream(head, stream, place, options)
