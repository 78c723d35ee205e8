"""What an export or a mix will take, and what its dry run prints."""

import shlex
from collections.abc import Sequence
from typing import NamedTuple

from lmprep_common.export.inputs import ExportInput
from lmprep_common.export.pack import PackingRequest
from lmprep_common.formats.format import Format
from lmprep_common.run.estimate import ORDERING_BYTES, Estimate
from lmprep_common.storage.corpus import PIECE_ROW, TABLE_ROW
from lmprep_common.storage.manifest import Share

_PACKING_BYTES = 2 * PIECE_ROW.itemsize  # of a piece in the tables, and about twice that again while they are sorted


class Size(NamedTuple):
    documents: int
    tokens: int


def input_size(inputs: Sequence[ExportInput]) -> Size:
    """What the inputs hold, as far as that is known without reading them."""
    documents = sum(each.token_set.info.counts.written for each in inputs)
    return Size(documents, sum(len(each.token_set.tokens) for each in inputs))


def disk_estimate(
    inputs: Sequence[ExportInput],
    output: Size,
    *,
    format: Format,
    token_bytes: int,
    packing: PackingRequest | None,
    step_bytes: int,
) -> Estimate:
    """The disk for an output of this size. `step_bytes` is what the steps need for each document of the inputs."""
    if any(each.token_set.has_mask for each in inputs):
        token_bytes += format.mask_bytes
    table_bytes = 0
    if packing:
        table_bytes = _PACKING_BYTES * (output.documents + output.tokens // packing.length)
    output_bytes = output.tokens * token_bytes + table_bytes
    output_bytes += output.documents * (TABLE_ROW.itemsize + format.index_bytes)
    documents_read = input_size(inputs).documents
    scratch_bytes = 2 * table_bytes + ORDERING_BYTES * max(output.documents, documents_read)
    scratch_bytes += step_bytes * documents_read
    return Estimate(output_bytes=output_bytes, peak_bytes=output_bytes + scratch_bytes)


def megatron_blend(inputs: Sequence[ExportInput], shares: Sequence[Share]) -> str:
    """The flags with which Megatron would blend a mix's sources itself. Pairs share a source's weight by size."""
    total_weight = sum(share.weight for share in shares)
    words = ["--data-path"]
    for share in shares:
        if not share.weight:
            continue
        token_sets = [each.token_set for each in inputs if each.mix_source == share.name and not each.validation_name]
        if any(token_set.index.layouts != {"mmap"} for token_set in token_sets):
            return f"Megatron could not blend these itself: {share.name} is not in its mmap format."
        if any(token_set.has_mask for token_set in token_sets):
            return f"Megatron could not blend these itself: it would ignore the loss mask of {share.name}."
        tokens = sum(len(token_set.tokens) for token_set in token_sets)
        for token_set in token_sets:
            for path, piece in zip(token_set.token_files, token_set.pieces, strict=True):
                if len(piece):
                    weight = share.weight / total_weight * len(piece) / tokens
                    words += [f"{weight:.6g}", str(path.with_suffix(""))]
    # Megatron's own split cuts by position, so it would validate on documents that a source holds twice.
    return shlex.join([*words, "--split", "100,0,0"])
