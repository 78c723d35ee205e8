"""Finished tokens to another trainer's files, with no second tokenizing.

    python scripts/export_tokens.py input=DIR format=nanogpt val_fraction=0.001 shuffle=true output_dir=OUT
    python scripts/export_tokens.py input=[A,B] format=megatron dedup=true max_tokens=1e10 output_dir=OUT
    python scripts/export_tokens.py input=DIR format=parquet pack=2049 output_dir=OUT

Inputs are merged in sorted order. Duplicates go first, then the budget is drawn; the rest is shuffled or packed.
"""

from dataclasses import dataclass

import lmprep_common.api as lm


@dataclass(kw_only=True)
class Settings(lm.ExportSettings, lm.OutputSettings, lm.ToolSettings):
    # Drop a document whose Jaccard similarity to an earlier one is at least this, such as 0.8.
    near_dedup: float | None = None
    # At most this many tokens, train and val together, in whole documents drawn at random.
    max_tokens: int | None = lm.at_least(1, None)


def build_job(settings: Settings) -> lm.Job:
    steps = [lm.hold_out(settings.val_fraction)]
    if settings.dedup:
        steps.append(lm.dedup)
    if settings.near_dedup is not None:
        steps.append(lm.near_dedup(settings.near_dedup))
    if settings.max_tokens:
        steps.append(lm.budget(settings.max_tokens, settings.random_seed))
    if settings.shuffle:
        steps.append(lm.shuffle(settings.random_seed))
    source = lm.finished(settings.input, settings.tokenizer, settings.dtype)
    return lm.job(source, steps, lm.format_of(settings))


def main() -> None:
    lm.main(Settings, build_job)


if __name__ == "__main__":
    main()
