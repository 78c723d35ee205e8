"""Records in, the kept records out, with all their fields, as JSONL or Parquet. Any script can read the result.

    python scripts/filter_documents.py input=my/corpus 'where.meta.language=[en,de]' where_min.meta.score=3
    python scripts/filter_documents.py input=my/corpus format=parquet ftfy=true decontaminate=my/evals

A record is {"text": "...", "meta": {...}}. To keep a classifier's score, add a step that calls docs.set_column.
"""

from dataclasses import dataclass

import lmprep_common.api as lm


@dataclass(kw_only=True)
class Settings(lm.WhereSettings, lm.CleaningSettings):
    """A field added here is a new key."""

    format: str = lm.one_of("jsonl", "parquet", default="jsonl")  # jsonl or parquet.
    compression: str = lm.one_of("zstd", "gzip", "none", default="zstd")  # zstd, gzip or none.
    bytes_per_file: int = lm.at_least(1, 10**9)  # A large input gets a further file after about this many bytes.


def process_document(text: str, fields: lm.Fields, settings: Settings) -> str | lm.Drop:
    """Gets the cleaned text and the whole record, read-only. Returns the text to write, or lm.Drop("a reason")."""
    return text


def build_job(settings: Settings) -> lm.Job:
    source = lm.read(settings)
    steps = [lm.where(settings), lm.clean(settings), lm.each(process_document, settings)]
    return lm.job(source, steps, lm.Documents(settings.format, settings.compression, settings.bytes_per_file))


def main() -> None:
    lm.main(Settings, build_job)


if __name__ == "__main__":
    main()
