"""The text loader's files, as documents that come in pieces, so that a huge file is never held whole."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from lmprep_common import UserError
from lmprep_common.reading.batches import ReadOptions
from lmprep_common.reading.detect import HEAD_BYTES, actual_format
from lmprep_common.reading.files import describe
from lmprep_common.reading.records import Records
from lmprep_common.reading.segments import count_lines_before, read_segment, segment_count

_PIECE_CHARACTERS = 1 << 18
# GPT-2 never joins across these places, nor looks across them: where whitespace starts, or a stop follows a word.
_SAFE_CUT = re.compile(r"(?<=\S)[ \n]|(?<=[^\W_])[.,。，]")
_BLOCKS = ReadOptions(max_record_bytes=256 << 20, batch_bytes=1 << 20)


def listed_files(metadata_files: Iterable[str | os.PathLike[str]]) -> list[str]:
    """A relative name is looked for beside its list, then in the working directory."""
    files = []
    for listing in (Path(name).expanduser() for name in metadata_files):
        for name in filter(None, map(str.strip, "".join(_pieces(str(listing))).split("\n"))):
            if not (found := next(filter(os.path.isfile, [listing.parent / name, Path(name)]), None)):
                raise UserError(f"{listing} lists {name}, which is neither beside it nor in {os.getcwd()}.")
            files.append(os.path.abspath(found))
    if not files:
        raise UserError("metadata_files lists no text files.")
    return files


def documents(path: str, input_format: str) -> Iterator[Iterable[str]]:
    if input_format == "whole":
        yield _pieces(path)
        return
    file = describe(path, "blocks")
    for segment in range(segment_count(file, _BLOCKS.batch_bytes)):
        for batch in read_segment(file, segment, _BLOCKS):
            records = Records(batch, path, _BLOCKS)
            found = records.select("text")
            yield from ([text] for text in found.texts)
            for line, bad in found.bad:
                before = batch.lines_before or count_lines_before(file, segment, _BLOCKS)
                raise UserError(f"{records.place(line, before)}: {bad.reason}: {bad.detail}.")


def _pieces(path: str) -> Iterator[str]:
    """Cut only where the pieces' ids, joined, are the ids of the whole."""
    with open(path, "rb") as raw:
        actual_format(raw.read(HEAD_BYTES), "whole", path)
    held: list[str] = []
    try:
        with open(path, encoding="utf-8-sig") as file:
            while text := file.read(_PIECE_CHARACTERS):
                if held and (cut := _SAFE_CUT.search(text)):
                    yield "".join([*held, text[: cut.start()]])
                    held, text = [], text[cut.start() :]
                held.append(text)
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8. Save it as UTF-8.") from None
    yield "".join(held)
