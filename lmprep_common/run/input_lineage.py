"""Finds the jobs that wrote a corpus, so that a job which reads it lists them in its lineage."""

import os
from collections.abc import Iterable
from pathlib import Path

from lmprep_common.storage import manifest as manifests
from lmprep_common.storage.manifest import CORPUS_FOLDER, Decontamination, Input, Manifest, Upstream


def manifests_behind(paths: Iterable[str]) -> list[tuple[Path, Manifest]]:
    """Returns the path and content of each manifest that lists one of these input files."""
    names_by_folder: dict[Path, set[str]] = {}
    for path in paths:
        folder, name = os.path.split(os.path.abspath(path))
        if os.path.basename(folder) == CORPUS_FOLDER and "://" not in path:
            names_by_folder.setdefault(Path(folder).parent, set()).add(f"{CORPUS_FOLDER}/{name}")
    found = []
    for output, names in names_by_folder.items():
        manifest_path = output / manifests.MANIFEST
        if manifest_path.is_file() and b'"lmprep_format"' in manifest_path.read_bytes():
            manifest = manifests.load(manifest_path)
            if any(names.intersection(info.files) for info in manifest.streams):
                found.append((manifest_path, manifest))
    return found


def inherited_decontamination(inputs: Iterable[Input], key: str, lineage: list[Upstream]) -> Decontamination | None:
    """Returns the check that the texts at `key` passed in earlier jobs, if it was the same for all of `inputs`.

    A file is known by its size and checksum, so one that was edited since is not vouched for.
    """
    checks: dict[tuple[int, str | None], Decontamination] = {}
    for job in lineage:
        # An extended job has a recipe for each way in which it treated its inputs.
        check = _one_check(recipe.any_decontamination if recipe.key == key else None for recipe in job.recipes)
        if check:
            checks |= {(output.size, output.crc32): check for output in job.outputs}
    return _one_check(checks.get((file.size, file.crc32)) for file in inputs)


def _one_check(checks: Iterable[Decontamination | None]) -> Decontamination | None:
    distinct = {(check.digest, check.ngram) if check else None: check for check in checks}
    return next(iter(distinct.values())) if len(distinct) == 1 else None
