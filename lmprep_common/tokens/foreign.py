"""Token sets that no manifest describes: another tool's files, or only some files of one of our sets."""

import functools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from lmprep_common import UserError
from lmprep_common.formats.format import Format
from lmprep_common.storage.corpus import with_offsets
from lmprep_common.storage.disk_array import DiskArray
from lmprep_common.storage.manifest import Counts, HashOf, Output, Recipe, Source, TokenSetInfo
from lmprep_common.tokens.given_tokenizer import GivenTokenizer
from lmprep_common.tokens.own import OwnTokenSet
from lmprep_common.tokens.rows import rows_by_separator
from lmprep_common.tokens.starts import DocumentStarts
from lmprep_common.tokens.token_set import TokenSet


class ForeignTokenSet(TokenSet):
    """Files whose documents are found from a Megatron index, or else from the separators between them."""

    manifest = None
    manifest_path = None

    @functools.cached_property
    def info(self) -> TokenSetInfo:
        """Each file is its own source. Without an index the counts have no documents: `len()` finds those."""
        documents = self.index.document_count()
        return TokenSetInfo(
            name="",
            format=self.format.name,
            files=[path.name for path in self.files],
            table="",
            dtype=self.tokens.dtype.name,
            markers=None,
            counts=Counts(read=documents, written=documents, tokens=len(self.tokens)),
            sources=[
                Source(path=str(path), format="tokens", recipe=None, hash_of=HashOf.IDS) for path in self.token_files
            ],
            masks=[path.name for path in self.mask_files],
        )

    @functools.cached_property
    def path(self) -> str:
        is_one_pair = len(self.token_files) == 1 and len(self.files) == 2
        if is_one_pair:
            return self.format.path_of(self.files)
        return Format.path_of(self.files)  # the format's own rule relies on the names that we would give

    @property
    def folder(self) -> Path:
        return self.files[0].parent

    @property
    def recipes(self) -> list[Recipe]:
        return []

    @functools.cached_property
    def mask_files(self) -> list[Path]:
        return self.format.foreign_masks(self.files)

    def bulk_checksums(self) -> dict[Path, Output]:
        return {}

    def problems_outside_bulk(self) -> list[str]:
        return self.index.problems()

    def require_intact(self, files: list[Path]) -> None:
        """Nothing was recorded of these files."""

    def __len__(self) -> int:
        return self._document_count

    def rows(self) -> Iterator[np.ndarray]:
        if self.index.pairs:
            return with_offsets(self.index.rows())
        if self.eos_id is None:
            raise UserError(f"{self.path} does not say where documents end. Give tokenizer.eos_id.")
        return with_offsets(rows_by_separator(self.pieces, self.eos_id))

    @functools.cached_property
    def indexed_sequences(self) -> DiskArray | None:
        if not self.index.pairs:
            return None
        return self.index.sequence_lengths()

    @functools.cached_property
    def starts(self) -> DocumentStarts:
        return DocumentStarts(self.rows(), len(self.tokens))

    @functools.cached_property
    def _document_count(self) -> int:
        return sum(len(rows) for rows in self.rows())


class PartialTokenSet(ForeignTokenSet):
    """One file or pair of one of our sets. Its size and mask are known, but the table is for the whole set."""

    def __init__(self, whole: OwnTokenSet, files: list[Path], given: GivenTokenizer) -> None:
        super().__init__(whole.format, files, whole.info.dtype, given)
        self._whole = whole

    @property
    def whole(self) -> TokenSet:
        return self._whole

    @functools.cached_property
    def mask_files(self) -> list[Path]:
        if not self._whole.has_mask:
            return []
        return [self._whole.mask_files[self._whole.token_files.index(path)] for path in self.token_files]

    def require_intact(self, files: list[Path]) -> None:
        self._whole.require_intact(files)
