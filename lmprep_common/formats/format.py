"""The base class of the output formats: their rules, their writer and reader, and what to tell their trainer."""

from abc import abstractmethod
from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import ClassVar, Self

import numpy as np

from lmprep_common import UserError
from lmprep_common.formats.contents import Contents
from lmprep_common.formats.file_layout import FileLayout
from lmprep_common.formats.megatron_index import Pair
from lmprep_common.formats.separators import SeparatorRule
from lmprep_common.storage.corpus import Corpus, Written
from lmprep_common.storage.disk_array import DiskArray, from_file
from lmprep_common.storage.manifest import Manifest, MarkerIds

LONGEST_ROW = 1 << 24


class Separator(StrEnum):
    """Whether a trainer needs an EOS after each document to see where it ends."""

    REQUIRED = "required"  # a job without one is refused, and an export adds it
    WANTED = "wanted"  # a script may leave it out; an export adds it, but not to conversations
    OPTIONAL = "optional"  # an index or a row shows the ends, so the tokens are kept as they are


class RowStyle(StrEnum):
    """How a format stores documents that were packed into rows."""

    PADDED = "padded"
    RAGGED = "ragged"


class Format(FileLayout):
    """A layout of token files. A new one needs `name`, `dtype`, `patterns` and `write`; the rest has defaults.

    The defaults describe files of bare ids, without a loss mask or packed rows. `FileLayout` has the hooks that do not
    concern tokens.
    """

    separator: ClassVar[Separator] = Separator.REQUIRED
    starts_with_separator: ClassVar[bool] = False  # whether the EOS is stored before each document
    is_text: ClassVar[bool] = False  # whether its ids are the bytes of UTF-8, and no tokenizer's
    holds_rows: ClassVar[RowStyle | None] = None
    mask_bytes: ClassVar[int] = 0  # for each token; 0 if it cannot hold a loss mask

    # Before any work.

    @classmethod
    def for_export(cls, prefix: str, token_per_file: int | None) -> Self:
        """Builds the format from the keys of an export or mix."""
        return cls()

    def check(self, contents: Contents) -> Self:
        """Refuses what this format cannot hold rightly, and returns the format with its open choices settled.

        Every job calls this before any work. A format with rules of its own extends it.
        """
        self._check_keys(contents)
        self._check_id_width(contents)
        self._check_mask(contents)
        self._check_rows(contents)
        if self.separator_rule:
            self.separator_rule.check_markers(contents)
        self._check_chunking(contents)
        return self

    @property
    def separator_rule(self) -> SeparatorRule | None:
        """What keeps documents from running together, if the trainer has only the ids to go by."""
        if self.separator is not Separator.REQUIRED:
            return None
        return SeparatorRule(self.name, self.starts_with_separator)

    @property
    def shuffles(self) -> bool:
        """Whether it puts the documents into a random order of its own."""
        return False

    @abstractmethod
    def dtype(self, vocab_size: int, max_id: int) -> np.dtype:
        """The type in which the ids of such a vocabulary are stored."""

    def stored_markers(self, markers: MarkerIds) -> MarkerIds:
        """The ids around each document in the files, given those with which it was encoded."""
        if not self.starts_with_separator:
            return markers
        return MarkerIds(before=markers.after[-1:] + markers.before, after=markers.after[:-1])

    # Writing.

    @abstractmethod
    def write(self, corpus: Corpus) -> Written:
        """Describes the files. It may read the corpus's rows, but should hand the tokens on unread."""

    # Reading finished files.

    @classmethod
    def token_files(cls, files: list[Path]) -> list[Path]:
        """Those of an output's files that hold its tokens."""
        return files

    @classmethod
    def read(cls, path: Path, dtype: str | None) -> DiskArray:
        """The tokens of one file. `dtype` is for a file that does not state its own."""
        assert dtype
        return from_file(path, dtype)

    @classmethod
    def read_packed(cls, path: Path) -> DiskArray:
        """The tokens of one file of packed rows, end to end and with any padding."""
        return cls.read(path, None)

    @classmethod
    def read_mask(cls, path: Path) -> DiskArray:
        """The loss mask in one file: a byte for each token, which is 1 where the loss falls."""
        return from_file(path, "u1")

    @classmethod
    def read_pairs(cls, files: list[Path]) -> list[Pair]:
        """The indexes among an output's files, each with its tokens."""
        return []

    @classmethod
    def foreign_masks(cls, files: list[Path]) -> list[Path]:
        """The loss masks that lie beside token files which have no manifest."""
        return []

    # The hand-over to the trainer.

    @classmethod
    def trainer_caches(cls, files: list[Path]) -> list[Path]:
        """Where a trainer keeps what it derived from these files. Those paths go when the files are replaced."""
        return []

    def warn_about(self, manifest: Manifest) -> None:  # most formats have nothing to say
        """Warns of what the trainer will miss in this finished output."""

    # The rules that `check` applies to every format.

    def _check_keys(self, contents: Contents) -> None:
        distinct = {tuple(self.patterns(key)) for key in contents.keys}
        if len(distinct) < len(contents.keys):
            raise UserError(
                f"format={self.name} has one set of files, but the job reads the keys {', '.join(contents.keys)}. "
                "Run a job for each key, or write lm.Megatron, which names its files by key."
            )

    def _check_id_width(self, contents: Contents) -> None:
        if contents.vocabulary is None:
            return
        size, max_id = contents.vocabulary
        dtype = self.dtype(size, max_id)
        if max_id > np.iinfo(dtype).max:
            raise UserError(
                f"format={self.name} stores {dtype.name}, too narrow for ids up to {max_id:,}. "
                "Choose another format, or a smaller tokenizer."
            )

    def _check_mask(self, contents: Contents) -> None:
        if contents.has_mask and not self.mask_bytes:
            raise UserError(
                f"{contents.origin} has a loss mask, which format={self.name} cannot hold. "
                f"Give {_formats_that(lambda kind: kind.mask_bytes > 0)}."
            )

    def _check_rows(self, contents: Contents) -> None:
        length = contents.row_length
        if length and (self.holds_rows is None or length > LONGEST_ROW):
            choices = _formats_that(lambda kind: kind.holds_rows is not None)
            raise UserError(f"pack={length} needs {choices}, and at most {LONGEST_ROW:,}.")

    def _check_chunking(self, contents: Contents) -> None:
        if contents.chunking:
            raise UserError(
                f"lm.encode pads to chunks, and in format={self.name} that padding would be trained on. "
                "Leave out its chunking, or write lm.Megatron."
            )


def _formats_that(is_fit: Callable[[type[Format]], bool]) -> str:
    from lmprep_common.formats.registry import FORMATS  # it imports this module

    return " or ".join(f"format={name}" for name in sorted(FORMATS, reverse=True) if is_fit(FORMATS[name]))
