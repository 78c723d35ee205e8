"""Finished tokens to one training mix, by shares of tokens, in any export format and with no second tokenizing.

    python scripts/mix_tokens.py sources.web.input=tokens/web sources.web.weight=60 \\
        sources.code.input=tokens/code sources.code.weight=10,30 sources.code.max_epochs=4 total_tokens=1e9 -m
    python scripts/mix_tokens.py experiment=web_code_books dry_run=true

Validation is held out first and duplicates go next. Then each source gives its quota, and the whole is shuffled.
"""

from dataclasses import dataclass, field

import lmprep_common.api as lm


@dataclass(kw_only=True)
class Settings(lm.ExportSettings):
    sources: dict[str, lm.MixSource] = field(default_factory=dict)
    total_tokens: int | None = lm.at_least(1, None)  # Of the training split; null for the most that the shares allow.
    val_by_source: bool = False  # Write val/NAME/ for each source, in place of one val/.
    # Drop a document whose Jaccard similarity to an earlier one, of any source, is at least this, such as 0.8.
    near_dedup: float | None = None
    format: str = "megatron"
    shuffle: bool = True
    tokenizer: lm.TokenizerSettings = lm.preset(None)


def build_job(settings: Settings) -> lm.Job:
    mix = lm.Mix(settings.sources, settings.total_tokens, settings.random_seed, settings.tokenizer)
    steps = [lm.hold_out(settings.val_fraction, by_source=settings.val_by_source)]
    if settings.dedup:
        steps.append(lm.dedup)
    if settings.near_dedup is not None:
        steps.append(lm.near_dedup(settings.near_dedup))
    steps.append(mix.draw)
    if settings.shuffle:
        steps.append(lm.shuffle(settings.random_seed))
    else:
        steps.append(mix.pass_by_pass)
    return mix.job(steps, lm.format_of(settings))


def main() -> None:
    lm.main(Settings, build_job)


if __name__ == "__main__":
    main()
