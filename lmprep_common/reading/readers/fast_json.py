"""The texts of a batch of JSONL, without its records being kept. Any surprise gives None."""

import functools
import io
from operator import attrgetter
from typing import Any

import orjson

from lmprep_common.reading.batches import RawTexts

_LONG_LINE_BYTES = 1024  # above this the time goes into the text, and orjson is the quicker parser
_SAMPLED_LINES = 16


def json_texts(data: bytes, key: str, as_utf8: bool) -> RawTexts | None:
    """The strings under `key`, if every line is one object that has one."""
    if b"\r" in data:
        return None
    if data.count(b"\n", 0, _SAMPLED_LINES * _LONG_LINE_BYTES) >= _SAMPLED_LINES:
        return _texts_of_short_lines(data, key, as_utf8)
    if as_utf8:
        return _texts_of_long_lines(data, key)
    return None  # the careful path is as quick, and keeps the records for a step that wants them


def json_values(data: bytes, names: tuple[str, ...]) -> list[list[Any]] | None:
    """For each name, every record's value or None. The parser skips all other fields, which is quick."""
    try:
        decoder = _values_decoder(names)
        records = decoder.decode_lines(data)
    except (ValueError, RecursionError):
        return None
    return [list(map(attrgetter(attribute), records)) for attribute in decoder.type.__struct_fields__]


def _texts_of_long_lines(data: bytes, key: str) -> list[bytes] | None:
    try:  # each str is gone before the next is made, and so stays in the CPU's cache
        return [orjson.loads(line)[key].encode() for line in io.BytesIO(data)]
    except (ValueError, LookupError, TypeError, AttributeError):
        return None


def _texts_of_short_lines(data: bytes, key: str, as_utf8: bool) -> RawTexts | None:
    """Line by line, since one call for the batch would keep all its records alive at once, which is slower."""
    for has_other_keys in (False, True):
        parse = _decoder(key, has_other_keys).decode
        try:
            if has_other_keys and not data.isascii():
                data.decode()  # the parser does not check the UTF-8 of what it skips
            if as_utf8:
                return [parse(line).text.encode() for line in io.BytesIO(data)]
            return [parse(line).text for line in io.BytesIO(data)]
        except (ValueError, RecursionError):
            continue
    return None


@functools.cache
def _decoder(key: str, has_other_keys: bool) -> Any:
    import msgspec

    record = msgspec.defstruct(
        "Record", [("text", str)], rename={"text": key}, forbid_unknown_fields=not has_other_keys, gc=False
    )
    return msgspec.json.Decoder(record)


@functools.cache
def _values_decoder(names: tuple[str, ...]) -> Any:
    import msgspec

    renamed = {f"field_{number}": name for number, name in enumerate(names)}
    fields = [(attribute, Any, None) for attribute in renamed]
    record = msgspec.defstruct("Record", fields, rename=renamed, gc=False)
    return msgspec.json.Decoder(record)
