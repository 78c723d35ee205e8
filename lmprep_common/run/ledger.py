"""Finished batches on disk: the ledgers that list them, and the reading of them.

Tokens lie in part files, and each batch's rows and counts in a notes file. Each run of a rank has a ledger, and
enters a batch there, with checksums taken from memory, once its bytes are synced. No byte has two writers, so no
lock is needed, and a batch done twice does no harm.
"""

import functools
import json
import secrets
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from lmprep_common.run.claims import fresh_listing
from lmprep_common.steps.pipeline import BatchResult, Encoded, Notes
from lmprep_common.storage.disk_array import DiskArray, RawFile
from lmprep_common.storage.files import CorruptDataError, Writer, checksum_of, crc32

_NONE = np.empty(0, np.uint32)


def entry_type(keys: int, arrays: int) -> np.dtype:
    """`arrays` counts those of all keys. Each has a part file of its own, so that it can stay there."""
    which = [("input", "<u4"), ("segment", "<i8"), ("batch", "<i4"), ("last", "?")]
    counts = [("lines", "<u4"), ("stored_bytes", "<i8"), ("documents", "<u4", (keys,)), ("sequences", "<u4", (keys,))]
    tokens = [("part", "<u8"), ("is_home", "?"), *((name, "<i8", (arrays,)) for name in ("offsets", "sizes", "crcs"))]
    notes = [("notes", "<u8"), ("notes_offset", "<i8"), ("notes_size", "<i8"), ("notes_crc", "<u4")]
    return np.dtype([*which, *counts, *tokens, *notes, ("crc", "<u4")])


def notes_bytes(result: BatchResult) -> bytes:
    """How many values each column has, the columns, and JSON. A column that says nothing is left empty."""
    columns = []
    for stream in result.streams:
        is_counting = not len(stream.lines) or stream.lines[-1] == len(stream.lines)
        columns += [stream.hashes.view(np.uint32), stream.lengths, _NONE if is_counting else stream.lines]
        columns += [_NONE if values is None else values for values in (stream.sequences, stream.sequence_lengths)]
    numbers = np.concatenate([list(map(len, columns)), *columns], dtype="<u4", casting="unsafe")
    return numbers.tobytes() + json.dumps(result.notes, default=vars).encode()


class Parts:
    """`shape` is the number of keys and of arrays. Batches depend on `batch_bytes`, so each ledger names all three."""

    def __init__(self, folder: Path, shape: tuple[int, int], batch_bytes: int) -> None:
        self.folder, self._keys, self.entry_type = folder, shape[0], entry_type(*shape)
        self._kind = f"{shape[0]}-{shape[1]}-{batch_bytes}.ledger"
        self._run, self._ledger_size = secrets.token_hex(8), 0
        self._file = functools.cache(RawFile)

    @classmethod
    def of_any_job(cls, folder: Path, batch_bytes: int) -> np.ndarray:
        """The entries there, for one who does not know the job's shape."""
        ledger = next(folder.glob(f"*-{batch_bytes}.ledger"), None)
        keys, arrays, _ = map(int, ledger.suffixes[-2][1:].split("-")) if ledger else (1, 1, 0)
        parts = cls(folder, (keys, arrays), batch_bytes)
        return parts.committed(parts.ledgers()) if ledger else np.empty(0, parts.entry_type)

    def path(self, part: int, array: int) -> Path:
        return self.folder / f"{part:016x}.{array}.part"

    def notes_path(self, part: int) -> Path:
        return self.folder / f"{part:016x}.notes"

    def commit(self, entries: list[tuple[Any, ...]], owner: str) -> None:
        """`owner` is the world size and rank."""
        records = np.array(entries, self.entry_type)
        records["crc"] = _checksums(records)
        with Writer() as writer:
            writer.write(self.folder / f"{owner}.{self._run}.{self._kind}", self._ledger_size, records)
        self._ledger_size += records.nbytes

    def ledgers(self) -> list[str]:
        """Each name starts with its owner."""
        return [name for name in fresh_listing(self.folder) if name.endswith(f".{self._kind}")]

    def committed(self, ledgers: Iterable[str], verify_all: bool = False) -> np.ndarray:
        """The entries whose files are still there, in input order, each batch once. If careful, all is read."""
        found = []
        for name in sorted(ledgers):
            data = (self.folder / name).read_bytes()
            records = np.frombuffer(data, self.entry_type, len(data) // self.entry_type.itemsize)
            found.append(records[records["crc"] == _checksums(records)])
        # Where two runs did the same, the longer one's batches are taken, so that its homes stay whole.
        entries = np.concatenate([np.empty(0, self.entry_type), *sorted(found, key=len, reverse=True)])
        del found
        names = set(fresh_listing(self.folder))
        there = [notes for notes in np.unique(entries["notes"]) if self.notes_path(notes).name in names]
        is_there = np.isin(entries["notes"], there)
        for array in range(entries["sizes"].shape[1]):
            there = [part for part in np.unique(entries["part"]) if self.path(part, array).name in names]
            is_there &= np.isin(entries["part"], there) | (entries["sizes"][:, array] == 0)
        usable = np.flatnonzero(is_there)
        if verify_all and len(usable):
            usable = usable[[self._is_intact(entries[number]) for number in usable]]
        keys = entries["segment"][usable] << 31 | entries["batch"][usable]
        return entries[usable[np.unique(keys, return_index=True)[1]]]

    def notes(self, entry: Any) -> Notes:
        data, columns = self._notes(entry)
        return msgspec.convert(json.loads(data[4 * (len(columns) + sum(map(len, columns))) :].tobytes()), Notes)

    def encoded(self, entry: Any, key: int) -> Encoded:
        """Without its tokens."""
        hashes, lengths, lines, sequences, sequence_lengths = self._notes(entry)[1][5 * key : 5 * key + 5]
        lines = lines if len(lines) else np.arange(1, len(lengths) + 1)
        split = (sequences, sequence_lengths) if len(sequences) else (None, None)
        return Encoded([], lengths, hashes.view(np.uint64), lines, *split)

    def array(self, entries: np.ndarray, array: int, dtype: np.dtype) -> DiskArray:
        """One of the batches' arrays, joined across `entries`."""
        parts, offsets = entries["part"], entries["offsets"][:, array]
        file = functools.cache(lambda part: self._file(self.path(part, array)))

        def read(piece: int, start: int, stop: int) -> np.ndarray:
            return file(int(parts[piece])).read(dtype, int(offsets[piece]) + start * dtype.itemsize, stop - start)

        return DiskArray(dtype, entries["sizes"][:, array] // dtype.itemsize, read)

    def _notes(self, entry: Any) -> tuple[np.ndarray, list[np.ndarray]]:
        path = self.notes_path(entry["notes"])
        data = self._file(path).read(np.dtype("u1"), int(entry["notes_offset"]), int(entry["notes_size"]))
        if crc32(data.data) != entry["notes_crc"]:
            raise CorruptDataError(f"{path} does not match its checksum.")
        numbers, count = data[: len(data) // 4 * 4].view("<u4"), 5 * self._keys
        return data, np.split(numbers[count:], np.cumsum(numbers[:count]))[:count]

    def _is_intact(self, entry: Any) -> bool:
        ranges: list[Any] = [
            (self.notes_path(entry["notes"]), *(entry[f"notes_{name}"] for name in ("offset", "size", "crc")))
        ]
        columns = zip(entry["offsets"], entry["sizes"], entry["crcs"], strict=True)
        ranges += [(self.path(entry["part"], array), *extent) for array, extent in enumerate(columns)]
        return all(checksum_of(path, int(offset), int(size)) == crc for path, offset, size, crc in ranges if size)


def complete_segments(entries: np.ndarray, segment_count: int) -> np.ndarray:
    """For each segment, whether its last batch and all before it are among `entries`."""
    needed = np.full(segment_count, -1)
    last = entries[entries["last"]]
    needed[last["segment"]] = last["batch"] + 1
    return np.bincount(entries["segment"], minlength=segment_count) == needed


def _checksums(records: np.ndarray) -> np.ndarray:
    rows = records.view(np.uint8).reshape(len(records), records.itemsize)
    return np.array([crc32(row[:-4].data, 1) for row in rows], np.uint32)
