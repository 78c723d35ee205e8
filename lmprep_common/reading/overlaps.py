"""Refuses a folder or glob whose files should not all be trained on: several splits, or the same data twice.

Each item of a list is checked by itself, so a user who lists such files gets them all.
"""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from lmprep_common import UserError
from lmprep_common.reading.described import OwnOutput, SourceFile
from lmprep_common.reading.files import InputFile
from lmprep_common.reading.globs import as_argument, patterns_for
from lmprep_common.reading.readers.registry import PLAIN_TEXT_FORMATS
from lmprep_common.urls import is_url

_SNAPSHOT = re.compile(r"(.*)/snapshots/[0-9a-f]{40}(?=/)")
_SAMPLE = re.compile(r".*/sample/\d+[KMBT]+/")  # as in FineWeb's sample/10BT/
_ENDINGS = r"(?:\.(?:jsonl?|ndjson|parquet|pq|arrow|feather|[ct]sv|txt|tar|zip|t?gz|zstd?|xz|bz2|part|tmp))+$"
_SHARD_NUMBER = re.compile(r"-\d+-of-\d+")
_PACKING = re.compile(rf"(?i){_ENDINGS}|/(?:jsonl?|parquet|arrow|csv)(?=/)")
_TEXT_NAME = re.compile(r"(?i)(^|/)[^./]*$|\.(txt|text|md|raw|tokens|train|test|valid|dev|gz|zst|xz|bz2)$")
_HELD_OUT = "test|testing|val|valid|validation|dev|eval|heldout|holdout"
_SPLIT_WORD = re.compile(rf"(?i)(?<![a-z])(?:(?P<train>train|training)|{_HELD_OUT})(?![a-z])")
# A file or folder whose name says nothing else.
_ONLY_HELD_OUT = re.compile(rf"(?i)(^|/)(split=)?(test|val|valid|validation)([\d_.-]|-of-)*(/|{_ENDINGS})")


class Overlap(NamedTuple):
    """Two sets of files, of which the user probably wants one. The first is the likelier."""

    first: set[str]
    second: set[str]
    relation: str  # in words, to follow "A and B"


def require_one_snapshot(files: list[InputFile], key: str) -> None:
    """The Hub's cache has a folder for each commit of a repository that was ever downloaded."""
    snapshots: dict[str, set[str]] = {}
    for file in files:
        match = "/snapshots/" in file.path and _SNAPSHOT.match(file.path)
        if match:
            snapshots.setdefault(match[1], set()).add(match[0])
    for repository, folders in snapshots.items():
        if len(folders) > 1:
            choices = [_shown(folder) for folder in _with_main_first(repository, folders)]
            raise UserError(
                f"{_shown(repository)} holds {len(folders)} snapshots of one repository, which repeat each other. "
                f"Choose:\n  one: {as_argument(key, choices[:1])}\n  all: {as_argument(key, choices)}"
            )


def require_one_corpus(files: list[InputFile], outputs: list[OwnOutput], pattern: str, key: str) -> None:
    """`files` and `outputs` are what `pattern`, a folder or glob, gave."""
    for overlap in _overlaps(files, outputs):
        paths = {_shown(file.path) for file in files}
        first = set(map(_shown, overlap.first))
        second = set(map(_shown, overlap.second))
        is_glob = "*" in pattern
        without_second = patterns_for(paths - second, second, is_glob)
        without_first = patterns_for(paths - first, first, is_glob)
        both = without_second + patterns_for(second, paths - second, is_glob)
        raise UserError(
            f"{min(first)} and {min(second)} {overlap.relation}. Choose:\n"
            f"  the first kind: {as_argument(key, without_second)}\n"
            f"  the second kind: {as_argument(key, without_first)}\n"
            f"  both, listed: {as_argument(key, both)}"
        )


def overlap_among(members: list[InputFile]) -> Overlap | None:
    """The first overlap among an archive's members, if there is one."""
    return next(_overlaps(members, []), None)


def _overlaps(files: list[InputFile], outputs: list[OwnOutput]) -> Iterator[Overlap]:
    if len(files) < 2:
        return
    yield from _splits(files)
    yield from _packings(files)
    yield from _archives_and_their_contents(files)
    yield from _samples(files)
    yield from _outputs_and_their_sources(files, outputs)
    yield from _text_among_records(files)


def _splits(files: list[InputFile]) -> Iterator[Overlap]:
    root = os.path.commonprefix([file.path for file in files]).rpartition("/")[0]  # noqa: RUF071  # also for URLs
    training: dict[str, str] = {}  # by path, the name without the split's word and numbers
    held_out: dict[str, str] = {}
    has_bare_name = False
    for file in files:
        name = file.path[len(root) + 1 :]
        word = _SPLIT_WORD.search(name)
        if not word:
            continue
        # Any name may be a text file's, as "driving_test.txt". So those must be alike but for the word.
        outline = ""
        if file.format in PLAIN_TEXT_FORMATS:
            if _is_in_source_tree(name, word.start()):
                continue
            rest = name[word.end() :].partition("/")[0]
            outline = re.sub(rf"(?i){_ENDINGS}|-of-|[\d_.-]", "", name[: word.start()] + rest)
        if word["train"]:
            training[file.path] = outline
        else:
            held_out[file.path] = outline
            if file.format not in PLAIN_TEXT_FORMATS and _ONLY_HELD_OUT.search(name):
                has_bare_name = True
    outlines = set(training.values())
    if has_bare_name:  # such as test.jsonl, beside files that do not say "train"
        outlines.add("")
    second = {path for path, outline in held_out.items() if outline in outlines}
    first = {file.path for file in files} - second
    if second and first:
        yield Overlap(set(training) or first, second, "look like training and held-out data")


def _is_in_source_tree(name: str, start_of_word: int) -> bool:
    """Whether a text file with a split's word in its path is rather code, such as train.py or src/a/test/b.txt."""
    return name.count("/", 0, start_of_word) > 1 or not _TEXT_NAME.search(name)


def _packings(files: list[InputFile]) -> Iterator[Overlap]:
    """Names that differ only in their format or compression."""
    by_stem: dict[str, dict[str, set[str]]] = {}
    for file in files:
        name = _SHARD_NUMBER.sub("", file.path)
        packing = "".join(_PACKING.findall(name))
        by_stem.setdefault(_PACKING.sub("", name), {}).setdefault(packing, set()).add(file.path)
    first: set[str] = set()
    second: set[str] = set()
    for packings in by_stem.values():
        if len(packings) > 1:
            plainest, *others = sorted(packings, key=lambda packing: (packing.endswith((".part", ".tmp")), packing))
            first |= packings[plainest]
            second.update(*(packings[other] for other in others))
    if first:
        yield Overlap(first, second, "may hold the same data")


def _archives_and_their_contents(files: list[InputFile]) -> Iterator[Overlap]:
    archives = {re.sub(_ENDINGS, "", file.path): file.path for file in files if file.outer_format in ("tar", "zip")}
    unpacked: set[str] = set()
    packed: set[str] = set()
    for file in files if archives else ():
        folder = os.path.dirname(file.path)
        for above in (folder, os.path.dirname(folder)):
            if above in archives:
                unpacked.add(file.path)
                packed.add(archives[above])
    if packed - unpacked:
        yield Overlap(unpacked, packed - unpacked, "may hold the same data")


def _samples(files: list[InputFile]) -> Iterator[Overlap]:
    by_sample: dict[str, set[str]] = {}
    for file in files:
        match = "/sample/" in file.path and _SAMPLE.match(file.path)
        if match:
            by_sample.setdefault(match[0], set()).add(file.path)
    if len(by_sample) > 1:
        first, *others = by_sample.values()
        yield Overlap(first, set().union(*others), "are from two samples, which may overlap")


def _outputs_and_their_sources(files: list[InputFile], outputs: list[OwnOutput]) -> Iterator[Overlap]:
    paths = {file.path for file in files}
    earlier: list[tuple[OwnOutput, set[str]]] = []
    for output in outputs:
        made = {path if is_url(path) else os.path.abspath(path) for path in output.data_files} & paths
        if not made:
            continue
        sources = {file.path for file in files if SourceFile(os.path.basename(file.path), file.size) in output.sources}
        if sources - made:
            yield Overlap(made, sources - made, "repeat each other, since lmprep made the first from the second")
        for other, made_by_other in earlier:
            if output.sources & other.sources:
                yield Overlap(made_by_other, made, "may repeat each other, since lmprep made both from one input")
        earlier.append((output, made))


def _text_among_records(files: list[InputFile]) -> Iterator[Overlap]:
    records = set()
    text = set()
    for file in files:
        if file.format in ("lines", "whole"):  # blocks are never a guess
            text.add(file.path)
        elif file.outer_format in ("jsonl", "parquet", "arrow", "csv", "tsv", "wet"):
            records.add(file.path)
    if records and text:
        yield Overlap(records, text, "are records and plain text, of which one may be only notes about the other")


def _with_main_first(repository: str, snapshots: set[str]) -> list[str]:
    try:
        with open(f"{repository}/refs/main") as file:
            main = f"{repository}/snapshots/{file.read().strip()}"
    except OSError:
        main = ""
    return sorted(snapshots, key=lambda snapshot: (snapshot != main, snapshot))


def _shown(path: str) -> str:
    """A path as the user would type it."""
    return path.removeprefix(os.getcwd().rstrip("/") + "/")
