"""OLMo-core's files, as open-instruct names them. Despite their ending they have no header."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lmprep_common.formats.format import Format, folder_of, rows_by_slice, slices
from lmprep_common.storage.corpus import Corpus, Written, placed
from lmprep_common.storage.disk_array import OutputFile
from lmprep_common.storage.manifest import Manifest

IDS, MASK = "token_ids_part_", "labels_mask_part_"


@dataclass
class Olmo(Format):
    """`token_ids_part_0000.npy` and so on, each with its documents' bounds and, if there is one, its mask."""

    token_per_file: float = 1e9

    name = "olmo"
    mask_bytes = 1
    separator = "required"

    def dtype(self, vocab_size: int, max_id: int) -> np.dtype:
        return np.min_scalar_type(max(vocab_size - 1, max_id))

    def patterns(self, key: str) -> list[str]:
        return [f"{IDS}*", f"{MASK}*"]

    def write(self, corpus: Corpus) -> Written:
        folder, size = folder_of(corpus), self.token_per_file
        files, masks = (
            [OutputFile(f"{folder}{stem}{n:04d}.npy", [part]) for n, part in enumerate(slices(corpus, size, array))]
            for stem, array in ((IDS, corpus.tokens), (MASK, corpus.mask))
        )
        by_file = enumerate(rows_by_slice(corpus, size))
        bounds = [OutputFile(f"{folder}{IDS}{n:04d}.csv.gz", _bounds(rows)) for n, rows in by_file]
        return Written(self.name, files, corpus.rows(), bounds, masks)

    def warnings(self, manifest: Manifest) -> list[str]:
        eos, markers = manifest.tokenizer and manifest.tokenizer.eos_id, manifest.streams[0].markers
        if not (any(recipe.chat for recipe in manifest.recipes) and markers and markers.after[-1:] == [eos]):
            return []
        return [
            f"OLMo-core's packing ends a document at every id {eos}. If the template has it after each turn, "
            "export with tokenizer.eos_id set to another token, and give OLMo-core the same."
        ]

    @staticmethod
    def trainer_line(files: list[Path], path: str) -> str:
        ids, mask = (str(files[0].parent / f"{stem}*.npy") for stem in (IDS, MASK))
        masks = f", label_mask_paths=[{mask!r}]" * mask_of(files[0]).exists()
        return f"NumpyFSLDatasetConfig(paths=[{ids!r}]{masks}, expand_glob=True, tokenizer=..., sequence_length=...)"


def mask_of(path: Path) -> Path:
    return path.with_name(MASK + path.name.removeprefix(IDS))


def _bounds(blocks: Iterator[np.ndarray]) -> Iterator[bytes]:
    packer = zlib.compressobj(1, wbits=31)  # gzip, without the time
    for rows in placed(blocks):
        pairs = np.stack([rows["start"], rows["start"] + rows["length"]], axis=1)
        yield packer.compress(b"%d,%d\n" * len(rows) % tuple(pairs.ravel().tolist()))
    yield packer.flush()
