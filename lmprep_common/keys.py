"""How a settings class declares what its keys mean. A key's meaning comes from its field, never from its name."""

import json
import os
from collections.abc import Iterator
from dataclasses import MISSING, Field, dataclass, field, fields, is_dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

from lmprep_common import UserError
from lmprep_common.urls import without_secrets


class Role(Enum):
    """The part that a key plays in deciding whether two jobs are the same job."""

    DATA = auto()  # Its value counts. If a script declares the key and the value names files, those count.
    RUN = auto()  # It says how or where the job runs, and does not count.
    INDIRECT = auto()  # It counts by what it leads to, such as the inputs or the tokenizer, which the job describes.
    TRACKED = auto()  # It names files, whose contents count.
    PLAIN = auto()  # Its value counts, and is never taken for the name of a file.
    MARKERS = auto()  # It counts only through the ids that it puts around each document.


@dataclass(frozen=True, kw_only=True)
class Rules:
    """All that a field declares about its key."""

    role: Role = Role.DATA
    choices: tuple[Any, ...] = ()
    minimum: int | None = None
    preset: str | None = None  # The preset that a `tokenizer` key starts from.
    replaces_preset: str | None = None  # The group whose preset the value replaces in the default folder's name.
    names_entry: bool = False  # In that name, `sources.web.weight=60` is shortened to `web-60`.
    is_placed_by_script: bool = False  # In that name, the key stands where the script declares it, if it does.
    keeps_older_output: bool = False  # See `changed_default`.
    aliases: dict[str, str] = field(default_factory=dict)  # See `same_job`.


def one_of(*choices: Any, default: Any = MISSING) -> Any:
    """Declares a key that takes only these values."""
    return _declared(default, choices=choices)


def at_least(minimum: int, default: Any = MISSING) -> Any:
    """Declares a number with a lower bound."""
    return _declared(default, minimum=minimum)


def run_key(default: Any = MISSING) -> Any:
    """Declares a key that never changes the output. `default` may itself be a `one_of` or an `at_least`."""
    return _declared(default, role=Role.RUN)


def location(default: Any = MISSING, *, replaces_preset: str | None = None) -> Any:
    """Declares a key that says where the job's inputs or tokenizer are. They count by themselves, wherever they are."""
    return _declared(default, role=Role.INDIRECT, replaces_preset=replaces_preset)


def indirect_key(default: Any = MISSING) -> Any:
    """Declares a key that counts only through what the job derives with it, such as the tokenizer's contents."""
    return _declared(default, role=Role.INDIRECT)


def tracked_file(default: Any = MISSING) -> Any:
    """Declares a key that names a file, folder or glob, or a list of them. A change to their contents is noticed."""
    return _declared(default, role=Role.TRACKED)


def plain_value(default: Any = MISSING) -> Any:
    """Declares a key whose text counts as it is, even if a file has that name, such as a log that the script writes."""
    return _declared(default, role=Role.PLAIN)


def marker_key(default: Any = MISSING) -> Any:
    """Declares a key that only chooses the ids around each document. Values that give the same ids are one job."""
    return _declared(default, role=Role.MARKERS)


def main_value(default: Any = MISSING) -> Any:
    """Declares the field that stands for its whole entry in a folder's name, as a weight does for a mix's source."""
    return _declared(default, names_entry=True)


def changed_default(default: Any = MISSING) -> Any:
    """Declares a key whose purpose includes keeping an output that was made when lmprep behaved otherwise.

    A job that sets it finds that output in its default folder, whose name lacks the key.
    """
    return _declared(default, keeps_older_output=True)


def same_job(default: Any, value: str, counts_as: str) -> Any:
    """Declares that a key's `value` writes the same bytes as `counts_as`, so that one job can continue the other."""
    return _declared(default, aliases={value: counts_as})


def placed_by_script(default: Any = MISSING) -> Any:
    """Declares that in a folder's name the key stands where a script declares it again, if it does."""
    return _declared(default, is_placed_by_script=True)


def _declared(default: Any, **rules: Any) -> Any:
    if isinstance(default, Field):
        metadata = {**default.metadata, **rules}
        default.metadata = field(metadata=metadata).metadata
        return default
    return field(default=default, metadata=rules)


def rules_of(settings_class: type, key: str) -> Rules:
    """Returns what is declared about `key`. A script that only gives a key another default keeps the key's rules."""
    declared: dict[str, Any] = {}
    for base in reversed(settings_class.__mro__):
        own_fields = vars(base).get("__dataclass_fields__", {})
        if key in own_fields:
            declared.update(own_fields[key].metadata)
    return Rules(**{name: value for name, value in declared.items() if name in Rules.__dataclass_fields__})


class Key(NamedTuple):
    """One key of a settings object. `name` is spelled as on the command line, such as `sources.web.input`."""

    name: str
    value: Any
    rules: Rules


def keys_of(settings: Any, prefix: str = "") -> Iterator[Key]:
    """Yields every key of a settings object, with those of the objects inside it."""
    for each in fields(settings):
        name = prefix + each.name
        value = getattr(settings, each.name)
        rules = rules_of(type(settings), each.name)
        if rules.role is Role.RUN:
            yield Key(name, value, rules)
        elif is_dataclass(value):
            yield from keys_of(value, f"{name}.")
        elif isinstance(value, dict) and value and all(map(is_dataclass, value.values())):
            for entry_name, entry in value.items():
                yield from keys_of(entry, f"{name}.{entry_name}.")
        else:
            yield Key(name, value, rules)


def texts_of(value: Any) -> Iterator[str]:
    """Yields every text and path in a value, which may be a settings object, a dict or a list."""
    if isinstance(value, str | os.PathLike):
        yield os.fspath(value)
    elif is_dataclass(value):
        yield from texts_of(vars(value))
    elif isinstance(value, dict):
        yield from texts_of(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from texts_of(item)


def scrubbed(values: dict[str, Any]) -> dict[str, Any]:
    """Returns `values` as JSON would give them back, and without the credentials in any URL."""
    return _without_secrets(json.loads(json.dumps(values, default=str)))


def _without_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_secrets(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_secrets(item) for item in value]
    if isinstance(value, str):
        return without_secrets(value)
    return value


def flatten(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Turns nested dicts into one dict with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if isinstance(value, dict):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


@dataclass(kw_only=True)
class Checked:
    """Enforces `one_of` and `at_least`, which OmegaConf's types cannot express."""

    def __post_init__(self) -> None:
        for key in fields(self):
            value = getattr(self, key.name)
            rules = rules_of(type(self), key.name)
            if rules.choices and value not in rules.choices:
                allowed = ", ".join("null" if choice is None else str(choice) for choice in rules.choices)
                raise UserError(f"{key.name}={value} is not one of: {allowed}.")
            if rules.minimum is not None and value is not None and not value >= rules.minimum:  # NaN fails too
                raise UserError(f"{key.name}={value} must be at least {rules.minimum}.")
