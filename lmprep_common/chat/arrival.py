"""Checks that a conversation's own words are in its rendered text.

An outline shows what a template does with each part. But a template may also act on the words themselves, as those do
that cut a reply at "</think>".
"""

import json
import re
from collections.abc import Collection

from lmprep_common.chat.conversation import END_OF_THINK, Conversation, Message
from lmprep_common.chat.outline import Kind, Part, left_out

# What templates may change without loss: spacing, quoting, and the switches for reasoning that they act on.
_IGNORED = re.compile(r"""[\s\\'"]+|/(?:no_?)?think""")


class _Finder:
    """Finds words in a text. It looks first after the last find, so that a whole conversation takes one pass."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._squeezed: str | None = None
        self.start = 0  # of the last find
        self._end = 0

    def finds(self, words: str) -> bool:
        words = words.strip()
        start = self._text.find(words, self._end)
        if start >= 0:
            self.start = start
            self._end = start + len(words)
            return True
        if words in self._text:
            return True
        if self._squeezed is None:
            self._squeezed = _squeezed(self._text)
        spellings = (words, json.dumps(words, ensure_ascii=False), json.dumps(words), repr(words))
        return any(_squeezed(spelling) in self._squeezed for spelling in spellings)


def check_arrival(
    conversation: Conversation,
    text: str,
    trained_text: str,
    trained: Collection[int],
    without_reasoning: Collection[int],
) -> list[int]:
    """Refuses a conversation that has lost words. Those of the replies in `trained` must be in `trained_text`.

    Returns, for each message, a place in `text` at its words, or at those of a message before it.
    """
    anywhere = _Finder(text)
    in_mask = _Finder(trained_text)
    places = []
    for number, message in enumerate(conversation.messages):
        finder = in_mask if number in trained else anywhere
        lost = _lost_part(message, finder, number in without_reasoning)
        if lost:
            raise left_out(Part(lost, number), conversation, "cuts or changes")
        places.append(anywhere.start)
    for tool in conversation.tools or ():
        function = tool.get("function", tool)
        name = function.get("name") if isinstance(function, dict) else None
        if isinstance(name, str) and not anywhere.finds(name):
            raise left_out(Part(Kind.TOOLS, None), conversation, "leaves out some of")
    return places


def _lost_part(message: Message, finder: _Finder, is_reasoning_removed: bool) -> Kind | None:
    answer = message.content
    if message.reasoning and not is_reasoning_removed and not finder.finds(message.reasoning):
        return Kind.REASONING
    if END_OF_THINK in answer:
        thought, answer = message.parted()
        if not is_reasoning_removed and not finder.finds(thought):
            return Kind.REASONING
    if not finder.finds(answer):
        return Kind.TEXT
    for call in message.tool_calls:
        if not all(map(finder.finds, call.words())):
            return Kind.CALL
    return None


def _squeezed(text: str) -> str:
    return _IGNORED.sub("", text).casefold()
