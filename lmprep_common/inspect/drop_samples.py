"""The few dropped documents that the report shows, and the sizes of the clusters of copies."""

import os
from collections import Counter
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

import numpy as np

from lmprep_common.inspect import dropped
from lmprep_common.inspect.drop_table import drops_in, with_reason
from lmprep_common.inspect.history import with_upstream
from lmprep_common.inspect.source_texts import SourceTexts
from lmprep_common.storage.kept_table import NEAR_DUPLICATE
from lmprep_common.tokens.document_set import DocumentSet
from lmprep_common.tokens.own_set import OwnSet

_MOST_READ_BYTES = 1 << 30  # of all sources together, to find the texts of a few documents
_MOST_CHARACTERS = 600  # of a text
_CLUSTER_EDGES = [2, 3, 4, 5, 10, 100, 1000, 10_000]  # the smallest size in each row of the table
_COPIES_AT_ONCE = 1 << 24  # to count clusters, which takes 8 bytes for each, and as much again to sort them
_LINE_BITS = 40


class Pair(NamedTuple):
    """A dropped document and the copy of it that was kept. A text is None if it could not be read back."""

    reason: str
    similarity: float
    dropped_origin: str
    dropped_text: str | None
    kept_origin: str
    kept_text: str | None


class ClusterCount(NamedTuple):
    """How many clusters of near-duplicates, in one output, have about one size. The kept document counts."""

    output: str
    sizes: str
    smallest: int
    clusters: int
    dropped: int


@dataclass
class DropSamples:
    # By reason, and then by the line that names a document: its text, or None if that could not be read back.
    by_reason: dict[str, dict[str, str | None]] = field(default_factory=dict)
    pairs: list[Pair] = field(default_factory=list)
    clusters: list[ClusterCount] = field(default_factory=list)


def drops_of(document_sets: list[DocumentSet], count: int) -> DropSamples:
    """Takes the first `count` documents that each job, and each job before it, dropped for each reason."""
    history = with_upstream(document_sets)
    texts = SourceTexts(history)
    listing = [each for each in history if isinstance(each, OwnSet) and each.info.dropped_table]
    samples = DropSamples()
    for document_set in listing:
        rows = _first_rows(document_set, count)
        if rows:
            _add_samples(samples, document_set, np.concatenate(rows), texts, _MOST_READ_BYTES / len(listing))
    for _, splits in groupby(listing, lambda document_set: document_set.manifest_path):
        samples.clusters += _cluster_counts(list(splits))
    return samples


def _first_rows(document_set: OwnSet, count: int) -> list[np.ndarray]:
    missing = dict.fromkeys(document_set.info.counts.dropped, count)
    found = []
    for rows in drops_in(document_set):
        for reason in missing:
            some = with_reason(document_set, rows, [reason])[: missing[reason]]
            missing[reason] -= len(some)
            if len(some):
                found.append(some)
        if not any(missing.values()):
            break
    return found


def _add_samples(
    samples: DropSamples, document_set: OwnSet, rows: np.ndarray, texts: SourceTexts, max_bytes: float
) -> None:
    # The kept copies are read in the same pass, as if they had been dropped too.
    copies = rows[~np.isnan(rows["similarity"])]
    copies["source"] = copies["kept_source"]
    copies["line"] = copies["kept_line"]
    together = np.concatenate([rows, copies])
    documents = list(
        dropped.documents_of(document_set, together, texts, max_bytes / len(np.unique(together["source"])))
    )
    kept = iter(documents[len(rows) :])
    for document in documents[: len(rows)]:
        if "kept" not in document:
            samples.by_reason.setdefault(document["reason"], {})[dropped.heading_of(document)] = _shown(document)
            continue
        copy = next(kept)
        start = _start_of_difference(document["text"], copy["text"])
        pair = Pair(
            reason=document["reason"],
            similarity=document["similarity"],
            dropped_origin=document["origin"],
            dropped_text=_shown(document, start),
            kept_origin=copy["origin"],
            kept_text=_shown(copy, start),
        )
        if pair not in samples.pairs:  # the outputs of a sweep drop much the same
            samples.pairs.append(pair)


def _start_of_difference(one: str | None, other: str | None) -> int:
    """Gives an offset a little before the first difference, so that two copies are shown where they part."""
    if not one or not other or one == other:
        return 0
    shared = os.path.commonprefix([one, other])  # noqa: RUF071  # these are no paths
    return max(0, len(shared) - _MOST_CHARACTERS // 2)


def _shown(document: dropped.DroppedDocument, start: int = 0) -> str | None:
    text = document["text"]
    if text is None:
        return None
    shown = dropped.shortened(text[start:], _MOST_CHARACTERS)
    return f"[...] {shown}" if start else shown


def _cluster_counts(splits: list[OwnSet]) -> list[ClusterCount]:
    """Counts one output's near-duplicates by the copy that was kept. Very many are counted in several passes."""
    total = sum(split.info.counts.dropped.get(NEAR_DUPLICATE, 0) for split in splits)
    passes = len(range(0, total, _COPIES_AT_ONCE))
    clusters: Counter[int] = Counter()
    copies: Counter[int] = Counter()
    for turn in range(passes):
        kept = []
        for split in splits:
            for block in drops_in(split):
                rows = with_reason(split, block, [NEAR_DUPLICATE])
                places = rows["kept_source"].astype(np.uint64) << _LINE_BITS | rows["kept_line"]
                kept.append(places[places % passes == turn])
        counts = np.unique(np.concatenate(kept), return_counts=True)[1]
        bins = np.searchsorted(_CLUSTER_EDGES, counts + 1, "right") - 1
        for number in np.unique(bins).tolist():
            clusters[number] += int(np.count_nonzero(bins == number))
            copies[number] += int(counts[bins == number].sum())
    output = str(splits[0].folder)
    return [ClusterCount(output, _sizes_in(n), _CLUSTER_EDGES[n], clusters[n], copies[n]) for n in sorted(clusters)]


def _sizes_in(row: int) -> str:
    smallest = _CLUSTER_EDGES[row]
    if row + 1 == len(_CLUSTER_EDGES):
        return f"{smallest:,} or more"
    largest = _CLUSTER_EDGES[row + 1] - 1
    return str(smallest) if smallest == largest else f"{smallest:,} to {largest:,}"
