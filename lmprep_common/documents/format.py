"""The format `lm.Documents`."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from pathlib import Path
from typing import Self

from zlib_ng import gzip_ng

from lmprep_common import UserError
from lmprep_common.formats.contents import Contents
from lmprep_common.formats.documents import STEM, DocumentFiles
from lmprep_common.formats.format import FileUnit
from lmprep_common.reading.docs import Docs
from lmprep_common.reading.whole_records import json_lines
from lmprep_common.storage.corpus import Corpus, Written
from lmprep_common.storage.disk_array import OutputFile
from lmprep_common.storage.manifest import TokenSetInfo

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_JSONL_SUFFIXES = {"zstd": ".jsonl.zst", "gzip": ".jsonl.gz", "none": ".jsonl"}
_LEAST_DIGITS = 5
_MOST_DIGITS = 7


@dataclass
class Documents(DocumentFiles):
    """The kept records with all their fields, in `data/train-00000.jsonl.zst` and so on. Its job needs no encoder.

    `format` is jsonl or parquet, and `compression` is zstd, gzip or none. Each input that has a record left gives a
    file, and a further one after about every `bytes_per_file` bytes.
    """

    format: str = "jsonl"
    compression: str = "zstd"
    bytes_per_file: float = 1e9
    # `extending` sets this: by input, the Parquet files that hold its records already.
    finished_files: dict[int, list[Path]] = field(default_factory=dict, kw_only=True)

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

    def extending(self, info: TokenSetInfo, folder: Path, places: Sequence[int]) -> Self:
        if self.format != "parquet":
            return self
        from lmprep_common.documents import parquet

        return replace(self, finished_files=dict(zip(places, parquet.files_by_source(info, folder), strict=True)))

    def write(self, corpus: Corpus) -> Written:
        if self.format == "parquet":
            from lmprep_common.documents import parquet  # pyarrow is slow to import

            parts = parquet.parts_of(corpus, self.bytes_per_file, self.finished_files)
            files = parquet.files_of(parts, _names(len(parts), ".parquet"), self.compression)
        else:
            slices = [piece for one in corpus.by_input() for piece in one.slices(self.bytes_per_file)]
            names = _names(len(slices), _JSONL_SUFFIXES[self.compression])
            files = (OutputFile(name, [piece.tokens]) for name, piece in zip(names, slices, strict=True))
        return Written(self.name, files, corpus.rows())

    def frame_of(self, docs: Docs) -> bytes:
        if self.format == "parquet":
            from lmprep_common.documents import parquet

            return parquet.frame_of(docs)
        lines = b"".join(json_lines(docs))
        if self.compression == "zstd":
            return bytes(zstd.compress(lines, options={zstd.CompressionParameter.checksum_flag: 1}))
        if self.compression == "gzip":
            return bytes(gzip_ng.compress(lines, compresslevel=6, mtime=0))
        return lines

    def frame_versions(self) -> dict[str, str]:
        if self.format == "parquet":
            return {"pyarrow": version("pyarrow")}
        if self.compression == "zstd":
            return {"zstd": zstd.zstd_version}
        if self.compression == "gzip":
            return {"zlib-ng": version("zlib-ng")}
        return {}


def _names(count: int, suffix: str) -> list[str]:
    digits = max(_LEAST_DIGITS, len(str(count - 1)))  # so that the names sort as the records do
    return [f"{STEM}{number:0{digits}}{suffix}" for number in range(count)]
