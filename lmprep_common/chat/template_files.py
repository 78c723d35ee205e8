"""Finds a tokenizer's chat templates and named special tokens where transformers does."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from lmprep_common import UserError
from lmprep_common.text.tokenizer import Tokenizer


def find_templates(tokenizer: Tokenizer, file: str | None) -> dict[str, Any]:
    """As plain data, so that the manifest can hold it."""
    if not any(token.special for token in tokenizer.added_tokens.values()):
        raise UserError(f"{tokenizer.name} matches no special tokens in text. Use the model's tokenizer.json.")
    repository = tokenizer.repository
    paths: dict[str, Path | None] = {"default": Path(file).expanduser()} if file else {}
    config = repository.config("tokenizer_config.json") if repository else {}
    if repository and "added_tokens_decoder" not in config:
        config |= repository.config("special_tokens_map.json")
    if repository and not file and (default := repository.find("chat_template.jinja")):
        paths = {"default": default, "tool_use": repository.find("additional_chat_templates/tool_use.jinja")}
    try:
        sources = {name: path.read_text("utf-8-sig") for name, path in paths.items() if path}
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"chat_template must be a Jinja file in UTF-8: {error}") from None
    if not sources and (saved := config.get("chat_template")):
        sources = {"default": saved} if isinstance(saved, str) else {one["name"]: one["template"] for one in saved}
    if "default" not in sources:
        raise UserError(f"{tokenizer.name} has no chat template. Set chat_template to a Jinja file.")
    config |= extra if isinstance(extra := config.get("extra_special_tokens"), dict) else {}
    tokens = {name: token.get("content") if isinstance(token, dict) else token for name, token in config.items()}
    for role in ("eos",) if "bos_token" in config else ("bos", "eos"):
        with suppress(UserError):  # the step warns if the template needs it
            tokens[f"{role}_token"] = tokenizer.id_to_token(getattr(tokenizer, f"{role}_id"))
    tokens = {name: token for name, token in tokens.items() if name.endswith("_token") and isinstance(token, str)}
    return {"templates": {n: sources[n] for n in ("default", "tool_use") if n in sources}, "named_tokens": tokens}
