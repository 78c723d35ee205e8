"""Folders whose configuration matters, against transformers, which cannot be installed beside tokenizers 1.x."""

import json
import shutil
from pathlib import Path

import pytest
import sentencepiece

from lmprep_common import UserError
from lmprep_common.settings import TokenizerSettings
from lmprep_common.text.loading import load_tokenizer, open_tokenizer
from lmprep_common.text.tokenizer_files import TokenizerFile
from support import GPT2, TINY_FILE, hub_file

PAIR = (GPT2, "GPT2Tokenizer", "vocab.json", "merges.txt")
BERT = ("google-bert/bert-base-uncased", "BertTokenizer", "vocab.txt")
WHOLE = (GPT2, "PreTrainedTokenizerFast", "tokenizer.json")
LLAMA = (None, "LlamaTokenizer", "tokenizer.model")
END = {"content": "<|end|>", "special": True, "lstrip": False, "rstrip": False, "normalized": False}
THINK = END | {"content": "<think>", "special": False}
# None has two spaces in a row, which transformers' conversion of a .model merges otherwise than SentencePiece does.
TEXTS = [
    "The café, 中文 12<|end|> again",
    "a<think>b <think> c<think><think>\n d</s>e",
    "<think>First",
    "x <|end|> y<|endoftext|> z <tool> <|endoftext|>",
]


def write_folder(kind, config, real_data, **others):
    repository, class_name, *names = kind
    for name in names:
        shutil.copy(hub_file(repository, name) if repository else real_data / "mistral.tokenizer.model", name)
    for name, content in (others | {"tokenizer_config": config | {"tokenizer_class": class_name}}).items():
        Path(f"{name}.json").write_text(json.dumps(content))


def adding(first_id, *tokens):
    return {"added_tokens_decoder": {str(token_id): token for token_id, token in enumerate(tokens, first_id)}}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "config", "others"),
    [
        (PAIR, {"eos_token": "<|end|>"} | adding(50257, END), {}),
        (
            PAIR,
            {"eos_token": "<|endoftext|>"},
            {"special_tokens_map": {"eos_token": END}, "added_tokens": {"<|end|>": 50257}},
        ),
        (PAIR, {"add_prefix_space": True}, {}),
        (BERT, {"do_lower_case": False, "eos_token": "[MASK]"}, {}),
        (BERT, {"strip_accents": False, "tokenize_chinese_chars": False, "eos_token": "[SEP]"}, {}),
        (LLAMA, {"eos_token": "<s>", "bos_token": "</s>"}, {}),
        (WHOLE, {"eos_token": "<|end|>"} | adding(50257, THINK, END | {"lstrip": True, "rstrip": True}), {}),
        (WHOLE, {"eos_token": "<|end|>"} | adding(50300, END, THINK), {}),
        (WHOLE, {"eos_token": "<|end|>", "additional_special_tokens": ["<tool>"]}, {}),
        (WHOLE, {"eos_token": "<|endoftext|>"}, {"added_tokens": {"<think>": 50257}}),
        (WHOLE, {"eos_token": "<|endoftext|>"} | adding(50256, END | {"content": "<|endoftext|>", "lstrip": True}), {}),
        (LLAMA, {"eos_token": "<|end|>"} | adding(32000, THINK, END | {"lstrip": True, "rstrip": True}), {}),
        (LLAMA, {"legacy": True} | adding(32000, THINK, END), {}),
        (LLAMA, {}, {"added_tokens": {"<think>": 32000}}),
    ],
)
def test_ids_and_eos_are_those_of_transformers(kind, config, others, real_data):
    import transformers

    write_folder(kind, config, real_data, **others)
    theirs = getattr(transformers, kind[1]).from_pretrained(".")
    expected = [theirs.encode(text, add_special_tokens=False) for text in TEXTS]
    ours = load_tokenizer(TokenizerSettings(path=".", declared_eos=True), "match")
    assert (ours.eos_id, ours.max_id) == (theirs.eos_token_id, len(theirs) - 1)
    assert [ours.encode(text).tolist() for text in TEXTS] == expected
    saved = open_tokenizer(TokenizerFile("saved", ours.saved), TokenizerSettings(), "match", "reference")
    assert [saved.encode(text).tolist() for text in TEXTS] == expected


@pytest.mark.parametrize("path", [".", "tokenizer.model"])
def test_a_model_gains_the_tokens_beside_it_unless_told_not_to(path, real_data):
    write_folder(LLAMA, adding(32000, THINK, END), real_data)
    plain = sentencepiece.SentencePieceProcessor(model_file="tokenizer.model")
    text = "a<think> b<|end|>"
    tokenizer = load_tokenizer(TokenizerSettings(path=path), "auto")
    assert tokenizer.encode(text).tolist() == [*plain.encode("a"), 32000, *plain.encode("b<|end|>")]
    assert tokenizer.decode(tokenizer.encode(text)) == text
    assert sentencepiece.SentencePieceProcessor(model_proto=tokenizer.saved).encode(text) == plain.encode(text)
    without = load_tokenizer(TokenizerSettings(path=path, added_tokens=False), "auto")
    assert without.encode(text).tolist() == plain.encode(text)
    assert without.saved == Path("tokenizer.model").read_bytes()


@pytest.mark.parametrize("config", [adding(32005, THINK), adding(0, END | {"content": "<s>"}), adding(900, THINK)])
def test_a_configuration_that_numbers_a_model_otherwise_is_refused(config, real_data):
    write_folder(LLAMA, config, real_data)
    with pytest.raises(UserError, match=r"does not fit.*tokenizer.added_tokens=false"):
        load_tokenizer(TokenizerSettings(path="."))


def test_a_tokenizer_json_changes_only_if_its_configuration_adds_something():
    shutil.copy(TINY_FILE, "tokenizer.json")
    same = END | {"content": "<|endoftext|>"}
    Path("tokenizer_config.json").write_text(json.dumps({"pad_token": "[PAD]"} | adding(299, same)))
    assert load_tokenizer(TokenizerSettings(path=".")).saved == TINY_FILE.read_bytes()
    Path("tokenizer_config.json").write_text(json.dumps(adding(299, same, THINK)))
    assert load_tokenizer(TokenizerSettings(path="."), "auto").encode("<think>").tolist() == [300]
    assert load_tokenizer(TokenizerSettings(path=".", added_tokens=False)).saved == TINY_FILE.read_bytes()
    Path("tokenizer_config.json").write_text('{"added_tokens_decoder": {"300": "<think>"}}')
    with pytest.raises(UserError, match="must give each id an object"):
        load_tokenizer(TokenizerSettings(path="."))
