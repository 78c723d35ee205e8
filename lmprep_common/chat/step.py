"""The step `lm.chat`, which encodes conversations."""

import functools
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, Unpack

import orjson

from lmprep_common import UserError
from lmprep_common.chat.encoder import ChatEncoder, ConversationFilter, prompt_column_count
from lmprep_common.chat.records import RecordReader
from lmprep_common.chat.replies import Renderer
from lmprep_common.chat.template import Template
from lmprep_common.chat.template_files import find_templates
from lmprep_common.keys import flatten
from lmprep_common.steps.step import EncodeStep
from lmprep_common.storage.manifest import ChatKeys, Counts, HashOf, MarkerIds, Recipe
from lmprep_common.text.hugging_face import HuggingFaceTokenizer
from lmprep_common.text.tokenizer import Tokenizer

_CHOICES = {
    "preference": ("chosen", "rejected"),
    "reasoning": ("keep", "drop"),
    "special_tokens": ("auto", "match"),
    "train_on": ("assistant", "last", "all"),
    "on_too_long": ("drop", "truncate"),
}


def chat(
    tokenizer: Tokenizer,
    template_file: str | None = None,
    *,
    filter_by: ConversationFilter | None = None,
    **keys: Unpack[ChatKeys],
) -> EncodeStep:
    """Reads each record as a conversation, renders it with the chat template, and gives its ids and loss mask.

    `keys` are those of prepare_chat.py: messages_key, prompt_key, completion_key, roles, preference, reasoning,
    ignore_keys, special_tokens, train_on, max_length and on_too_long. `filter_by` gets each `Conversation`, and returns
    a `Drop` or None.
    """
    for key, value in keys.items():
        if key in _CHOICES and value not in _CHOICES[key]:
            raise UserError(f"lm.chat's {key}={value} is not one of: {', '.join(_CHOICES[key])}.")
    templates = find_templates(tokenizer, template_file)
    step = chat_from_recipe(tokenizer, filter_by=filter_by, **templates, **keys)

    def fill_recipe(recipe: Recipe) -> None:
        recipe.chat = {**templates, **keys}

    step.fill_recipe = fill_recipe
    step.tracked = {"chat_template": hashlib.sha256(orjson.dumps(templates)).hexdigest()}
    return step


def chat_from_recipe(
    tokenizer: Tokenizer,
    *,
    templates: dict[str, str],
    named_tokens: dict[str, str],
    messages_key: str = "messages",
    prompt_key: str | Sequence[str] | None = None,
    completion_key: str | None = None,
    roles: Mapping[str, Any] | None = None,
    preference: str = "chosen",
    reasoning: str = "keep",
    ignore_keys: str | Sequence[str] | None = None,
    special_tokens: str = "auto",
    train_on: str = "assistant",
    max_length: int | None = None,
    on_too_long: str = "drop",
    filter_by: ConversationFilter | None = None,
) -> EncodeStep:
    """Builds the step from a manifest's `Recipe.chat`. It always follows today's rules."""
    assert isinstance(tokenizer, HuggingFaceTokenizer)
    reader = RecordReader(
        messages_key=messages_key,
        prompt_key=prompt_key,
        completion_key=completion_key,
        roles=flatten(dict(roles or {})),  # a name with a dot in it arrives nested
        preference=preference,
        reasoning=reasoning,
        ignore_keys=ignore_keys,
    )
    added = [token.content for token in tokenizer.added_tokens.values()]
    specials = [token.content for token in tokenizer.added_tokens.values() if token.special]
    renderers = {}
    for name, source in templates.items():
        renderers[name] = Renderer(Template(source, named_tokens), specials, added, train_on)
    encoder = ChatEncoder(
        tokenizer=tokenizer,
        reader=reader,
        renderers=renderers,
        max_length=max_length,
        drops_too_long=on_too_long == "drop",
        refuses_turn_tokens=special_tokens != "match",
        filter_by=filter_by,
    )
    return EncodeStep(
        apply=encoder,
        libraries=["jinja2"],
        markers=MarkerIds([], []),
        tokenizer=tokenizer,
        has_mask=True,
        hash_of=HashOf.CONVERSATION,
        to_prose=reader.prose,
        check_counts=functools.partial(_require_columns, reader.prompt_keys),
    )


def _require_columns(prompt_keys: Sequence[str], counts: Counts, share_done: float) -> None:
    """One record may lack a column of its prompt. If all do, the name is misspelt, and every prompt lacks a part."""
    missing = [key for key in prompt_keys if prompt_column_count(key) not in counts.noted]
    if share_done >= 1 and missing and len(missing) < len(prompt_keys):
        raise UserError(f"No record has the column {missing[0]!r}. Mend its name, or take it out of prompt_key.")
