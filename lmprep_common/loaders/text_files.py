"""The text loader's files, as documents that come in pieces, so that a huge file is never held whole."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from lmprep_common import UserError
from lmprep_common.reading.batches import BadRecord, ReadOptions
from lmprep_common.reading.detect import HEAD_BYTES, actual_format
from lmprep_common.reading.files import describe
from lmprep_common.reading.records import records_of

_PIECE_CHARACTERS = 1 << 18
# GPT-2 never joins across these places, nor looks across them: where whitespace starts, or a stop follows a word.
_SAFE_CUT = re.compile(r"(?<=\S)[ \n]|(?<=[^\W_])[.,。，]")
_BLOCKS = ReadOptions(max_record_bytes=256 << 20, batch_bytes=1 << 20)


def listed_files(metadata_files: Iterable[str | os.PathLike[str]]) -> list[str]:
    """Gives the absolute path of each file that the lists name, one on a line."""
    files = []
    for given in metadata_files:
        listing = Path(given).expanduser()
        for line in "".join(_pieces(str(listing))).split("\n"):
            if line.strip():
                files.append(_located(line.strip(), listing))
    if not files:
        raise UserError("metadata_files lists no text files.")
    return files


def _located(name: str, listing: Path) -> str:
    """Looks for a relative name beside its list, and then in the working directory."""
    for path in (listing.parent / name, Path(name)):
        if os.path.isfile(path):
            return os.path.abspath(path)
    raise UserError(f"{listing} lists {name}, which is neither beside it nor in {os.getcwd()}.")


def documents(path: str, input_format: str) -> Iterator[Iterable[str]]:
    """Yields the pieces of each document in a file."""
    if input_format == "whole":
        yield _pieces(path)
        return
    for record in records_of(describe(path, "blocks"), _BLOCKS):
        if isinstance(record.value, BadRecord):
            raise UserError(f"{record.place()}: {record.value.reason}: {record.value.detail}.")
        yield [record.value]


def _pieces(path: str) -> Iterator[str]:
    """Yields a file's text, cut only where the pieces' ids, joined, are the ids of the whole."""
    with open(path, "rb") as raw:
        actual_format(raw.read(HEAD_BYTES), "whole", path)
    held: list[str] = []
    try:
        with open(path, encoding="utf-8-sig") as file:
            while text := file.read(_PIECE_CHARACTERS):
                cut = _SAFE_CUT.search(text)
                if held and cut:
                    yield "".join([*held, text[: cut.start()]])
                    held = [text[cut.start() :]]
                else:
                    held.append(text)
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8. Save it as UTF-8.") from None
    yield "".join(held)
