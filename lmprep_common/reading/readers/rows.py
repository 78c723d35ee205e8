"""The batch of formats in which only the parser can tell where a record ends: CSV, TSV and WET."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

from lmprep_common.reading.batches import BadRecord, Batch, BatchRecords, ReadOptions

# None stands for a row that holds no document, such as a header, so that the rows after it keep their numbers.
ParsedRow = dict[str, str] | list[str] | BadRecord | None

_ROW_OVERHEAD = 16


@dataclass(kw_only=True)
class RowBatch(Batch):
    """Records that are parsed already."""

    rows: list[ParsedRow]
    weight: int  # the characters in them, and a little for each

    @classmethod
    def gather(cls, rows: Iterable[ParsedRow], options: ReadOptions) -> Iterator[Self]:
        held: list[ParsedRow] = []
        weight = 0
        rows_before = 0
        for row in rows:
            held.append(row)
            weight += _ROW_OVERHEAD
            if isinstance(row, dict):
                weight += sum(map(len, row.values()))
            elif isinstance(row, list):
                weight += sum(map(len, row))
            if weight >= options.batch_bytes:
                yield cls(rows=held, weight=weight, lines_before=rows_before)
                rows_before += len(held)
                held = []
                weight = 0
        if held:
            yield cls(rows=held, weight=weight, lines_before=rows_before)

    @property
    def size(self) -> int:
        return self.weight

    def parse(self, options: ReadOptions) -> BatchRecords:
        records = [(number, row) for number, row in enumerate(self.rows, 1) if row is not None]
        return BatchRecords(records=records, line_count=len(self.rows))
