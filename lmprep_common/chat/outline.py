"""An outline is a conversation with a numbered mark in place of each of its texts.

Rendered, it shows what is template and what is message, and what the template leaves out. Conversations of one shape
share an outline, so few are rendered.
"""

import functools
import re
from collections.abc import Collection, Hashable
from enum import StrEnum
from typing import NamedTuple

import orjson

from lmprep_common.chat import BadConversation
from lmprep_common.chat.conversation import END_OF_THINK, THINK, Conversation, Json, Message, ToolCall
from lmprep_common.chat.dialect import example_function

MARK = re.compile(r"90417(\d{6})71409")  # digits survive any escaping and change of case
USE_TAGS = "Set chat_template to a copy with generation tags around each reply"


class Kind(StrEnum):
    """What a mark stands for, worded for a message to the user."""

    TEXT = "the text"
    REASONING = "the reasoning"
    CALL = "a tool call"
    TOOLS = "the tools"


class Part(NamedTuple):
    """One thing that a conversation says."""

    kind: Kind
    message: int | None  # None for the tools


def mark(number: int) -> str:
    return f"90417{number:06}71409"


def shape_of(conversation: Conversation, template_source: str) -> Hashable:
    """Returns a value that conversations share if they have the same outline."""
    shape: list[Hashable] = [bool(conversation.tools)]
    if conversation.template_variables:
        shape.append(orjson.dumps(conversation.template_variables))
    for message in conversation.messages:
        is_plain = message.reasoning is None and not message.tool_calls and not message.other_fields
        if is_plain and END_OF_THINK not in message.content and message.content.strip():
            shape.append(message.role)
            continue
        thought, answer = message.parted()
        reasoning = None if message.reasoning is None else bool(message.reasoning.strip())
        calls = [_read_by(template_source, call.other_fields) for call in message.tool_calls]
        other_fields = _read_by(template_source, message.other_fields)
        shape.append(orjson.dumps([message.role, bool(thought), bool(answer.strip()), reasoning, calls, other_fields]))
    return tuple(shape)


class Outline:
    """`conversation` holds the marks, and `parts` says what each stands for."""

    def __init__(self, original: Conversation, template_source: str) -> None:
        self.parts: list[Part] = []
        self._source = template_source
        messages = [self._marked(message, number) for number, message in enumerate(original.messages)]
        self.conversation = Conversation(messages=messages, template_variables=original.template_variables)
        if original.tools:
            function = example_function("f" + self._mark(Kind.TOOLS, None))
            self.conversation.tools = [{"type": "function", "function": function}]

    def check_whole(self, text: str, trained: Collection[int]) -> frozenset[int]:
        """Refuses a rendering of the outline that lacks a part. `trained` numbers the replies that are trained on.

        Returns the numbers of the earlier replies whose reasoning the template has removed, which is its convention.
        """
        shown = set(map(int, MARK.findall(text)))
        messages = self.conversation.messages
        replies = [number for number, message in enumerate(messages) if message.role == "assistant"]
        without_reasoning = set()
        for number, part in enumerate(self.parts):
            if number in shown:
                continue
            is_last_reply = part.message in trained and part.message == replies[-1]
            if part.message is None or part.kind is not Kind.REASONING or is_last_reply:
                raise left_out(part, self.conversation)
            without_reasoning.add(part.message)
        return frozenset(without_reasoning)

    def check_mask(self, text: str, trained_text: str, trained: Collection[int]) -> None:
        """Refuses a rendering of the outline that has a part on the wrong side of the mask."""
        inside = set(map(int, MARK.findall(trained_text)))
        for number in map(int, MARK.findall(text)):
            part = self.parts[number]
            if part.message in trained and number not in inside:
                cause = f"{_described(part, self.conversation)} would not be trained on"
                if part.kind is Kind.REASONING:
                    way_out = "Set enable_thinking in the record's chat_template_kwargs, or give reasoning=drop"
                    raise BadConversation("no mask", f"{cause}, as the template takes it for the prompt. {way_out}")
                raise no_mask(cause)
            if part.message not in trained and number in inside:
                raise no_mask(f"the template mixes a reply with {_described(part, self.conversation)}")

    def _marked(self, message: Message, number: int) -> Message:
        thought, answer = message.parted()
        marked = Message(message.role, "", other_fields=_read_by(self._source, message.other_fields))
        if message.reasoning is not None:
            marked.reasoning = self._mark(Kind.REASONING, number) if message.reasoning.strip() else ""
        if thought:
            marked.content = f"{THINK}\n{self._mark(Kind.REASONING, number)}\n{END_OF_THINK}\n\n"
        if answer.strip():
            marked.content += self._mark(Kind.TEXT, number)
        calls = []
        for call in message.tool_calls:
            name = "f" + self._mark(Kind.CALL, number)
            arguments = {"a": self._mark(Kind.CALL, number)}
            other_fields = _read_by(self._source, call.other_fields)
            calls.append(ToolCall(name=name, arguments=arguments, other_fields=other_fields))
        marked.tool_calls = tuple(calls)
        return marked

    def _mark(self, kind: Kind, message: int | None) -> str:
        self.parts.append(Part(kind, message))
        return mark(len(self.parts) - 1)


def left_out(part: Part, conversation: Conversation, verb: str = "leaves out") -> BadConversation:
    """Returns the error for a part that does not reach the tokens."""
    if part.kind is Kind.REASONING:
        way_out = "Set chat_template to one that keeps it, or give reasoning=drop"
    else:
        way_out = "Set chat_template to one with a place for that, or convert the record in process_document"
    detail = f"the template {verb} {_described(part, conversation)}. {way_out}"
    return BadConversation("left out by the template", detail)


def no_mask(cause: str) -> BadConversation:
    """Returns the error for replies that cannot be told from the rest."""
    return BadConversation("no mask", f"{cause}. {USE_TAGS}")


def _described(part: Part, conversation: Conversation) -> str:
    if part.message is None:
        return str(part.kind)
    return f"{part.kind} of message {part.message + 1} ({conversation.messages[part.message].role})"


def _read_by(template_source: str, fields: Json | None) -> Json:
    """Leaves out the fields that the template never names, such as timestamps, which would make each shape unique."""
    if not fields:
        return {}
    return {name: value for name, value in fields.items() if is_named(name, template_source)}


@functools.lru_cache(1024)
def is_named(name: str, template_source: str) -> bool:
    """Tells whether a template may read a message's field of this name."""
    return bool(re.search(rf"""[.'"]{re.escape(name)}\b""", template_source))
