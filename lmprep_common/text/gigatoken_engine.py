"""Runs the library gigatoken, and keeps its memory within bounds."""

from collections.abc import Callable

import numpy as np
import orjson

from lmprep_common.text.tokenizer_json import Json

_PROBE = "It's 12345 O'CLOCK'S,  \t x\r\n\n\n    def f(a_b):\n\treturn é e\u0301 中文。 Привет 🙂\u00a0\u2003 ... "
_PROBE += "x".join(" " * length for length in range(40))  # SentencePiece's runs of spaces have tied scores

# gigatoken's cache of words has no bound of its own. One that outgrows the text is seldom hit, and is dropped early.
_SMALL_CACHE_BYTES = 28 << 20
_LARGEST_CACHE_BYTES = 160 << 20
_CACHE_BYTES_PER_TEXT_BYTE = 2
_TEXT_BYTES_BETWEEN_CHECKS = 2 << 20


class GigatokenEngine:
    """gigatoken for one tokenizer. If it refuses that, or gets a probe wrong, `reference` takes its place."""

    def __init__(self, tokenizer_json: Json, reference: Callable[[str], np.ndarray]) -> None:
        self._content = orjson.dumps(tokenizer_json)
        self._reference = reference
        # The cache of SentencePiece's kind grows faster.
        has_byte_fallback = tokenizer_json["model"].get("byte_fallback")
        self._small_cache_bytes = _LARGEST_CACHE_BYTES if has_byte_fallback else _SMALL_CACHE_BYTES
        self.has_failed = False
        self._encode: Callable[[bytes], np.ndarray] | None = None
        self._text_bytes = 0  # encoded since the load
        self._next_check = 0
        self._least_memory: int | None = None

    def encode(self, data: bytes) -> np.ndarray:
        if self._encode is None:
            # Loaded on first use, and so in a worker: tables inherited through a fork are half as fast.
            self._encode = self._load()
            self._text_bytes = 0
            self._next_check = _TEXT_BYTES_BETWEEN_CHECKS
            self._least_memory = None
        ids = self._encode(data)
        self._text_bytes += len(data)
        if self._text_bytes > self._next_check:
            self._bound_cache()
        return ids

    def _load(self) -> Callable[[bytes], np.ndarray]:
        import gigatoken

        try:
            encode = gigatoken.Tokenizer.from_json(self._content).backend.encode
            if np.array_equal(encode(_PROBE.encode()), self._reference(_PROBE)):
                return encode
        except (RuntimeError, ValueError):  # it refuses this tokenizer
            pass
        self.has_failed = True
        return lambda data: self._reference(data.decode())

    def _bound_cache(self) -> None:
        """The cache does not tell its size, so the growth of the process stands for that."""
        import psutil

        self._next_check = self._text_bytes + _TEXT_BYTES_BETWEEN_CHECKS
        memory = psutil.Process().memory_info().rss
        self._least_memory = min(self._least_memory or memory, memory)
        earned = max(self._small_cache_bytes, _CACHE_BYTES_PER_TEXT_BYTE * self._text_bytes)
        if memory - self._least_memory > min(earned, _LARGEST_CACHE_BYTES):
            self._encode = None
