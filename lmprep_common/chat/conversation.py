"""The one form that a conversation has, whatever the layout of its record."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import orjson
from xxhash import xxh3_64_intdigest

Json = dict[str, Any]

THINK = "<think>"
END_OF_THINK = "</think>"


@dataclass(slots=True, kw_only=True)
class ToolCall:
    """A reply's call of a function."""

    name: str
    arguments: Json
    other_fields: Json = field(default_factory=dict)  # such as its id; they reach the template as they are

    def words(self) -> list[str]:
        """Returns the function's name, and the names and values of its arguments."""
        return [self.name, *_words_in(self.arguments)]


class ReplyText(NamedTuple):
    """A reply's content, parted at the end of its think block."""

    thought: str
    answer: str


@dataclass(slots=True)
class Message:
    """One turn of a conversation. A message whose role is "assistant" is a reply."""

    role: str  # system, developer, user, assistant or tool
    content: str
    reasoning: str | None = None  # from a field of its own; a think block stays in `content`
    tool_calls: tuple[ToolCall, ...] = ()
    is_trained: bool = True  # False for a reply that has a weight of 0, or that belongs to a prompt
    other_fields: Json | None = None  # such as `name` and `tool_call_id`; they reach the template as they are

    def parted(self) -> ReplyText:
        """Parts the content at its think block. Models whose prompt opens the block write only the closing tag."""
        if END_OF_THINK not in self.content or self.role != "assistant":
            return ReplyText("", self.content)
        thought, _, answer = self.content.partition(END_OF_THINK)
        thought = thought.lstrip().removeprefix(THINK)
        if THINK in thought:  # the reply speaks about the tags
            return ReplyText("", self.content)
        return ReplyText(thought.strip(), answer.lstrip())


@dataclass(slots=True, kw_only=True)
class Conversation:
    """What a record says. `layout` names the way in which the record said it."""

    messages: list[Message]
    tools: list[Json] | None = None
    template_variables: Json | None = None  # the record's chat_template_kwargs
    layout: str = "messages"
    columns: tuple[str, ...] = ()  # the fields of the record that were read
    guessed_pair: tuple[str, ...] = ()  # the prompt's columns and then the reply's, if the user did not name the first

    def prose(self) -> str:
        """Returns the words of all messages, a line apart, without the names of their roles."""
        texts = []
        for message in self.messages:
            if message.reasoning:
                texts.append(message.reasoning)
            texts.append(message.content)
            for call in message.tool_calls:
                texts += call.words()
        return "\n".join(texts)

    def content_hash(self) -> int:
        """Returns the hash by which an export chooses validation documents and looks for duplicates.

        Reasoning, weights, tools and the ids of calls are left out, so that all variants of a conversation fall on
        one side of a split. Dedup tells them apart by their tokens.
        """
        turns = []
        for message in self.messages:
            turn: Json = {"role": message.role, "content": message.content}
            if END_OF_THINK in message.content:
                turn["content"] = message.parted().answer
            if message.tool_calls:
                calls = [[call.name, call.arguments] for call in message.tool_calls]
                turn["tool_calls"] = orjson.dumps(calls, option=orjson.OPT_SORT_KEYS).decode()
            turns.append(turn)
        return xxh3_64_intdigest(orjson.dumps({"messages": turns}))


def _words_in(value: Any) -> Iterator[str]:
    """Yields the keys, texts and numbers in a JSON value. Templates spell null, true and false in their own ways."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield key
            yield from _words_in(inner)
    elif isinstance(value, list):
        for inner in value:
            yield from _words_in(inner)
    elif value is not None and not isinstance(value, bool):
        yield str(value)
