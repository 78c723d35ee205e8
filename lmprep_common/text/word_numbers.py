"""Gives each distinct word a number, in a hash table of numpy arrays. A `dict` takes several times as long."""

import itertools
from typing import NamedTuple

import numpy as np

MOST_WORDS = 3_000_000
_SLOT_BITS = 23  # so that two slots in three stay free
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
# A word's key is its own bytes, filled up with 0xFF. That of a longer word is a serial number, filled up with 0xFE.
# UTF-8 has neither byte, so no two words have the same key.
KEY_BYTES = 16
_FILLINGS = np.triu(np.full((KEY_BYTES + 1, KEY_BYTES), 0xFF, np.uint8)).view(np.uint64)  # by the word's length
_LONG_FILLING = np.uint64(0xFEFEFEFEFEFEFEFE)
_BYTES_OF_AN_ENTRY = 120  # what a `dict` needs for a word, beside its letters


class Numbered(NamedTuple):
    numbers: np.ndarray  # for each word that was given
    new: np.ndarray  # for each number that is new, in their order, the place of a word that has it


class WordNumbers:
    """The numbers count from 1. The caller sees to it that `count` never passes `MOST_WORDS`."""

    def __init__(self) -> None:
        self.count = 0
        self.long_word_bytes = 0  # the memory that the words longer than a key take
        self._serial_of: dict[bytes, int] = {}
        # The system gives these their memory only as they fill.
        self._slots = np.zeros(1 << _SLOT_BITS, np.int32)  # each holds a number, or 0 if it is free
        self._keys = np.zeros((MOST_WORDS + 1, 2), np.uint64)  # by number

    def number(self, data: bytes, starts: np.ndarray, ends: np.ndarray) -> Numbered:
        """Numbers the words at these places in `data`, which is UTF-8 and goes on for `KEY_BYTES` after the last."""
        keys = self._keys_of(data, starts, ends)
        slots = _first_slots(keys)
        numbers = np.empty(len(keys), np.int64)
        waiting = np.arange(len(keys))
        new = [waiting[:0]]
        while len(waiting):
            found = self._slots.take(slots)
            at_free_slot = np.flatnonzero(found == 0)
            new.append(waiting[self._enter(at_free_slot, slots, keys)])
            found[at_free_slot] = self._slots[slots[at_free_slot]]
            numbers[waiting] = found
            # A word whose slot is taken by another tries the next one.
            differs = self._keys.take(found, axis=0) != keys
            displaced = np.flatnonzero(differs[:, 0] | differs[:, 1])
            waiting = waiting[displaced]
            keys = keys.take(displaced, axis=0)
            slots = (slots[displaced] + 1) % len(self._slots)
        return Numbered(numbers, np.concatenate(new))

    def _enter(self, places: np.ndarray, slots: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """Gives each free slot to one of the words at `places` that want it, and returns the places of those."""
        wanted = slots[places]
        self._slots[wanted] = places  # of several that are written to one slot, one stays
        chosen = places[self._slots[wanted] == places]
        numbers = self.count + 1 + np.arange(len(chosen))
        self._slots[slots[chosen]] = numbers
        self._keys[numbers] = keys[chosen]
        self.count += len(chosen)
        return chosen

    def _keys_of(self, data: bytes, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        from_each_byte = np.ndarray(len(data) - KEY_BYTES + 1, f"V{KEY_BYTES}", data, strides=(1,))
        keys = from_each_byte[starts].view(np.uint64).reshape(-1, 2)
        lengths = ends - starts
        keys |= _FILLINGS.take(lengths, axis=0, mode="clip")
        long = np.flatnonzero(lengths > KEY_BYTES)
        keys[long, 0] = self._serials_of(words_at(data, starts[long], ends[long]))
        keys[long, 1] = _LONG_FILLING
        return keys

    def _serials_of(self, words: list[bytes]) -> list[int]:
        known = len(self._serial_of)
        serials = [self._serial_of.setdefault(word, len(self._serial_of)) for word in words]
        added = len(self._serial_of) - known
        latest = itertools.islice(reversed(self._serial_of), added)
        self.long_word_bytes += sum(map(len, latest)) + added * _BYTES_OF_AN_ENTRY
        return serials


def words_at(data: bytes, starts: np.ndarray, ends: np.ndarray) -> list[bytes]:
    return [data[start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]


def _first_slots(keys: np.ndarray) -> np.ndarray:
    hashes = keys[:, 0] * _MULTIPLIER
    hashes ^= hashes >> np.uint64(32)
    hashes += keys[:, 1]
    hashes *= _MULTIPLIER
    hashes >>= np.uint64(64 - _SLOT_BITS)
    return hashes.view(np.int64)
