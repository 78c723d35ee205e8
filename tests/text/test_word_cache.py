"""The proof that the table of words gives the ids of the tokenizer's own library."""

import json
import random
import sys
from pathlib import Path

import numpy as np
import pytest

from lmprep_common import UserError
from lmprep_common.settings import TokenizerSettings
from lmprep_common.text import word_cache, word_numbers
from lmprep_common.text.loading import load_tokenizer
from support import hub_file, ids_of, real_texts

T5 = "google-t5/t5-small"
BERT = "google-bert/bert-base-uncased"
OTHERS = [
    pytest.param(name, marks=pytest.mark.slow)
    for name in ("FacebookAI/xlm-roberta-base", "google-bert/bert-base-cased")
]
PIECES = [
    *"aZ1    \n\n\r\t\v\f.,'-#<>=é中，の\u0301\u0338\u200d\u0600\u0e33\uff9e\xa0\u2003\x85\x1c\0ﬁΣ😀▁\ufffd",
    *["the", "ing", "000", "----", "x" * 101, "</s>", "＜/s＞", "<unk>", "<mask>", "[SEP]", "[UNK]", "<extra_id_1>"],
]


def load(path, special_tokens="match"):
    tokenizer = load_tokenizer(TokenizerSettings(path=str(path)), special_tokens)
    assert isinstance(tokenizer._fast, word_cache.WordCache)
    return tokenizer


def encode_each(tokenizer, texts):
    ids, lengths = tokenizer.encode_batch(texts)
    return [part.tolist() for part in np.split(ids, np.cumsum(lengths))[:-1]]


@pytest.mark.parametrize("name", [T5, BERT, *OTHERS])
def test_random_and_real_text_while_the_table_fills_and_starts_anew(name, real_data, monkeypatch):
    monkeypatch.setattr(word_cache, "MOST_WORDS", 3000)
    monkeypatch.setattr(word_cache, "_WORDS_AT_ONCE", 500)
    monkeypatch.setattr(word_cache, "_STRETCH_BYTES", 40)
    generator = random.Random(0)
    tokenizer = load(name)
    for count, most_pieces in [(0, 0), (1, 0), (1000, 12), (1000, 12), (30, 400)]:
        texts = ["".join(generator.choices(PIECES, k=generator.randint(0, most_pieces))) for _ in range(count)]
        assert encode_each(tokenizer, texts) == [ids_of(text, name) for text in texts]
    texts = real_texts(real_data, "web")[:20]
    assert encode_each(tokenizer, texts) == [ids_of(text, name) for text in texts]
    assert tokenizer._fast._words.count <= 3000


@pytest.mark.parametrize("name", [T5, BERT])
def test_special_tokens_stay_text_as_without_the_table(name):
    generator = random.Random(1)
    tokenizer = load(name, "auto")
    texts = ["".join(generator.choices(PIECES, k=6)) for _ in range(1000)]
    assert encode_each(tokenizer, texts) == [tokenizer.reference_ids(text).tolist() for text in texts]


@pytest.mark.slow
@pytest.mark.parametrize("name", [T5, BERT])
def test_every_code_point_at_both_ends_of_a_word(name):
    tokenizer = load(name)
    codes = [
        *range(0x3400),
        *range(0xA000, 0xAC10),
        *range(0xF900, 0x12000),
        *range(0x1F000, 0x1F400),
        *range(0xE0000, 0xE0200),
        sys.maxunicode,
    ]
    texts = [f"{c}\u0301 {c}\u0301\n{c} a{c} .{c}." for c in map(chr, codes)]
    for text, ids in zip(texts, encode_each(tokenizer, texts), strict=True):
        assert ids == ids_of(text, name), ascii(text)


@pytest.mark.parametrize(
    "change",
    [
        {"pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"}},
        {"normalizer": {"type": "Replace", "pattern": {"String": "a b"}, "content": "c"}},
    ],
)
def test_a_tokenizer_whose_words_may_depend_on_each_other_gets_no_table(change):
    Path("made.json").write_text(json.dumps(json.loads(Path(hub_file(BERT)).read_bytes()) | change))
    assert load_tokenizer(TokenizerSettings(path="made.json"))._fast is None


def test_a_wrong_table_stops_the_job():
    tokenizer = load(BERT)
    tokenizer.encode_batch(["a cat"])
    tokenizer._fast._ids += 1
    with pytest.raises(UserError, match=r"disagree.*engine=reference"):
        tokenizer.encode_batch(["a cat"])


@pytest.mark.parametrize("limit", ["_MOST_LONG_WORD_BYTES", "_MOST_IDS"])
def test_long_words_fill_the_table_too(limit, monkeypatch):
    monkeypatch.setattr(word_cache, limit, 2000)
    tokenizer = load(BERT)
    for first in range(10**30, 10**30 + 1000, 50):
        texts = [str(number) for number in range(first, first + 50)]
        assert encode_each(tokenizer, texts) == [ids_of(text, BERT) for text in texts]
        assert tokenizer._fast._words.count <= 200


def test_words_share_a_number_only_if_they_are_equal_even_in_a_crowded_table(monkeypatch):
    monkeypatch.setattr(word_numbers, "_SLOT_BITS", 11)
    generator = random.Random(2)
    table = word_numbers.WordNumbers()
    word_of = [None]  # by number
    for _ in range(10):
        # They differ only in their last bytes, which lie around the ends of both halves of a key.
        words = [b"a" * generator.randint(0, 18) + bytes(generator.choices(b"\0\1ab", k=3)) for _ in range(500)]
        lengths = np.array([len(word) for word in words])
        ends = np.cumsum(lengths)
        numbers, new = table.number(b"".join(words) + bytes(word_numbers.KEY_BYTES), ends - lengths, ends)
        word_of += [words[place] for place in new]
        assert [word_of[number] for number in numbers] == words
    assert len(set(word_of)) == len(word_of) > 1000
