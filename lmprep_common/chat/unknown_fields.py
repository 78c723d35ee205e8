"""Refuses a record that has sentences under a name that nothing reads. leftovers.py does so for the known names.

A short value, such as an id or a category, is taken for a note about the conversation.
"""

import shlex
from collections.abc import Collection, Sequence
from typing import Any

from lmprep_common.chat import BadConversation
from lmprep_common.chat.conversation import Conversation
from lmprep_common.chat.outline import is_named
from lmprep_common.reading.fields import Fields

_REASON = "unclear layout"
_LEAST_WORDS = 8
_LEAST_UNSPACED_CHARACTERS = 20  # of a language that is written without spaces
_SECOND_NAMES = ("value", "text", "thinking", "reasoning")  # of what a message has under its first name


def require_none_in_columns(fields: Fields, known: Collection[str], read: Sequence[str], written: str) -> None:
    """For a prompt and a reply whose columns were guessed. `read` has those of the prompt, and then the reply's."""
    unknown = [name for name in fields if name not in known and name in fields]  # A table may have a name twice.
    lost = [name for name in unknown if any(text.strip() not in written for text in _sentences_in(fields[name]))]
    if not lost:
        return
    filled = [name for name in read if fields.get(name)]
    # Many sets also hold the whole record in some template, as Alpaca's `text` does.
    lost = [name for name in lost if not all(str(fields[key]).strip() in fields[name] for key in filled)]
    if not lost:
        return
    prompt = [lost[0], *(name for name in filled if name != read[-1])]
    naming = shlex.join([f"prompt_key=[{','.join(prompt)}]", f"completion_key={read[-1]}"])
    ignoring = shlex.quote(f"ignore_keys=[{','.join(lost)}]")
    raise BadConversation(
        _REASON,
        f"reading it would leave out the sentences in {lost[0]!r}. Name the columns, as in {naming}, or do without "
        f"it, as in {ignoring}",
    )


def require_none_in_messages(conversation: Conversation, template_source: str, ignored: Collection[str]) -> None:
    """A message's other fields reach the template, which may have no use for them."""
    for number, message in enumerate(conversation.messages):
        for name, value in (message.other_fields or {}).items():
            if not value or name in ignored:
                continue
            if name in _SECOND_NAMES:
                texts = [str(value)]
            elif is_named(name, template_source):
                continue
            elif name.endswith(("_call", "_calls")):
                texts = [str(value)]
            else:
                texts = _sentences_in(value)
            if any(text.strip() not in f"{message.reasoning or ''}{message.content}" for text in texts):
                raise BadConversation(
                    _REASON,
                    f"{name[:40]!r} of message {number + 1} would be left out. Put that into the message in "
                    f"process_document, or do without it, as in {shlex.quote(f'ignore_keys=[{name[:40]}]')}",
                )


def _sentences_in(value: Any) -> list[str]:
    """Returns a text, or those in a list, if they are long enough to say something."""
    items = value if isinstance(value, list) else [value]
    return [item for item in items if isinstance(item, str) and _is_sentence(item)]


def _is_sentence(text: str) -> bool:
    if len(text.split(maxsplit=_LEAST_WORDS)) >= _LEAST_WORDS:
        return True
    return not text.isascii() and len(text) - len(text.encode("ascii", "ignore")) >= _LEAST_UNSPACED_CHARACTERS
