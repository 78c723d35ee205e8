"""Checks that reading a record left out no column of a known name. unknown_fields.py checks the others.

A column whose name says that it belongs to a conversation must have been read, or only repeat what was. Otherwise only
the user knows where it belongs.
"""

import shlex
from collections.abc import Iterator, Sequence
from typing import Any

from lmprep_common.chat import BadConversation
from lmprep_common.chat.conversation import Conversation, Json, Message
from lmprep_common.chat.turns import parsed, turns_in

_PASSAGE_KEYS = ("context", "passage")
_QUESTION_KEYS = ("instruction", "prompt", "question", "query", "problem", "input", "choices", "options")
_REPLY_KEYS = ("completion", "response", "output", "solution", "answer")
_OTHER_REPLY_KEYS = ("solution", "response")  # an `answer` beside a reply is mostly its last number
PROMPT_KEYS = _PASSAGE_KEYS + _QUESTION_KEYS
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


def left_out(record: Json, conversation: Conversation, keys: Sequence[str], within: Sequence[Message]) -> list[str]:
    """Those of `keys` that are filled, were not read, and say more than the messages `within` do."""
    filled = [key for key in keys if record.get(key) and key not in conversation.columns]
    if not filled:
        return []
    said = _without_spaces("".join(f"{message.reasoning or ''}{message.content}" for message in within))
    return [key for key in filled if any(_without_spaces(text) not in said for text in _texts_in(record[key]))]


def require_whole_pair(
    record: Json, conversation: Conversation, *, checks_prompt: bool, reply_key: str | None, checks_reply: bool
) -> None:
    """For a prompt and a reply in columns of their own. A side that the user named is not checked."""
    messages = conversation.messages
    more = left_out(record, conversation, PROMPT_KEYS, messages[:-1]) if checks_prompt else []
    replies = left_out(record, conversation, _OTHER_REPLY_KEYS, messages[-1:]) if checks_reply else []
    if not more and not replies:
        return
    read = [key for key in conversation.columns if key in PROMPT_KEYS and record.get(key)]
    before = [key for key in more if key in (*_PASSAGE_KEYS, "instruction")]
    words = []
    if checks_prompt:
        words.append(f"prompt_key=[{','.join(dict.fromkeys(before + read + more))}]")
    if reply_key:
        words.append(f"completion_key={replies[0] if replies else reply_key}")
    cause = f"reading it as {conversation.layout} would leave out {(more + replies)[0]!r}"
    raise BadConversation("unclear layout", f"{cause}. Name the columns, as in {shlex.join(words)}")


def require_whole_list(record: Json, conversation: Conversation, list_key: str) -> None:
    """For a list of messages. Sets keep the question and answer that it was made from beside it, in other words."""
    if conversation.messages[-1].role == "user":
        for key in _REPLY_KEYS:
            if record.get(key):
                cause = f"{list_key!r} ends with the user, and reading it alone would leave out {key!r}"
                way_out = f"Name the columns, as in prompt_key={list_key} completion_key={key}"
                raise BadConversation("unclear layout", f"{cause}. {way_out}")
    require_none_left(record, conversation, _PASSAGE_KEYS)


def require_none_left(record: Json, conversation: Conversation, keys: Sequence[str]) -> None:
    """For columns that no key can place."""
    for key in left_out(record, conversation, keys, conversation.messages):
        raise BadConversation(
            "unclear layout",
            f"reading it as {conversation.layout} would leave out {key!r}. Put that into the messages in "
            f"process_document, or do without it, as in ignore_keys=[{key}]",
        )


def either(record: Json, key: str, other_key: str) -> Any:
    """Returns the value of a column that has two names. A record may not give it two values."""
    value = record.get(key)
    other = record.get(other_key)
    if value and other and parsed(value) != parsed(other):
        way_out = f"Do without one, as in ignore_keys=[{other_key}]"
        raise BadConversation("unclear layout", f"its {key!r} and {other_key!r} differ. {way_out}")
    return value or other


def _texts_in(value: Any) -> Iterator[str]:
    """The words of a column, without the roles and labels that stand among them."""
    turns = turns_in(value)
    if turns:
        value = [turn.get("content") or turn.get("value") for turn in turns]
    elif isinstance(value, str) and value.startswith("["):  # a list, as a table holds it
        value = parsed(value)
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _texts_in([inner for key, inner in value.items() if key not in ("type", "label")])
    elif isinstance(value, list):
        for inner in value:
            yield from _texts_in(inner)
    elif value is not None and not isinstance(value, bool):
        yield str(value)


def _without_spaces(text: str) -> str:
    return "".join(text.split())
