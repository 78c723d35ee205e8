"""Which characters of a rendered conversation are trained on.

Without generation tags, a reply is its turn, less the generation prompt before it and the white space after it.
What is template and what is message is read from an outline: the conversation with a mark for each message's words.
"""

import functools
import re
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

import orjson

from lmprep_common.chat import BadConversation, Span
from lmprep_common.chat.records import REASONING_KEYS, Message, Tools
from lmprep_common.chat.template import Template

_MARK = re.compile(r"90417(\d{6})71409")  # digits survive any escaping and change of case
_PIECE = re.compile(r"<[^<>]*>|\[[^][]*\]|\w+|.", re.DOTALL)  # so that half of <think> is no match
_CALL = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {}}}
_USER, _REPLY = {"role": "user", "content": "a"}, {"role": "assistant", "content": "9041700000171409"}
_ENDING_WITH: dict[str, list[Message]] = {
    "assistant": [_USER, _REPLY],
    "tool": [_USER, _REPLY | {"tool_calls": [_CALL]}, {"role": "tool", "content": "c", "tool_call_id": _CALL["id"]}],
}


class _Edges(NamedTuple):
    header: str  # the start of the turn, which is the model's prompt
    surplus: str  # the end of the turn, after its end-of-turn token
    closing: str  # the end-of-turn token, where the template writes it after the turn


class Replies:
    def __init__(self, source: str, named_tokens: dict[str, str], specials: list[str], train_on: str) -> None:
        self.template, self._train_on, self._specials = Template(source, named_tokens), train_on, tuple(specials)
        self._next_special = re.compile(rf"\s*({'|'.join(map(re.escape, specials))})")
        self._outline = functools.lru_cache(256)(self._read_outline)
        self._prompt_after = functools.cache(self._find_prompt)

    def find(self, messages: list[Message], tools: Tools) -> tuple[str, list[Span], bool]:
        """The text, its trained spans, and whether the template has used every message and tool."""
        text, turns, tagged = self.template.render(messages, tools)
        replies = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
        chosen = [n for n in replies[-1 if self._train_on == "last" else 0 :] if messages[n].get("weight") != 0]
        needs_turns = self._train_on != "all" and not (self.template.has_tags and chosen == replies)
        marked = orjson.dumps([[_marked(*pair) for pair in enumerate(messages)], tools])
        is_whole, by_prefixes, edges = self._outline(marked, needs_turns)
        if not needs_turns:
            return text, [(0, len(text))] if self._train_on == "all" else tagged, is_whole
        spans = []
        for number in filter(edges.__contains__, chosen):
            start, end = (
                self._between_prefixes(text, messages, tools, number) if by_prefixes else turns.get(number, (0, 0))
            )
            header, surplus, closing = edges[number]
            if self.template.has_tags:
                spans += [span for span in tagged if start <= span[0] < end]
            elif start < end and text.startswith(surplus + closing, end - len(surplus)):
                spans.append((start + len(_shared(header, text, start)), end - len(surplus) + len(closing)))
            else:
                raise _no_mask(f"the form of message {number + 1} depends on its words")
        return text, sorted(span for span in spans if span[0] < span[1]), is_whole

    def _read_outline(self, marked: bytes, needs_turns: bool) -> tuple[bool, bool, dict[int, _Edges]]:
        messages, tools = orjson.loads(marked)
        text, turns, _ = self.template.render(messages, tools)
        marks = Counter(map(int, _MARK.findall(text)))
        left_out = {n for n, message in enumerate(messages) if message.get("content")} - marks.keys()
        calling = {n for n, message in enumerate(messages) if "tool_calls" in message}
        needed = ["tools"] * bool(tools) + ["tool_calls"] * bool(calling)
        is_whole = not left_out and all(name in self.template.source for name in needed)
        replies = [n for n, message in enumerate(messages) if message["role"] == "assistant" and needs_turns]
        replies = [n for n in replies if n in turns or n in calling or n not in left_out]
        by_prefixes, edges = not turns.keys() >= set(replies), {}
        for number in replies:
            start, end = self._between_prefixes(text, messages, tools, number) if by_prefixes else turns[number]
            turn = text[start:end]
            if not self.template.has_tags and list(map(int, _MARK.findall(turn))) != [number] * marks[number]:
                raise _no_mask(f"the template mixes message {number + 1} with others")
            body, eos = turn.rstrip(), self.template.special_tokens.get("eos_token")
            if eos and number not in calling and eos in _MARK.split(turn)[-1]:
                body = turn[: turn.rindex(eos) + len(eos)]
            prompt = self._prompt_after(messages[number - 1]["role"] if number else "user")
            header = prompt if _shared(prompt, text, start) else ""  # else the turn before has written it
            edges[number] = _Edges(header, turn[len(body) :], "")
            if not body.endswith(self._specials):
                following = self._next_special.match(text, end)
                if following and following[1] != self.template.special_tokens.get("bos_token"):
                    edges[number] = _Edges(header, "", text[end : following.end()])
        return is_whole, by_prefixes, edges

    def _find_prompt(self, role: str) -> str:
        """What the template writes, after a message of this role, to make the model reply."""
        if role in _ENDING_WITH:
            with suppress(BadConversation):
                return self._prompt(_ENDING_WITH[role])
        return self._prompt([_USER])

    def _prompt(self, messages: list[Message]) -> str:
        plain, prompted = (self.template.render(messages, None, prompt) for prompt in (False, True))
        if "add_generation_prompt" not in self.template.source:  # then it is all that precedes a reply's words
            text, turns, _ = self.template.render([_USER, _REPLY], None)
            return _MARK.split(text[turns.get(1, (len(_shared(plain.text, text, 0)),))[0] :])[0].rstrip(" ")
        end = prompted.turns.get(len(messages) - 1, (0, len(prompted.text)))[1]
        return prompted.text[min(end, len(_shared(prompted.text, plain.text, 0))) :]

    def _between_prefixes(self, text: str, messages: list[Message], tools: Tools, number: int) -> Span:
        """For a template whose loop does not write the messages out one by one. It takes more renderings."""
        before, through = (self.template.render(messages[:count], tools).text for count in (number, number + 1))
        if not text.startswith(through) or not through.startswith(before):
            raise _no_mask(f"the template does not write message {number + 1} in a loop, and later ones change it")
        return len(before), len(through)


def _marked(number: int, message: Message) -> Message:
    mark = f"90417{number:06}71409"
    marked = message | {key: mark for key in ("content", *REASONING_KEYS) if message.get(key)}
    return marked | {"content": [{"type": "text", "text": mark}]} if type(message.get("content")) is list else marked


def _shared(prompt: str, text: str, start: int) -> str:
    """As much of the prompt as the text has at `start`."""
    if text.startswith(prompt, start):
        return prompt
    return prompt[: next(m.start() for m in _PIECE.finditer(prompt) if not text.startswith(m[0], start + m.start()))]


def _no_mask(cause: str) -> BadConversation:
    return BadConversation("no mask", f"{cause}. Set chat_template to a copy with generation tags around each reply")
