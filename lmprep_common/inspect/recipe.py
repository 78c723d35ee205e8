"""Turns an output's chain of jobs into a recipe: the files from which reproduce.sh makes it again."""

import copy
import hashlib
import os
import re
import shlex
from collections import Counter
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from lmprep_common import SCRIPTS_DIR, UserError
from lmprep_common.inspect import recipe_file, recipe_inputs
from lmprep_common.inspect.compare import data_files
from lmprep_common.inspect.history import chain_of, folder_of, reopened
from lmprep_common.inspect.job_facts import facts_of
from lmprep_common.inspect.labelled import labelled
from lmprep_common.inspect.opening import tokens_in
from lmprep_common.inspect.pretrained import pretrained_files
from lmprep_common.inspect.recipe_file import OUTPUT_PLACE, RECIPE_FILE, RECIPE_PLACE, RecipeFile, RecipeJob
from lmprep_common.inspect.recipe_texts import (
    COMPARING_SCRIPT,
    Command,
    pinned_packages,
    reproduce_sh,
    requirements_txt,
)
from lmprep_common.storage.files import save
from lmprep_common.storage.manifest import JobKind, Upstream
from lmprep_common.tokens.own_set import OwnSet

Files = dict[str, bytes]  # by their path in the recipe's folder

_SCRIPT = "reproduce.sh"


@dataclass(kw_only=True)
class WrittenRecipe:
    path: str
    files: list[str]
    lacks: list[str]  # the files besides the corpus that a rebuild needs, and that the recipe does not hold
    command: str

    def __str__(self) -> str:
        lacks = [f"{name}: put it with the raw data" for name in self.lacks]
        return labelled({"wrote": self.files, "not in it": lacks, "to rebuild": [self.command]})


def write_recipe(own_set: OwnSet, folder: Path) -> WrittenRecipe:
    """Writes the recipe of the output that `own_set` belongs to."""
    builder = _Builder(own_set)
    files = builder.files()
    for name in files:
        path = PurePosixPath(name)
        if path.is_absolute() or ".." in path.parts or "\0" in name:
            raise UserError(f"{own_set.manifest_path} is damaged: it names the file {name}, outside its folder.")
    _require_room(folder, files)
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        save(folder / name, content)
    (folder / _SCRIPT).chmod(0o755)
    lacks = dict.fromkeys(name for job in builder.jobs for name in job.lacking_files())
    command = f"sh {shlex.quote(str(folder / _SCRIPT))} RAW_FOLDER"
    return WrittenRecipe(path=str(folder), files=sorted(files), lacks=list(lacks), command=command)


def _require_room(folder: Path, files: Files) -> None:
    """Accepts a folder that is new, empty, or holds this very recipe. Nothing of the user's is ever replaced."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. Choose another output_dir.")
    if not folder.exists() or not any(folder.iterdir()):
        return
    is_this_recipe = (folder / RECIPE_FILE).is_file()
    for name, content in files.items():
        path = folder / name
        is_inside = path.resolve().is_relative_to(folder.resolve())
        if not is_inside or (path.exists() and path.read_bytes() != content):
            is_this_recipe = False
    if not is_this_recipe:
        raise UserError(f"{folder} holds other files. Choose an output_dir that is new or empty.")


class _Builder:
    def __init__(self, own_set: OwnSet) -> None:
        self._manifest = own_set.manifest
        self._token_set = tokens_in(own_set)
        self._chain = chain_of(own_set)
        for job in self._chain:
            _require_rebuildable(job)
        self._inputs = recipe_inputs.Inputs(self._chain)
        self.jobs: list[RecipeJob] = []
        self._files: Files = {}
        self._tokenizers: list[Files] = []

    def files(self) -> Files:
        self._add_trainers_tokenizer()
        commands = []
        turns = Counter(job.manifest for job in self._chain[:-1])
        for number, job in enumerate(self._chain):
            is_last = number == len(self._chain) - 1
            recipe_job = self._recipe_job(number, job)
            self.jobs.append(recipe_job)
            command = Command(
                job=job,
                recipe_job=recipe_job,
                script=self._add_code(recipe_job.name, job),
                output_dir=OUTPUT_PLACE if is_last else self._inputs.outputs.place_of(str(folder_of(job))),
                overwrites=not is_last and turns[job.manifest] > 1,  # a folder may have held two jobs in turn
                follows_decontamination=any(earlier.decontaminated for earlier in self._chain[:number]),
            )
            commands.append(command)
        recipe = RecipeFile(jobs=self.jobs, data=data_files(self._manifest), packages=pinned_packages(self._chain))
        texts = {
            RECIPE_FILE: recipe_file.encode(recipe),
            _SCRIPT: reproduce_sh(commands).encode(errors="backslashreplace"),
            "requirements.txt": requirements_txt(self._chain).encode(),
            COMPARING_SCRIPT: (SCRIPTS_DIR / COMPARING_SCRIPT).read_bytes(),
        }
        return texts | self._files

    def _recipe_job(self, number: int, job: Upstream) -> RecipeJob:
        is_last = number == len(self._chain) - 1
        label = job.script.name if is_last else folder_of(job).name
        name = f"{number + 1}-{re.sub(r'[^A-Za-z0-9_-]', '_', label)[:40]}"
        recipe_job = RecipeJob(name=name, settings=copy.deepcopy(job.settings), facts=facts_of(job))
        self._files |= self._inputs.fill_in(number, recipe_job)
        self._pin_tokenizer(job, recipe_job.settings)
        return recipe_job

    def _add_code(self, name: str, job: Upstream) -> str:
        """Adds a job's script with its helpers beside it, and gives the script's path."""
        script = f"jobs/{name}/{job.script.name}.py"
        for path, text in (job.script.helpers or {}).items():
            self._files[os.path.join("jobs", name, path)] = text.encode(errors="backslashreplace")
        self._files[script] = job.script.text.encode(errors="backslashreplace")
        return script

    # Tokenizers

    def _add_trainers_tokenizer(self) -> None:
        """Fills tokenizer/, for whoever trains on the output. With conversations in it, that has their template."""
        facts = self._manifest.tokenizer
        if facts and self._token_set:
            markers = self._token_set.markers_with_eos_last
            chat = next((recipe.chat for recipe in self._token_set.recipes if recipe.chat), None)
            self._folder_for(pretrained_files(self._token_set.saved_tokenizer, facts, markers, chat))

    def _pin_tokenizer(self, job: Upstream, settings: dict[str, Any]) -> None:
        """Points a job at the recipe's copy of its tokenizer, and fixes what the original's files had decided."""
        keys = settings.get("tokenizer")
        if not job.tokenizer or not isinstance(keys, dict) or not (keys.get("path") or keys.get("vocab_file")):
            return
        chat = next((recipe.chat for recipe in job.recipes if recipe.chat), None)
        folder = self._folder_for(pretrained_files(self._saved_tokenizer(job), job.tokenizer, job.markers, chat))
        keys.update(path=f"{RECIPE_PLACE}/{folder}", revision=None, vocab_file=None, merge_file=None)
        if job.kind is JobKind.EXPORT or chat:
            return
        keys["eos_id"] = job.tokenizer.eos_id
        if "special_tokens" not in settings:  # and so the script has no add_bos_token either
            return
        if job.recipes and job.recipes[0].special_tokens:
            settings["special_tokens"] = job.recipes[0].special_tokens
        if settings.get("add_bos_token") is None and job.markers and len(job.markers.before) < 2:
            settings["add_bos_token"] = bool(job.markers.before)

    def _saved_tokenizer(self, job: Upstream) -> bytes:
        """Takes the job's own file if it can be had, or else the output's, which has the same vocabulary."""
        saved = self._token_set.saved_tokenizer if self._token_set else b""
        if job.tokenizer and hashlib.sha256(saved).hexdigest() != job.tokenizer.sha256:
            for token_set in filter(None, map(tokens_in, reopened(job))):
                return token_set.saved_tokenizer
        return saved

    def _folder_for(self, files: Files) -> str:
        """Adds a tokenizer's files unless the same are there already, and gives their folder."""
        if files not in self._tokenizers:
            self._tokenizers.append(files)
        number = self._tokenizers.index(files) + 1
        folder = "tokenizer" if number == 1 else f"tokenizer-{number}"
        self._files |= {f"{folder}/{name}": content for name, content in files.items()}
        return folder


def _require_rebuildable(job: Upstream) -> None:
    folder = folder_of(job)
    if not job.command:
        raise UserError(
            f"{folder} was made by lm.run, so no command makes it again. Put that job into a script that calls "
            "lm.main, and take the recipe of its output."
        )
    if not job.inputs:
        raise UserError(
            f"The record of the earlier job in {folder} does not list its inputs, and its own manifest has been moved "
            f"or replaced. Put that output back in {folder}."
        )
    if not job.script.is_runnable:
        raise UserError(
            f"{folder} was made by lmprep {job.lmprep_version}, whose scripts no longer run. Run its command with "
            "today's script and another output_dir, check that with action=compare, and take the recipe of the result."
        )
