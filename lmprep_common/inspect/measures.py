"""What the report shows of one set: its lengths, its inputs and a sample of its documents."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from lmprep_common.inspect import summary
from lmprep_common.inspect.dropped import shortened
from lmprep_common.inspect.filtered import place_of
from lmprep_common.inspect.frames import excerpt
from lmprep_common.inspect.opening import tokens_in
from lmprep_common.inspect.passages import TokenRange, decoded, ids_at, passage_of
from lmprep_common.tokens.document_set import Document, DocumentSet
from lmprep_common.tokens.token_set import TokenSet

LENGTH_EDGES = np.ceil(2 ** np.append(0, np.arange(1, 32.5, 0.5)))
_MOST_DECODED = 20_000  # tokens of one document
_MOST_SHOWN = 150
_MOST_CHARACTERS = 2000  # of a record, which has no tokens to count


class Example(NamedTuple):
    origin: str
    length: int
    text: str


class TextSize(NamedTuple):
    """The size of a document's text, without markers and padding."""

    bytes: int
    tokens: int


@dataclass(kw_only=True)
class Measured:
    document_set: DocumentSet
    facts: summary.Facts
    examples: list[Example]
    # The next three stay empty without tokens. `lengths` counts the documents between each two of LENGTH_EDGES.
    lengths: np.ndarray = field(default_factory=lambda: np.zeros(len(LENGTH_EDGES) - 1, np.int64))
    tokens_by_input: Counter[str] = field(default_factory=Counter)
    sizes: list[TextSize] = field(default_factory=list)  # of sampled documents
    name: str = ""  # which tells it from the others on the page

    @property
    def bytes_a_token(self) -> float | None:
        if not self.sizes:
            return None
        return sum(size.bytes for size in self.sizes) / sum(size.tokens for size in self.sizes)


def measure(document_set: DocumentSet, samples: int, shown: int, seed: int) -> Measured:
    """Goes through the document table once, decodes `samples` documents, and keeps the start of `shown` of them."""
    sample = document_set.pick(document_set.at_random(samples, seed))
    measured = Measured(
        document_set=document_set,
        facts=summary.of_finished(document_set),
        examples=[_example(document_set, document) for document in sample[:shown]],
    )
    token_set = tokens_in(document_set)
    if token_set:
        _measure_tokens(measured, token_set, sample)
    return measured


def _measure_tokens(measured: Measured, token_set: TokenSet, sample: list[Document]) -> None:
    sources = token_set.info.sources
    by_source = np.zeros(len(sources), np.int64)
    for rows in token_set.rows():
        measured.lengths += np.histogram(rows["length"], LENGTH_EDGES)[0]
        np.add.at(by_source, rows["source"], rows["length"].astype(np.int64))
    for source, tokens in zip(sources, by_source.tolist(), strict=True):
        measured.tokens_by_input[source.path] += tokens
    if token_set.tokenizer:
        sizes = (_text_size(token_set, document) for document in sample)
        measured.sizes = [size for size in sizes if size.tokens]


def _head(document: Document, most: int) -> TokenRange:
    return TokenRange(document.start, document.start + min(document.length, most))


def _example(document_set: DocumentSet, document: Document) -> Example:
    if isinstance(document_set, TokenSet):
        text = excerpt(document_set, passage_of(document_set, document, [_head(document, _MOST_SHOWN)]))
    else:
        text = document_set.text(document.number)
    origin = place_of(document_set, document.source, document.line)["origin"]
    return Example(origin, document.length, shortened(text, _MOST_CHARACTERS))


def _text_size(token_set: TokenSet, document: Document) -> TextSize:
    not_text: set[int | None] = set()
    if token_set.info.markers:
        not_text.update(token_set.info.markers.before, token_set.info.markers.after)
    if token_set.tokenizer_facts:
        not_text.update([token_set.tokenizer_facts.eos_id, token_set.tokenizer_facts.pad_id])
    ids = [token for token in ids_at(token_set, *_head(document, _MOST_DECODED)) if token not in not_text]
    return TextSize(len(decoded(token_set, ids).encode()), len(ids))
