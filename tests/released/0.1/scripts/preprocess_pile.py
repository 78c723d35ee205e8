"""Text to the HDF5 corpus that Cerebras's GptHDF5MapDataProcessor reads: one NN-00.h5 for each input file.

    python scripts/preprocess_pile.py dataset=pile -m
    python scripts/preprocess_pile.py input=my/corpus tokenizer=neox

A record is {"text": "...", "meta": {...}}. Each document is cleaned, tokenized and followed by EOS.
This script keeps the input's order: it does not shuffle. The Pile is shuffled already; export_tokens.py shuffles.
"""

import json
import subprocess
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from lmprep_common.command.main import OriginalFlags, run_preparation
from lmprep_common.formats import hdf5
from lmprep_common.formats.corpus import Written
from lmprep_common.formats.disk_array import OutputFile
from lmprep_common.reading.inputs import find_inputs, format_of
from lmprep_common.running.job import Drop, Fields, Job, JobCorpus, read_options
from lmprep_common.settings import TokenSettings
from lmprep_common.text.cleaning import Cleaner
from lmprep_common.text.tokenizer import Markers, load_tokenizer


@dataclass(kw_only=True)
class Settings(TokenSettings):
    """A field with a default, added here, is a new key. The defaults of these are in conf/preprocess_pile.yaml."""

    no_artifacts: bool


def process_document(text: str, fields: Fields, settings: Settings) -> str | Drop:
    """Gets the cleaned text and the whole record. Returns the text to tokenize, or Drop("a reason")."""
    return text


def build_job(settings: Settings) -> Job:
    inputs = find_inputs(settings, lambda name: format_of(name, settings.input_format, text="whole"))
    tokenizer = load_tokenizer(settings.tokenizer, settings.special_tokens, settings.engine)
    own, eos = tokenizer.own_markers, [tokenizer.eos_id]
    markers = Markers(own.before, own.after if own.after[-1:] == eos else own.after + eos)

    def write(corpus: JobCorpus) -> Written:
        count = len(inputs)
        files = (hdf5.write(hdf5.file_name(n, count), corpus.of_inputs([n]).tokens) for n in range(count))
        return Written("hdf5", files, corpus.rows(), [] if settings.no_artifacts else [artifacts(settings)])

    return Job(
        inputs=inputs,
        reading=read_options(settings, settings.text_key),
        clean=Cleaner(settings.ftfy, settings.normalizer, settings.engine),
        process=lambda text, fields: process_document(text, fields, settings),
        encode=lambda text: [markers.around(tokenizer.encode(text))],  # an empty document is a lone EOS
        write=write,
        dtype=hdf5.dtype_for(tokenizer.vocab_size, tokenizer.max_id),
        tokenizer=tokenizer,
        markers=markers,
        file_patterns=[hdf5.NAMES],
    )


def artifacts(settings: Settings) -> OutputFile:
    commit = None
    with suppress(OSError, subprocess.CalledProcessError):  # not in a git checkout
        git = ["git", "-C", str(Path(__file__).parent), "rev-parse", "HEAD"]
        commit = subprocess.check_output(git, text=True, stderr=subprocess.DEVNULL).strip()
    content = json.dumps({"args": asdict(settings), "git_state": commit}, indent=2, default=str)
    return OutputFile("preprocessing_args.json", [content.encode()])


FLAGS = OriginalFlags(
    {
        "--input_path": "input*",
        "--output_dir": "output_dir",
        "--tokenizer": "tokenizer.path",
        "--eos_id": "tokenizer.eos_id",
        "--normalizer": "normalizer",
        "--no_ftfy": "ftfy=false",
        "--overwrite_output": "overwrite=true",
        "--rank": "rank",
        "--world_size": "world_size",
        "--no_artifacts": "no_artifacts=true",
    },
    defaults={"rank": "0"},
    required=["--input_path"],
)


def main() -> None:
    run_preparation("preprocess_pile", Settings, build_job, FLAGS)


if __name__ == "__main__":
    main()
