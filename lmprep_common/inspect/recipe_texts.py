"""The two files of a recipe that people read: reproduce.sh and requirements.txt."""

import importlib.metadata
import json
import re
import shlex
import shutil
import subprocess
from dataclasses import dataclass
from typing import Any

import lmprep_common
from lmprep_common.inspect.recipe_file import CONFIG_PLACE, OUTPUT_PLACE, RECIPE_PLACE, RecipeJob
from lmprep_common.keys import flatten
from lmprep_common.storage.manifest import JobKind, Upstream

COMPARING_SCRIPT = "inspect_tokens.py"

_PLAIN_KEY = re.compile(r"[A-Za-z_][\w.-]*", re.ASCII)
_PLAIN_TEXT = re.compile(r"(?!(null|true|false|inf|nan)$)[a-z][\w./-]*", re.ASCII | re.IGNORECASE)
_PACKAGE = re.compile(r"[A-Za-z0-9][\w.-]*", re.ASCII)
_VERSION = re.compile(r"\d[\w.!]*", re.ASCII)  # without a local part, such as +cpu, which no index has
_WRITERS = ("h5py", "numpy", "pyarrow")  # their versions may show in the bytes of a file
_LONGEST_LINE = 110

_START = f"""\
#!/bin/sh
# Makes an lmprep output again from its raw data, and compares the result with the recorded checksums.
#
#   pip install -r requirements.txt     # which also says how to get lmprep
#   sh reproduce.sh RAW_FOLDER [WORK_FOLDER] [key=value ...]
#
# The result is WORK_FOLDER/{OUTPUT_PLACE}, by default rebuilt/{OUTPUT_PLACE}. Keys such as workers=8 go to every job.
# $PYTHON names the interpreter. The same command goes on after an interruption.
set -eu
if [ $# -eq 0 ]; then
    echo "Usage: sh $0 RAW_FOLDER [WORK_FOLDER] [key=value ...]" >&2
    exit 2
fi
raw=$1
shift
work=rebuilt
case ${{1-=}} in
    /* | ./* | ../*) work=$1 && shift ;;
    *=*) ;;
    *) work=$1 && shift ;;
esac
python=$(command -v "${{PYTHON:-python}}" || command -v "${{PYTHON:-python3}}") || {{
    echo "There is no ${{PYTHON:-python}}. Set PYTHON to an interpreter that has lmprep." >&2
    exit 2
}}
case $python in /*) ;; *) python=$PWD/$python ;; esac
export PYTHONDONTWRITEBYTECODE=1
unset CDPATH

# Names whatever is missing or different. Then it writes each job's config: all its settings, and its list of inputs.
"$python" -m lmprep_common.inspect.rebuild "$(dirname -- "$0")" "$raw" "$work"
cd -P -- "$work"
"""


@dataclass(kw_only=True)
class Command:
    """One job of a rebuild."""

    job: Upstream
    recipe_job: RecipeJob
    script: str  # its path in the recipe's folder
    output_dir: str
    overwrites: bool
    follows_decontamination: bool  # whether any job before it was checked against evaluation items


def reproduce_sh(commands: list[Command]) -> str:
    lines = [_START]
    for command in commands:
        lines += _comments_on(command.job)
        lines += [f"# It needs {name!a} among the raw data." for name in command.recipe_job.lacking_files()]
        lines.append(_wrapped(['"$python"', *map(shlex.quote, _words(command)), '"$@"']) + "\n")
    compare = f"{RECIPE_PLACE}/{COMPARING_SCRIPT} action=compare input={OUTPUT_PLACE} other={RECIPE_PLACE}"
    lines.append(f'"$python" {compare}\n')
    return "\n".join(lines)


def pinned_packages(chain: list[Upstream]) -> dict[str, str]:
    """Gives the version of each package that the jobs recorded. Where they disagree, the latest job decides."""
    packages = {}
    for job in chain:
        # `versions` also holds what is no package, such as the version of Unicode.
        libraries = {name: version for name, version in job.versions.items() if _installed_version(name)}
        for name, version in (libraries | job.script.packages).items():
            public = version.partition("+")[0]
            if _PACKAGE.fullmatch(name) and _VERSION.fullmatch(public) and name != "lmprep":
                packages[name] = public
    return dict(sorted(packages.items()))


def requirements_txt(chain: list[Upstream]) -> str:
    packages = pinned_packages(chain)
    commit = _own_commit()
    made_by = sorted({job.lmprep_version for job in chain})
    lines = [
        "# lmprep itself is on no package index. Install it first, with `pip install .` in a checkout of it.",
        f"# This recipe was written by version {lmprep_common.__version__}"
        + (f", commit {commit}." if commit else "."),
        f"# Its jobs were run by {', '.join(map(ascii, made_by))}.",
        "",
    ]
    lines += ["# As the jobs recorded them:", *(f"{name}=={version}" for name, version in packages.items())]
    lines.append("# As they were where this recipe was written:")
    lines += [f"{name}=={_installed_version(name)}" for name in _WRITERS if name not in packages]
    return "\n".join(lines) + "\n"


def _own_commit() -> str | None:
    """Gives the commit that lmprep runs from, if it runs from a checkout."""
    checkout = lmprep_common.SCRIPTS_DIR.parent
    if not (checkout / ".git").exists() or not shutil.which("git"):
        return None
    asked = subprocess.run(["git", "rev-parse", "HEAD"], cwd=checkout, capture_output=True, text=True, check=False)
    return asked.stdout.strip() if asked.returncode == 0 else None


def _installed_version(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except (importlib.metadata.PackageNotFoundError, ValueError):
        return None


def _comments_on(job: Upstream) -> list[str]:
    """Gives the lines above a job's command. `!a` keeps a name on its line, whatever it holds."""
    comments = []
    if job.tokenizer and job.tokenizer.revision and job.kind is JobKind.PREPARE:
        comments.append(f"# Its tokenizer is a copy of {job.tokenizer.name!a} at {job.tokenizer.revision!a}.")
    if job.script.helpers is None and not job.script.shipped_as:
        comments.append("# The modules that this script imports were not recorded. Put any of your own beside it.")
    comments += [f"# It needs the compiled module {name!a} beside it." for name in job.script.compiled]
    return comments


def _words(command: Command) -> list[str]:
    """Gives the job's command. The keys that its user typed are repeated from its config, for the reader."""
    job = command.job
    words = [f"{RECIPE_PLACE}/{command.script}", "--config-dir", CONFIG_PLACE, f"experiment={command.recipe_job.name}"]
    settings = flatten(command.recipe_job.settings)
    typed = {word.lstrip("+").partition("=")[0]: word.partition("=")[2] for word in job.arguments}
    for key in typed:
        spelled = _spelled(settings[key]) if key in settings else None
        if spelled and _PLAIN_KEY.fullmatch(key):
            words.append(f"{key}={spelled}")
    words += _permissions(command)
    if typed.get("batch_bytes", "").isdecimal():  # which is not among the settings, but decides a step's batches
        words.append(f"batch_bytes={typed['batch_bytes']}")
    if command.overwrites:
        words.append("overwrite=true")
    return [*words, f"output_dir={command.output_dir}"]


def _permissions(command: Command) -> list[str]:
    """Gives the keys that let a job go on where it would stop. No manifest has them, but the job did finish."""
    job = command.job
    words = []
    if job.total().bad_records:
        words.append("on_bad_record=skip")
    if job.kind is JobKind.PREPARE and job.total().unknown_tokens:
        words.append("max_unknown_share=1")
    if job.kind is JobKind.EXPORT and command.follows_decontamination:
        words.append("uneven_decontamination=true")
    return words


def _spelled(value: Any) -> str | None:
    """Spells a value for the command line, if that needs none of Hydra's quoting. The config holds it anyway."""
    if isinstance(value, str):
        return value if _PLAIN_TEXT.fullmatch(value) else None
    if isinstance(value, list):
        items = [_spelled(item) for item in value if isinstance(item, str)]
        if value and len(value) == len(items) <= 10 and all(items):
            return f"[{','.join(map(str, items))}]"
        return None
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        return str(int(value))
    return json.dumps(value) if value is None or isinstance(value, int | float) else None


def _wrapped(words: list[str]) -> str:
    lines = [words[0]]
    for word in words[1:]:
        if len(lines[-1]) + len(word) > _LONGEST_LINE:
            lines.append(f"    {word}")
        else:
            lines[-1] += f" {word}"
    return " \\\n".join(lines)
