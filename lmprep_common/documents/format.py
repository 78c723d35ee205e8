"""The format `lm.Documents`."""

import sys
from dataclasses import dataclass
from importlib.metadata import version
from typing import Self

import numpy as np
from zlib_ng import gzip_ng

from lmprep_common import UserError
from lmprep_common.formats.contents import Contents
from lmprep_common.formats.documents import STEM, DocumentFiles
from lmprep_common.formats.format import FileUnit
from lmprep_common.reading.batches import ReadOptions
from lmprep_common.reading.docs import Docs
from lmprep_common.reading.whole_records import json_lines
from lmprep_common.steps.step import EncodeStep, SelfEncoding
from lmprep_common.storage.corpus import Corpus, Written
from lmprep_common.storage.disk_array import OutputFile
from lmprep_common.storage.manifest import MarkerIds

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_JSONL_SUFFIXES = {"zstd": ".jsonl.zst", "gzip": ".jsonl.gz", "none": ".jsonl"}
_LEAST_DIGITS = 5
_MOST_DIGITS = 7


@dataclass
class Documents(DocumentFiles, SelfEncoding):
    """The kept records with all their fields, in `data/train-00000.jsonl.zst` and so on. Its job needs no encoder.

    `format` is jsonl or parquet, and `compression` is zstd, gzip or none. Each input that has a record left gives a
    file, and a further one after about every `bytes_per_file` bytes.
    """

    format: str = "jsonl"
    compression: str = "zstd"
    bytes_per_file: float = 1e9

    def check(self, contents: Contents) -> Self:
        if self.format not in ("jsonl", "parquet"):
            raise UserError(f"format={self.format} is not one of: jsonl, parquet.")
        if self.compression not in _JSONL_SUFFIXES:
            raise UserError(f"compression={self.compression} is not one of: {', '.join(_JSONL_SUFFIXES)}.")
        if contents.is_export:
            raise UserError("lm.Documents writes records, which finished tokens no longer have. Use lm.read.")
        return super().check(contents)

    def patterns(self, key: str) -> list[str]:
        numbers = ["[0-9]" * digits for digits in range(_LEAST_DIGITS, _MOST_DIGITS + 1)]
        return [f"{STEM}{number}{suffix}" for number in numbers for suffix in (*_JSONL_SUFFIXES.values(), ".parquet")]

    @property
    def unit(self) -> FileUnit | None:
        return FileUnit.INPUT if self.format == "jsonl" else None

    def encoder(self, options: ReadOptions) -> EncodeStep:
        def apply(docs: Docs) -> Docs:
            frame = self._frame(docs) if len(docs) else b""
            docs.ids = np.frombuffer(frame, np.uint8)
            docs.lengths = np.zeros(len(docs), np.int64)
            docs.lengths[-1:] = len(frame)
            return docs

        return EncodeStep(apply=apply, takes_utf8=True, markers=MarkerIds([], []), versions=self._versions())

    def write(self, corpus: Corpus) -> Written:
        inputs = [one for one in corpus.by_input() if one.documents]
        slices = [piece for one in inputs for piece in one.slices(self.bytes_per_file)]
        digits = max(_LEAST_DIGITS, len(str(len(slices) - 1)))  # so that the names sort as the records do
        stems = [f"{STEM}{number:0{digits}}" for number in range(len(slices))]
        if self.format == "parquet":
            from lmprep_common.documents import parquet  # pyarrow is slow to import

            files = parquet.files_of(corpus, slices, stems, self.compression)
        else:
            suffix = _JSONL_SUFFIXES[self.compression]
            files = (OutputFile(stem + suffix, [piece.tokens]) for stem, piece in zip(stems, slices, strict=True))
        return Written(self.name, files, corpus.rows())

    def _frame(self, docs: Docs) -> bytes:
        if self.format == "parquet":
            from lmprep_common.documents import parquet

            return parquet.frame_of(docs)
        lines = b"".join(json_lines(docs))
        if self.compression == "zstd":
            return bytes(zstd.compress(lines, options={zstd.CompressionParameter.checksum_flag: 1}))
        if self.compression == "gzip":
            return bytes(gzip_ng.compress(lines, compresslevel=6, mtime=0))
        return lines

    def _versions(self) -> dict[str, str]:
        """Returns the version of the library that makes the frames, since another may give other bytes."""
        if self.format == "parquet":
            return {"pyarrow": version("pyarrow")}
        if self.compression == "zstd":
            return {"zstd": zstd.zstd_version}
        if self.compression == "gzip":
            return {"zlib-ng": version("zlib-ng")}
        return {}
