"""The step that drops near-duplicates."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lmprep_common import UserError
from lmprep_common.export.near_duplicates.clusters import LINK, Clusterer, ScratchArray, cut_at, in_workers
from lmprep_common.export.near_duplicates.shingles import Shingler
from lmprep_common.export.near_duplicates.signatures import KEY, NO_KEY, Bands, SignatureTask, signature_tasks
from lmprep_common.export.rows import Rows, RowStep, StepWithHooks, Workplace
from lmprep_common.export.stage import Stage
from lmprep_common.storage.corpus import ROW, with_columns
from lmprep_common.storage.disk_array import DiskArray, spill
from lmprep_common.storage.kept_table import NEAR_DUPLICATE
from lmprep_common.tokens.token_set import TokenSet

_DOCUMENT = np.dtype([(name, ROW[name]) for name in ("start", "length", "source", "line")])
_NUMBERED_ROW = np.dtype([("row", ROW), ("number", "<i8")])
_NO_NUMBER = -1  # of an empty document, which is like no other


def near_dedup(threshold: float) -> RowStep:
    """A step that drops each document whose Jaccard similarity to an earlier one is at least `threshold`.

    It looks across all inputs and splits, so no training document is left that is that like a validation document.
    """
    if not 0 < threshold <= 1:
        raise UserError(f"near_dedup={threshold} must be a similarity above 0 and at most 1, such as 0.8.")
    return _NearDedup(threshold)


class _Signatures(NamedTuple):
    tasks: list[SignatureTask]
    keys_of: Callable[[int], bytes]  # by the number of the task
    stage: Stage | None  # which keeps them, unless this is a dry run


class _NearDedup(StepWithHooks):
    has_shared_work = True

    def __init__(self, threshold: float) -> None:
        self._threshold = threshold
        self._bands = Bands.for_threshold(threshold)
        # The keys are on disk twice: as the ranks made them, and band by band.
        key_bytes = 2 * self._bands.number * KEY.itemsize
        self.scratch_bytes = key_bytes + _DOCUMENT.itemsize + _NUMBERED_ROW.itemsize + LINK.itemsize

    def do_share(self, workplace: Workplace) -> None:
        stage = self._signatures(workplace).stage
        if stage:
            stage.complete()

    def __call__(self, rows: Rows) -> Rows:
        rows = rows.in_input_order()
        workplace = rows.workplace
        documents = spill(
            (with_columns(block, _DOCUMENT) for block in rows.corpus.rows()), _DOCUMENT, workplace.scratch
        )
        is_chosen = ScratchArray(np.dtype(bool), len(documents), workplace.scratch)
        numbered = spill(_numbered(rows, documents, is_chosen), _NUMBERED_ROW, workplace.scratch)
        clusterer = Clusterer(
            documents=documents,
            tokens=rows.corpus.tokens,
            shingler=_shingler_of(_token_sets(workplace)),
            threshold=self._threshold,
            scratch=workplace.scratch,
            workers=workplace.workers,
        )
        links = clusterer.links(self._keys_by_band(workplace, is_chosen))

        def kept() -> Iterator[np.ndarray]:
            for block in numbered.blocks():
                own_links = links.take(block["number"].clip(min=0))  # the first document never has a link
                is_dropped = own_links["distance"] > 0
                dropped_links = own_links[is_dropped]
                kept_copies = documents.take(block["number"][is_dropped] - dropped_links["distance"])
                rows.drops.record(NEAR_DUPLICATE, block["row"][is_dropped], kept_copies, dropped_links["similarity"])
                yield block["row"][~is_dropped]

        rows.drops.add_reason(NEAR_DUPLICATE)
        return replace(rows, blocks=kept())

    def _signatures(self, workplace: Workplace) -> _Signatures:
        token_sets = _token_sets(workplace)
        tasks = signature_tasks(token_sets, self._bands, workplace.scratch)
        shingler = _shingler_of(token_sets)  # before any worker is forked, so that they share it

        def work(number: int) -> bytes:
            return tasks[number].keys(shingler, self._bands)

        if workplace.run is None:
            return _Signatures(tasks, work, None)
        stage = Stage(workplace.run, f"signatures{self._bands.bins}", len(tasks), work)
        return _Signatures(tasks, stage.read, stage)

    def _keys_by_band(self, workplace: Workplace, is_chosen: DiskArray) -> list[ScratchArray]:
        """For each band, the key of every document. One that an earlier step dropped has none."""
        signatures = self._signatures(workplace)
        bands = [ScratchArray(KEY, len(is_chosen), workplace.scratch) for _ in range(self._bands.number)]

        def copy_keys(number: int) -> None:
            keys = np.frombuffer(signatures.keys_of(number), KEY).reshape(len(bands), -1)
            first = signatures.tasks[number].first_document
            has_keys = is_chosen.read(first, first + keys.shape[1])
            for band, own_keys in zip(bands, keys, strict=True):
                if own_keys.any():
                    band.write(first, np.where(has_keys, own_keys, NO_KEY))

        task_count = len(signatures.tasks)
        in_workers(copy_keys, range(task_count), workplace.workers if task_count > 1 else 0, lambda _: None)
        return bands


def _token_sets(workplace: Workplace) -> tuple[TokenSet, ...]:
    return tuple(each.token_set for each in workplace.inputs)


@functools.lru_cache(maxsize=1)  # it decodes the whole vocabulary
def _shingler_of(token_sets: tuple[TokenSet, ...]) -> Shingler:
    return Shingler(token_sets)


def _numbered(rows: Rows, documents: DiskArray, is_chosen: ScratchArray) -> Iterator[np.ndarray]:
    """Gives the rows, which are in input order, with their numbers among all `documents`. It flags those numbers."""
    # The last limit is for empty documents at the very end.
    limits = [int(block["start"][-1]) + int(block["length"][-1]) for block in documents.blocks()]
    limits[-1] += 1
    first = 0
    for block, chosen in zip(documents.blocks(), cut_at(rows.blocks, "start", limits, ROW), strict=True):
        is_filled = chosen["length"] > 0
        places = np.searchsorted(block["start"], chosen["start"], "right") - 1  # empty documents share their start
        flags = np.zeros(len(block), bool)
        flags[places[is_filled]] = True
        is_chosen.write(first, flags)
        found = np.empty(len(chosen), _NUMBERED_ROW)
        found["row"] = chosen
        found["number"] = np.where(is_filled, first + places, _NO_NUMBER)
        first += len(block)
        yield found
