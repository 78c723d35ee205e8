"""Templates expect a conversation in different forms. This finds a template's form by trying, and writes in it."""

import json
from dataclasses import dataclass, replace

from lmprep_common.chat import BadConversation
from lmprep_common.chat.conversation import Conversation, Json, Message, ToolCall
from lmprep_common.chat.template import Rendering, Template

CALL_ID = "call00001"  # Mistral's templates insist on nine characters
_QUESTION = "90417100171409"
_ANSWER = "90417100271409"


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """A template, with the ways in which its input differs from the usual."""

    template: Template
    wants_parts: bool = False  # content as a list of parts, as templates for vision models do
    wants_argument_text: bool = False  # a call's arguments as JSON text
    wants_null_content: bool = False  # None, and not "", beside tool calls
    wants_wrapped_tools: bool = False  # each tool under "function"
    knows_developer: bool = False  # or else that role is given as "system"

    def render(self, conversation: Conversation, add_generation_prompt: bool = False) -> Rendering:
        messages = [self._message(message) for message in conversation.messages]
        tools = conversation.tools
        if tools and self.wants_wrapped_tools:
            tools = [_wrapped(tool) for tool in tools]
        variables = {**(conversation.template_variables or {}), "tools": tools}
        return self.template.render(messages, variables, add_generation_prompt)

    def _message(self, message: Message) -> Json:
        turn: Json = {"role": message.role, "content": message.content}
        if message.role == "developer" and not self.knows_developer:
            turn["role"] = "system"
        if self.wants_parts:
            turn["content"] = [{"type": "text", "text": message.content}]
        if message.reasoning is not None:  # templates differ in the name that they read
            turn["reasoning_content"] = message.reasoning
            turn["thinking"] = message.reasoning
            turn["reasoning"] = message.reasoning
        if message.tool_calls:
            turn["tool_calls"] = [self._call(call) for call in message.tool_calls]
            if self.wants_null_content and not message.content.strip():
                turn["content"] = None
        if message.other_fields:
            for name, value in message.other_fields.items():
                turn.setdefault(name, value)
        return turn

    def _call(self, call: ToolCall) -> Json:
        function: Json = {"name": call.name, "arguments": call.arguments}
        if self.wants_argument_text:
            function["arguments"] = json.dumps(call.arguments, ensure_ascii=False)
        fields = dict(call.other_fields)
        fields.setdefault("type", "function")
        fields["function"] = function
        return fields


def dialect_of(template: Template) -> Dialect:
    """Returns the most usual form in which the template writes out texts, calls and tools."""
    dialect = Dialect(template=template, knows_developer="developer" in template.source)
    question = Message("user", _QUESTION)

    talk = Conversation(messages=[question, Message("assistant", _ANSWER)])
    dialect = _first_that_shows(talk, dialect, replace(dialect, wants_parts=True))

    call = ToolCall(name="f", arguments={"a": _ANSWER}, other_fields={"id": CALL_ID})
    calling = Conversation(messages=[question, Message("assistant", "", tool_calls=(call,))])
    dialect = _first_that_shows(
        calling,
        dialect,
        replace(dialect, wants_argument_text=True),
        replace(dialect, wants_null_content=True),
        replace(dialect, wants_argument_text=True, wants_null_content=True),
    )

    offering = Conversation(messages=[question], tools=[example_function(_ANSWER)])
    return _first_that_shows(offering, dialect, replace(dialect, wants_wrapped_tools=True))


def example_function(name: str) -> Json:
    """Returns the description of a function that any template which takes tools can write out."""
    properties = {"a": {"type": "string", "description": "A text."}}
    parameters = {"type": "object", "properties": properties, "required": ["a"]}
    return {"name": name, "description": "A function.", "parameters": parameters}


def _first_that_shows(conversation: Conversation, *dialects: Dialect) -> Dialect:
    """If none does, the first is as good as any: such conversations will be bad records."""
    for dialect in dialects:
        try:
            text = dialect.render(conversation).text
        except BadConversation:
            continue
        is_python_repr = f"{{'a': '{_ANSWER}'}}" in text
        if _QUESTION in text and _ANSWER in text and not is_python_repr:
            return dialect
    return dialects[0]


def _wrapped(tool: Json) -> Json:
    if "function" in tool or "name" not in tool:
        return tool
    return {"type": "function", "function": tool}
