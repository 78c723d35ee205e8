"""Conversations to a Megatron pair, with a mask that puts the loss on the replies.

    python scripts/prepare_chat.py input=my/chats.jsonl tokenizer.path=Qwen/Qwen3-8B dry_run=true
    python scripts/prepare_chat.py input=my/chats train_on=last max_length=4096 on_too_long=truncate

A record is {"messages": [{"role": "user", "content": "..."}, ...]}, perhaps with "tools"; or ShareGPT's
{"conversations": [{"from": "human", "value": "..."}, ...]}; or {"prompt": "...", "completion": "..."}.
"""

from dataclasses import dataclass
from typing import Any

import lmprep_common.api as lm


@dataclass(kw_only=True)
class Settings(lm.TokenSettings):
    """A field added here is a new key."""

    input: Any = lm.sample("conversations.jsonl")
    tokenizer: lm.TokenizerSettings = lm.preset("smollm2_instruct")
    prefix: str = "corpus"  # Files are named {prefix}_{messages_key}_document.bin, .idx and .mask.
    messages_key: str = "messages"  # The key or column that holds the list of messages.
    chat_template: str | None = lm.tracked_file(None)  # A Jinja file; null for the tokenizer's own template.
    # assistant: every reply; last: only the final one; all: every token.
    train_on: str = lm.one_of("assistant", "last", "all", default="assistant")
    max_length: int | None = lm.at_least(2, None)  # The most tokens in a conversation.
    on_too_long: str = lm.one_of("drop", "truncate", default="drop")  # drop, or truncate, which keeps the start.

    text_key: str = lm.one_of("text", default="text")  # Not for chat: see messages_key.
    ftfy: bool = lm.one_of(False, default=False)  # Not for chat: messages reach the template as they are.
    normalizer: str | None = lm.one_of(None, default=None)  # Not for chat.
    special_tokens: str = lm.one_of("match", default="match")  # Always match, as transformers does. It is counted.


def process_document(text: str, fields: lm.Fields, settings: Settings) -> str | lm.Drop:
    """Gets the conversation's fields as JSON, and the whole record. Returns such JSON, or lm.Drop("a reason")."""
    return text


def build_job(settings: Settings) -> lm.Job:
    source = lm.read(settings, [settings.messages_key], record_keys=lm.chat_keys(settings.messages_key))
    encode = lm.chat(  # a conversation with nothing to train on is dropped
        lm.tokenizer(settings),
        settings.chat_template,
        messages_key=settings.messages_key,
        train_on=settings.train_on,
        max_length=settings.max_length,
        on_too_long=settings.on_too_long,
    )
    return lm.job(source, [lm.each(process_document, settings), encode], lm.Megatron(settings.prefix))


def main() -> None:
    lm.main(Settings, build_job)


if __name__ == "__main__":
    main()
