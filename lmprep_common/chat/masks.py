"""From spans of characters to a mask of tokens. As in transformers, a token that overlaps a span is in it."""

from itertools import accumulate, pairwise
from unicodedata import normalize

import numpy as np

from lmprep_common import UserError
from lmprep_common.chat import BadConversation, Span
from lmprep_common.text.tokenizer import HuggingFaceTokenizer, Tokenizer


class Masker:
    """Asking a tokenizer for offsets is slow. Where the tokens spell exactly the text, their sizes do as well."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        assert isinstance(tokenizer, HuggingFaceTokenizer)
        self._tokenizer = tokenizer
        self._bytes, self._sizes = np.empty(tokenizer.max_id + 1, object), np.full(tokenizer.max_id + 1, -1)

    def mask(self, text: str, spans: list[Span], ids: np.ndarray) -> np.ndarray:
        mask = np.zeros(len(ids), np.uint8)
        if not spans or not len(ids):
            return mask
        if (sizes := self._sizes.take(ids)).min() < 0:
            for token_id in set(ids[sizes < 0].tolist()):
                self._bytes[token_id] = self._tokenizer.token_bytes(token_id)
                self._sizes[token_id] = len(self._bytes[token_id])
            sizes = self._sizes.take(ids)
        edges, spelt = [edge for span in spans for edge in span], b"".join(self._bytes.take(ids).tolist())
        pieces = [text[start:end].encode() for start, end in pairwise([0, *edges, len(text)])]
        if b"".join(pieces) != spelt:  # many tokenizers compose accents first
            pieces = [normalize("NFC", piece.decode()).encode() for piece in pieces]
        if b"".join(pieces) == spelt:
            ends, edges = sizes.cumsum(), list(accumulate(map(len, pieces[:-1])))
            starts = ends - sizes
        else:
            try:
                starts, ends = self._tokenizer.encode_with_offsets(text)[1].T
            except UserError:
                cause = "the tokenizer rewrites the text, and gives no offsets. Try `pip install 'tokenizers<1'`"
                raise BadConversation("no mask", cause) from None
        for first, last in zip(ends.searchsorted(edges[::2], "right"), starts.searchsorted(edges[1::2]), strict=True):
            mask[first:last] = 1
        return mask
