"""preprocess_pile.py's HDF5 corpus, with a filter of its own. docs/copying.md walks through it.

python scripts/filter_example.py min_words=20
python scripts/filter_example.py min_words=5,20,30 -m
"""

from dataclasses import dataclass

import lmprep_common.api as lm


@dataclass(kw_only=True)
class Settings(lm.WhereSettings, lm.TokenSettings):
    ftfy: bool = True
    min_words: int = 10  # Drop documents with fewer words, counted between spaces.
    min_letter_share: float = 0.5  # Drop documents in which fewer of the characters are letters.


def process_document(text: str, fields: lm.Fields, settings: Settings) -> str | lm.Drop:
    """Gets the cleaned text and the whole record. Returns the text to tokenize, or lm.Drop("a reason")."""
    if len(text.split(maxsplit=settings.min_words)) < settings.min_words:
        return lm.Drop("too few words")
    if sum(map(str.isalpha, text)) < settings.min_letter_share * len(text):
        return lm.Drop("too few letters")
    return text


def build_job(settings: Settings) -> lm.Job:
    tokenizer = lm.tokenizer(settings)
    before, after = tokenizer.own_markers_and_eos()  # what it puts around a text, such as [CLS] and [SEP], and EOS
    steps = [
        lm.where(settings),
        lm.clean(settings),
        lm.each(process_document, settings),
        lm.encode(tokenizer, before, after, keep_empty=True),
    ]
    return lm.job(lm.read(settings, txt="whole"), steps, lm.Hdf5())  # 00-00.h5, 01-00.h5, ...


if __name__ == "__main__":
    lm.main(Settings, build_job)
