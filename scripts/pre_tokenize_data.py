"""Text to shuffled one-dimensional .npy arrays of token ids.

    python scripts/pre_tokenize_data.py dataset=wiki_zh token_per_file=1e9
    python scripts/pre_tokenize_data.py input=lines.txt tokenizer.path=my.model

A folder of JSONL files, such as {"title": "...", "text": "..."}, gives {prefix}_slice_{n}.npy. The files are taken
in shuffled order, and the documents of each slice are shuffled. One file, read by lines, gives {prefix}.npy.
"""

from dataclasses import dataclass
from typing import Any

import lmprep_common.api as lm


@dataclass(kw_only=True)
class Settings(lm.WhereSettings, lm.TokenSettings):
    """A field added here is a new key."""

    input: Any = lm.sample("wiki")
    tokenizer: lm.TokenizerSettings = lm.preset("xlmr")
    prefix: str = "corpus"  # A folder in gives {prefix}_slice_{n}.npy; one file in gives {prefix}.npy.
    add_bos_token: bool | None = None  # Start each document with the tokenizer's BOS; null does as the tokenizer does.
    add_eos_token: bool = True  # End each document with the tokenizer's EOS.
    token_per_file: float = lm.at_least(1, 1e9)  # A slice closes with the document that brings it to this many tokens.
    random_seed: int = 1234  # Seeds the order of the files and of the documents in each slice.


def process_document(text: str, fields: lm.Fields, settings: Settings) -> str | lm.Drop:
    """Gets the cleaned text and the whole record. Returns the text to tokenize, or lm.Drop("a reason")."""
    return text


def build_job(settings: Settings) -> lm.Job:
    tokenizer = lm.tokenizer(settings)
    steps = [
        lm.where(settings),
        lm.clean(settings),
        lm.each(process_document, settings),
        lm.encode(tokenizer, after=[tokenizer.eos_id] if settings.add_eos_token else []),  # it drops empty documents
    ]
    if lm.is_one_file(settings.input):
        source = lm.read(settings, unnamed="lines")
        token_per_file = None
    else:
        source = lm.read(settings)
        token_per_file = settings.token_per_file
    return lm.job(source, steps, lm.Npy(settings.prefix, token_per_file, shuffle_seed=settings.random_seed))


def main() -> None:
    lm.main(Settings, build_job, lm.original_flags.PRE_TOKENIZE)


if __name__ == "__main__":
    main()
