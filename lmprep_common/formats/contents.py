"""What a job tells a format, before any work, about the tokens that it will hand over."""

from dataclasses import dataclass
from typing import NamedTuple

from lmprep_common.formats.chunking import Chunking
from lmprep_common.storage.manifest import MarkerIds


class Vocabulary(NamedTuple):
    size: int
    max_id: int  # at least size - 1, and more where the ids have gaps


@dataclass(frozen=True, kw_only=True)
class Contents:
    """The argument of `Format.check`. None stands for what the job does not know, or not yet."""

    keys: tuple[str, ...] = ("text",)  # the JSON keys, each of which gets files of its own
    vocabulary: Vocabulary | None = None
    markers: MarkerIds | None = None  # the ids around each document
    has_script_ids: bool = False  # a script's code makes the ids or may change them, so the markers need not hold
    has_script_texts: bool = False  # a script's step may change the texts, and so add a separator to them
    has_mask: bool = False
    sentences: bool | None = None  # whether documents are split into several sequences
    chunking: Chunking | None = None  # by which the sequences are padded
    row_length: int | None = None  # if the documents are packed into rows
    is_export: bool = False  # so the documents no longer follow input files
    origin: str = "The encoding step"  # starts a sentence about where the tokens come from
