"""--help, made from the script's docstring and the comments in its YAML, so that each key is explained once."""

import re
import textwrap
from pathlib import Path
from typing import Any

from lmprep_common import CONF_DIR
from lmprep_common.command.arguments import OriginalFlags
from lmprep_common.running.output import Script

_KEY = re.compile(r"(?P<indent> *)(?P<key>\w+):\s*(?P<value>.*?)(\s+# (?P<comment>.*))?")


def groups_of(config_name: str) -> list[str]:
    names = (re.match(r" +- (\w+):", line) for line in _lines(config_name))
    return [match[1] for match in names if match and (CONF_DIR / match[1]).is_dir()]


def help_text(script: Script, docstring: str, config_name: str, types: dict[str, Any], flags: OriginalFlags) -> str:
    explained = _explanations(config_name)
    for key in types.keys() - explained.keys():  # a field that a copy of the script added
        if match := re.search(rf"^ +{key}:[^=\n]*= *(.*?)(\s+# (.*))?$", script.text, re.MULTILINE):
            explained[key] = match[1], match[3] or ""
    lines = [docstring.strip(), "", "Keys, as key=value, with their defaults:"]
    for key, (value, comment) in explained.items():
        lines += [
            f"  {key}={value}",
            *textwrap.wrap(comment, 110, initial_indent=" " * 6, subsequent_indent=" " * 6),
        ]
    if groups := groups_of(config_name):
        lines += ["", "Presets:"]
        lines += [f"  {g}={'|'.join(sorted(path.stem for path in (CONF_DIR / g).glob('*.yaml')))}" for g in groups]
    if flags.table:
        lines += [
            "",
            *textwrap.wrap("The original's flags work too: " + " ".join(flags.table), 110, break_on_hyphens=False),
        ]
    return "\n".join([*lines, "", "-m runs every combination of comma-separated values. --cfg job shows the settings."])


def _explanations(config_name: str) -> dict[str, tuple[str, str]]:
    explained: dict[str, tuple[str, str]] = {}
    parent = ""
    for line in _lines(config_name):
        if match := _KEY.fullmatch(line):
            parent = parent if match["indent"] else match["key"]
            key = f"{parent}.{match['key']}" if match["indent"] else parent
            if match["value"] and parent != "hydra":
                comment = match["comment"] or explained.get(key, ("", ""))[1]
                explained[key] = ("(the sample)" if "${sample:" in match["value"] else match["value"], comment)
    return explained


def _lines(config_name: str) -> list[str]:
    """A config's lines, after those of the shared files that it lists."""
    own = Path(CONF_DIR, f"{config_name}.yaml").read_text("utf-8").splitlines()
    shared = [match[1] for line in own if (match := re.fullmatch(r" +- (shared/\w+)", line))]
    return [line for name in shared for line in _lines(name)] + own
