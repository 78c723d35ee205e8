"""The format `lm.Documents`."""

import shlex
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from zlib_ng import gzip_ng

from lmprep_common import UserError
from lmprep_common.documents.frames import FileContent
from lmprep_common.formats.file_layout import FileLayout, FileUnit
from lmprep_common.reading.docs import Docs
from lmprep_common.reading.whole_records import json_lines
from lmprep_common.storage.disk_array import OutputFile
from lmprep_common.storage.manifest import CORPUS_FOLDER, Manifest, TokenSetInfo

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

# `datasets` takes files of such names for the data, and then leaves the bookkeeping files alone.
_STEM = f"{CORPUS_FOLDER}/train-"
_JSONL_SUFFIXES = {"zstd": ".jsonl.zst", "gzip": ".jsonl.gz", "none": ".jsonl"}
_LEAST_DIGITS = 5
_MOST_DIGITS = 7


@dataclass
class Documents(FileLayout):
    """The kept records with all their fields, in `data/train-00000.jsonl.zst` and so on. Its job needs no encoder.

    `format` is jsonl or parquet, and `compression` is zstd, gzip or none. Each input that has a record left gives a
    file, and a further one after about every `bytes_per_file` bytes.
    """

    format: str = "jsonl"
    compression: str = "zstd"
    bytes_per_file: float = 1e9

    name = "documents"

    def __post_init__(self) -> None:
        if self.format not in ("jsonl", "parquet"):
            raise UserError(f"format={self.format} is not one of: jsonl, parquet.")
        if self.compression not in _JSONL_SUFFIXES:
            raise UserError(f"compression={self.compression} is not one of: {', '.join(_JSONL_SUFFIXES)}.")

    def patterns(self, key: str) -> list[str]:
        numbers = ["[0-9]" * digits for digits in range(_LEAST_DIGITS, _MOST_DIGITS + 1)]
        return [f"{_STEM}{number}{suffix}" for number in numbers for suffix in (*_JSONL_SUFFIXES.values(), ".parquet")]

    @property
    def unit(self) -> FileUnit | None:
        return FileUnit.INPUT if self.format == "jsonl" else None

    @classmethod
    def path_of(cls, files: list[Path]) -> str:
        return str(files[0].parent.parent)

    @classmethod
    def trainer_lines(cls, manifest: Manifest, info: TokenSetInfo, folder: Path) -> list[str]:
        return [f"{shlex.quote(f'input={folder.absolute()}')}  # for any script that reads a corpus"]

    def files_of(self, contents: Sequence[FileContent]) -> Iterator[OutputFile]:
        """Yields a file for each of `contents`. Each must be written before the next is asked for."""
        if self.format == "parquet":
            from lmprep_common.documents import parquet  # pyarrow is slow to import

            return parquet.files_of(contents, _names(len(contents), ".parquet"), self.compression)
        names = _names(len(contents), _JSONL_SUFFIXES[self.compression])
        return (OutputFile(name, [content.data]) for name, content in zip(names, contents, strict=True))

    def frame_of(self, docs: Docs) -> bytes:
        """Returns the stored form of one batch's records, of which there is at least one."""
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
        """Returns the version of the library that makes the frames, since another may give other bytes."""
        if self.format == "parquet":
            return {"pyarrow": version("pyarrow")}
        if self.compression == "zstd":
            return {"zstd": zstd.zstd_version}
        if self.compression == "gzip":
            return {"zlib-ng": version("zlib-ng")}
        return {}


def _names(count: int, suffix: str) -> list[str]:
    digits = max(_LEAST_DIGITS, len(str(count - 1)))  # so that the names sort as the records do
    return [f"{_STEM}{number:0{digits}}{suffix}" for number in range(count)]
