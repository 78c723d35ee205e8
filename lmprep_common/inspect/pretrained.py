"""An output's tokenizer as a folder that both lmprep and transformers' `AutoTokenizer.from_pretrained` load."""

import json
from typing import Any

from lmprep_common.settings import TokenizerSettings
from lmprep_common.storage.manifest import ChatRecipe, MarkerIds, TokenizerFacts
from lmprep_common.text.loading import open_tokenizer
from lmprep_common.text.tokenizer import Tokenizer
from lmprep_common.text.tokenizer_files import TokenizerFile


def pretrained_files(
    saved: bytes, facts: TokenizerFacts, markers: MarkerIds | None, chat: ChatRecipe | None
) -> dict[str, bytes]:
    """Gives each file's content by its name. `chat` is a `Recipe.chat`, which holds the templates and their tokens."""
    tokenizer = open_tokenizer(TokenizerFile(facts.name, saved), TokenizerSettings(), engine="reference")
    config: dict[str, Any]
    if tokenizer.library == "sentencepiece":
        files = {"tokenizer.model": saved}
        config = _sentencepiece_config(tokenizer, markers)
    else:
        files = {"tokenizer.json": saved}
        config = {"tokenizer_class": "PreTrainedTokenizerFast"}  # which takes tokenizer.json as it is
    if chat:
        config |= chat["named_tokens"]
        config.setdefault("bos_token", None)  # or one might be guessed, which the template never saw
        config["chat_template"] = _templates(chat["templates"])
    else:
        config |= _named_tokens(tokenizer, facts, markers)
    files["tokenizer_config.json"] = json.dumps(config, indent=1).encode() + b"\n"
    return files


def _sentencepiece_config(tokenizer: Tokenizer, markers: MarkerIds | None) -> dict[str, Any]:
    config: dict[str, Any] = {
        "tokenizer_class": "SentencePieceBackend",
        "special_tokens_pattern": "bos" if markers and markers.before else "none",
        "add_bos_token": bool(markers and markers.before),
    }
    if tokenizer.unk_id is not None:
        config["unk_token"] = tokenizer.id_to_token(tokenizer.unk_id)
    if tokenizer.added_tokens:
        added = tokenizer.added_tokens.items()
        config["added_tokens_decoder"] = {token_id: token._asdict() for token_id, token in added}
    return config


def _named_tokens(tokenizer: Tokenizer, facts: TokenizerFacts, markers: MarkerIds | None) -> dict[str, str]:
    """Names the special tokens among the markers. An ordinary token that is named would be split off in all text."""
    ids = {"eos_token": facts.eos_id, "pad_token": facts.pad_id}
    if markers and len(markers.before) == 1:
        ids["bos_token"] = markers.before[0]
    named = {}
    for role, token_id in ids.items():
        token = None if token_id is None else tokenizer.id_to_token(token_id)
        if token and (token_id in tokenizer.added_tokens or token.startswith("<")):
            named[role] = token
    return named


def _templates(templates: dict[str, str]) -> str | list[dict[str, str]]:
    if len(templates) == 1:
        return templates["default"]
    return [{"name": name, "template": template} for name, template in templates.items()]
