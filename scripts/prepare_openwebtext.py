"""OpenWebText's shards to plain text: one UTF-8 file a shard, with a blank line after each article.

    python scripts/prepare_openwebtext.py dataset=openwebtext
    python scripts/prepare_openwebtext.py input=openwebtext.tar.xz shuffle=true

It takes the folder of .xz shards, openwebtext.tar.xz or urlsf_subset*.tar as downloaded, or the Hub's Parquet files.
metadata.list names the files for the text loader. The other scripts take the output's folder as their input.
"""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

import lmprep_common.api as lm


@dataclass(kw_only=True)
class Settings(lm.JobSettings):
    """A field added here is a new key."""

    input: Any = lm.sample("openwebtext")
    shuffle: bool = False  # Shuffle the articles in each shard, and the shards in metadata.list.
    random_seed: int = 1234  # Seeds that shuffle.


def process_document(text: str, fields: lm.Fields, settings: Settings) -> str | lm.Drop:
    """Gets an article. Returns the text to write, or lm.Drop("a reason")."""
    return text


def encode(text: str) -> list[np.ndarray]:
    """Empty lines go, so that a blank line can end the article. As bytes, only ASCII whitespace is stripped."""
    lines = filter(None, map(bytes.strip, text.encode().split(b"\n")))
    return [np.frombuffer(b"\n".join([*lines, b"", b""]), np.uint8)]


def format_of(name: str) -> str | None:
    """Says how to read a file, or None to leave it out."""
    if name.lower().endswith((".xz", ".tar")):
        return "tar:auto"
    if name.lower().endswith(".parquet"):
        return "parquet"
    return None


def file_name(shard: str) -> str:
    """A name inside an archive is not ours to trust, so only the plain characters of its last part are kept."""
    name = shard.rpartition("/")[2]
    name = re.sub(r"^urlsf_subset|(\.tar)?\.xz$|\.tar$|\.parquet$", "", name, flags=re.IGNORECASE)
    name = re.sub(r"[^A-Za-z0-9_.-]", "_", name)
    return f"openwebtext-prepared-{name[:200]}.txt"


def build_job(settings: Settings) -> lm.Job:
    steps = [lm.each(process_document, settings), lm.encode_with(encode)]
    shuffle_seed = settings.random_seed if settings.shuffle else None
    files = lm.Text(file_name, "openwebtext-prepared-*.txt", shuffle_seed)
    return lm.job(lm.read(settings, only=format_of), steps, files)


def main() -> None:
    lm.main(Settings, build_job, lm.original_flags.GLUONNLP)


if __name__ == "__main__":
    main()
