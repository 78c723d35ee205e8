"""Turns the command line as people type it into what Hydra's grammar needs."""

import dataclasses
import difflib
import glob
import itertools
import json
import os
import re
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString

from lmprep_common import UserError
from lmprep_common.reading.urls import without_secrets
from lmprep_common.settings import flatten

_HYDRA_FLAGS = ("-m", "--multirun", "--run", "-h", "--help", "--hydra-help", "--version", "--resolve")
_CONFIG_DIR_FLAGS = ("-cd", "--config-dir")
_HYDRA_VALUE_FLAGS = ("-c", "--cfg", "-p", "--package", "-cn", "--config-name", "-i", "--info", *_CONFIG_DIR_FLAGS)
_NEVER_SWEPT = ("output_dir", "data_root")  # a comma in these is part of the name


@dataclass
class OriginalFlags:
    """The flags of the script that ours replaces.

    In `table`, "key" takes one value, "key*" takes several, and "key=value" is a switch. `defaults` are the
    original's, and apply once any flag is used. `adjust` may rework the result.
    """

    table: Mapping[str, str] = field(default_factory=dict)
    defaults: Mapping[str, str] = field(default_factory=dict)
    required: Sequence[str] = ()
    adjust: Callable[[dict[str, Any]], None] = lambda values: None


@dataclass
class Arguments:
    overrides: list[str]
    hydra_flags: list[str]
    from_flags: list[str]  # the overrides that stand for original flags
    is_sweep: bool
    config_dir: str | None


def nested_settings(hint: Any) -> tuple[str, type] | None:
    """The class of a key that has keys of its own; after `*.` if the user names its instances."""
    if typing.get_origin(hint) is dict and dataclasses.is_dataclass(item := typing.get_args(hint)[1]):
        return "*.", typing.cast(type, item)
    return ("", hint) if isinstance(hint, type) and dataclasses.is_dataclass(hint) else None


def key_types(settings: type, prefix: str = "") -> dict[str, Any]:
    types: dict[str, Any] = {}
    hints = typing.get_type_hints(settings)
    for key in (each.name for each in dataclasses.fields(settings)):
        nested = nested_settings(hints[key])
        types |= key_types(nested[1], f"{prefix}{key}.{nested[0]}") if nested else {prefix + key: hints[key]}
    return types


def from_python(keys: dict[str, Any], types: Mapping[str, Any], groups: Sequence[str]) -> list[str]:
    def spelt(value: Any) -> str:
        if isinstance(value, list | tuple):
            return f"[{','.join(map(spelt, value))}]"
        if isinstance(value, float) and value.is_integer():
            return str(int(value))
        return quoted(os.fspath(value)) if isinstance(value, str | os.PathLike) else json.dumps(value)

    texts = {key: value if key in groups and value else spelt(value) for key, value in flatten(keys).items()}
    return _with_names([_override(key, text, types, groups, False, key not in groups) for key, text in texts.items()])


def _with_names(overrides: list[str]) -> list[str]:
    """OmegaConf cannot set `sources.web.weight` before there is a `sources.web`."""
    names = (re.match(r"\+\+(?!hydra)(\w+)\.([\w-]+)\.", override) for override in overrides)
    entries: dict[str, dict[str, None]] = {}
    for match in filter(None, names):
        if not match[2][0].isalpha():
            raise UserError(f"The name in {match[1]}.{match[2]} must start with a letter.")
        entries.setdefault(match[1], {})[f"{match[2]}:{{}}"] = None
    return [*(f"++{key}={{{','.join(named)}}}" for key, named in entries.items()), *overrides]


def parse(argv: Sequence[str], types: Mapping[str, Any], groups: Sequence[str], flags: OriginalFlags) -> Arguments:
    typed: list[tuple[str, str]] = []
    hydra_flags: list[str] = []
    values: dict[str, Any] = {}
    rest = list(argv)

    def takes_value() -> bool:
        is_override = rest and rest[0].lstrip("+").partition("=")[0] in (*types, *groups) and "=" in rest[0]
        return bool(rest) and not is_override and not re.match(r"--?[a-zA-Z]", rest[0])

    while rest:
        word = rest.pop(0)
        name, equals, value = word.partition("=")
        if name in flags.table:
            key, is_switch, setting = flags.table[name].partition("=")
            given = [setting] if is_switch else [value] if equals else []
            while takes_value() and (key.endswith("*") or not given):
                given.append(rest.pop(0))
            if not given or (is_switch and equals):
                raise UserError(f"{name} takes no value." if is_switch else f"{name} needs a value.")
            values[key.rstrip("*")] = given if key.endswith("*") else given[0]
        elif name in _HYDRA_FLAGS + _HYDRA_VALUE_FLAGS:
            hydra_flags.append(word)
            if name in _HYDRA_VALUE_FLAGS and not equals and takes_value():
                hydra_flags.append(rest.pop(0))
        elif word.startswith("-"):
            hint = _suggestion(name, [*flags.table, *_HYDRA_FLAGS])
            hint = hint or _suggestion(name.lstrip("-").replace("-", "_"), [f"{key}=" for key in types])
            raise UserError(f"There is no flag {name}.{hint} --help lists the keys.")
        elif not equals:
            raise UserError(f"{word} is not key=value. To read a path, write input={word}; for several, input=[a,b].")
        else:
            typed.append((name, value))

    from_flags = _flag_overrides(values, types, flags, {key.lstrip("+") for key, _ in typed}) if values else []
    is_sweep = bool({"-m", "--multirun"} & set(hydra_flags)) or ("cluster", "slurm") in typed
    overrides = _with_names([_override(key, value, types, groups, is_sweep) for key, value in typed])
    words = [part for word in hydra_flags for part in word.split("=", 1)]
    config_dir = next((after for word, after in pairwise(words) if word in _CONFIG_DIR_FLAGS), None)
    from_flags, overrides = (list(map(_with_secrets_hidden, some)) for some in (from_flags, overrides))
    return Arguments(from_flags + overrides, hydra_flags, from_flags, is_sweep, config_dir)


def _with_secrets_hidden(override: str) -> str:
    """Hydra logs and saves every override. The environment, which Slurm passes on, keeps such a URL instead."""

    def hidden(match: re.Match[str]) -> str:
        if without_secrets(match[0]) == match[0]:
            return match[0]
        name = next(name for number in itertools.count() if (name := f"LMPREP_URL_{number}") not in os.environ)
        os.environ[name] = match[0]
        return f"${{oc.env:{name}}}"

    return re.sub(r"""\w+://[^"'\s]+""", hidden, override)


def quoted(text: str) -> str:
    """Taken letter for letter, `${x}` included."""
    escaped = re.sub(r"(\\*)\$\{", lambda match: match[1] * 2 + r"\${", text)
    return QuotedString(escaped, Quote.double).with_quotes()


def _flag_overrides(
    values: dict[str, Any], types: Mapping[str, Any], flags: OriginalFlags, typed: set[str]
) -> list[str]:
    for flag in flags.required:
        if (key := flags.table[flag].rstrip("*")) not in values and key not in typed:
            raise UserError(f"With the original's flags, {flag} is required.")
    values = {**flags.defaults, **values}
    flags.adjust(values)

    def spelt(key: str, value: Any) -> str:
        if isinstance(value, list):
            return "[" + ",".join(map(quoted, value)) + "]"
        return "null" if value is None else quoted(value) if _is_text(types[key]) else _number(value, types[key])

    return [f"{key}={spelt(key, value)}" for key, value in values.items() if key not in typed]


def _override(
    key: str, value: str, types: Mapping[str, Any], groups: Sequence[str], is_sweep: bool, is_spelt: bool = False
) -> str:
    bare = key.lstrip("+")
    if bare.startswith(("hydra.", "hydra/")):
        return f"{key}={value}"
    if bare in groups:
        if not re.fullmatch(r"[\w,()*-]+(/[\w-]+)?", value) or (bare == "tokenizer" and "/" in value):
            way_out = {"tokenizer": "tokenizer.path", "dataset": "input"}.get(bare)
            raise UserError(f"{bare}= takes the name of a preset." + (f" Write {way_out}={value}." if way_out else ""))
        return f"{bare}={value}"
    if bare not in types and (generic := re.sub(r"\.[\w-]+\.", ".*.", bare, count=1)) in types:
        return "++" + _override(bare, value, {**types, bare: types[generic]}, groups, is_sweep, is_spelt)
    if bare not in types:
        raise UserError(f"There is no key {bare}.{_suggestion(bare, [*types, *groups])} --help lists the keys.")
    hint = types[bare]
    if is_spelt or value == "null" or re.fullmatch(r"""\[?(["']).*\1\]?""", value):
        return f"{bare}={value}"  # already in Hydra's spelling
    is_list = value.startswith("[") and value.endswith("]")
    if list[str] in (hint, *typing.get_args(hint)) and not is_list:
        return f"{bare}=[{','.join(map(quoted, value.split(',')))}]"
    if not _is_text(hint):
        return f"{bare}={','.join(_number(item, hint) for item in value.split(','))}"
    if os.path.lexists(os.path.expanduser(value)) or ("," in value and not is_list and glob.glob(value)):
        return f"{bare}={quoted(value)}"
    if is_list and hint not in (str, str | None):
        lists = [items.split(",") for items in value[1:-1].split("],[")]
        return f"{bare}=" + ",".join(
            "[" + ",".join(_text(i.strip(), types) for i in items if i) + "]" for items in lists
        )
    choices = value.split(",") if is_sweep and bare not in _NEVER_SWEPT else [value]
    return f"{bare}={','.join('null' if choice == 'null' else _text(choice, types) for choice in choices)}"


def _text(value: str, types: Mapping[str, Any]) -> str:
    """Quoted, so that 2024_10 stays a name. `${key}` still stands for the value of one of our keys or presets."""
    spelt = re.sub(r"\$\{(dataset|tokenizer)\}", r"${hydra:runtime.choices.\1}", value)
    references = re.findall(r"\$\{([^}]*)\}", spelt)
    references = [name if name in types else re.sub(r"\.[\w-]+\.", ".*.", name, count=1) for name in references]
    if references and all(name in types or name.startswith(("hydra:", "oc.env:")) for name in references):
        return QuotedString(spelt, Quote.double).with_quotes()
    return quoted(value)


def _is_text(hint: Any) -> bool:
    return hint in (Any, str, str | None, list[str], list[str] | None)


def _number(value: str, hint: Any) -> str:
    is_scientific = hint in (int, int | None) and re.fullmatch(r"\d+(\.\d+)?[eE]\d{1,2}", value)
    return str(int(float(value))) if is_scientific else value


def _suggestion(word: str, known: Sequence[str]) -> str:
    close = difflib.get_close_matches(word, known, 1) or [name for name in known if name.endswith(f".{word}")]
    return f" Did you mean {close[0]}?" if close else ""
