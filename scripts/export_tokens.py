"""Finished tokens to another trainer's files, with no second tokenizing.

    python scripts/export_tokens.py input=DIR format=nanogpt val_fraction=0.001 shuffle=true output_dir=OUT
    python scripts/export_tokens.py input=[A,B] format=megatron dedup=true max_tokens=1e10 output_dir=OUT

Several inputs are merged in sorted order. Repeats go first; then the budget is drawn, then the rest is shuffled.
"""

from dataclasses import dataclass

import lmprep_common.api as lm


@dataclass(kw_only=True)
class Settings(lm.OutputSettings, lm.ToolSettings):
    format: str  # megatron, hdf5, npy, nanogpt or llmc.
    prefix: str = "corpus"  # Starts the names of megatron, npy and llmc files.
    val_fraction: float = lm.at_least(0, 0.0)  # The share of documents to hold out, by the hash of their source text.
    shuffle: bool = False  # Shuffle the documents across the whole corpus.
    dedup: bool = False  # Keep only the first of the documents that have the same source text and tokens.
    # At most this many tokens, train and val together, in whole documents drawn at random.
    max_tokens: int | None = lm.at_least(1, None)
    random_seed: int = 1234  # Seeds shuffle and max_tokens, but never the choice of val.
    token_per_file: int | None = lm.at_least(1, None)  # For hdf5, npy and llmc; null for 1e9, or 1e8 for llmc.


def build_job(settings: Settings) -> lm.Job:
    steps = [lm.hold_out(settings.val_fraction)]
    if settings.dedup:
        steps.append(lm.dedup)
    if settings.max_tokens:
        steps.append(lm.budget(settings.max_tokens, settings.random_seed))
    if settings.shuffle:
        steps.append(lm.shuffle(settings.random_seed))
    files = lm.format_named(settings.format, settings.prefix, settings.token_per_file)
    return lm.job(lm.finished(settings.input, settings.tokenizer), steps, files)


def main() -> None:
    lm.main(Settings, build_job)


if __name__ == "__main__":
    main()
