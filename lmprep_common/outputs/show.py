"""Decoded documents, for a terminal."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lmprep_common import UserError
from lmprep_common.outputs.documents import Documents
from lmprep_common.words import printable


def show_documents(documents: Documents, numbers: Sequence[int], context: int) -> str:
    shown = []
    for number, row in zip(numbers, documents.pick(numbers), strict=True):
        start, stop = _span(row)
        if stop - start > 2 * context:
            gap = f"\n[... {stop - start - 2 * context:,} tokens ...]\n"
            text = _text(documents, start, start + context) + gap + _text(documents, stop - context, stop)
        else:
            text = _text(documents, start, stop)
        shown.append(_framed(_heading(documents, number, row), text))
    return "\n".join(shown)


def show_token(documents: Documents, offset: int, context: int) -> str:
    total = len(documents.stream.tokens)
    if not 0 <= offset < total:
        raise UserError(f"There is no token {offset}: they count from 0 to {total - 1:,}.")
    low, high = max(0, offset - context), min(total, offset + context + 1)
    near, first = [], 0
    for rows in documents.rows() if documents.has_boundaries else []:
        for index in np.flatnonzero((rows["start"] < high) & (rows["start"] + rows["length"] > low)).tolist():
            near.append((_heading(documents, first + index, rows[index]), *_span(rows[index])))
        first += len(rows)
        if rows["start"][-1] >= high:
            break
    shown = []
    for heading, start, stop in near or [(f"tokens {low:,} to {high - 1:,}", low, high)]:
        text = _text(documents, max(start, low), min(stop, high))
        if start <= offset < stop:
            (token,) = documents.stream.tokens.read(offset, offset + 1)
            answer = f"Token {offset:,} has id {token}. It is in {heading}"
            cuts = [max(start, low), offset, offset + 1, min(stop, high)]
            text = "{}⟦{}⟧{}".format(*(_text(documents, *cuts[n : n + 2]) for n in range(3)))
        shown.append(_framed(heading, "[...] " * (start < low) + text + " [...]" * (stop > high)))
    return "\n".join([printable(answer), *shown])


def _span(row: Any) -> tuple[int, int]:
    return int(row["start"]), int(row["start"]) + int(row["length"])


def _text(documents: Documents, start: int, stop: int) -> str:
    return documents.decode(documents.stream.tokens.read(start, stop).tolist())


def _heading(documents: Documents, number: int, row: Any) -> str:
    start, stop = _span(row)
    first, last = documents.ids(row, 1), documents.stream.tokens.read(max(start, stop - 1), stop).tolist()
    facts = f"{stop - start:,} tokens from {start:,}, ids {first} to {last}"
    return f"document {number} ({facts}), from {documents.origin(row)}".replace("\n", r"\n")


def _framed(heading: str, text: str) -> str:
    """Each line of text has a bar before it, so that no text can pass for a boundary."""
    return "\n".join([f"┌ {printable(heading)}", *(f"│ {line}" for line in printable(text).split("\n")), "└"])
