"""Finds the jobs that wrote a corpus, so that a job which reads it lists them in its lineage."""

import os
from collections.abc import Iterable
from pathlib import Path

from lmprep_common.storage import manifest as manifests
from lmprep_common.storage.manifest import CORPUS_FOLDER, Manifest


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
