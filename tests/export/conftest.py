import numpy as np
import pytest
from export.helpers import CHAT_TOKENIZER, chunks, cut, job

from support import made_up_texts, megatron_documents, write_jsonl


@pytest.fixture(scope="session")
def made(tmp_path_factory):
    """For tests that only read: texts by GPT-2 (plain) and by the chat tokenizer (prose), and conversations (chat)."""
    folder = tmp_path_factory.mktemp("made")
    roles = ["user", "assistant"] * 2
    talks = [
        {"messages": [{"role": role, "content": text} for role, text in zip(roles, some, strict=False)]}
        for some in chunks(made_up_texts(90, 1, 6), 4)
    ]
    write_jsonl(folder / "texts.jsonl", made_up_texts(300))
    write_jsonl(folder / "talks.jsonl", talks)
    job("prepare_megatron", f"{folder}/texts.jsonl", folder / "plain")
    job("prepare_megatron", f"{folder}/texts.jsonl", folder / "prose", tokenizer=CHAT_TOKENIZER)
    job("prepare_chat", f"{folder}/talks.jsonl", folder / "chat")
    return folder


@pytest.fixture
def talks(made):
    """Each conversation's ids, with -100 in its labels where the mask is 0."""
    conversations = megatron_documents(made / "chat" / "corpus_messages_document")
    masks = cut(list((made / "chat" / "corpus_messages_document.mask").read_bytes()), list(map(len, conversations)))
    assert all(0 < sum(mask) < len(mask) for mask in masks)
    return [(ids, np.where(mask, ids, -100).tolist()) for ids, mask in zip(conversations, masks, strict=True)]
