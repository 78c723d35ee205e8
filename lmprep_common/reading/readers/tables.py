"""The batch of Arrow rows that Parquet and Arrow files give. pyarrow is imported on use, for start-up time."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from lmprep_common.reading.batches import AllTexts, Batch, BatchRecords, ReadOptions
from lmprep_common.reading.readers.arrow_values import python_values

MOST_ROWS = 2048  # in one step, since long texts may follow short ones
_FIRST_ROWS = 16
_ROW_OVERHEAD = 16
_STRING_TYPES = ("string", "large_string", "string_view")

# It gives up to so many more rows as a `pyarrow.RecordBatch`, or None at the end.
NextRows = Callable[[int], Any]


class _Columns:
    """A batch's columns as Python values. Each is read and converted only when it is first asked for."""

    def __init__(self, batch: "TableBatch") -> None:
        self.names = batch.column_names()
        self._batch = batch
        self._values: dict[tuple[str, bool], list[Any]] = {}

    def values(self, name: str, is_padded: bool) -> list[Any]:
        if (name, is_padded) not in self._values:
            if self.names.count(name) != 1:
                raise KeyError(name)
            self._values[name, is_padded] = python_values(self._batch.array(name), is_padded)
        return self._values[name, is_padded]


class Row(Mapping[str, Any]):
    """One row of a table."""

    __slots__ = ("_columns", "_number")

    def __init__(self, columns: _Columns, number: int) -> None:
        self._columns = columns
        self._number = number

    def __getitem__(self, name: str) -> Any:
        return self._columns.values(name, True)[self._number]

    def __contains__(self, name: object) -> bool:
        return self._columns.names.count(name) == 1  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns.names)

    def __len__(self) -> int:
        return len(self._columns.names)

    def unpadded(self, name: str) -> Any:
        """Like `get`, but a struct lacks its null fields, which mostly stand for fields that only other rows have."""
        if name not in self:
            return None
        return self._columns.values(name, False)[self._number]


@dataclass(kw_only=True)
class TableBatch(Batch):
    """Each row is a record."""

    unit = "row"

    rows: Any  # a pyarrow.RecordBatch

    @property
    def size(self) -> int:
        return int(self.rows.nbytes)

    def parse(self, options: ReadOptions) -> BatchRecords:
        columns = _Columns(self)
        return BatchRecords.one_a_line([Row(columns, number) for number in range(len(self.rows))])

    def all_texts(self, key: str, options: ReadOptions, as_utf8: bool) -> AllTexts | None:
        if self.rows.schema.names.count(key) != 1:
            return None
        column = self.rows.column(key)
        if str(column.type) not in _STRING_TYPES or column.null_count:
            return None
        try:
            if as_utf8:
                column.validate(full=True)  # which checks the UTF-8
                column = column.cast("large_binary")
            texts = column.to_pylist()
        except ValueError:
            return None
        return AllTexts(texts=texts, hashed=texts)

    def all_values(self, names: tuple[str, ...]) -> list[list[Any]] | None:
        columns = []
        for name in names:
            if self.column_names().count(name) == 1:
                columns.append(python_values(self.array(name)))
            else:
                columns.append([None] * len(self.rows))
        return columns

    def column_names(self) -> list[str]:
        """The names of all the file's columns."""
        return list(self.rows.schema.names)

    def array(self, name: str) -> Any:
        """A column's Arrow array for these rows."""
        return self.rows.column(name)


def gather_rows(next_rows: NextRows, batch_bytes: int) -> Iterator[Any]:
    """Record batches of about `batch_bytes`.

    Each step is sized by the one before, since a file's stated sizes say little about dictionary-encoded text.
    """
    import pyarrow

    held = []
    size = 0
    count = _FIRST_ROWS
    while (rows := next_rows(count)) is not None:
        rows = _without_dictionaries(rows)
        held.append(rows)
        step_bytes = rows.nbytes + _ROW_OVERHEAD * len(rows)
        size += step_bytes
        quarter_batch = len(rows) * batch_bytes // (4 * step_bytes + 1)
        count = max(1, min(4 * count, MOST_ROWS, quarter_batch))
        if size >= batch_bytes:
            yield pyarrow.concat_batches(held)  # a copy, since a slice would be pickled with all of its parent
            held = []
            size = 0
    if held:
        yield pyarrow.concat_batches(held)


def _without_dictionaries(rows: Any) -> Any:
    import pyarrow

    for number, field in enumerate(rows.schema):
        if pyarrow.types.is_dictionary(field.type):
            rows = rows.set_column(number, field.name, rows.column(number).dictionary_decode())
    return rows
