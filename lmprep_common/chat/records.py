"""The layouts in which conversations are published. Each is read as the same `Conversation`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import orjson

from lmprep_common import UserError
from lmprep_common.chat import BadConversation, leftovers
from lmprep_common.chat.conversation import END_OF_THINK, THINK, Conversation, Json, Message
from lmprep_common.chat.turns import TurnReader, objects_of, parsed, text_of, truth_of, turns_in
from lmprep_common.reading.docs import Drop
from lmprep_common.reading.fields import value_at

NO_LAYOUT = "no messages"  # the reason for a record that fits no layout


class _Pair(NamedTuple):
    """A layout with the prompt in some columns, which are joined by line breaks, and the reply in another."""

    name: str
    prompt_keys: tuple[str, ...]  # a record must have the first
    reply_key: str


_PROMPT_AND_COMPLETION = _Pair("prompt and completion", ("prompt",), "completion")
# The first that a record has is read.
_PAIRS = (
    _PROMPT_AND_COMPLETION,
    _Pair("Alpaca", ("instruction", "input", "context"), "output"),
    _Pair("Alpaca", ("instruction", "input", "context"), "response"),
    _Pair("prompt and completion", ("prompt",), "response"),
    _Pair("question and answer", ("question",), "answer"),
    _Pair("question and answer", ("question",), "response"),
    _Pair("question and answer", ("query",), "response"),
    _Pair("question and answer", ("problem",), "solution"),
    _Pair("question and answer", ("input",), "output"),
)
_LIST_KEYS = ("messages", "conversations", "conversation")
_LIST_LAYOUTS = ("messages", "ShareGPT")
_PREFERENCE_KEYS = ("chosen", "rejected")
_LABEL_KEYS = ("label", "kto_tag")
_SHARED_KEYS = ("system", "tools", "system_prompt", "functions", "history", "chat_template_kwargs", *_LABEL_KEYS)
_TRANSCRIPT_TURN = re.compile(r"\n\n(Human|Assistant): ?")  # as in Anthropic's HH-RLHF


def chat_keys(
    messages_key: str = "messages", prompt_key: str | Sequence[str] | None = None, completion_key: str | None = None
) -> tuple[str, ...]:
    """Returns the fields of a record that may belong to its conversation. A key that was chosen has no stand-ins."""
    keys = [messages_key]
    if messages_key == "messages":
        keys += _LIST_KEYS
        for pair in _PAIRS:
            keys += [*pair.prompt_keys, pair.reply_key]
        keys += leftovers.PROMPT_KEYS
    for path in _as_keys(prompt_key) + _as_keys(completion_key):
        keys += [path, path.partition(".")[0]]
    return tuple(dict.fromkeys([*keys, *_SHARED_KEYS, *_PREFERENCE_KEYS, *leftovers.REASONING_KEYS]))


class RecordReader:
    """Reads records as conversations. Its arguments are the keys of prepare_chat.py that have the same names."""

    def __init__(
        self,
        *,
        messages_key: str = "messages",
        prompt_key: str | Sequence[str] | None = None,
        completion_key: str | None = None,
        roles: Mapping[str, str] | None = None,
        preference: str = "chosen",
        reasoning: str = "keep",
        ignore_keys: str | Sequence[str] | None = None,
    ) -> None:
        self.ignored_keys = _as_keys(ignore_keys)
        self.known_keys = frozenset([*chat_keys(messages_key, prompt_key, completion_key), *self.ignored_keys])
        self.prompt_keys = _as_keys(prompt_key)
        self._completion_keys = _as_keys(completion_key)
        self._has_named_columns = bool(prompt_key or completion_key)
        self._has_named_list = messages_key != "messages"
        if self._has_named_columns and self._has_named_list:
            raise UserError("Give either messages_key, or prompt_key and completion_key. Those may hold messages too.")
        self._pairs = list(_PAIRS)
        if self._has_named_columns:  # a side that is not named may be any of the usual ones
            self._pairs = [
                _Pair("named columns", self.prompt_keys or pair.prompt_keys, completion_key or pair.reply_key)
                for pair in _PAIRS
            ]
        self._list_keys = (messages_key,) if self._has_named_list else _LIST_KEYS
        self._turns = TurnReader(roles or {})
        self._preference = preference
        self._drops_reasoning = reasoning == "drop"
        # A user who names one side of a preference set as the conversation or the reply has made the choice.
        self._reads_preferences = messages_key not in _PREFERENCE_KEYS and not completion_key

    def read(self, record: Json) -> Conversation | Drop:
        """Returns the record's conversation, or a `Drop` if its label is not the preferred one."""
        if self.ignored_keys:
            record = {key: value for key, value in record.items() if key not in self.ignored_keys}
        if self._reads_preferences and (_is_side(record.get("chosen")) or _is_side(record.get("rejected"))):
            conversation = self._from_preference(record)
        else:
            conversation = self._from_list(record) or self._from_pair(record)
        if len(record) > 1:
            self._add_shared_fields(conversation, record)
            label = _label_of(record)
            if label is None and conversation.layout != "preference":  # beside a verdict, it is the judge's
                self._add_reasoning(conversation, record)
            if conversation.layout in _LIST_LAYOUTS:
                leftovers.require_whole_list(record, conversation, conversation.columns[0])
            leftovers.require_none_left(record, conversation, ["history"])
            if label is not None:
                conversation.columns += _LABEL_KEYS
                if label != (self._preference == "chosen"):
                    return Drop("labelled good" if label else "labelled bad")
                if conversation.layout != _PROMPT_AND_COMPLETION.name:
                    _mask(conversation.messages[:-1])
                conversation.layout = "labelled"
        if self._drops_reasoning:
            for message in conversation.messages:
                _drop_reasoning(message)
        return conversation

    def prose(self, text: str) -> str:
        """Returns the words of the conversation in a record's JSON. A record that is not trained on has none."""
        try:
            conversation = self.read(record_in(text))
            return "" if isinstance(conversation, Drop) else conversation.prose()
        except (BadConversation, RecursionError):
            return ""

    def _from_list(self, record: Json) -> Conversation | None:
        if self._has_named_columns:
            return None
        for key in self._list_keys:
            turns = objects_of(record.get(key) or [], key)
            if turns:
                layout = "ShareGPT" if turns[0].get("from") else "messages"
                return Conversation(messages=self._turns.messages(turns), layout=layout, columns=(key,))
        return None

    def _from_pair(self, record: Json) -> Conversation:
        pair = self._pair_of(record)
        reply = self._turns.text_or_messages(value_at(record, pair.reply_key), pair.reply_key, "assistant")
        messages = self._history(record) + self._prompt(record, pair.prompt_keys) + reply
        columns = (*pair.prompt_keys, pair.reply_key, "history")
        conversation = Conversation(messages=messages, layout=pair.name, columns=columns)
        if not self.prompt_keys:
            conversation.guessed_pair = (*pair.prompt_keys, pair.reply_key)
        leftovers.require_whole_pair(
            record,
            conversation,
            checks_prompt=not self.prompt_keys,
            reply_key=pair.reply_key,
            checks_reply=not self._completion_keys and pair.reply_key != "completion",
        )
        if len(reply) == 1 and not reply[0].content.strip() and not reply[0].tool_calls:  # as an empty cell gives
            reply[0].is_trained = False
        return conversation

    def _pair_of(self, record: Json) -> _Pair:
        """Takes a pair with an empty side only for want of a whole one: CSV has empty cells for other layouts."""
        if self._has_named_list:
            raise BadConversation(NO_LAYOUT, f"no {self._list_keys[0]!r}")
        found = None
        for pair in self._pairs:
            prompt = self._first_of_prompt(record, pair)
            reply = value_at(record, pair.reply_key)
            if prompt is None or reply is None or prompt == reply == "":
                continue
            if prompt != "" and reply != "":
                found = pair
                break
            found = found or pair
        if not found:
            named = [key for key in self.prompt_keys + self._completion_keys if value_at(record, key) is None]
            raise BadConversation(NO_LAYOUT, f"no {named[0]!r}" if named else "it has no known layout")
        return found

    def _first_of_prompt(self, record: Json, pair: _Pair) -> Any:
        """Returns the value that shows that the record has the pair's prompt. Of named columns, any will do."""
        if not self.prompt_keys:
            return record.get(pair.prompt_keys[0])
        values = [value_at(record, key) for key in self.prompt_keys]
        return next(filter(None, values), values[0])

    def _prompt(self, record: Json, keys: tuple[str, ...]) -> list[Message]:
        """Replies inside a prompt are not trained on: they may be the very mistakes that the completion mends."""
        values = {}
        for key in keys:
            value = value_at(record, key)
            if value is not None and value != "":
                values[key] = value
        if len(values) == 1:
            ((key, value),) = values.items()
            return _mask(self._turns.text_or_messages(value, key, "user"))
        return [Message("user", "\n".join(_column_text(value, key) for key, value in values.items()))]

    def _history(self, record: Json) -> list[Message]:
        """Reads Alpaca's earlier exchanges, each of which is a question and its reply."""
        history = parsed(record.get("history")) or []
        turns = turns_in(history)
        if turns:
            return self._turns.messages(turns)
        if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            raise BadConversation("bad message", f"history is not a list of [question, reply]: {history!r:.100}")
        messages = []
        for question, reply in history:
            messages.append(Message("user", text_of(question, "user", "history")))
            messages.append(Message("assistant", text_of(reply, "assistant", "history")))
        return messages

    def _from_preference(self, record: Json) -> Conversation:
        other_key = "rejected" if self._preference == "chosen" else "chosen"
        if not _is_side(record.get(self._preference)):
            raise BadConversation("bad message", f"it has a {other_key!r} reply, but no {self._preference!r} one")
        wanted = self._side(record, self._preference)
        other = self._side(record, other_key) if _is_side(record.get(other_key)) else []
        if wanted[0].role == "assistant":
            asked = self._prompt_of_preference(record)
            prompt = asked.messages
            if _said(prompt[-1]) in map(_said, wanted[-1:] + other[-1:]):  # some sets repeat a reply there
                prompt.pop()
            elif prompt[-1].role == "assistant" and not other:
                detail = f"{self._preference!r} would be a second reply. Take it out in process_document"
                raise BadConversation("unclear layout", detail)
            columns = (*asked.columns, *_PREFERENCE_KEYS)
            conversation = Conversation(messages=_mask(prompt) + wanted, layout="preference", columns=columns)
            if asked.layout in _LIST_LAYOUTS:
                leftovers.require_whole_list(record, conversation, columns[0])
            elif not self.prompt_keys:
                leftovers.require_whole_pair(
                    record, conversation, checks_prompt=True, reply_key=None, checks_reply=False
                )
            return conversation
        # Each side is a whole conversation. The prompt is what the two have in common.
        shared = len(wanted) - 1
        for number, (ours, theirs) in enumerate(zip(wanted, other, strict=False)):
            if _said(ours) != _said(theirs):
                shared = number
                break
        _mask(wanted[:shared])
        conversation = Conversation(messages=wanted, layout="preference", columns=_PREFERENCE_KEYS)
        prompt_turns = turns_in(record.get("prompt"))
        if prompt_turns:  # They may hold what the sides lack, such as a system message.
            known = list(map(_said, wanted))
            lacking = [message for message in self._turns.messages(prompt_turns) if _said(message) not in known]
            conversation.messages = _mask(lacking) + wanted
            conversation.columns += ("prompt",)
        leftovers.require_whole_list(record, conversation, self._preference)
        return conversation

    def _side(self, record: Json, key: str) -> list[Message]:
        value = record[key]
        if isinstance(value, str) and value.startswith("\n\nHuman:"):
            pieces = _TRANSCRIPT_TURN.split(value)
            value = [{"from": name, "value": text} for name, text in zip(pieces[1::2], pieces[2::2], strict=True)]
        return self._turns.text_or_messages(value, key, "assistant")

    def _prompt_of_preference(self, record: Json) -> Conversation:
        conversation = self._from_list(record)
        if conversation:
            return conversation
        for pair in self._pairs:
            if self._first_of_prompt(record, pair):
                messages = self._history(record) + self._prompt(record, pair.prompt_keys)
                return Conversation(messages=messages, layout=pair.name, columns=(*pair.prompt_keys, "history"))
        raise BadConversation(NO_LAYOUT, f"{self._preference!r} is a reply without a prompt")

    def _add_shared_fields(self, conversation: Conversation, record: Json) -> None:
        system = leftovers.either(record, "system", "system_prompt")
        if system and not any(message.role == "system" and message.content for message in conversation.messages):
            rest = [message for message in conversation.messages if message.role != "system"]
            conversation.messages = [Message("system", text_of(system, "system", "system")), *rest]
            conversation.columns += ("system", "system_prompt")
        conversation.columns += ("tools", "functions", "chat_template_kwargs")
        variables: Json = {}
        for given in objects_of(parsed(record.get("chat_template_kwargs")) or [], "chat_template_kwargs"):
            variables |= {name: value for name, value in given.items() if value is not None}
        tools = variables.pop("tools", None) or leftovers.either(record, "tools", "functions")
        conversation.tools = objects_of(parsed(tools) or [], "tools") or None
        conversation.template_variables = variables or None

    def _add_reasoning(self, conversation: Conversation, record: Json) -> None:
        """A column of reasoning belongs to the reply in the column beside it. In a list, its place is not known."""
        if self._drops_reasoning:
            return
        keys = [key for key in leftovers.REASONING_KEYS if isinstance(record.get(key), str)]
        reply = conversation.messages[-1]
        has_place = conversation.layout not in _LIST_LAYOUTS and not reply.reasoning and not reply.parted().thought
        unread = leftovers.left_out(record, conversation, keys, conversation.messages)
        if unread and has_place and reply.role == "assistant":
            reply.reasoning = record[unread[0]]
            conversation.columns += (unread[0],)
        leftovers.require_none_left(record, conversation, unread)


def record_in(text: str) -> Json:
    """Parses the JSON that `lm.read` made of a record, or that a script's function returned in its place."""
    try:
        record = orjson.loads(text)
    except orjson.JSONDecodeError as error:
        raise BadConversation("bad message", f"it is not ordinary JSON: {error}") from None
    if not isinstance(record, dict):
        raise BadConversation("bad message", f'it is not an object such as {{"messages": [...]}}: {text[:100]}')
    return record


def _column_text(value: Any, key: str) -> str:
    """Returns one of several columns of a prompt. A list of texts, such as a question's choices, gives a line each."""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "\n".join(value)
    return text_of(value, "user", key)


def _is_side(value: Any) -> bool:
    """Tells whether the value of `chosen` or `rejected` is a reply or a conversation, and not, say, an index."""
    return bool(value) and isinstance(value, str | list | dict)


def _said(message: Message) -> Message:
    """Returns the message without its weight and other fields, which may differ between two copies of it."""
    return replace(message, is_trained=True, other_fields=None)


def _label_of(record: Json) -> bool | None:
    """Returns whether the reply is labelled good. A 0 or 1 may be a class, so it counts only in TRL's layout."""
    for key in _LABEL_KEYS:
        label = record.get(key)
        if label is not None and ("completion" in record or str(label).lower() in ("true", "false")):
            return truth_of(label)
    return None


def _mask(messages: list[Message]) -> list[Message]:
    for message in messages:
        if message.role == "assistant":
            message.is_trained = False
    return messages


def _drop_reasoning(message: Message) -> None:
    if message.role != "assistant":
        return
    if message.content.lstrip().startswith(THINK) and END_OF_THINK not in message.content:
        raise BadConversation("bad message", f"a reply's {THINK} is never closed, so it has no answer to keep")
    message.reasoning = None
    message.content = message.parted().answer
    if message.other_fields:  # the same reasoning under a second name
        message.other_fields.pop("thinking", None)
        message.other_fields.pop("reasoning", None)


def _as_keys(keys: str | Sequence[str] | None) -> tuple[str, ...]:
    if keys is None:
        return ()
    if isinstance(keys, str) or not isinstance(keys, Sequence):
        return (str(keys),)
    return tuple(map(str, keys))
