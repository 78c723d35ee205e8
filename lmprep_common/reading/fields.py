"""The fields of a record, reached by a name or by a dotted path."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

Fields = Mapping[str, Any]

NO_FIELDS: Fields = MappingProxyType({})  # what plain text has


def column(records: Sequence[Fields], path: str) -> list[Any]:
    """Each record's value at a name or dotted path, or None where it has none."""
    return [value_at(record, path) for record in records]


def value_at(record: Any, path: str, default: Any = None) -> Any:
    """The value at a name or dotted path. A name that has dots in it comes before the path that it spells."""
    if not isinstance(record, Mapping):
        return default
    first, dot, rest = path.partition(".")
    if not dot or path in record:
        return record.get(path, default)
    return value_at(record.get(first), rest, default)
