"""Fills in where each job of a recipe gets its files: from the raw data, from an earlier job or from the recipe."""

import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from lmprep_common.decontamination.files import ItemOptions
from lmprep_common.inspect.history import folder_of, input_path
from lmprep_common.inspect.job_facts import names_files
from lmprep_common.inspect.raw_data import item_problems
from lmprep_common.inspect.recipe_file import CONFIG_PLACE, OUTPUT_PLACE, RECIPE_PLACE, RawFile, RawGroup, RecipeJob
from lmprep_common.inspect.recipe_places import Mirror, absolute, at_commit, fixed_start, patterns_in
from lmprep_common.keys import flatten
from lmprep_common.reading.inputs import expand
from lmprep_common.storage.manifest import Input, JobKind, Upstream
from lmprep_common.urls import is_url

_LARGEST_COPY = 1 << 20  # bytes. A larger file of evaluation items is part of the raw data.
_EARLIER_PLACE = "earlier"  # of the outputs of all jobs but the last
_FILES_PLACE = "files"
_OUR_PLACES = (CONFIG_PLACE, OUTPUT_PLACE, RECIPE_PLACE, _EARLIER_PLACE, _FILES_PLACE)
_EVALUATION_KEY = "decontaminate"  # its entries in `tracked` have a name for a path, and a digest of the items


class Inputs:
    """The files of a chain of jobs."""

    def __init__(self, chain: list[Upstream]) -> None:
        self._chain = chain
        self._claimed: dict[str, str] = {}  # the digest of each file that keeps its relative path
        self._made: set[str] = set()  # the paths of the files that earlier jobs wrote
        for job in chain[:-1]:
            self._made.update(str(folder_of(job) / output.name) for output in job.outputs)
        token_folders = [str(folder_of(job).parent) for job in chain[:-1]]
        raw_folders = []
        for job in chain:
            raw = [os.path.dirname(path) for path in self._paths(job) if path not in self._made and not is_url(path)]
            if job.kind is JobKind.EXPORT:
                token_folders += raw
                for patterns in self._token_patterns(job).values():
                    token_folders += [os.path.dirname(fixed_start(pattern)) for pattern in patterns]
            else:
                raw_folders += raw
        self.outputs = Mirror.over(token_folders, _EARLIER_PLACE)
        self._above_raw = os.path.dirname(Mirror.over(raw_folders, "").root)

    def fill_in(self, number: int, recipe_job: RecipeJob) -> dict[str, bytes]:
        """Describes one job's files in `recipe_job`, and gives those that the recipe is to hold."""
        job = self._chain[number]
        if job.kind is JobKind.EXPORT:
            self._fill_in_tokens(job, recipe_job)
        else:
            self._fill_in_corpus(job, recipe_job)
        stored: dict[str, bytes] = {}
        for key, value in flatten(job.settings).items():
            if not value or not names_files(job, key):
                continue
            if key == _EVALUATION_KEY:
                stored |= _fill_in_evaluation(job, value, recipe_job)
            else:
                stored |= self._fill_in_tracked(job, key, value, recipe_job)
        return stored

    def _paths(self, job: Upstream) -> dict[str, Input]:
        return {input_path(job, file): file for file in job.inputs}

    def _token_patterns(self, job: Upstream) -> dict[str, list[str]]:
        """Gives the absolute patterns of each key by which an export or mix names its inputs."""
        paths = list(self._paths(job))
        patterns = {}
        for key, value in flatten(job.settings).items():
            is_location = key in job.indirect_keys or key.rpartition(".")[2] == "input"
            if is_location and value and not key.startswith("tokenizer.") and not names_files(job, key):
                patterns[key] = patterns_in(job, value, paths)
        return patterns

    def _fill_in_tokens(self, job: Upstream, recipe_job: RecipeJob) -> None:
        values = flatten(job.settings)
        for key, patterns in self._token_patterns(job).items():
            places = [self.outputs.place_of(pattern) for pattern in patterns]
            _set(recipe_job.settings, key, places if isinstance(values[key], list) else places[0])
        by_folder = defaultdict(list)  # another tool's files are raw data
        for path, file in self._paths(job).items():
            if path not in self._made:
                by_folder[os.path.dirname(path)].append(_raw_file(os.path.basename(path), file))
        for folder, files in by_folder.items():
            group = RawGroup(folder=os.path.basename(folder), files=files, place=self.outputs.place_of(folder))
            recipe_job.other_files.append(group)

    def _fill_in_corpus(self, job: Upstream, recipe_job: RecipeJob) -> None:
        paths = self._paths(job)
        recipe_job.made_inputs = [self.outputs.place_of(path) for path in paths if path in self._made]
        local = {path: file for path, file in paths.items() if path not in self._made and not is_url(path)}
        if local:
            root = os.path.commonpath([os.path.dirname(path) for path in local])
            files = [_raw_file(os.path.relpath(path, root), file) for path, file in local.items()]
            recipe_job.inputs.append(RawGroup(folder=os.path.relpath(root, self._above_raw), files=files))
        by_url = defaultdict(list)
        for path, file in paths.items():
            if is_url(path):
                url, _, name = at_commit(path, file.version).rpartition("/")
                by_url[url].append(_raw_file(name, file))
        for url, files in by_url.items():
            recipe_job.inputs.append(RawGroup(folder=url.rpartition("/")[2], files=files, url=url))

        given = recipe_job.settings.pop("input", None)
        named = [os.path.basename(str(item)) for item in _as_list(given)]
        recipe_job.is_input_a_folder = len(paths) == 1 and named != [os.path.basename(path) for path in paths]

    def _fill_in_tracked(self, job: Upstream, key: str, value: Any, recipe_job: RecipeJob) -> dict[str, bytes]:
        """Takes the files that a key names into the recipe if the manifest holds their text, and else as raw data.

        None is copied from disk: a file that a key merely happens to name may be a credential.
        """
        entries = {absolute(job, path): f"{key}={path}" for path in _tracked_names(job, key)}
        digests = {path: job.tracked[entry] for path, entry in entries.items()}
        own_place = f"{_FILES_PLACE}/{recipe_job.name}/{key}"
        mirror = Mirror(job.working_directory, "")
        if not self._claim_own_paths(job, value, digests):
            patterns = patterns_in(job, value, list(entries))
            naming = [pattern for pattern in patterns if _may_name(pattern, entries)]
            mirror = Mirror.over([os.path.dirname(path) for path in [*entries, *map(fixed_start, naming)]], own_place)
            items = []
            for item, pattern in zip(_as_list(value), patterns, strict=True):
                items.append(mirror.place_of(pattern) if pattern in naming else item)
            _set(recipe_job.settings, key, items if isinstance(value, list) else items[0])

        stored = {}
        large = []
        for path, entry in entries.items():
            if entry not in job.script.files:
                large.append(path)
            else:
                name = f"{own_place}/{mirror.name_of(path)}"
                stored[name] = job.script.files[entry].encode()
                recipe_job.links[mirror.place_of(path)] = name
        if large:
            root = os.path.commonpath([os.path.dirname(path) for path in large])
            files = [RawFile(name=os.path.relpath(path, root), sha256=digests[path]) for path in large]
            recipe_job.other_files.append(
                RawGroup(folder=os.path.basename(root), files=files, key=key, place=mirror.place_of(root))
            )
        return stored

    def _claim_own_paths(self, job: Upstream, value: Any, digests: dict[str, str]) -> bool:
        """Tells whether files can keep their relative paths. The value then stays: a script may use it as a word."""
        places = {os.path.relpath(path, job.working_directory): digest for path, digest in digests.items()}
        if any(str(item).startswith(("/", "~")) or ".." in str(item).split("/") for item in _as_list(value)):
            return False
        for place, digest in places.items():
            if place.partition("/")[0] in _OUR_PLACES or self._claimed.get(place, digest) != digest:
                return False
        self._claimed |= places
        return True


def _fill_in_evaluation(job: Upstream, value: Any, recipe_job: RecipeJob) -> dict[str, bytes]:
    """Takes the files of evaluation items: those that are still in place and small into the recipe."""
    given = [str(item) for item in _as_list(value)]
    if all(map(is_url, given)):
        return {}
    names = [name for name in _tracked_names(job, _EVALUATION_KEY) if not is_url(name)]
    place = f"{_FILES_PLACE}/{recipe_job.name}/{_EVALUATION_KEY}"
    recipe_job.settings[_EVALUATION_KEY] = [*(f"{place}/{name}" for name in names), *filter(is_url, given)]

    files = [RawFile(name=name, items=job.tracked[f"{_EVALUATION_KEY}={name}"]) for name in names]
    group = RawGroup(folder="", files=files, key=_EVALUATION_KEY, place=place)
    if not any(map(is_url, given)):  # or the names, which are in the digests, would be others now
        group.item_options = ItemOptions(
            keys=tuple(job.settings.get("decontaminate_keys") or ()),
            ngram=job.settings["ngram"],
            as_published=job.settings.get("decontaminate_as") == "published",
        )

    folders: set[Path] = set()  # those that the names may start from
    for pattern in patterns_in(job, [item for item in given if not is_url(item)], []):
        for match in map(Path, expand(pattern)):
            folders.update([match, *match.parents], match.glob("**/"))
    for folder in sorted(folders):
        contents = {f"{place}/{name}": _if_small(str(folder / name)) for name in names}
        stored = {name: content for name, content in contents.items() if content is not None}
        if len(stored) == len(names) and not item_problems(group, folder):
            recipe_job.links |= {name: name for name in stored}
            return stored
    recipe_job.other_files.append(group)
    return {}


def _tracked_names(job: Upstream, key: str) -> list[str]:
    return [entry.partition("=")[2] for entry in job.tracked if entry.startswith(f"{key}=")]


def _raw_file(name: str, file: Input) -> RawFile:
    return RawFile(name=name, size=file.size, crc32=file.crc32, version=file.version)


def _if_small(path: str) -> bytes | None:
    if os.path.isfile(path) and os.access(path, os.R_OK) and os.path.getsize(path) <= _LARGEST_COPY:
        return Path(path).read_bytes()
    return None


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _may_name(pattern: str, paths: Iterable[str]) -> bool:
    start = fixed_start(pattern)
    return any(Path(path).is_relative_to(start) for path in paths)


def _set(settings: dict[str, Any], key: str, value: Any) -> None:
    *outer, last = key.split(".")
    for name in outer:
        settings = settings[name]
    settings[last] = value
