"""Text to shuffled one-dimensional .npy arrays of token ids.

    python scripts/pre_tokenize_data.py dataset=wiki_zh token_per_file=1e9
    python scripts/pre_tokenize_data.py input=lines.txt tokenizer.path=my.model

A folder of JSONL files, such as {"title": "...", "text": "..."}, gives {prefix}_slice_{n}.npy. The files are taken
in shuffled order, and the documents of each slice are shuffled. One file, read by lines, gives {prefix}.npy.
"""

import glob
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from lmprep_common.command.main import OriginalFlags, run_preparation
from lmprep_common.formats import npy
from lmprep_common.formats.corpus import Corpus, Written, slice_bounds
from lmprep_common.formats.reordering import permutation, selection, shuffled_rows, spilled_rows
from lmprep_common.reading.inputs import find_inputs, format_of, patterns_of
from lmprep_common.running.job import Drop, Fields, Job, JobCorpus, read_options
from lmprep_common.settings import TokenSettings, at_least
from lmprep_common.text.cleaning import Cleaner
from lmprep_common.text.tokenizer import Markers, load_tokenizer


@dataclass(kw_only=True)
class Settings(TokenSettings):
    """A field with a default, added here, is a new key. The defaults of these are in conf/pre_tokenize_data.yaml."""

    prefix: str
    add_bos_token: bool
    add_eos_token: bool
    random_seed: int
    token_per_file: float = at_least(1)


def process_document(text: str, fields: Fields, settings: Settings) -> str | Drop:
    """Gets the cleaned text and the whole record. Returns the text to tokenize, or Drop("a reason")."""
    return text


def build_job(settings: Settings) -> Job:
    one_file = is_one_file(settings.input)
    unnamed = "lines" if one_file else "jsonl"
    inputs = find_inputs(settings, lambda name: format_of(name, settings.input_format, "lines", unnamed))
    tokenizer = load_tokenizer(settings.tokenizer, settings.special_tokens, settings.engine)
    markers = Markers(
        before=[tokenizer.bos_id] if settings.add_bos_token else [],
        after=[tokenizer.eos_id] if settings.add_eos_token else [],
    )

    def write(corpus: JobCorpus) -> Written:
        corpus = corpus.of_inputs(permutation(len(inputs), "files", settings.random_seed))
        slices = list(shuffled_slices(corpus, math.inf if one_file else settings.token_per_file, settings.random_seed))
        names = [settings.prefix] if one_file else [f"{settings.prefix}_slice_{n}" for n in range(len(slices))]
        files = [npy.write(f"{name}.npy", piece.tokens) for name, piece in zip(names, slices, strict=True)]
        return Written("npy", files, (rows for piece in slices for rows in piece.rows()))

    return Job(
        inputs=inputs,
        reading=read_options(settings, settings.text_key),
        clean=Cleaner(settings.ftfy, settings.normalizer, settings.engine),
        process=lambda text, fields: process_document(text, fields, settings),
        encode=lambda text: [markers.around(ids)] if len(ids := tokenizer.encode(text)) else [],
        write=write,
        dtype=npy.dtype_for(tokenizer.vocab_size, tokenizer.max_id),
        tokenizer=tokenizer,
        markers=markers,
        prefix=settings.prefix,
        file_patterns=[glob.escape(settings.prefix) + ending for ending in (".npy", "_slice_*.npy")],
    )


def shuffled_slices(corpus: Corpus, token_per_file: float, seed: int) -> Iterator[Corpus]:
    rows = spilled_rows(corpus.rows(), corpus.scratch)
    for (first, _), (stop, _) in pairwise(slice_bounds(rows.blocks(), token_per_file)):
        shuffled = shuffled_rows(rows.part(first, stop).blocks(), stop - first, corpus.scratch, seed)
        yield selection(corpus, shuffled)


def is_one_file(given: Any) -> bool:
    patterns = patterns_of(given)
    return len(patterns) == 1 and os.path.isfile(patterns[0]) and not format_of(patterns[0]).startswith(("zip", "tar"))


def adjust_flags(values: dict[str, Any]) -> None:
    """--output_file is the .npy to write for one file, and the folder to write in otherwise."""
    if output := values.pop("output_file", None):
        values["output_dir"] = output
        if is_one_file(values.get("input")):
            folder, name = os.path.split(output)
            values["output_dir"], values["prefix"] = folder or ".", name.removesuffix(".npy")


FLAGS = OriginalFlags(
    {
        "--input": "input",
        "--json-key": "text_key",
        "--sp_model_file": "tokenizer.path",
        "--add_bos_token": "add_bos_token=true",
        "--add_eos_token": "add_eos_token=true",
        "--output_file": "output_file",
        "--prefix": "prefix",
        "--token_per_file": "token_per_file",
        "--workers": "workers",
        "--random_seed": "random_seed",
    },
    defaults={"add_eos_token": "false", "prefix": "wiki_zh"},
    required=["--input"],
    adjust=adjust_flags,
)


def main() -> None:
    run_preparation("pre_tokenize_data", Settings, build_job, FLAGS)


if __name__ == "__main__":
    main()
