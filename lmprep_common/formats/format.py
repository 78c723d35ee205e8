"""What the runner and the tools need to know of a format."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import ClassVar, Self

import numpy as np

from lmprep_common import UserError
from lmprep_common.storage.corpus import Corpus, Written, regrouped, slice_bounds
from lmprep_common.storage.disk_array import DiskArray, from_file
from lmprep_common.storage.manifest import Manifest, MarkerIds


class Format(ABC):
    name: str  # in manifests
    prefix = ""  # starts the names of the bookkeeping files too
    pack: tuple[int, int] | None = None  # the length of its rows, which are then its writer's documents, and their seed
    holds_tokens: ClassVar[bool] = True  # or text
    holds_rows: ClassVar[str | None] = None  # packed ones: "padded" or "ragged"
    mask_bytes: ClassVar[int] = 0  # for each token, if it can hold a loss mask
    index_bytes: ClassVar[int] = 0  # for each document
    # Without an index, only an EOS shows a trainer where documents end. It is "required", "wanted" or "optional".
    separator: ClassVar[str] = "wanted"
    starts_with_separator: ClassVar[bool] = False

    @property
    def unit(self) -> str | None:
        """What one file holds, if that is tokens in input order: the "job", an "input", or an archive's "member".

        Workers then write the tokens where they will stay.
        """
        return None

    @property
    def variant(self) -> str | None:
        """Part of a job's identity, for a choice that a script may make from more than its settings."""
        return None

    @abstractmethod
    def dtype(self, vocab_size: int, max_id: int) -> np.dtype: ...

    def checked_dtype(self, vocab_size: int, max_id: int) -> np.dtype:
        if max_id > np.iinfo(dtype := self.dtype(vocab_size, max_id)).max:
            raise UserError(f"format={self.name} stores {dtype.name}, too narrow for ids up to {max_id:,}.")
        return dtype

    def header_bytes(self, dtype: np.dtype) -> int:
        """Before a file's first token. It matters only with a `unit`."""
        return 0

    @abstractmethod
    def patterns(self, key: str) -> list[str]:
        """Globs for the files that a trainer would take for this output's."""

    def stored_markers(self, markers: MarkerIds) -> MarkerIds:
        if not self.starts_with_separator:
            return markers
        if not markers.after:
            raise UserError(f"format={self.name} starts each document with its EOS, so each must be given one.")
        return MarkerIds(markers.after[-1:] + markers.before, markers.after[:-1])

    def fitted_to(self, sides: list[Corpus]) -> Self:
        """With any choice made that must be the same for all splits of an export."""
        return self

    @abstractmethod
    def write(self, corpus: Corpus) -> Written:
        """Describes the files. It reads rows, and hands the tokens on unread."""

    @staticmethod
    def read(path: Path, dtype: str | None) -> DiskArray:
        """`dtype` is for a file that does not state its own."""
        assert dtype
        return from_file(path, dtype)

    @staticmethod
    def read_mask(path: Path) -> DiskArray:
        return from_file(path, "u1")

    def warnings(self, manifest: Manifest) -> list[str]:
        """What the trainer will miss in this finished export."""
        return []

    @staticmethod
    def path_of(files: list[Path]) -> str:
        """What names these files and no others of their output, as far as a path can."""
        return str(files[0] if len(files) == 1 else files[0].parent)

    @staticmethod
    def trainer_line(files: list[Path], path: str) -> str:
        """What to give the trainer."""
        return path


def folder_of(corpus: Corpus) -> str:
    return f"{corpus.split}/" if corpus.split else ""


def slices(corpus: Corpus, token_per_file: float, array: DiskArray | None) -> list[DiskArray]:
    """Of its tokens or of its mask."""
    bounds = [] if array is None else slice_bounds(corpus.rows(), token_per_file)
    return [array.part(start, stop) for (_, start), (_, stop) in pairwise(bounds) if array is not None]


def rows_by_slice(corpus: Corpus, token_per_file: float) -> Iterator[Iterator[np.ndarray]]:
    return regrouped(corpus.rows(), [documents for documents, _ in slice_bounds(corpus.rows(), token_per_file)])
