"""The .bin files without an index: nanoGPT's bare uint16, and llm.c's shards with their header."""

import glob
import shlex
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lmprep_common import UserError
from lmprep_common.formats.format import Format
from lmprep_common.storage.corpus import Corpus, Written
from lmprep_common.storage.disk_array import DiskArray, OutputFile, concatenate, from_file
from lmprep_common.storage.manifest import Manifest, TokenSetInfo

NANOGPT_DTYPE = np.dtype("<u2")
LLMC_MOST_TOKENS = 2**31 - 1
_LLMC_HEADER_VALUES = 256
_LLMC_SIGNATURES = {"uint16": [20240520, 1], "uint32": [20240801, 7]}  # magic and version
_LLMC_USUAL_BATCH = 64 * 1024 * 8


@dataclass
class NanoGpt(Format):
    """`train.bin`, and `val.bin` if there is a split."""

    name = "nanogpt"
    unit = "job"
    separator = "required"

    def dtype(self, vocab_size: int, max_id: int) -> np.dtype:
        return NANOGPT_DTYPE

    def patterns(self, key: str) -> list[str]:
        return ["train.bin", "val.bin"]

    def write(self, corpus: Corpus) -> Written:
        return Written(self.name, [write_nanogpt(f"{corpus.split or 'train'}.bin", corpus.tokens)], corpus.rows())

    def warnings(self, manifest: Manifest) -> list[str]:
        return ["nanoGPT also reads a val.bin, which val_fraction=0.001 would write."] * (len(manifest.streams) < 2)

    @staticmethod
    def trainer_line(files: list[Path], path: str) -> str:
        return shlex.quote(f"--dataset={files[0].parent}")


@dataclass
class LlmC(Format):
    """`{prefix}_train_000000.bin` and so on. Documents run across the shards, each with its EOS first."""

    prefix: str = "corpus"
    token_per_file: int = 10**8

    name = "llmc"
    separator = "required"
    starts_with_separator = True

    def dtype(self, vocab_size: int, max_id: int) -> np.dtype:
        return llmc_dtype_for(max_id)

    def patterns(self, key: str) -> list[str]:
        return [f"{glob.escape(self.prefix)}_{split}_*.bin" for split in ("train", "val")]

    def write(self, corpus: Corpus) -> Written:
        tokens, size = self.eos_first(corpus.tokens), self._shard_tokens
        shards = (tokens.part(start, min(start + size, len(tokens))) for start in range(0, len(tokens), size))
        stem = f"{self.prefix}_{corpus.split or 'train'}"
        return Written(self.name, [write_llmc(f"{stem}_{n:06d}.bin", s) for n, s in enumerate(shards)], corpus.rows())

    @staticmethod
    def eos_first(tokens: DiskArray) -> DiskArray:
        """Every document ends in the same EOS, so the last one can go first. Lengths stay as they are."""
        return concatenate([tokens.part(len(tokens) - 1, len(tokens)), tokens.part(0, len(tokens) - 1)])

    @staticmethod
    def read(path: Path, dtype: str | None = None) -> DiskArray:
        *signature, count = from_file(path, "<i4", 0, _LLMC_HEADER_VALUES).read(0, 3).tolist()
        for stated, expected in _LLMC_SIGNATURES.items():
            if signature == expected:
                return from_file(path, stated, 4 * _LLMC_HEADER_VALUES, count)
        raise UserError(f"{path} does not start with an llm.c header.")

    @staticmethod
    def path_of(files: list[Path]) -> str:
        return str(files[0]).rpartition("_")[0]

    @staticmethod
    def trainer_line(files: list[Path], path: str) -> str:
        is_wide = LlmC.read(files[0]).dtype.itemsize > 2  # which only the Llama 3 trainer reads
        flags = (["train_llama3.py", "--input_bin"], ["--input_val_bin"]) if is_wide else (["-i"], ["-j"])
        return shlex.join([*flags[path.endswith("_val")], f"{path}_*.bin"])

    def warnings(self, manifest: Manifest) -> list[str]:
        def last_shard(side: TokenSetInfo) -> int:
            return side.counts.tokens - (len(side.files) - 1) * self._shard_tokens

        found = ["llm.c also reads validation shards, which val_fraction=0.001 would write."]
        found *= len(manifest.streams) < 2
        if last_shard(side := min(manifest.streams, key=last_shard)) <= _LLMC_USUAL_BATCH:
            fewer = len(side.files) - 1
            way = f" token_per_file={-(-side.counts.tokens // fewer)} evens them out." if fewer else ""
            need = "llm.c stops unless each shard has more than batch size x sequence length x GPUs"
            found.append(f"{side.files[-1]} has {last_shard(side):,} tokens, and {need}.{way}")
        return found

    @property
    def _shard_tokens(self) -> int:
        return min(self.token_per_file, LLMC_MOST_TOKENS)


def has_llmc_header(head: bytes) -> bool:
    return any(head.startswith(np.array(signature, "<i4").tobytes()) for signature in _LLMC_SIGNATURES.values())


def llmc_dtype_for(max_id: int) -> np.dtype:
    return np.dtype("<u2" if max_id < 2**16 else "<u4")


def write_llmc(name: str, tokens: DiskArray) -> OutputFile:
    header = np.zeros(_LLMC_HEADER_VALUES, "<i4")
    header[:3] = *_LLMC_SIGNATURES[tokens.dtype.name], len(tokens)
    return OutputFile(name, [header, tokens])


def write_nanogpt(name: str, tokens: DiskArray) -> OutputFile:
    return OutputFile(name, [tokens])
