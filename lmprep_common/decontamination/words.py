"""Splits texts into words, and hashes runs of them, for decontamination.

A word is a run of letters and digits, after NFKD and without case, marks or invisible characters. Any other character
parts words. In scripts written without spaces, each letter is a word.
"""

import functools
import re
import sys
import unicodedata
from collections.abc import Iterator, Sequence

import numpy as np

# Thai, Lao, Burmese, Khmer, the Tai scripts, Chinese, Japanese and Yi.
_UNSPACED = "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u1950-\u19df\u1a20-\u1aaf\u3000-\ua4cf\U00020000-\U0003ffff]"
_IGNORED_CATEGORIES = ("Mn", "Mc", "Me", "Cc", "Cf")
_APOSTROPHE_THAT_IS_A_LETTER = "\u02bc"
_CHUNK_CHARACTERS = 1 << 17  # so that the arrays stay in the processor's cache
TEXTS_AT_ONCE = 1024  # joining all of many texts would double their memory
_HASH_BASE = 0x9E3779B97F4A7C15  # odd, so it has an inverse

# `_LETTER_OF` gives for each character the code of the letter that it counts as, 0 if it parts words, or one of these.
_ALONE = 1 << 24  # plus the code of a letter that is a word by itself
_BORDER = 1 << 25  # stands between two texts
_RESIZED = 1 << 26  # plus the number of characters that this one becomes
_UNSEEN = 1 << 27
_LETTER_OF = np.full(sys.maxunicode + 1, _UNSEEN, np.uint32)


class _FoldingTable(dict[int, str]):
    """The word rule, as a table for `str.translate` that grows on use."""

    def __missing__(self, code: int) -> str:
        folded = ""
        # Going by way of capitals makes Turkish's two small letters for I alike.
        for part in unicodedata.normalize("NFKD", chr(code)).upper().casefold():
            if part.isalnum() and part != _APOSTROPHE_THAT_IS_A_LETTER:
                folded += f" {part} " if re.match(_UNSPACED, part) else part
                continue
            parts_words = part.isspace() or unicodedata.category(part) not in _IGNORED_CATEGORIES
            if parts_words and not folded.endswith(" "):
                folded += " "
        self[code] = folded
        return folded


_FOLDED = _FoldingTable()


def words_of(text: str) -> list[str]:
    return text.translate(_FOLDED).split()


def count_words(texts: Sequence[str]) -> np.ndarray:
    """The same as `len(words_of(text))` for each text, but far quicker."""
    borders = [np.array([-1])]
    words_before = 0
    for first in range(0, len(texts), TEXTS_AT_ONCE):
        for chunk in chunks_of(texts[first : first + TEXTS_AT_ONCE], longest_run=1):
            borders.append(chunk.borders + words_before)
            words_before += chunk.words
    return np.diff(np.concatenate(borders)) - 1


class Chunk:
    """A stretch of the words of a list of texts. The border after each text counts as a word too."""

    def __init__(self, letters: np.ndarray, texts_before: int) -> None:
        self.letters = letters
        self.texts_before = texts_before  # how many have ended before this chunk
        is_letter = letters > 0
        is_alone = letters >= _ALONE
        # The place just before each word.
        self.gaps = np.flatnonzero(is_letter[1:] & (~is_letter[:-1] | is_alone[1:] | is_alone[:-1]))
        self.words = max(len(self.gaps) - 1, 0)  # the last one may go on in the next chunk
        borders = self.gaps.searchsorted(np.flatnonzero(letters[1:] == _BORDER))
        self.borders = borders[borders < self.words]  # the numbers of the words that are borders

        # A word's hash is a polynomial in its letters, and a run's in its words: each is the difference of two sums.
        size_bits = len(letters).bit_length()
        letter_powers, letter_inverses = _powers(size_bits, np.uint32)
        letter_sums = np.cumsum(letters * letter_powers[: len(letters)], dtype=np.uint32).take(self.gaps)
        word_hashes = np.diff(letter_sums) * letter_inverses.take(self.gaps[:-1])
        word_powers, self._inverses = _powers(size_bits, np.uint64)
        self._sums = np.zeros(self.words + 1, np.uint64)
        np.cumsum(word_hashes * word_powers[: self.words], out=self._sums[1:])

    def hashes(self, starts: np.ndarray, lengths: int | np.ndarray) -> np.ndarray:
        """The hashes of the runs of `lengths` words from the words `starts` on."""
        return (self._sums.take(starts + lengths) - self._sums.take(starts)) * self._inverses.take(starts) * _HASH_BASE

    def owners(self, words: np.ndarray) -> np.ndarray:
        """The number of the text that each of these words belongs to."""
        return self.borders.searchsorted(words) + self.texts_before

    def run(self, start: int, length: int) -> list[str]:
        """The words of a run. They are fewer than `length` if it crosses a border."""
        letters = self.letters[self.gaps[start] + 1 : self.gaps[start + length] + 1]
        return words_of(_text_of(np.maximum(letters % _ALONE, ord(" "))))


def chunks_of(texts: Sequence[str], longest_run: int, texts_before: int = 0) -> Iterator[Chunk]:
    """Chunks that overlap, so that every run of up to `longest_run` words is whole in one of them.

    The texts are numbered from `texts_before` on.
    """
    joined = "\n".join([*texts, "", ""])  # a last, empty text completes the border before it
    ends = np.cumsum(np.append(np.fromiter(map(len, texts), np.int64, len(texts)), 0) + 1) - 1
    done = 0
    overlap = np.zeros(0, np.uint32)
    while done < len(joined):
        stop = done + max(_CHUNK_CHARACTERS, len(overlap))
        first, last = ends.searchsorted([done, stop])
        new_letters = _letters_of(joined[done:stop], ends[first:last] - done)
        chunk = Chunk(np.concatenate([np.zeros(1, np.uint32), overlap, new_letters]), texts_before)
        yield chunk
        first_kept = max(chunk.words - longest_run + 1, 0)
        done = stop
        texts_before += int(chunk.borders.searchsorted(first_kept))
        if len(chunk.gaps):
            overlap = chunk.letters[chunk.gaps[first_kept] + 1 :]


def _letters_of(text: str, borders: np.ndarray) -> np.ndarray:
    """The text under the word rule, in the terms of `_LETTER_OF`. The characters at `borders` end a text."""
    codes = np.array([text]).view(np.uint32)[: len(text)]
    letters = _LETTER_OF.take(codes)
    highest = letters.max(initial=0)
    if highest == _UNSEEN:
        for code in np.unique(codes[letters == _UNSEEN]).tolist():
            _LETTER_OF[code] = _letter_of(_FOLDED[code])
        return _letters_of(text, borders)
    letters[borders] = _BORDER
    if highest < _RESIZED:
        return letters
    resized = np.flatnonzero(letters >= _RESIZED)
    places = (resized - np.arange(len(resized))).repeat(letters[resized] - _RESIZED)
    inserted = _letters_of(_text_of(codes[resized]).translate(_FOLDED), borders[:0])
    return np.insert(np.delete(letters, resized), places, inserted)


def _letter_of(folded: str) -> int:
    if folded == " ":
        return 0
    if len(folded) == 1:
        return ord(folded)
    if re.fullmatch(f" {_UNSPACED} ", folded):
        return _ALONE + ord(folded[1])
    return _RESIZED + len(folded)


@functools.lru_cache(8)
def _powers(size_bits: int, dtype: type[np.unsignedinteger]) -> list[np.ndarray]:
    """The powers of the hashes' base, and those of its inverse."""
    modulus = np.iinfo(dtype).max + 1
    return [np.full(1 << size_bits, pow(_HASH_BASE, sign, modulus), dtype).cumprod(dtype=dtype) for sign in (1, -1)]


def _text_of(codes: np.ndarray) -> str:
    return codes.tobytes().decode("utf-32-le")
