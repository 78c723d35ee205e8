"""A whole batch in a few calls. These know no rule about bad records: at any surprise they give None."""

import functools
from typing import Any

import numpy as np

_LONG_LINE_BYTES = 1024  # above this the time goes into the text, and nothing is gained over parsing line by line


def json_texts(data: bytes, key: str) -> list[str] | None:
    """The strings under `key`, if every line is one object that has one. No other field is built."""
    if data.count(b"\n", 0, 16 * _LONG_LINE_BYTES) < 16 or b"\r" in data:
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
        return [record.text for record in records] if len(records) == len(ends) + 1 else None
    return None


@functools.cache
def _decoder(key: str, only_key: bool) -> Any:
    import msgspec

    record = msgspec.defstruct(
        "Record", [("text", str)], rename={"text": key}, forbid_unknown_fields=only_key, gc=False
    )
    return msgspec.json.Decoder(record)
