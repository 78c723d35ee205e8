"""The first step of a recipe's reproduce.sh: `python -m lmprep_common.inspect.rebuild RECIPE RAW_FOLDER WORK_FOLDER`.

It names all that is missing or different. If nothing is, it lays out the work folder for the jobs' commands.
"""

import glob
import importlib.metadata
import json
import os
import re
import sys
from pathlib import Path
from typing import Any

from lmprep_common import UserError
from lmprep_common.inspect import recipe_file
from lmprep_common.inspect.raw_data import RawData
from lmprep_common.inspect.recipe_file import CONFIG_PLACE, RECIPE_FILE, RECIPE_PLACE, RecipeFile, RecipeJob
from lmprep_common.messages import counted, printable
from lmprep_common.urls import is_url

_MOST_PROBLEMS = 50
_CONFIG_HEAD = "# @package _global_\n# Written by reproduce.sh, from recipe.json.\n"


def set_up(recipe_folder: Path, raw_folder: Path, work: Path) -> None:
    recipe = recipe_file.load(recipe_folder / RECIPE_FILE)
    problems = _missing_packages(recipe)
    groups = [group for job in recipe.jobs for group in [*job.inputs, *job.other_files]]
    raw = RawData(raw_folder.parent if raw_folder.is_file() else raw_folder, groups)
    links = {RECIPE_PLACE: recipe_folder}
    configs = {}
    for job in recipe.jobs:
        links |= {place: recipe_folder / name for place, name in job.links.items()}
        inputs = list(job.made_inputs)
        for group in [*job.inputs, *job.other_files]:
            located = raw.locate(group)
            problems += located.problems
            if group.place is None:
                inputs += located.paths
            else:
                for file, found in zip(group.files, located.paths, strict=True):
                    links[f"{group.place}/{file.name}"] = Path(found)
        configs[job.name] = _config_of(job, inputs)
    if problems:
        raise UserError(_refusal(list(dict.fromkeys(problems))))

    for place, target in links.items():
        _link(_inside(work, place), target)
    for name, config in configs.items():
        path = _inside(work, f"{CONFIG_PLACE}/experiment/{name}.yaml")
        if path.exists() and not path.read_bytes().startswith(_CONFIG_HEAD.encode()):
            raise UserError(f"{path} is in the way. Give reproduce.sh another folder to work in.")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(config, "utf-8")
    count = sum(len(group.files) for group in groups)
    print(f"Found {counted(count, 'raw file')}. Rebuilding in {printable(str(work))}.", file=sys.stderr)


def _missing_packages(recipe: RecipeFile) -> list[str]:
    """Lists the packages that are not installed. Another version is only named: the comparison judges its effect."""
    missing = []
    for name, wanted in recipe.packages.items():
        try:
            installed = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            missing.append(f"the package {name} is missing: pip install -r requirements.txt")
            continue
        if installed.partition("+")[0] != wanted:
            print(printable(f"The package {name} is different: it is {installed}, not {wanted}."), file=sys.stderr)
    return missing


def _refusal(problems: list[str]) -> str:
    lines = [f"  {problem}" for problem in problems[:_MOST_PROBLEMS]]
    if len(problems) > _MOST_PROBLEMS:
        lines.append(f"  and {len(problems) - _MOST_PROBLEMS:,} more")
    return "\n".join(["The output cannot be made again from what is here, so nothing was started.", *lines])


def _config_of(job: RecipeJob, inputs: list[str]) -> str:
    settings = dict(job.settings)
    if job.is_input_a_folder and not is_url(inputs[0]):  # so give a glob that matches only that file
        settings["input"] = f"{glob.escape(inputs[0][:-1])}[{inputs[0][-1]}]"
    elif inputs:
        settings["input"] = inputs
    lines = [f"{_as_yaml(key)}: {_as_yaml(value)}\n" for key, value in settings.items()]
    return _CONFIG_HEAD + "".join(lines)


def _as_yaml(value: Any) -> str:
    """Spells a value so that Hydra takes all text letter for letter, `${x}` included."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_as_yaml(key)}: {_as_yaml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",\n  ".join(map(_as_yaml, value)) + "]"
    if isinstance(value, str):
        literal = re.sub(r"(\\*)\$\{", lambda match: match[1] * 2 + r"\${", value)
        return '"' + re.sub(r'[^ -~]|["\\]', lambda match: f"\\U{ord(match[0]):08x}", literal) + '"'
    return json.dumps(value).replace("Infinity", ".inf").replace("NaN", ".nan")


def _inside(work: Path, place: str) -> Path:
    path = Path(os.path.normpath(work / place))
    if not path.parent.resolve().is_relative_to(work.resolve()):
        raise UserError(f"{path} lies outside {work}. Give reproduce.sh a new folder to work in.")
    return path


def _link(path: Path, target: Path) -> None:
    if path.is_symlink():
        path.unlink()
    elif path.exists():
        if path.samefile(target):  # the recipe's folder may lie in the work folder
            return
        raise UserError(f"{path} is in the way. Give reproduce.sh another folder to work in.")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)


def main() -> None:
    recipe_folder, raw_folder, work = (Path(word).resolve() for word in sys.argv[1:])
    try:
        set_up(recipe_folder, raw_folder, work)
    except (UserError, OSError) as error:
        sys.exit(f"error: {printable(str(error))}")


if __name__ == "__main__":
    main()
