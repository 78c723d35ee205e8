"""What the steps make of one batch: the data to store, a row for each document, and the account of all the others.

Lines count from 1 within the batch. `BatchMeta` is stored as JSON, so it holds plain data only.
"""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from lmprep_common import UserError
from lmprep_common.reading.batches import RawTexts
from lmprep_common.reading.digest import BatchDigest
from lmprep_common.reading.docs import BadLine, Docs
from lmprep_common.steps.absent_fields import FieldUse, field_use_of
from lmprep_common.storage.manifest import Counts


@dataclass(kw_only=True)
class DocumentRows:
    """A value for each document that is kept."""

    lengths: np.ndarray  # in tokens or, where there are none, in the bytes of its text
    hashes: np.ndarray
    lines: np.ndarray
    sequences: np.ndarray | None = None  # None if each document is one sequence
    sequence_lengths: np.ndarray | None = None  # a value for each of those sequences


@dataclass(kw_only=True)
class KeyData:
    """What is stored of the documents of one JSON key."""

    values: np.ndarray  # their ids, or the bytes that a job without tokens makes of them
    mask: np.ndarray | None  # a byte for each value
    rows: DocumentRows

    @property
    def arrays(self) -> list[np.ndarray]:
        """The arrays to store, in the order of `LedgerShape`."""
        if self.mask is None:
            return [self.values]
        return [self.values, self.mask]


class DroppedLines(NamedTuple):
    """The documents that were dropped for one reason."""

    reason: str
    lines: list[int]
    details: list[str] | None  # if there are any, one for each line


class BadRecordNote(NamedTuple):
    """A record that on_bad_record=skip left out."""

    line: int
    reason: str
    detail: str
    member: str  # its name, if the record is a member of an archive


@dataclass(kw_only=True)
class KeyCounts:
    """What became of the documents of one JSON key."""

    counts: Counts
    digest: BatchDigest
    drops: list[DroppedLines]
    fields: FieldUse


@dataclass(kw_only=True)
class BatchMeta:
    """All that is kept of a batch but its data and rows."""

    member: str  # the file inside an archive that the batch is from
    lines_before: int | None
    keys: list[KeyCounts] = field(default_factory=list)
    bad: list[BadRecordNote] = field(default_factory=list)


@dataclass(kw_only=True)
class EncodedBatch:
    """One batch after all the steps."""

    keys: list[KeyData]
    meta: BatchMeta
    line_count: int
    sample: RawTexts  # a few of the texts, as the encoder got them

    def total(self, name: str) -> int:
        """Returns a field of `Counts`, summed over the keys."""
        return sum(getattr(key.counts, name) for key in self.meta.keys)


def tokens_of(docs: Docs, dtype: np.dtype, has_mask: bool) -> KeyData:
    """Returns the tokens of documents that have been through all steps, having checked what a script may spoil."""
    if docs.ids is None or docs.lengths is None or len(docs.lengths) != len(docs):
        raise UserError("After the script's steps, docs.lengths does not match the documents.")
    if docs.lengths.sum() != len(docs.ids):
        raise UserError("After the script's steps, docs.lengths does not match docs.ids.")
    if (docs.mask is not None) != has_mask or (docs.mask is not None and len(docs.mask) != len(docs.ids)):
        raise UserError("docs.mask needs a value for each id, and an encoding step that says has_mask.")

    rows = DocumentRows(lengths=docs.lengths, hashes=docs.hashes, lines=docs.lines)
    if docs.sequences is not None and (docs.sequences != 1).any():
        rows.sequences = docs.sequences
        rows.sequence_lengths = docs.sequence_lengths
    mask = None if docs.mask is None else docs.mask.astype(np.uint8, copy=False)
    return KeyData(values=_in_dtype(docs.ids, dtype), mask=mask, rows=rows)


def _in_dtype(ids: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if len(ids) and not np.can_cast(ids.dtype, dtype):
        has_negative = ids.dtype.kind != "u" and ids.min() < 0
        if has_negative or ids.max() > np.iinfo(dtype).max:
            raise UserError(f"The script gave ids from {ids.min()} to {ids.max()}, which {dtype} cannot hold.")
    if ids.dtype.kind in "iu" and ids.dtype.itemsize == dtype.itemsize:
        return ids.view(dtype)  # the same bytes, without a copy
    return ids.astype(dtype)


def bad_lines_of(docs: Docs) -> list[BadLine]:
    """Returns the records that could not be read, and those that a step rejected."""
    bad = list(docs.as_read.bad)
    for drop in docs.dropped:
        if drop.is_bad:
            lines = docs.as_read.lines[drop.numbers].tolist()
            for line, detail in zip(lines, drop.details or (), strict=True):
                bad.append(BadLine(line, drop.reason, detail))
    return bad


def counts_of(docs: Docs, bad: list[BadLine]) -> KeyCounts:
    """Returns the account of documents that have been through all steps."""
    if len(docs) + sum(len(drop.numbers) for drop in docs.dropped) != len(docs.as_read.lines):
        raise UserError("A step of the script lost documents without docs.drop().")
    drops = []
    for drop in docs.dropped:
        if not drop.is_bad:
            lines = docs.as_read.lines[drop.numbers].tolist()
            drops.append(DroppedLines(drop.reason, lines, list(drop.details) if drop.details else None))
    for record in bad:
        drops.append(DroppedLines(record.reason, [record.line], None))
    dropped: Counter[str] = Counter()
    for same_reason in drops:
        dropped[same_reason.reason] += len(same_reason.lines)

    counts = replace(
        docs.totals,
        read=docs.as_read.record_count,
        written=len(docs),
        dropped=dict(dropped),
        text_bytes=int(docs.as_read.text_bytes),
        bad_records=len(bad),
        surrogates_replaced=docs.as_read.surrogates_replaced,
    )
    if docs.ids is not None:
        counts.tokens = len(docs.ids)
        counts.sequences = len(docs) if docs.sequence_lengths is None else len(docs.sequence_lengths)
    counts.noted = {name: int(count) for name, count in docs.counts.items() if count}
    return KeyCounts(counts=counts, digest=docs.as_read.digest(), drops=drops, fields=field_use_of(docs))
