"""One interface over Hugging Face and SentencePiece tokenizers."""

import codecs
import hashlib
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np
import orjson
import tokenizers

from lmprep_common import UserError
from lmprep_common.settings import TokenizerSettings
from lmprep_common.text.fast_bpe import FastBpe, is_checked
from lmprep_common.text.tokenizer_files import TokenizerFile, locate, parse_json, special_token
from lmprep_common.words import some_of


class Markers:
    """The ids that stand before and after every document."""

    def __init__(self, before: Sequence[int] = (), after: Sequence[int] = ()) -> None:
        self.before, self.after = list(before), list(after)
        self._before, self._after = np.array(before, np.uint32), np.array(after, np.uint32)

    def around(self, ids: np.ndarray) -> np.ndarray:
        return np.concatenate((self._before, ids, self._after))


class Tokenizer(ABC):
    """`encode` adds no markers, and never truncates or pads."""

    library: str
    saved: bytes  # the file that `open_tokenizer` makes the same tokenizer from
    vocab_size: int
    max_id: int
    unk_id: int | None = None
    pad_id: int | None = None
    own_markers = Markers()  # what the tokenizer's post-processor would add
    special_tokens = "text"  # or "match": text that spells a special token becomes that token
    special_matches = 0  # how often text has spelt a special token so far

    def __init__(self, file: TokenizerFile, settings: TokenizerSettings) -> None:
        self.name, self._file, self._settings = file.name, file, settings

    @abstractmethod
    def encode(self, text: str) -> np.ndarray: ...

    def encode_batch(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """The texts' ids end to end, and how many each has, as int64."""
        each = [self.encode(text) for text in texts]
        return np.concatenate([np.empty(0, np.uint32), *each]), np.fromiter(map(len, each), np.int64, len(each))

    def warnings(self, markers: Markers, sample: list[str]) -> list[str]:
        """What may surprise in a job that puts `markers` around texts like `sample`."""
        return []

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str: ...

    @abstractmethod
    def vocabulary(self) -> dict[str, int]: ...

    @abstractmethod
    def id_to_token(self, token_id: int) -> str | None: ...

    @abstractmethod
    def token_to_id(self, token: str) -> int | None: ...

    @abstractmethod
    def _own_id(self, role: str) -> int:
        """The id that the tokenizer's files give for "bos" or "eos"."""

    @property
    def bos_id(self) -> int:
        return self._own_id("bos")

    @property
    def eos_id(self) -> int:
        token_id, token = self._settings.eos_id, self._settings.eos_token
        if token_id is not None:
            if not 0 <= token_id <= self.max_id or self.id_to_token(token_id) is None:
                raise UserError(f"tokenizer.eos_id={token_id} is not in {self.name}, whose ids end at {self.max_id}.")
            return token_id
        if token is not None:
            if (token_id := self.token_to_id(token)) is None:
                raise UserError(f"tokenizer.eos_token={token} is not in the vocabulary of {self.name}.")
            return token_id
        return self._own_id("eos")

    def describe(self) -> dict[str, Any]:
        """For the manifest."""
        eos_id = None
        with suppress(UserError):  # a job without EOS markers needs none
            eos_id = self.eos_id
        sizes = {"vocab_size": self.vocab_size, "max_id": self.max_id, "eos_id": eos_id, "pad_id": self.pad_id}
        return {
            "name": self.name,
            "library": self.library,
            "sha256": hashlib.sha256(self.saved).hexdigest(),
            **sizes,
        }


def load_tokenizer(
    settings: TokenizerSettings, special_tokens: str = "match", engine: str = "auto", need_pad: bool = False
) -> Tokenizer:
    """With `need_pad`, a tokenizer that has no pad id gains one, after its largest id."""
    return open_tokenizer(locate(settings), settings, special_tokens, engine, need_pad)


def open_tokenizer(
    file: TokenizerFile,
    settings: TokenizerSettings,
    special_tokens: str = "match",
    engine: str = "auto",
    need_pad: bool = False,
) -> Tokenizer:
    if file.content.startswith(b"version https://git-lfs"):
        raise UserError(f"{file.name} is a Git LFS pointer, not the tokenizer. Run `git lfs pull` in its repository.")
    tokenizer: Tokenizer
    if re.match(rb'\s*\{\s*"', file.content.removeprefix(codecs.BOM_UTF8)):
        tokenizer = HuggingFaceTokenizer(file, settings, special_tokens, engine == "auto", need_pad)
    else:
        tokenizer = SentencePieceTokenizer(file, settings, need_pad)
    if settings.eos_id is not None or settings.eos_token is not None:
        tokenizer.eos_id  # noqa: B018  # a wrong one is refused even by a job that would not use it
    return tokenizer


def require_one_tokenizer(saved: Iterable[tuple[str, bytes]]) -> None:
    """`saved` has outputs' names with their tokenizers' files. Different files may hold the same tokenizer."""
    names = {content: name for name, content in saved}
    if len(names) > 1:
        opened = [
            open_tokenizer(TokenizerFile(n, c), TokenizerSettings(), engine="reference") for c, n in names.items()
        ]
        probe = "It's  Déjà vu: 12345 ﬁles, 中文\n"  # tells apart tokenizers that share a vocabulary
        for one, other in pairwise(opened):
            if one.vocabulary() != other.vocabulary() or not np.array_equal(one.encode(probe), other.encode(probe)):
                raise UserError(f"{one.name} and {other.name} come from different tokenizers.")


class HuggingFaceTokenizer(Tokenizer):
    library = "tokenizers"

    def __init__(
        self, file: TokenizerFile, settings: TokenizerSettings, special_tokens: str, fast: bool, need_pad: bool
    ) -> None:
        super().__init__(file, settings)
        self.saved = file.content.removeprefix(codecs.BOM_UTF8)
        self.special_tokens, self._match_special = special_tokens, special_tokens == "match"
        spec = parse_json(self.saved, file.name)
        if not isinstance(spec.get("model"), dict):
            raise UserError(f"{file.name} is not a tokenizer.json. A vocab.json goes in tokenizer.vocab_file.")
        self._roles = spec.get("role_to_token") or {}
        if spec["model"].get("dropout"):  # it would give other ids on every run
            spec["model"]["dropout"] = None
            self.saved = orjson.dumps(spec)
        self._compile(spec)
        if need_pad:
            self.pad_id = self._own_pad_id(spec)
            if self.pad_id is None:
                self.pad_id = self.vocabulary().get("<pad>", self.max_id + 1)
                spec["added_tokens"] = [*(spec.get("added_tokens") or []), special_token("<pad>", self.pad_id)]
                self.saved = orjson.dumps(spec)
                self._compile(spec)
        model = spec["model"]
        self.unk_id = self.token_to_id(model["unk_token"]) if model.get("unk_token") else model.get("unk_id")
        self._special_starts = {token[0] for token in self._specials}
        self._special_pattern = re.compile("|".join(map(re.escape, self._specials)))
        self._fast = FastBpe(self.saved, self._reference_ids) if fast and is_checked(spec) else None

    def _compile(self, spec: dict[str, Any]) -> None:
        tokenizers.set_max_threads(1)  # workers are processes, and threads do not survive their fork
        try:
            editable = tokenizers.Tokenizer.from_str(self.saved.decode())
            editable.truncation = editable.padding = None
            self._compiled = editable.compile()
            marked, bare = (self._compiled.encode("a", add_special_tokens=add).ids for add in (True, False))
        except ValueError as error:
            raise UserError(f"The tokenizer {self.name} does not load: {error}") from None
        start = next(i for i in range(len(marked) + 1) if marked[i : i + len(bare)] == bare)
        self.own_markers = Markers(marked[:start], marked[start + len(bare) :])
        self._specials = {token.content: i for i, token in self._compiled.added_tokens.items() if token.special}
        pieces = spec["model"]["vocab"]  # far quicker than asking for the vocabulary
        ids = {*(pieces.values() if isinstance(pieces, dict) else range(len(pieces))), *self._compiled.added_tokens}
        self.vocab_size, self.max_id = len(ids), max([*ids, *marked])

    def encode(self, text: str) -> np.ndarray:
        for start in self._special_starts:
            if start in text and (spelt := self._special_pattern.findall(text)):
                self.special_matches += len(spelt) if self._match_special else 0
                return self._reference_ids(text)
        return self._fast.encode(text) if self._fast else self._reference_ids(text)

    def _reference_ids(self, text: str) -> np.ndarray:
        as_text = not self._match_special
        return np.from_dlpack(
            self._compiled.encode(text, add_special_tokens=False, encode_special_tokens=as_text).ids_dlpack
        )

    def decode(self, ids: Sequence[int]) -> str:
        return self._compiled.decode(ids, skip_special_tokens=False)

    def vocabulary(self) -> dict[str, int]:
        return self._compiled.get_vocab()

    def id_to_token(self, token_id: int) -> str | None:
        return self._compiled.id_to_token(token_id)

    def token_to_id(self, token: str) -> int | None:
        return self._compiled.token_to_id(token)

    def _declared_id(self, role: str) -> int | None:
        repository = self._file.repository
        token = self._roles.get(f"{role}_token")
        if repository and not token:
            token = repository.config("tokenizer_config.json").get(f"{role}_token")
        if repository and not token and not repository.on_hub:
            token = repository.config("special_tokens_map.json").get(f"{role}_token")
        return self.token_to_id(token["content"] if isinstance(token, dict) else token) if token else None

    def _own_pad_id(self, spec: dict[str, Any]) -> int | None:
        candidates = [self._declared_id("pad"), (spec.get("padding") or {}).get("pad_id")]
        candidates += [self._specials.get("[PAD]"), self._specials.get("<pad>")]
        return next((token_id for token_id in candidates if token_id is not None), None)

    def _own_id(self, role: str) -> int:
        if (token_id := self._declared_id(role)) is not None:
            return token_id
        if len(marker := self.own_markers.after if role == "eos" else self.own_markers.before) == 1:
            return marker[0]
        if list(self._specials) in (["<|endoftext|>"], ["<|endoftext|>", "<pad>"]):  # GPT-2 has no other marker
            return self._specials["<|endoftext|>"]
        configured = self._file.repository and self._file.repository.config("config.json").get(f"{role}_token_id")
        if isinstance(configured, int) and 0 <= configured <= self.max_id:
            return configured
        specials = some_of([f"{token} ({token_id})" for token, token_id in self._specials.items()], 8) or "none"
        way_out = "Set tokenizer.eos_token or tokenizer.eos_id." if role == "eos" else "Do without one."
        raise UserError(
            f"{self.name} does not say which token is its {role.upper()}. {way_out} Its special tokens: {specials}."
        )


class SentencePieceTokenizer(Tokenizer):
    library = "sentencepiece"

    def __init__(self, file: TokenizerFile, settings: TokenizerSettings, need_pad: bool) -> None:
        import sentencepiece

        super().__init__(file, settings)
        self.saved = file.content
        self._model: Any = sentencepiece.SentencePieceProcessor()
        try:
            self._model.load_from_serialized_proto(file.content)
        except (RuntimeError, OSError, ValueError):
            raise UserError(
                f"{file.name} is neither a tokenizer.json nor a SentencePiece model. "
                "A BERT vocab.txt goes in tokenizer.vocab_file."
            ) from None
        self._pieces = self.vocab_size = self._model.get_piece_size()
        self.unk_id = self._model.unk_id()
        if need_pad:
            self.pad_id = self._model.pad_id()
            if self.pad_id < 0:
                self.pad_id = self._pieces
                self.vocab_size += 1
        self.max_id = self.vocab_size - 1

    def encode(self, text: str) -> np.ndarray:
        return self._model.encode_as_numpy(text)

    def decode(self, ids: Sequence[int]) -> str:
        return self._model.decode([int(token_id) for token_id in ids if token_id < self._pieces])

    def vocabulary(self) -> dict[str, int]:
        return {piece: token_id for token_id, piece in enumerate(self._model.id_to_piece(list(range(self._pieces))))}

    def id_to_token(self, token_id: int) -> str | None:
        return self._model.id_to_piece(token_id) if token_id < self._pieces else None

    def token_to_id(self, token: str) -> int | None:
        token_id = self._model.piece_to_id(token)
        return token_id if self._model.id_to_piece(token_id) == token else None

    def _own_id(self, role: str) -> int:
        token_id = self._model.eos_id() if role == "eos" else self._model.bos_id()
        if token_id < 0:
            way_out = "Set tokenizer.eos_token or tokenizer.eos_id, or do" if role == "eos" else "Do"
            raise UserError(f"The SentencePiece model {self.name} has no {role.upper()} token. {way_out} without one.")
        return token_id
