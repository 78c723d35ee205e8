"""Finished batches on disk: the ledgers that list them, and the reading of them.

A batch's data, as a rule tokens, lies in *part* files, and its rows and counts in a *notes* file. Each run of a rank
has a *ledger*, and enters a batch there, with checksums taken from memory, once its bytes are synced. No byte has two
writers, so no lock is needed, and a batch that is done twice does no harm.
"""

import functools
import json
import secrets
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import msgspec
import numpy as np

from lmprep_common.run.work_folder import fresh_listing
from lmprep_common.steps.encoded_batch import BatchMeta, DocumentRows, EncodedBatch
from lmprep_common.storage.disk_array import DiskArray, RawFile
from lmprep_common.storage.files import CorruptDataError, Writer, checksum_of, crc32

_WORD = np.dtype("<u4")  # the columns in a notes file are stored as these
_EMPTY = np.empty(0, _WORD)

Value = TypeVar("Value")


class Entry(NamedTuple):
    """One batch in a ledger. A ledger is an array whose columns have these names, in this order."""

    input: int
    segment: int  # counted across the job
    batch: int  # counted within the segment
    last: bool  # of its segment
    lines: int
    stored_bytes: int  # how much of the input file it accounts for
    # A range of the input file, with its checksum. Those of a file's batches lie end to end.
    input_offset: int
    input_size: int
    input_crc: int
    # These have a value for each key.
    documents: Sequence[int]
    sequences: Sequence[int]
    # These have a value for each array. A key has an array of values, and perhaps a second one for its mask.
    sizes: Sequence[int]
    crcs: Sequence[int]
    notes_size: int
    notes_crc: int
    # The rest is known once the batch is written.
    part: int = 0
    is_in_place: bool = False
    offsets: Sequence[int] = ()
    notes: int = 0
    notes_offset: int = 0
    crc: int = 0  # of the entry itself; it must come last


class LedgerShape(NamedTuple):
    """What two runs must have in common to share batches. Each ledger's name states it.

    A job's arrays are numbered here alone: the ids of each key, each followed by its mask if there is one.
    """

    keys: int
    arrays: int  # of all keys together
    batch_bytes: int

    @classmethod
    def of(cls, keys: int, has_mask: bool, batch_bytes: int) -> "LedgerShape":
        return cls(keys, 2 * keys if has_mask else keys, batch_bytes)

    def ids_of(self, key: int) -> int:
        return key * self.arrays // self.keys

    def mask_of(self, key: int) -> int | None:
        return self.ids_of(key) + 1 if self.arrays > self.keys else None

    def in_order(self, of_keys: Iterable[tuple[Value, Value | None]]) -> list[Value]:
        """Returns a value for each array, from those for the ids and the mask of each key."""
        values = []
        for key, (of_ids, of_mask) in enumerate(of_keys):
            values.append(of_ids)
            if self.mask_of(key) is not None:
                assert of_mask is not None
                values.append(of_mask)
        return values

    def for_each_array(self, of_ids: Value, of_mask: Value) -> list[Value]:
        return self.in_order([(of_ids, of_mask)] * self.keys)

    @property
    def suffix(self) -> str:
        return f".{self.keys}-{self.arrays}-{self.batch_bytes}.ledger"

    @property
    def entry_type(self) -> np.dtype:
        types: dict[str, Any] = dict.fromkeys(Entry._fields, "<i8")
        types |= dict.fromkeys(["input", "batch", "lines", "input_crc", "notes_crc", "crc"], "<u4")
        types |= dict.fromkeys(["last", "is_in_place"], "?")
        types |= dict.fromkeys(["part", "notes"], "<u8")
        types |= dict.fromkeys(["documents", "sequences"], ("<u4", (self.keys,)))
        types |= dict.fromkeys(["offsets", "sizes", "crcs"], ("<i8", (self.arrays,)))
        return np.dtype(list(types.items()))


class _StoredRows(NamedTuple):
    """One key's columns in a notes file. A column that says nothing is left empty."""

    hashes: np.ndarray
    lengths: np.ndarray
    lines: np.ndarray
    sequences: np.ndarray
    sequence_lengths: np.ndarray


class _Notes(NamedTuple):
    rows: list[_StoredRows]  # for each key
    meta: np.ndarray  # bytes of JSON


def notes_bytes(batch: EncodedBatch) -> bytes:
    """Returns a batch's notes: how many values each column has, then the columns, and then its meta as JSON."""
    columns: list[np.ndarray] = []
    for key in batch.keys:
        rows = key.rows
        lines_just_count = not len(rows.lines) or rows.lines[-1] == len(rows.lines)
        columns += _StoredRows(
            hashes=rows.hashes.view(_WORD),
            lengths=rows.lengths,
            lines=_EMPTY if lines_just_count else rows.lines,
            sequences=_EMPTY if rows.sequences is None else rows.sequences,
            sequence_lengths=_EMPTY if rows.sequence_lengths is None else rows.sequence_lengths,
        )
    sizes = [len(column) for column in columns]
    words = np.concatenate([sizes, *columns], dtype=_WORD, casting="unsafe")
    return words.tobytes() + json.dumps(batch.meta, default=vars).encode()


class Parts:
    """The folder of a job's part files, notes files and ledgers."""

    def __init__(self, folder: Path, shape: LedgerShape) -> None:
        self.folder = folder
        self.entry_type = shape.entry_type
        self.shape = shape
        self._run = secrets.token_hex(8)
        self._ledger_size = 0
        self._file = functools.cache(RawFile)

    @classmethod
    def of_any_job(cls, folder: Path, batch_bytes: int) -> Self:
        """Opens the folder for a caller that does not know the job's keys and arrays."""
        for ledger in folder.glob(f"*-{batch_bytes}.ledger"):
            numbers = ledger.suffixes[-2].removeprefix(".").split("-")
            return cls(folder, LedgerShape(*map(int, numbers)))
        return cls(folder, LedgerShape(keys=1, arrays=1, batch_bytes=batch_bytes))

    def path(self, part: int, array: int) -> Path:
        """Each array has a part file of its own, so that it can stay there."""
        return self.folder / f"{part:016x}.{array}.part"

    def notes_path(self, notes: int) -> Path:
        return self.folder / f"{notes:016x}.notes"

    def commit(self, entries: list[Entry], owner: str) -> np.ndarray:
        """Appends to this run's ledger, whose name starts with `owner`. Returns the entries as they are stored."""
        records = np.array(entries, self.entry_type)
        records["crc"] = _checksums(records)
        with Writer() as writer:
            writer.write(self.folder / f"{owner}.{self._run}{self.shape.suffix}", self._ledger_size, records)
        self._ledger_size += records.nbytes
        return records

    def ledgers(self) -> list[str]:
        """Returns the names of the ledgers that this job can use."""
        return [name for name in fresh_listing(self.folder) if name.endswith(self.shape.suffix)]

    def committed(self, ledgers: Iterable[str], verify_all: bool = False) -> np.ndarray:
        """Returns the entries whose files are still there, in input order, and each batch once.

        With `verify_all`, their bytes are read too, and entries that fail their checksums are left out.
        """
        entries = self._read_ledgers(ledgers)
        usable = np.flatnonzero(self._files_exist(entries))
        if verify_all and len(usable):
            usable = usable[[self._is_intact(entries[number]) for number in usable]]
        places = entries["segment"][usable] << 32 | entries["batch"][usable]
        _, firsts = np.unique(places, return_index=True)
        return entries[usable[firsts]]

    def meta(self, entry: np.void) -> BatchMeta:
        return msgspec.convert(json.loads(self._notes(entry).meta.tobytes()), BatchMeta)

    def rows(self, entry: np.void, key: int) -> DocumentRows:
        stored = self._notes(entry).rows[key]
        is_split = bool(len(stored.sequences))
        return DocumentRows(
            lengths=stored.lengths,
            hashes=stored.hashes.view(np.uint64),
            lines=stored.lines if len(stored.lines) else np.arange(1, len(stored.lengths) + 1),
            sequences=stored.sequences if is_split else None,
            sequence_lengths=stored.sequence_lengths if is_split else None,
        )

    def array(self, entries: np.ndarray, array: int, dtype: np.dtype) -> DiskArray:
        """Returns one of the batches' arrays, joined across `entries`."""
        parts = entries["part"]
        offsets = entries["offsets"][:, array]
        file_of = functools.cache(lambda part: self._file(self.path(part, array)))

        def read(batch: int, start: int, stop: int) -> np.ndarray:
            return file_of(int(parts[batch])).read(dtype, int(offsets[batch]) + start * dtype.itemsize, stop - start)

        return DiskArray(dtype, entries["sizes"][:, array] // dtype.itemsize, read)

    def _read_ledgers(self, ledgers: Iterable[str]) -> np.ndarray:
        found = []
        for name in sorted(ledgers):
            data = (self.folder / name).read_bytes()
            records = np.frombuffer(data, self.entry_type, len(data) // self.entry_type.itemsize)
            found.append(records[records["crc"] == _checksums(records)])
        # Where two runs did the same, the longer one's batches are taken, so that its in-place files stay whole.
        found.sort(key=len, reverse=True)
        return np.concatenate([np.empty(0, self.entry_type), *found])

    def _files_exist(self, entries: np.ndarray) -> np.ndarray:
        names = set(fresh_listing(self.folder))
        exist = _for_each(entries["notes"], lambda notes: self.notes_path(notes).name in names)
        for array in range(self.shape.arrays):
            has_file = _for_each(entries["part"], lambda part: self.path(part, array).name in names)  # noqa: B023
            exist &= has_file | (entries["sizes"][:, array] == 0)
        return exist

    def _notes(self, entry: np.void) -> _Notes:
        path = self.notes_path(entry["notes"])
        data = self._file(path).read(np.dtype("u1"), int(entry["notes_offset"]), int(entry["notes_size"]))
        if crc32(data.data) != entry["notes_crc"]:
            raise CorruptDataError(f"{path} does not match its checksum.")
        words = data[: len(data) - len(data) % _WORD.itemsize].view(_WORD)
        width = len(_StoredRows._fields)
        position = width * self.shape.keys
        columns = []
        for size in words[:position].tolist():
            columns.append(words[position : position + size])
            position += size
        rows = [_StoredRows(*columns[first : first + width]) for first in range(0, len(columns), width)]
        return _Notes(rows, meta=data[position * _WORD.itemsize :])

    def _is_intact(self, record: np.void) -> bool:
        entry = Entry(*record.tolist())
        if checksum_of(self.notes_path(entry.notes), entry.notes_offset, entry.notes_size) != entry.notes_crc:
            return False
        for array in range(self.shape.arrays):
            size = int(entry.sizes[array])
            if size and checksum_of(self.path(entry.part, array), int(entry.offsets[array]), size) != entry.crcs[array]:
                return False
        return True


def complete_segments(entries: np.ndarray, segment_count: int) -> np.ndarray:
    """Returns for each segment whether its last batch and all before it are among `entries`."""
    needed = np.full(segment_count, -1)
    last = entries[entries["last"]]
    needed[last["segment"]] = last["batch"] + 1
    return np.bincount(entries["segment"], minlength=segment_count) == needed


def _for_each(numbers: np.ndarray, test: Callable[[int], bool]) -> np.ndarray:
    """Asks once for each distinct number."""
    return np.fromiter(map(functools.cache(test), numbers.tolist()), bool, len(numbers))


def _checksums(records: np.ndarray) -> np.ndarray:
    rows = records.view(np.uint8).reshape(len(records), records.itemsize)
    # Starting from 1 keeps a run of zeros, as a crash may leave, from passing for an entry.
    return np.array([crc32(row[: -_WORD.itemsize].data, 1) for row in rows], np.uint32)
