"""Decides whether a chat output that was made by earlier rules is still the output of its command.

Those rules misread some records without leaving a trace in the manifest, so only encoding the input again can tell.
"""

import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from lmprep_common import UserError
from lmprep_common.reading.segments import read_segment, segment_count
from lmprep_common.steps.encoded_batch import KeyTokens
from lmprep_common.steps.pipeline import Pipeline
from lmprep_common.storage.manifest import MANIFEST, TABLE, Manifest
from lmprep_common.tokens.finding import token_sets_of
from lmprep_common.tokens.token_set import TokenSet

log = logging.getLogger(__name__)

RULES = 2  # It stands in `Recipe.chat`, and rises when a record may give other tokens than before.


def require_same_tokens(pipeline: Pipeline, manifest: Manifest, folder: Path) -> None:
    """Refuses a finished output of earlier rules, unless today's give the same ids and mask."""
    if any(recipe.chat and recipe.chat.get("rules") == RULES for recipe in manifest.recipes):
        return
    log.info("%s was made by earlier rules for chat. Checking that today's give the same tokens.", folder)
    stem = manifest.streams[0].table.removesuffix(TABLE)
    (stored,) = token_sets_of(folder / f"{stem}{MANIFEST}")
    try:
        difference = _first_difference(_encoded(pipeline), stored)
    except UserError as error:
        difference = f"today it has a bad record: {str(error).partition('. on_bad_record=')[0]}"
    if difference:
        raise UserError(
            f"{folder} was made by earlier rules for chat, which misread some records, and {difference}. "
            "It still opens and exports. To make it by today's rules, give another output_dir, or overwrite=true."
        )


def _encoded(pipeline: Pipeline) -> Iterator[KeyTokens]:
    for file in pipeline.inputs:
        for segment in range(segment_count(file, pipeline.options.batch_bytes)):
            for batch in read_segment(file, segment, pipeline.options):
                yield pipeline.encode(batch, np.dtype(np.int64)).keys[0]


def _first_difference(batches: Iterator[KeyTokens], stored: TokenSet) -> str | None:
    stored_ids = stored.tokens
    start = 0
    for batch in batches:
        stop = start + len(batch.ids)
        if stop > len(stored_ids):
            return "today its input gives more tokens"
        if not np.array_equal(batch.ids, stored_ids.read(start, stop)):
            return "today its input gives other tokens"
        if batch.mask is None or not np.array_equal(batch.mask, stored.loss_mask.read(start, stop)):
            return "today its input gives another mask"
        start = stop
    if start < len(stored_ids):
        return "today its input gives fewer tokens"
    return None
