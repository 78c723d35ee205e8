"""Conversations to a Megatron pair, with a mask that puts the loss on the replies.

    python scripts/prepare_chat.py input=my/chats.jsonl tokenizer.path=Qwen/Qwen3-8B dry_run=true
    python scripts/prepare_chat.py input=my/chats train_on=last max_length=4096 on_too_long=truncate

A record is {"messages": [{"role": "user", "content": "..."}, ...]}, perhaps with "tools". ShareGPT, Alpaca, prompt and
completion, question and answer, and preference sets are read too. One that would lose anything is a bad record.
"""

from dataclasses import dataclass, field
from typing import Any

import lmprep_common.api as lm


@dataclass(kw_only=True)
class Settings(lm.WhereSettings, lm.TokenizingSettings):
    """A field added here is a new key."""

    input: Any = lm.sample("conversations.jsonl")
    tokenizer: lm.TokenizerSettings = lm.preset("smollm2_instruct")
    prefix: str = lm.plain_value("corpus")  # Files are named {prefix}_{messages_key}_document.bin, .idx and .mask.
    messages_key: str = lm.plain_value("messages")  # The key or column that holds the list of messages.
    prompt_key: Any = lm.plain_value(None)  # The prompt's column, or [a,list] of them to join with line breaks.
    completion_key: str | None = lm.plain_value(None)  # The reply's column.
    ignore_keys: Any = lm.plain_value(None)  # A column, or [a,list] of them, to read as if it were not there.
    # roles.NAME=ROLE says that the speaker NAME is the system, the user, the assistant or a tool.
    roles: dict[str, Any] = field(default_factory=dict)
    # Which reply of a preference set to train on. Records that are labelled the other way are dropped.
    preference: str = lm.one_of("chosen", "rejected", default="chosen")
    reasoning: str = lm.one_of("keep", "drop", default="keep")  # keep, or drop, which takes it out of the replies.
    # auto: a message that spells a token which starts or ends a turn is a bad record. match: it becomes that token.
    special_tokens: str = lm.one_of("auto", "match", default="auto")
    chat_template: str | None = lm.tracked_file(None)  # A Jinja file; null for the tokenizer's own template.
    # assistant: every reply; last: only the final one; all: every token.
    train_on: str = lm.one_of("assistant", "last", "all", default="assistant")
    max_length: int | None = lm.at_least(2, None)  # The most tokens in a conversation.
    on_too_long: str = lm.one_of("drop", "truncate", default="drop")  # drop, or truncate, which keeps the start.


def process_document(text: str, fields: lm.Fields, settings: Settings) -> str | lm.Drop:
    """Gets the conversation's fields as JSON, and the whole record. Returns such JSON, or lm.Drop("a reason")."""
    return text


def build_job(settings: Settings) -> lm.Job:
    record_keys = lm.chat_keys(settings.messages_key, settings.prompt_key, settings.completion_key)
    source = lm.read(settings, [settings.messages_key], record_keys=record_keys)
    encode = lm.chat(  # a conversation with nothing to train on is dropped
        lm.tokenizer(settings),
        settings.chat_template,
        messages_key=settings.messages_key,
        prompt_key=settings.prompt_key,
        completion_key=settings.completion_key,
        roles=settings.roles,
        preference=settings.preference,
        reasoning=settings.reasoning,
        ignore_keys=settings.ignore_keys,
        special_tokens=settings.special_tokens,
        train_on=settings.train_on,
        max_length=settings.max_length,
        on_too_long=settings.on_too_long,
    )
    steps = [lm.where(settings), lm.each(process_document, settings), encode]
    return lm.job(source, steps, lm.Megatron(settings.prefix))


def main() -> None:
    lm.main(Settings, build_job)


if __name__ == "__main__":
    main()
