"""Tells a corpus from what lies beside it, and notices files that may not belong together."""

import os
import re
from collections.abc import Iterator
from typing import Any

import orjson

from lmprep_common import UserError
from lmprep_common.reading.detect import format_of
from lmprep_common.reading.files import InputFile, describe, opened, translate_read_errors

_FLAGS = re.VERBOSE | re.IGNORECASE
NO_DATA_FOLDER = re.compile(
    r"[.].* | __MACOSX | __pycache__ | _temporary | _delta_log | _spark_metadata | .*[.](bak|orig) | .*~", _FLAGS
)
# Also left out of archives.
NON_DATA_NAMES = re.compile(
    r"""(readme|licen[cs]e|notice|copying|citation|sha\d+sums|md5sums)([.](md|txt|rst|cff|html))?
    | (?-i:README|LICEN[CS]E|CHANGELOG)([-_.][a-z][-_.a-z]*)?(?<!json)(?<!jsonl)(?<!csv)(?<!parquet)(?<!z)(?<!zst)
    | _SUCCESS | _(common_)?metadata | _(committed|started)_.* | thumbs[.]db | desktop[.]ini""",
    _FLAGS,
)
_NOT_DATA = re.compile(
    r"""[.].* | dataset_(infos?|dict)[.]json | cache-[0-9a-f]{16}.*[.]arrow | .*[.](md5|sha\d+|crc|ipynb|bak|orig) | .*~
    | ~[$].* | (.*[.])?(manifest[.]json|documents[.]table|tokenizer[.]saved|bad_records[.]log)
    | preprocessing_args[.]json | metadata[.]list | report[.]html | .*[.](h5|bin|idx|npy)""",
    _FLAGS,
)
# These could be documents in a corpus of text files.
_NOT_DATA_BESIDE_RECORDS = re.compile(
    r"""(readme|licen[cs]e|notice|citation|change(s|log)|contributing|authors|terms|urls?|files|filelist|checksums?
    |requirements)([-_.].*)?[.](md|txt|rst) | .*[.](py|sh|ya?ml|toml|lock|bib|png|jpe?g|gif|svg)""",
    _FLAGS,
)
_TEXT = ("lines", "blocks", "whole")
_HUB_CACHE = re.compile(r"/(datasets|models)--[^/]+/(blobs|refs)/")
_PACKAGING = re.compile(
    r"([.](jsonl?|ndjson|parquet|arrow|[ct]sv|txt|tar|zip|t?gz|zstd?|xz|bz2|part|tmp))+$|/snapshots/\w{40}"
)


def data_among(found: list[str], formats: dict[str, str], pattern: str) -> list[str]:
    """Those of `formats` that are data. `found` is all that `pattern` gave, a folder or a glob."""
    present, named = set(found), set(pattern.split("/"))
    has_records = any(format not in _TEXT and format_of(path, text="", unnamed="") for path, format in formats.items())
    saved: dict[str, set[str]] = {}  # the files of each folder that `datasets` wrote
    for folder, name in map(os.path.split, found):
        if name == "dataset_dict.json" and len(splits := _json(os.path.join(folder, name)).get("splits", ())) > 1:
            raise UserError(f"{folder} has the splits {', '.join(splits)}. Name one: input={folder}/{splits[0]}")
        if name == "state.json" and os.path.join(folder, "dataset_info.json") in present:
            saved[folder] = {file["filename"] for file in _json(os.path.join(folder, name)).get("_data_files", ())}
            if lost := [each for each in sorted(saved[folder]) if os.path.join(folder, each) not in present]:
                raise UserError(f"{folder} lacks {lost[0]}, which its state.json lists. Copy or save it again.")
    # A Hub repository keeps samples of its data/ in sample/.
    whole = {f"/{path}".rpartition("/data/")[0] for path in formats if "/data/" in f"/{path}"}
    samples = () if "sample" in named else tuple(f"{root}/sample/" for root in whole)

    def is_data(path: str) -> bool:
        *folders, name = path.split("/")
        return not (
            NON_DATA_NAMES.fullmatch(name)
            or _NOT_DATA.fullmatch(name)
            or (has_records and _NOT_DATA_BESIDE_RECORDS.fullmatch(name))
            or any(NO_DATA_FOLDER.fullmatch(folder) for folder in folders if folder not in named)
            or name not in saved.get(os.path.dirname(path), [name])
            or f"/{path}".startswith(samples)
            or (_HUB_CACHE.search(f"/{path}") and "blobs" not in named)
        )

    return list(filter(is_data, formats))


def doubts(inputs: list[InputFile]) -> Iterator[str]:
    """One example of each kind."""
    advice = "Both are read; a glob in input= picks one kind."
    root = len(os.path.commonprefix([inputs[0].path, inputs[-1].path]).rpartition("/")[0])  # noqa: RUF071
    stems: dict[str, str] = {}
    folders = {os.path.dirname(file.path): file for file in inputs}
    unpacked = {above: file.path for at, file in folders.items() for above in (at, os.path.dirname(at))}
    for file in inputs:
        stem = _PACKAGING.sub("", file.path)
        if twin := stems.get(stem) or (file.format.startswith(("tar", "zip")) and unpacked.get(stem)):
            yield f"{twin} and {file.path} may hold the same data. {advice}"
            break
        stems[stem] = file.path

    def first(pattern: str) -> str | None:
        return next((file.path for file in inputs if re.search(pattern, file.path[root:], re.IGNORECASE)), None)

    if (train := first(r"[\W_]train(ing)?(?![a-z])")) and (
        held := first(r"[\W_](test|val|valid|validation|dev)(?![a-z])")
    ):
        yield f"{train} and {held} look like training and held-out data. {advice}"
    samples = {match[1]: file.path for file in inputs if (match := re.search(r"/sample/([^/]+)/", file.path))}
    if len(samples) > 1:
        yield f"{' and '.join(list(samples.values())[:2])} are from two samples, which may overlap. {advice}"
    if len(kinds := {file.format in _TEXT: file.path for file in inputs}) > 1:
        yield f"{kinds[True]} is plain text, among records such as {kinds[False]}. {advice}"
    for folder, file in folders.items():
        if file.format in _TEXT and os.path.isfile(manifest := os.path.join(folder, "manifest.json")):
            if "lmprep_format" not in (described := _json(manifest)):
                continue
            if not any(stream["format"] == "text" for stream in described["streams"]):
                continue
            if other := next((each.path for at, each in folders.items() if at != folder), None):
                yield f"{folder} is another job's output, and may repeat {other}. {advice}"
            if file.format != "blocks":
                yield f"{folder} holds text that lmprep wrote. To read each document as one, set input_format=blocks."


def _json(path: str) -> dict[str, Any]:
    """Empty if it is some other file of that name."""
    with translate_read_errors(path), opened(file := describe(path, "whole"), [(0, file.size)]) as raw:
        try:
            found = orjson.loads(raw.read(file.size))
        except orjson.JSONDecodeError:
            return {}
    return found if isinstance(found, dict) else {}
