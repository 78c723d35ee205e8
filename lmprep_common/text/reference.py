"""The `tokenizers` library, with one interface and one result for its releases 0.2x and 1.x."""

import functools
import re
from typing import Any

import numpy as np
import orjson
import tokenizers

from lmprep_common import UserError
from lmprep_common.text.fast_kinds import BYTE_OF, characters, steps_of

_IS_OLD = tokenizers.__version__.startswith("0.")
# The NFC of 0.2x stops at Unicode 9. It knows neither these marks, nor how some scripts of the second plane compose.
_NEWER_MARKS = (
    "7fd 897-89f 8ca-8d3 9fe c3c d3b-d3c eba 1715 1abf-1aeb 1df6-1dfa a82c 105c0-11fff 16100-16fff 1e000-1e6ff"
)


class Reference:
    """Never truncates or pads, and starts no threads, which would not survive the workers' fork."""

    def __init__(self, content: bytes, spec: dict[str, Any], name: str, match_special: bool) -> None:
        self._name, self._as_text, self._has_byte_fallback = name, not match_special, spec["model"].get("byte_fallback")
        self._has_old_nfc = _IS_OLD and {"type": "NFC"} in steps_of(spec.get("normalizer"), "normalizers")
        try:
            library: Any = tokenizers.Tokenizer.from_str(content.decode())
            if _IS_OLD:
                library.no_truncation()
                library.no_padding()
            else:
                tokenizers.set_max_threads(1)
                library.truncation = library.padding = None
                library = library.compile()
            self.marked, self.bare = (library.encode("a", add_special_tokens=add).ids for add in (True, False))
        except Exception as error:  # 0.2x raises nothing more specific
            is_newer = _IS_OLD and spec.get("version", "1.0") != "1.0"
            cause = f"its format, {spec['version']}, needs `pip install 'tokenizers>=1'`." if is_newer else error
            raise UserError(f"The tokenizer {name} does not load: {cause}") from None
        if _IS_OLD:  # a post-processor would trim the offsets
            library.encode_special_tokens, library.post_processor = self._as_text, None
        self.library = library
        self.added_tokens = library.get_added_tokens_decoder() if _IS_OLD else library.added_tokens

    def encode(self, text: str) -> np.ndarray:
        if _IS_OLD:
            return np.array(self.library.encode(self._renormalized(text), add_special_tokens=False).ids, np.int64)
        encoding = self.library.encode(text, add_special_tokens=False, encode_special_tokens=self._as_text)
        return np.from_dlpack(encoding.ids_dlpack)

    def encode_with_offsets(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        if _IS_OLD and self._renormalized(text) == text:
            encoding = self.library.encode(text, add_special_tokens=False)
            return np.array(encoding.ids, np.int64), np.array(encoding.offsets, np.int64).reshape(-1, 2)
        ids = self.encode(text)
        return ids, self._align(ids.tolist(), text)

    def _renormalized(self, text: str) -> str:
        if not self._has_old_nfc or text.isascii() or not _newer_marks().search(text):
            return text
        return _nfc().decode(_nfc().encode(text)).decode()

    def _align(self, ids: list[int], text: str) -> np.ndarray:
        """1.x gives no offsets. From the end, since only then is a prepended space told from one of the text."""
        data, spans = text.encode(), []
        end = len(data)
        for token_id in reversed(ids):
            piece = self.token_bytes(token_id)
            if not data.endswith(piece, 0, end):
                piece = piece.removeprefix(b" ")
            if not data.endswith(piece, 0, end):
                break
            spans.append((end - len(piece), end - bool(piece)))
            end -= len(piece)
        if end or len(spans) < len(ids):
            way_out = "Set normalizer=NFC" + ("." if _IS_OLD else ", or `pip install 'tokenizers<1'`.")
            raise UserError(f"{self._name} rewrites the text {text[:60]!r}, so its tokens have no offsets. {way_out}")
        character_at = np.cumsum(np.frombuffer(data + b" ", np.uint8) & 0xC0 != 0x80) - 1
        return character_at[np.array(spans[::-1], np.int64).reshape(-1, 2)] + [0, 1]

    def token_bytes(self, token_id: int) -> bytes:
        token = self.library.id_to_token(token_id)
        if token_id in self.added_tokens:
            return token.encode()
        if not self._has_byte_fallback and all(character in BYTE_OF for character in token):
            return bytes(map(BYTE_OF.__getitem__, token))
        return bytes.fromhex(token[3:5]) if re.fullmatch("<0x[0-9A-F]{2}>", token) else token.replace("▁", " ").encode()


@functools.cache
def _newer_marks() -> re.Pattern[str]:
    return re.compile(f"[{''.join(characters(_NEWER_MARKS))}]")


@functools.cache
def _nfc() -> Any:
    """A tokenizer of bare bytes. gigatoken's NFC is that of 1.x, whereas Python's depends on Python's version."""
    import gigatoken

    spec = {"normalizer": {"type": "NFC"}, "model": {"vocab": BYTE_OF, "merges": []}}
    return gigatoken.Tokenizer.from_json(orjson.dumps(spec))
