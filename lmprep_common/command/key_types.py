"""The keys of a settings class, by the dotted names that they have on the command line."""

import dataclasses
import typing
from typing import Any, NamedTuple

from lmprep_common.keys import Rules, rules_of
from lmprep_common.settings import JobSettings, RunSettings


class KeyType(NamedTuple):
    """What a settings class says about one dotted key."""

    hint: Any
    rules: Rules
    entry_of: str | None = None  # The dict in which the user has named an entry, as `sources` for sources.web.weight.
    is_item: bool = False  # All that follows that dict's name is the user's, as in where.meta.score.


def key_type(settings_class: type, key: str) -> KeyType | None:
    """Returns None if there is no such key."""
    name, dot, rest = key.partition(".")
    if name not in {field.name for field in dataclasses.fields(settings_class)}:
        return None
    hint = typing.get_type_hints(settings_class)[name]
    if is_settings_class(hint):
        return key_type(hint, rest)
    item = item_type(hint)
    if is_settings_class(item):
        inner = key_type(item, rest.partition(".")[2])
        return inner._replace(entry_of=name) if inner else None
    rules = rules_of(settings_class, name)
    if not dot:
        return KeyType(hint, rules)
    if item is not None and rest:
        return KeyType(item, rules, entry_of=name, is_item=True)
    return None


def key_names(settings_class: type) -> list[str]:
    """Returns every key. NAME stands for a name of the user's choice."""
    names = []
    hints = typing.get_type_hints(settings_class)
    for field in dataclasses.fields(settings_class):
        hint = hints[field.name]
        if is_settings_class(hint):
            names += [f"{field.name}.{inner}" for inner in key_names(hint)]
        elif is_settings_class(item_type(hint)):
            names += [f"{field.name}.NAME.{inner}" for inner in key_names(item_type(hint))]
        else:
            names.append(field.name)
    return names


def preset_groups(settings_class: type) -> list[str]:
    """Returns the folders of conf/ from which a script's command may choose a preset."""
    keys = {field.name for field in dataclasses.fields(settings_class)}
    groups: list[str] = [group for group in ("tokenizer", "cluster") if group in keys]
    if issubclass(settings_class, JobSettings):
        groups.insert(0, "dataset")
    if issubclass(settings_class, RunSettings):
        groups.append("experiment")
    return groups


def is_settings_class(hint: Any) -> bool:
    return isinstance(hint, type) and dataclasses.is_dataclass(hint)


def item_type(hint: Any) -> Any:
    """Returns the type of a dict's values, or None if `hint` is not that of a dict."""
    if hint is dict:
        return Any
    return typing.get_args(hint)[1] if typing.get_origin(hint) is dict else None
