"""The one place that decides what a file is: its name gives the format, and its first bytes must agree."""

import codecs
import functools
import logging
import re
from typing import NamedTuple

from lmprep_common import UserError
from lmprep_common.messages import printable
from lmprep_common.reading.files import TABLE_FORMATS
from lmprep_common.reading.readers.registry import JSON_VALUES, PLAIN_TEXT_FORMATS, TEXT_FORMATS
from lmprep_common.reading.streams import compression_of

log = logging.getLogger(__name__)

HEAD_BYTES = 4096
SHARD_ENDING = "_data.xz"  # of OpenWebText's shards, which are packed tars
_JSONL_OR_LINES = "jsonl_or_lines"  # the format of a bare .gz, which its first bytes decide


class JsonAsTextError(UserError):
    """A file holds JSON, but its name gave it another format."""


class _Kind(NamedTuple):
    signature: bytes  # a pattern for a file's first bytes
    in_words: str


# By the ending that such a file needs.
_READABLE = {
    "gz": _Kind(rb"\x1f\x8b", "gzip data"),
    "zst": _Kind(rb"\x28\xb5\x2f\xfd", "zstd data"),
    "xz": _Kind(rb"\xfd7zXZ", "xz data"),
    "bz2": _Kind(rb"BZh\d1AY&SY", "bzip2 data"),
    "zip": _Kind(rb"PK\x03\x04", "a zip archive"),
    "tar": _Kind(rb".{257}ustar(\x0000|  \x00)", "a tar archive"),
    "parquet": _Kind(rb"PAR1\x15", "Parquet"),
    "arrow": _Kind(rb"ARROW1\0\0|\xff{4}...\0", "Arrow"),
    "wet": _Kind(rb"WARC/\d\.\d+\r?\n", "a WARC or WET file"),
}
_UNREADABLE = [
    _Kind(rb"version https://git-lfs", "a Git LFS pointer, not the data. Run `git lfs pull` in its repository"),
    _Kind(
        rb"PK\x03\x04.{26}(\[Content_Types|_rels/|docProps/|xl/|mimetypeapplication/vnd)",
        "an office file. Save it as CSV",
    ),
    _Kind(rb"%PDF-\d", "a PDF file. Extract its text first"),
]
_WIDE_TEXT = re.compile(rb"\xff\xfe|\xfe\xff|\0\0\xfe\xff|([^\0]\0){2}|(\0[^\0]){2}")
_MARKUP = re.compile(rb"(?i)\s*<(\?xml|!doctype|html|mediawiki)")
_OPEN_STRING = rb'"(?:\\.|[^"\\])*+'
_STRING = re.compile(_OPEN_STRING + b'"')
_CUT_STRING = re.compile(_OPEN_STRING + rb"\\?")
_RECORD = re.compile(rb'\s*\{\s*"[^"\n]*"\s*:')
_TWO_RECORDS = re.compile(rb'(\xef\xbb\xbf)?\{\s*"[^"\n]*"\s*:.*\}[ \r]*\n\s*\{\s*"')
_ARRAY = re.compile(rb"\s*\[")
_ARRAY_OF_RECORDS = re.compile(rb'\s*\[\s*\{\s*"[^"\n]*"\s*:')
_ARRAY_OF_STRINGS = re.compile(rb"\s*\[\s*" + _OPEN_STRING + rb'("\s*[,\]]|\\?$)')
_ARRAY_ON_EACH_LINE = re.compile(rb'\s*\[.*\][ \t\r]*\n\s*[{\["]')
# An object goes on over several lines if its first ends in an opening bracket, or in a comma before a key.
_INDENTED_OBJECT = re.compile(rb'\s*\{([ \t]*[\r\n]|[^\r\n]*:\s*[\[{]+[ \t]*[\r\n]|[^\r\n]*,[ \t]*[\r\n]\s*")')


def format_of(name: str, input_format: str = "auto", text: str = "whole", unnamed: str = "jsonl") -> str:
    """The format that a file's name gives it under the key `input_format`.

    That is a value of the key; "dat"; "jsonl_or_lines"; or "tar:" or "zip:" followed by the key's value, which applies
    to the members. With "auto", a .txt file has the format `text`, and a file whose name says nothing has `unnamed`.
    """
    name = name.rpartition("/")[2].lower()
    compression = compression_of(name)
    stem = name.rpartition(".")[0] if compression else name
    if stem.endswith(".tar") or name.endswith((".tgz", SHARD_ENDING)):
        return f"tar:{input_format}"
    if name.endswith(".zip"):
        return f"zip:{input_format}"
    if stem.endswith((".parquet", ".pq", ".parquet.gzip", ".parquet.snappy")):
        return "parquet"
    if stem.endswith((".arrow", ".arrows", ".feather")):
        return "arrow"
    if input_format != "auto":
        return input_format
    if name.endswith(".dat.zst"):
        return "dat"
    inner = stem.removesuffix(".txt")  # Notepad adds .txt to any name
    for format, described in TEXT_FORMATS.items():
        if inner.endswith(described.endings):
            return format
    if stem.endswith((".txt", ".text", ".md")):
        return "lines" if compression else text  # lm_dataformat reads compressed text by lines
    # lm_dataformat takes any other .gz for lines of text, but JSONL often has no name of its own.
    if compression == "gz" and unnamed == "jsonl":
        return _JSONL_OR_LINES
    return unnamed


def is_text_format(format: str) -> bool:
    return format in TEXT_FORMATS or format == _JSONL_OR_LINES


def require_kind(head: bytes, expected: str, place: str, unpacked: bool = False) -> None:
    """Refuses a file whose first bytes are not those of `expected`, which is a format or a compression."""
    subject = f"{place}, once unpacked," if unpacked else place
    for kind in _UNREADABLE:
        if re.match(kind.signature, head, re.DOTALL):
            raise UserError(f"{subject} is {kind.in_words}.")
    for found, kind in _READABLE.items():
        if re.match(kind.signature, head, re.DOTALL):
            if found == expected:
                return
            raise UserError(f"{subject} is {kind.in_words}: {_way_to_read(found, expected, unpacked)}.")
    if expected not in (*PLAIN_TEXT_FORMATS, "tar") and _MARKUP.match(head):
        way_out = "Fetch it again"
        if is_text_format(expected):
            way_out = "Extract its text; input_format=lines keeps the markup"
        raise UserError(f"{subject} is HTML or XML, perhaps a web page in place of the data. {way_out}.")


def actual_format(head: bytes, format: str, place: str, unpacked: bool = False, is_guessed: bool = False) -> str:
    """The format of a text file, made exact by its first bytes. `is_guessed` says that only its name gave `format`."""
    require_kind(head, format, place, unpacked)
    if _WIDE_TEXT.match(head):
        raise UserError(f"{place} is UTF-16 or UTF-32 text: save it as UTF-8.")
    head = head.removeprefix(codecs.BOM_UTF8)
    if not _RECORD.match(head) and _is_binary(head):
        raise UserError(f"{place} is binary data of no kind that lmprep reads. Convert it, or leave it out.")
    if format == "jsonl":
        return _kind_of_json(head, place)
    if format == _JSONL_OR_LINES:
        return _json_or_lines(head, place)
    if is_guessed and (_RECORD.match(head) or _ARRAY_OF_RECORDS.match(head)):
        raise json_as_text_error(place, format)
    return format


def starts_as_jsonl(head: bytes) -> bool:
    return bool(_RECORD.match(head.removeprefix(codecs.BOM_UTF8)))


def holds_json_lines(data: bytes) -> bool:
    """Stricter than `starts_as_jsonl`, for an archive's members, among which any text may be found."""
    return bool(_TWO_RECORDS.match(data))


def json_as_text_error(place: str, format: str) -> JsonAsTextError:
    return JsonAsTextError(
        f"{place} holds JSON, though its name does not say so. Set input_format=jsonl to read its records, or "
        f"input_format={format} to take the markup as text."
    )


@functools.lru_cache(maxsize=1024)
def say_once(message: str) -> None:
    log.info("%s", printable(message))


def _way_to_read(found: str, expected: str, unpacked: bool) -> str:
    if unpacked:
        return f"unpack it, and end the new name with .{found}"
    if expected in TABLE_FORMATS and compression_of(f".{found}"):
        return f"unpack it, since {_READABLE[expected].in_words} cannot be read through that"
    if found in (*TABLE_FORMATS, "wet") and is_text_format(expected):
        return f"end its name with .{found}, or set input_format={found}"
    return f"end its name with .{found}"


def _is_binary(head: bytes) -> bool:
    if b"\0" not in head:
        return False
    undecodable = head.decode(errors="replace").count("\ufffd")
    return undecodable > len(head) // 100 + 1


def _kind_of_json(head: bytes, place: str) -> str:
    if _INDENTED_OBJECT.match(head):
        return JSON_VALUES
    if _ARRAY.match(head) and not _ARRAY_ON_EACH_LINE.match(head):
        return JSON_VALUES
    if _RECORD.match(head):
        return "jsonl"
    # The first line may be a bad record, and the last may be cut, so those between must show that it is no JSON.
    lines = _filled_lines(head)
    has_brackets = any(line.startswith((b"{", b"[")) for line in lines)
    if not has_brackets and not all(map(_STRING.fullmatch, lines[1:-1])):
        raise UserError(f"{place} does not start as JSON. Set input_format=lines, blocks, whole, csv or tsv.")
    return "jsonl"


def _json_or_lines(head: bytes, place: str) -> str:
    if _RECORD.match(head):
        return _kind_of_json(head, place)
    is_array = _ARRAY_OF_RECORDS.match(head) or _ARRAY_OF_STRINGS.match(head)
    if is_array and not _ARRAY_ON_EACH_LINE.match(head):
        return JSON_VALUES
    lines = _filled_lines(head)
    if len(lines) > 1 and _CUT_STRING.fullmatch(lines[-1]):
        lines.pop()
    if b"\n" in head and all(map(_STRING.fullmatch, lines)):
        return "jsonl"
    say_once("A .gz file whose name says no more, and which does not start as JSON, is read as lines.")
    return "lines"


def _filled_lines(head: bytes) -> list[bytes]:
    return [line.strip() for line in head.splitlines() if line.strip()]
