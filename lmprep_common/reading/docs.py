"""One batch of documents, as it passes from step to step."""

import copy
from collections import ChainMap, Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, NamedTuple, cast

import numpy as np

from lmprep_common import UserError
from lmprep_common.reading.batches import Batch, RawTexts
from lmprep_common.reading.digest import BatchDigest, batch_digest
from lmprep_common.reading.fields import NO_FIELDS, Fields, column, names_near
from lmprep_common.storage.manifest import Counts


class Drop(NamedTuple):
    """Return this instead of a text to leave the document out. The manifest counts drops by reason."""

    reason: str


class Dropped(NamedTuple):
    """The documents that one call of `drop` or `reject` took out."""

    numbers: np.ndarray
    reason: str
    details: Sequence[str] | None
    is_bad: bool


class BadLine(NamedTuple):
    """A record that gave no document. Its line counts from 1 within the batch."""

    line: int
    reason: str
    detail: str


def _no_numbers() -> np.ndarray:
    return np.empty(0, np.uint64)


@dataclass(frozen=True, kw_only=True)
class AsRead:
    """What a batch held before any step saw it. The arrays hold a uint64 for each document, by its number."""

    batch: Batch | None = None  # None for documents that come from no file
    key: str = "text"  # that gave the texts
    lines: np.ndarray = field(default_factory=_no_numbers)  # counted from 1 within the batch
    hashes: np.ndarray = field(default_factory=_no_numbers)  # of the texts
    bad: Sequence[BadLine] = ()
    text_bytes: int = 0
    surrogates_replaced: int = 0

    @property
    def record_count(self) -> int:
        return len(self.lines) + len(self.bad)

    def digest(self) -> BatchDigest:
        """This batch's part of its file's `SourceDigest`."""
        return batch_digest(self.hashes, self.lines)


@dataclass
class Docs:
    """A step may change `texts` and drop documents. It may not add or reorder any."""

    # Built-in steps that can take UTF-8 use this in place of `texts`, which saves a fifth of a job's time.
    raw_texts: RawTexts
    numbers: np.ndarray  # of each document, in the batch as it was read
    records: Sequence[Fields]  # by those numbers
    as_read: AsRead = field(default_factory=AsRead)
    added_columns: dict[str, dict[int, Any]] = field(default_factory=dict)  # each holds its values by number
    # For each path that `column` was asked for, whether any record had a value there. Copies share it.
    columns_found: dict[str, bool] = field(default_factory=dict)
    # An encoder whose texts are not prose, but the JSON of conversations, sets these two.
    to_prose: Callable[[str], str] | None = None
    content_hashes: np.ndarray | None = None  # by number; they stand in for the hashes of the texts
    # If it is set, `fields` and `column` pass each record or value through it. A job that writes records sets it.
    guard: Callable[[Any], Any] | None = None
    dropped: tuple[Dropped, ...] = ()
    counts: Counter[str] = field(default_factory=Counter)  # a step's own are shown in the summary
    totals: Counts = field(default_factory=Counts)  # what the built-in steps count. Copies share it.
    # Once they are encoded:
    ids: np.ndarray | None = None  # of all documents, end to end
    lengths: np.ndarray | None = None  # how many of those each has
    mask: np.ndarray | None = None  # for each id, whether the loss falls on it
    sequences: np.ndarray | None = None  # how many each has, unless that is one for all
    sequence_lengths: np.ndarray | None = None

    @classmethod
    def of(cls, texts: Sequence[str]) -> "Docs":
        """Documents that come from no file, and so have no fields, lines or hashes."""
        return cls(list(texts), np.arange(len(texts)), [NO_FIELDS] * len(texts))

    def __len__(self) -> int:
        return len(self.numbers)

    @property
    def texts(self) -> list[str]:
        """Each document's text. A step may change this list, or replace it."""
        if len(self.raw_texts) and isinstance(self.raw_texts[0], bytes):
            self.raw_texts = list(map(bytes.decode, self.raw_texts))
        return cast(list[str], self.raw_texts)

    @texts.setter
    def texts(self, texts: Sequence[str]) -> None:
        self.raw_texts = texts if isinstance(texts, list) else list(texts)

    @property
    def fields(self) -> Sequence[Fields]:
        """Each document's whole record. It is not to be changed."""
        if self.guard:
            return list(map(self.guard, self._fields()))
        return self._fields()

    def _fields(self) -> Sequence[Fields]:
        if self.added_columns:
            return [self._with_added_columns(number) for number in self.numbers.tolist()]
        if len(self) == len(self.records):
            return self.records
        return [self.records[number] for number in self.numbers.tolist()]

    @property
    def fields_are_text(self) -> bool:
        """Whether all values are strings, as in CSV, where a number is its digits."""
        return self.as_read.batch is not None and self.as_read.batch.is_csv

    @property
    def lines(self) -> np.ndarray:
        """Each document's line, counted from 1 within the batch."""
        return self.as_read.lines[self.numbers]

    @property
    def hashes(self) -> np.ndarray:
        """The hash of each document's text as it was read, unless the encoder has hashed its content."""
        if self.content_hashes is not None:
            return self.content_hashes[self.numbers]
        return self.as_read.hashes[self.numbers]

    def column(self, path: str) -> list[Any]:
        """Each record's value at a name or dotted path, or None where it has none."""
        if path in self.added_columns or path.partition(".")[0] in self.added_columns:
            values = column(self._fields(), path)
            is_found = _has_value(values)
        else:
            values = column(self.records, path)
            is_found = _has_value(values)  # in a dropped record too, which shows that the name is spelled rightly
            if len(values) != len(self):
                values = [values[number] for number in self.numbers.tolist()]
        if len(self):
            self.columns_found[path] = is_found or self.columns_found.get(path, False)
        if self.guard:
            return list(map(self.guard, values))
        return values

    def set_column(self, name: str, values: Any) -> "Docs":
        """Adds a field to each record, or replaces it, and returns these documents. Later steps see it."""
        listed = values.tolist() if hasattr(values, "tolist") else values
        if isinstance(listed, str | bytes) or not hasattr(listed, "__iter__"):
            raise UserError(
                f"set_column({name!r}) needs a list with a value for each document, but got {values!r:.40}."
            )
        listed = [value.tolist() if hasattr(value, "tolist") else value for value in listed]
        if len(listed) != len(self):
            raise UserError(
                f"set_column({name!r}) needs a value for each of {len(self)} documents, but got {len(listed)}."
            )
        by_number = dict(zip(self.numbers.tolist(), listed, strict=True))
        self.added_columns = {**self.added_columns, name: by_number}  # a new dict, since copies share the old one
        return self

    def field_names(self, path: str = "") -> list[str]:
        """The fields of the first records, for a message. An object that `path` enters is given by its dotted names."""
        return list(dict.fromkeys([*names_near(self.records, path), *self.added_columns]))

    def prose(self) -> list[str]:
        """What each document says: its text, or the words of its conversation."""
        if self.to_prose is None:
            return self.texts
        return list(map(self.to_prose, self.texts))

    def drop(self, mask: Any, reason: str, details: Sequence[str] | None = None) -> "Docs":
        """The rest, without those for which `mask` is true. `details` has a note on each that goes."""
        return self._without(mask, reason, details, is_bad=False)

    def reject(self, mask: Any, reason: str, details: Sequence[str]) -> "Docs":
        """Like `drop`, but for bad records, which fail the job unless on_bad_record=skip."""
        return self._without(mask, reason, details, is_bad=True)

    def copy(self) -> "Docs":
        """A copy with a list of texts of its own. The arrays and the counts are shared."""
        same = copy.copy(self)
        same.raw_texts = self.raw_texts.copy()
        return same

    def only(self, kept: np.ndarray) -> "Docs":
        """A copy with the documents for which `kept` is true. The others are not counted as dropped."""
        some = copy.copy(self)
        some.raw_texts = cast(RawTexts, list(compress(self.raw_texts, kept.tolist())))
        some.numbers = self.numbers[kept]
        if self.ids is not None and self.lengths is not None:
            some.lengths = self.lengths[kept]
            if self.lengths[~kept].any():  # most that go are empty, and then the ids need no copy
                kept_ids = np.repeat(kept, self.lengths)
                some.ids = self.ids[kept_ids]
                if self.mask is not None:
                    some.mask = self.mask[kept_ids]
        if self.sequences is not None and self.sequence_lengths is not None:
            some.sequences = self.sequences[kept]
            some.sequence_lengths = self.sequence_lengths[np.repeat(kept, self.sequences)]
        return some

    def _with_added_columns(self, number: int) -> Fields:
        added = {name: values[number] for name, values in self.added_columns.items()}
        return ChainMap(added, cast(dict[str, Any], self.records[number]))

    def _without(self, mask: Any, reason: str, details: Sequence[str] | None, is_bad: bool) -> "Docs":
        if not hasattr(mask, "__len__"):
            mask = list(mask)
        gone = np.array(mask, bool)
        if gone.shape != (len(self),):
            raise UserError(f"drop() needs true or false for each of {len(self)} documents, but got {gone.size}.")
        if not gone.any():
            return self
        rest = self.only(~gone)
        dropped = Dropped(numbers=self.numbers[gone], reason=str(reason), details=details, is_bad=is_bad)
        rest.dropped = (*self.dropped, dropped)
        return rest


def _has_value(values: list[Any]) -> bool:
    return any(value is not None for value in values)
