"""What to tell a user whose record fits no layout."""

import re
import shlex

from lmprep_common.chat.turns import turns_in
from lmprep_common.messages import some_of
from lmprep_common.reading.fields import Fields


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
    longest = sorted(texts, key=lambda key: len(fields[key]))[-2:]
    prompt, reply = (key for key in texts if key in longest)
    return f"{keys}. Name its columns, as in {shlex.join([f'prompt_key={prompt}', f'completion_key={reply}'])}"
