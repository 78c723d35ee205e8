"""Checks a file's first bytes against its name, so that the wrong kind of file is named and never misread."""

import codecs
import functools
import logging
import re

from lmprep_common import UserError

log = logging.getLogger(__name__)

HEAD_BYTES = 4096

_SIGNATURES = {
    rb"\x1f\x8b": "gzip data: end its name with .gz",
    rb"\x28\xb5\x2f\xfd": "zstd data: end its name with .zst",
    rb"\xfd7zXZ": "xz data: end its name with .xz",
    rb"BZh\d1AY&SY": "bzip2 data: end its name with .bz2",
    rb"PK\x03\x04": "a zip archive: end its name with .zip",
    rb"PAR1\x15": "Parquet: end its name with .parquet",
    rb".{257}ustar(\x0000|  \x00)": "a tar archive: give it a name with .tar",
    rb"\xff\xfe|\xfe\xff|\0\0\xfe\xff|([^\0]\0){2}|(\0[^\0]){2}": "UTF-16 or UTF-32 text: save it as UTF-8",
}
_WRONG_KIND = re.compile(b"|".join(_SIGNATURES), re.DOTALL)
_JSON_RECORD = re.compile(rb'\s*\{\s*"[^"\n]*"\s*:')
_JSON_STRINGS = re.compile(rb'\s*("(\\.|[^"\\\n])*"\s*\n\s*)+("(\\.|[^"\\\n])*\\?"?\s*)?')


def actual_format(head: bytes, format: str, place: str) -> str:
    """`format`, made exact where the name could not tell: jsonl may turn out to be one JSON `array`."""
    if head.startswith(b"version https://git-lfs"):
        raise UserError(f"{place} is a Git LFS pointer, not the data. Run `git lfs pull` in its repository.")
    if format not in ("jsonl", "lines", "blocks", "whole", "jsonl_or_lines"):
        return format
    if _WRONG_KIND.match(head):
        cause = next(cause for signature, cause in _SIGNATURES.items() if re.match(signature, head, re.DOTALL))
        raise UserError(f"{place} is {cause}.")
    head = head.removeprefix(codecs.BOM_UTF8)
    if format == "jsonl_or_lines":
        format = "jsonl" if _JSON_RECORD.match(head) or _JSON_STRINGS.fullmatch(head) else "lines"
    if format != "jsonl":
        if _JSON_RECORD.match(head):
            _warn_of_json_as_text()
    elif re.match(rb"\s*\{\s*\n", head):
        raise UserError(f"{place} is pretty-printed JSON. Put one record on each line, as `jq -c .` does.")
    elif re.match(rb"\s*\[", head) and not re.match(rb'\s*\[.*\][ \t\r]*\n\s*[{\["]', head):
        return "array"
    return format


def starts_as_jsonl(head: bytes) -> bool:
    return bool(_JSON_RECORD.match(head.removeprefix(codecs.BOM_UTF8)))


@functools.cache
def _warn_of_json_as_text() -> None:
    log.warning("warning: an input looks like JSON but is read as plain text. If it is JSONL, set input_format=jsonl.")
