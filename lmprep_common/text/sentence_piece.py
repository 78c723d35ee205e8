"""A SentencePiece model as a `Tokenizer`. It never matches special tokens in text."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lmprep_common import UserError
from lmprep_common.settings import TokenizerSettings
from lmprep_common.text.fast_bpe import FastBpe
from lmprep_common.text.fast_kinds import fast_spec_for_model
from lmprep_common.text.tokenizer import LoadOptions, Role, Tokenizer
from lmprep_common.text.tokenizer_files import TokenizerFile


class SentencePieceTokenizer(Tokenizer):
    library = "sentencepiece"

    def __init__(self, file: TokenizerFile, settings: TokenizerSettings, options: LoadOptions) -> None:
        super().__init__(file, settings, options)
        self.special_tokens = "text"
        self.saved = file.content
        self._is_bare = file.is_bare
        self._model = _load_model(file)
        self._piece_count = self._model.get_piece_size()
        self.vocab_size = self._piece_count
        self.unk_id = self._model.unk_id()
        if options.need_pad:
            self.pad_id = self._model.pad_id()
            if self.pad_id < 0:
                self.pad_id = self._piece_count
                self.vocab_size += 1
        self.max_id = self.vocab_size - 1
        if options.use_fast_paths:
            self._fast = self._fast_path()

    def reference_ids(self, text: str) -> np.ndarray:
        return self._model.encode_as_numpy(text)

    def encode_with_offsets(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        encoding = self._model.encode_as_offset_mapping(text)
        return np.array(encoding["ids"], np.int64), np.array(encoding["offsets"], np.int64).reshape(-1, 2)

    def decode(self, ids: Sequence[int]) -> str:
        return self._model.decode([int(token_id) for token_id in ids if token_id < self._piece_count])

    def vocabulary(self) -> dict[str, int]:
        pieces = self._model.id_to_piece(list(range(self._piece_count)))
        return {piece: token_id for token_id, piece in enumerate(pieces)}

    def id_to_token(self, token_id: int) -> str | None:
        return self._model.id_to_piece(token_id) if token_id < self._piece_count else None

    def token_to_id(self, token: str) -> int | None:
        token_id = self._model.piece_to_id(token)  # the id of <unk>, if there is no such piece
        return token_id if self._model.id_to_piece(token_id) == token else None

    @property
    def adds_bos(self) -> bool:
        if self._declared("add_eos_token"):
            return False
        declared = self._declared("add_bos_token")
        if declared is not None:
            return bool(declared)
        return self._model.bos_id() >= 0 and self.token_to_id("<0xFF>") is not None  # Llama's kind

    def _fast_path(self) -> FastBpe | None:
        fast_spec = fast_spec_for_model(self.saved, self._model)
        if fast_spec is None:
            return None
        return FastBpe(fast_spec, self.max_id, self.reference_ids)

    def _declared(self, key: str) -> Any:
        if self._is_bare or not self.repository:
            return None
        return self.repository.declarations().get(key)

    def _undeclared_id(self, role: Role) -> int:
        token_id = self._model.eos_id() if role is Role.EOS else self._model.bos_id()
        if token_id < 0:
            way_out = "Set tokenizer.eos_token or tokenizer.eos_id, or do" if role is Role.EOS else "Do"
            raise UserError(f"The SentencePiece model {self.name} has no {role.name} token. {way_out} without one.")
        return token_id


def _load_model(file: TokenizerFile) -> Any:
    import sentencepiece  # on use, for start-up time

    model: Any = sentencepiece.SentencePieceProcessor()
    try:
        model.load_from_serialized_proto(file.content)
    except (RuntimeError, OSError, ValueError):
        raise UserError(
            f"{file.name} is neither a tokenizer.json nor a SentencePiece model. "
            "A BERT vocab.txt goes in tokenizer.vocab_file."
        ) from None
    return model
