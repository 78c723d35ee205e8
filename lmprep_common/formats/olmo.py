"""OLMo-core's files, as open-instruct names them. Despite their ending they have no header."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from lmprep_common.formats.file_layout import paths_in
from lmprep_common.formats.format import Format
from lmprep_common.storage.corpus import Corpus, Written, with_offsets
from lmprep_common.storage.disk_array import OutputFile
from lmprep_common.storage.manifest import Manifest, MarkerIds, TokenizerFacts, TokenSetInfo

IDS_STEM = "token_ids_part_"
MASK_STEM = "labels_mask_part_"


@dataclass
class Olmo(Format):
    """OLMo-core's `token_ids_part_0000.npy` and so on, each closed by the document that brings it to `token_per_file`.

    Beside each lie its documents' bounds and, if there is one, its loss mask. Each document needs an EOS.
    """

    token_per_file: float = 1e9

    name = "olmo"
    mask_bytes = 1
    series_number = r"(?<=_part_)\d+(?=\.npy$)"

    @classmethod
    def for_export(cls, prefix: str, token_per_file: int | None) -> Self:
        return cls(token_per_file or cls.token_per_file)

    def dtype(self, vocab_size: int, max_id: int) -> np.dtype:
        return np.min_scalar_type(max(vocab_size - 1, max_id))

    def patterns(self, key: str) -> list[str]:
        return [f"{IDS_STEM}*", f"{MASK_STEM}*"]

    def write(self, corpus: Corpus) -> Written:
        slices = corpus.slices(self.token_per_file)
        files = []
        bounds = []
        masks = []
        for number, (piece, rows) in enumerate(zip(slices, corpus.rows_by_slice(slices), strict=True)):
            files.append(OutputFile(f"{corpus.folder}{IDS_STEM}{number:04d}.npy", [piece.tokens]))
            bounds.append(OutputFile(f"{corpus.folder}{IDS_STEM}{number:04d}.csv.gz", _bounds_as_csv(rows)))
            if piece.mask is not None:
                masks.append(OutputFile(f"{corpus.folder}{MASK_STEM}{number:04d}.npy", [piece.mask]))
        return Written(self.name, files, corpus.rows(), side_files=bounds, masks=masks)

    @classmethod
    def foreign_masks(cls, files: list[Path]) -> list[Path]:
        masks = [path.with_name(MASK_STEM + path.name.removeprefix(IDS_STEM)) for path in files]
        return [path for path in masks if path.exists()]

    @classmethod
    def trainer_lines(cls, manifest: Manifest, info: TokenSetInfo, folder: Path) -> list[str]:
        parent = paths_in(folder, info)[0].parent
        arguments = [f"paths=[{str(parent / f'{IDS_STEM}*.npy')!r}]"]
        config = "NumpyFSLDatasetConfig"
        if info.masks:  # conversations are packed whole, and by default OLMo-core would cut off a long one's end
            config = "NumpyPackedFSLDatasetConfig"
            arguments.append(f"label_mask_paths=[{str(parent / f'{MASK_STEM}*.npy')!r}]")
            arguments.append("long_doc_strategy='fragment'")
        arguments.append(f"expand_glob=True, dtype={info.dtype!r}, sequence_length=2048")
        arguments.append(f"tokenizer={_tokenizer_config(manifest.tokenizer, info)}")
        return [f"{config}({', '.join(arguments)})"]

    @classmethod
    def trainer_notes(cls, manifest: Manifest, folder: Path) -> list[str]:
        return [
            "Keep this TokenizerConfig: with a preset's bos_token_id, OLMo-core may miss the ends of documents.",
            "If OLMo-core has read other tokens at this path, empty its work_dir: it goes by path and size alone.",
        ]


def _tokenizer_config(tokenizer: TokenizerFacts | None, info: TokenSetInfo) -> str:
    """The call that tells OLMo-core where documents end. What another tool's files left unknown is `...`."""
    markers = info.markers or MarkerIds(before=[], after=[])
    vocab_size = max(tokenizer.vocab_size, tokenizer.max_id + 1) if tokenizer else "..."
    eos: int | str = "..."
    if markers.after:
        eos = markers.after[-1]
    elif tokenizer and tokenizer.eos_id is not None:
        eos = tokenizer.eos_id
    pad = tokenizer.pad_id if tokenizer and tokenizer.pad_id is not None else eos
    # Given a BOS, it ends a document only where one follows the EOS. A conversation starts as its template has it.
    bos = markers.before[0] if markers.before and not info.masks else None
    return f"TokenizerConfig(vocab_size={vocab_size}, eos_token_id={eos}, pad_token_id={pad}, bos_token_id={bos})"


def _bounds_as_csv(blocks: Iterator[np.ndarray]) -> Iterator[bytes]:
    """A gzip file with a line "start,end" for each document."""
    packer = zlib.compressobj(1, wbits=31)  # gzip, without the time
    for rows in with_offsets(blocks):
        pairs = np.stack([rows["start"], rows["start"] + rows["length"]], axis=1)
        template = b"%d,%d\n" * len(rows)
        yield packer.compress(template % tuple(pairs.ravel().tolist()))
    yield packer.flush()
