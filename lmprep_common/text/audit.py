"""Compares a fast path's results with those of the library that it stands in for, while a job runs."""

from collections.abc import Callable

import numpy as np

from lmprep_common import UserError

# The library may be 200 times as slow, so every process compares its first bytes, and then one byte in so many.
_FIRST_BYTES = 1 << 15
_ONE_BYTE_IN = 4000
_LONGEST_TEXT = 1 << 12  # in characters. Of a longer text, only the middle is compared
_COST_OF_A_CALL = 50  # in bytes


class Audit:
    """Whoever encodes text reports its size to `earn`, and then hands texts to `check` for as long as it `is_due`."""

    def __init__(
        self,
        fast: Callable[[bytes], np.ndarray],
        reference: Callable[[str], np.ndarray],
        library: str = "the tokenizer's own library",
    ) -> None:
        self._library = library
        self._fast = fast
        self._reference = reference
        self._credit = _FIRST_BYTES * _ONE_BYTE_IN

    def earn(self, encoded_bytes: int) -> None:
        self._credit += encoded_bytes

    def is_due(self) -> bool:
        return self._credit > 0

    def check(self, data: bytes, ids: np.ndarray) -> None:
        """Stops the job unless `ids` are the library's for the text `data`."""
        text = data.decode()
        if len(text) > _LONGEST_TEXT:
            start = (len(text) - _LONGEST_TEXT) // 2
            text = text[start : start + _LONGEST_TEXT]
            data = text.encode()
            ids = self._fast(data)
        self._credit -= (len(data) + _COST_OF_A_CALL) * _ONE_BYTE_IN
        if not np.array_equal(ids, self._reference(text)):
            raise UserError(
                f"The fast path and {self._library} disagree on a text that starts {text[:60]!r}. "
                "Delete the output folder and run with engine=reference."
            )
