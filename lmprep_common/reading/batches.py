"""What the readers of all formats share: their options, and the batch of whole records that each of them gives."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from lmprep_common.reading.files import InputFile
from lmprep_common.storage.manifest import StoredReading

# A batch's texts, all as strings or all as valid UTF-8.
RawTexts = list[str] | list[bytes]


class BadRecord(NamedTuple):
    """Stands where a record could not be read. It is counted under its reason."""

    reason: str
    detail: str = ""
    hint: str = ""  # a key that may help, for a job to print after the detail


@dataclass(frozen=True)
class ReadOptions:
    """How files are cut into batches, and which text a record gives."""

    max_record_bytes: int
    batch_bytes: int
    skip_bad: bool = False
    keys: tuple[str, ...] = ("text",)
    join_lists: bool = True  # False makes a list of strings a bad record
    strip_lines: bool = False
    record_keys: tuple[str, ...] = ()  # if there are any, a document's text is the JSON of these fields
    rows_as_lists: bool = False  # every row of a CSV file, the first too, is a list of its cells
    verbatim_members: bool = False  # an archive's text files keep their BOM and CRs, as older outputs read them

    @classmethod
    def from_stored(cls, stored: StoredReading, batch_bytes: int = 2 << 20) -> "ReadOptions":
        """The options with which to read a finished job's input again. `stored` is its `Recipe.reading`."""
        return cls(batch_bytes=batch_bytes, skip_bad=True, **stored)

    def stored(self) -> StoredReading:
        """The options that decide which documents a file holds, for the manifest's `Recipe.reading`."""
        stored = StoredReading(
            max_record_bytes=self.max_record_bytes,
            keys=self.keys,
            join_lists=self.join_lists,
            strip_lines=self.strip_lines,
        )
        if self.record_keys:
            stored["record_keys"] = self.record_keys
        return stored

    @property
    def wanted_keys(self) -> tuple[str, ...]:
        """The fields from which the texts are made."""
        return self.record_keys or self.keys

    @property
    def too_large(self) -> BadRecord:
        return BadRecord("record too large", f"over max_record_bytes={self.max_record_bytes}")


@dataclass(kw_only=True)
class BatchRecords:
    """A batch's records. In a table a line is a row, and in an archive or a JSON array it is a member or an element."""

    # Each with its line, counted from 1 within the batch: a str for plain text, a Mapping, or a BadRecord.
    records: list[tuple[int, Any]]
    line_count: int
    member_names: Sequence[str] = ()  # by line, if the records are an archive's members

    @classmethod
    def one_a_line(cls, values: Sequence[Any], member_names: Sequence[str] = ()) -> "BatchRecords":
        return cls(records=list(enumerate(values, 1)), line_count=len(values), member_names=member_names)


@dataclass(kw_only=True)
class AllTexts:
    """The texts of a batch in which every line is a document."""

    texts: RawTexts
    hashed: RawTexts  # what each text's hash is taken from
    text_bytes: int | None = None  # None if it is the size of `hashed`
    has_fields: bool = True


@dataclass(kw_only=True)
class Batch(ABC):
    """Whole records, the unit of work and of resuming. It may be pickled, and then parsed by another process."""

    unit: ClassVar[str] = "line"  # what a message calls one of its lines
    is_stripped_for_hash: ClassVar[bool] = False  # and also for the steps, under `strip_lines`
    is_shard: ClassVar[bool] = False  # all of a packed archive that lay inside another
    is_csv: ClassVar[bool] = False

    lines_before: int | None = 0  # None for a range of a plain file, which is read without counting up to it
    lines_in_segment: int = 0  # before this batch, where `lines_before` is None
    is_range: bool = False  # of the bytes of a plain file
    member: str = ""  # the file inside an archive that it is from
    stored_bytes: int = 0  # how much of the input file this batch accounts for
    # `read_segment` sets these.
    file: InputFile = field(init=False)
    segment: int = field(init=False)
    last: bool = field(init=False, default=False)  # of its segment

    @property
    @abstractmethod
    def size(self) -> int:
        """Its bytes in memory."""

    @abstractmethod
    def parse(self, options: ReadOptions) -> BatchRecords:
        """The careful path, which alone knows what a bad record is."""

    def all_texts(self, key: str, options: ReadOptions, as_utf8: bool) -> AllTexts | None:
        """A fast path to the texts at `key`. At any surprise it gives None, and `parse` is used."""
        return None

    def all_values(self, names: tuple[str, ...]) -> list[list[Any]] | None:
        """A fast path to a column for each name, for a batch that gave `all_texts`. It too may give None."""
        return None


def decode(data: bytes) -> str | BadRecord:
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start)
        where = f"on line {line + 1} of the document" if line else f"at offset {error.start}"
        return BadRecord("invalid UTF-8", f"byte 0x{data[error.start]:02x} {where}; save the file as UTF-8")


def decode_record(data: bytes, options: ReadOptions) -> str | BadRecord:
    """The text of a record, unless it is too large."""
    if len(data) > options.max_record_bytes:
        return options.too_large
    return decode(data)
