"""Reads documents back from their source files, by line."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from lmprep_common import UserError
from lmprep_common.inspect.history import input_path
from lmprep_common.inspect.moved_files import new_places
from lmprep_common.reading.batches import BadRecord, ReadOptions
from lmprep_common.reading.files import InputFile, describe
from lmprep_common.reading.records import Record, records_of
from lmprep_common.storage.files import checksum_of
from lmprep_common.storage.manifest import Input, JobKind, Recipe, Source, Upstream
from lmprep_common.tokens.document_set import DocumentSet
from lmprep_common.urls import is_url


class SourceTexts:
    """Gives texts only from local files that are still what the jobs in `history` read."""

    def __init__(self, history: list[DocumentSet | Upstream], source_dir: str | None = None) -> None:
        self._as_read: dict[str, list[Input]] = defaultdict(list)
        for each in history:
            job = each if isinstance(each, Upstream) else each.manifest
            if job and job.kind is not JobKind.EXPORT:
                for file in job.inputs:
                    self._as_read[input_path(job, file)].append(file)
        self._moved = {}
        if source_dir is not None:
            self._moved = new_places(self._as_read, source_dir)
        self._files: dict[tuple[str, str], InputFile | None] = {}
        self._latest: _Cursor | None = None

    def read(
        self, source: Source, recipe: Recipe, lines: Iterable[int], max_bytes: float = math.inf
    ) -> Iterator[tuple[int, str | BadRecord]]:
        """Yields those of `lines` that are found within `max_bytes` of the file, in order, each with its text."""
        file = self._unchanged_file(source)
        wanted = sorted(set(lines))
        if file is None or not wanted:
            return
        cursor = self._latest
        if not cursor or not cursor.can_reach(file, recipe, wanted[0]):
            cursor = _Cursor(file, recipe, max_bytes)
        self._latest = cursor
        for line in wanted:
            record = cursor.record_at(line)
            if record:
                yield line, record.text(recipe.key)

    def _unchanged_file(self, source: Source) -> InputFile | None:
        key = (source.path, source.format)
        if key not in self._files:
            self._files[key] = self._find(source)
        return self._files[key]

    def _find(self, source: Source) -> InputFile | None:
        path = self._moved.get(source.path, source.path)
        versions = self._as_read.get(source.path)
        if is_url(path) or not versions:
            return None
        try:
            file = describe(path, source.format)
            # Two jobs may have read two versions of the file. Which of them a row stands for is not recorded.
            return file if _is_each_of(file, versions) else None
        except (OSError, UserError):
            return None


class _Cursor:
    """A place in a file's records, so that asking for later lines goes on from there."""

    def __init__(self, file: InputFile, recipe: Recipe, max_bytes: float) -> None:
        self._file = file
        self._recipe = recipe
        self._records = records_of(file, ReadOptions.from_stored(recipe.reading), max_bytes)
        self._line = 0  # the latest that was asked for
        self._record = next(self._records, None)

    def can_reach(self, file: InputFile, recipe: Recipe, line: int) -> bool:
        return file == self._file and recipe is self._recipe and line >= self._line

    def record_at(self, line: int) -> Record | None:
        self._line = line
        while self._record and self._record.line < line:
            self._record = next(self._records, None)
        if self._record and self._record.line == line:
            return self._record
        return None


def _is_each_of(file: InputFile, versions: list[Input]) -> bool:
    """Compares by size and time or, where the time has changed, by checksum."""
    if any(version.size != file.size for version in versions):
        return False
    checksums = {version.crc32 for version in versions if version.mtime_ns != file.mtime_ns}
    if not checksums:
        return True
    if None in checksums:
        return False
    return checksums == {f"{checksum_of(Path(file.path), 0, file.size) or 0:08x}"}
