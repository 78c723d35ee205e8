"""--help, made from the script's docstring and the comments on its settings, so that each key is explained once."""

import dataclasses
import inspect
import json
import re
import textwrap
import typing
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from lmprep_common import CONF_DIR, SAMPLE_DIR
from lmprep_common.command import config
from lmprep_common.command.arguments import OriginalFlags, nested_settings


def help_text(docstring: str, settings: type, flags: OriginalFlags, released: str | None) -> str:
    lines = [docstring.strip(), "", "Keys, as key=value, with their defaults:"]
    path = config.released_file(released)
    defaults, text = config.released_defaults(released, settings), path.read_text("utf-8") if path else ""
    for key, value, comment in _explained(settings, "", {"output_dir": "(under outputs/)"} | defaults, text):
        lines += [f"  {key}={value}", *textwrap.wrap(comment, 110, initial_indent=" " * 6, subsequent_indent=" " * 6)]
    if groups := config.groups_of(settings):
        lines += ["", "Presets:"]
        lines += [f"  {g}={'|'.join(sorted(path.stem for path in (CONF_DIR / g).glob('*.yaml')))}" for g in groups]
    if flags.table:
        table = "The original's flags work too: " + " ".join(flags.table)
        lines += ["", *textwrap.wrap(table, 110, break_on_hyphens=False)]
    return "\n".join([*lines, "", "-m runs every combination of comma-separated values. --cfg job shows the settings."])


def _explained(settings: type, prefix: str, defaults: dict[str, Any], more: str) -> Iterator[tuple[str, str, str]]:
    sources, hints = [], typing.get_type_hints(settings)
    for base in settings.__mro__:
        with suppress(OSError, TypeError):
            sources.append(inspect.getsource(base))
    for key in dataclasses.fields(settings):
        if nested := nested_settings(hints[key.name]):
            yield from _explained(nested[1], f"{prefix}{key.name}.{nested[0].replace('*', 'NAME')}", {}, "")
            continue
        pattern = rf"(?:^ +# (.*)\n)?^ *{key.name}:.*?(?:  # (.*))?$"
        found = (match for source in [*sources, more] for match in re.findall(pattern, source, re.MULTILINE))
        comment = next((after or above for above, after in found if after or above), "")
        yield prefix + key.name, _shown(defaults.get(key.name, key.default)), comment


def _shown(value: Any) -> str:
    if value is dataclasses.MISSING:
        return "???"
    if isinstance(value, str):
        return "(the sample)" if value.startswith((str(SAMPLE_DIR), "${sample:")) else value
    return json.dumps(value, default=str)
