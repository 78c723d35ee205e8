"""Finished tokens to another trainer's files, with no second tokenizing.

    python scripts/export_tokens.py input=DIR format=nanogpt val_fraction=0.001 shuffle=true output_dir=OUT
    python scripts/export_tokens.py input=[A,B] format=megatron dedup=true max_tokens=1e10 output_dir=OUT

Several inputs are merged in sorted order. Repeats go first; then the budget is drawn, then the rest is split.
"""

import glob
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from lmprep_common import UserError
from lmprep_common.command.main import run_tool
from lmprep_common.formats import flat, hdf5, megatron, npy
from lmprep_common.formats.corpus import Corpus, slice_bounds
from lmprep_common.formats.disk_array import OutputFile
from lmprep_common.formats.reordering import shuffled_rows
from lmprep_common.running.output import Script
from lmprep_common.scripts.tools import choosing
from lmprep_common.scripts.tools.choosing import Side
from lmprep_common.scripts.tools.exporting import Export
from lmprep_common.settings import OutputSettings, ToolSettings, at_least, one_of


@dataclass(kw_only=True)
class Settings(OutputSettings, ToolSettings):
    """The defaults of these are in conf/export_tokens.yaml."""

    prefix: str
    shuffle: bool
    dedup: bool
    random_seed: int
    format: str = one_of("megatron", "hdf5", "npy", "nanogpt", "llmc")
    val_fraction: float = at_least(0)
    max_tokens: int | None = at_least(1)
    token_per_file: int | None = at_least(1)


def choose(corpus: Corpus, settings: Settings) -> list[Side]:
    count, scratch, seed = corpus.documents, corpus.scratch, settings.random_seed
    split = choosing.Split(settings.val_fraction)
    rows = split.counting("read", corpus.rows())
    if settings.dedup:
        rows = split.counting("duplicate", choosing.without_repeats(rows, count, scratch))
    if settings.max_tokens:
        rows = split.counting(
            "over max_tokens", choosing.within_budget(rows, count, scratch, settings.max_tokens, seed)
        )
    if settings.shuffle:
        rows = shuffled_rows(rows, count, scratch, seed)
    elif settings.dedup or settings.max_tokens:
        rows = choosing.in_input_order(rows, count, scratch, len(corpus.tokens))
    return split.sides(corpus, rows)


def dtype_for(format: str, vocab_size: int, max_id: int) -> np.dtype:
    if format == "nanogpt":
        return flat.NANOGPT_DTYPE
    if format == "llmc":
        return flat.llmc_dtype_for(max_id)
    return {"megatron": megatron, "hdf5": hdf5, "npy": npy}[format].dtype_for(vocab_size, max_id)


def files_for(corpus: Corpus, side: str, settings: Settings) -> Iterable[OutputFile]:
    tokens, prefix = corpus.tokens, settings.prefix
    if settings.format == "nanogpt":
        return [flat.write_nanogpt(f"{side}.bin", tokens)]
    if settings.format == "llmc":  # documents run across its shards
        size = min(settings.token_per_file or 10**8, flat.LLMC_MOST_TOKENS)
        shards = [tokens.part(start, min(start + size, len(tokens))) for start in range(0, len(tokens), size)]
        return [flat.write_llmc(f"{prefix}_{side}_{n:06d}.bin", shard) for n, shard in enumerate(shards)]
    folder = f"{side}/" if settings.val_fraction else ""
    if settings.format == "megatron":
        level = "sentence" if len(corpus.sequence_lengths) > corpus.documents else "document"
        return megatron.write(f"{folder}{prefix}_text_{level}", corpus)
    bounds = slice_bounds(corpus.rows(), settings.token_per_file or 10**9)
    slices = [tokens.part(start, stop) for (_, start), (_, stop) in pairwise(bounds)]
    if settings.format == "hdf5":
        return (hdf5.write(folder + hdf5.file_name(n, len(slices)), piece) for n, piece in enumerate(slices))
    return [npy.write(f"{folder}{prefix}_slice_{n}.npy", piece) for n, piece in enumerate(slices)]


def export(settings: Settings, script: Script) -> None:
    if settings.val_fraction >= 1:
        raise UserError(f"val_fraction={settings.val_fraction} must be below 1.")
    prefix = glob.escape(settings.prefix)
    names = {
        "megatron": [f"{prefix}_text_*.bin", f"{prefix}_text_*.idx"],
        "hdf5": [hdf5.NAMES],
        "npy": [f"{prefix}_slice_*.npy"],
        "nanogpt": ["train.bin", "val.bin"],
        "llmc": [f"{prefix}_train_*.bin", f"{prefix}_val_*.bin"],
    }[settings.format]
    plan = Export(
        format=settings.format,
        prefix="" if settings.format in ("hdf5", "nanogpt") else settings.prefix,
        file_patterns=[folder + name for folder in ("", "train/", "val/") for name in names],
        dtype_for=lambda vocab_size, max_id: dtype_for(settings.format, vocab_size, max_id),
        choose=lambda corpus: choose(corpus, settings),
        files_for=lambda corpus, side: files_for(corpus, side, settings),
    )
    plan.run(settings, settings.tokenizer, script)


def main() -> None:
    run_tool("export_tokens", Settings, export)


if __name__ == "__main__":
    main()
