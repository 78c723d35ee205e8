"""A mix: an export of several named sources, with a step that draws their shares."""

# ruff: noqa: RUF009  # the calls in MixSource give fields

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lmprep_common import UserError
from lmprep_common.export.draw import Draw, Supply, repeated
from lmprep_common.export.inputs import ExportInput, finished, most_used_file
from lmprep_common.export.job import ExportJob, Target
from lmprep_common.export.quotas import MixRequest
from lmprep_common.export.rows import Rows, RowStep
from lmprep_common.export.splits import dealt_out
from lmprep_common.formats.format import Format
from lmprep_common.keys import location, main_value
from lmprep_common.messages import format_bytes
from lmprep_common.run.estimate import free_bytes
from lmprep_common.settings import TokenizerSettings
from lmprep_common.storage.corpus import ROW
from lmprep_common.storage.disk_array import close_files, from_file
from lmprep_common.storage.manifest import Share
from lmprep_common.storage.row_order import sorted_rows

NOT_DRAWN = "not drawn"
_LEAST_TOKEN_BYTES = 2


@dataclass(kw_only=True)
class MixSource:
    """The keys under `sources.NAME`."""

    # A finished output's folder, a token file or prefix, a glob, or [a,list,of,them].
    input: Any = location()
    weight: float = main_value()  # Its share of the tokens, as a part of the sum of all weights.
    max_epochs: float = 1.0  # How often it may be used.
    dtype: str | None = None  # Of another tool's files without a header or index, such as uint16.


class Mix:
    """Opens the sources of a mix of `total` training tokens. Its methods give two steps, and the job.

    The sources are taken in the order of their names, so that the order of a command's keys does not matter.
    """

    def __init__(self, sources: dict[str, MixSource], total: int | None, seed: int, tokenizer: TokenizerSettings):
        if not sources:
            raise UserError("Name the sources, as in sources.web.input=tokens/web sources.web.weight=60.")
        self._seed = seed
        self._inputs: list[ExportInput] = []
        shares = []
        for name, source in sorted(sources.items()):
            if not (0 <= source.weight < math.inf and 0 < source.max_epochs < math.inf):
                raise UserError(f"sources.{name} needs a finite weight of at least 0, and a finite max_epochs above 0.")
            try:
                inputs = finished(source.input, tokenizer, source.dtype)
            except UserError as error:
                raise UserError(f"In sources.{name}.input: {error}") from None
            self._inputs += [replace(each, mix_source=name) for each in inputs]
            files = sum(len(each.token_set.info.sources) for each in inputs)
            shares.append(Share(name=name, weight=source.weight, max_epochs=source.max_epochs, sources=files))
        self._request = MixRequest(shares=shares, total=total)
        file, times = most_used_file(self._inputs)
        if times > 1:
            raise UserError(f"{file} is in {times} sources. Name it once; max_epochs lets a source repeat.")

    def draw(self, rows: Rows) -> Rows:
        """A step that takes each source's quota of the training documents, and all the validation documents."""
        if rows.shares:
            raise UserError("The mix's draw is among the steps twice. List it once.")
        train_path, validation_path = dealt_out(rows.blocks, rows.hold_out.is_validation, 2, rows.corpus.scratch)
        validation = from_file(validation_path, ROW)
        shares = self._request.shares
        share_of = np.repeat(range(len(shares)), [share.sources for share in shares])
        supply = Supply(from_file(train_path, ROW).blocks, share_of, len(shares), self._seed)
        quotas = self._request.quotas(supply.tokens.sum(axis=1).tolist())
        _require_room(quotas, supply, rows)
        draw = Draw(supply, quotas)

        def drawn() -> Iterator[np.ndarray]:
            for block, copies in draw.copies():
                rows.drops.record(NOT_DRAWN, block.compress(copies == 0))
                yield from repeated(block, copies)
            yield from validation.blocks()
            close_files()
            train_path.unlink()

        rows.drops.add_reason(NOT_DRAWN)
        count = draw.documents + len(validation)
        return replace(rows.disordered(drawn()), count=count, shares=draw.shares)

    def pass_by_pass(self, rows: Rows) -> Rows:
        """A step, in place of a shuffle: the first copies in the sources' order, then the second, and so on."""
        return rows.ordered_by(_pass_by_pass)

    def job(self, steps: Sequence[RowStep], format: Format | Target) -> ExportJob:
        """The job that runs `steps`, with `draw` among them, over all the sources."""
        return ExportJob(self._inputs, steps, format, self._request)


def _pass_by_pass(rows: Rows) -> Iterator[np.ndarray]:
    pass_length = len(rows.corpus.tokens) + 1
    passes = max((share.asked // (share.available or 1) for share in rows.shares), default=0) + 1

    def key(block: np.ndarray) -> np.ndarray:
        return block["copy"] * np.uint64(pass_length) + block["start"].astype(np.uint64)

    return sorted_rows(rows.blocks, rows.count, key, rows.corpus.scratch, (0, pass_length * passes))


def _require_room(quotas: list[Share], supply: Supply, rows: Rows) -> None:
    """Refuses repeats that cannot fit on the disk, before any is made. A dry run needs room only for their rows."""
    passes = [share.asked // (share.available or 1) for share in quotas]
    if max(passes) <= 1:
        return
    available_documents = supply.documents.sum(axis=1).tolist()
    documents = sum(times * count for times, count in zip(passes, available_documents, strict=True))
    tokens = sum(share.asked for share in quotas)
    row_bytes = documents * ROW.itemsize
    all_bytes = row_bytes + tokens * _LEAST_TOKEN_BYTES
    free = free_bytes(rows.corpus.scratch)
    if (all_bytes if rows.workplace.run else row_bytes) > free or max(passes) > np.iinfo(ROW["copy"]).max:
        raise UserError(
            f"This mix asks for {tokens:,} tokens, which is {max(passes):,} passes over "
            f"{quotas[passes.index(max(passes))].name}. That takes at least {format_bytes(all_bytes)}, and "
            f"{format_bytes(free)} is free. Set total_tokens to the size that you want: without it, a mix is as large "
            "as max_epochs allows."
        )
