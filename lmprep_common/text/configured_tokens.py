"""The tokens that a tokenizer's configuration adds to its vocabulary, as transformers' `from_pretrained` does."""

from typing import Any

from lmprep_common import UserError
from lmprep_common.text.repository import content_of
from lmprep_common.text.tokenizer_json import Json, special_token

# transformers gives new ids to the tokens of these keys, in this order, if the vocabulary lacks them.
_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")


def listed_tokens(declared: Json) -> list[Json]:
    """The tokens in `added_tokens_decoder`, as entries of a tokenizer.json's `added_tokens`, in the order of ids."""
    entries = []
    for token_id, token in _decoder_of(declared).items():
        defaults = special_token(token["content"], token_id) | {"special": False}
        entries.append({key: token.get(key, default) for key, default in defaults.items()})
    return sorted(entries, key=lambda entry: entry["id"])


def with_configured_tokens(spec: Json, declared: Json) -> list[Json]:
    """The `added_tokens` of the tokenizer.json `spec`, after the changes that the configuration makes to them."""
    entries = {entry["content"]: entry for entry in spec.get("added_tokens") or []}
    # Without a normalizer the flag `normalized` means nothing, and the file is best left as it is.
    flags = ["special", "single_word", "lstrip", "rstrip"]
    if spec.get("normalizer"):
        flags.append("normalized")
    decoder = _decoder_of(declared)
    new = []
    for entry in listed_tokens(declared):
        content = entry["content"]
        if content not in entries:
            new.append(entry)
        elif not declared.get("is_from_older_files"):
            stated = decoder[entry["id"]]
            entries[content] = entries[content] | {flag: stated[flag] for flag in flags if flag in stated}

    known = entries.keys() | {entry["content"] for entry in new}
    unlisted = [token for token in _named_tokens(declared) if token not in known]
    if not new and not unlisted:
        return list(entries.values())
    ids = dict(_vocabulary_of(spec["model"]))
    unlisted = [token for token in unlisted if token not in ids]
    if unlisted != [content_of(declared.get("pad_token"))]:  # a job that needs a pad token adds its own
        new += [special_token(token, 0) for token in unlisted]
    # A new token takes the next free id, whichever id the configuration gives it.
    next_id = max([*ids.values(), *(entry["id"] for entry in entries.values())]) + 1
    for entry in new:
        if entry["content"] not in ids:
            ids[entry["content"]] = next_id
            next_id += 1
        entries[entry["content"]] = entry | {"id": ids[entry["content"]]}
    return list(entries.values())


def _decoder_of(declared: Json) -> dict[int, Json]:
    decoder = declared.get("added_tokens_decoder") or {}
    try:
        return {int(token_id): token | {"content": token["content"]} for token_id, token in decoder.items()}
    except (AttributeError, KeyError, TypeError, ValueError):
        raise UserError(
            "added_tokens_decoder in the tokenizer's tokenizer_config.json must give each id an object with a "
            '"content". Mend it, or set tokenizer.added_tokens=false.'
        ) from None


def _named_tokens(declared: Json) -> list[str]:
    tokens: list[Any] = [declared.get(role) for role in _ROLES]
    extra = declared.get("extra_special_tokens") or declared.get("additional_special_tokens") or []
    tokens += extra.values() if isinstance(extra, dict) else extra
    return list(dict.fromkeys(filter(None, map(content_of, tokens))))


def _vocabulary_of(model: Json) -> dict[str, int]:
    if isinstance(model["vocab"], dict):
        return model["vocab"]
    return {piece: token_id for token_id, (piece, _) in enumerate(model["vocab"])}  # a Unigram model lists its pieces
