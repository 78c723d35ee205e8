"""Finished files of documents, opened, whatever they store of each. `TokenSet` adds the tokens."""

import random
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lmprep_common import UserError
from lmprep_common.formats.file_layout import FileLayout
from lmprep_common.reading.readers.registry import unit_of
from lmprep_common.storage.manifest import Manifest, Output, Recipe, TokenSetInfo, Upstream


class Document(NamedTuple):
    """Where one document lies among the tokens, and where it came from. Without tokens, its text's bytes count."""

    number: int
    start: int
    length: int
    source: int  # counts in `info.sources`
    line: int
    hash: int

    @classmethod
    def of(cls, number: int, row: np.void) -> "Document":
        """The document that one ROW describes."""
        return cls(
            number, int(row["start"]), int(row["length"]), int(row["source"]), int(row["line"]), int(row["hash"])
        )

    @property
    def stop(self) -> int:
        return self.start + self.length


class DocumentSet(ABC):
    """Files that are read as one run of documents. `len()` is their number."""

    format: type[FileLayout]
    files: list[Path]
    manifest: Manifest | None  # None unless one describes exactly these files
    manifest_path: Path | None

    def __bool__(self) -> bool:
        # Python would ask `len()`, which may have to read all the tokens.
        return True

    # What the files are

    @property
    @abstractmethod
    def info(self) -> TokenSetInfo:
        """This set's part of its manifest, or what can be told of other files without reading their tokens."""

    @property
    @abstractmethod
    def path(self) -> str:
        """The path that names this set and no other, as far as a path can."""

    @property
    @abstractmethod
    def folder(self) -> Path:
        """The folder in which the names in `info` are looked up."""

    @property
    @abstractmethod
    def recipes(self) -> list[Recipe]:
        """The ways in which the sources' text was treated. Each of `info.sources` gives the number of its own."""

    @property
    def lineage(self) -> list[Upstream]:
        """The jobs before the one that wrote these files, as far as they are known."""
        return self.manifest.lineage if self.manifest else []

    # Checks for those who copy the data

    @abstractmethod
    def bulk_checksums(self) -> dict[Path, Output]:
        """The recorded size and checksum of each file of data or masks, for whoever reads those files anyway."""

    @abstractmethod
    def problems_outside_bulk(self) -> list[str]:
        """The damage that can be found without reading data or masks, as clauses that each name a file."""

    @abstractmethod
    def require_intact(self, files: list[Path]) -> None:
        """Refuses those of `files` that are missing, or that differ in size from what was recorded."""

    # The documents

    @property
    def has_boundaries(self) -> bool:
        """Whether the documents can be found at all. If not, `rows` and `len()` refuse."""
        return True

    @abstractmethod
    def rows(self) -> Iterator[np.ndarray]:
        """Blocks of ROW, a row for each document. For another tool's files, `line` counts documents and `hash` is 0."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def text(self, number: int) -> str:
        """A document's text."""

    def pick(self, numbers: Sequence[int]) -> list[Document]:
        """These documents, in the order asked for. It takes one pass over `rows`, and keeps nothing of it."""
        count = len(self)
        for number in numbers:
            if not 0 <= number < count:
                raise UserError(f"There is no document {number}: they count from 0 to {count - 1:,}.")
        pending = sorted(set(numbers), reverse=True)
        found = {}
        first = 0
        for rows in self.rows():
            while pending and pending[-1] < first + len(rows):
                number = pending.pop()
                found[number] = Document.of(number, rows[number - first])
            if not pending:
                break
            first += len(rows)
        return [found[number] for number in numbers]

    def at_random(self, count: int, seed: int) -> list[int]:
        """The numbers of `count` different documents, or of all if there are fewer."""
        return random.Random(seed).sample(range(len(self)), min(count, len(self)))

    def origin(self, source: int, line: int) -> str:
        """A place in one of `info.sources`, in words."""
        file = self.info.sources[source]
        unit = "document" if file.recipe is None else unit_of(file.format)
        return f"{file.path}, {unit} {line}"
