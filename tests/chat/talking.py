"""Small conversations and templates, and a way to see a mask."""

import itertools
from pathlib import Path

from support import reference

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "{% if add_generation_prompt %}assistant:{% endif %}"
PLAIN = "{% for m in messages %}{{ m.role }}:{{ m.content }}<|im_end|>\n{% endfor %}" + PROMPT


def talk(*texts, **more):
    roles = itertools.cycle(["user", "assistant"])
    return {"messages": [{"role": next(roles), "content": text} for text in texts], **more}


def template(source):
    Path("mine.jinja").write_text(source)
    return "mine.jinja"


def shown(result):
    """Each conversation's text, with its trained tokens in «»."""
    texts = []
    for ids, mask in zip(*result[:2], strict=True):
        text = ""
        for is_trained, pairs in itertools.groupby(zip(mask, ids, strict=True), lambda pair: pair[0]):
            words = reference(SMOL).decode([token for _, token in pairs], skip_special_tokens=False)
            text += f"«{words}»" if is_trained else words
        texts.append(text)
    return texts
