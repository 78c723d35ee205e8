"""The fast path for Unigram and WordPiece: the library encodes each distinct word once, and a table does the rest.

That is right for a tokenizer that cuts text at whitespace and treats each part by itself, as T5, XLM-R and BERT do.
"""

import functools
import itertools
import re
import string
import unicodedata
from typing import NamedTuple

import numpy as np

from lmprep_common.text.audit import Audit
from lmprep_common.text.encoded import EncodedTexts, end_to_end
from lmprep_common.text.reference import Reference
from lmprep_common.text.token_matcher import TokenMatcher
from lmprep_common.text.tokenizer_json import Json, normalizers_of, pre_tokenizers_of
from lmprep_common.text.versions import are_checked

# The table starts anew when it passes any of these, which holds it to about 250 MB.
_MOST_WORDS = 1_300_000
_MOST_WORD_BYTES = 24 << 20
_MOST_IDS = 10_000_000
_WORDS_IN_A_CALL = 400  # the library slows down on longer texts
_WHITESPACE = " \t\n\r\v\f"
_PLAIN_GAP = re.compile(rb"(?<=[!-~]) (?=[!-~])")
_STRETCH_BYTES = 1000
_LETTER = 0
_SPACE = 1
_PUNCTUATION = 2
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

    distinct: list[bytes]
    places: np.ndarray  # for each word of the texts, its place in `distinct`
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
        self._number_of: dict[bytes, int] = {}
        self._word_bytes = 0
        # Word n has the ids from `_starts[n]` up to `_starts[n + 1]`. Both arrays have room to spare.
        self._starts = np.zeros(1, np.int64)
        self._ids = np.empty(0, np.uint32)
        self._doubtful: list[int] = []  # the numbers of the words whose ids may depend on the whitespace beside them

    def _encode_each(self, texts: list[bytes]) -> list[np.ndarray]:
        needs_reference = [self._needs_reference(text) for text in texts]
        plain_texts = [b"" if needs else text for text, needs in zip(texts, needs_reference, strict=True)]
        words = _words_of(plain_texts, self._cuts_punctuation)
        numbers = self._numbers_of(words.distinct)
        starts = self._starts[numbers].take(words.places)
        lengths = self._starts[numbers + 1].take(words.places) - starts
        bounds = np.append(0, np.cumsum(lengths))
        ids = self._ids.take(np.repeat(starts - bounds[:-1], lengths) + np.arange(bounds[-1]))
        ids_of_each = [ids[start:end] for start, end in itertools.pairwise(bounds[words.bounds].tolist())]

        doubtful_words = np.flatnonzero(np.isin(numbers, self._doubtful).take(words.places))
        left = set((words.bounds.searchsorted(doubtful_words, "right") - 1).tolist())
        for index in left.union(np.flatnonzero(needs_reference).tolist()):
            ids_of_each[index] = self._encode_in_stretches(texts[index])
        return ids_of_each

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

    def _numbers_of(self, distinct: list[bytes]) -> np.ndarray:
        """The numbers of these words in the table, which gains those that it lacks."""
        known = len(self._number_of)
        if known > _MOST_WORDS or self._word_bytes > _MOST_WORD_BYTES or self._starts[known] > _MOST_IDS:
            self._clear()
        numbers = np.fromiter(map(self._number_of.get, distinct, itertools.repeat(-1)), np.int64, len(distinct))
        is_new = numbers < 0
        numbers[is_new] = len(self._number_of) + np.arange(is_new.sum())
        self._learn(list(itertools.compress(distinct, is_new.tolist())))
        return numbers

    def _learn(self, words: list[bytes]) -> None:
        known = len(self._number_of)
        self._number_of.update(zip(words, itertools.count(known)))
        self._word_bytes += sum(map(len, words))
        if self._has_graphemes:
            self._doubtful += [
                number for number, word in enumerate(words, known) if not word.isascii() and _may_join_a_space(word)
            ]
        for first in range(0, len(words), _WORDS_IN_A_CALL):
            ids, lengths = self._encode_words(words[first : first + _WORDS_IN_A_CALL])
            ids_before = self._starts[known + first]
            self._ids = _written_at(self._ids, ids_before, ids)
            self._starts = _written_at(self._starts, known + first + 1, ids_before + np.cumsum(lengths))

    def _encode_words(self, words: list[bytes]) -> EncodedTexts:
        ids = self._reference.encode_matching_special(self._separator.join([*words, b""]).decode())
        ends = np.flatnonzero(self._is_special.take(ids, mode="clip"))
        if len(ends) == len(words) and (ids[ends] == self._separator_id).all():
            return EncodedTexts(np.delete(ids, ends), np.diff(ends, prepend=-1) - 1)
        # Normalizing has made some word spell a special token.
        no_markers = np.empty(0, np.uint32)
        return end_to_end([self._reference.encode(word.decode()) for word in words], no_markers, no_markers)


def _words_of(texts: list[bytes], cuts_punctuation: bool) -> _Words:
    """Cuts at ASCII whitespace, and perhaps around ASCII punctuation. Only the distinct words become Python objects."""
    import pyarrow  # on use, for start-up time

    data = b" ".join([b"", *texts, b""])
    classes = np.frombuffer(data.translate(_byte_classes(cuts_punctuation)), np.uint8)
    is_cut = (classes[1:] | classes[:-1]) != _LETTER  # between each byte and the next
    starts = np.flatnonzero(is_cut & (classes[1:] != _SPACE))
    ends = np.flatnonzero(is_cut & (classes[:-1] != _SPACE))
    text_starts = np.cumsum([0, *(len(text) + 1 for text in texts)])
    bounds = starts.searchsorted(text_starts)

    letters = data.translate(None, _WHITESPACE.encode())
    offsets = np.append(0, np.cumsum(ends - starts))
    buffers = [None, pyarrow.py_buffer(offsets), pyarrow.py_buffer(letters)]
    encoded = pyarrow.Array.from_buffers(pyarrow.large_binary(), len(offsets) - 1, buffers).dictionary_encode()
    return _Words(encoded.dictionary.to_pylist(), np.from_dlpack(encoded.indices), bounds)


@functools.cache
def _byte_classes(cuts_punctuation: bool) -> bytes:
    classes = bytearray([_LETTER] * 256)
    for byte in _WHITESPACE.encode():
        classes[byte] = _SPACE
    if cuts_punctuation:
        for byte in string.punctuation.encode():
            classes[byte] = _PUNCTUATION
    return bytes(classes)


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
