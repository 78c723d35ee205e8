import random
import re

import ftfy
import pytest

from lmprep_common.text import ftfy_shortcut, versions
from lmprep_common.text.cleaner import Cleaner
from support import real_texts

NORMALIZERS = [None, "NFC", "NFKC"]
WORDS = ["é", "naïve", "à la", "Привет", "中文", "“quoted”", "it’s", "—", "€5", "½", "😀", "ñ", "İ", "ß", "…", "ا"]
PIECES = [
    *WORDS,
    *(word.encode().decode(codec, "replace") for word in WORDS for codec in ("latin-1", "cp1252", "cp1251", "cp437")),
    *(word.encode().decode("latin-1").encode().decode("latin-1") for word in WORDS),
    *[
        "&amp;",
        "&lt;",
        "&gt;",
        "&eacute;",
        "&#233;",
        "&#x27;",
        "&#10;",
        "&#13;",
        "&nbsp;",
        "&amp;amp;",
        "&",
        "amp;",
        ";",
    ],
    *[
        "<",
        ">",
        "<b>",
        "＜",
        "＆",
        "；",
        "﹠",
        "Ａ",
        "ﬁ",
        "ŉ",
        "ǳ",
        "\u3000",
        "ﾞ",
        "ｶ",
        "\u212b",
        "\u037e",
        "\u1100",
        "\u1161",
    ],
    *["\0", "\x07", "\x0b", "\x1b", "[31m", "\x1b[0m", "\x1c", "\x7f", "\x80", "\x85", "\x93", "\ufeff", "\u206a"],
    # Mojibake of a surrogate pair, of half of one and of a line break; escape codes that a repair would complete.
    *["í\xa0½í¸\x80", "í\xa0½", "â€¨", "\x1b\0[0m", "\x1b［0m", "&#x1b;", "&#xd83d;", "\x81"],
    *"\u02bc‘’‚‛“”„‟'\"",
    *"\u0301\u0308\u0323\u0338\u0344\ufffd?\xa0\xadÃÂâÐÎœŒ€™°",
    *["\n", "\n", "\r", "\r\n", "\u2028", "\u2029", " ", " ", " ", "a", "e", "A", "x y", "1", "."],
]


@pytest.mark.parametrize("normalizer", NORMALIZERS)
def test_equals_ftfy_on_made_up_trouble(normalizer):
    generator, fix = random.Random(str(normalizer)), Cleaner(True, normalizer).fix
    for _ in range(3_000):
        text = "".join(generator.choices(PIECES, k=generator.randint(1, 9)))
        assert fix(text) == ftfy.fix_text(text, normalization=normalizer), ascii(text)


@pytest.mark.slow
@pytest.mark.parametrize("normalizer", NORMALIZERS)
def test_equals_ftfy_on_every_character_of_the_basic_plane(normalizer):
    cleaner = Cleaner(True, normalizer)
    texts = [f"’{chr(code)}a" for code in range(0x10000)]
    expected = {text: ftfy.fix_text(text, normalization=normalizer) for text in texts}
    assert {text: cleaner.fix(text) for text in texts} == expected
    # Jobs take this way, which screens a whole batch of UTF-8 at once.
    valid = texts[:0xD800] + texts[0xE000:]
    assert cleaner.fix_batch([text.encode() for text in valid]) == [expected[text].encode() for text in valid]


def test_equals_ftfy_on_a_line_that_it_cuts():
    text = "a" * 999_999 + "e\u0301 &amp;"
    assert Cleaner(True, "NFC").fix(text) == ftfy.fix_text(text) != text[:999_999] + "é &"


@pytest.mark.slow
@pytest.mark.parametrize(("corpus", "step"), [("web", 1), ("mixed", 30)])
def test_equals_ftfy_on_real_text(real_data, corpus, step):
    cleaner, texts = Cleaner(True, "NFC"), real_texts(real_data, corpus)[::step]
    assert list(map(cleaner.fix, texts)) == cleaner.fix_batch(texts) == list(map(ftfy.fix_text, texts))


def test_only_the_lines_that_need_it_reach_ftfy(monkeypatch):
    fix, fix_encoding, seen = Cleaner(True, "NFC").fix, ftfy.fix_encoding, []
    monkeypatch.setattr(ftfy, "fix_encoding", lambda text: seen.append(text) or fix_encoding(text))
    assert fix("“plain”\ncafÃ©\nﬁne\r\n中文") == '"plain"\ncafé\nfine\n中文'
    assert seen == ["cafÃ©\n"]


def test_an_unchecked_ftfy_gets_all_the_text(monkeypatch):
    monkeypatch.setitem(versions.CHECKED_VERSIONS, "ftfy", ("5.",))
    monkeypatch.setattr(ftfy, "fix_text", lambda text, normalization: text.upper())
    assert Cleaner(True, None).fix("plain") == "PLAIN"


@pytest.mark.parametrize("normalizer", NORMALIZERS)
def test_a_batch_equals_ftfy_on_each_text(normalizer):
    generator, cleaner = random.Random(1), Cleaner(True, normalizer)
    texts = ["".join(generator.choices(PIECES, k=generator.randint(0, 3))) for _ in range(3_000)]
    for batch in ([], [""], texts, ["a\ud83d", "’"], ["".join(texts[:900])]):
        assert cleaner.fix_batch(batch) == [ftfy.fix_text(text, normalization=normalizer) for text in batch]
    assert Cleaner(False, normalizer).fix_batch(["e\u0301’"]) == ["é’" if normalizer else "e\u0301’"]


@pytest.mark.parametrize("normalizer", NORMALIZERS)
def test_a_batch_of_utf8_equals_ftfy_on_trouble_amid_plain_text(normalizer):
    generator = random.Random(2)
    pieces = [
        *PIECES,
        *["plain text", "a ", "A "] * 20,
        "a Ã ",
        "Ã ",
        "ГўВЂВxa",
        " É€",
        "œ",
        "é”a",
        "&" + "a" * 24 + ";",
    ]
    texts = ["".join(generator.choices(pieces, k=generator.randint(0, 5))) for _ in range(4_000)]
    texts += [f"plain text{chr(code)}plain text" for code in [*range(0x400), *range(0x1FF0, 0x2130)]]
    texts += ["plain voilÃ  le text", "plain a Ã la text", "Ã la text", "a" * 999_999 + "e\u0301 &amp;"]
    fixed = Cleaner(True, normalizer).fix_batch([text.encode() for text in texts])
    assert fixed == [ftfy.fix_text(text, normalization=normalizer).encode() for text in texts]


def test_every_sign_of_mojibake_is_within_reach_of_a_character_beyond_ascii():
    def may_be_ascii(item):
        element = re._parser.SubPattern(re._parser.State(), [item])
        return any(re._compiler.compile(element).fullmatch(chr(code)) for code in range(128))

    ((_, (_, signs)),) = re._parser.parse(ftfy.badness.BADNESS_RE.pattern, re.VERBOSE)
    for sign in signs:
        shape = "".join("a" * sign[n : n + 1].getwidth()[1] if may_be_ascii(x) else "X" for n, x in enumerate(sign))
        assert "X" in shape and "a" * (ftfy_shortcut._BLOCK.itemsize + 1) not in shape, sign
