"""A corpus without its short documents, as Megatron's .bin and .idx.

python my_filter.py input=my/corpus min_words=20
python my_filter.py dataset=pile tokenizer=gpt2,neox cluster=slurm world_size=30 -m
"""

from dataclasses import dataclass

import lmprep_common.api as lm


@dataclass(kw_only=True)
class Settings(lm.TokenSettings):
    ftfy: bool = True  # A default set here holds, unless a preset or the command line says otherwise.
    min_words: int = 10  # Drop documents with fewer words.


def build_job(settings: Settings) -> lm.Job:
    tokenizer = lm.tokenizer(settings)

    def long_enough(text: str, fields: lm.Fields) -> str | lm.Drop:
        return text if len(text.split()) >= settings.min_words else lm.Drop("too few words")

    steps = [lm.clean(settings), lm.each(long_enough), lm.encode(tokenizer, after=[tokenizer.eos_id])]
    return lm.job(lm.read(settings), steps, lm.Megatron("corpus"))  # corpus_text_document.bin


if __name__ == "__main__":
    lm.main(Settings, build_job)  # every shared key; the tokenizer is gpt2 unless told
