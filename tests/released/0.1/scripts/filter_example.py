"""A copy of preprocess_pile.py with a filter of its own. docs/copying.md walks through it.

    python scripts/filter_example.py min_words=20
    python scripts/filter_example.py min_words=5,20,30 -m

Only `Settings` and `process_document` are new. The original's flags and preprocessing_args.json are left out.
"""

from dataclasses import dataclass

from lmprep_common.command.main import run_preparation
from lmprep_common.formats import hdf5
from lmprep_common.formats.corpus import Written
from lmprep_common.reading.inputs import find_inputs, format_of
from lmprep_common.running.job import Drop, Fields, Job, JobCorpus, read_options
from lmprep_common.settings import TokenSettings
from lmprep_common.text.cleaning import Cleaner
from lmprep_common.text.tokenizer import Markers, load_tokenizer


@dataclass(kw_only=True)
class Settings(TokenSettings):
    no_artifacts: bool  # a key of conf/preprocess_pile.yaml, which this copy shares
    min_words: int = 10  # Drop documents with fewer words, counted between spaces.
    min_letter_share: float = 0.5  # Drop documents in which fewer of the characters are letters.


def process_document(text: str, fields: Fields, settings: Settings) -> str | Drop:
    """Gets the cleaned text and the whole record. Returns the text to tokenize, or Drop("a reason")."""
    if len(text.split(maxsplit=settings.min_words)) < settings.min_words:
        return Drop("too few words")
    if sum(map(str.isalpha, text)) < settings.min_letter_share * len(text):
        return Drop("too few letters")
    return text


def build_job(settings: Settings) -> Job:
    inputs = find_inputs(settings, lambda name: format_of(name, settings.input_format, text="whole"))
    tokenizer = load_tokenizer(settings.tokenizer, settings.special_tokens, settings.engine)
    own, eos = tokenizer.own_markers, [tokenizer.eos_id]
    markers = Markers(own.before, own.after if own.after[-1:] == eos else own.after + eos)

    def write(corpus: JobCorpus) -> Written:
        count = len(inputs)
        files = (hdf5.write(hdf5.file_name(n, count), corpus.of_inputs([n]).tokens) for n in range(count))
        return Written("hdf5", files, corpus.rows())

    return Job(
        inputs=inputs,
        reading=read_options(settings, settings.text_key),
        clean=Cleaner(settings.ftfy, settings.normalizer, settings.engine),
        process=lambda text, fields: process_document(text, fields, settings),
        encode=lambda text: [markers.around(tokenizer.encode(text))],
        write=write,
        dtype=hdf5.dtype_for(tokenizer.vocab_size, tokenizer.max_id),
        tokenizer=tokenizer,
        markers=markers,
        file_patterns=[hdf5.NAMES],
    )


if __name__ == "__main__":
    run_preparation("preprocess_pile", Settings, build_job)
