"""--help, made from the script's docstring and the comments on its settings, so that each key is explained once."""

import dataclasses
import inspect
import json
import re
import textwrap
import typing
from typing import Any, NamedTuple

from lmprep_common import CONF_DIR, SAMPLE_DIR
from lmprep_common.command.key_types import is_settings_class, item_type, preset_groups
from lmprep_common.command.original_flags import OriginalFlags
from lmprep_common.keys import rules_of

_WIDTH = 110
_INDENT = " " * 6


class ExplainedKey(NamedTuple):
    name: str  # As it is typed. NAME stands for a name of the user's choice.
    default: str
    comment: str


def help_text(docstring: str, settings_class: type, flags: OriginalFlags) -> str:
    lines = [docstring.strip(), "", "Keys, as key=value, with their defaults:"]
    for key in explained_keys(settings_class):
        lines.append(f"  {key.name}={key.default}")
        lines += textwrap.wrap(key.comment, _WIDTH, initial_indent=_INDENT, subsequent_indent=_INDENT)
    groups = preset_groups(settings_class)
    if groups:
        lines += ["", "Presets:"]
    for group in groups:
        names = sorted(path.stem for path in (CONF_DIR / group).glob("*.yaml"))
        lines.append(f"  {group}={'|'.join(names)}")
    if flags.table:
        table = "The original's flags work too: " + " ".join(flags.table)
        lines += ["", *textwrap.wrap(table, _WIDTH, break_on_hyphens=False)]
    lines += ["", "-m runs every combination of comma-separated values. --cfg job shows the settings."]
    return "\n".join(lines)


def explained_keys(settings_class: type, prefix: str = "") -> list[ExplainedKey]:
    """Returns every key of a settings class, with its default and the comment on its field."""
    keys = []
    hints = typing.get_type_hints(settings_class)
    for field in dataclasses.fields(settings_class):
        name = prefix + field.name
        hint = hints[field.name]
        if name == "tokenizer" and is_settings_class(hint):
            preset = rules_of(settings_class, name).preset or "null"
            keys.append(ExplainedKey(name, preset, "A preset from conf/tokenizer/, which sets tokenizer.path."))
        if is_settings_class(hint):
            keys += explained_keys(hint, f"{name}.")
        elif is_settings_class(item_type(hint)):
            keys += explained_keys(item_type(hint), f"{name}.NAME.")
        elif item_type(hint) is not None:
            keys.append(ExplainedKey(f"{name}.NAME", "(none)", _comment_on(settings_class, field.name)))
        else:
            keys.append(ExplainedKey(name, _shown_default(field), _comment_on(settings_class, field.name)))
    return keys


def _comment_on(settings_class: type, key: str) -> str:
    """Returns the comment beside or above the field, from the nearest class that has one."""
    for base in settings_class.__mro__:
        if key not in inspect.get_annotations(base):
            continue
        try:
            source = inspect.getsource(base)
        except (OSError, TypeError):  # It was defined in no file.
            continue
        found = re.search(rf"((?:^ +#.*\n)*)^ +{key}:.*?(?:  # (.*))?$", source, re.MULTILINE)
        if not found:
            continue
        above = " ".join(line.strip(" #") for line in found[1].splitlines())
        if found[2] or above:
            return found[2] or above
    return ""


def _shown_default(field: dataclasses.Field[Any]) -> str:
    value = field.default_factory() if callable(field.default_factory) else field.default
    if value is dataclasses.MISSING:
        return "(under outputs/)" if field.name == "output_dir" else "???"
    if not isinstance(value, str):
        return json.dumps(value, default=str)
    if value.startswith(str(SAMPLE_DIR)):
        return "(the sample)"
    value = re.sub(r"\$\{if:\$\{(\w+)\},(\w+),(\w+)\}", r"(\2 with \1, else \3)", value)
    return re.sub(r"\$\{oc\.env:(\w+),(\w+)\}", r"($\1, else \2)", value)
