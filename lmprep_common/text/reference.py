"""The `tokenizers` library, with one interface and one result for its releases 0.2x and 1.x."""

import functools
import re
from typing import Any

import numpy as np
import orjson

from lmprep_common import UserError
from lmprep_common.storage.manifest import MarkerIds
from lmprep_common.text.library import IS_BEFORE_1, load_library
from lmprep_common.text.tokenizer_json import BYTE_OF, MATCHING_FLAGS, Json, character_ranges, normalizers_of

# The NFC of 0.2x stops at Unicode 9. It knows neither these marks, nor how some scripts of the second plane compose.
_NEWER_MARKS = (
    "7fd 897-89f 8ca-8d3 9fe c3c d3b-d3c eba 1715 1abf-1aeb 1df6-1dfa a82c 105c0-11fff 16100-16fff 1e000-1e6ff"
)
_UNSPELLED = "\U0010fffe\ufdd0\U0010ffff"  # three noncharacters


class Reference:
    """A tokenizer.json in the library. `content` is the file, and `spec` its parsed form.

    It never truncates or pads, and starts no threads, which would not survive the workers' fork.
    """

    def __init__(self, content: bytes, spec: Json, name: str, match_special: bool) -> None:
        self._name = name
        self._special_stays_text = not match_special
        self._has_byte_fallback = spec["model"].get("byte_fallback")
        self._has_old_nfc = IS_BEFORE_1 and {"type": "NFC"} in normalizers_of(spec)
        try:
            self.library = load_library(content)
            self.own_markers = _markers_of(self.library)  # what the post-processor adds
        except Exception as error:  # 0.2x raises nothing more specific
            cause = str(error)
            if IS_BEFORE_1 and spec.get("version", "1.0") != "1.0":
                cause = f"its format, {spec['version']}, needs `pip install 'tokenizers>=1'`."
            raise UserError(f"The tokenizer {name} does not load: {cause}") from None
        if IS_BEFORE_1:
            self.library.post_processor = None  # it would trim the offsets
        self.added_tokens = _added_tokens_of(self.library)  # as in a tokenizer.json
        self._added_ids = {token["id"] for token in self.added_tokens}
        self.unk_id: int | None = spec["model"].get("unk_id")
        if spec["model"].get("unk_token"):
            self.unk_id = self.library.token_to_id(spec["model"]["unk_token"])
        # A Unigram model finds any of its pieces in a text, even a special token that is to stay text.
        self._special_pieces: list[Json] = []
        if self._special_stays_text and isinstance(spec["model"]["vocab"], list):
            self._special_pieces = [token for token in self.added_tokens if token["special"]]
            self._content = content

    def encode(self, text: str) -> np.ndarray:
        ids = self._encode_in_library(text, self._special_stays_text)
        if self._special_pieces and self._has_special_piece(text, ids):
            return self._without_special_pieces.encode(text)
        return ids

    def encode_matching_special(self, text: str) -> np.ndarray:
        """The ids with special tokens matched, whatever was chosen for `encode`."""
        return self._encode_in_library(text, special_stays_text=False)

    def _has_special_piece(self, text: str, ids: np.ndarray) -> bool:
        found = self._added_ids.intersection(ids.tolist())
        for token in self._special_pieces if found else ():
            # Unknown characters give the id of <unk> too, and rightly so.
            if token["id"] in found and (token["id"] != self.unk_id or token["content"] in text):
                return True
        return False

    @functools.cached_property
    def _without_special_pieces(self) -> "Reference":
        """The same Unigram tokenizer, with names for its special tokens that no text spells."""
        spec = orjson.loads(self._content)
        hidden = {token["content"]: f"{_UNSPELLED}{token['id']}" for token in self._special_pieces}
        spec["model"]["vocab"] = [[hidden.get(piece, piece), score] for piece, score in spec["model"]["vocab"]]
        for token in spec["added_tokens"]:
            token["content"] = hidden.get(token["content"], token["content"])
        spec["post_processor"] = None
        return Reference(orjson.dumps(spec), spec, self._name, match_special=True)

    def _encode_in_library(self, text: str, special_stays_text: bool) -> np.ndarray:
        if IS_BEFORE_1:
            self.library.encode_special_tokens = special_stays_text
            encoding = self.library.encode(self._with_newer_nfc(text), add_special_tokens=False)
            return np.array(encoding.ids, np.int64)
        encoding = self.library.encode(text, add_special_tokens=False, encode_special_tokens=special_stays_text)
        return np.from_dlpack(encoding.ids_dlpack)

    def encode_with_offsets(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        if IS_BEFORE_1 and self._with_newer_nfc(text) == text:
            self.library.encode_special_tokens = self._special_stays_text
            encoding = self.library.encode(text, add_special_tokens=False)
            return np.array(encoding.ids, np.int64), np.array(encoding.offsets, np.int64).reshape(-1, 2)
        ids = self.encode(text)
        return ids, self._offsets_of(ids.tolist(), text)

    def token_bytes(self, token_id: int) -> bytes:
        """The UTF-8 that a BPE token stands for."""
        token = self.library.id_to_token(token_id)
        if token_id in self._added_ids:
            return token.encode()
        if not self._has_byte_fallback and all(character in BYTE_OF for character in token):
            return bytes(BYTE_OF[character] for character in token)
        if re.fullmatch("<0x[0-9A-F]{2}>", token):
            return bytes.fromhex(token[3:5])
        return token.replace("▁", " ").encode()

    def _with_newer_nfc(self, text: str) -> str:
        """Normalizes a text beforehand, if the NFC of 0.2x could get it wrong."""
        if not self._has_old_nfc or text.isascii() or not _newer_marks().search(text):
            return text
        normalizer = _nfc_tokenizer()
        return normalizer.decode(normalizer.encode(text)).decode()

    def _offsets_of(self, ids: list[int], text: str) -> np.ndarray:
        """Works out the offsets, which 1.x does not give.

        It goes from the end, since only then is a space that the tokenizer prepends told from one of the text.
        """
        data = text.encode()
        end = len(data)
        first_and_last_bytes = []
        for token_id in reversed(ids):
            piece = self.token_bytes(token_id)
            if not data.endswith(piece, 0, end):
                piece = piece.removeprefix(b" ")
            if not data.endswith(piece, 0, end):
                break
            start = end - len(piece)
            first_and_last_bytes.append((start, max(start, end - 1)))
            end = start
        if end or len(first_and_last_bytes) < len(ids):
            way_out = "Set normalizer=NFC" if IS_BEFORE_1 else "Set normalizer=NFC, or `pip install 'tokenizers<1'`"
            raise UserError(f"{self._name} rewrites the text {text[:60]!r}, so its tokens have no offsets. {way_out}.")
        starts_character = np.frombuffer(data + b" ", np.uint8) & 0xC0 != 0x80
        character_of_byte = np.cumsum(starts_character) - 1
        offsets = character_of_byte[np.array(first_and_last_bytes[::-1], np.int64).reshape(-1, 2)]
        offsets[:, 1] += 1
        return offsets


def _markers_of(library: Any) -> MarkerIds:
    marked = library.encode("a", add_special_tokens=True).ids
    bare = library.encode("a", add_special_tokens=False).ids
    for start in range(len(marked) + 1):
        end = start + len(bare)
        if marked[start:end] == bare:
            return MarkerIds(before=marked[:start], after=marked[end:])
    raise ValueError("its post-processor changes the ids of the text")


def _added_tokens_of(library: Any) -> list[Json]:
    tokens = library.get_added_tokens_decoder() if IS_BEFORE_1 else library.added_tokens
    entries = []
    for token_id, token in tokens.items():
        entry = {key: getattr(token, key) for key in ("content", "special", *MATCHING_FLAGS)}
        entries.append({"id": token_id} | entry)
    return entries


@functools.cache
def _newer_marks() -> re.Pattern[str]:
    return re.compile(f"[{''.join(character_ranges(_NEWER_MARKS))}]")


@functools.cache
def _nfc_tokenizer() -> Any:
    """A tokenizer of bare bytes. gigatoken's NFC is that of 1.x, whereas Python's depends on Python's version."""
    import gigatoken

    spec = {"normalizer": {"type": "NFC"}, "model": {"vocab": BYTE_OF, "merges": []}}
    return gigatoken.Tokenizer.from_json(orjson.dumps(spec))
