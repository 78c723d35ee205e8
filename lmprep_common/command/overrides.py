"""Turns keys and values, as people type them or Python passes them, into overrides in Hydra's grammar."""

import difflib
import glob
import json
import os
import re
import typing
from collections.abc import Iterable, Sequence
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString

from lmprep_common import UserError
from lmprep_common.command import hidden_urls
from lmprep_common.command.key_types import KeyType, key_names, key_type, preset_groups
from lmprep_common.keys import Role, flatten
from lmprep_common.urls import lists_of_sweep, split_at_commas, without_secrets

_TEXT_TYPES = (Any, str, str | None, list[str], list[str] | None)
_WAYS_PAST_A_PRESET = {"tokenizer": "tokenizer.path", "dataset": "input"}
_IN_QUOTES = re.compile(r"""\[?(["']).*\1\]?""")
_JSON_LITERAL = re.compile(r"true|false|null|-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?")
_SWEEP_FUNCTION = re.compile(r"(range|choice)\(.*\)")
# Hydra's grammar takes few names as keys. Any other is spelled in hex digits after a prefix.
_PLAIN_NAME = re.compile(r"(?!(true|false|null|inf|nan)$)[a-z_][a-z0-9_-]*", re.IGNORECASE | re.ASCII)
_HEX_PREFIX = "_hex_"


def from_typed(settings_class: type, key: str, value: str, is_sweep: bool) -> str:
    """Returns the override for one `key=value` of a command line."""
    if _is_for_hydra(settings_class, key):
        return f"{key}={value}"
    key = key.lstrip("+")  # Our keys need none.
    if key in preset_groups(settings_class):
        return _of_preset(key, value)
    kind = required_type(settings_class, key)
    return f"{_spelled_key(key, kind)}={_typed_value(settings_class, value, kind, is_sweep)}"


def from_flag(settings_class: type, key: str, value: str | list[str]) -> str:
    """Returns the override for a value that one of an original's flags has given. It is taken letter for letter."""
    hint = required_type(settings_class, key).hint
    if isinstance(value, list):
        return f"{key}={_as_list(map(quoted, value))}"
    return f"{key}={quoted(value) if hint in _TEXT_TYPES else _number(value, hint)}"


def from_python(settings_class: type, keys: dict[str, Any]) -> list[str]:
    """Returns the overrides for the arguments of `lm.run`."""
    overrides = []
    for key, value in flatten(keys).items():
        if key in preset_groups(settings_class):
            overrides.append(_of_preset(key, "null" if value is None else value))
        else:
            overrides.append(f"{_spelled_key(key, required_type(settings_class, key))}={spelled(value)}")
    return overrides


def with_entries(settings_class: type, overrides: Sequence[str]) -> list[str]:
    """Puts overrides first that make the named entries. OmegaConf cannot set a field of one that is not there yet."""
    entries: dict[str, dict[str, None]] = {}
    for override in overrides:
        key = override.partition("=")[0].removeprefix("++")
        kind = key_type(settings_class, key)
        if kind and kind.entry_of and not kind.is_item:
            entries.setdefault(kind.entry_of, {})[f"{key.split('.')[1]}:{{}}"] = None
    return [*(f"++{key}={{{','.join(names)}}}" for key, names in entries.items()), *overrides]


def spelled(value: Any) -> str:
    """Returns a Python value in Hydra's grammar."""
    if isinstance(value, list | tuple):
        return _as_list(map(spelled, value))
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, str | os.PathLike):
        return quoted(os.fspath(value))
    return json.dumps(value)


def quoted(text: str) -> str:
    """Returns a text so that Hydra takes it letter for letter, `${x}` included, and never sees a URL's secrets."""
    if hidden_urls.has_secrets(text):
        return _in_quotes(hidden_urls.reference_to(text))
    return _in_quotes(re.sub(r"(\\*)\$\{", lambda match: match[1] * 2 + r"\${", text))


def with_plain_names(value: Any) -> Any:
    """Gives the keys of nested dicts back the names that the user typed."""
    if not isinstance(value, dict):
        return value
    return {_plain_name(name): with_plain_names(item) for name, item in value.items()}


def suggestion(word: str, known: Sequence[str]) -> str:
    """Returns a sentence, after a space, that names what a mistyped word may have meant. It may be empty."""
    close = difflib.get_close_matches(word, known, 1) or [name for name in known if name.endswith(f".{word}")]
    return f" Did you mean {close[0]}?" if close else ""


def _is_for_hydra(settings_class: type, key: str) -> bool:
    """Tells whether a key is Hydra's own, or may add a group from the user's folder, as in +group=name."""
    bare = key.lstrip("+")
    if bare.startswith(("hydra.", "hydra/")):
        return True
    is_ours = bare in preset_groups(settings_class) or key_type(settings_class, bare) is not None
    return not is_ours and re.fullmatch(r"\+[\w/]+", key) is not None


def required_type(settings_class: type, key: str) -> KeyType:
    """Refuses a key that the script does not have."""
    kind = key_type(settings_class, key)
    if kind is None:
        hint = suggestion(key, [*key_names(settings_class), *preset_groups(settings_class)])
        raise UserError(f"There is no key {without_secrets(key)}.{hint} --help lists the keys.")
    return kind


def _of_preset(group: str, value: str) -> str:
    is_name = re.fullmatch(r"[\w,()*-]+(/[\w-]+)?", value) and not (group == "tokenizer" and "/" in value)
    if is_name:
        return f"{group}={value}"
    message = f"{group}= takes the name of a preset."
    if group in _WAYS_PAST_A_PRESET:
        message += f" Write {_WAYS_PAST_A_PRESET[group]}={without_secrets(value)}."
    raise UserError(message)


def _spelled_key(key: str, kind: KeyType) -> str:
    if not kind.entry_of:
        return key
    rest = key.removeprefix(f"{kind.entry_of}.")
    if not kind.is_item:
        name = rest.partition(".")[0]
        if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]*", name):
            raise UserError(
                f"The name in {kind.entry_of}.{name} must start with a letter, and hold only A-Z, 0-9, _, -."
            )
        return f"++{key}"
    names = rest.split(".") if kind.hint is Any else [rest]
    return ".".join([f"++{kind.entry_of}", *map(_hydra_name, names)])


def _hydra_name(name: str) -> str:
    if _PLAIN_NAME.fullmatch(name) and not name.startswith(_HEX_PREFIX):
        return name
    return _HEX_PREFIX + os.fsencode(name).hex()


def _plain_name(name: Any) -> Any:
    if isinstance(name, str) and name.startswith(_HEX_PREFIX):
        return os.fsdecode(bytes.fromhex(name.removeprefix(_HEX_PREFIX)))
    return name


def _typed_value(settings_class: type, value: str, kind: KeyType, is_sweep: bool) -> str:
    is_list = value.startswith("[") and value.endswith("]")
    is_spelled = value == "null" or _IN_QUOTES.fullmatch(value)
    if is_spelled and "://" not in value:
        return value
    if kind.is_item and kind.hint is Any:
        return _record_values(value, is_list)
    if list[str] in (kind.hint, *typing.get_args(kind.hint)) and not is_list:
        return _as_list(_text(settings_class, item) for item in split_at_commas(value))
    if kind.hint not in _TEXT_TYPES:
        return ",".join(_number(item, kind.hint) for item in value.split(","))

    if os.path.lexists(os.path.expanduser(value)) or ("," in value and not is_list and glob.glob(value)):
        return quoted(value)
    if is_list and kind.hint not in (str, str | None):
        lists = [[item.strip() for item in split_at_commas(items) if item] for items in lists_of_sweep(value)]
        return ",".join(_as_list(_text(settings_class, item) for item in items) for items in lists)
    # A comma in a key that cannot change the data, such as output_dir, is part of the name.
    is_swept = is_sweep and (kind.rules.role is not Role.RUN or bool(kind.rules.choices))
    choices = split_at_commas(value) if is_swept else [value]
    return ",".join("null" if choice == "null" else _text(settings_class, choice) for choice in choices)


def _record_values(value: str, is_list: bool) -> str:
    """Spells values that a record's field is compared with. Only JSON's literals are typed, so that `nan` is text."""
    if _SWEEP_FUNCTION.fullmatch(value):
        return value
    if is_list:
        return ",".join(f"[{_record_values(items, False) if items else ''}]" for items in value[1:-1].split("],["))
    items = []
    for item in map(str.strip, split_at_commas(value)):
        is_spelled = _JSON_LITERAL.fullmatch(item) or _IN_QUOTES.fullmatch(item)
        items.append(item if is_spelled else quoted(item))
    return ",".join(items)


def _text(settings_class: type, value: str) -> str:
    """Quotes a text, so that 2024_10 stays a name. `${key}` still stands for the value of a key or preset."""
    if re.fullmatch(r"""(["']).*\1""", value):
        inner = value[1:-1].replace("\\" + value[0], value[0])
        return quoted(inner) if hidden_urls.has_secrets(inner) else value
    text = re.sub(r"\$\{(dataset|tokenizer)\}", r"${hydra:runtime.choices.\1}", value)
    names = re.findall(r"\$\{([^}]*)\}", text)
    are_known = all(name.startswith(("hydra:", "oc.env:")) or key_type(settings_class, name) for name in names)
    # A secret that comes from the environment is safe where it is, but one in the rest of the text is not.
    has_secrets = hidden_urls.has_secrets(value) and not all(name.startswith("oc.env:") for name in names)
    if names and are_known and not has_secrets:
        return _in_quotes(text)
    return quoted(value)


def _number(value: str, hint: Any) -> str:
    if hidden_urls.has_secrets(value):
        return quoted(without_secrets(value))  # It is a mistake, which Hydra will quote in its message.
    is_scientific = hint in (int, int | None) and re.fullmatch(r"\d+(\.\d+)?[eE]\d{1,2}", value)
    return str(int(float(value))) if is_scientific else value


def _as_list(items: Iterable[str]) -> str:
    return f"[{','.join(items)}]"


def _in_quotes(text: str) -> str:
    return QuotedString(text, Quote.double).with_quotes()
