"""Reads the turns of a record, in any of their spellings, as `Message`s."""

import json
import shlex
from collections.abc import Mapping
from typing import Any

import orjson

from lmprep_common import UserError
from lmprep_common.chat import BadConversation
from lmprep_common.chat.conversation import Json, Message, ToolCall

_CALLER = "function_call"  # ShareGPT's speaker of a reply whose text is the JSON of its calls
_SPEAKERS = {
    "system": ("system",),
    "developer": ("developer",),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "bing", "bard", "claude", "gemini", "model", "bot", "chatbot", "ai"),
    "tool": ("tool", "observation", "function", "function_response", "tool_response", "ipython"),
    _CALLER: (_CALLER, "tool_call"),
}
_SPEAKER_KEYS = ("role", "from", "speaker")
_CONTENT_KEYS = ("content", "value", "text")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_WEIGHT_KEYS = ("weight", "loss", "train", "training", "loss_mask")
_CALL_LABELS = ("id", "call_id", "type", "index")
_RENAME = "Rename the field in process_document"
_TEXT_PARTS = ("text", "input_text", "output_text")
_TRUTHS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


class TurnReader:
    """Makes messages of turns. `roles` gives the role of speakers beyond the common ones, or overrules those."""

    def __init__(self, roles: Mapping[str, str]) -> None:
        common = {speaker: role for role, speakers in _SPEAKERS.items() for speaker in speakers}
        self._roles = dict(common)
        for speaker, role in roles.items():
            if _plain(role) in common:
                self._roles[_plain(speaker)] = common[_plain(role)]
            elif _plain(role) == _plain(speaker):  # a role that only some template knows
                self._roles[_plain(speaker)] = role
            else:
                raise UserError(
                    f"roles.{speaker}={role} is not one of: system, developer, user, assistant, tool. "
                    f"To hand the name to the template as it is, and not train on it, give roles.{speaker}={speaker}."
                )

    def messages(self, turns: list[Json]) -> list[Message]:
        return [self._message(turn) for turn in turns]

    def text_or_messages(self, value: Any, key: str, role: str) -> list[Message]:
        """Reads a column that holds either turns, or the words of one message of this role."""
        turns = turns_in(value)
        if turns:
            return self.messages(turns)
        return [Message(role, text_of(value, role, key))]

    def _message(self, turn: Json) -> Message:
        if len(turn) == 2:  # most turns are tidy, and need none of the rest
            role = turn.get("role")
            content = turn.get("content")
            if type(content) is str and role in ("user", "assistant", "system") and self._roles[role] == role:
                return Message(role, content)

        rest = {key: value for key, value in turn.items() if value is not None}
        speaker = _take(rest, _SPEAKER_KEYS)
        content = _take(rest, _CONTENT_KEYS)
        reasoning = _take(rest, _REASONING_KEYS)
        calls = rest.pop("tool_calls", None) or rest.pop("function_call", None)
        if not isinstance(speaker, str) or (content is None and not calls):
            raise _bad(f"it needs role and content, or from and value: {_excerpt(turn)}")
        if reasoning is not None and not isinstance(reasoning, str):
            raise _bad(f"its reasoning is not text: {_excerpt(reasoning)}")

        role = self._role_of(speaker)
        if role == _CALLER:
            role = "assistant"
            if not calls:
                calls = content
                content = None
        message = Message(role, "" if content is None else text_of(content, role, "content"), reasoning)
        if calls:
            message.tool_calls = tuple(_tool_call(call) for call in objects_of(calls, "tool_calls"))
        if role == "assistant":
            message.is_trained = _is_trained(rest)
        message.other_fields = rest or None
        return message

    def _role_of(self, speaker: str) -> str:
        role = self._roles.get(_plain(speaker))
        if role is None:
            key = shlex.quote(f"roles.{speaker.strip()[:40]}=assistant")
            advice = f"Say which role it has, as in {key}; the others are user, system and tool"
            raise BadConversation("unknown speaker", f"a message is by {speaker[:40]!r}. {advice}")
        return role


def objects_of(value: Any, key: str) -> list[Json]:
    """Returns a list of JSON objects. Tables often hold such a list, or each of its items, as JSON in a string."""
    items = parsed(value)
    if not isinstance(items, list):
        items = [items]
    objects = [item if type(item) is dict else parsed(item) for item in items]
    for item in objects:
        if type(item) is not dict:
            raise _bad(f"{key} is not a list of JSON objects: {_excerpt(value)}")
    return objects


def turns_in(value: Any) -> list[Json]:
    """Returns the turns that a value holds, or none if it is something else, such as words that happen to be JSON."""
    if isinstance(value, str) and not value.startswith(("[", "{")):
        return []
    try:
        turns = objects_of(value, "")
    except BadConversation:
        return []
    for turn in turns:
        has_words = "content" in turn or "tool_calls" in turn
        if not ("role" in turn and has_words) and not ("from" in turn and "value" in turn):
            return []
    return turns


def parsed(value: Any) -> Any:
    """Returns what a text of JSON holds. Any other value is returned as it is."""
    if not isinstance(value, str):
        return value
    try:
        return orjson.loads(value)
    except orjson.JSONDecodeError:
        return value


def text_of(content: Any, role: str, key: str) -> str:
    """Returns the words of a message's content: a text, a list of text parts, a number, or a tool's JSON."""
    if isinstance(content, str):
        return content
    parts = content if isinstance(content, list) else [content]
    if role == "tool" and not _are_typed_parts(parts):
        return json.dumps(content, ensure_ascii=False)
    if role == "assistant" and type(content) in (int, float):
        return str(content)
    if not isinstance(content, list | dict):
        raise _bad(f"{key} is not text: {_excerpt(content)}")
    return "".join(_text_of_part(part, key) for part in parts)


def truth_of(value: Any) -> bool | None:
    """Reads true, false, 1 or 0, also where a table holds them as text. Returns None for any other value."""
    return _TRUTHS.get(_plain(value))


def _are_typed_parts(items: list[Any]) -> bool:
    """Tells a list of content parts from a tool's own JSON."""
    kinds = (*_TEXT_PARTS, "image", "image_url", "audio", "video")
    return any(isinstance(item, dict) and item.get("type") in kinds for item in items)


def _text_of_part(part: Any, key: str) -> str:
    if isinstance(part, dict) and part.get("type", "text") in _TEXT_PARTS and isinstance(part.get("text"), str):
        return str(part["text"])
    advice = "Only text can be tokenized, so convert or drop the record in process_document"
    raise BadConversation("not text", f"{key} has a part that is not text: {_excerpt(part)}. {advice}")


def _tool_call(call: Json) -> ToolCall:
    rest = {key: value for key, value in call.items() if value is not None}
    function = parsed(rest.pop("function", rest))
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise _bad(f"a tool call has no name: {_excerpt(call)}")
    name = function.pop("name")
    given = _take(function, ("arguments", "parameters", "args", "input"))
    unread = [key for key in function if key not in _CALL_LABELS and function[key]]
    if given is None and unread:
        raise _bad(f"the call of {name[:40]} has {unread[0][:40]!r}, but no arguments. {_RENAME}")
    arguments = parsed(given or {})
    if not isinstance(arguments, dict):
        raise _bad(f"the arguments of the call of {name[:40]} are not a JSON object: {_excerpt(given)}")
    return ToolCall(name=name, arguments=arguments, other_fields=rest)


def _is_trained(fields: Json) -> bool:
    """Takes a reply's weights out of its fields. It is trained on unless one of them says otherwise."""
    if fields.get("mask") not in (None, ""):
        raise _bad(f"a reply has 'mask', which some trainers read as its weight and others as the opposite. {_RENAME}")
    is_trained = True
    for key in (*_WEIGHT_KEYS, "masked"):
        weight = fields.pop(key, "")
        if weight == "":
            continue
        truth = truth_of(weight)
        if truth is None:
            raise _bad(f"a reply has the weight {_excerpt(weight)}, but a loss mask holds only 0 or 1")
        means_untrained = truth if key == "masked" else not truth  # torchtune's name has the opposite sense
        if means_untrained:
            is_trained = False
    return is_trained


def _take(fields: Json, keys: tuple[str, ...]) -> Any:
    """Removes and returns the first of `keys` that has a value."""
    for key in keys:
        if fields.get(key) is not None:
            return fields.pop(key)
    return None


def _plain(name: Any) -> str:
    return str(name).strip().lower()


def _excerpt(value: Any) -> str:
    return repr(value)[:100]


def _bad(detail: str) -> BadConversation:
    return BadConversation("bad message", detail)
