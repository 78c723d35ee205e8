"""Parquet for `datasets`: a row is a document, or a pack of them. pyarrow is imported on use, for start-up time.

Each column of a row group is one uncompressed page, which ends in its bare values. So a token can be read by its
offset, as in the other formats, and a shuffle of these files does not decode a row group for each document.
"""

import glob
import io
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lmprep_common import UserError
from lmprep_common.formats.format import Format, folder_of, rows_by_slice
from lmprep_common.storage.corpus import Corpus, Written
from lmprep_common.storage.disk_array import DiskArray, OutputFile, from_file, read_ahead

_IGNORED = -100  # the label that PyTorch's loss skips
_GROUP_TOKENS, _GROUP_ROWS = 1 << 20, 1 << 14  # pyarrow starts another page after 20,000 rows


@dataclass
class Parquet(Format):
    """`{prefix}_00000.parquet` and so on: `input_ids`; with a mask, `labels`; when packed, `seq_lengths`."""

    prefix: str = "corpus"
    token_per_file: float = 1e8

    name = "parquet"
    holds_rows = "ragged"
    mask_bytes = 4
    separator = "optional"

    def dtype(self, vocab_size: int, max_id: int) -> np.dtype:
        return np.dtype("<i4")

    def patterns(self, key: str) -> list[str]:
        return [f"{glob.escape(self.prefix)}_{'[0-9]' * 5}*.parquet"]

    def write(self, corpus: Corpus) -> Written:
        tokens, mask = read_ahead(corpus.tokens), None if corpus.mask is None else read_ahead(corpus.mask)

        def groups(blocks: Iterator[np.ndarray]) -> Iterator[dict[str, tuple[np.ndarray, np.ndarray]]]:
            for block in blocks:
                full = np.flatnonzero(np.diff(block["start"] // _GROUP_TOKENS)) + 1
                for rows in np.split(block, np.union1d(full, np.arange(_GROUP_ROWS, len(block), _GROUP_ROWS))):
                    span = int(rows["start"][0]), int(rows["start"][-1] + rows["length"][-1])
                    columns = {"input_ids": (rows["length"], ids := tokens.read(*span))}
                    if mask is not None:
                        columns["labels"] = rows["length"], np.where(mask.read(*span), ids, _IGNORED)
                    if self.pack:
                        lengths = corpus.sequence_lengths.gather(rows["first_sequence"], rows["sequences"])
                        columns["seq_lengths"] = rows["sequences"], lengths
                    yield columns

        stem, slices = folder_of(corpus) + self.prefix, rows_by_slice(corpus, self.token_per_file)
        files = (OutputFile(f"{stem}_{n:05d}.parquet", _encoded(groups(rows))) for n, rows in enumerate(slices))
        return Written(self.name, files, corpus.rows())

    @staticmethod
    def read(path: Path, dtype: str | None) -> DiskArray:
        return _column(path, 0)

    @staticmethod
    def read_mask(path: Path) -> DiskArray:
        labels = _column(path, 1)
        return DiskArray("u1", [len(labels)], lambda _, start, stop: labels.read(start, stop) != _IGNORED)

    @staticmethod
    def trainer_line(files: list[Path], path: str) -> str:
        pattern = glob.escape(str(files[0]).rpartition("_")[0]) + "_[0-9][0-9][0-9][0-9][0-9]*.parquet"
        return f"load_dataset('parquet', data_files={pattern if len(files) > 1 else str(files[0])!r})"


def _encoded(groups: Iterator[dict[str, tuple[np.ndarray, np.ndarray]]]) -> Iterator[bytes]:
    """A group gives, for each column, the lengths of its lists and their values."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    sink, writer = io.BytesIO(), None
    for columns in groups:
        values = [np.ascontiguousarray(flat, "<i4") for _, flat in columns.values()]
        offsets = [np.append(0, np.cumsum(lengths)).astype(np.int32) for lengths, _ in columns.values()]
        table = pa.table(list(map(pa.ListArray.from_arrays, offsets, values)), list(columns))
        writer = writer or pq.ParquetWriter(
            sink, table.schema, compression="none", use_dictionary=False, data_page_size=2**31 - 1
        )
        writer.write_table(table)
        data = sink.getvalue()
        sink.truncate(sink.seek(0))  # pyarrow keeps its own count of what it wrote
        if values[0].data not in data:
            raise RuntimeError(f"pyarrow {pa.__version__} did not write a column as one plain page")
        yield data
    assert writer
    writer.close()
    yield sink.getvalue()


def _column(path: Path, number: int) -> DiskArray:
    import pyarrow.parquet as pq

    try:
        metadata = pq.read_metadata(path)
    except (OSError, ValueError) as error:
        raise UserError(f"{path} is damaged: {error}") from None
    pages = [metadata.row_group(group).column(number) for group in range(metadata.num_row_groups)]
    ends = [page.data_page_offset + page.total_compressed_size for page in pages]
    counts, content = [page.statistics.num_values for page in pages], from_file(path, "u1")

    def read(page: int, start: int, stop: int) -> np.ndarray:
        first = ends[page] - 4 * counts[page]
        return content.read(first + 4 * start, first + 4 * stop).view("<i4")

    return DiskArray("<i4", counts, read)
