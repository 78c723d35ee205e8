"""A token set that lmprep wrote, and that its manifest describes."""

import functools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from lmprep_common import UserError
from lmprep_common.formats.format import Format
from lmprep_common.storage.corpus import ROW, with_columns, with_offsets
from lmprep_common.storage.disk_array import DiskArray
from lmprep_common.storage.manifest import Manifest, MarkerIds, TokenizerFacts, TokenSetInfo
from lmprep_common.text.comparison import require_one_tokenizer
from lmprep_common.text.loading import open_tokenizer
from lmprep_common.text.tokenizer import Tokenizer
from lmprep_common.text.tokenizer_files import TokenizerFile
from lmprep_common.tokens.given_tokenizer import GivenTokenizer
from lmprep_common.tokens.own_set import OwnSet
from lmprep_common.tokens.packed import PackedRows
from lmprep_common.tokens.rows import ROWS_AT_ONCE
from lmprep_common.tokens.starts import DocumentStarts
from lmprep_common.tokens.token_set import TokenSet


class OwnTokenSet(OwnSet, TokenSet):
    """One of the sets in a manifest. It has a document table and, as a rule, carries its tokenizer."""

    format: type[Format]

    def __init__(
        self, manifest_path: Path, manifest: Manifest, info: TokenSetInfo, format: type[Format], given: GivenTokenizer
    ) -> None:
        OwnSet.__init__(self, manifest_path, manifest, info, format)
        TokenSet.__init__(self, format, self.files, info.dtype, given)

    @property
    def data_files(self) -> list[Path]:
        return self.token_files

    @functools.cached_property
    def mask_files(self) -> list[Path]:
        return [self.folder / name for name in self.info.masks]

    # Packed rows

    @functools.cached_property
    def packed_rows(self) -> PackedRows | None:
        if self.info.packing is None:
            return None
        return PackedRows(self.folder, self.info.packing)

    def _read_pieces(self) -> list[DiskArray]:
        if self.info.packing:
            return [self.format.read_packed(path) for path in self.files]
        return super()._read_pieces()

    def _in_document_order(self, stored: DiskArray) -> DiskArray:
        if self.packed_rows is None:
            return stored
        return self.packed_rows.unpacked(stored, self.info.counts.tokens)

    # The tokenizer. An output lacks one if it is text, or an export of files whose tokenizer nobody named.

    def open_tokenizer(self, special_tokens: str | None = None) -> Tokenizer | None:
        if self.manifest.tokenizer is None:
            return super().open_tokenizer(special_tokens)
        file = TokenizerFile(self.manifest.tokenizer.name, self.saved_tokenizer)
        return open_tokenizer(file, self._given.eos_keys, special_tokens, "reference")

    @property
    def tokenizer_facts(self) -> TokenizerFacts | None:
        return self.manifest.tokenizer or super().tokenizer_facts

    @property
    def saved_tokenizer(self) -> bytes:
        if self.manifest.tokenizer is None:
            return super().saved_tokenizer
        return (self.folder / self.manifest.tokenizer.file).read_bytes()

    def require_given_tokenizer_fits(self) -> None:
        """Refuses `tokenizer.*` keys that contradict the manifest."""
        if self.manifest.tokenizer and self._given.is_named:
            other = self._given.tokenizer
            try:
                require_one_tokenizer([(self.path, self.saved_tokenizer), (other.name, other.saved)])
            except UserError:
                raise UserError(f"{self.path} carries its own tokenizer. Leave out tokenizer={other.name}.") from None
        if self.chosen_eos_id is not None and self.chosen_eos_id != self.eos_id:
            key = "eos_token" if self._given.eos_keys.eos_id is None else "eos_id"
            raise UserError(f"{self.path} ends its documents with {self.eos_id}. Leave out tokenizer.{key}.")

    # The documents

    def rows(self) -> Iterator[np.ndarray]:
        return with_offsets(self.table_rows(0, len(self.table)))

    def table_rows(self, first: int, stop: int) -> Iterator[np.ndarray]:
        """Blocks of ROW for the documents from `first` up to `stop`. Their offsets are not set yet."""
        sequence_counts = self._sequence_counts
        for start in range(first, stop, ROWS_AT_ONCE):
            end = min(start + ROWS_AT_ONCE, stop)
            rows = with_columns(self.table.read(start, end), ROW)
            rows["sequences"] = 1 if sequence_counts is None else sequence_counts.read(start, end)
            yield rows

    @functools.cached_property
    def indexed_sequences(self) -> DiskArray | None:
        if not self.index.pairs or self.index.is_retrieval:
            return None
        return self.index.sequence_lengths()

    @property
    def sequence_lengths(self) -> DiskArray:
        """The lengths of the sequences. Without an index that says otherwise, each document is one."""
        if self.indexed_sequences is not None:
            return self.indexed_sequences
        return DiskArray("<i4", [len(self.table)], lambda _, start, stop: self.table.read(start, stop)["length"])

    @functools.cached_property
    def starts(self) -> DocumentStarts:
        return DocumentStarts(self.rows(), len(self.tokens), self.table)

    @functools.cached_property
    def _sequence_counts(self) -> DiskArray | None:
        if self.indexed_sequences is None:
            return None
        counts = self.index.sequence_counts()
        if len(counts) != len(self.table):
            raise UserError(f"{self.path}.idx and its document table disagree on the number of documents.")
        return counts

    def _markers_of(self, number: int) -> MarkerIds:
        source = self.table.read(number, number + 1)["source"][0]
        if self.info.markers is None or self.is_chat[source]:
            return super()._markers_of(number)
        return self.info.markers
