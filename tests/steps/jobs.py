"""Runs small jobs in this process, with the tiny tokenizer."""

from dataclasses import dataclass
from pathlib import Path

import lmprep_common.api as lm
from support import ROOT, TINY_EOS, TINY_FILE, ids_of, manifest_of, megatron_documents

WITH_BOS = ROOT / "tests" / "released" / "0.2" / "input" / "with-bos"  # it starts each text with <s>


@dataclass(kw_only=True)
class Settings(lm.WhereSettings, lm.TokenSettings):
    limit: int = lm.one_of(1, 2, default=1)
    blocklist: str | None = lm.tracked_file(None)


def job_with(*steps, format=None, read_keys=None, **encoding):
    """`encoding` holds the arguments of `lm.encode`."""

    def build_job(settings):
        encode = lm.encode(lm.tokenizer(settings), **({"after": [TINY_EOS]} | encoding))
        return lm.job(lm.read(settings, read_keys), [lm.where(settings), *steps, encode], format or lm.Megatron())

    return build_job


def run_here(build_job, input="in.jsonl", output_dir="out", **keys):
    keys = {"tokenizer.path": str(TINY_FILE), "workers": 0} | keys
    return lm.run(Settings, build_job, input=input, output_dir=output_dir, **keys)


def tiny_documents(texts):
    return [[*ids_of(text, TINY_FILE), TINY_EOS] for text in texts]


def written(folder="out"):
    return megatron_documents(Path(folder, "corpus_text_document"))


def counts_of(folder="out"):
    return manifest_of(folder)["streams"][0]["counts"]
