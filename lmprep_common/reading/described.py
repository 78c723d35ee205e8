"""Folders that say which of their files are data: lmprep's own outputs, and those that `datasets` has saved."""

import os
import shlex
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import orjson

from lmprep_common import UserError
from lmprep_common.reading.files import describe, opened, translate_read_errors
from lmprep_common.reading.readers.registry import PLAIN_TEXT_FORMATS
from lmprep_common.reading.remote.store import Stamp
from lmprep_common.storage import manifest as manifests
from lmprep_common.urls import is_url, parse_url

# The formats of output that can be input again.
_TEXT = "text"
_DOCUMENTS = "documents"


class SourceFile(NamedTuple):
    """What is left to know an input by once it may have moved."""

    name: str  # without its folder
    size: int


@dataclass(frozen=True, kw_only=True)
class OwnOutput:
    """A finished output of lmprep. Its paths are spelled like those among which it was found."""

    folder: str
    sizes: dict[str, int]  # of its text files or its files of documents
    text_files: set[str]  # in which a blank line ends each document
    other_files: set[str]  # tokens and bookkeeping
    sources: set[SourceFile]

    @property
    def data_files(self) -> set[str]:
        return set(self.sizes)

    def require_whole(self, found: Mapping[str, Stamp | None]) -> None:
        """`found` has all that lies in its folder."""
        for path, size in self.sizes.items():
            if path not in found:
                problem = "is missing"
            else:
                stamp = found[path]
                actual = stamp.size if stamp else os.path.getsize(path)
                if actual == size:
                    continue
                problem = f"has {actual:,} bytes, not {size:,}"
            raise UserError(
                f"{path} {problem}, by the manifest beside it. Copy or make that output again. To read what is there "
                "all the same, name its files with a glob."
            )


def own_outputs_among(found: Collection[str], formats: dict[str, str]) -> list[OwnOutput]:
    """The outputs whose manifests are in `found`, or lie beside plain text that is."""
    paths = {path for path in found if _is_manifests_name(path)}
    text_folders = {os.path.dirname(path) for path, format in formats.items() if format in PLAIN_TEXT_FORMATS}
    beside_text = {os.path.join(folder, manifests.MANIFEST) for folder in text_folders}
    paths.update(filter(_exists, beside_text - paths))
    outputs = []
    for path in sorted(paths):
        content = _content_of(path)
        if b'"lmprep_format"' in content:
            outputs.append(_output_of(path, content))
    return outputs


def saved_data_sets(found: Collection[str], key: str, may_have_splits: bool) -> dict[str, set[str]]:
    """The names of the data files in each folder that `save_to_disk` wrote."""
    saved = {}
    for path in found:
        folder, name = os.path.split(path)
        if name == "dataset_dict.json" and not may_have_splits:
            splits = _object_in(path).get("splits", ())
            if len(splits) > 1:
                first = os.path.join(folder, "train" if "train" in splits else splits[0])
                raise UserError(f"{folder} has the splits {', '.join(splits)}. Name one: {key}={shlex.quote(first)}")
        if name == "state.json" and os.path.join(folder, "dataset_info.json") in found:
            saved[folder] = {file["filename"] for file in _object_in(path).get("_data_files", ())}
            for listed in sorted(saved[folder]):
                if os.path.join(folder, listed) not in found:
                    raise UserError(f"{folder} lacks {listed}, which its state.json lists. Copy or save it again.")
    return saved


def unlisted_by_saved_data_sets(saved: dict[str, set[str]], paths: Collection[str]) -> set[str]:
    """Those of `paths` that lie in a saved data set without being part of it, as its caches do."""
    unlisted = set()
    for path in paths if saved else ():
        folder, name = os.path.split(path)
        if folder in saved and name not in saved[folder]:
            unlisted.add(path)
    return unlisted


def _is_manifests_name(path: str) -> bool:
    *folders, name = path.split("/")
    if folders and manifests.WORK_FOLDER in folders[-1]:
        return False
    return name == manifests.MANIFEST or name.endswith(f".{manifests.MANIFEST}")


def _exists(path: str) -> bool:
    if not is_url(path):
        return os.path.isfile(path)
    try:
        describe(path, "whole")
    except (OSError, UserError):  # many stores forbid what they do not have
        return False
    return True


def _output_of(path: str, content: bytes) -> OwnOutput:
    manifest = manifests.decode(content, Path(path))
    folder = os.path.dirname(path)
    text_names = {name for info in manifest.streams if info.format == _TEXT for name in info.files}
    document_names = {name for info in manifest.streams if info.format == _DOCUMENTS for name in info.files}
    sizes = {}
    other_files = set()
    for output in manifest.outputs:
        if output.name in text_names or output.name in document_names:
            sizes[_path_in(folder, output.name)] = output.size
        else:
            other_files.add(_path_in(folder, output.name))
    inputs = [*manifest.inputs]
    for earlier in manifest.lineage:
        inputs += earlier.inputs
    return OwnOutput(
        folder=folder,
        sizes=sizes,
        text_files={_path_in(folder, name) for name in text_names},
        other_files=other_files,
        sources={SourceFile(os.path.basename(file.name), file.size) for file in inputs},
    )


def _path_in(folder: str, name: str) -> str:
    if is_url(folder) and parse_url(folder).is_web:
        name = quote(name)
    return os.path.join(folder, name)


def _content_of(path: str) -> bytes:
    with translate_read_errors(path):
        file = describe(path, "whole")
        with opened(file, [(0, file.size)]) as raw:
            return bytes(raw.read(file.size))


def _object_in(path: str) -> dict[str, Any]:
    """It is empty if this is some other file of that name."""
    try:
        found = orjson.loads(_content_of(path))
    except orjson.JSONDecodeError:
        return {}
    return found if isinstance(found, dict) else {}
