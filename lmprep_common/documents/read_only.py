"""Shows records to a filter's script so that it cannot change them.

Some formats are written from the batch's bytes and others from the parsed records, so an edit would be kept or lost by
chance.
"""

from collections.abc import Mapping
from typing import Any, NoReturn

from lmprep_common import UserError

_PLAIN = (str, int, float, type(None))  # most values, for which the test for a Mapping is slow


def read_only(value: Any) -> Any:
    """Returns a copy of a record, or of a value in one, that refuses every change. A copy of it takes changes."""
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, Mapping):
        return _ReadOnlyDict({name: read_only(inner) for name, inner in value.items()})
    if isinstance(value, list):
        return _ReadOnlyList(map(read_only, value))
    if isinstance(value, tuple):  # an entry of an Arrow map
        return tuple(map(read_only, value))
    return value


def _refuse(*arguments: object, **keywords: object) -> NoReturn:
    raise UserError(
        "A step changes a record's fields, which are read-only. To add or replace a field, or to blank it with None, "
        "call docs.set_column(name, values) in a step over Docs."
    )


class _ReadOnlyDict(dict[str, Any]):
    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class _ReadOnlyList(list[Any]):
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)
