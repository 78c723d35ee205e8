"""The .bin files without an index: nanoGPT's bare uint16, and llm.c's shards with their header."""

import glob
import math
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from lmprep_common import UserError
from lmprep_common.formats.file_layout import FileUnit, paths_in
from lmprep_common.formats.format import Format
from lmprep_common.messages import warn
from lmprep_common.storage.corpus import Corpus, Written
from lmprep_common.storage.disk_array import DiskArray, OutputFile, concatenate, from_file
from lmprep_common.storage.manifest import JobKind, Manifest, TokenSetInfo

_LLMC_MOST_TOKENS = 2**31 - 1  # the header counts them in an int32
_LLMC_HEADER_VALUES = 256
_LLMC_SIGNATURES = {"uint16": [20240520, 1], "uint32": [20240801, 7]}  # magic and version
_LLMC_USUAL_BATCH = 64 * 1024 * 8  # batch size x sequence length x GPUs


@dataclass
class NanoGpt(Format):
    """nanoGPT's `train.bin`, and `val.bin` if there is a split. Each document needs an EOS, and ids must fit uint16."""

    name = "nanogpt"

    def dtype(self, vocab_size: int, max_id: int) -> np.dtype:
        return np.dtype("<u2")

    def patterns(self, key: str) -> list[str]:
        return ["train.bin", "val.bin"]

    @property
    def unit(self) -> FileUnit:
        return FileUnit.JOB

    def write(self, corpus: Corpus) -> Written:
        file = OutputFile(f"{corpus.split or 'train'}.bin", [corpus.tokens])
        return Written(self.name, [file], corpus.rows())

    @classmethod
    def trainer_lines(cls, manifest: Manifest, info: TokenSetInfo, folder: Path) -> list[str]:
        if "/" in info.files[0]:  # one source's validation set
            return ["# nanoGPT validates on the val.bin beside train.bin: link this file there"]
        return [shlex.quote(f"--dataset={folder.absolute()}")]

    def warn_about(self, manifest: Manifest) -> None:
        if len(manifest.streams) < 2:
            warn(f"nanoGPT also reads a val.bin, which {_way_to_validation(manifest)} would write.")


@dataclass
class LlmC(Format):
    """llm.c's `{prefix}_train_000000.bin` and so on, of `token_per_file` tokens each.

    Documents run across the shards. Each needs an EOS, which is stored before it.
    """

    prefix: str = "corpus"
    token_per_file: int = 10**8

    name = "llmc"
    starts_with_separator = True
    series_number = r"\d{6}(?=\.bin$)"

    @classmethod
    def for_export(cls, prefix: str, token_per_file: int | None) -> Self:
        return cls(prefix, token_per_file or cls.token_per_file)

    def dtype(self, vocab_size: int, max_id: int) -> np.dtype:
        return np.dtype("<u2" if max_id < 2**16 else "<u4")

    def patterns(self, key: str) -> list[str]:
        return [f"{glob.escape(self.prefix)}_{split}_*.bin" for split in ("train", "val")]

    def write(self, corpus: Corpus) -> Written:
        tokens = self._with_eos_first(corpus.tokens)
        files = []
        for number, start in enumerate(range(0, len(tokens), self._shard_tokens)):
            shard = tokens.part(start, min(start + self._shard_tokens, len(tokens)))
            name = f"{self.prefix}_{corpus.split or 'train'}_{number:06d}.bin"
            files.append(OutputFile(name, [self._header(shard), shard]))
        return Written(self.name, files, corpus.rows())

    @classmethod
    def read(cls, path: Path, dtype: str | None) -> DiskArray:
        *signature, count = from_file(path, "<i4", 0, _LLMC_HEADER_VALUES).read(0, 3).tolist()
        for stated_dtype, expected in _LLMC_SIGNATURES.items():
            if signature == expected:
                return from_file(path, stated_dtype, 4 * _LLMC_HEADER_VALUES, count)
        raise UserError(f"{path} does not start with an llm.c header.")

    @staticmethod
    def has_header(head: bytes) -> bool:
        """Whether a file that starts with these bytes is an llm.c shard."""
        return any(head.startswith(np.array(signature, "<i4").tobytes()) for signature in _LLMC_SIGNATURES.values())

    @classmethod
    def path_of(cls, files: list[Path]) -> str:
        return str(files[0]).rpartition("_")[0]

    @classmethod
    def trainer_lines(cls, manifest: Manifest, info: TokenSetInfo, folder: Path) -> list[str]:
        stem = cls.path_of(paths_in(folder, info))
        is_validation = stem.endswith("_val")
        if info.dtype == "uint16":
            flags = ["-j"] if is_validation else ["-i"]
        else:  # only the Llama 3 trainer reads wider ids
            flags = ["--input_val_bin"] if is_validation else ["train_llama3.py", "--input_bin"]
        return [shlex.join([*flags, f"{stem}_*.bin"])]

    def warn_about(self, manifest: Manifest) -> None:
        if len(manifest.streams) < 2:
            warn(f"llm.c also reads validation shards, which {_way_to_validation(manifest)} would write.")
        split = min(manifest.streams, key=self._last_shard_tokens)
        tokens = self._last_shard_tokens(split)
        if tokens > _LLMC_USUAL_BATCH:
            return
        message = (
            f"{split.files[-1]} has {tokens:,} tokens, and "
            "llm.c stops unless each shard has more than batch size x sequence length x GPUs."
        )
        if len(split.files) > 1:
            even_size = math.ceil(split.counts.tokens / (len(split.files) - 1))
            message += f" token_per_file={even_size} evens them out."
        warn(message)

    @property
    def _shard_tokens(self) -> int:
        return int(min(self.token_per_file, _LLMC_MOST_TOKENS))

    def _last_shard_tokens(self, split: TokenSetInfo) -> int:
        return split.counts.tokens - (len(split.files) - 1) * self._shard_tokens

    @staticmethod
    def _with_eos_first(tokens: DiskArray) -> DiskArray:
        """Every document ends in the same EOS, so the last one can go first. Lengths stay as they are."""
        last = len(tokens) - 1
        return concatenate([tokens.part(last, last + 1), tokens.part(0, last)])

    @staticmethod
    def _header(shard: DiskArray) -> np.ndarray:
        header = np.zeros(_LLMC_HEADER_VALUES, "<i4")
        header[:2] = _LLMC_SIGNATURES[shard.dtype.name]
        header[2] = len(shard)
        return header


def _way_to_validation(manifest: Manifest) -> str:
    return "val_fraction=0.001" if manifest.kind is JobKind.EXPORT else "export_tokens.py with val_fraction=0.001"
