"""The fast path for Unigram and WordPiece: the library encodes each distinct word once, and a table does the rest.

That is right for a tokenizer that cuts text at whitespace and treats each part by itself, as T5, XLM-R and BERT do.
"""

import itertools
import re
import unicodedata
from typing import NamedTuple

import numpy as np

from lmprep_common.text.audit import Audit
from lmprep_common.text.encoded import EncodedTexts, end_to_end
from lmprep_common.text.reference import Reference
from lmprep_common.text.token_matcher import TokenMatcher
from lmprep_common.text.tokenizer_json import Json, normalizers_of, pre_tokenizers_of
from lmprep_common.text.versions import are_checked
from lmprep_common.text.word_numbers import KEY_BYTES, MOST_WORDS, WordNumbers, words_at

# The table starts anew at either of these, or at `MOST_WORDS`, which holds it to about 250 MB.
_MOST_LONG_WORD_BYTES = 64 << 20
_MOST_IDS = 16_000_000
_WORDS_AT_ONCE = 1 << 15  # so that their arrays stay in the processor's cache
_WORDS_IN_A_CALL = 400  # the library slows down on longer texts
_WHITESPACE = " \t\n\r\v\f"
_WHITESPACE_RANGES = (b"\t\r", b"  ")  # each is a first and a last byte
_PUNCTUATION_RANGES = (b"!/", b":@", b"[`", b"{~")
_PLAIN_GAP = re.compile(rb"(?<=[!-~]) (?=[!-~])")
_STRETCH_BYTES = 1000
# SentencePiece's normalizer works on graphemes, and these characters can form one with a space beside them.
_JOINING_CATEGORIES = ("Mn", "Mc", "Me", "Cf", "Cn")
_JOINING_LETTERS = "\u0d4e\u0e33\u0eb3\uff9e\uff9f"


def word_cache_for(spec: Json, reference: Reference) -> "WordCache | None":
    """The fast path for a tokenizer.json, or None if its words may depend on each other."""
    normalizers = [normalizer["type"] for normalizer in normalizers_of(spec)]
    if normalizers not in ([], ["Precompiled"], ["BertNormalizer"]) or not _cuts_at_whitespace(pre_tokenizers_of(spec)):
        return None
    separators = []
    for token in reference.added_tokens:
        content = token["content"]
        looks_around = token["single_word"] or token["lstrip"] or token["rstrip"]
        # A text that spells an added token goes to the library, but normalizing may spell one unseen.
        if " " in content or (token["normalized"] and (looks_around or not content.isalnum())):
            return None
        is_plain_special = token["special"] and not token["normalized"] and not looks_around
        if is_plain_special and token["id"] != reference.unk_id and content[0] not in content[1:]:
            separators.append(token)
    if not separators or spec.get("version", "1.0") != "1.0" or not are_checked("tokenizers"):
        return None
    is_bert = pre_tokenizers_of(spec) == [{"type": "BertPreTokenizer"}]
    has_graphemes = normalizers == ["Precompiled"]
    return WordCache(
        reference, separators[0], cuts_punctuation=is_bert and not has_graphemes, has_graphemes=has_graphemes
    )


def _cuts_at_whitespace(steps: list[Json]) -> bool:
    kinds = [step["type"] for step in steps]
    if kinds == ["WhitespaceSplit", "Metaspace"]:
        return steps[1].get("prepend_scheme") != "first"  # which would treat the first word otherwise
    return kinds == ["BertPreTokenizer"]


class _Words(NamedTuple):
    """The words of some texts."""

    data: bytes
    starts: np.ndarray  # of each word in `data`
    ends: np.ndarray
    bounds: np.ndarray  # text n has the words from `bounds[n]` up to `bounds[n + 1]`


class WordCache:
    """Gives the same ids as `reference`. Its texts are valid UTF-8. `separator` is one of the special tokens."""

    def __init__(self, reference: Reference, separator: Json, *, cuts_punctuation: bool, has_graphemes: bool) -> None:
        self._reference = reference
        self._separator = separator["content"].encode()
        self._separator_id = separator["id"]
        self._cuts_punctuation = cuts_punctuation
        self._has_graphemes = has_graphemes
        special_ids = {token["id"] for token in reference.added_tokens if token["special"]}
        self._is_special = np.zeros(max(special_ids) + 2, bool)  # by id; the last entry stands for all higher ones
        self._is_special[list(special_ids - {reference.unk_id})] = True
        self._added_tokens = TokenMatcher([token["content"] for token in reference.added_tokens])
        # A normalizer may remove some whitespace, which then joins two words.
        apart = reference.encode("a b")
        self._joining_whitespace = [
            ord(space) for space in _WHITESPACE if not np.array_equal(reference.encode(f"a{space}b"), apart)
        ]
        self._audit = Audit(lambda data: self._encode_each([data])[0], reference.encode)
        self._clear()

    def encode(self, data: bytes) -> np.ndarray:
        """One text does not repay the table's fixed costs."""
        return self._reference.encode(data.decode())

    def encode_batch(self, texts: list[bytes], before: np.ndarray, after: np.ndarray) -> EncodedTexts:
        """The ids of the texts, each between the markers `before` and `after`, whose dtype they take."""
        ids_of_each = self._encode_each(texts)
        self._audit.earn(sum(map(len, texts)))
        for text, ids in zip(texts, ids_of_each, strict=True):
            if not self._audit.is_due():
                break
            self._audit.check(text, ids)
        return end_to_end(ids_of_each, before, after)

    def _clear(self) -> None:
        self._words = WordNumbers()
        # Word n has the ids from `_starts[n]` up to `_starts[n + 1]`. The arrays have room to spare.
        self._starts = np.zeros(MOST_WORDS + 2, np.int64)
        self._ids = np.empty(0, np.uint32)
        self._is_doubtful = np.zeros(MOST_WORDS + 1, bool)  # whether a word's ids may depend on the space beside it

    def _is_full(self) -> bool:
        return (
            self._words.count + _WORDS_AT_ONCE > MOST_WORDS
            or self._words.long_word_bytes > _MOST_LONG_WORD_BYTES
            or self._starts[self._words.count + 1] > _MOST_IDS
        )

    def _encode_each(self, texts: list[bytes]) -> list[np.ndarray]:
        needs_reference = [self._needs_reference(text) for text in texts]
        plain_texts = [b"" if needs else text for text, needs in zip(texts, needs_reference, strict=True)]
        words = _words_of(plain_texts, self._cuts_punctuation)
        id_parts = [np.empty(0, np.uint32)]
        id_bounds = np.zeros(len(words.starts) + 1, np.int64)  # where each word's ids start, and the last one's end
        is_doubtful = np.empty(len(words.starts), bool)
        for first in range(0, len(words.starts), _WORDS_AT_ONCE):
            some = slice(first, first + _WORDS_AT_ONCE)
            numbers = self._numbers_of(words.data, words.starts[some], words.ends[some])
            part, part_ends = self._ids_of(numbers)
            id_parts.append(part)
            id_bounds[1:][some] = id_bounds[first] + part_ends
            is_doubtful[some] = self._is_doubtful.take(numbers)
        ids = np.concatenate(id_parts)
        ids_of_each = [ids[start:end] for start, end in itertools.pairwise(id_bounds[words.bounds].tolist())]

        left = set((words.bounds.searchsorted(np.flatnonzero(is_doubtful), "right") - 1).tolist())
        for index in left.union(np.flatnonzero(needs_reference).tolist()):
            ids_of_each[index] = self._encode_in_stretches(texts[index])
        return ids_of_each

    def _ids_of(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The ids of these words end to end, and for each word the place where its ids end."""
        ends_in_table = self._starts[1:].take(numbers)
        lengths = ends_in_table - self._starts.take(numbers)
        ends = np.cumsum(lengths)
        places = np.repeat(ends_in_table - ends, lengths)
        places += np.arange(len(places))
        return self._ids.take(places), ends

    def _encode_in_stretches(self, text: bytes) -> np.ndarray:
        """Of a long text that holds something doubtful, the library gets only the stretches that do."""
        stretches = []
        start = 0
        while cut := _PLAIN_GAP.search(text, start + _STRETCH_BYTES):
            stretches.append(text[start : cut.start()])
            start = cut.end()
        if not stretches:
            return self.encode(text)
        return np.concatenate(self._encode_each([*stretches, text[start:]]))

    def _needs_reference(self, text: bytes) -> bool:
        return bool(self._added_tokens.count(text)) or any(map(text.__contains__, self._joining_whitespace))

    def _numbers_of(self, data: bytes, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """The numbers of these words in the table, which gains those that it lacks."""
        if self._is_full():
            self._clear()
        first_new_number = self._words.count + 1
        numbers, new = self._words.number(data, starts, ends)
        new_words = words_at(data, starts[new], ends[new])
        for first in range(0, len(new_words), _WORDS_IN_A_CALL):
            self._learn(new_words[first : first + _WORDS_IN_A_CALL], first_new_number + first)
        return numbers

    def _learn(self, words: list[bytes], first_number: int) -> None:
        ids, lengths = self._encode_words(words)
        ids_before = self._starts[first_number]
        numbers = slice(first_number, first_number + len(words))
        self._ids = _written_at(self._ids, ids_before, ids)
        self._starts[1:][numbers] = ids_before + np.cumsum(lengths)
        if self._has_graphemes:
            self._is_doubtful[numbers] = [not word.isascii() and _may_join_a_space(word) for word in words]

    def _encode_words(self, words: list[bytes]) -> EncodedTexts:
        ids = self._reference.encode_matching_special(self._separator.join([*words, b""]).decode())
        ends = np.flatnonzero(self._is_special.take(ids, mode="clip"))
        if len(ends) == len(words) and (ids[ends] == self._separator_id).all():
            return EncodedTexts(np.delete(ids, ends), np.diff(ends, prepend=-1) - 1)
        # Normalizing has made some word spell a special token.
        no_markers = np.empty(0, np.uint32)
        return end_to_end([self._reference.encode(word.decode()) for word in words], no_markers, no_markers)


def _words_of(texts: list[bytes], cuts_punctuation: bool) -> _Words:
    """Cuts at ASCII whitespace, and perhaps around ASCII punctuation."""
    data = b" ".join([b"", *texts, b" " * KEY_BYTES])
    codes = np.frombuffer(data, np.uint8)
    is_space = _is_within(codes, _WHITESPACE_RANGES)
    cuts = is_space
    if cuts_punctuation:
        cuts = is_space | _is_within(codes, _PUNCTUATION_RANGES)
    is_cut = cuts[1:] | cuts[:-1]  # between each byte and the next
    starts = np.flatnonzero(is_cut & ~is_space[1:]) + 1
    ends = np.flatnonzero(is_cut & ~is_space[:-1]) + 1
    text_starts = np.cumsum([1, *(len(text) + 1 for text in texts)])
    return _Words(data, starts, ends, bounds=starts.searchsorted(text_starts))


def _is_within(codes: np.ndarray, ranges: tuple[bytes, ...]) -> np.ndarray:
    is_within = np.zeros(len(codes), bool)
    for first, last in ranges:
        is_within |= (codes >= first) & (codes <= last)
    return is_within


def _may_join_a_space(word: bytes) -> bool:
    text = word.decode()
    if text[0] in _JOINING_LETTERS or unicodedata.category(text[0]) in _JOINING_CATEGORIES:
        return True
    return text[-1] == _JOINING_LETTERS[0] or unicodedata.category(text[-1]) in ("Cf", "Cn")


def _written_at(array: np.ndarray, start: int, values: np.ndarray) -> np.ndarray:
    """`array`, or a larger copy of it, with `values` from `start` on."""
    end = start + len(values)
    if end > len(array):
        array = np.concatenate([array[:start], np.zeros(len(values) + end // 2, array.dtype)])
    array[start:end] = values
    return array
