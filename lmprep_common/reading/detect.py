"""The one place that decides what a file is: its name gives the format, and its first bytes must agree."""

import codecs
import functools
import logging
import re

from lmprep_common import UserError

log = logging.getLogger(__name__)

HEAD_BYTES = 4096
TABLES = ("parquet", "arrow")
_TEXT_FORMATS = ("jsonl", "jsonl_or_lines", "csv", "tsv", "lines", "blocks", "whole")

_COMPRESSIONS = {".gz": "gz", ".tgz": "gz", ".zst": "zst", ".zstd": "zst", ".xz": "xz", ".bz2": "bz2"}
_ENDINGS = {
    **dict.fromkeys([".jsonl", ".json", ".ndjson", ".jsonlines", ".ldjson"], "jsonl"),
    **dict.fromkeys([".wet", ".warc", ".wat"], "wet"),  # whose reader refuses the last two by their records
    ".csv": "csv",
    ".tsv": "tsv",
}
# By the ending that such a file needs.
_READABLE = {
    "gz": (rb"\x1f\x8b", "gzip data"),
    "zst": (rb"\x28\xb5\x2f\xfd", "zstd data"),
    "xz": (rb"\xfd7zXZ", "xz data"),
    "bz2": (rb"BZh\d1AY&SY", "bzip2 data"),
    "zip": (rb"PK\x03\x04", "a zip archive"),
    "tar": (rb".{257}ustar(\x0000|  \x00)", "a tar archive"),
    "parquet": (rb"PAR1\x15", "Parquet"),
    "arrow": (rb"ARROW1\0\0|\xff{4}...\0", "Arrow"),
    "wet": (rb"WARC/\d\.\d+\r?\n", "a WARC or WET file"),
}
_UNREADABLE = {
    rb"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull` in its repository",
    rb"PK\x03\x04.{26}(\[Content_Types|_rels/|docProps/|xl/|mimetypeapplication/vnd)": "an office file. Save it as CSV",
    rb"%PDF-\d": "a PDF file. Extract its text first",
}
_WIDE_TEXT = rb"\xff\xfe|\xfe\xff|\0\0\xfe\xff|([^\0]\0){2}|(\0[^\0]){2}"
_MARKUP = rb"(?i)\s*<(\?xml|!doctype|html|mediawiki)"
_JSON_RECORD = rb'\s*\{\s*"[^"\n]*"\s*:'
_JSON_STRING = rb'"(?:\\.|[^"\\])*+'


def compression_of(name: str) -> str | None:
    return _COMPRESSIONS.get(name[name.rfind(".") :].lower())


def format_of(name: str, input_format: str = "auto", text: str = "whole", unnamed: str = "jsonl") -> str:
    """A value of `input_format`; dat; jsonl_or_lines; or `tar:` or `zip:` and the members' format.

    With `auto`, a .txt file has the format `text`, and a file whose name says nothing has `unnamed`.
    """
    name = name.rpartition("/")[2].lower()
    compression = compression_of(name)
    stem = name.rpartition(".")[0] if compression else name
    if stem.endswith(".tar") or name.endswith((".tgz", "_data.xz")):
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
    if format := _ENDINGS.get(inner[inner.rfind(".") :]):
        return format
    if stem.endswith((".txt", ".text", ".md")):
        return "lines" if compression else text  # lm_dataformat reads compressed text by lines
    # lm_dataformat takes any other .gz for lines of text, but JSONL often has no name of its own.
    return "jsonl_or_lines" if compression == "gz" and unnamed == "jsonl" else unnamed


def require_kind(head: bytes, expected: str, place: str, unpacked: bool = False) -> None:
    """Refuses a file whose signature is not that of `expected`, which is a format or a compression."""
    subject = f"{place}, once unpacked," if unpacked else place
    for signature, cause in _UNREADABLE.items():
        if re.match(signature, head, re.DOTALL):
            raise UserError(f"{subject} is {cause}.")
    found = next((kind for kind, (signature, _) in _READABLE.items() if re.match(signature, head, re.DOTALL)), None)
    if found and found != expected:
        way_out = f"{'unpack it, and end the new' if unpacked else 'end its'} name with .{found}"
        if expected in TABLES and found in _COMPRESSIONS.values():
            way_out = f"unpack it, since {_READABLE[expected][1]} cannot be read through that"
        elif found in (*TABLES, "wet") and expected in _TEXT_FORMATS and not unpacked:
            way_out += f", or set input_format={found}"
        raise UserError(f"{subject} is {_READABLE[found][1]}: {way_out}.")
    if expected not in ("lines", "blocks", "whole", "tar") and re.match(_MARKUP, head):
        way_out = (
            "Extract its text; input_format=lines keeps the markup" if expected in _TEXT_FORMATS else "Fetch it again"
        )
        raise UserError(f"{subject} is HTML or XML, perhaps a web page in place of the data. {way_out}.")


def actual_format(head: bytes, format: str, place: str, unpacked: bool = False) -> str:
    """The format of a text file, made exact where the name could not tell: jsonl may be one JSON `array`."""
    require_kind(head, format, place, unpacked)
    if re.match(_WIDE_TEXT, head):
        raise UserError(f"{place} is UTF-16 or UTF-32 text: save it as UTF-8.")
    head = head.removeprefix(codecs.BOM_UTF8)
    is_record = starts_as_jsonl(head)
    if b"\0" in head and not is_record and head.decode(errors="replace").count("\ufffd") > len(head) // 100 + 1:
        raise UserError(f"{place} is binary data of no kind that lmprep reads. Convert it, or leave it out.")
    if format not in ("jsonl", "jsonl_or_lines"):
        if is_record:
            say_once(f"warning: an input looks like JSON but is read as {format}. If it is, set input_format=jsonl.")
        return format
    if re.match(rb"\s*\{[ \t\r]*\n", head) and (is_record or format == "jsonl"):
        raise UserError(f"{place} is pretty-printed JSON. Put one record on each line, as `jq -c .` does.")
    opening = rb"\s*\[" if format == "jsonl" else rb'\s*\[\s*(\{\s*"|%s("\s*[,\]]|\\?$))' % _JSON_STRING
    if re.match(opening, head) and not re.match(rb'\s*\[.*\][ \t\r]*\n\s*[{\["]', head):
        return "array"
    if is_record:
        return "jsonl"
    lines = [line.strip() for line in head.splitlines() if line.strip()]
    is_string = [bool(re.fullmatch(_JSON_STRING + b'"', line)) for line in lines]
    if format == "jsonl_or_lines":
        is_cut_string = len(lines) > 1 and re.fullmatch(_JSON_STRING + rb"\\?", lines[-1])
        if all(is_string[:-1] if is_cut_string else is_string) and b"\n" in head:
            return "jsonl"
        say_once("A .gz file whose name says no more, and which does not start as JSON, is read as lines.")
        return "lines"
    if len(lines) > 2 and not all(is_string[1:-1]) and not any(line.startswith((b"{", b"[")) for line in lines):
        raise UserError(f"{place} does not start as JSON. Set input_format=lines, blocks, whole, csv or tsv.")
    return format


def starts_as_jsonl(head: bytes) -> bool:
    return bool(re.match(_JSON_RECORD, head.removeprefix(codecs.BOM_UTF8)))


@functools.lru_cache(maxsize=1024)
def say_once(message: str) -> None:
    log.log(logging.WARNING if message.startswith("warning") else logging.INFO, message)
