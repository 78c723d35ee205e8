"""Joins finished outputs into one corpus for export, and refuses those that do not belong together."""

import dataclasses
import logging
import secrets
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_intdigest

from lmprep_common import UserError
from lmprep_common.storage.corpus import Corpus, constant, joined_corpora, placed
from lmprep_common.storage.disk_array import DiskArray, concatenate, spill
from lmprep_common.storage.manifest import MarkerIds, Recipe, Source
from lmprep_common.storage.row_order import spilled_rows
from lmprep_common.text.tokenizer import require_one_tokenizer
from lmprep_common.tokens.documents import Documents, windows

log = logging.getLogger(__name__)


@dataclass
class Merged:
    corpus: Corpus
    markers: MarkerIds | None  # None if another tool's files leave them unknown
    largest_id: int
    sources: list[Source]
    recipes: list[Recipe]


def require_compatible(inputs: list[Documents]) -> Documents | None:
    """The first input whose tokenizer is known, which then speaks for all."""
    for each in inputs:
        if not each.stream.kind.holds_tokens:
            raise UserError(f"{each.stream.path} holds text. Tokenize it first, with input_format=blocks.")
        if any(pair.layout == "retmmap" for pair in each.stream.pairs):
            raise UserError(f"{each.stream.path} is retmmap, whose padding would become data. Prepare it as mmap.")
        if not each.has_boundaries:
            raise UserError(f"{each.stream.path} does not say where documents end. Give tokenizer.eos_id.")
    known = [each for each in inputs if each.facts]
    require_one_tokenizer((each.stream.path, each.saved_tokenizer) for each in known)
    if not known and len({piece.dtype for each in inputs for piece in each.stream.pieces}) > 1:
        raise UserError("The inputs differ in dtype, so perhaps in tokenizer. If they share one, give tokenizer.path.")
    if len(known) < len(inputs) and len(inputs) + len(inputs[0].stream.pairs) > 2:
        log.warning("warning: files without a manifest do not name their tokenizer. They are taken to share one.")
    return known[0] if known else None


def roots_of(inputs: list[Documents], padding: DiskArray | None = None) -> list[DiskArray]:
    """All their tokens end to end; and their masks, if any has one. Plain text is trained on throughout.

    `padding` comes last, so that any rank can copy it like a document.
    """
    streams = [each.stream for each in inputs]
    arrays = [[stream.tokens for stream in streams]]
    if any(stream.mask is not None for stream in streams):
        arrays.append([constant(1, len(stream.tokens)) if stream.mask is None else stream.mask for stream in streams])
    for some, more in zip(arrays, [padding, constant(0, len(padding))] if padding else [], strict=False):
        some.append(more)
    return [as_root(some) for some in arrays]


def as_root(arrays: Sequence[DiskArray]) -> DiskArray:
    """End to end, and never a view of one of them."""
    dtype = np.result_type(*{array.dtype for array in arrays})
    return DiskArray(dtype, list(map(len, arrays)), lambda number, start, stop: arrays[number].read(start, stop))


def merge(inputs: list[Documents], roots: list[DiskArray], eos: int | None, separator: str, scratch: Path) -> Merged:
    """`separator` is the format's. If it is only "wanted", conversations get none: their templates end them."""
    parts: list[Merged] = []
    plain: list[Merged] = []
    sources: list[Source] = []
    recipes: list[Recipe] = []
    start = 0
    for each in inputs:
        arrays = [root.part(start, start + len(each.stream.tokens)) for root in roots]
        parts.append(part := _standardized(each, arrays, eos, separator, scratch))
        plain += [] if each.is_chat.all() else [part]
        if plain and plain[-1].markers not in (None, first := next((p.markers for p in plain if p.markers), None)):
            raise UserError(f"{each.stream.path} has the markers {part.markers}, but an earlier input has {first}.")
        part.corpus.rows = _with_sources_from(len(sources), part.corpus.rows)
        sources += [
            dataclasses.replace(s, recipe=None if s.recipe is None else s.recipe + len(recipes)) for s in part.sources
        ]
        recipes += part.recipes
        start += len(each.stream.tokens)
    markers = (plain or parts)[0].markers if all(part.markers for part in parts) else None
    corpus = joined_corpora([part.corpus for part in parts])
    return Merged(corpus, markers, max(part.largest_id for part in parts), sources, recipes)


def with_eos_last(tokens: DiskArray) -> DiskArray:
    """Of a format that starts each document with it."""
    return concatenate([tokens.part(1, len(tokens)), tokens.part(0, 1)])


def _with_sources_from(first: int, rows: Callable[[], Iterator[np.ndarray]]) -> Callable[[], Iterator[np.ndarray]]:
    def renumbered() -> Iterator[np.ndarray]:
        for block in rows():
            block["source"] += np.uint32(first)
            yield block

    return renumbered


def _standardized(
    documents: Documents, arrays: list[DiskArray], eos: int | None, separator: str, scratch: Path
) -> Merged:
    stream, rows, markers = documents.stream, documents.rows, documents.markers
    largest = documents.facts.max_id if documents.facts else 0
    if not (stream.entry and largest and markers):
        surveyed, largest, markers = _survey(documents, eos, scratch)
        rows = lambda: placed(surveyed.blocks())  # noqa: E731
    if stream.kind.starts_with_separator:
        arrays = list(map(with_eos_last, arrays))
        markers = markers and MarkerIds(markers.before[1:], markers.after + markers.before[:1])
    lengths = documents.indexed_sequences
    is_chat, is_marked = documents.is_chat, bool(markers and markers.after[-1:] == [eos])
    needs_eos = np.where(is_chat, separator == "required", separator != "optional" and not is_marked)  # by source
    if eos is not None and needs_eos.any():
        arrays, longer = _with_eos(arrays, rows, eos, needs_eos, is_chat, bool(markers), scratch)
        rows, lengths, largest = lambda: placed(longer.blocks()), None, max(largest, eos)
        markers = (
            MarkerIds(markers.before, markers.after + [eos] * (not is_marked)) if markers else MarkerIds([], [eos])
        )
    if lengths is None:
        lengths = spill((block["length"] for block in rows()), "<i4", scratch / secrets.token_hex(8))
    corpus = Corpus(arrays[0], lengths, documents.count, rows, scratch, mask=next(iter(arrays[1:]), None))
    return Merged(corpus, markers, largest, documents.origins, documents.recipes)


def _survey(documents: Documents, eos: int | None, scratch: Path) -> tuple[DiskArray, int, MarkerIds | None]:
    """What a manifest would have told. With no source text, a document is known by the hash of its ids."""
    largest, all_end_in_eos = 0, eos is not None

    def hashed() -> Iterator[np.ndarray]:
        nonlocal largest, all_end_in_eos
        for rows, ids, ends in windows(documents.rows(), documents.stream.tokens):
            if ids.min(initial=0) < 0:
                raise UserError(f"{documents.stream.path} holds negative ids: they wrapped when it was written.")
            largest = max(largest, int(ids.max(initial=0)))
            all_end_in_eos = all_end_in_eos and bool(rows["length"].all() and (ids[ends - 1] == eos).all())
            if not documents.stream.entry:
                pieces = np.split(ids.astype("<u4"), ends[:-1])
                rows["hash"] = np.fromiter((xxh3_64_intdigest(piece.data) for piece in pieces), np.uint64, len(rows))
            yield rows

    rows = spilled_rows(hashed(), scratch)
    guessed = MarkerIds([], [eos]) if eos is not None and all_end_in_eos else None
    return rows, largest, documents.markers or guessed


def _with_eos(
    arrays: list[DiskArray],
    rows: Callable[[], Iterator[np.ndarray]],
    eos: int,
    needs_eos: np.ndarray,
    is_chat: np.ndarray,
    always: bool,
    scratch: Path,
) -> tuple[list[DiskArray], DiskArray]:
    """A copy of the tokens, and of the mask, in which each document ends in `eos`; and its rows.

    After a conversation it is not trained on, since the template did not put it there.
    """

    def lacking() -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]]:
        for some, ids, ends in windows(rows(), arrays[0]):
            lacks = (some["length"] == 0) | (np.append(0, ids)[ends] != eos) | (always & ~is_chat[some["source"]])
            yield some, ids, ends, lacks & needs_eos[some["source"]]

    def longer_rows() -> Iterator[np.ndarray]:
        for some, _, _, lacks in lacking():
            some["length"] += lacks
            some["sequences"] = 1
            yield some

    def longer(array: DiskArray, added: np.ndarray) -> DiskArray:
        dtype = np.result_type(array.dtype, np.min_scalar_type(added.max()))
        places = ((int(some["start"][0]), ends, lacks, some["source"]) for some, _, ends, lacks in lacking())
        blocks = (
            np.insert(array.read(at, at + int(ends[-1])).astype(dtype), ends[lacks], added[sources[lacks]])
            for at, ends, lacks, sources in places
        )
        return spill(blocks, dtype, scratch / secrets.token_hex(8))

    return list(map(longer, arrays, [np.full(len(is_chat), eos), 1 - is_chat])), spilled_rows(longer_rows(), scratch)
