"""One interface over Hugging Face and SentencePiece tokenizers."""

import codecs
import hashlib
import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from types import MappingProxyType
from typing import Any

import numpy as np
import orjson
from numpy.typing import DTypeLike

from lmprep_common import UserError
from lmprep_common.messages import some_of
from lmprep_common.settings import TokenizerSettings
from lmprep_common.storage.manifest import TokenizerFacts
from lmprep_common.text.fast_bpe import Batch, FastBpe, TokenMatcher, end_to_end
from lmprep_common.text.fast_kinds import plan_for_json, plan_for_model
from lmprep_common.text.reference import Reference
from lmprep_common.text.tokenizer_files import TokenizerFile, content_of, locate, parse_json, special_token

_ENDS_OF_TURN = ("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<end_of_turn>", "<|end|>", "<|return|>")
_ENDS_OF_TEXT = ("<|endoftext|>", "<|end_of_text|>", "<eos>", "</s>")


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
    added_tokens: Mapping[int, Any] = MappingProxyType({})  # of a tokenizer.json, each with .content and .special
    own_markers = Markers()  # what the tokenizer's post-processor would add
    special_tokens = "text"  # or "match": text that spells a special token becomes that token
    special_matches = 0  # how often text has spelt a special token so far
    _matched = TokenMatcher([])
    _fast: FastBpe | None = None

    def __init__(self, file: TokenizerFile, settings: TokenizerSettings) -> None:
        self.name, self.repository, self._settings = file.name, file.repository, settings
        self._configuration = file.repository

    def encode(self, text: str) -> np.ndarray:
        self.special_matches += self._matched.count(text)
        return self._fast.encode(text.encode()) if self._fast else self._reference_ids(text)

    def encode_batch(
        self, texts: list[Any], before: Sequence[int] = (), after: Sequence[int] = (), dtype: DTypeLike = np.uint32
    ) -> Batch:
        """The ids of the texts end to end, each between the markers, and how many each has with those, as int64.

        The texts are all `str`, or all valid UTF-8. `dtype` must hold `max_id`.
        """
        is_utf8 = bool(texts) and isinstance(texts[0], bytes)
        markers = np.array(before, dtype), np.array(after, dtype)
        data: list[Any] = texts if is_utf8 or not self._fast else list(map(str.encode, texts))
        joined = data if len(data) < 2000 else [(b"\0" if isinstance(data[0], bytes) else "\0").join(data)]
        self.special_matches += sum(map(self._matched.count, joined))
        if self._fast:
            return self._fast.encode_batch(data, *markers)
        return end_to_end(list(map(self._reference_ids, map(bytes.decode, texts) if is_utf8 else texts)), *markers)

    @abstractmethod
    def encode_with_offsets(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        """The ids, and for each the start and end of its characters in `text`, as an (n, 2) array."""

    @abstractmethod
    def _reference_ids(self, text: str) -> np.ndarray: ...

    def warnings(self, markers: Markers, sample: list[str]) -> list[str]:
        """What may surprise in a job that puts `markers` around texts like `sample`."""
        warnings = []
        with suppress(UserError):  # a configuration that is out of reach must not stop a job that can do without
            if not markers.before and not self.own_markers.after and self.adds_bos:
                warnings.append(
                    f"{self.name} starts every text with its BOS token, which this job leaves out. A model that was "
                    "trained with it expects it: add_bos_token=true adds it, in prepare_megatron and pre_tokenize_data."
                )
        is_chosen = self._settings.eos_id is not None or self._settings.eos_token is not None
        if not is_chosen and (turn := next((t for t in _ENDS_OF_TURN if self.token_to_id(t) in markers.after), None)):
            likely = next((token for token in _ENDS_OF_TEXT if self.token_to_id(token) is not None), None)
            way_out = f"{likely}: set 'tokenizer.eos_token={likely}'" if likely else "another: set tokenizer.eos_token"
            warnings.append(
                f"Documents end with {turn}, the EOS of {self.name}, which ends a chat's turn. "
                f"Pretraining text probably ended with {way_out} to use that."
            )
        for text in (text[:2000] for text in sample[:20]):
            decoded = self.decode(self._reference_ids(text).tolist())
            before, after = (unicodedata.normalize("NFC", t).strip() for t in (text, decoded))
            if before != after and not self._matched.count(text):
                same = next((n for n, character in enumerate(before) if character != after[n : n + 1]), len(before))
                start = max(0, same - 15)
                warnings.append(
                    f"{self.name} loses some of this text: {before[start : start + 40]!r} comes back from its tokens "
                    f"as {after[start : start + 40]!r}. If that matters, choose a byte-level tokenizer, such as gpt2."
                )
                break
        return warnings

    @property
    @abstractmethod
    def adds_bos(self) -> bool:
        """Whether the tokenizer's own convention starts a text with BOS."""

    def _declared(self, key: str) -> Any:
        return self._configuration.declarations().get(key) if self._configuration else None

    def _declared_id(self, role: str) -> int | None:
        """Of the token that the configuration names for "bos" or "eos"."""
        if not (token := content_of(self._declared(f"{role}_token"))):
            return None
        if (token_id := self.token_to_id(token)) is None:
            raise UserError(
                f"The configuration of {self.name} names {token} as its {role.upper()}, which is not in its "
                "vocabulary. Use the model's tokenizer.json"
                + (", or set tokenizer.eos_token." if role == "eos" else ".")
            )
        return token_id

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

    def facts(self) -> TokenizerFacts:
        return TokenizerFacts(**self.describe())

    def count_special_tokens(self, texts: list[Any]) -> np.ndarray:
        matcher = TokenMatcher([token.content for token in self.added_tokens.values() if token.special])
        return np.fromiter(map(matcher.count, texts), np.int64, len(texts))

    def describe(self) -> dict[str, Any]:
        """For the manifest."""
        eos_id = None
        with suppress(UserError):  # a job without EOS markers needs none
            eos_id = self.eos_id
        sizes = {"vocab_size": self.vocab_size, "max_id": self.max_id, "eos_id": eos_id, "pad_id": self.pad_id}
        return {
            "name": self.name,
            "revision": self.repository.revision if self.repository and self.repository.on_hub else None,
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
    if re.match(rb"[A-Za-z0-9+/]+=* 0\r?\n", file.content):
        raise UserError(
            f"{file.name} is a tiktoken file, as Llama 3's tokenizer.model is: it has neither the special tokens nor "
            "the rule that splits text. Set tokenizer.path to the model's tokenizer.json, or to its Hub id."
        )
    tokenizer: Tokenizer
    if re.match(rb'\s*\{\s*"', file.content.removeprefix(codecs.BOM_UTF8)):
        tokenizer = HuggingFaceTokenizer(file, settings, special_tokens, engine == "auto", need_pad)
    else:
        tokenizer = SentencePieceTokenizer(file, settings, engine == "auto", need_pad)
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
        self.special_tokens = special_tokens
        spec = parse_json(self.saved, file.name)
        if not isinstance(spec.get("model"), dict):
            hint = "A vocab.json goes in tokenizer.vocab_file."
            if isinstance(spec.get("vocab"), list):
                hint = "In place of Mistral's tekken.json, give the model's tokenizer.json."
            raise UserError(f"{file.name} is not a tokenizer.json. {hint}")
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
        self._matched = TokenMatcher(self._specials if special_tokens == "match" else [])
        # The library may number the added tokens otherwise than the file does.
        spec["added_tokens"] = [
            {"id": i} | {flag: getattr(token, flag) for flag in special_token("", i).keys() - {"id"}}
            for i, token in self.added_tokens.items()
        ]
        if fast and (plan := plan_for_json(spec, special_tokens == "match")):
            self._fast = FastBpe(plan, self.max_id, self._reference.encode)

    def _compile(self, spec: dict[str, Any]) -> None:
        self._reference = Reference(self.saved, spec, self.name, self.special_tokens == "match")
        self._compiled, self.added_tokens = self._reference.library, self._reference.added_tokens
        marked, bare = self._reference.marked, self._reference.bare
        start = next(i for i in range(len(marked) + 1) if marked[i : i + len(bare)] == bare)
        self.own_markers = Markers(marked[:start], marked[start + len(bare) :])
        self._specials = {token.content: i for i, token in sorted(self.added_tokens.items()) if token.special}
        pieces = spec["model"]["vocab"]  # far quicker than asking for the vocabulary
        ids = {*(pieces.values() if isinstance(pieces, dict) else range(len(pieces))), *self.added_tokens}
        self.vocab_size, self.max_id = len(ids), max([*ids, *marked])

    def encode_with_offsets(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        return self._reference.encode_with_offsets(text)

    def _reference_ids(self, text: str) -> np.ndarray:
        return self._reference.encode(text)

    def decode(self, ids: Sequence[int]) -> str:
        return self._compiled.decode(ids, skip_special_tokens=False)

    def vocabulary(self) -> dict[str, int]:
        return self._compiled.get_vocab()

    def id_to_token(self, token_id: int) -> str | None:
        return self._compiled.id_to_token(token_id)

    def token_to_id(self, token: str) -> int | None:
        return self._compiled.token_to_id(token)

    def token_bytes(self, token_id: int) -> bytes:
        """What a BPE token stands for in UTF-8."""
        return self._reference.token_bytes(token_id)

    @property
    def adds_bos(self) -> bool:
        return bool(self.own_markers.before or self._declared("add_bos_token"))

    def _declared(self, key: str) -> Any:
        return self._roles.get(key) or super()._declared(key)

    def _own_pad_id(self, spec: dict[str, Any]) -> int | None:
        declared = content_of(self._declared("pad_token"))
        candidates = [self.token_to_id(declared) if declared else None, (spec.get("padding") or {}).get("pad_id")]
        candidates += [self._specials.get("[PAD]"), self._specials.get("<pad>")]
        return next((token_id for token_id in candidates if token_id is not None), None)

    def _own_id(self, role: str) -> int:
        if (token_id := self._declared_id(role)) is not None:
            return token_id
        if len(marker := self.own_markers.after if role == "eos" else self.own_markers.before) == 1:
            return marker[0]
        if list(self._specials) in (["<|endoftext|>"], ["<|endoftext|>", "<pad>"]):  # GPT-2 has no other marker
            return self._specials["<|endoftext|>"]
        configured = self.repository and self.repository.config("config.json").get(f"{role}_token_id")
        if isinstance(configured, int) and 0 <= configured <= self.max_id:
            return configured
        specials = some_of([f"{token} ({token_id})" for token, token_id in self._specials.items()], 8) or "none"
        way_out = "Set tokenizer.eos_token or tokenizer.eos_id." if role == "eos" else "Do without one."
        raise UserError(
            f"{self.name} does not say which token is its {role.upper()}. {way_out} Its special tokens: {specials}."
        )


class SentencePieceTokenizer(Tokenizer):
    library = "sentencepiece"

    def __init__(self, file: TokenizerFile, settings: TokenizerSettings, fast: bool, need_pad: bool) -> None:
        import sentencepiece

        super().__init__(file, settings)
        self.saved, self._configuration = file.content, None if file.is_bare else file.repository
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
        if fast and (plan := plan_for_model(file.content, self._model)):
            self._fast = FastBpe(plan, self.max_id, self._reference_ids)

    def encode_with_offsets(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        encoding = self._model.encode_as_offset_mapping(text)
        return np.array(encoding["ids"], np.int64), np.array(encoding["offsets"], np.int64).reshape(-1, 2)

    def _reference_ids(self, text: str) -> np.ndarray:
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

    @property
    def adds_bos(self) -> bool:
        if (declared := self._declared("add_bos_token")) is not None:
            return bool(declared)
        return self._model.bos_id() >= 0 and self.token_to_id("<0xFF>") is not None  # Llama's kind

    def _own_id(self, role: str) -> int:
        if (token_id := self._declared_id(role)) is not None:
            return token_id
        token_id = self._model.eos_id() if role == "eos" else self._model.bos_id()
        if token_id < 0:
            way_out = "Set tokenizer.eos_token or tokenizer.eos_id, or do" if role == "eos" else "Do"
            raise UserError(f"The SentencePiece model {self.name} has no {role.upper()} token. {way_out} without one.")
        return token_id
