"""The proof that the fast splitter finds the sentences that NLTK does."""

import random

import pytest

from lmprep_common import UserError
from lmprep_common.text import fast_punkt
from lmprep_common.text.sentences import sentence_splitter
from support import real_texts

PIECES = [
    *["word", "The", "Mr", "U.S", "etc", "J", "a", "12", "3.5", "No", "Jan", "e.g", "well-Dr", "é", "中", "i", "who"],
    *[". ", "word. ", " and. The ", ' and." ', " and.” ", " and. “"] * 4,
    *".....??!!     \n\n\t\r\xa0\x1c\u2003\"'()[]}“”’«,;:-*@_",
    *["--", "...", ". . .", '." ', ".) ", "\n\n"],
]


@pytest.mark.parametrize("keep_newlines", [False, True])
def test_made_up_trouble(keep_newlines, punkt):
    generator = random.Random(0)
    fast = sentence_splitter(keep_newlines)
    nltks = sentence_splitter(keep_newlines, use_fast_path=False)
    assert nltks.__self__.__module__.startswith("nltk") and fast.__module__.startswith("lmprep_common")
    for _ in range(3000):
        text = "".join(generator.choices(PIECES, k=generator.randint(0, 16)))
        assert fast(text) == nltks(text), ascii(text)


def test_every_abbreviation_and_collocation(punkt):
    from nltk.tokenize.punkt import PunktTokenizer

    nltks = PunktTokenizer()
    fast = sentence_splitter(keep_newlines=False)
    pairs = [*nltks._params.collocations, *((word, "the") for word in nltks._params.abbrev_types)]
    for first, second in pairs:
        text = f"See {first}. {second} and {first.title()}. {second.title()} now.".replace("##number##", "7")
        assert fast(text) == nltks.tokenize(text), text


@pytest.mark.slow
@pytest.mark.parametrize("keep_newlines", [False, True])
def test_real_text(keep_newlines, real_data, punkt):
    texts = real_texts(real_data, "web")[:150] + real_texts(real_data, "mixed")[::160]
    nltks = sentence_splitter(keep_newlines, use_fast_path=False)
    assert list(map(sentence_splitter(keep_newlines), texts)) == list(map(nltks, texts))


def test_a_disagreement_stops_the_job(punkt, monkeypatch):
    monkeypatch.setattr(fast_punkt.FastPunkt, "_ends_sentence", lambda self, context: True)
    with pytest.raises(UserError, match=r"NLTK disagree.*engine=reference"):
        sentence_splitter(keep_newlines=False)("Ask Mr. Smith about it.")
