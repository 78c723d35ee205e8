"""Finished token files, opened. What differs between ours and other tools' is in own.py and foreign.py."""

import functools
import operator
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from lmprep_common import UserError
from lmprep_common.formats.format import Format
from lmprep_common.storage.corpus import constant
from lmprep_common.storage.disk_array import DiskArray, concatenate
from lmprep_common.storage.manifest import MarkerIds, TokenizerFacts
from lmprep_common.text.tokenizer import Tokenizer
from lmprep_common.tokens.document_set import DocumentSet
from lmprep_common.tokens.given_tokenizer import GivenTokenizer
from lmprep_common.tokens.index import MegatronIndex
from lmprep_common.tokens.packed import PackedRows
from lmprep_common.tokens.starts import DocumentStarts


class TokenSet(DocumentSet):
    """Files that are read as one run of tokens. A job writes a set for each JSON key; an export, one for each split.

    `len()` is the number of documents, `[i]` gives a document's ids with its markers, and `text(i)` its text.
    """

    format: type[Format]

    def __init__(self, format: type[Format], files: list[Path], dtype: str | None, given: GivenTokenizer) -> None:
        self.format = format
        self.files = files
        self._dtype = dtype  # for files that do not state theirs
        self._given = given

    def __repr__(self) -> str:
        return f"<Tokens at {self.path}>"

    # What the files are

    @property
    def whole(self) -> "TokenSet":
        """The set that these files were taken from. Unless only some of a set's files were named, it is this one."""
        return self

    @functools.cached_property
    def token_files(self) -> list[Path]:
        return self.format.token_files(self.files)

    @property
    @abstractmethod
    def mask_files(self) -> list[Path]:
        """The files that hold the loss mask, in the order of `token_files`."""

    @functools.cached_property
    def index(self) -> MegatronIndex:
        """The .idx files. For the other formats it is empty."""
        bulk = set(self.token_files)
        return MegatronIndex([path for path in self.files if path not in bulk], self.format.read_pairs(self.files))

    @property
    def packed_rows(self) -> PackedRows | None:
        """The tables that lead from rows to documents, if the set is packed."""
        return None

    @functools.cached_property
    def is_chat(self) -> np.ndarray:
        """Whether each source holds conversations. They have no markers, whatever the plain text beside them has."""
        flags = [source.recipe is not None and bool(self.recipes[source.recipe].chat) for source in self.info.sources]
        return np.array(flags)

    # The tokens

    @functools.cached_property
    def pieces(self) -> list[DiskArray]:
        """The tokens of each of `token_files`, as they are stored."""
        self.require_intact(self.files)
        return self._read_pieces()

    @functools.cached_property
    def stored_tokens(self) -> DiskArray:
        """The tokens as they lie in the files, which for a packed set is row after row."""
        return concatenate(self.pieces)

    @property
    def has_mask(self) -> bool:
        return bool(self.mask_files)

    @functools.cached_property
    def stored_mask(self) -> DiskArray:
        """A byte for each of `stored_tokens`: 1 where the loss falls. Plain text is trained on throughout."""
        token_count = len(self.stored_tokens)
        if not self.has_mask:
            return constant(1, token_count)
        for path in self.mask_files:
            if not path.exists():
                raise UserError(f"The output is damaged: {path} is missing.")
        mask = concatenate([self.format.read_mask(path) for path in self.mask_files])
        if len(mask) != token_count:
            raise UserError(f"The output is damaged: {self.mask_files[0]} does not match its tokens.")
        return mask

    @functools.cached_property
    def tokens(self) -> DiskArray:
        """Whole documents end to end, also where they are stored in packed rows."""
        if self.has_mask:
            self.stored_mask  # noqa: B018  # tokens whose mask is damaged are refused too
        return self._in_document_order(self.stored_tokens)

    @functools.cached_property
    def loss_mask(self) -> DiskArray:
        """A byte for each of `tokens`: 1 where the loss falls."""
        if not self.has_mask:
            return constant(1, len(self.tokens))
        return self._in_document_order(self.stored_mask)

    def with_eos_last(self, values: DiskArray) -> DiskArray:
        """`tokens`, `loss_mask` or a view of either, in the order in which each document ends in its EOS.

        Some formats store the EOS first. All documents have the same one, so the very first can move to the end.
        """
        if not self.format.starts_with_separator:
            return values
        return concatenate([values.part(1, len(values)), values.part(0, 1)])

    @property
    def markers_with_eos_last(self) -> MarkerIds | None:
        """The markers that the documents have after `with_eos_last`, if they are known."""
        markers = self.info.markers
        if markers is None or not self.format.starts_with_separator:
            return markers
        return MarkerIds(before=markers.before[1:], after=markers.after + markers.before[:1])

    def _read_pieces(self) -> list[DiskArray]:
        if self.index.pairs:
            return [pair.tokens for pair in self.index.pairs]
        return [self.format.read(path, self._dtype) for path in self.files]

    def _in_document_order(self, stored: DiskArray) -> DiskArray:
        return stored

    # The tokenizer

    @functools.cached_property
    def tokenizer(self) -> Tokenizer | None:
        """The tokenizer that the output carries, or else the one that the user named."""
        return self.open_tokenizer()

    def open_tokenizer(self, special_tokens: str | None = None) -> Tokenizer | None:
        if not self.format.is_text and self._given.is_named:
            return self._given.tokenizer
        return None

    @property
    def tokenizer_facts(self) -> TokenizerFacts | None:
        if self.tokenizer is None:
            return None
        return self._given.facts

    @property
    def saved_tokenizer(self) -> bytes:
        """The content of the tokenizer's file. It is empty if the tokenizer is not known."""
        if self.tokenizer is None:
            return b""
        return self.tokenizer.saved

    def require_given_tokenizer_fits(self) -> None:  # files that carry none take any
        """Refuses `tokenizer.*` keys that contradict what the files say of themselves."""

    @functools.cached_property
    def chosen_eos_id(self) -> int | None:
        """The id that the key tokenizer.eos_id or tokenizer.eos_token gives, if either is set."""
        keys = self._given.eos_keys
        if keys.eos_id is None and keys.eos_token is None:
            return None
        if self.tokenizer:
            return self.tokenizer.chosen_eos_id()
        if keys.eos_id is None:
            raise UserError(
                f"{self.path} does not name its tokenizer, so tokenizer.eos_token={keys.eos_token} has no id. "
                "Give tokenizer=NAME too, or tokenizer.eos_id."
            )
        return keys.eos_id

    @property
    def eos_id(self) -> int | None:
        """The id between documents: as the markers say, or else the user, or else the tokenizer."""
        markers = self.markers_with_eos_last
        if markers is not None and markers.after:
            return markers.after[-1]
        if self.chosen_eos_id is not None:
            return self.chosen_eos_id
        if self.tokenizer_facts is not None:
            return self.tokenizer_facts.eos_id
        return None

    def decode(self, ids: Sequence[int]) -> str:
        """The text of these ids or, without a tokenizer, their numbers."""
        if self.format.is_text:
            return bytes(ids).decode(errors="replace")
        if self.tokenizer is None:
            return "".join(f" {token}" for token in ids)
        return self.tokenizer.decode(ids)

    # The documents

    @property
    def table(self) -> DiskArray | None:
        """The document table, if there is one: a TABLE_ROW for each document."""
        return None

    @property
    def lists_documents(self) -> bool:
        """Whether a table or an index says where the documents are, so that no token need be read to find them."""
        return bool(self.info.table or self.index.pairs)

    @property
    def has_boundaries(self) -> bool:
        """Whether the documents can be found at all. If not, `rows` and `len()` refuse."""
        return self.lists_documents or self.eos_id is not None

    @property
    @abstractmethod
    def indexed_sequences(self) -> DiskArray | None:
        """The lengths of the sequences, if an index says which of them make up each document."""

    @property
    @abstractmethod
    def starts(self) -> DocumentStarts:
        """Random access to where each document lies in `tokens`. Its first use goes through `rows` once."""

    def __getitem__(self, number: int) -> np.ndarray:
        start, stop = self.starts.span_of(self._from_zero(number))
        return self.tokens.read(start, stop)

    def text(self, number: int) -> str:
        """A document, decoded without its markers."""
        ids = self[number].tolist()
        markers = self._markers_of(self._from_zero(number))
        return self.decode(ids[len(markers.before) : len(ids) - len(markers.after)])

    def mask(self, number: int) -> np.ndarray | None:
        """For each of a document's ids, whether the loss falls on it. None if the output has no mask."""
        if not self.has_mask:
            return None
        start, stop = self.starts.span_of(self._from_zero(number))
        return self.loss_mask.read(start, stop).astype(bool)

    def _markers_of(self, number: int) -> MarkerIds:
        return MarkerIds(before=[], after=[])

    def _from_zero(self, number: int) -> int:
        """A document's number, which may have counted from the end."""
        number = operator.index(number)
        count = len(self)
        if not -count <= number < count:
            raise IndexError(f"There is no document {number} among {count:,}.")
        return number % count
