"""Mistral's tekken.json, against tiktoken, which is the engine of mistral-common, and against that library itself."""

import base64
import importlib.util
import json
import random
import shutil
from pathlib import Path

import pytest

from lmprep_common.settings import TokenizerSettings
from lmprep_common.text.loading import load_tokenizer
from lmprep_common.text.split_patterns import TEKKEN
from support import DOCS, needs, real_texts, texts_of


@pytest.mark.parametrize("engine", ["auto", "reference"])
def test_a_made_up_file_gives_tiktokens_ids_after_its_special_tokens(engine):
    needs(importlib.util.find_spec("tiktoken"), "tiktoken is not installed")
    import tiktoken

    generator = random.Random(0)
    tokens = [bytes([byte]) for byte in range(256)]
    parts = [b"a", b"b", b" ", b"\xc3", b"\xa9"]
    while len(tokens) < 340:
        token = generator.choice(parts) + generator.choice(parts)
        if token not in tokens and len(token) < 6:
            tokens.append(token)
            parts.append(token)
    tekken = {
        "config": {"pattern": TEKKEN[0], "default_vocab_size": 330, "default_num_special_tokens": 10, "version": "v11"},
        "vocab": [{"rank": rank, "token_bytes": base64.b64encode(token).decode()} for rank, token in enumerate(tokens)],
        "special_tokens": [{"rank": rank, "token_str": name} for rank, name in enumerate(["<unk>", "<s>", "</s>"])],
    }
    Path("tekken.json").write_text(json.dumps(tekken, indent=1))
    ranks = {token: rank for rank, token in enumerate(tokens[:320])}
    theirs = tiktoken.Encoding("made-up", pat_str=TEKKEN[0], mergeable_ranks=ranks, special_tokens={})
    ours = load_tokenizer(TokenizerSettings(path="."), "auto", engine)
    assert (ours.start_ids, ours.eos_id, ours.vocab_size) == ([1], 2, 330)
    for _ in range(1000):
        text = "".join(generator.choices([*"aaabbb  é1\n", "</s>", "<SPECIAL_5>"], k=20))
        assert ours.encode(text).tolist() == [rank + 10 for rank in theirs.encode(text)], ascii(text)


@pytest.mark.slow
def test_a_published_file_gives_the_ids_of_mistral_common(real_data):
    needs(importlib.util.find_spec("mistral_common"), "mistral-common is not installed")
    import mistral_common
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer

    shutil.copy(Path(mistral_common.__file__).parent / "data" / "tekken_240718.json", "tekken.json")
    theirs = Tekkenizer.from_file("tekken.json")
    ours = load_tokenizer(TokenizerSettings(path="."), "auto")
    assert [ours.id_to_token(token_id) for token_id in range(1000)] == theirs.vocab()[:1000]
    for text in [*texts_of(DOCS), *real_texts(real_data, "web")[:200], "<s>[INST] 中文 [/INST]</s>"]:
        assert [*ours.start_ids, *ours.encode(text).tolist(), ours.eos_id] == theirs.encode(text, bos=True, eos=True)
