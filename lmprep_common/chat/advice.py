"""The keys that would read a record which fits no layout."""

import re
import shlex

from lmprep_common.chat.turns import turns_in
from lmprep_common.messages import some_of
from lmprep_common.reading.fields import Fields

_PROMPT_NAME = re.compile(r"^q$|question|query|prompt|instruction|input|problem|user|human", re.IGNORECASE)
_REPLY_NAME = re.compile(r"^a$|answer|reply|response|output|completion|solution|target|assistant", re.IGNORECASE)


def how_to_read(fields: Fields) -> str:
    """Names the keys of a record that fits no layout, and the words of a command that would read it."""
    keys = f"The record's keys are {some_of([repr(key) for key in fields], 20) or 'none'}"
    texts = []
    for key in fields:
        value = fields.get(key)
        if turns_in(value):
            return f"{keys}. Give {shlex.quote(f'messages_key={key}')}"
        if isinstance(value, str) and not re.search(r"(^|_)(id|uuid|url)$", key, re.IGNORECASE):
            texts.append(key)
    if len(texts) < 2:
        return f"{keys}. Convert it in process_document, or tokenize plain text with prepare_megatron.py"
    prompt, reply = _likely_columns({key: fields[key] for key in texts})
    return f"{keys}. Name its columns, as in {shlex.join([f'prompt_key={prompt}', f'completion_key={reply}'])}"


def _likely_columns(texts: dict[str, str]) -> list[str]:
    """Guesses the prompt's column and the reply's: by their names, or else as the two longest in their order."""
    prompts = [key for key in texts if _PROMPT_NAME.search(key) and "system" not in key.lower()]
    replies = [key for key in texts if _REPLY_NAME.search(key) and key not in prompts]
    if prompts and replies:
        return [prompts[0], replies[0]]
    longest = sorted(texts, key=lambda key: len(texts[key]), reverse=True)[:2]
    return [key for key in texts if key in longest]
