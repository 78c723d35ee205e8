"""OpenWebText's shards to plain text: one UTF-8 file a shard, with a blank line after each article.

    python scripts/prepare_openwebtext.py dataset=openwebtext
    python scripts/prepare_openwebtext.py input=openwebtext.tar.xz shuffle=true

It takes the folder of .xz shards, or openwebtext.tar.xz or urlsf_subset*.tar as downloaded. metadata.list names the
files for the text loader. The other scripts read them with input_format=blocks.
"""

import re
from dataclasses import dataclass

import numpy as np

from lmprep_common import UserError
from lmprep_common.command.main import OriginalFlags, run_preparation
from lmprep_common.formats.corpus import Corpus, Written
from lmprep_common.formats.disk_array import OutputFile
from lmprep_common.formats.reordering import permutation, selection, shuffled_rows
from lmprep_common.reading.inputs import find_inputs
from lmprep_common.running.job import Drop, Fields, Job, JobCorpus, read_options
from lmprep_common.settings import JobSettings
from lmprep_common.text.cleaning import Cleaner


@dataclass(kw_only=True)
class Settings(JobSettings):
    """A field with a default, added here, is a new key. The defaults of these are in conf/prepare_openwebtext.yaml."""

    shuffle: bool
    random_seed: int


def process_document(text: str, fields: Fields, settings: Settings) -> str | Drop:
    """Gets an article. Returns the text to write, or Drop("a reason")."""
    return text


def encode(text: str) -> list[np.ndarray]:
    """Empty lines go, so that a blank line can end the article. As bytes, only ASCII whitespace is stripped."""
    lines = filter(None, map(bytes.strip, text.encode().split(b"\n")))
    return [np.frombuffer(b"\n".join([*lines, b"", b""]), np.uint8)]


def file_name(shard: str) -> str:
    """A name inside an archive is not ours to trust, so only the plain characters of its last part are kept."""
    name = re.sub(r"^urlsf_subset|(\.tar)?\.xz$|\.tar$", "", shard.rpartition("/")[2], flags=re.IGNORECASE)
    return f"openwebtext-prepared-{re.sub(r'[^A-Za-z0-9_.-]', '_', name)[:200]}.txt"


def build_job(settings: Settings) -> Job:
    def write(corpus: JobCorpus) -> Written:
        shards: dict[str, Corpus] = {}
        for shard, articles in corpus.by_member():
            if (name := file_name(shard)) in shards:
                raise UserError(f"Two shards would become {name}. Is {shard} there both packed and unpacked?")
            shards[name] = articles
        if settings.shuffle:
            for name, part in shards.items():
                shards[name] = selection(
                    part, shuffled_rows(part.rows(), part.documents, part.scratch, name, settings.random_seed)
                )
        names = listed = sorted(shards)
        if settings.shuffle:
            listed = [names[number] for number in permutation(len(names), settings.random_seed)]
        files = [OutputFile(name, shards[name].tokens.chunks()) for name in listed]
        metadata = OutputFile("metadata.list", ["".join(f"{name}\n" for name in listed).encode()])
        return Written("text", files, (rows for name in listed for rows in shards[name].rows()), [metadata])

    return Job(
        inputs=find_inputs(settings, lambda name: "tar:auto" if name.lower().endswith((".xz", ".tar")) else None),
        reading=read_options(settings, "text"),
        clean=Cleaner(use_ftfy=False, normalizer=None),
        process=lambda text, fields: process_document(text, fields, settings),
        encode=encode,
        write=write,
        dtype=np.dtype(np.uint8),
        tokenizer=None,
        file_patterns=["openwebtext-prepared-*.txt", "metadata.list"],
    )


FLAGS = OriginalFlags(
    {
        "-i": "input",
        "--input": "input",
        "-o": "output_dir",
        "--output": "output_dir",
        "--num_process": "workers",
        "--shuffle": "shuffle=true",
    },
    defaults={"output_dir": "openwebtext"},
    required=["--input"],
)


def main() -> None:
    run_preparation("prepare_openwebtext", Settings, build_job, FLAGS)


if __name__ == "__main__":
    main()
