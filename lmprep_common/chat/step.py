"""The step that turns a batch of records into ids and a loss mask."""

import hashlib
from collections import defaultdict
from typing import Any

import numpy as np
import orjson

from lmprep_common.chat import BadConversation, Span
from lmprep_common.chat.masks import Masker
from lmprep_common.chat.records import conversation, with_reasoning_aliases
from lmprep_common.chat.template_files import find_templates
from lmprep_common.messages import counted
from lmprep_common.reading.docs import Docs
from lmprep_common.steps.builtin import Step
from lmprep_common.storage.manifest import Manifest, MarkerIds
from lmprep_common.text.fast_bpe import TokenMatcher
from lmprep_common.text.tokenizer import Tokenizer

_ADVICE = {
    "rendered in part": "the template leaves out a message, the tools or their calls. Set chat_template",
    "without end of turn": "a reply ends in no special token, so a model may not learn to stop. Check the template",
    "with quoted arguments": "the template quotes a tool call's arguments again. Store them as an object",
    "without BOS or EOS": "the template uses a token that is not named. Name it in a tokenizer_config.json",
}


def chat(tokenizer: Tokenizer, template_file: str | None = None, **keys: Any) -> Step:
    """Renders and tokenizes conversations. `keys` are messages_key, train_on, max_length and on_too_long."""
    templates = find_templates(tokenizer, template_file)
    step = chat_from_recipe(tokenizer, **templates, **keys)
    step.recipe = {"chat": templates | keys}
    step.tracked = {"chat_template": hashlib.sha256(orjson.dumps(templates)).hexdigest()}
    return step


def chat_from_recipe(
    tokenizer: Tokenizer,
    templates: dict[str, str],
    named_tokens: dict[str, str],
    messages_key: str = "messages",
    train_on: str = "assistant",
    max_length: int | None = None,
    on_too_long: str = "drop",
) -> Step:
    from lmprep_common.chat.replies import Replies  # Jinja is slow to import

    added = tuple(token.content for token in tokenizer.added_tokens.values())
    specials = [token.content for token in tokenizer.added_tokens.values() if token.special]
    replies = {name: Replies(source, named_tokens, specials, train_on) for name, source in templates.items()}
    spelling, masker = TokenMatcher(specials), Masker(tokenizer)
    lacks_token = any(f"{r}_token" in templates["default"] and f"{r}_token" not in named_tokens for r in ("bos", "eos"))

    def render(record: str) -> tuple[str, list[Span], int, list[bool]]:
        """The text, its trained spans, the special tokens that the record spells, and which advice applies."""
        try:
            messages, tools = conversation(orjson.loads(record), messages_key)
            spelt = spelling.count(orjson.dumps([messages, tools]).decode())
        except (orjson.JSONDecodeError, orjson.JSONEncodeError) as error:  # NaN, or hundreds of levels
            raise BadConversation("bad message", f"it is not ordinary JSON: {error}") from None
        template = replies.get("tool_use" if tools else "default", replies["default"])
        text, spans, is_whole = template.find(with_reasoning_aliases(messages), tools)
        is_open = train_on != "all" and not all(text[a:b].rstrip().endswith(added) for a, b in spans[-1:])
        calls = [call.get("function") for message in messages for call in message.get("tool_calls", ())]
        arguments = [call.get("arguments") for call in calls if isinstance(call, dict)]
        is_quoted = any(isinstance(each, str) and each and orjson.dumps(each).decode() in text for each in arguments)
        return text, spans, spelt, [not is_whole, is_open, is_quoted, lacks_token]

    def apply(docs: Docs) -> Docs:
        bad: dict[str, dict[int, str]] = defaultdict(dict)
        rendered, masks, matches_before = {}, [np.empty(0, np.uint8)], tokenizer.special_matches
        for number, record in zip(docs.numbers.tolist(), docs.texts, strict=True):
            try:
                rendered[number] = render(record)
            except BadConversation as error:
                rendered[number], bad[error.args[0]][number] = ("", [], 0, []), error.args[1]
        ids, lengths = tokenizer.encode_batch([text for text, *_ in rendered.values()])
        pieces = np.split(ids, lengths.cumsum())
        for (number, (text, spans, *_)), its_ids in zip(rendered.items(), pieces, strict=False):
            try:
                masks.append(masker.mask(text, spans, its_ids)[:max_length])
            except BadConversation as error:
                masks.append(masker.mask(text, [], its_ids)[:max_length])
                bad[error.args[0]][number] = error.args[1]
        docs.ids, docs.mask = np.concatenate([piece[:max_length] for piece in pieces]), np.concatenate(masks)
        docs.lengths = np.array(list(map(len, masks[1:])), np.int64)
        too_long, untrained = docs.numbers[docs.lengths < lengths], docs.numbers[[not m.any() for m in masks[1:]]]
        for reason, details in bad.items():
            docs = docs.reject(np.isin(docs.numbers, list(details)), reason, list(details.values()))
        if on_too_long == "drop":
            docs = docs.drop(np.isin(docs.numbers, too_long), "too long")
        docs = docs.drop(np.isin(docs.numbers, untrained), "nothing to train on")
        kept = [rendered[number] for number in docs.numbers.tolist()]
        tokenizer.special_matches = matches_before + sum(spelt for _, _, spelt, _ in kept)  # not the template's own
        docs.counts["trained tokens"] += int(np.count_nonzero(np.asarray(docs.mask)))
        docs.counts["truncated"] += np.isin(docs.numbers, too_long).sum()
        docs.counts.update(name for *_, flags in kept for name, flag in zip(_ADVICE, flags, strict=True) if flag)
        return docs

    facts: dict[str, Any] = {"libraries": ["jinja2"], "markers": MarkerIds([], []), "has_mask": True}
    return Step(apply, False, warnings=_warnings, tokenizer=tokenizer, **facts)


def _warnings(manifest: Manifest) -> list[str]:
    noted = manifest.streams[0].counts.noted
    return [
        f"in {counted(noted[name], 'conversation')}, {advice}." for name, advice in _ADVICE.items() if name in noted
    ]
