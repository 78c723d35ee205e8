"""Finished token files, opened. What differs between ours and other tools' is in own.py and foreign.py."""

import functools
import operator
import random
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lmprep_common import UserError
from lmprep_common.formats.format import Format, Holds
from lmprep_common.storage.corpus import constant
from lmprep_common.storage.disk_array import DiskArray, concatenate
from lmprep_common.storage.manifest import Manifest, MarkerIds, Output, Recipe, TokenizerFacts, TokenSetInfo, Upstream
from lmprep_common.text.tokenizer import Tokenizer
from lmprep_common.tokens.given_tokenizer import GivenTokenizer
from lmprep_common.tokens.index import MegatronIndex
from lmprep_common.tokens.packed import PackedRows
from lmprep_common.tokens.starts import DocumentStarts

# What a source's `line` counts, where its format has no lines.
_UNITS = {
    "tar": "record",
    "zip": "record",
    "dat": "record",
    "wet": "record",
    "parquet": "row",
    "arrow": "row",
    "tokens": "document",
}


class Document(NamedTuple):
    """Where one document lies among the tokens, and where it came from."""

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


class TokenSet(ABC):
    """Files that are read as one run of tokens. A job writes a set for each JSON key; an export, one for each split.

    `len()` is the number of documents, `[i]` gives a document's ids with its markers, and `text(i)` its text.
    """

    manifest: Manifest | None  # None unless one describes exactly these files
    manifest_path: Path | None

    def __init__(self, format: type[Format], files: list[Path], dtype: str | None, given: GivenTokenizer) -> None:
        self.format = format
        self.files = files
        self._dtype = dtype  # for files that do not state theirs
        self._given = given

    def __bool__(self) -> bool:
        # Python would ask `len()`, which may have to read all the tokens.
        return True

    def __repr__(self) -> str:
        return f"<Tokens at {self.path}>"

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
        """The ways in which the sources' text became tokens. Each of `info.sources` gives the number of its own."""

    @property
    def lineage(self) -> list[Upstream]:
        """The jobs before the one that wrote these files, as far as they are known."""
        return self.manifest.lineage if self.manifest else []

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

    # Checks for those who copy the tokens

    @abstractmethod
    def bulk_checksums(self) -> dict[Path, Output]:
        """The recorded size and checksum of each file of tokens or masks, for whoever reads those files anyway."""

    @abstractmethod
    def problems_outside_bulk(self) -> list[str]:
        """The damage that can be found without reading tokens or masks, as clauses that each name a file."""

    # The tokens

    @functools.cached_property
    def pieces(self) -> list[DiskArray]:
        """The tokens of each of `token_files`, as they are stored."""
        self._require_intact(self.files)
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

    def refuse_records(self) -> None:
        """Raises a `UserError` for a filter job's output, whose stored bytes would pass for tokens or text."""
        if self.format.holds is Holds.RECORDS:
            raise UserError(f"{self.path} holds records, not tokens. Read its files, or give it to a preparing script.")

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

    @abstractmethod
    def _require_intact(self, files: list[Path]) -> None:
        """Refuses those of `files` that are missing, or that differ in size from what was recorded."""

    # The tokenizer

    @functools.cached_property
    def tokenizer(self) -> Tokenizer | None:
        """The tokenizer that the output carries, or else the one that the user named."""
        return self.open_tokenizer()

    def open_tokenizer(self, special_tokens: str | None = None) -> Tokenizer | None:
        if self.format.holds is Holds.TOKENS and self._given.is_named:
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

    def require_given_tokenizer_fits(self) -> None:  # noqa: B027  # files that carry none take any
        """Refuses `tokenizer.*` keys that contradict what the files say of themselves."""

    @property
    def eos_id(self) -> int | None:
        """The id between documents: as the markers say, or else the user, or else the tokenizer."""
        markers = self.markers_with_eos_last
        if markers is not None and markers.after:
            return markers.after[-1]
        if self._given.eos_id is not None:
            return self._given.eos_id
        if self.tokenizer_facts is not None:
            return self.tokenizer_facts.eos_id
        return None

    def decode(self, ids: Sequence[int]) -> str:
        """The text of these ids or, without a tokenizer, their numbers."""
        if self.format.holds is not Holds.TOKENS:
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

    @abstractmethod
    def rows(self) -> Iterator[np.ndarray]:
        """Blocks of ROW, a row for each document. For another tool's files, `line` counts documents and `hash` is 0."""

    @property
    @abstractmethod
    def indexed_sequences(self) -> DiskArray | None:
        """The lengths of the sequences, if an index says which of them make up each document."""

    @property
    @abstractmethod
    def starts(self) -> DocumentStarts:
        """Random access to where each document lies in `tokens`. Its first use goes through `rows` once."""

    @abstractmethod
    def __len__(self) -> int: ...

    def __getitem__(self, number: int) -> np.ndarray:
        self.refuse_records()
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
        unit = _UNITS.get(file.format.partition(":")[0], "line")
        return f"{file.path}, {unit} {line}"

    def _markers_of(self, number: int) -> MarkerIds:
        return MarkerIds(before=[], after=[])

    def _from_zero(self, number: int) -> int:
        """A document's number, which may have counted from the end."""
        number = operator.index(number)
        count = len(self)
        if not -count <= number < count:
            raise IndexError(f"There is no document {number} among {count:,}.")
        return number % count
