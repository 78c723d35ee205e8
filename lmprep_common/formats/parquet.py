"""Parquet for `datasets`: a row is a document, or a pack of them. pyarrow is imported on use, for start-up time.

Each column of a row group is one uncompressed page, which ends in its bare values. So a token can be read by its
offset, as in the other formats, and a shuffle of these files does not decode a row group for each document.
"""

import glob
import io
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from lmprep_common import UserError
from lmprep_common.formats.file_layout import paths_in
from lmprep_common.formats.format import Format, RowStyle, Separator
from lmprep_common.storage.corpus import AssembledFile, Corpus, Written, with_columns
from lmprep_common.storage.disk_array import DiskArray, from_file, read_ahead, spill
from lmprep_common.storage.manifest import Manifest, TokenSetInfo

_IGNORED_LABEL = -100  # PyTorch's loss skips it
_GROUP_TOKENS = 1 << 20
_GROUP_ROWS = 1 << 14  # pyarrow starts another page after 20,000 rows
_NUMBER_GLOB = "[0-9][0-9][0-9][0-9][0-9]*"
_VALUE_BYTES = 4
# What a file needs to know of each row. `group_rows` is set only in the first row of a row group.
_SHAPE = np.dtype([("length", "<u4"), ("sequences", "<u4"), ("group_rows", "<u4")])


class _ListColumn(NamedTuple):
    """A column of one row group, in which each row holds a list."""

    lengths: np.ndarray
    values: np.ndarray  # of all lists, end to end


@dataclass
class Parquet(Format):
    """`{prefix}_00000.parquet` and so on, each closed by the document that brings it to `token_per_file`.

    The columns are `input_ids`; `labels`, if there is a loss mask; and `seq_lengths`, if the rows are packed.
    """

    prefix: str = "corpus"
    token_per_file: float = 1e8

    name = "parquet"
    separator = Separator.OPTIONAL
    holds_rows = RowStyle.RAGGED
    mask_bytes = _VALUE_BYTES
    series_number = r"\d{5}(?=\.parquet$)"

    @classmethod
    def for_export(cls, prefix: str, token_per_file: int | None) -> Self:
        return cls(prefix, token_per_file or cls.token_per_file)

    def dtype(self, vocab_size: int, max_id: int) -> np.dtype:
        return np.dtype("<i4")

    def patterns(self, key: str) -> list[str]:
        return [f"{glob.escape(self.prefix)}_{_NUMBER_GLOB}.parquet"]

    def write(self, corpus: Corpus) -> Written:
        return Written(self.name, self._files(corpus), corpus.rows())

    def assemble(self, arrays: dict[str, DiskArray]) -> Iterator[bytes]:
        return _file_bytes(_row_groups(arrays))

    def _files(self, corpus: Corpus) -> Iterator[AssembledFile]:
        slices = corpus.slices(self.token_per_file)
        first_sequence = 0
        for number, (piece, rows) in enumerate(zip(slices, corpus.rows_by_slice(slices), strict=True)):
            shapes = spill(map(_shapes_of, rows), "<u4", corpus.scratch)
            arrays = {"shapes": shapes, "tokens": piece.tokens}
            if piece.mask is not None:
                arrays["mask"] = piece.mask
            if corpus.row_length:
                stop = first_sequence + sum(int(group["sequences"].sum()) for group in _shapes_by_group(shapes))
                arrays["sequence_lengths"] = corpus.sequence_lengths.part(first_sequence, stop)
                first_sequence = stop
            yield AssembledFile(f"{corpus.folder}{self.prefix}_{number:05d}.parquet", self.assemble(arrays), arrays)

    @classmethod
    def read(cls, path: Path, dtype: str | None) -> DiskArray:
        return _read_column(path, 0)

    @classmethod
    def read_mask(cls, path: Path) -> DiskArray:
        labels = _read_column(path, 1)
        return DiskArray("u1", [len(labels)], lambda _, start, stop: labels.read(start, stop) != _IGNORED_LABEL)

    @classmethod
    def trainer_lines(cls, manifest: Manifest, info: TokenSetInfo, folder: Path) -> list[str]:
        data_files = glob.escape(str(paths_in(folder, info)[0]))
        if len(info.files) > 1:
            data_files = f"{data_files.rpartition('_')[0]}_{_NUMBER_GLOB}.parquet"
        # By default TRL cuts each row at 1,024 tokens, and its own packing loses tokens too.
        return [f"load_dataset('parquet', data_files={data_files!r})", "SFTConfig(max_length=None, packing=False)"]

    @classmethod
    def trainer_notes(cls, manifest: Manifest, folder: Path) -> list[str]:
        if any(info.packing for info in manifest.streams):
            return []
        return ["A row is a whole document, of any length. An export with pack=N fits them to a context of N tokens."]


def _shapes_of(rows: np.ndarray) -> np.ndarray:
    """Cuts a block of ROW into row groups. It gives a _SHAPE for each row, as plain words."""
    shapes = with_columns(rows, _SHAPE)
    cuts_by_tokens = np.flatnonzero(np.diff(rows["start"] // _GROUP_TOKENS)) + 1
    firsts = np.union1d(cuts_by_tokens, np.arange(0, len(rows), _GROUP_ROWS))
    shapes["group_rows"][firsts] = np.diff(firsts, append=len(rows))
    return shapes.view("<u4")


def _shapes_by_group(words: DiskArray) -> Iterator[np.ndarray]:
    width = _SHAPE.itemsize // words.dtype.itemsize
    start = 0
    while start < len(words):
        stop = start + width * int(words.read(start, start + width).view(_SHAPE)["group_rows"][0])
        yield words.read(start, stop).view(_SHAPE)
        start = stop


def _row_groups(arrays: dict[str, DiskArray]) -> Iterator[dict[str, _ListColumn]]:
    """The columns of each row group of one file."""
    tokens = read_ahead(arrays["tokens"])
    mask = read_ahead(arrays["mask"]) if "mask" in arrays else None
    start = 0
    first_sequence = 0
    for rows in _shapes_by_group(arrays["shapes"]):
        stop = start + int(rows["length"].sum())
        ids = np.ascontiguousarray(tokens.read(start, stop), "<i4")
        columns = {"input_ids": _ListColumn(rows["length"], ids)}
        if mask is not None:
            labels = np.where(mask.read(start, stop), ids, _IGNORED_LABEL)
            columns["labels"] = _ListColumn(rows["length"], np.ascontiguousarray(labels, "<i4"))
        if "sequence_lengths" in arrays:
            sequence_stop = first_sequence + int(rows["sequences"].sum())
            lengths = arrays["sequence_lengths"].read(first_sequence, sequence_stop)
            columns["seq_lengths"] = _ListColumn(rows["sequences"], np.ascontiguousarray(lengths, "<i4"))
            first_sequence = sequence_stop
        yield columns
        start = stop


def _file_bytes(row_groups: Iterator[dict[str, _ListColumn]]) -> Iterator[bytes]:
    """A file, a row group at a time."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    sink = io.BytesIO()
    writer = None
    for columns in row_groups:
        arrays = {}
        for name, column in columns.items():
            offsets = np.append(0, np.cumsum(column.lengths)).astype(np.int32)
            arrays[name] = pa.ListArray.from_arrays(offsets, column.values)
        table = pa.table(arrays)
        if writer is None:
            writer = pq.ParquetWriter(
                sink, table.schema, compression="none", use_dictionary=False, data_page_size=2**31 - 1
            )
        writer.write_table(table)
        data = sink.getvalue()
        sink.seek(0)
        sink.truncate()  # pyarrow keeps its own count of what it wrote
        if columns["input_ids"].values.data not in data:
            raise RuntimeError(f"pyarrow {pa.__version__} did not write a column as one plain page")
        yield data
    assert writer
    writer.close()
    yield sink.getvalue()


def _read_column(path: Path, number: int) -> DiskArray:
    import pyarrow.parquet as pq

    try:
        metadata = pq.read_metadata(path)
    except (OSError, ValueError) as error:
        raise UserError(f"{path} is damaged: {error}") from None
    pages = [metadata.row_group(group).column(number) for group in range(metadata.num_row_groups)]
    ends = [page.data_page_offset + page.total_compressed_size for page in pages]
    counts = [page.statistics.num_values for page in pages]
    content = from_file(path, "u1")

    def read(page: int, start: int, stop: int) -> np.ndarray:
        first = ends[page] - _VALUE_BYTES * counts[page]
        return content.read(first + _VALUE_BYTES * start, first + _VALUE_BYTES * stop).view("<i4")

    return DiskArray("<i4", counts, read)
