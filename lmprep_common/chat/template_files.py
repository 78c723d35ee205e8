"""Finds a tokenizer's chat templates and named special tokens where transformers does."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from lmprep_common import UserError
from lmprep_common.storage.manifest import ChatTemplates
from lmprep_common.text.tokenizer import Tokenizer

_NAMES = ("default", "tool_use")  # the second is for records with tools


def find_templates(tokenizer: Tokenizer, file: str | None) -> ChatTemplates:
    """Returns `templates` and `named_tokens` as plain data, so that the manifest can hold them."""
    if not any(token.special for token in tokenizer.added_tokens.values()):
        raise UserError(f"{tokenizer.name} matches no special tokens in text. Use the model's tokenizer.json.")
    config = _configuration(tokenizer)
    sources = _from_files(tokenizer, file) or _from_configuration(config)
    if "default" not in sources:
        raise UserError(f"{tokenizer.name} has no chat template. Set chat_template to a Jinja file.")
    templates = {name: sources[name] for name in _NAMES if name in sources}

    named_tokens = _named_tokens(tokenizer, config)
    for name in ("bos_token", "eos_token"):
        # A configuration that names none says that the model has none. Without one, nobody has said.
        if not config and name in templates["default"] and name not in named_tokens:
            raise UserError(
                f"The chat template writes {name}, but nothing says which token of {tokenizer.name} that is. "
                f'Put the model\'s tokenizer_config.json beside it, or one that holds {{"{name}": "THE TOKEN"}}.'
            )
    return {"templates": templates, "named_tokens": named_tokens}


def _configuration(tokenizer: Tokenizer) -> dict[str, Any]:
    if not tokenizer.repository:
        return {}
    config = dict(tokenizer.repository.config("tokenizer_config.json"))
    if "added_tokens_decoder" not in config:
        config |= tokenizer.repository.config("special_tokens_map.json")
    if isinstance(config.get("extra_special_tokens"), dict):
        config |= config["extra_special_tokens"]
    return config


def _from_files(tokenizer: Tokenizer, file: str | None) -> dict[str, str]:
    paths: dict[str, Path | None] = {}
    if file:
        paths["default"] = Path(file).expanduser()
    elif tokenizer.repository:
        paths["default"] = tokenizer.repository.find("chat_template.jinja")
        if paths["default"]:
            paths["tool_use"] = tokenizer.repository.find("additional_chat_templates/tool_use.jinja")
    try:
        return {name: path.read_text("utf-8-sig") for name, path in paths.items() if path}
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"chat_template must be a Jinja file in UTF-8: {error}") from None


def _from_configuration(config: dict[str, Any]) -> dict[str, str]:
    saved = config.get("chat_template") or []
    if isinstance(saved, str):
        return {"default": saved}
    return {entry["name"]: entry["template"] for entry in saved}


def _named_tokens(tokenizer: Tokenizer, config: dict[str, Any]) -> dict[str, str]:
    """Returns the template's variables such as `eos_token`. Their order counts in a job's identity."""
    values = {name: value.get("content") if isinstance(value, dict) else value for name, value in config.items()}
    if "bos_token" not in config:
        with suppress(UserError):
            values["bos_token"] = tokenizer.id_to_token(tokenizer.bos_id)
    with suppress(UserError):
        values["eos_token"] = tokenizer.id_to_token(tokenizer.declared_eos_id)
    return {name: value for name, value in values.items() if name.endswith("_token") and isinstance(value, str)}
