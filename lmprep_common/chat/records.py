"""The common layouts of a conversation, as the messages and tools that a template expects."""

from typing import Any

import orjson

from lmprep_common.chat import BadConversation

Message = dict[str, Any]
Tools = list[dict[str, Any]] | None

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_ROLES_OF_PAIR = {"prompt": "user", "completion": "assistant"}
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}


def chat_keys(messages_key: str) -> tuple[str, ...]:
    """The fields of a record that make up a conversation. A key that was chosen has no stand-ins."""
    return messages_key, *("conversations", "prompt", "completion") * (messages_key == "messages"), "system", "tools"


def conversation(record: dict[str, Any], messages_key: str) -> tuple[list[Message], Tools]:
    if key := next((key for key in (messages_key, "conversations") if record.get(key)), None):
        turns = _objects(record[key], key)
    else:
        pair = _ROLES_OF_PAIR.items() if record.keys() >= _ROLES_OF_PAIR.keys() else ()
        turns = [turn for key, role in pair for turn in _turns(record[key], key, role)]
    if not turns:
        raise BadConversation("no messages", f"no {messages_key!r}, nor a prompt with a completion. Set messages_key")
    messages = list(map(_message, turns))
    if record.get("system") and not any(message["role"] == "system" for message in messages):
        messages.insert(0, {"role": "system", "content": record["system"]})
    return messages, _objects(record.get("tools") or [], "tools") or None


def with_reasoning_aliases(messages: list[Message]) -> list[Message]:
    """Templates differ in the name that they read, so transformers fills in two."""
    keys = (next(filter(message.__contains__, REASONING_KEYS), None) for message in messages)
    return [{"thinking": m[k], **m, "reasoning_content": m[k]} if k else m for m, k in zip(messages, keys, strict=True)]


def _turns(value: Any, key: str, role: str) -> list[Message]:
    if isinstance(value, str):
        try:  # a table may hold a list of messages as JSON, but other JSON is somebody's words
            turns = _objects(value, key) if value.startswith("[") else []
        except BadConversation:
            turns = []
        is_list = turns and all({"role", "content"} <= turn.keys() for turn in turns)
        return turns if is_list else [{"role": role, "content": value}]
    return _objects(value, key)


def _message(turn: Message) -> Message:
    message = {key: value for key, value in turn.items() if value is not None}
    if "role" not in message and isinstance(speaker := message.pop("from", None), str) and "value" in message:
        message |= {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": message.pop("value")}
        if speaker == "function_call":
            calls = [{"type": "function", "function": call} for call in _objects(message["content"], speaker)]
            message |= {"content": "", "tool_calls": calls}
    if "tool_calls" in message and (calls := _objects(message.pop("tool_calls") or [], "tool_calls")):
        message["tool_calls"] = calls
    if not isinstance(message.get("role"), str) or not ("content" in message or "tool_calls" in message):
        raise BadConversation("bad message", f"it needs role and content, or from and value: {str(turn)[:100]}")
    return message


def _objects(value: Any, key: str) -> list[dict[str, Any]]:
    """Tables often hold the list, or each of its items, as JSON in a string."""
    try:
        items = orjson.loads(value) if isinstance(value, str) else value
        items = items if isinstance(items, list) else [items]
        items = [orjson.loads(item) if isinstance(item, str) else item for item in items]
        if all(isinstance(item, dict) for item in items):
            return items
    except orjson.JSONDecodeError:
        pass
    raise BadConversation("bad message", f"{key} is not a list of JSON objects: {str(value)[:100]}")
