"""The one interface that every tokenizer has, whichever library is behind it."""

import contextlib
import hashlib
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from lmprep_common import UserError
from lmprep_common.settings import TokenizerSettings
from lmprep_common.storage.manifest import MarkerIds, TokenizerFacts
from lmprep_common.text.encoded import EncodedTexts, end_to_end
from lmprep_common.text.fast_bpe import FastBpe
from lmprep_common.text.repository import content_of
from lmprep_common.text.token_matcher import TokenMatcher
from lmprep_common.text.tokenizer_files import TokenizerFile

if TYPE_CHECKING:
    from lmprep_common.text.word_cache import WordCache

# The names under which models end a chat's turn, and those under which they end a text, the likeliest first.
_END_OF_TURN = re.compile(
    r"im_end|eo[tm](_id)?\b|end_?of_?(turn|message)|<turn\|>|<\|(end|return|user)\|>", re.IGNORECASE
)
_ENDS_OF_TEXT = ("<|endoftext|>", "<|end_of_text|>", "<eos>", "</s>", "<EOS_TOKEN>", "[EOS]", "<｜end▁of▁sentence｜>")
# The library encodes this much text in far less time than a fast path takes to load, so a tiny job never loads one.
_TEXT_BEFORE_FAST_PATH = 1 << 16


class Role(StrEnum):
    """What a marker is for. The values are as in the keys of a tokenizer's configuration."""

    BOS = "bos"
    EOS = "eos"


class AddedToken(NamedTuple):
    """A token that is matched in the text as a whole, before the rest is split."""

    content: str
    special: bool


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    special_tokens: str  # with "match", text that spells a special token becomes that token; else it stays text
    add_bos_token: bool | None
    use_fast_paths: bool
    need_pad: bool  # a tokenizer that has no pad id gains one, after its largest id


class Tokenizer(ABC):
    """Turns text into ids. It adds no markers unless it is given them, and never truncates or pads."""

    library: str  # the package whose ids these are
    saved: bytes  # the file that `open_tokenizer` makes the same tokenizer from
    vocab_size: int
    max_id: int

    def __init__(self, file: TokenizerFile, settings: TokenizerSettings, options: LoadOptions) -> None:
        self.name = file.name
        self.repository = file.repository
        self.settings = settings
        self.has_tokens_from_configuration = False  # `saved` then differs from the file that was found
        self.unk_id: int | None = None
        self.pad_id: int | None = None
        self.added_tokens: Mapping[int, AddedToken] = {}
        self.own_markers = MarkerIds(before=[], after=[])  # what the tokenizer's post-processor would add
        self.special_tokens = options.special_tokens
        self.use_fast_paths = options.use_fast_paths
        self.add_bos_token = options.add_bos_token
        self._special_ids: dict[str, int] = {}
        self._special_spellings = TokenMatcher([])
        self._fast: FastBpe | WordCache | None = None
        self._text_before_fast_path = _TEXT_BEFORE_FAST_PATH

    def encode(self, text: str) -> np.ndarray:
        if self._fast:
            return self._fast.encode(text.encode())
        return self.reference_ids(text)

    def encode_batch(
        self, texts: list[Any], before: Sequence[int] = (), after: Sequence[int] = (), dtype: DTypeLike = np.uint32
    ) -> EncodedTexts:
        """The ids of the texts, each between the markers `before` and `after`.

        The texts are all `str`, or all valid UTF-8. `dtype` must hold `max_id`.
        """
        before_ids = np.array(before, dtype)
        after_ids = np.array(after, dtype)
        is_utf8 = bool(texts) and isinstance(texts[0], bytes)
        if self._text_before_fast_path > 0:
            self._text_before_fast_path -= sum(map(len, texts))
        if self._fast and self._text_before_fast_path <= 0:
            utf8 = texts if is_utf8 else list(map(str.encode, texts))
            return self._fast.encode_batch(utf8, before_ids, after_ids)
        strings = map(bytes.decode, texts) if is_utf8 else texts
        return end_to_end(list(map(self.reference_ids, strings)), before_ids, after_ids)

    def count_special_tokens(self, texts: list[Any]) -> np.ndarray:
        """How many special tokens each text spells, whether or not they become those tokens."""
        return self._special_spellings.count_each(texts)

    @abstractmethod
    def reference_ids(self, text: str) -> np.ndarray:
        """The ids from the tokenizer's own library, with no fast path."""

    @abstractmethod
    def encode_with_offsets(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        """The ids, and for each the start and end of its characters in `text`, as an (n, 2) array."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str: ...

    @abstractmethod
    def vocabulary(self) -> dict[str, int]: ...

    @abstractmethod
    def id_to_token(self, token_id: int) -> str | None: ...

    @abstractmethod
    def token_to_id(self, token: str) -> int | None: ...

    @property
    @abstractmethod
    def adds_bos(self) -> bool:
        """Whether the tokenizer starts a text with BOS and ends it with nothing, as Llama, Mistral and Gemma do."""

    def own_markers_and_eos(self) -> tuple[list[int] | None, list[int]]:
        """Returns `before` and `after` for `lm.encode`: what the tokenizer itself puts around a text, with EOS last."""
        before = None  # which leaves it to add_bos_token
        if self.own_markers.before and self.add_bos_token is None:
            before = self.own_markers.before
        after = list(self.own_markers.after)
        if after[-1:] != [self.eos_id]:
            after.append(self.eos_id)
        return before, after

    @property
    def start_ids(self) -> list[int]:
        """The ids that start a document, by the key `add_bos_token`. If that is None, it is as the tokenizer does."""
        if self.add_bos_token is None and self.adds_bos:
            return self.own_markers.before or [self.bos_id]
        return [self.bos_id] if self.add_bos_token else []

    @property
    def bos_id(self) -> int:
        return self._own_id(Role.BOS)

    @property
    def eos_id(self) -> int:
        """The id that ends a document of plain text: the user's choice, or else the tokenizer's own.

        A chat model's EOS may end a turn, as <|im_end|> does. Its pretraining text ended in another token.
        """
        declared = self.declared_eos_id
        if self.settings.declared_eos or self.chosen_eos_id() is not None:
            return declared
        token = self.id_to_token(declared) or ""
        if not _END_OF_TURN.search(token):
            return declared
        ends_of_text = self.end_of_text_ids()
        if not ends_of_text:
            raise UserError(
                f"The EOS of {self.name} is {token}, which ends a chat's turn. Set tokenizer.eos_token to the token "
                f"that ends a document, or tokenizer.declared_eos=true to use {token}."
            )
        return ends_of_text[0]

    @property
    def declared_eos_id(self) -> int:
        """The user's choice, or else the EOS that the tokenizer's files name, even if that ends a chat's turn."""
        chosen = self.chosen_eos_id()
        if chosen is None:
            return self._own_id(Role.EOS)
        return chosen

    def end_of_text_ids(self) -> list[int]:
        """The special tokens whose names say that they end a text, the likeliest first. It needs no configuration."""
        return [self._special_ids[token] for token in _ENDS_OF_TEXT if token in self._special_ids]

    def chosen_eos_id(self) -> int | None:
        """The id that the keys tokenizer.eos_id and tokenizer.eos_token give, if either is set."""
        token_id = self.settings.eos_id
        if token_id is not None:
            if not 0 <= token_id <= self.max_id or self.id_to_token(token_id) is None:
                raise UserError(f"tokenizer.eos_id={token_id} is not in {self.name}, whose ids end at {self.max_id}.")
            return token_id
        token = self.settings.eos_token
        if token is None:
            return None
        token_id = self.token_to_id(token)
        if token_id is None:
            raise UserError(f"tokenizer.eos_token={token} is not in the vocabulary of {self.name}.")
        return token_id

    def facts(self) -> TokenizerFacts:
        """What a manifest records of this tokenizer."""
        eos_id = None
        with contextlib.suppress(UserError):  # a job without EOS markers needs none
            eos_id = self.declared_eos_id
            eos_id = self.eos_id
        return TokenizerFacts(
            name=self.name,
            revision=self.repository.revision if self.repository and self.repository.on_hub else None,
            library=self.library,
            sha256=hashlib.sha256(self.saved).hexdigest(),
            vocab_size=self.vocab_size,
            max_id=self.max_id,
            eos_id=eos_id,
            pad_id=self.pad_id,
        )

    def _own_id(self, role: Role) -> int:
        """The id that the tokenizer's files give to a role."""
        token = content_of(self._declared(f"{role}_token"))
        if not token:
            return self._undeclared_id(role)
        token_id = self.token_to_id(token)
        if token_id is None:
            way_out = "Use the model's tokenizer.json"
            if role is Role.EOS:
                way_out += ", or set tokenizer.eos_token"
            raise UserError(
                f"The configuration of {self.name} names {token} as its {role.name}, which is not in its "
                f"vocabulary. {way_out}."
            )
        return token_id

    @abstractmethod
    def _declared(self, key: str) -> Any:
        """The value of a key in the tokenizer's configuration, or None."""

    @abstractmethod
    def _undeclared_id(self, role: Role) -> int:
        """The id for a role that the configuration gives to no token. Raises a `UserError` rather than guess."""
