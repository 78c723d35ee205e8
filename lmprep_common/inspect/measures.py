"""What the report shows of one token set: its lengths, its inputs and a sample of its documents."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lmprep_common.formats.format import Holds
from lmprep_common.inspect import summary
from lmprep_common.inspect.dropped import shortened
from lmprep_common.inspect.frames import excerpt
from lmprep_common.inspect.passages import TokenRange, decoded, ids_at, passage_of
from lmprep_common.tokens.token_set import Document, TokenSet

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
    token_set: TokenSet
    facts: summary.Facts
    lengths: np.ndarray  # how many documents lie between each two of LENGTH_EDGES
    tokens_by_input: Counter[str]
    sizes: list[TextSize]  # of sampled documents
    examples: list[Example]
    name: str = ""  # which tells it from the others on the page

    @property
    def bytes_a_token(self) -> float | None:
        if not self.sizes:
            return None
        return sum(size.bytes for size in self.sizes) / sum(size.tokens for size in self.sizes)


def measure(token_set: TokenSet, samples: int, shown: int, seed: int) -> Measured:
    """Goes through the document table once, decodes `samples` documents, and keeps the start of `shown` of them."""
    sources = token_set.info.sources
    lengths = np.zeros(len(LENGTH_EDGES) - 1, np.int64)
    by_source = np.zeros(len(sources), np.int64)
    for rows in token_set.rows() if token_set.format.holds is Holds.TOKENS else ():
        lengths += np.histogram(rows["length"], LENGTH_EDGES)[0]
        np.add.at(by_source, rows["source"], rows["length"].astype(np.int64))
    tokens_by_input: Counter[str] = Counter()
    for source, tokens in zip(sources, by_source.tolist(), strict=True):
        tokens_by_input[source.path] += tokens

    sample = token_set.pick(token_set.at_random(samples, seed))
    sizes = []
    if token_set.tokenizer:
        sizes = [_text_size(token_set, document) for document in sample]
    return Measured(
        token_set=token_set,
        facts=summary.of_finished(token_set),
        lengths=lengths,
        tokens_by_input=tokens_by_input,
        sizes=[size for size in sizes if size.tokens],
        examples=[_example(token_set, document) for document in sample[:shown]],
    )


def _head(document: Document, most: int) -> TokenRange:
    return TokenRange(document.start, document.start + min(document.length, most))


def _example(token_set: TokenSet, document: Document) -> Example:
    passage = passage_of(token_set, document, [_head(document, _MOST_SHOWN)])
    return Example(passage["origin"], document.length, shortened(excerpt(token_set, passage), _MOST_CHARACTERS))


def _text_size(token_set: TokenSet, document: Document) -> TextSize:
    not_text: set[int | None] = set()
    if token_set.info.markers:
        not_text.update(token_set.info.markers.before, token_set.info.markers.after)
    if token_set.tokenizer_facts:
        not_text.update([token_set.tokenizer_facts.eos_id, token_set.tokenizer_facts.pad_id])
    ids = [token for token in ids_at(token_set, *_head(document, _MOST_DECODED)) if token not in not_text]
    return TextSize(len(decoded(token_set, ids).encode()), len(ids))
