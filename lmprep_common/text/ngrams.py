"""Finds the texts that share a run of words with an evaluation item.

A word is a run of letters and digits, after NFKD and without case, marks or invisible characters. Any other character
parts words. In scripts written without spaces, each letter is a word. Hashes only propose a match; the words decide.
"""

import functools
import re
import sys
import unicodedata
from collections.abc import Iterator, Sequence

import numpy as np

# Thai, Lao, Burmese, Khmer, the Tai scripts, Chinese, Japanese and Yi.
_UNSPACED = "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u1950-\u19df\u1a20-\u1aaf\u3000-\ua4cf\U00020000-\U0003ffff]"
_CHUNK = 1 << 17  # characters at a time, so that the arrays stay in the processor's cache
# For each character: the letter that it counts as, 0 if it parts words, or _RESIZED and how many characters it becomes.
_ALONE, _BORDER, _RESIZED, _UNSEEN = 1 << 24, 1 << 25, 1 << 26, 1 << 27
_TABLE = np.full(sys.maxunicode + 1, _UNSEEN, np.uint32)
_ODD = 0x9E3779B97F4A7C15


class _Folded(dict[int, str]):
    """The word rule, as a table for `str.translate` that grows on use."""

    def __missing__(self, code: int) -> str:
        folded = ""
        for part in unicodedata.normalize("NFKD", chr(code)).upper().casefold():  # Turkish has two small letters for I
            if part.isalnum() and part != "\u02bc":  # an apostrophe that passes for a letter
                folded += f" {part} " if re.match(_UNSPACED, part) else part
            elif part.isspace() or unicodedata.category(part) not in ("Mn", "Mc", "Me", "Cc", "Cf"):
                folded += " " * (not folded.endswith(" "))
        return self.setdefault(code, folded)


_FOLDED = _Folded()


class NgramIndex:
    """10 to 12 bytes for each run of `ngram` words, in two arrays, which forked workers share.

    A look-up in so large an array is slow, so a text is only probed at every few words, with a shorter run. Any shared
    run holds a whole probe. A Bloom filter knows the items' probes; only the runs around those it knows are looked up.
    """

    def __init__(self, items: Sequence[str], ngram: int) -> None:
        self._ngram, self._item_bits = ngram, len(items).bit_length()
        self._stride = ngram // 4 + 1
        self._probe = ngram - self._stride + 1
        self._words_of = functools.lru_cache(1024)(lambda item: _spelled(items[item]))
        keys, probes, long_enough = [np.empty(0, np.uint64)], [], np.zeros(len(items), bool)
        for first in range(0, len(items), 1024):
            for chunk in _chunks(items[first : first + 1024], ngram):
                owners = np.cumsum(np.bincount(chunk.borders + 1, minlength=chunk.words + 1)[: chunk.words + 1])
                owners += first + chunk.before
                runs, short = (np.flatnonzero(owners[:-n] == owners[n:]) for n in (ngram, self._probe))
                long_enough[owners[runs]] = True
                keys.append(self._key(chunk.hashes(runs, ngram)) | owners[runs].astype(np.uint64))
                probes.append(chunk.hashes(short, self._probe))
        self.too_short = len(items) - int(long_enough.sum())
        self._filter = np.zeros(1 << max(sum(map(len, probes)) // 4, 1024).bit_length(), np.uint64)
        while probes:
            np.bitwise_or.at(self._filter, *self._in_filter(probes.pop()))
        self._keys = np.concatenate([*keys, [~np.uint64(0)]])  # a run's hash, with its item in the low bits
        self._keys.sort()

    def matches(self, texts: Sequence[str]) -> np.ndarray:
        """For each text, the first item that holds its first shared run; -1 if it shares none."""
        found = np.full(len(texts), -1)
        for chunk in _chunks(texts, self._ngram):
            probes = np.arange(self._stride - 1, chunk.words - self._probe + 1, self._stride)
            slots, bits = self._in_filter(chunk.hashes(probes, self._probe))
            runs = (probes[self._filter.take(slots) & bits == bits, None] + np.arange(1 - self._stride, 1)).ravel()
            runs = runs[runs + self._ngram <= chunk.words]
            owners = chunk.borders.searchsorted(runs) + chunk.before
            early = np.arange(len(runs)) - owners.searchsorted(owners) < 2 * self._stride
            for turn in (early, ~early):  # a text's first few runs mostly settle it
                if (turn := turn & (found[owners] < 0)).any():
                    self._look_up(chunk, runs[turn], owners[turn], found)
        return found

    def _look_up(self, chunk: "_Chunk", runs: np.ndarray, owners: np.ndarray, found: np.ndarray) -> None:
        keys = self._key(chunk.hashes(runs, self._ngram))
        places = self._keys.searchsorted(keys)
        for hit in np.flatnonzero(self._key(self._keys[places]) == keys).tolist():
            owner, place = owners[hit], places[hit]
            while found[owner] < 0 and place < len(self._keys) - 1 and self._key(self._keys[place]) == keys[hit]:
                words, item = _spelled(chunk.text(runs[hit], self._ngram)), int(self._keys[place] - keys[hit])
                if words.count(" ") > self._ngram and words in self._words_of(item):  # a border is no word
                    found[owner] = item
                place += 1

    def _key(self, hashes: np.ndarray) -> np.ndarray:
        return hashes >> self._item_bits << self._item_bits

    def _in_filter(self, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """All of a probe's bits are in one slot, so that it misses the cache once."""
        slots = hashes >> 65 - len(self._filter).bit_length()
        return slots.view(np.int64), 1 << (hashes >> 12 & 63) | 1 << (hashes >> 18 & 63) | 1 << (hashes >> 24 & 63)


class _Chunk:
    """Some words of a list of texts. The border between two texts counts as one; `before` texts have ended earlier."""

    def __init__(self, letters: np.ndarray, before: int) -> None:
        is_letter, alone = letters > 0, letters >= _ALONE
        self.letters, self.before = letters, before
        self.gaps = np.flatnonzero(is_letter[1:] & (~is_letter[:-1] | alone[1:] | alone[:-1]))  # one before each word
        self.words = max(len(self.gaps) - 1, 0)  # the last may go on in the next chunk
        self.borders = self.gaps.searchsorted(np.flatnonzero(letters[1:] == _BORDER))
        # A word's hash is a polynomial in its letters, and a run's in its words: each is the difference of two sums.
        powers, inverses = _powers(len(letters).bit_length(), np.uint32)
        sums = np.cumsum(letters * powers[: len(letters)], dtype=np.uint32).take(self.gaps)
        powers, self._inverses = _powers(len(letters).bit_length(), np.uint64)
        self._sums = np.zeros(self.words + 1, np.uint64)
        np.cumsum(np.diff(sums) * inverses.take(self.gaps[:-1]) * powers[: self.words], out=self._sums[1:])

    def hashes(self, firsts: np.ndarray, words: int) -> np.ndarray:
        return (self._sums.take(firsts + words) - self._sums.take(firsts)) * self._inverses.take(firsts) * _ODD

    def text(self, first: int, words: int) -> str:
        return _text(np.maximum(self.letters[self.gaps[first] + 1 : self.gaps[first + words] + 1] % _ALONE, ord(" ")))


def _chunks(texts: Sequence[str], overlap: int) -> Iterator[_Chunk]:
    joined = "\n".join([*texts, ""])
    ends = np.cumsum(np.fromiter(map(len, texts), np.int64, len(texts)) + 1) - 1
    done, before, tail = 0, 0, np.zeros(0, np.uint32)
    while done < len(joined):
        stop = done + max(_CHUNK, len(tail))
        first, last = ends.searchsorted([done, stop])
        letters = np.concatenate([np.zeros(1, np.uint32), tail, _letters(joined[done:stop], ends[first:last] - done)])
        yield (chunk := _Chunk(letters, before))
        kept = max(chunk.words - overlap + 1, 0)
        done, before = stop, before + int(chunk.borders.searchsorted(kept))
        tail = letters[chunk.gaps[kept] + 1 :] if len(chunk.gaps) else letters[:0]


def _letters(text: str, borders: np.ndarray) -> np.ndarray:
    codes = np.array([text]).view(np.uint32)[: len(text)]
    letters = _TABLE.take(codes)
    if (highest := letters.max(initial=0)) == _UNSEEN:
        for code in np.unique(codes[letters == _UNSEEN]).tolist():
            folded = _FOLDED[code]
            if len(folded) == 3 and folded[::2] == "  " and re.match(_UNSPACED, folded[1]):
                _TABLE[code] = _ALONE + ord(folded[1])
            else:
                _TABLE[code] = 0 if folded == " " else ord(folded) if len(folded) == 1 else _RESIZED + len(folded)
        return _letters(text, borders)
    letters[borders] = _BORDER
    if highest < _RESIZED:
        return letters
    resized = np.flatnonzero(letters >= _RESIZED)
    places = (resized - np.arange(len(resized))).repeat(letters[resized] - _RESIZED)
    inserted = _letters(_text(codes[resized]).translate(_FOLDED), borders[:0])
    return np.insert(np.delete(letters, resized), places, inserted)


def _spelled(text: str) -> str:
    return f" {' '.join(text.translate(_FOLDED).split())} "


@functools.lru_cache(8)
def _powers(bits: int, dtype: type[np.unsignedinteger]) -> list[np.ndarray]:
    modulus = np.iinfo(dtype).max + 1
    return [np.full(1 << bits, pow(_ODD, sign, modulus), dtype).cumprod(dtype=dtype) for sign in (1, -1)]


def _text(codes: np.ndarray) -> str:
    return codes.tobytes().decode("utf-32-le")
