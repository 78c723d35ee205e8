"""Text to the HDF5 corpus that Cerebras's GptHDF5MapDataProcessor reads: one NN-00.h5 for each input file.

    python scripts/preprocess_pile.py dataset=pile -m
    python scripts/preprocess_pile.py input=my/corpus tokenizer=neox

A record is {"text": "...", "meta": {...}}. Each document is cleaned, tokenized and followed by EOS.
This script keeps the input's order: it does not shuffle. The Pile is shuffled already; export_tokens.py shuffles.
"""

import json
import subprocess
from dataclasses import dataclass
from pathlib import Path

import lmprep_common.api as lm


@dataclass(kw_only=True)
class Settings(lm.WhereSettings, lm.TokenSettings):
    """A field added here is a new key."""

    ftfy: bool = True
    no_artifacts: bool = False  # Leave out preprocessing_args.json.


def process_document(text: str, fields: lm.Fields, settings: Settings) -> str | lm.Drop:
    """Gets the cleaned text and the whole record. Returns the text to tokenize, or lm.Drop("a reason")."""
    return text


def build_job(settings: Settings) -> lm.Job:
    source = lm.read(settings, txt="whole")
    tokenizer = lm.tokenizer(settings)
    before, after = tokenizer.own_markers_and_eos()  # what it puts around a text, such as [CLS] and [SEP], and EOS
    steps = [
        lm.where(settings),
        lm.clean(settings),
        lm.each(process_document, settings),
        lm.encode(tokenizer, before, after, keep_empty=True),  # an empty document is a lone EOS
    ]
    side_files = [] if settings.no_artifacts else [artifacts(settings)]
    return lm.job(source, steps, lm.Hdf5(side_files=side_files))  # 00-00.h5, 01-00.h5, ...


def artifacts(settings: Settings) -> lm.OutputFile:
    git = ["git", "-C", str(Path(__file__).parent), "rev-parse", "HEAD"]
    try:
        commit = subprocess.check_output(git, text=True, stderr=subprocess.DEVNULL).strip()
    except (OSError, subprocess.CalledProcessError):  # not in a git checkout
        commit = None
    content = json.dumps({"args": settings.as_dict(), "git_state": commit}, indent=2)
    return lm.OutputFile("preprocessing_args.json", [content.encode()])


def main() -> None:
    lm.main(Settings, build_job, lm.original_flags.CEREBRAS)


if __name__ == "__main__":
    main()
