"""Turns Arrow's values into those that the same data has as JSON: a JSON column is parsed, and a map is a dict."""

import json
from collections.abc import Callable
from typing import Any

import orjson

# It mends one value that `to_pylist` gave, which is not None.
_Mender = Callable[[Any], Any]


def python_values(array: Any, is_padded: bool = True) -> list[Any]:
    """The values of an Arrow array. Unless `is_padded`, a struct lacks its null fields."""
    try:
        values = array.to_pylist()
    except UnicodeDecodeError:  # as bytes, so that only the invalid row is a bad record
        return list(array.cast("large_binary").to_pylist())
    mend = _mender_of(array.type, is_padded)
    if mend is None:
        return list(values)
    return [_mended(value, mend) for value in values]


def is_json(arrow_type: Any) -> bool:
    """Whether each value is JSON text. `datasets` chooses this type wherever types or keys vary."""
    return getattr(arrow_type, "extension_name", None) == "arrow.json"


def _mended(value: Any, mend: _Mender | None) -> Any:
    if value is None or mend is None:
        return value
    return mend(value)


def _mender_of(arrow_type: Any, is_padded: bool) -> _Mender | None:
    """None if values of this type are right as they come."""
    import pyarrow.types

    if is_json(arrow_type):
        return _parse_json
    if pyarrow.types.is_struct(arrow_type):
        return _struct_mender(arrow_type, is_padded)
    if pyarrow.types.is_map(arrow_type):
        mend_item = _mender_of(arrow_type.item_type, is_padded)
        return lambda pairs: {key: _mended(item, mend_item) for key, item in pairs}
    if pyarrow.types.is_dictionary(arrow_type):
        return _mender_of(arrow_type.value_type, is_padded)
    if hasattr(arrow_type, "value_field"):  # any kind of list
        mend_element = _mender_of(arrow_type.value_type, is_padded)
        if mend_element:
            return lambda elements: [_mended(element, mend_element) for element in elements]
    return None


def _struct_mender(arrow_type: Any, is_padded: bool) -> _Mender | None:
    menders = {field.name: _mender_of(field.type, is_padded) for field in arrow_type}
    if is_padded and not any(menders.values()):
        return None

    def mend(struct: dict[str, Any]) -> dict[str, Any]:
        return {name: _mended(value, menders[name]) for name, value in struct.items() if is_padded or value is not None}

    return mend


def _parse_json(text: str) -> Any:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        pass
    try:
        return json.loads(text)  # which also takes NaN and lone surrogates
    except (ValueError, RecursionError):
        return text  # Arrow does not check such a column, so it may hold a bare text
