"""The documents of one meta.source."""

from dataclasses import dataclass

import lmprep_common.api as lm


@dataclass(kw_only=True)
class Settings(lm.TokenSettings):
    source: str  # The value of meta.source to keep.


def build_job(settings: Settings) -> lm.Job:
    def of_source(docs: lm.Docs) -> lm.Docs:
        return docs.drop([name != settings.source for name in docs.column("meta.source")], "another source")

    tokenizer = lm.tokenizer(settings)
    steps = [of_source, lm.clean(settings), lm.encode(tokenizer, after=[tokenizer.eos_id])]
    return lm.job(lm.read(settings), steps, lm.Megatron("corpus"))


if __name__ == "__main__":
    lm.main(Settings, build_job)
