"""The similarity of two documents: the Jaccard similarity of their sets of shingles, which are runs of five tokens."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lmprep_common.export.digests import digests, runs_of, without
from lmprep_common.storage.disk_array import DiskArray
from lmprep_common.storage.row_order import splitmix64
from lmprep_common.storage.spans import Spans, offsets_of, take_spans
from lmprep_common.text.tokenizer import Tokenizer
from lmprep_common.tokens.token_set import TokenSet

SHINGLE_TOKENS = 5
LEAST_TOKENS = 20  # A document with fewer is one shingle, since one token would decide too much of its similarity.
_NOT_COUNTED = 0  # in place of a token's code
_PAIR_FACTOR = np.uint64(0x9E3779B97F4A7C15)
_FOUR_FACTOR = np.uint64(0xBF58476D1CE4E5B9)
_FIVE_FACTOR = np.uint64(0x94D049BB133111EB)
_OWNER_BITS = 20  # of a shingle's hash give way to the number of its document, while documents are compared
_HASH_BITS = 64 - _OWNER_BITS
_COMPARED_TOKENS = 1 << 18  # at once, which keeps the number of documents below 2^_OWNER_BITS


class Shingles(NamedTuple):
    """The shingles of some documents, end to end and with their repeats."""

    hashes: np.ndarray
    counts: np.ndarray  # for each document; it is 1 for exactly those that have fewer than LEAST_TOKENS


class Shingler:
    """Tokens that differ only in case or in white space count as one. Markers and white space do not count at all."""

    def __init__(self, token_sets: Sequence[TokenSet]) -> None:
        tokenizer = next((each.tokenizer for each in token_sets if each.tokenizer_facts), None)
        marker_ids = {each.eos_id for each in token_sets} - {None}
        for markers in filter(None, (each.info.markers for each in token_sets)):
            marker_ids.update(markers.before + markers.after)
        if tokenizer:
            specials = {number for number, token in tokenizer.added_tokens.items() if token.special}
            marker_ids |= specials - {tokenizer.unk_id}
        self._marker_ids = np.array(list(marker_ids), np.int64)
        self._codes = None
        if tokenizer:
            self._codes = _codes_of_vocabulary(tokenizer)
            self._codes[self._marker_ids[self._marker_ids < len(self._codes)]] = _NOT_COUNTED

    def shingles(self, ids: np.ndarray, lengths: np.ndarray) -> Shingles:
        """The shingles of the documents that lie end to end in `ids`."""
        lengths = lengths.astype(np.int64)
        codes = self._codes_of(ids)
        codes, counted = without(codes, lengths, codes == _NOT_COUNTED)
        is_short = counted < LEAST_TOKENS
        counts = np.where(is_short, 0, counted - (SHINGLE_TOKENS - 1))
        # A shingle starts at each of a document's first `counts` tokens, and at none of the rest.
        run_lengths = np.stack([counts, counted - counts], axis=1).ravel()
        starts_shingle = np.repeat(np.tile([True, False], len(lengths)), run_lengths)
        hashes = _hashes_of_fives(codes)[starts_shingle]
        if is_short.any():
            spans = Spans(offsets_of(lengths)[is_short], lengths[is_short])
            short_ids = take_spans(ids, spans)
            exact = digests(*without(short_ids, spans.lengths, np.isin(short_ids, self._marker_ids)))
            hashes = np.insert(hashes, offsets_of(counts)[is_short], exact)
        return Shingles(hashes, np.where(is_short, 1, counts))

    def similarities(self, tokens: DiskArray, one: np.ndarray, other: np.ndarray) -> np.ndarray:
        """The exact similarity of each row of `one` to that of `other`. No document may be empty."""
        found = np.empty(len(one))
        for run in runs_of(one["length"].astype(np.int64) + other["length"], _COMPARED_TOKENS):
            found[run] = self._compare(tokens, one[run], other[run])
        return found

    def _compare(self, tokens: DiskArray, one: np.ndarray, other: np.ndarray) -> np.ndarray:
        # A document that is in many pairs is read once. Its shingles carry its number, and so sort together.
        both = np.concatenate([one, other])
        starts, firsts, numbers = np.unique(both["start"], return_index=True, return_inverse=True)
        lengths = both["length"][firsts]
        hashes, counts = self.shingles(tokens.gather(starts, lengths), lengths)
        tags = np.arange(len(starts), dtype=np.uint64) << _HASH_BITS
        tagged = np.repeat(tags, counts) | hashes >> _OWNER_BITS
        tagged.sort()
        tagged = tagged[np.append(True, tagged[1:] != tagged[:-1])]
        set_starts = np.searchsorted(tagged, tags)
        set_sizes = np.diff(set_starts, append=len(tagged))

        # Each shingle of the one document is looked up with the other's number in place of its own.
        ones, others = np.split(numbers, 2)
        sizes = set_sizes[ones]
        wanted = take_spans(tagged, Spans(set_starts[ones], sizes)) ^ np.repeat(tags[ones] ^ tags[others], sizes)
        is_shared = tagged.take(np.searchsorted(tagged, wanted), mode="clip") == wanted
        shared = np.add.reduceat(is_shared, offsets_of(sizes), dtype=np.int64)
        return shared / (sizes + set_sizes[others] - shared)

    def _codes_of(self, ids: np.ndarray) -> np.ndarray:
        if self._codes is not None:
            return self._codes.take(ids, mode="clip")  # an id outside the vocabulary is refused elsewhere
        codes = _random_codes(ids)
        codes[np.isin(ids, self._marker_ids)] = _NOT_COUNTED
        return codes


def _random_codes(ids: np.ndarray) -> np.ndarray:
    """A random-looking number for each id, which is never _NOT_COUNTED."""
    return splitmix64(ids.astype(np.uint64) + np.uint64(1))


def _codes_of_vocabulary(tokenizer: Tokenizer) -> np.ndarray:
    """A code for each id. Tokens share one if their texts are the same in lower case and without white space around."""
    first_ids: dict[str, int] = {}
    stands_for = np.arange(tokenizer.max_id + 1)
    for number in range(len(stands_for)):
        text = tokenizer.decode([number])
        if "\N{REPLACEMENT CHARACTER}" not in text:  # or it is a part of a character, and like no other token
            stands_for[number] = first_ids.setdefault(text.strip().lower(), number)
    codes = _random_codes(stands_for)
    codes[stands_for == first_ids.get("", -1)] = _NOT_COUNTED
    return codes


def _hashes_of_fives(codes: np.ndarray) -> np.ndarray:
    """A hash of the five codes that start at each place. Those of the last four places mean nothing."""
    codes = np.append(codes, np.zeros(SHINGLE_TOKENS - 1, np.uint64))
    pairs = codes[:-1] * _PAIR_FACTOR
    pairs += codes[1:]
    hashes = pairs[:-3] * _FOUR_FACTOR
    hashes += pairs[2:-1]
    hashes *= _FIVE_FACTOR
    hashes += codes[4:]
    # So far it is a weighted sum, whose order would be too regular for MinHash.
    hashes ^= hashes >> 32
    hashes *= _PAIR_FACTOR
    return hashes
