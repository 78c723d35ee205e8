"""Renders a conversation, and finds the characters that are trained on.

If the template has generation tags, they decide. Otherwise a reply is its turn in the template's loop, without the
generation prompt before it, and through the token that ends it.
"""

import functools
import re
from bisect import bisect_left
from collections.abc import Collection, Hashable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import orjson

from lmprep_common.chat import BadConversation, Span
from lmprep_common.chat.arrival import check_arrival
from lmprep_common.chat.conversation import Conversation, Json, Message, ToolCall
from lmprep_common.chat.dialect import CALL_ID, dialect_of
from lmprep_common.chat.outline import MARK, USE_TAGS, Outline, mark, no_mask, shape_of
from lmprep_common.chat.template import Rendering, Template

# Where turns must be found by rendering each prefix, the time grows with the square of a conversation's length.
MOST_MESSAGES_BY_PREFIXES = 256
_MOST_CACHED_MESSAGES = 50_000
_PIECE = re.compile(r"<[^<>]*>|\[[^][]*\]|\w+|.", re.DOTALL)  # so that half of <think> is no match
_QUESTION = Message("user", "a")
_REPLY = Message("assistant", mark(1))
_CALL = Message("assistant", "", tool_calls=(ToolCall(name="f", arguments={}, other_fields={"id": CALL_ID}),))
_RESULT = Message("tool", "c", other_fields={"tool_call_id": CALL_ID})
_ENDING_WITH = {"assistant": [_QUESTION, _REPLY], "tool": [_QUESTION, _CALL, _RESULT]}


class Rendered(NamedTuple):
    """A conversation's text, ready to tokenize."""

    text: str
    spans: list[Span]  # the characters to train on, in order
    starts: list[int]  # of each message's turn; they never fall
    lost_reasoning: int  # how many earlier replies the template wrote without their reasoning


class _Edges(NamedTuple):
    """How a reply's trained text differs from its turn."""

    header: str = ""  # the start of the turn, which is the model's prompt
    surplus: str = ""  # the end of the turn, after its end-of-turn token
    closing: str = ""  # the end-of-turn token, where the template writes it after the turn


@dataclass(kw_only=True)
class _Form:
    """What an outline tells about all conversations of its shape."""

    edges: dict[int, _Edges] = field(default_factory=dict)  # of each trained reply, if turns are needed
    by_prefixes: bool = False  # the template's loops do not show the turns
    stop: str = ""  # is added to the text, if only the next message's marker would end the last reply
    without_reasoning: frozenset[int] = frozenset()


class Renderer:
    """Renders conversations with one template. `specials` are the tokenizer's special tokens among its `added` ones."""

    def __init__(self, template: Template, specials: Collection[str], added: Collection[str], train_on: str) -> None:
        self.template = template
        self._dialect = dialect_of(template)
        self._train_on = train_on
        self._specials = tuple(specials)
        self._added = tuple(added)
        self._next_special = re.compile(rf"\s*({'|'.join(map(re.escape, specials))})")
        self._forms: dict[Hashable, _Form] = {}
        self._cached_messages = 0
        self._generation_prompt = functools.lru_cache(256)(self._find_generation_prompt)

    def render(self, conversation: Conversation) -> Rendered | None:
        """Returns None if there is nothing to train on. Raises `BadConversation` if anything would be lost."""
        trained = self._trained_replies(conversation)
        if not trained and self._train_on != "all":
            return None
        rendering = self._dialect.render(conversation)
        form = self._form_of(conversation, trained)
        text = rendering.text + form.stop
        turns = self._turns_by_prefixes(conversation, rendering, form) if form.by_prefixes else rendering.turns
        spans = self._spans(text, turns, rendering.tagged, form)
        trained_text = "".join([text[start:end] for start, end in spans])
        places = check_arrival(conversation, text, trained_text, set(trained), form.without_reasoning)
        starts = []
        start = 0
        for number, place in enumerate(places):
            start = max(start, turns[number][0] if number in turns else place)
            starts.append(start)
        return Rendered(text, spans, starts, len(form.without_reasoning))

    def _trained_replies(self, conversation: Conversation) -> tuple[int, ...]:
        messages = conversation.messages
        replies = [number for number, message in enumerate(messages) if message.role == "assistant"]
        if self._train_on == "all":
            return tuple(replies)
        if self._train_on == "last":
            replies = replies[-1:]
        return tuple([number for number in replies if messages[number].is_trained])

    def _spans(self, text: str, turns: dict[int, Span], tagged: list[Span], form: _Form) -> list[Span]:
        if self._train_on == "all":
            return [(0, len(text))]
        if self.template.has_tags:
            return _tagged_in_turns(tagged, turns, form.edges) if form.edges else tagged
        spans = []
        for number, (header, surplus, closing) in form.edges.items():
            start, end = turns.get(number, (0, 0))
            end -= len(surplus)
            if start > end or number not in turns or not text.startswith(surplus + closing, end):
                raise no_mask(f"the form of message {number + 1} depends on its words")
            spans.append((start + len(_shared(header, text, start)), end + len(closing)))
        return spans

    def _form_of(self, conversation: Conversation, trained: tuple[int, ...]) -> _Form:
        key = (shape_of(conversation, self.template.source), trained)
        form = self._forms.get(key)
        if form is None:
            if self._cached_messages > _MOST_CACHED_MESSAGES:
                self._forms.clear()
                self._cached_messages = 0
            form = self._read_outline(Outline(conversation, self.template.source), trained)
            self._forms[key] = form
            self._cached_messages += len(conversation.messages)
        return form

    def _read_outline(self, outline: Outline, trained: tuple[int, ...]) -> _Form:
        conversation = outline.conversation
        rendering = self._dialect.render(conversation)
        form = _Form()
        # A part that is missing explains more than the faults of the mask that follow from it, so it comes first.
        form.without_reasoning = outline.check_whole(rendering.text, set(trained))
        if self._train_on == "all":
            if trained and not self.template.has_tags:
                form.stop = self._missing_stop(conversation, rendering.text)
            return form

        reply_count = sum(message.role == "assistant" for message in conversation.messages)
        turns = rendering.turns
        if not self.template.has_tags or len(trained) < reply_count:
            form.edges = dict.fromkeys(trained, _Edges())
            form.by_prefixes = not turns.keys() >= set(trained)
            if form.by_prefixes:
                turns = self._turns_by_prefixes(conversation, rendering, form)
        if not self.template.has_tags:
            if trained[-1] == len(conversation.messages) - 1:
                form.stop = self._missing_stop(conversation, rendering.text)
            for number in trained:
                form.edges[number] = self._edges(conversation, rendering.text + form.stop, turns[number], number)

        text = rendering.text + form.stop
        spans = self._spans(text, turns, rendering.tagged, form)
        trained_text = "".join(text[start:end] for start, end in spans)
        outline.check_mask(text, trained_text, set(trained))
        self._require_ends(outline, trained_text, trained)
        return form

    def _edges(self, conversation: Conversation, text: str, turn: Span, number: int) -> _Edges:
        start, end = turn
        written = text[start:end]
        body = written.rstrip()
        eos = self.template.named_tokens.get("eos_token")
        if eos and not conversation.messages[number].tool_calls and eos in MARK.split(written)[-1]:
            body = written[: written.rindex(eos) + len(eos)]

        role_before = conversation.messages[number - 1].role if number else "user"
        header = self._generation_prompt(role_before, orjson.dumps(conversation.template_variables))
        if not _shared(header, text, start):  # the turn before has written it
            header = ""
        closing = "" if body.endswith(self._specials) else self._special_at(text, end)
        if closing:
            return _Edges(header=header, closing=closing)
        return _Edges(header=header, surplus=written[len(body) :])

    def _special_at(self, text: str, place: int) -> str:
        """Returns the special token that stands at `place`, with any white space before it. A BOS ends nothing."""
        match = self._next_special.match(text, place)
        if not match or match[1] == self.template.named_tokens.get("bos_token"):
            return ""
        return match[0]

    def _missing_stop(self, conversation: Conversation, text: str) -> str:
        """For a template such as GLM's, returns the marker of the message that would follow the last reply."""
        last = conversation.messages[-1]
        if last.role != "assistant" or text.rstrip().endswith(self._specials):
            return ""
        eos = self.template.named_tokens.get("eos_token")
        if eos and eos in MARK.split(text)[-1]:
            return ""
        following = _RESULT if last.tool_calls else _QUESTION
        example = [_QUESTION, _CALL if last.tool_calls else _REPLY]
        with suppress(BadConversation):
            longer = Conversation(messages=[*example, following], template_variables=conversation.template_variables)
            rendering = self._dialect.render(longer)
            shorter = self._dialect.render(replace(longer, messages=example))
            _, end = rendering.turns.get(1, (0, len(shorter.text)))
            return self._special_at(rendering.text, end)
        return ""

    def _require_ends(self, outline: Outline, trained_text: str, trained: tuple[int, ...]) -> None:
        """Refuses a reply after whose last word no added token is trained on. A model would not learn to stop."""
        pieces = MARK.split(trained_text)  # markup, a mark's number, markup, and so on
        markup_after = {}
        for number, markup in zip(pieces[1::2], pieces[2::2], strict=True):
            markup_after[outline.parts[int(number)].message] = markup
        for number in trained:
            markup = markup_after.get(number, trained_text)  # an empty reply has no mark
            if not any(token in markup for token in self._added):
                way_out = "Set chat_template to a copy that writes {{ eos_token }} after each reply"
                if self.template.has_tags:
                    way_out = f"{USE_TAGS} and its end-of-turn token"
                detail = f"no token of the tokenizer ends message {number + 1}, so a model would not learn to stop"
                raise BadConversation("no end of turn", f"{detail}. {way_out}")

    def _find_generation_prompt(self, role: str, variables: bytes) -> str:
        """Returns what the template writes, after a message of this role, to make the model reply."""
        if role in _ENDING_WITH:
            with suppress(BadConversation):
                return self._prompt_after(_ENDING_WITH[role], orjson.loads(variables))
        return self._prompt_after([_QUESTION], orjson.loads(variables))

    def _prompt_after(self, messages: list[Message], variables: Json | None) -> str:
        conversation = Conversation(messages=messages, template_variables=variables)
        plain = self._dialect.render(conversation).text
        if "add_generation_prompt" not in self.template.source:  # then it is all that precedes a reply's words
            exchange = self._dialect.render(replace(conversation, messages=[_QUESTION, _REPLY]))
            start = exchange.turns[1][0] if 1 in exchange.turns else len(_shared(plain, exchange.text, 0))
            return MARK.split(exchange.text[start:])[0].rstrip(" ")
        prompted = self._dialect.render(conversation, add_generation_prompt=True)
        _, end_of_turn = prompted.turns.get(len(messages) - 1, (0, len(prompted.text)))
        return prompted.text[min(end_of_turn, len(_shared(prompted.text, plain, 0))) :]

    def _turns_by_prefixes(self, conversation: Conversation, rendering: Rendering, form: _Form) -> dict[int, Span]:
        """Finds each trained reply's turn as the text that it adds to the messages before it."""
        messages = conversation.messages
        if len(messages) > MOST_MESSAGES_BY_PREFIXES:
            limit = f"over {MOST_MESSAGES_BY_PREFIXES} would take too long"
            raise no_mask(f"the template does not write the messages in a loop, so {limit}")
        turns = dict(rendering.turns)
        for number in form.edges:
            before = self._dialect.render(replace(conversation, messages=messages[:number])).text
            through = self._dialect.render(replace(conversation, messages=messages[: number + 1])).text
            if not rendering.text.startswith(through) or not through.startswith(before):
                raise no_mask(f"the template does not write message {number + 1} in a loop, and later ones change it")
            turns[number] = (len(before), len(through))
        return turns


def _tagged_in_turns(tagged: list[Span], turns: dict[int, Span], replies: Collection[int]) -> list[Span]:
    """Returns the generation blocks that start in the turns of these replies."""
    spans = []
    for number in replies:
        start, end = turns.get(number, (0, 0))
        spans += tagged[bisect_left(tagged, (start, 0)) : bisect_left(tagged, (end, 0))]
    return spans


def _shared(prompt: str, text: str, start: int) -> str:
    """Returns as much of the prompt as the text has at `start`."""
    if text.startswith(prompt, start):
        return prompt
    for piece in _PIECE.finditer(prompt):
        if not text.startswith(piece[0], start + piece.start()):
            return prompt[: piece.start()]
    return prompt
