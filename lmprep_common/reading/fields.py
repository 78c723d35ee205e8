"""The fields of a record, reached by a name or by a dotted path."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from types import MappingProxyType
from typing import Any

Fields = Mapping[str, Any]

NO_FIELDS: Fields = MappingProxyType({})  # what plain text has
_SAMPLED_RECORDS = 20


class LazyRecords(Sequence[Fields]):
    """Records that can give some of their fields without the others being parsed or read."""

    @abstractmethod
    def values_named(self, *names: str) -> list[list[Any]]:
        """For each name, every record's value under exactly that name, or None. The lists must not be changed."""


def column(records: Sequence[Fields], path: str) -> list[Any]:
    """Each record's value at a name or dotted path, or None where it has none."""
    if not isinstance(records, LazyRecords):
        return [value_at(record, path) for record in records]
    first, dot, rest = path.partition(".")
    if not dot:
        return list(records.values_named(path)[0])
    named, objects = records.values_named(path, first)
    return [value_at(inner, rest) if value is None else value for value, inner in zip(named, objects, strict=True)]


def value_at(record: Any, path: str, default: Any = None) -> Any:
    """The value at a name or dotted path. A name that has dots in it comes before the path that it spells."""
    if type(record) is not dict and not isinstance(record, Mapping):  # the first test is the quick one
        return default
    if "." not in path or path in record:
        return record.get(path, default)
    first, _, rest = path.partition(".")
    return value_at(record.get(first), rest, default)


def names_near(records: Sequence[Fields], path: str) -> list[str]:
    """The names in the first few records. An object that `path` enters is given by the dotted names inside it."""
    names: dict[str, None] = {}
    for record in islice(records, _SAMPLED_RECORDS):
        names.update(dict.fromkeys(_names_in(record, path)))
    return list(names)


def _names_in(record: Fields, path: str) -> Iterator[str]:
    first, _, rest = path.partition(".")
    for name in record:
        inner = record.get(name) if name == first else None
        if isinstance(inner, Mapping) and inner:
            yield from (f"{name}.{inner_name}" for inner_name in _names_in(inner, rest))
        else:
            yield str(name)
