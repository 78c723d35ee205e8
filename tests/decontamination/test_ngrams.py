"""The matcher against a plain set of n-grams, under the word rule as the docs state it."""

import json
import random
import sys
import unicodedata

import ftfy
import pytest
import regex
import zstandard

from lmprep_common.decontamination import words as word_rule
from lmprep_common.decontamination.ngrams import NgramIndex, Opening

UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}ー\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
ITEM = 'Natalia didn\'t sell "clips" to 48 of her well-known friends in April, and then she sold half as many.'


def words(text):
    text = unicodedata.normalize("NFKD", text).upper().casefold()
    text = regex.sub(r"(?V1)[[\p{M}\p{Cf}\p{Cc}]--[\s\x1c-\x1f]]", "", text).replace("\u02bc", "'")
    return regex.findall(rf"(?V1)[[\p{{L}}\p{{N}}]--[{UNSPACED}]]+|[\p{{L}}\p{{N}}]", text)


def runs(text, ngram):
    found = words(text)
    return [tuple(found[start : start + ngram]) for start in range(len(found) - ngram + 1)]


def plain_matches(items, texts, ngram):
    first_item = {run: number for number, item in reversed([*enumerate(items)]) for run in runs(item, ngram)}
    return [next((first_item[run] for run in runs(text, ngram) if run in first_item), -1) for text in texts]


@pytest.mark.parametrize(
    ("item", "planted"),
    [
        (ITEM, ITEM.upper()),
        (ITEM, ITEM.replace("'", "’").replace('"', "”").replace("-", " — ")),
        (ITEM, ITEM.replace("'", "\u02bc").replace(" ", "\r\n\u00a0").replace(",", "")),
        (ITEM, ITEM.replace("l", "l\u00ad").replace("48", "４８").replace(" ", "_")),
        ("Die Straße ﬁel, café İzmir ılık " * 3, "DIE STRASSE FIEL CAFE\u0301 IZMIR ILIK " * 3),
        (
            "下列哪一项是中华人民共和国的首都，请选择正确答案。",
            "题：下列哪一项 是中华人民\n共和国的首都?请选择正确答案",
        ),
        (
            "ガラスのコップがテーブルのうえにあります",
            unicodedata.normalize("NFD", "ｶﾞﾗｽのｺｯﾌﾟがテーブルのうえにあります"),
        ),
        ("다음 중 옳은 것은 " * 4, unicodedata.normalize("NFD", "다음 중 옳은 것은 " * 4)),
        ("ประเทศไทยมีประชากรประมาณเจ็ดสิบล้านคน", "ว่าประเทศไทย มีประชากร ประมาณเจ็ดสิบล้านคนแล้ว"),
    ],
)
def test_planted_items_are_found(item, planted):
    index = NgramIndex(["too short", item], 13)
    assert index.matches(["nothing", f"Before. {planted} After.", "", planted]).tolist() == [-1, 1, -1, 1]
    assert index.has_runs.tolist() == [False, True]


def test_a_run_is_whole_words_within_one_text_and_one_item():
    index = NgramIndex(["a b", "c d", "one two three"], 3)
    texts = ["a b c", "b c d", "one two", "three", "one two threes", "gone two three", "\ud800one two\0 three\0"]
    assert index.matches(texts).tolist() == [-1] * 6 + [2]
    assert index.matches([]).tolist() == []
    assert NgramIndex([], 3).matches(texts).tolist() == [-1] * 7


def test_equal_hashes_are_not_taken_for_equal_words(monkeypatch):
    monkeypatch.setattr(word_rule.Chunk, "hashes", lambda self, firsts, words: (firsts * 0).astype("u8"))
    index = NgramIndex(["a b c", "d e f"], 3)
    assert index.matches(["d e f", "a b", "c", "c b a", "x x x x x x x a b c"]).tolist() == [1, -1, -1, -1, 0]


@pytest.mark.parametrize("seed", range(12))
def test_random_texts_match_as_in_a_plain_set(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(word_rule, "_CHUNK_CHARACTERS", rng.choice([5, 64, 1 << 17]))
    ngram = [1, 2, 3, 4, 8, 13][seed % 6]
    pieces = [*"aAbßéİ中文豈한½ﬁ㍿1😀\u0301\u200b\0", *" \n.’  ", "word ", "x" * 70]
    items = ["".join(rng.choices(pieces, k=rng.randrange(6 * ngram))) for _ in range(30)]

    def part():
        item = rng.choice(items)
        return rng.choice(["".join(rng.choices(pieces, k=3)), item[rng.randrange(9) :], item[: 2 * ngram].upper()])

    texts = ["".join(part() for _ in range(rng.randrange(4))) for _ in range(60)]
    index, expected = NgramIndex(items, ngram), plain_matches(items, texts, ngram)
    assert index.matches(texts).tolist() == expected
    assert -1 in expected and max(expected) > 0
    assert index.has_runs.tolist() == [len(words(item)) >= ngram for item in items]
    assert word_rule.count_words(texts).tolist() == [len(words(text)) for text in texts]

    openings = [Opening(item, number) for number, item in enumerate(items) if len(words(item)) > ngram // 2]
    starts = {number: tuple(words(item)[:ngram]) for item, number in openings}
    for text, found in zip(texts, NgramIndex([], ngram, openings).matches(texts).tolist(), strict=True):
        held = [number for number, start in starts.items() if start in runs(text, len(start))]
        assert found in (held or [-1]), ascii(text)


@pytest.mark.slow
def test_every_character_matches_itself_and_its_other_forms():
    every = [chr(code) for code in range(sys.maxunicode + 1) if unicodedata.category(chr(code))[0] != "C"]
    changing = [c for c in every if c.upper() != c.lower() or not unicodedata.is_normalized("NFKD", c)]
    items = [" ".join(f"q{c}q" for c in changing[start : start + 40]) for start in range(0, len(changing) - 40, 40)]
    fix = ftfy.TextFixerConfig(fix_encoding=False)
    for change in (
        str,
        str.upper,
        str.lower,
        lambda t: ftfy.fix_text(t, fix),
        lambda t: unicodedata.normalize("NFKC", t),
    ):
        assert [word_rule.words_of(change(item)) for item in items] == [word_rule.words_of(item) for item in items]
    for item in items:  # as one run, so that every character counts
        assert NgramIndex([item], len(word_rule.words_of(item))).matches([item, item.upper()]).tolist() == [0, 0]


@pytest.mark.slow
def test_web_text_matches_as_in_a_plain_set(real_data):
    with zstandard.open(real_data / "web.jsonl.zst", "rt", encoding="utf-8") as file:
        texts = [json.loads(line)["text"] for line in file]
    rng = random.Random(0)
    items = [text[(start := rng.randrange(len(text))) : start + rng.randrange(50, 130)].upper() for text in texts * 2]
    expected = plain_matches(items, texts, 13)
    assert NgramIndex(items, 13).matches(texts).tolist() == expected
    assert 50 < expected.count(-1) < 900
