"""Finds the passages that `action=show` is asked for: by document, by token or by training step."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from lmprep_common import UserError
from lmprep_common.inspect.frames import as_text
from lmprep_common.inspect.passages import Passage, TokenRange, ids_at, passage_of, whole_text_of
from lmprep_common.storage.sample_order import permuted
from lmprep_common.tokens.document_set import Document, DocumentSet
from lmprep_common.tokens.finding import NoTokensError
from lmprep_common.tokens.token_set import TokenSet

__all__ = ["as_text", "at_step", "at_tokens", "of_documents", "passages_at"]


class _Overlap(NamedTuple):
    """A document, and the share of a range that lies in it."""

    document: Document | None  # None in files that do not say where documents end
    span: TokenRange


def passages_at(
    document_set: DocumentSet,
    *,
    document: Any,
    token: Any,
    step: int | None,
    sequence_length: int | None,
    global_batch_size: int | None,
    count: int,
    seed: int,
    context: int,
) -> Iterator[Passage]:
    """Yields the passages at one of `document`, `token` and `step` or, without any, `count` documents at random."""
    places = {"document": document, "token": token, "step": step}
    given = [name for name, place in places.items() if place is not None]
    if len(given) > 1:
        raise UserError(f"Give only one of {' and '.join(given)}.")
    if step is not None:
        if not sequence_length or not global_batch_size:
            raise UserError("step needs the run's sequence_length and global_batch_size, and its random_seed.")
        return at_step(document_set, step, sequence_length, global_batch_size, seed, context)
    if token is not None:
        return at_tokens(document_set, numbers_in("token", token), context)
    numbers = document_set.at_random(count, seed) if document is None else numbers_in("document", document)
    return of_documents(document_set, numbers, context)


def of_documents(document_set: DocumentSet, numbers: Sequence[int], context: int) -> Iterator[Passage]:
    """Yields these documents, each with at most `context` tokens from either end."""
    for document in document_set.pick(numbers):
        if isinstance(document_set, TokenSet):
            yield passage_of(document_set, document, _ends_of(TokenRange(document.start, document.stop), context))
        else:
            yield whole_text_of(document_set, document)


def at_tokens(document_set: DocumentSet, offsets: Sequence[int], context: int) -> Iterator[Passage]:
    """Yields, for each offset, a passage of each document within `context` tokens of it."""
    token_set = _token_set(document_set)
    total = len(token_set.tokens)
    spans = []
    for offset in offsets:
        if not 0 <= offset < total:
            raise UserError(f"There is no token {offset}: they count from 0 to {total - 1:,}.")
        spans.append(TokenRange(max(0, offset - context), min(total, offset + context + 1)))
    for offset, overlaps in zip(offsets, _overlaps_of(token_set, spans), strict=True):
        (token_id,) = ids_at(token_set, offset, offset + 1)
        for overlap in overlaps:
            passage = passage_of(token_set, overlap.document, [overlap.span])
            passage["token"] = offset
            passage["id"] = token_id
            yield passage


def at_step(
    document_set: DocumentSet, step: int, length: int, batch: int, seed: int, context: int
) -> Iterator[Passage]:
    """Yields what `GlobalBatchSampler(TokenDataset(path, length), batch, seed)` gives first after `seek(step)`."""
    token_set = _token_set(document_set)
    count = _sample_count(token_set, length)
    if count < batch:
        raise UserError(f"{count:,} samples of {length} tokens are too few for a global batch of {batch}.")
    epoch, steps_before = divmod(step, count // batch)
    positions = np.arange(steps_before * batch, (steps_before + 1) * batch)
    spans = []
    owners = []  # the sample of each span
    for sample in permuted(positions, count, seed, epoch).tolist():
        for span in _spans_of(token_set, sample, length):
            spans.append(span)
            owners.append(sample)
    for sample, overlaps in zip(owners, _overlaps_of(token_set, spans), strict=True):
        for overlap in overlaps:
            passage = passage_of(token_set, overlap.document, _ends_of(overlap.span, context))
            passage["step"] = step
            passage["epoch"] = epoch
            passage["sample"] = sample
            yield passage


def _token_set(document_set: DocumentSet) -> TokenSet:
    if not isinstance(document_set, TokenSet):
        raise NoTokensError(document_set.folder)
    return document_set


def _sample_count(token_set: TokenSet, length: int) -> int:
    packing = token_set.info.packing
    if packing is None:
        return (len(token_set.tokens) - 1) // length
    if length != packing.length - 1:
        raise UserError(f"{token_set.path} has rows of {packing.length}, so give sequence_length={packing.length - 1}.")
    return packing.rows


def _spans_of(token_set: TokenSet, sample: int, length: int) -> list[TokenRange]:
    """Gives the places of a sample's tokens: one window, or the pieces of a packed row."""
    if token_set.packed_rows is None:
        return [TokenRange(sample * length, (sample + 1) * length + 1)]
    pieces = token_set.packed_rows.pieces_in(sample)
    return [TokenRange(int(piece["start"]), int(piece["start"]) + int(piece["length"])) for piece in pieces]


def _ends_of(span: TokenRange, context: int) -> list[TokenRange]:
    if span.stop - span.start <= 2 * context:
        return [span]
    return [TokenRange(span.start, span.start + context), TokenRange(span.stop - context, span.stop)]


def _overlaps_of(token_set: TokenSet, spans: list[TokenRange]) -> list[list[_Overlap]]:
    """Finds the documents in each span, in one pass over the document table."""
    if not token_set.has_boundaries:
        return [[_Overlap(None, span)] for span in spans]
    found: list[list[_Overlap]] = [[] for _ in spans]
    span_starts = np.array([span.start for span in spans], np.int64)
    span_stops = np.array([span.stop for span in spans], np.int64)
    documents_before = 0
    for rows in token_set.rows():
        ends = rows["start"] + rows["length"]
        first_rows = np.searchsorted(ends, span_starts, "right")
        stop_rows = np.searchsorted(rows["start"], span_stops)
        for number in np.flatnonzero(first_rows < stop_rows).tolist():
            span = spans[number]
            for index in range(first_rows[number], stop_rows[number]):
                document = Document.of(documents_before + index, rows[index])
                shared = TokenRange(max(span.start, document.start), min(span.stop, document.stop))
                found[number].append(_Overlap(document, shared))
        if ends[-1] >= span_stops.max(initial=0):
            break
        documents_before += len(rows)
    return found


def numbers_in(key: str, given: Any) -> list[int]:
    """Reads the value of a key that takes a whole number or a list of them."""
    values = given if isinstance(given, list) else [given]
    if not values or not all(map(_is_whole_number, values)):
        raise UserError(f"{key}={given} must be a number from 0, or a [list,of,them].")
    return [int(value) for value in values]


def _is_whole_number(value: Any) -> bool:
    return str(value).isdecimal() or (isinstance(value, float) and value.is_integer())
