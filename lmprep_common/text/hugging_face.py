"""A tokenizer.json as a `Tokenizer`."""

import codecs
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
import orjson

from lmprep_common import UserError
from lmprep_common.messages import some_of
from lmprep_common.settings import TokenizerSettings
from lmprep_common.text.configured_tokens import with_configured_tokens
from lmprep_common.text.fast_bpe import FastBpe
from lmprep_common.text.fast_kinds import fast_spec_for_json
from lmprep_common.text.reference import Reference
from lmprep_common.text.repository import content_of
from lmprep_common.text.token_matcher import TokenMatcher
from lmprep_common.text.tokenizer import AddedToken, LoadOptions, Role, Tokenizer
from lmprep_common.text.tokenizer_files import TokenizerFile
from lmprep_common.text.tokenizer_json import Json, parse_json, special_token

if TYPE_CHECKING:
    from lmprep_common.text.word_cache import WordCache

_UNPARSED_VALUES = msgspec.json.Decoder(dict[str, msgspec.Raw])  # It splits an object, and makes nothing of its values.


class HuggingFaceTokenizer(Tokenizer):
    library = "tokenizers"

    def __init__(self, file: TokenizerFile, settings: TokenizerSettings, options: LoadOptions) -> None:
        super().__init__(file, settings, options)
        self._is_built = file.is_built
        self.saved = file.content.removeprefix(codecs.BOM_UTF8)
        spec = _parse_spec(self.saved, file.name)
        self._roles_in_file = spec.get("role_to_token") or file.markers
        if spec["model"].get("dropout"):  # it would give other ids on every run
            spec["model"]["dropout"] = None
            self.saved = _as_file(spec)
        if settings.added_tokens and not file.is_built:
            self._add_configured_tokens(spec)
        self._compile(spec)
        if options.need_pad:
            self.pad_id = self._own_pad_id(spec)
            if self.pad_id is None:
                self.pad_id = self._add_pad_token(spec)
        self.unk_id = self._reference.unk_id
        self._special_spellings = TokenMatcher(self._special_ids)
        if options.use_fast_paths:
            self._fast = self._fast_path(spec)

    def reference_ids(self, text: str) -> np.ndarray:
        return self._reference.encode(text)

    def encode_with_offsets(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        return self._reference.encode_with_offsets(text)

    def decode(self, ids: Sequence[int]) -> str:
        return self._reference.library.decode(ids, skip_special_tokens=False)

    def vocabulary(self) -> dict[str, int]:
        return self._reference.library.get_vocab()

    def id_to_token(self, token_id: int) -> str | None:
        return self._reference.library.id_to_token(token_id)

    def token_to_id(self, token: str) -> int | None:
        return self._reference.library.token_to_id(token)

    def token_bytes(self, token_id: int) -> bytes:
        """The UTF-8 that a BPE token stands for."""
        return self._reference.token_bytes(token_id)

    @property
    def adds_bos(self) -> bool:
        if self.own_markers.after:
            return False
        # As in transformers, a tokenizer.json's post-processor decides. The older files have none.
        if self._is_built and not self._declared("add_eos_token"):
            return bool(self._declared("add_bos_token"))
        return bool(self.own_markers.before)

    def _add_configured_tokens(self, spec: Json) -> None:
        if not self.repository:
            return
        try:
            declared = self.repository.declarations
        except UserError as error:
            raise UserError(f"{error} tokenizer.added_tokens=false does without the tokens that it may add.") from None
        added_tokens = with_configured_tokens(spec, declared)
        if added_tokens != (spec.get("added_tokens") or []):
            spec["added_tokens"] = added_tokens
            self.saved = _as_file(spec)
            self.has_tokens_from_configuration = True

    def _compile(self, spec: Json) -> None:
        """Loads `saved`, of which `spec` is the parsed form, into the library."""
        self._reference = Reference(self.saved, spec, self.name, match_special=self.special_tokens == "match")
        self.own_markers = self._reference.own_markers
        self.added_tokens = {
            entry["id"]: AddedToken(entry["content"], entry["special"]) for entry in self._reference.added_tokens
        }
        self._special_ids = {
            token.content: token_id for token_id, token in sorted(self.added_tokens.items()) if token.special
        }
        ids = _ids_in_model(spec["model"])
        ids.update(self.added_tokens)
        self.vocab_size = len(ids)
        self.max_id = max([max(ids, default=0), *self.own_markers.before, *self.own_markers.after])

    def _fast_path(self, spec: Json) -> "FastBpe | WordCache | None":
        if "merges" not in spec["model"]:
            from lmprep_common.text.word_cache import word_cache_for  # on use, for start-up time

            return word_cache_for(spec, self._reference)
        # The library may number the added tokens otherwise than the file does.
        as_loaded = spec | {"added_tokens": self._reference.added_tokens}
        fast_spec = fast_spec_for_json(as_loaded, match_special=self.special_tokens == "match")
        if fast_spec is None:
            return None
        return FastBpe(fast_spec, self.max_id, self._reference.encode)

    def _own_pad_id(self, spec: Json) -> int | None:
        declared = content_of(self._declared("pad_token"))
        padding = spec.get("padding") or {}
        candidates = [
            self.token_to_id(declared) if declared else None,
            padding.get("pad_id"),
            self._special_ids.get("[PAD]"),
            self._special_ids.get("<pad>"),
        ]
        for token_id in candidates:
            if token_id is not None:
                return token_id
        return None

    def _add_pad_token(self, spec: Json) -> int:
        pad_id = self.vocabulary().get("<pad>", self.max_id + 1)
        spec["added_tokens"] = [*(spec.get("added_tokens") or []), special_token("<pad>", pad_id)]
        self.saved = _as_file(spec)
        self._compile(spec)
        return pad_id

    def _declared(self, key: str) -> Any:
        if self._roles_in_file.get(key):
            return self._roles_in_file[key]
        return self.repository.declarations.get(key) if self.repository else None

    def _undeclared_id(self, role: Role) -> int:
        markers = self.own_markers.after if role is Role.EOS else self.own_markers.before
        if len(markers) == 1:
            return markers[0]
        if list(self._special_ids) in (["<|endoftext|>"], ["<|endoftext|>", "<pad>"]):  # GPT-2 has no other marker
            return self._special_ids["<|endoftext|>"]
        if self.repository:
            of_model = self.repository.config("config.json").get(f"{role}_token_id")
            if isinstance(of_model, int) and 0 <= of_model <= self.max_id:
                return of_model
        specials = some_of([f"{token} ({token_id})" for token, token_id in self._special_ids.items()], 8) or "none"
        way_out = "Set tokenizer.eos_token or tokenizer.eos_id." if role is Role.EOS else "Do without one."
        raise UserError(
            f"{self.name} does not say which token is its {role.name}. {way_out} Its special tokens: {specials}."
        )


def _parse_spec(content: bytes, name: str) -> Json:
    """The merges stay JSON text. Only the libraries read them, and as objects they would take much time and memory."""
    try:
        parts = _UNPARSED_VALUES.decode(content)
        model_parts = _UNPARSED_VALUES.decode(parts["model"])
        spec = _parsed(parts, leaving="model")
        spec["model"] = _parsed(model_parts, leaving="merges")
    except (KeyError, ValueError, msgspec.DecodeError):
        parse_json(content, name)  # It says where the file is no valid JSON.
        raise UserError(f"{name} is not a tokenizer.json. A vocab.json goes in tokenizer.vocab_file.") from None
    if "merges" in model_parts:
        spec["model"]["merges"] = orjson.Fragment(msgspec.json.format(model_parts["merges"], indent=-1))
    return spec


def _parsed(parts: dict[str, msgspec.Raw], leaving: str) -> Json:
    """The key `leaving` keeps its place, with the value None."""
    return {key: None if key == leaving else orjson.loads(memoryview(part)) for key, part in parts.items()}


def _as_file(spec: Json) -> bytes:
    """The merges are parsed after all, so that the bytes, and so the job's identity, ignore how they were spelled."""
    return orjson.dumps(orjson.loads(orjson.dumps(spec)))


def _ids_in_model(model: Json) -> set[int]:
    """Reading them from the file is far quicker than asking the library for its vocabulary."""
    vocabulary = model["vocab"]
    if isinstance(vocabulary, dict):
        return set(vocabulary.values())
    return set(range(len(vocabulary)))  # a Unigram model lists its pieces
