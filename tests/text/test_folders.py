"""Folders without a tokenizer.json, against transformers, which cannot be installed beside tokenizers 1.x."""

import json
import shutil
from pathlib import Path

import pytest
import transformers

from lmprep_common.settings import TokenizerSettings
from lmprep_common.text.tokenizer import load_tokenizer
from support import GPT2, hub_file

PAIR, BERT = (
    (GPT2, "GPT2Tokenizer", "vocab.json", "merges.txt"),
    ("google-bert/bert-base-uncased", "BertTokenizer", "vocab.txt"),
)
END = {"content": "<|end|>", "special": True, "lstrip": False, "rstrip": False, "normalized": False}


@pytest.mark.parametrize(
    ("kind", "config", "others"),
    [
        (PAIR, {"eos_token": "<|end|>", "added_tokens_decoder": {"50257": END}}, {}),
        (
            PAIR,
            {"eos_token": "<|endoftext|>"},
            {"special_tokens_map": {"eos_token": END}, "added_tokens": {"<|end|>": 50257}},
        ),
        (PAIR, {"add_prefix_space": True}, {}),
        (BERT, {"do_lower_case": False, "eos_token": "[MASK]"}, {}),
        (BERT, {"strip_accents": False, "tokenize_chinese_chars": False, "eos_token": "[SEP]"}, {}),
        ((None, "LlamaTokenizer", "tokenizer.model"), {"eos_token": "<s>", "bos_token": "</s>"}, {}),
    ],
)
def test_ids_and_eos_are_those_of_transformers(kind, config, others, real_data):
    repository, class_name, *names = kind
    for name in names:
        shutil.copy(hub_file(repository, name) if repository else real_data / "mistral.tokenizer.model", name)
    for name, content in (others | {"tokenizer_config": config | {"tokenizer_class": class_name}}).items():
        Path(f"{name}.json").write_text(json.dumps(content))
    ours, theirs = load_tokenizer(TokenizerSettings(path=".")), getattr(transformers, class_name).from_pretrained(".")
    text = "The café, 中文 12<|end|> again"
    assert ours.eos_id == theirs.eos_token_id
    assert ours.encode(text).tolist() == theirs.encode(text, add_special_tokens=False)
