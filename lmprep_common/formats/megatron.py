"""Megatron's and NeMo's .bin and .idx pairs. megatron_index.py has the bytes of the index."""

import glob
import json
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path
from typing import Self

import numpy as np

from lmprep_common import UserError
from lmprep_common.formats.chunking import Chunking
from lmprep_common.formats.contents import Contents
from lmprep_common.formats.file_layout import FileUnit, paths_in
from lmprep_common.formats.format import Format, Separator
from lmprep_common.formats.megatron_index import IndexLayout, Pair, lazy_index, mmap_index, read_pair, retrieval_index
from lmprep_common.messages import some_of
from lmprep_common.storage.corpus import Corpus, Written
from lmprep_common.storage.disk_array import Chunk, DiskArray, OutputFile
from lmprep_common.storage.manifest import Manifest, TokenSetInfo

_NARROW_VOCABULARY = 65500  # Megatron's own threshold for uint16
_SMALL_SHARD_TOKENS = 32_768  # a shard of fewer may not fill one sample
_MOST_BLENDED = 32_766  # megatron-core numbers a blend's datasets in an int16


class Level(StrEnum):
    """What one sequence is. It ends the files' names: GPT reads documents, and BERT and T5 read sentences."""

    DOCUMENT = "document"
    SENTENCE = "sentence"


@dataclass
class Megatron(Format):
    """A pair `{prefix}_{key}_{level}.bin` and `.idx` for each JSON key, with a `.mask` if there is a loss mask.

    With `shards`, each input file gets a pair of its own, `{prefix}_{n:05d}_{key}_{level}`. `layout` is "mmap",
    "lazy", "cached" or "retmmap"; by default it is "mmap", or "retmmap" if the encoder pads to chunks. `level` and
    `chunking` come from the encoder, and are checked against it if given.
    """

    prefix: str = "corpus"
    level: str | None = None
    layout: str | None = None
    chunking: Chunking | None = None
    shards: bool = False

    name = "megatron"
    separator = Separator.OPTIONAL
    mask_bytes = 1
    index_bytes = 20
    series_number = r"(?<=_)\d{5}(?=_.+\.(bin|idx)$)"

    @classmethod
    def for_export(cls, prefix: str, token_per_file: int | None) -> Self:
        return cls(prefix)

    def check(self, contents: Contents) -> Self:
        super().check(contents)
        if self.shards and contents.is_export:
            raise UserError("An export has no input files to make shards of. Leave out shards=True.")
        level = self._settled_level(contents)
        layout = self._settled_layout(contents)
        return replace(self, level=level, layout=layout, chunking=contents.chunking)

    def dtype(self, vocab_size: int, max_id: int) -> np.dtype:
        if self.layout in (IndexLayout.LAZY, IndexLayout.CACHED):
            return np.dtype("<i4")
        return np.dtype("<u2" if vocab_size < _NARROW_VOCABULARY and max_id < 2**16 else "<i4")

    def patterns(self, key: str) -> list[str]:
        number = "[0-9][0-9][0-9][0-9][0-9]*_" if self.shards else ""
        stem = f"{glob.escape(self.prefix)}_{number}{glob.escape(key)}_{self.level or '*'}"
        return [f"{stem}.bin", f"{stem}.idx", f"{stem}.mask"]

    @property
    def unit(self) -> FileUnit:
        return FileUnit.INPUT if self.shards else FileUnit.JOB

    def write(self, corpus: Corpus) -> Written:
        files = []
        masks = []
        for stem, piece in self._pieces_by_stem(corpus).items():
            files.append(OutputFile(f"{stem}.bin", [piece.tokens]))
            files.append(OutputFile(f"{stem}.idx", self._index(piece)))
            if piece.mask is not None:
                masks.append(OutputFile(f"{stem}.mask", [piece.mask]))
        return Written(self.name, files, corpus.rows(), masks=masks)

    @classmethod
    def token_files(cls, files: list[Path]) -> list[Path]:
        return [path for path in files if path.suffix != ".idx"]

    @classmethod
    def read(cls, path: Path, dtype: str | None) -> DiskArray:
        return read_pair(str(path.with_suffix(""))).tokens

    @classmethod
    def read_pairs(cls, files: list[Path]) -> list[Pair]:
        return [read_pair(prefix) for prefix in _prefixes(files)]

    @classmethod
    def path_of(cls, files: list[Path]) -> str:
        stem = str(files[0].with_suffix(""))
        if len(files) == 2:
            return stem
        return re.sub(r"(.*)_\d{5,}_", r"\1_", stem)  # without the shard's number

    @classmethod
    def trainer_lines(cls, manifest: Manifest, info: TokenSetInfo, folder: Path) -> list[str]:
        files = paths_in(folder, info)
        if info.masks:
            dataset = f"TokenDataset({cls.path_of(files)!r}, sequence_length=2048)"
            return [f"{dataset}  # Megatron's GPTDataset would ignore the mask"]
        layout = read_pair(_prefixes(files)[0]).layout
        blend = _blend(manifest, info, folder)
        if layout is not IndexLayout.MMAP:
            return [shlex.join([f"model.data.data_impl={layout}", f"model.data.data_prefix={json.dumps(blend)}"])]
        words = list(map(str, blend))
        if info.files[0].startswith("train/"):
            return [shlex.join(["--train-data-path", *words])]
        if info.files[0].startswith("val/"):
            return [_validation_flags(manifest, folder)]
        # Megatron's own split cuts by position, so it would validate on repeats and on duplicates.
        return [shlex.join(["--data-path", *words, "--split", "100,0,0"])]

    @classmethod
    def trainer_notes(cls, manifest: Manifest, folder: Path) -> list[str]:
        if any(info.masks for info in manifest.streams):
            return []
        notes = ["If Megatron has read other tokens at this path, empty its --data-cache-path: it goes by path alone."]
        has_repeats = any(job.total().repeated for job in manifest.lineage) or manifest.streams[0].counts.repeated
        if has_repeats and len(manifest.streams) == 1:
            notes.append("Documents repeat, so another --split would validate on training data. Use val_fraction.")
        for info in manifest.streams:
            sizes = _tokens_by_prefix(manifest, info)
            small = [Path(prefix).name for prefix, tokens in sizes.items() if tokens < _SMALL_SHARD_TOKENS]
            if len(sizes) > 1 and small:
                notes.append(
                    f"Under {_SMALL_SHARD_TOKENS:,} tokens: {some_of(small, 3)}. Megatron repeats a shard to fill a "
                    "sample, and hangs if another --split leaves it no document. shards=false writes one pair."
                )
            if len(sizes) > _MOST_BLENDED:
                notes.append(f"Megatron blends at most {_MOST_BLENDED:,} pairs. export_tokens.py joins them into one.")
        return notes

    @classmethod
    def trainer_caches(cls, files: list[Path]) -> list[Path]:
        # These indexes of samples are found by the pair's path alone, so they would be applied to other tokens.
        caches = []
        pairs = {Path(prefix) for prefix in _prefixes(files)}
        for pair in pairs:
            caches.append(pair / "cache")  # megatron-core's
        for parent in {pair.parent for pair in pairs}:
            for path in parent.glob("*_indexmap*.npy"):  # NeMo's, named {pair}_{split}_indexmap...
                if parent / path.name.rpartition("_indexmap")[0].rpartition("_")[0] in pairs:
                    caches.append(path)
        return caches

    def _settled_level(self, contents: Contents) -> str | None:
        if self.level is not None and self.level not in list(Level):
            raise UserError(f"lm.Megatron's level={self.level!r} is not one of: {', '.join(Level)}.")
        if contents.sentences is None:
            return self.level
        actual = Level.SENTENCE if contents.sentences else Level.DOCUMENT
        if self.level not in (None, actual):
            raise UserError(
                f"lm.Megatron is given level={self.level!r}, but each sequence is a {actual}, so the files' names "
                "would mislead a trainer. Leave out the level: it follows the encoding."
            )
        return actual

    def _settled_layout(self, contents: Contents) -> IndexLayout:
        if self.layout is None:
            return IndexLayout.RETMMAP if contents.chunking else IndexLayout.MMAP
        if self.layout not in list(IndexLayout):
            raise UserError(f"lm.Megatron's layout={self.layout!r} is not one of: {', '.join(IndexLayout)}.")
        if self.layout == IndexLayout.RETMMAP and not contents.chunking:
            raise UserError("The layout retmmap needs padded chunks. Give lm.encode chunking=lm.Chunking.of(...).")
        if self.layout != IndexLayout.RETMMAP and contents.chunking:
            raise UserError(
                f"lm.encode pads to chunks, and in the layout {self.layout} that padding would be trained on. "
                "Leave out the layout, or the chunking."
            )
        return IndexLayout(self.layout)

    def _check_chunking(self, contents: Contents) -> None:
        if self.chunking not in (None, contents.chunking):
            raise UserError(
                f"lm.Megatron is given {self.chunking}, but the tokens are not padded in that way. "
                "Give the chunking to lm.encode alone."
            )

    def _pieces_by_stem(self, corpus: Corpus) -> dict[str, Corpus]:
        # Only the data shows whether a script's own encoding splits its documents.
        level = self.level or (Level.SENTENCE if corpus.has_sentences else Level.DOCUMENT)
        if not self.shards:
            return {f"{corpus.folder}{self.prefix}_{corpus.key}_{level}": corpus}
        pieces = {}
        for number, piece in enumerate(corpus.by_input()):
            if piece.documents:  # Megatron cannot map an empty file
                pieces[f"{corpus.folder}{self.prefix}_{number:05d}_{corpus.key}_{level}"] = piece
        return pieces

    def _index(self, corpus: Corpus) -> Iterator[Chunk]:
        if self.chunking:
            return retrieval_index(corpus, self.chunking)
        if self.layout in (IndexLayout.LAZY, IndexLayout.CACHED):
            return lazy_index(corpus)
        return mmap_index(corpus)


def _prefixes(files: list[Path]) -> list[str]:
    return [str(path.with_suffix("")) for path in files if path.suffix == ".idx"]


def _tokens_by_prefix(manifest: Manifest, info: TokenSetInfo) -> dict[str, int]:
    """The size of each of a token set's pairs, by its prefix inside the output's folder."""
    sizes = {output.name: output.size for output in manifest.outputs}
    token_bytes = np.dtype(info.dtype).itemsize
    return {name.removesuffix(".bin"): sizes[name] // token_bytes for name in info.files if name.endswith(".bin")}


def _blend(manifest: Manifest, info: TokenSetInfo, folder: Path) -> list[int | str]:
    """One prefix; or for shards, each with its size as its weight, since without weights they last only one epoch."""
    sizes = _tokens_by_prefix(manifest, info)
    blend: list[int | str] = []
    for prefix, tokens in sizes.items():
        if len(sizes) > 1:
            blend.append(tokens)
        blend.append(str(folder.absolute() / prefix))
    return blend


def _validation_flags(manifest: Manifest, folder: Path) -> str:
    """The flags name all of an output's validation sets, since Megatron keeps only the last of a repeated flag."""
    prefixes = []
    for info in manifest.streams:
        if info.files and info.files[0].startswith("val/"):
            prefixes += _prefixes(paths_in(folder, info))
    words = ["--valid-data-path", *prefixes]
    if len(prefixes) > 1:
        words.append("--multiple-validation-sets")
    return shlex.join(words)
