"""Passages as text, with marks around the trained spans and the token asked for, and framed for a terminal."""

import os
from collections.abc import Iterable, Iterator
from itertools import groupby

import numpy as np

from lmprep_common.inspect.passages import Part, Passage, decoded, ids_at
from lmprep_common.messages import printable
from lmprep_common.tokens.document_set import DocumentSet
from lmprep_common.tokens.token_set import TokenSet

_NESTING = "⟧»«⟦"  # the order of marks that fall on one place


def as_text(document_set: DocumentSet, passages: Iterable[Passage]) -> Iterator[str]:
    """Yields each passage in a frame, and before those of one token or sample, a line that names it."""
    if isinstance(document_set, TokenSet):
        return _framed_tokens(document_set, passages)
    return (_frame(_origin_of(passage), passage["parts"][0]["text"]) for passage in passages)


def _frame(heading: str, text: str) -> str:
    return f"┌ {heading}\n{barred(text)}\n└"


def _origin_of(passage: Passage) -> str:
    return one_line(f"document {passage['document']}, from {passage['origin']}")


def _framed_tokens(token_set: TokenSet, passages: Iterable[Passage]) -> Iterator[str]:
    for _, group in groupby(passages, lambda passage: (passage.get("token"), passage.get("sample"))):
        together = list(group)
        first = together[0]
        if "token" in first:
            holder = next(each for each in together if first["token"] < each["start"] + each["tokens"])
            yield f"Token {first['token']:,} has id {first['id']}. It is in {_heading(token_set, holder)}"
        elif "sample" in first:
            yield f"Step {first['step']:,} (in epoch {first['epoch']}) has sample {first['sample']:,}:"
        for passage in together:
            yield _frame(_heading(token_set, passage), excerpt(token_set, passage))


def barred(text: str) -> str:
    """Puts a bar before each line of a document's text, so that no text can pass for one of our own lines."""
    return "\n".join(f"│ {line}" for line in printable(text).split("\n"))


def one_line(text: str) -> str:
    """Escapes control characters, line breaks included."""
    return printable(text).replace("\n", r"\n")


def excerpt(token_set: TokenSet, passage: Passage) -> str:
    """Joins the parts of a passage, and shows where tokens are left out."""
    text = ""
    shown_to = passage["start"]
    for part in passage["parts"]:
        gap = part["start"] - shown_to
        if gap and shown_to > passage["start"]:
            text += f"\n[... {gap:,} tokens ...]\n"
        elif gap:
            text += "[...] "
        text += _marked(token_set, part, passage.get("token"))
        shown_to = part["start"] + len(part["ids"])
    if shown_to < passage["start"] + passage["tokens"]:
        text += " [...]"
    return text


def _marked(token_set: TokenSet, part: Part, token: int | None) -> str:
    """Puts the marks into the part's text. Decoding the pieces between them would lose spaces and split characters."""
    ids = part["ids"]
    text = part["text"]
    mask_changes = np.flatnonzero(np.diff([0, *part.get("mask", ()), 0])).tolist()
    marks = [(place, "«") for place in mask_changes[::2]] + [(place, "»") for place in mask_changes[1::2]]
    if token is not None and 0 <= token - part["start"] < len(ids):
        marks += [(token - part["start"], "⟦"), (token - part["start"] + 1, "⟧")]

    marked = ""
    done = 0
    for place, mark in sorted(marks, key=lambda each: (each[0], _NESTING.index(each[1]))):
        before = os.path.commonprefix([text, decoded(token_set, ids[:place])])  # noqa: RUF071  # these are no paths
        cut = max(done, len(before))
        marked += text[done:cut] + mark
        done = cut
    return marked + text[done:]


def _heading(token_set: TokenSet, passage: Passage) -> str:
    start = passage["start"]
    stop = start + passage["tokens"]
    if passage["document"] is None:
        return f"tokens {start:,} to {stop - 1:,}"
    if start == stop:
        return _origin_of(passage)
    first = ids_at(token_set, start, start + 1)
    last = ids_at(token_set, stop - 1, stop)
    facts = f"{stop - start:,} tokens from {start:,}, ids {first} to {last}"
    return one_line(f"document {passage['document']} ({facts}), from {passage['origin']}")
