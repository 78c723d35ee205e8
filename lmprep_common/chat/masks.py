"""From places in a batch's texts to places among its tokens. A token that overlaps a span is in it."""

from itertools import accumulate, pairwise
from typing import NamedTuple
from unicodedata import normalize

import numpy as np

from lmprep_common import UserError
from lmprep_common.text.hugging_face import HuggingFaceTokenizer


class TokenPlaces(NamedTuple):
    """For each place that was asked for, two counts of the batch's tokens. They differ if it lies inside a token."""

    ended: np.ndarray  # those that end at or before it
    started: np.ndarray  # those that start before it
    unplaced: list[int]  # the texts whose tokens could not be placed, and whose counts mean nothing


class TokenLocator:
    """Asking a tokenizer for offsets is slow. Where the tokens spell exactly the text, their sizes do as well."""

    def __init__(self, tokenizer: HuggingFaceTokenizer) -> None:
        self._tokenizer = tokenizer
        # The bytes of each id, once it has been met. They are kept as Latin-1, since strings join several times faster.
        self._bytes = np.empty(tokenizer.max_id + 1, object)
        self._sizes = np.full(tokenizer.max_id + 1, -1)

    def locate(self, texts: list[str], places: list[list[int]], ids: np.ndarray, lengths: np.ndarray) -> TokenPlaces:
        """`places` holds some indexes of characters for each text. `ids` and `lengths` are those of all texts."""
        sizes = self._sizes.take(ids)
        if sizes.min(initial=0) < 0:
            self._learn(np.unique(ids[sizes < 0]))
            sizes = self._sizes.take(ids)
        spelling = "".join(self._bytes.take(ids).tolist()).encode("latin-1")
        byte_bounds = np.append(0, sizes.cumsum())  # of the tokens in `spelling`
        token_bounds = np.append(0, lengths.cumsum())  # of the texts among the tokens
        text_bounds = byte_bounds[token_bounds].tolist()

        byte_places = []
        rewritten = []
        for number, (start, end) in enumerate(pairwise(text_bounds)):
            in_bytes = _in_bytes(texts[number], places[number], spelling[start:end])
            if in_bytes is None:
                rewritten.append(number)
                in_bytes = [0] * len(places[number])
            byte_places += in_bytes
        place_counts = list(map(len, places))
        in_spelling = np.array(byte_places, np.int64) + np.repeat(byte_bounds[token_bounds[:-1]], place_counts)
        found = TokenPlaces(
            ended=byte_bounds[1:].searchsorted(in_spelling, "right"),
            started=byte_bounds[:-1].searchsorted(in_spelling),
            unplaced=[],
        )

        place_bounds = list(accumulate(place_counts, initial=0))
        for number in rewritten:
            try:
                _, offsets = self._tokenizer.encode_with_offsets(texts[number])
            except UserError:
                found.unplaced.append(number)
                continue
            own = slice(place_bounds[number], place_bounds[number + 1])
            found.ended[own] = token_bounds[number] + offsets[:, 1].searchsorted(places[number], "right")
            found.started[own] = token_bounds[number] + offsets[:, 0].searchsorted(places[number])
        return found

    def _learn(self, ids: np.ndarray) -> None:
        for token_id in ids.tolist():
            self._bytes[token_id] = self._tokenizer.token_bytes(token_id).decode("latin-1")
            self._sizes[token_id] = len(self._bytes[token_id])


def mask_of(firsts: np.ndarray, stops: np.ndarray, length: int) -> np.ndarray:
    """Returns a byte for each of `length` tokens, which is 1 from each of `firsts` up to its stop."""
    mask = np.zeros(length, np.uint8)
    for first, stop in zip(firsts.tolist(), stops.tolist(), strict=True):
        mask[first:stop] = 1
    return mask


def _in_bytes(text: str, places: list[int], spelling: bytes) -> list[int] | None:
    """Returns the places as indexes into `spelling`, or None if that is not the text's UTF-8."""
    if text.isascii():
        return places if text.encode() == spelling else None
    cuts = sorted({0, *places, len(text)})
    pieces = [text[start:end].encode() for start, end in pairwise(cuts)]
    if b"".join(pieces) != spelling:  # many tokenizers compose accents first
        pieces = [normalize("NFC", piece.decode()).encode() for piece in pieces]
        if b"".join(pieces) != spelling:
            return None
    byte_at = dict(zip(cuts, accumulate(map(len, pieces), initial=0), strict=True))
    return [byte_at[place] for place in places]
