"""The base class of the output formats: their rules, their writer and reader, and what to tell their trainer."""

import glob
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from enum import StrEnum
from pathlib import Path
from typing import ClassVar, Self

import numpy as np

from lmprep_common import UserError
from lmprep_common.formats.contents import Contents
from lmprep_common.formats.megatron_index import Pair
from lmprep_common.storage.corpus import Corpus, Written
from lmprep_common.storage.disk_array import DiskArray, from_file
from lmprep_common.storage.manifest import Manifest, MarkerIds, TokenSetInfo

LONGEST_ROW = 1 << 24


class Holds(StrEnum):
    """What a format's files hold. For all but tokens, a job's "tokens" are the bytes that it stores."""

    TOKENS = "tokens"
    TEXT = "text"  # UTF-8
    RECORDS = "records"  # with all their fields, as formats/documents.py describes


class Separator(StrEnum):
    """Whether a trainer needs an EOS after each document to see where it ends."""

    REQUIRED = "required"  # a job without one is refused, and an export adds it
    WANTED = "wanted"  # a script may leave it out; an export adds it, but not to conversations
    OPTIONAL = "optional"  # an index or a row shows the ends, so the tokens are kept as they are


class FileUnit(StrEnum):
    """What one file holds, where that is tokens in input order."""

    JOB = "job"
    INPUT = "input"
    MEMBER = "member"  # of an archive


class RowStyle(StrEnum):
    """How a format stores documents that were packed into rows."""

    PADDED = "padded"
    RAGGED = "ragged"


class Format(ABC):
    """A layout of token files. A new one needs `name`, `dtype`, `patterns` and `write`; the rest has defaults.

    The defaults describe files of bare ids, without a loss mask or packed rows.
    """

    name: ClassVar[str]  # the value of the `format` key, and of `format` in manifests
    prefix: str = ""  # starts the names of the bookkeeping files too
    separator: ClassVar[Separator] = Separator.REQUIRED
    starts_with_separator: ClassVar[bool] = False  # whether the EOS is stored before each document
    holds: ClassVar[Holds] = Holds.TOKENS
    holds_rows: ClassVar[RowStyle | None] = None
    mask_bytes: ClassVar[int] = 0  # for each token; 0 if it cannot hold a loss mask
    index_bytes: ClassVar[int] = 0  # for each document
    series_number: ClassVar[str | None] = None  # a regular expression for the number in a file's name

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
        self._check_separator(contents)
        self._check_chunking(contents)
        return self

    @abstractmethod
    def dtype(self, vocab_size: int, max_id: int) -> np.dtype:
        """The type in which the ids of such a vocabulary are stored."""

    @abstractmethod
    def patterns(self, key: str) -> list[str]:
        """Globs for the files that a trainer would take for those of this JSON key."""

    @property
    def unit(self) -> FileUnit | None:
        """What one file holds, if that is tokens in input order. Workers then write them where they will stay."""
        return None

    def header_bytes(self, dtype: np.dtype) -> int:
        """The bytes before a file's first token. It matters only with a `unit`."""
        return 0

    @property
    def variant(self) -> str | None:
        """Part of a job's identity, for a choice that a script may make from more than its settings."""
        return None

    def stored_markers(self, markers: MarkerIds) -> MarkerIds:
        """The ids around each document in the files, given those with which it was encoded."""
        if not self.starts_with_separator:
            return markers
        return MarkerIds(before=markers.after[-1:] + markers.before, after=markers.after[:-1])

    # Writing.

    @abstractmethod
    def write(self, corpus: Corpus) -> Written:
        """Describes the files. It may read the corpus's rows, but should hand the tokens on unread."""

    def extending(self, info: TokenSetInfo, folder: Path, places: Sequence[int]) -> Self:
        """Returns the format with which to write a job that extends the finished files of `info`.

        `places` has the number that each of `info.sources` has among the job's inputs. Only a format whose files
        cannot give back what was stored needs to know.
        """
        return self

    def assemble(self, arrays: dict[str, DiskArray]) -> Iterator[bytes]:
        """Makes the bytes of one file, on any rank. Only a format that writes an `AssembledFile` needs this."""
        raise NotImplementedError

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

    @classmethod
    def path_of(cls, files: list[Path]) -> str:
        """What names these files and no others of their output, as far as a path can."""
        if len(files) == 1:
            return str(files[0])
        return str(files[0].parent)

    @classmethod
    def series_glob(cls, name: str) -> str:
        """A glob for the files that a trainer reads along with this one: their names differ only in a number."""
        if cls.series_number is None:
            return glob.escape(name)
        return re.sub(cls.series_number, "*", glob.escape(name))

    # The hand-over to the trainer.

    @classmethod
    def trainer_lines(cls, manifest: Manifest, info: TokenSetInfo, folder: Path) -> list[str]:
        """What to give the trainer, so that it reads the files of `info` in the output `folder`."""
        return [cls.path_of(paths_in(folder, info))]

    @classmethod
    def trainer_notes(cls, manifest: Manifest, folder: Path) -> list[str]:
        """What else the user must know to train rightly on this output, such as a cache that we cannot see."""
        return []

    @classmethod
    def trainer_caches(cls, files: list[Path]) -> list[Path]:
        """Where a trainer keeps what it derived from these files. Those paths go when the files are replaced."""
        return []

    def warn_about(self, manifest: Manifest) -> None:  # noqa: B027  # most formats have nothing to say
        """Warns of what the trainer will miss in this finished export."""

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
                "Give format=parquet, olmo, npy or megatron."
            )

    def _check_rows(self, contents: Contents) -> None:
        length = contents.row_length
        if length and (self.holds_rows is None or length > LONGEST_ROW):
            raise UserError(f"pack={length} needs format=parquet or format=npy, and at most {LONGEST_ROW:,}.")

    def _check_separator(self, contents: Contents) -> None:
        if self.separator is not Separator.REQUIRED or (contents.markers and contents.markers.after):
            return
        if contents.has_own_encoding and not contents.has_mask:  # only the script knows what ends its documents
            return
        if contents.is_export:
            way_out = "Give tokenizer.eos_id."
        elif contents.has_mask:
            way_out = f"Write lm.Megatron, and then run export_tokens.py with format={self.name}, which adds one."
        else:
            way_out = "Give lm.encode the argument after=[tokenizer.eos_id]."
        raise UserError(f"format={self.name} needs an EOS between documents, or they would run together. {way_out}")

    def _check_chunking(self, contents: Contents) -> None:
        if contents.chunking:
            raise UserError(
                f"lm.encode pads to chunks, and in format={self.name} that padding would be trained on. "
                "Leave out its chunking, or write lm.Megatron."
            )


def paths_in(folder: Path, info: TokenSetInfo) -> list[Path]:
    """The absolute paths of a token set's files, in the output `folder`."""
    return [folder.absolute() / name for name in info.files]
