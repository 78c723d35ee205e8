"""A SentencePiece model as a `Tokenizer`.

The library never matches its control symbols, such as <s>, and knows nothing of the tokens that a configuration adds.
So a text is cut at those tokens here, and the library gets the parts between them.
"""

import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import orjson

from lmprep_common import UserError
from lmprep_common.settings import TokenizerSettings
from lmprep_common.text.configured_tokens import listed_tokens
from lmprep_common.text.fast_bpe import FastBpe
from lmprep_common.text.fast_kinds import fast_spec_for_model
from lmprep_common.text.token_matcher import TokenMatcher
from lmprep_common.text.tokenizer import AddedToken, LoadOptions, Role, Tokenizer
from lmprep_common.text.tokenizer_files import TokenizerFile
from lmprep_common.text.tokenizer_json import Json, special_token

# What a configuration adds is saved at the end of the model, as JSON in a protobuf field that SentencePiece skips.
_ADDITIONS_FIELD = 50_000
_ADDITIONS_LABEL = b"lmprep: added tokens "
_NORMALIZER_FIELD = 3
_NO_DUMMY_PREFIX = b"\x18\x00"  # that spec's field 3, set to false
_WORD_CHARACTER = re.compile(r"\w")


class _Part(NamedTuple):
    """A stretch of a text: one matched token, or all that stands between two."""

    start: int
    end: int
    token_id: int | None


class SentencePieceTokenizer(Tokenizer):
    library = "sentencepiece"

    def __init__(self, file: TokenizerFile, settings: TokenizerSettings, options: LoadOptions) -> None:
        super().__init__(file, settings, options)
        self.saved = file.content
        self._file = file
        self._model = _load_model(file.content, file.name)
        self._piece_count = self._model.get_piece_size()
        self._is_llama_kind = self._piece_id("<0xFF>") is not None
        additions = _saved_additions(file.content) or self._configured_additions()
        self._has_space_after_tokens = additions.get("legacy", False)
        added = additions.get("tokens", [])
        self.added_tokens = {entry["id"]: AddedToken(entry["content"], entry["special"]) for entry in added}

        self._entries = {entry["content"]: entry for entry in [*self._control_symbols(), *added]}
        self._special_ids = {token: entry["id"] for token, entry in self._entries.items() if entry["special"]}
        self._special_spellings = TokenMatcher(self._special_ids)
        matched = self._entries.keys()
        self._matched = matched if self.special_tokens == "match" else matched - self._special_ids.keys()
        self._matcher = TokenMatcher(self._matched)

        self.vocab_size = max([self._piece_count - 1, *self.added_tokens]) + 1
        self.unk_id = self._model.unk_id()
        if options.need_pad:
            self.pad_id = self._special_ids.get("<pad>") if self._model.pad_id() < 0 else self._model.pad_id()
            if self.pad_id is None:
                self.pad_id = self.vocab_size
                self.vocab_size += 1
        self.max_id = self.vocab_size - 1
        if options.use_fast_paths:
            self._fast = self._fast_path()

    def reference_ids(self, text: str) -> np.ndarray:
        if self._matcher.count(text):
            return self.encode_with_offsets(text)[0]
        return self._model.encode_as_numpy(text)

    def encode_with_offsets(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        ids = []
        offsets = []
        for part in self._parts_of(text):
            if part.token_id is not None:
                ids.append(part.token_id)
                offsets.append((part.start, part.end))
                continue
            encoding = self._model_for(text, part).encode_as_offset_mapping(text[part.start : part.end])
            ids += encoding["ids"]
            offsets += [(part.start + start, part.start + end) for start, end in encoding["offsets"]]
        return np.array(ids, np.int64), np.array(offsets, np.int64).reshape(-1, 2)

    def decode(self, ids: Sequence[int]) -> str:
        parts: list[str] = []
        for is_added, group in itertools.groupby(map(int, ids), self.added_tokens.__contains__):
            if is_added:
                parts += [self.added_tokens[token_id].content for token_id in group]
                continue
            model = self._model_without_prefix if parts else self._model
            parts.append(model.decode([token_id for token_id in group if token_id < self._piece_count]))
        return "".join(parts)

    def vocabulary(self) -> dict[str, int]:
        pieces = dict(enumerate(self._model.id_to_piece(list(range(self._piece_count)))))
        pieces |= {token_id: token.content for token_id, token in self.added_tokens.items()}
        return {piece: token_id for token_id, piece in pieces.items()}

    def id_to_token(self, token_id: int) -> str | None:
        if token_id in self.added_tokens:
            return self.added_tokens[token_id].content
        return self._model.id_to_piece(token_id) if token_id < self._piece_count else None

    def token_to_id(self, token: str) -> int | None:
        if token in self._entries:
            return self._entries[token]["id"]
        return self._piece_id(token)

    @property
    def adds_bos(self) -> bool:
        declared = self._configuration()
        if declared.get("add_eos_token"):
            return False
        if declared.get("add_bos_token") is not None:
            return bool(declared["add_bos_token"])
        return self._is_llama_kind and self._model.bos_id() >= 0

    def _piece_id(self, piece: str) -> int | None:
        token_id = self._model.piece_to_id(piece)  # the id of <unk>, if there is no such piece
        return token_id if self._model.id_to_piece(token_id) == piece else None

    def _control_symbols(self) -> list[Json]:
        is_control = self._model.is_control(list(range(self._piece_count)))
        ids = [self._model.unk_id(), *np.flatnonzero(is_control).tolist()]
        return [special_token(self._model.id_to_piece(each), each) for each in ids if each not in self.added_tokens]

    def _configured_additions(self) -> Json:
        """What the configuration adds to the model. If that is anything, `saved` gains it."""
        declared = self._configuration() if self.settings.added_tokens else {}
        tokens = listed_tokens(declared)
        new = [entry for entry in tokens if self._piece_id(entry["content"]) != entry["id"]]
        if not new:
            return {}
        self._check_numbering(new)
        additions = {"tokens": tokens, "legacy": bool(declared.get("legacy"))}
        self.saved += _protobuf_field(_ADDITIONS_FIELD, _ADDITIONS_LABEL + orjson.dumps(additions))
        self.has_tokens_from_configuration = True
        return additions

    def _check_numbering(self, new: list[Json]) -> None:
        """A new token must take the next free id, or rename a control symbol."""
        next_id = self._piece_count
        for entry in new:
            token_id = entry["id"]
            has_room = token_id == next_id or (token_id < self._piece_count and self._model.is_control(token_id))
            if not has_room or self._piece_id(entry["content"]) is not None:
                raise UserError(
                    f"The configuration of {self.name} gives {entry['content']} the id {token_id}, which does not fit "
                    "the SentencePiece model's numbering. Use the model's tokenizer.json, or set "
                    "tokenizer.added_tokens=false for SentencePiece's own ids."
                )
            next_id = max(next_id, token_id + 1)

    def _parts_of(self, text: str) -> Iterator[_Part]:
        done = 0
        for match in self._matcher.pattern.finditer(text):
            entry = self._entries[match[0]]
            start, end = match.span()
            neighbours = text[max(start - 1, 0) : start] + text[end : end + 1]
            if start < done or (entry["single_word"] and _WORD_CHARACTER.search(neighbours)):
                continue
            while entry["lstrip"] and start > done and text[start - 1].isspace():
                start -= 1
            while entry["rstrip"] and end < len(text) and text[end].isspace():
                end += 1
            if done < start:
                yield _Part(done, start, None)
            yield _Part(start, end, entry["id"])
            done = end
        if done < len(text):
            yield _Part(done, len(text), None)

    def _model_for(self, text: str, part: _Part) -> Any:
        """Llama's kind puts a space before a text. After a token it does so only if it is `legacy`, and never twice."""
        if not self._is_llama_kind or part.start == 0:
            return self._model
        if self._has_space_after_tokens and text[part.start] != " ":
            return self._model
        return self._model_without_prefix

    @functools.cached_property
    def _model_without_prefix(self) -> Any:
        # protobuf merges a field that comes again, so this changes only add_dummy_prefix in the normalizer's spec.
        return _load_model(self._file.content + _protobuf_field(_NORMALIZER_FIELD, _NO_DUMMY_PREFIX), self.name)

    def _fast_path(self) -> FastBpe | None:
        fast_spec = fast_spec_for_model(self._file.content, self._model)
        if fast_spec is None:
            return None
        fast_spec.avoided_tokens += self._matched
        return FastBpe(fast_spec, self.max_id, self.reference_ids)

    def _configuration(self) -> Json:
        """A model that is named by itself on the Hub stands alone. One on disk has the files beside it."""
        if not self.repository or (self._file.is_bare and self.repository.on_hub):
            return {}
        return self.repository.declarations

    def _declared(self, key: str) -> Any:
        return None if self._file.is_bare else self._configuration().get(key)

    def _undeclared_id(self, role: Role) -> int:
        token_id = self._model.eos_id() if role is Role.EOS else self._model.bos_id()
        if token_id < 0:
            way_out = "Set tokenizer.eos_token or tokenizer.eos_id, or do" if role is Role.EOS else "Do"
            raise UserError(f"The SentencePiece model {self.name} has no {role.name} token. {way_out} without one.")
        return token_id


def _load_model(content: bytes, name: str) -> Any:
    import sentencepiece  # on use, for start-up time

    model: Any = sentencepiece.SentencePieceProcessor()
    try:
        model.load_from_serialized_proto(content)
    except (RuntimeError, OSError, ValueError):
        raise UserError(
            f"{name} is neither a tokenizer.json nor a SentencePiece model. "
            "A BERT vocab.txt goes in tokenizer.vocab_file."
        ) from None
    return model


def _saved_additions(content: bytes) -> Json:
    _, label, additions = content.rpartition(_ADDITIONS_LABEL)
    return orjson.loads(additions) if label else {}


def _protobuf_field(number: int, content: bytes) -> bytes:
    length_delimited = 2
    return _varint(number << 3 | length_delimited) + _varint(len(content)) + content


def _varint(number: int) -> bytes:
    encoded = bytearray()
    while number >= 0x80:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)
