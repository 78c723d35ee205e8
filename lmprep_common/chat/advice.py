"""Records that cannot be read without the user's word, and the keys that would read them."""

import re
import shlex
from collections.abc import Sequence

from lmprep_common.chat import BadConversation
from lmprep_common.chat.conversation import Json
from lmprep_common.chat.turns import turns_in
from lmprep_common.messages import some_of
from lmprep_common.reading.fields import Fields

# Beside a pair, these hold more of the prompt or another reply, and only the user knows where they belong.
MORE_PROMPT_KEYS = ("context", "passage", "input", "choices", "options")
_OTHER_REPLY_KEYS = ("solution", "response")
_REPLY_KEYS = ("completion", "response", "output", "solution", "answer")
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


def require_one_reading(record: Json, layout: str, prompt_keys: Sequence[str], reply_key: str | None = None) -> None:
    """Refuses a record of which these columns leave out a part, such as the passage that its question is about."""
    used = [key for key in prompt_keys if record.get(key)]
    more = [key for key in MORE_PROMPT_KEYS if record.get(key) and key not in used]
    replies = []
    if reply_key:
        replies = [key for key in _OTHER_REPLY_KEYS if record.get(key) and record[key] != record[reply_key]]
    if not more and not replies:
        return
    before = [key for key in more if key in ("context", "passage")]
    words = [f"prompt_key=[{','.join(dict.fromkeys(before + used + more))}]"]
    if reply_key:
        words.append(f"completion_key={replies[0] if replies else reply_key}")
    cause = f"reading it as {layout} would leave out {(more + replies)[0]!r}"
    raise BadConversation("unclear layout", f"{cause}. Name the columns, as in {shlex.join(words)}")


def require_no_reply_beside(record: Json, list_key: str) -> None:
    """Refuses a list of messages that ends in a question, if a column of the record may hold the reply."""
    for key in _REPLY_KEYS:
        if record.get(key):
            cause = f"{list_key!r} ends with the user, and reading it alone would leave out {key!r}"
            way_out = f"Name the columns, as in prompt_key={list_key} completion_key={key}"
            raise BadConversation("unclear layout", f"{cause}. {way_out}")
