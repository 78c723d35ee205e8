"""A whole batch in a few calls. These know no rule about bad records: at any surprise they give None."""

import functools
import io
from typing import Any

import numpy as np
import orjson

_LONG_LINE_BYTES = 1024  # above this the time goes into the text, and parsing line by line is quickest


def json_texts(data: bytes, key: str, as_utf8: bool) -> list[Any] | None:
    """The strings under `key`, if every line is one object that has one."""
    if b"\r" in data:
        return None
    if data.count(b"\n", 0, 16 * _LONG_LINE_BYTES) < 16:
        try:  # each str is gone before the next is made, and so stays in the CPU's cache
            return [orjson.loads(line)[key].encode() for line in io.BytesIO(data)] if as_utf8 else None
        except (ValueError, LookupError, TypeError, AttributeError):
            return None
    codes = np.frombuffer(data, np.uint8)
    ends = np.flatnonzero(codes[:-1] == ord("\n"))
    # The parser takes any whitespace for a record's end. "}\n{" cannot be inside a record, so the count settles it.
    if (codes[ends - 1] != ord("}")).any() or (codes[ends + 1] != ord("{")).any():
        return None
    for only_key in (True, False):
        try:
            records = _decoder(key, only_key).decode_lines(data)
            if not only_key and not data.isascii():
                data.decode()  # the parser does not check the UTF-8 of what it skips
        except (ValueError, RecursionError):
            continue
        if len(records) != len(ends) + 1:
            return None
        return [record.text.encode() for record in records] if as_utf8 else [record.text for record in records]
    return None


@functools.cache
def _decoder(key: str, only_key: bool) -> Any:
    import msgspec

    record = msgspec.defstruct(
        "Record", [("text", str)], rename={"text": key}, forbid_unknown_fields=only_key, gc=False
    )
    return msgspec.json.Decoder(record)
