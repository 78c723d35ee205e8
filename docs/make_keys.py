"""Prints keys.md, from the comments on the settings' fields. `make docs` runs this."""

import importlib

import lmprep_common.api as lm
from lmprep_common import SCRIPTS_DIR
from lmprep_common.command.help import ExplainedKey, explained_keys
from lmprep_common.settings import TokenizerSettings

INTRODUCTION = """# Keys

<!-- Made by `make docs` from the comments on the settings' fields. Edit those. -->

A key is given as `key=value`, and means the same in every script that has it. `???` marks one that has no default, and
`NAME` stands for a name of your choice. A script's `--help` prints its keys too."""


def shared_groups() -> dict[str, list[ExplainedKey]]:
    """Returns the keys that several scripts have, by heading. Each key is in one group."""
    tokenizer = explained_keys(TokenizerSettings, "tokenizer.")
    candidates = {
        "Running": explained_keys(lm.RunSettings),
        "Reading": explained_keys(lm.JobSettings),
        "Records": explained_keys(lm.RecordSettings),
        "Conditions": explained_keys(lm.WhereSettings),
        "Cleaning": explained_keys(lm.CleaningSettings),
        "Tokenizer": tokenizer,
        "Plain text": explained_keys(lm.TokenSettings),
        "Exporting": explained_keys(lm.ExportSettings),
    }
    groups = {}
    taken = {"tokenizer"}  # Its default is each script's own.
    for heading, keys in candidates.items():
        groups[heading] = [key for key in keys if key.name not in taken]
        taken.update(key.name for key in keys)
    return groups


def table(keys: list[ExplainedKey]) -> str:
    rows = ["| Key | Default | Meaning |", "|---|---|---|"]
    for key in keys:
        default = key.default if key.default.startswith("(") else f"`{key.default}`"
        meaning = "".join(f"\\{character}" if character in "|*<_" else character for character in key.comment)
        rows.append(f"| `{key.name}` | {default} | {meaning} |")
    return "\n".join(rows)


def script_section(script: str, groups: dict[str, list[ExplainedKey]]) -> list[str]:
    keys = explained_keys(importlib.import_module(f"lmprep_common.scripts.{script}").Settings)
    names = {key.name for key in keys}
    links = []
    for heading, shared in groups.items():
        if names.issuperset(key.name for key in shared):
            links.append(f"[{heading}](#{heading.lower().replace(' ', '-')})")
            keys = [key for key in keys if key not in shared]
    return [f"### {script}", f"Shared keys: {', '.join(links)}. Its own keys and defaults:", table(keys)]


def page() -> str:
    groups = shared_groups()
    blocks = [INTRODUCTION, "## Shared keys"]
    for heading, keys in groups.items():
        blocks += [f"### {heading}", table(keys)]
    blocks.append("## By script")
    for path in sorted(SCRIPTS_DIR.glob("[a-z]*.py")):
        blocks += script_section(path.stem, groups)
    return "\n\n".join(blocks)


if __name__ == "__main__":
    print(page())
