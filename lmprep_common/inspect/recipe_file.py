"""recipe.json: what `action=recipe` records for rebuild.py, which sets a rebuild up, and for `action=compare`.

A `place` is a path below the folder that the rebuild runs in.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from lmprep_common import UserError
from lmprep_common.decontamination.files import ItemOptions
from lmprep_common.inspect.job_facts import JobFacts
from lmprep_common.storage.manifest import Output

RECIPE_FILE = "recipe.json"
RECIPE_PLACE = "recipe"  # a link to the recipe's folder
CONFIG_PLACE = "conf"
OUTPUT_PLACE = "output"
_VERSION = 1


@dataclass(kw_only=True)
class RawFile:
    """A file that the user has to bring. What was not recorded of it is None."""

    name: str  # below the folder of its group
    size: int | None = None
    crc32: str | None = None
    sha256: str | None = None
    items: str | None = None  # the digest of its evaluation items
    version: str = ""  # of a remote file


@dataclass(kw_only=True)
class RawGroup:
    """Files that lay in one folder, and are looked for together."""

    folder: str  # the end of that folder's path, which tells files of one name apart
    files: list[RawFile]
    key: str = "input"  # which named them
    url: str | None = None  # where the folder is, if it is remote
    place: str | None = None  # the folder to link them into; None if the job is given their own paths
    item_options: ItemOptions | None = None  # how to read them, if they hold evaluation items


@dataclass(kw_only=True)
class RecipeJob:
    name: str  # of its folder below jobs/, and of its config
    settings: dict[str, Any]  # nested, with places for paths; `input` is missing where it comes from `inputs`
    inputs: list[RawGroup] = field(default_factory=list)  # the corpus that it reads
    made_inputs: list[str] = field(default_factory=list)  # the places of inputs that an earlier job writes
    is_input_a_folder: bool = False  # it had one input file, but did not name it; a script may tell the two apart
    other_files: list[RawGroup] = field(default_factory=list)  # those that its other keys name
    links: dict[str, str] = field(default_factory=dict)  # by place, the file's path in the recipe's folder
    facts: JobFacts

    def lacking_files(self) -> list[str]:
        """Names the files besides its corpus that the job needs, and that the recipe does not hold."""
        return [f"{file.name} (for {group.key})" for group in self.other_files for file in group.files]


@dataclass(kw_only=True)
class RecipeFile:
    lmprep_recipe: int = _VERSION
    jobs: list[RecipeJob]  # in the order in which they run
    data: list[Output]  # the last job's files of tokens, masks and documents
    packages: dict[str, str]  # the version of each that the jobs recorded


def recipe_at(path: Path) -> Path | None:
    """Gives the recipe.json that `path` names, by itself or by its folder."""
    file = path if path.name == RECIPE_FILE else path / RECIPE_FILE
    return file if file.is_file() else None


def encode(recipe: RecipeFile) -> bytes:
    return json.dumps(recipe, indent=1, ensure_ascii=False, default=vars).encode(errors="backslashreplace") + b"\n"


def load(path: Path) -> RecipeFile:
    try:
        values = json.loads(path.read_bytes())
        if values["lmprep_recipe"] > _VERSION:
            raise UserError(f"{path} is from a newer lmprep. Install the one that its requirements.txt names.")
        return msgspec.convert(values, RecipeFile)
    except (ValueError, LookupError, TypeError, msgspec.ValidationError):
        raise UserError(f"{path} is damaged, or is not an lmprep recipe.") from None
