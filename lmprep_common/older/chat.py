"""Decides whether a chat output that was made by earlier rules is still the output of its command.

Those rules misread some records without leaving a trace in the manifest, so only encoding the input again can tell.
"""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from lmprep_common import UserError
from lmprep_common.reading.files import InputFile
from lmprep_common.reading.segments import read_segment, segment_count
from lmprep_common.steps.encoded_batch import KeyData
from lmprep_common.steps.pipeline import Pipeline
from lmprep_common.storage.manifest import MANIFEST, TABLE, Manifest
from lmprep_common.tokens.finding import token_sets_of
from lmprep_common.tokens.token_set import TokenSet

log = logging.getLogger(__name__)


def problem_with(pipeline: Pipeline, inputs: Sequence[InputFile], manifest: Manifest, folder: Path) -> str | None:
    """Says how the stored ids and mask differ from those that `inputs` give today, if they do."""
    log.info("%s was made by earlier rules for chat. Checking that today's give the same tokens.", folder)
    stem = manifest.streams[0].table.removesuffix(TABLE)
    (stored,) = token_sets_of(folder / f"{stem}{MANIFEST}")
    try:
        difference = _first_difference(_encoded(pipeline, inputs), stored)
    except UserError as error:
        difference = f"today it has a bad record: {str(error).removesuffix('.')}"
    if not difference:
        return None
    return f"whose earlier rules for chat misread some records, and {difference}."


def _encoded(pipeline: Pipeline, inputs: Sequence[InputFile]) -> Iterator[KeyData]:
    for file in inputs:
        for segment in range(segment_count(file, pipeline.options.batch_bytes)):
            for batch in read_segment(file, segment, pipeline.options):
                yield pipeline.encode(batch, np.dtype(np.int64)).keys[0]


def _first_difference(batches: Iterator[KeyData], stored: TokenSet) -> str | None:
    stored_ids = stored.tokens
    start = 0
    for batch in batches:
        stop = start + len(batch.values)
        if stop > len(stored_ids):
            return "today its input gives more tokens"
        if not np.array_equal(batch.values, stored_ids.read(start, stop)):
            return "today its input gives other tokens"
        if batch.mask is None or not np.array_equal(batch.mask, stored.loss_mask.read(start, stop)):
            return "today its input gives another mask"
        start = stop
    if start < len(stored_ids):
        return "today its input gives fewer tokens"
    return None
