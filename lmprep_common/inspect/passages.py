"""A passage is a document, or a stretch of one, as data: its ids, their text and where they came from."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, groupby
from typing import NamedTuple, NotRequired, TypedDict

from lmprep_common import UserError
from lmprep_common.inspect.filtered import place_of
from lmprep_common.tokens.document_set import Document, DocumentSet
from lmprep_common.tokens.token_set import TokenSet


class TokenRange(NamedTuple):
    """Offsets in a set's tokens."""

    start: int
    stop: int


class Part(TypedDict):
    """One of the stretches of a passage that are shown."""

    start: int
    text: str
    ids: list[int]
    mask: NotRequired[list[int]]


class Passage(TypedDict):
    """This is printed as JSON, and docs/tools.md describes its keys."""

    output: str  # the path of its token set
    document: int | None  # None in files that do not say where documents end
    start: int
    tokens: int
    parts: list[Part]
    # Where the document came from:
    file: NotRequired[str]
    line: NotRequired[int]
    raw_file: NotRequired[str]
    raw_line: NotRequired[int]
    origin: NotRequired[str]
    # What was asked for:
    token: NotRequired[int]
    id: NotRequired[int]
    step: NotRequired[int]
    epoch: NotRequired[int]
    sample: NotRequired[int]


def passage_of(token_set: TokenSet, document: Document | None, shown: list[TokenRange]) -> Passage:
    """Describes a document, of which `shown` is decoded. Without a document, it describes the one range shown."""
    if document is None:
        (span,) = shown
        return Passage(
            output=token_set.path,
            document=None,
            start=span.start,
            tokens=span.stop - span.start,
            parts=[_part_of(token_set, span)],
        )
    place = place_of(token_set, document.source, document.line)
    parts = [_part_of(token_set, span) for span in shown]
    return Passage(
        output=token_set.path,
        document=document.number,
        start=document.start,
        tokens=document.length,
        **place,
        parts=parts,
    )


def whole_text_of(document_set: DocumentSet, document: Document) -> Passage:
    """Describes a document that has a text, but no tokens."""
    place = place_of(document_set, document.source, document.line)
    whole = Part(start=0, text=document_set.text(document.number), ids=[])
    return Passage(output=document_set.path, document=document.number, start=0, tokens=0, **place, parts=[whole])


def ids_at(token_set: TokenSet, start: int, stop: int) -> list[int]:
    """Reads a range of the tokens, and refuses negative ids."""
    ids = token_set.tokens.read(start, stop)
    if ids.min(initial=0) < 0:
        ends = list(accumulate(map(len, token_set.pieces)))
        path = token_set.token_files[bisect_right(ends, start + int(ids.argmin()))]
        raise UserError(f"{path} holds the id {ids.min()}: ids too large for {ids.dtype} wrapped when it was written.")
    return ids.tolist()


def decoded(token_set: TokenSet, ids: Sequence[int]) -> str:
    """Decodes the ids. Those that the tokenizer lacks, and would pass over, appear as `<id 60000>`."""
    facts = token_set.tokenizer_facts
    if facts is None:
        return token_set.decode(ids)
    texts = []
    for is_known, run in groupby(ids, lambda token: token <= facts.max_id):
        if is_known:
            texts.append(token_set.decode(list(run)))
        else:
            texts += [f"<id {token}>" for token in run]
    return "".join(texts)


def _part_of(token_set: TokenSet, span: TokenRange) -> Part:
    ids = ids_at(token_set, span.start, span.stop)
    part = Part(start=span.start, text=decoded(token_set, ids), ids=ids)
    if token_set.has_mask:
        part["mask"] = token_set.loss_mask.read(span.start, span.stop).tolist()
    return part
