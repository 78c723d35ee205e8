"""Passages of documents with their origin: as data, and framed for a terminal."""

import os
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, groupby, pairwise
from typing import Any

import numpy as np

from lmprep_common import UserError
from lmprep_common.messages import printable
from lmprep_common.storage.sample_order import permuted
from lmprep_common.tokens.documents import Documents

Passage = dict[str, Any]  # docs/tools.md describes its keys
Span = tuple[int, int]


def of_documents(documents: Documents, numbers: Sequence[int], context: int) -> Iterator[Passage]:
    for number, row in zip(numbers, documents.pick(numbers), strict=True):
        yield passage_of(documents, number, row, _ends(*_span(row), context))


def at_tokens(documents: Documents, offsets: Sequence[int], context: int) -> Iterator[Passage]:
    total = len(documents.stream.tokens)
    if outside := [offset for offset in offsets if not 0 <= offset < total]:
        raise UserError(f"There is no token {outside[0]}: they count from 0 to {total - 1:,}.")
    spans = [(max(0, offset - context), min(total, offset + context + 1)) for offset in offsets]
    for offset, found in zip(offsets, _documents_in(documents, spans), strict=True):
        asked = {"token": offset, "id": ids_at(documents, offset, offset + 1)[0]}
        yield from (asked | passage_of(documents, number, row, [span]) for number, row, span in found)


def at_step(documents: Documents, step: int, length: int, batch: int, seed: int, context: int) -> Iterator[Passage]:
    """What `GlobalBatchSampler(TokenDataset(path, length), batch, seed)` gives first after `seek(step)`."""
    stream, packing = documents.stream, documents.stream.packing
    if packing and length != packing.length - 1:
        raise UserError(f"{stream.path} has rows of {packing.length}, so give sequence_length={packing.length - 1}.")
    count = packing.rows if packing else (len(stream.tokens) - 1) // length
    if count < batch:
        raise UserError(f"{count:,} samples of {length} tokens are too few for a global batch of {batch}.")
    epoch, before = divmod(step, count // batch)
    samples = permuted(np.arange(before * batch, (before + 1) * batch), count, seed, epoch).tolist()
    owners, spans = [], []
    for sample in samples:
        starts, sizes = stream.row_spans(sample) if packing else ([sample * length], [length + 1])
        spans += [(int(start), int(start + size)) for start, size in zip(starts, sizes, strict=True)]
        owners += [sample] * len(starts)
    for sample, found in zip(owners, _documents_in(documents, spans), strict=True):
        asked = {"step": step, "epoch": epoch, "sample": sample}
        yield from (asked | passage_of(documents, number, row, _ends(*span, context)) for number, row, span in found)


def as_text(documents: Documents, passages: Iterable[Passage]) -> Iterator[str]:
    """Each line of text has a bar before it, so that no text can pass for a boundary."""
    for (token, sample), group in groupby(passages, lambda passage: (passage.get("token"), passage.get("sample"))):
        together = list(group)
        if token is not None:
            holder = next(each for each in together if token < each["start"] + each["tokens"])
            yield f"Token {token:,} has id {holder['id']}. It is in {_heading(documents, holder)}"
        elif sample is not None:
            yield "Step {step:,} (in epoch {epoch}) has sample {sample:,}:".format(**together[0])
        for passage in together:
            lines = printable(excerpt(documents, passage)).split("\n")
            yield "\n".join([f"┌ {_heading(documents, passage)}", *(f"│ {line}" for line in lines), "└"])


def excerpt(documents: Documents, passage: Passage) -> str:
    text, shown_to = "", passage["start"]
    for part in passage["parts"]:
        if gap := part["start"] - shown_to:
            text += f"\n[... {gap:,} tokens ...]\n" if shown_to > passage["start"] else "[...] "
        text += _marked(documents, part, passage.get("token", -1) - part["start"])
        shown_to = part["start"] + len(part["ids"])
    return text + " [...]" * (shown_to < passage["start"] + passage["tokens"])


def show_documents(documents: Documents, numbers: Sequence[int], context: int) -> str:
    return "\n".join(as_text(documents, of_documents(documents, numbers, context)))


def show_token(documents: Documents, offset: int, context: int) -> str:
    return "\n".join(as_text(documents, at_tokens(documents, [offset], context)))


def ids_at(documents: Documents, start: int, stop: int) -> list[int]:
    stream, ids = documents.stream, documents.stream.tokens.read(start, stop)
    if ids.min(initial=0) < 0:
        path = stream.token_files[bisect_right(list(accumulate(map(len, stream.pieces))), start + ids.argmin())]
        raise UserError(f"{path} holds the id {ids.min()}: ids too large for {ids.dtype} wrapped when it was written.")
    return ids.tolist()


def decoded(documents: Documents, ids: Sequence[int]) -> str:
    """A tokenizer would pass over the ids that it does not have."""
    runs = groupby(ids, lambda token: bool(documents.facts and token > documents.facts.max_id))
    return "".join("".join(map("<id {}>".format, run)) if odd else documents.decode(list(run)) for odd, run in runs)


def _span(row: Any) -> Span:
    return int(row["start"]), int(row["start"]) + int(row["length"])


def _ends(start: int, stop: int, context: int) -> list[Span]:
    return [(start, start + context), (stop - context, stop)] if stop - start > 2 * context else [(start, stop)]


def _documents_in(documents: Documents, spans: list[Span]) -> list[list[tuple[int | None, Any, Span]]]:
    """For each span, in one pass: the number and row of each document there, and its share of the span."""
    if not documents.has_boundaries:
        return [[(None, None, span)] for span in spans]
    found: list[list[Any]] = [[] for _ in spans]
    (lows, highs), first = np.array(spans, np.int64).reshape(-1, 2).T, 0
    for rows in documents.rows():
        ends = rows["start"] + rows["length"]
        firsts, stops = np.searchsorted(ends, lows, "right"), np.searchsorted(rows["start"], highs)
        for n in np.flatnonzero(firsts < stops):
            for index, row in enumerate(rows[firsts[n] : stops[n]].copy(), int(firsts[n])):
                found[n].append((first + index, row, tuple(np.clip(_span(row), *spans[n]).tolist())))
        if ends[-1] >= highs.max(initial=0):
            break
        first += len(rows)
    return found


def passage_of(documents: Documents, number: int | None, row: Any, spans: list[Span]) -> Passage:
    start, stop = spans[0] if row is None else _span(row)
    passage: Passage = {"document": number, "start": start, "tokens": stop - start}
    if row is not None:
        file = documents.origins[row["source"]].path
        passage |= {"file": file, "line": int(row["line"]), "origin": documents.origin(row)}
    parts, mask = [], documents.stream.mask
    for low, high in spans:
        ids = ids_at(documents, low, high)
        trained = {} if mask is None else {"mask": mask.read(low, high).tolist()}
        parts.append({"start": low, "text": decoded(documents, ids), "ids": ids, **trained})
    return passage | {"parts": parts}


def _marked(documents: Documents, part: dict[str, Any], token: int) -> str:
    """Marks go into the text as a whole: decoding the pieces between them would lose spaces and split characters."""
    ids, text = part["ids"], part["text"]
    changes = np.flatnonzero(np.diff([0, *part.get("mask", ()), 0])).tolist()
    marks = [(place, "«»"[number % 2]) for number, place in enumerate(changes)]
    marks += [(token, "⟦"), (token + 1, "⟧")] * (0 <= token < len(ids))
    marks.sort(key=lambda mark: (mark[0], "⟧»«⟦".index(mark[1])))
    cuts = [len(os.path.commonprefix([text, decoded(documents, ids[:place])])) for place, _ in marks]  # noqa: RUF071
    pieces = (text[start:stop] for start, stop in pairwise([0, *accumulate(cuts, max), len(text)]))
    return "".join(piece + mark for piece, (_, mark) in zip(pieces, [*marks, (0, "")], strict=True))


def _heading(documents: Documents, passage: Passage) -> str:
    start, stop = passage["start"], passage["start"] + passage["tokens"]
    if passage["document"] is None:
        return f"tokens {start:,} to {stop - 1:,}"
    first, last = ids_at(documents, start, min(start + 1, stop)), ids_at(documents, max(start, stop - 1), stop)
    facts = f"{stop - start:,} tokens from {start:,}, ids {first} to {last}"
    return printable(f"document {passage['document']} ({facts}), from {passage['origin']}").replace("\n", r"\n")
