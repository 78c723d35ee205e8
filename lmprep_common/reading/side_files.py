"""Tells a corpus from what lies beside it, by names alone."""

import re

from lmprep_common.reading.detect import format_of
from lmprep_common.reading.readers.registry import PLAIN_TEXT_FORMATS

_FLAGS = re.VERBOSE | re.IGNORECASE
NO_DATA_FOLDER = re.compile(
    r"[.].* | __MACOSX | __pycache__ | _temporary | _delta_log | _spark_metadata | .*[.](bak|orig) | .*~", _FLAGS
)
# Also left out of archives.
NON_DATA_NAMES = re.compile(
    r"""(readme|licen[cs]e|notice|copying|citation|sha\d+sums|md5sums)([.](md|txt|rst|cff|html))?
    | (?-i:README|LICEN[CS]E|CHANGELOG)([-_.][a-z][-_.a-z]*)?(?<!json)(?<!jsonl)(?<!csv)(?<!parquet)(?<!z)(?<!zst)
    | _SUCCESS | _(common_)?metadata | _(committed|started)_.* | thumbs[.]db | desktop[.]ini""",
    _FLAGS,
)
_NOT_DATA = re.compile(
    r"""[.].* | dataset_(infos?|dict)[.]json | cache-[0-9a-f]{16}.*[.]arrow | .*[.](md5|sha\d+|crc|ipynb|bak|orig) | .*~
    | ~[$].* | (.*[.])?(manifest[.]json|documents[.]table|tokenizer[.]saved|bad_records[.]log)
    | preprocessing_args[.]json | metadata[.]list | report[.]html | .*[.](h5|bin|idx|npy)""",
    _FLAGS,
)
# These could be documents in a corpus of text files.
_NOT_DATA_BESIDE_RECORDS = re.compile(
    r"""(readme|licen[cs]e|notice|citation|change(s|log)|contributing|authors|terms|urls?|files|filelist|checksums?
    |requirements)([-_.].*)?[.](md|txt|rst) | .*[.](py|sh|ya?ml|toml|lock|bib|png|jpe?g|gif|svg)""",
    _FLAGS,
)
_HUB_CACHE_INTERNALS = re.compile(r"/(datasets|models)--[^/]+/(blobs|refs)/")


def data_among(formats: dict[str, str], pattern: str) -> list[str]:
    """The data among files that a folder or glob gave. They are the keys of `formats`."""
    named = set(pattern.split("/"))  # a folder that the user wrote out is entered whatever it is called
    has_records = any(_is_named_as_records(path, format) for path, format in formats.items())
    samples = () if "sample" in named else _samples_of_data(list(formats))

    def is_data(path: str) -> bool:
        *folders, name = path.split("/")
        if NON_DATA_NAMES.fullmatch(name) or _NOT_DATA.fullmatch(name):
            return False
        if has_records and _NOT_DATA_BESIDE_RECORDS.fullmatch(name):
            return False
        if any(NO_DATA_FOLDER.fullmatch(folder) for folder in folders if folder not in named):
            return False
        if _HUB_CACHE_INTERNALS.search(f"/{path}") and "blobs" not in named:
            return False
        return not f"/{path}".startswith(samples)

    return list(filter(is_data, formats))


def _is_named_as_records(path: str, format: str) -> bool:
    if format in PLAIN_TEXT_FORMATS or _NOT_DATA.fullmatch(path.rpartition("/")[2]):
        return False
    return bool(format_of(path, text="", unnamed=""))


def _samples_of_data(paths: list[str]) -> tuple[str, ...]:
    """A Hub repository keeps samples of its data/ in sample/. These are such folders, each with a slash before it."""
    roots = {f"/{path}".rpartition("/data/")[0] for path in paths if "/data/" in f"/{path}"}
    return tuple(f"{root}/sample/" for root in roots)
