"""The proof that gigatoken, where it is used, gives the ids of the tokenizer's own library."""

import inspect
import io
import itertools
import json
import random
import sys
import unicodedata
from pathlib import Path

import gigatoken
import numpy as np
import pytest
import sentencepiece
from gigatoken._load.sentencepiece import sentencepiece_to_tokenizer_json

from lmprep_common import UserError
from lmprep_common.settings import TokenizerSettings
from lmprep_common.text import fast_bpe, versions
from lmprep_common.text.loading import load_tokenizer
from lmprep_common.text.split_patterns import DEEPSEEK, GPT4, O200K, QWEN2, TEKKEN
from lmprep_common.text.tokenizer_json import BYTE_OF, special_token
from support import GPT2, TINY_FILE, hub_file, ids_of, made_up_texts, real_texts, reference

NEOX, SMOLLM2 = "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M-Instruct"
CODES = [code for code in range(sys.maxunicode + 1) if not 0xD800 <= code < 0xE000]
SEPARATOR = fast_bpe._SEPARATOR.decode()
PIECES = [
    *"aZ1 \n\r\t'.-/é中の٣²\u0301\xa0\u2003\u0085\x1c\x04ſ😀▁\u088f",
    *["'s", "'LL", "   ", " " * 17, "123", "the", "Ab", "==", "<0x41>", "<unk>", "<s>", "</s>", "<b>", "<|endoftext|>"],
    *["<|im_end|>", "<mask>", SEPARATOR],
]


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def load_fast(path, **options):
    """The reference must not be what really runs."""
    tokenizer = load_tokenizer(TokenizerSettings(path=str(path)), **options)
    tokenizer.encode("a")
    assert inspect.isbuiltin(tokenizer._fast._engine._encode)
    return tokenizer


def saved(spec):
    (path := Path("made.json").absolute()).write_text(json.dumps(spec))
    return path


def split(batch, dtype=np.uint32):
    ids, lengths = batch
    assert (ids.dtype, lengths.dtype, lengths.sum()) == (dtype, np.int64, len(ids))
    return [part.tolist() for part in np.split(ids, np.cumsum(lengths))[:-1]]


def check_random_text(tokenizer, expected_ids):
    """One by one, and in batches with many, few and no texts that the reference must take."""
    generator = random.Random(0)
    common = [piece for piece in PIECES if piece not in ("\x04", "٣", "²", "\u088f", SEPARATOR)]
    for share in (0, 0, 0.005, 1):
        choices = [PIECES if generator.random() < share else common for _ in range(1200)]
        texts = ["".join(generator.choices(pieces, k=generator.randint(0, 12))) for pieces in choices]
        for text, ids in zip(texts, split(tokenizer.encode_batch(texts)), strict=True):
            assert ids == tokenizer.encode(text).tolist() == expected_ids(text), ascii(text)


def check_every_code_point(tokenizer, expected_ids, template):
    used = [code for code in CODES if code < 0x34000 or 0xE0000 <= code < 0xE0200]
    # A disputed character would excuse its neighbours.
    used = [code for code in used if not tokenizer._fast._screen.needs_reference(chr(code).encode())]
    assert len(used) > 140_000
    for start in range(0, len(used), 32):
        is_ideograph = 0x20000 <= used[start] < 0x34000 or 0x3400 <= used[start] < 0xD800
        text = "".join(("a{0}{0}A" if is_ideograph else template).format(chr(c)) for c in used[start : start + 32])
        assert tokenizer.encode(text).tolist() == expected_ids(text), hex(used[start])
    for start in range(0x34000, sys.maxunicode, 256):  # planes without characters need no neighbours
        text = "!" + "".join(map(chr, range(start, start + 256)))
        assert tokenizer.encode(text).tolist() == expected_ids(text), hex(start)


def revealing(steps, use_regex, normalizer=None):
    """Neighbouring characters always merge unless they were split, which a trained vocabulary seldom shows."""
    names = {byte: name for name, byte in BYTE_OF.items()}
    pairs = [(a, b) for a, b in itertools.product(range(192), range(245)) if not 128 <= b < 192]
    merges = [[names[a], names[b]] for a, b in sorted(pairs, key=lambda pair: max(pair) < 128)]
    vocabulary = {token: i for i, token in enumerate([*names.values(), *map("".join, merges)])}
    last = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": use_regex}
    return {
        "version": "1.0",
        "normalizer": normalizer,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*steps, last]},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges},
    }


@pytest.mark.parametrize("new_letter", ["\u088f", "\ua7ce", "\U00010940"])
def test_a_disputed_character_is_found_wherever_it_stands(new_letter):
    """Its neighbours start with the same bytes as disputed characters do, and so widen the search."""
    path = saved(revealing([], use_regex=True))
    tokenizer = load_fast(path)
    for before, after in itertools.product(["", "क ", "🙂 가 "], ["", " 가", " 🙂 क"]):
        text = f"{before}a{new_letter}{after}"
        assert tokenizer.encode(text).tolist() == ids_of(text, path), ascii(text)


def splits(patterns):
    return [{"type": "Split", "pattern": {"Regex": p}, "behavior": "Isolated", "invert": False} for p in patterns]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("steps", "normalizer"),
    [
        pytest.param([], None, id="gpt2"),
        pytest.param([{"type": "Digits", "individual_digits": True}], None, id="smollm2"),
        pytest.param(splits(GPT4), None, id="gpt4"),
        pytest.param(splits(QWEN2), {"type": "NFC"}, id="qwen2"),
        pytest.param(splits(O200K), None, id="o200k"),
        pytest.param(splits(TEKKEN), None, id="tekken"),
        pytest.param(splits(DEEPSEEK), {"type": "Sequence", "normalizers": []}, id="deepseek"),
    ],
)
def test_every_split_on_every_code_point_and_random_text(steps, normalizer):
    path = saved(revealing(steps, all(step["type"] != "Split" for step in steps), normalizer))
    tokenizer = load_fast(path)
    # 0.2x has an older NFC than 1.x, and the test below covers what we do about it.
    expected_ids = (
        (lambda t: tokenizer.reference_ids(t).tolist()) if steps == splits(QWEN2) else lambda t: ids_of(t, path)
    )
    # Beside small and capital letters, a digit, punctuation and spaces, which tells every class from the others.
    template = "a{0}aA{0}A1{0}1!{0}!x'{0}  {0} \n" + "{0}\u0334\u0345{0}" * (steps == splits(QWEN2))
    check_every_code_point(tokenizer, expected_ids, template)
    check_random_text(tokenizer, lambda text: ids_of(text, path))


@pytest.mark.parametrize("engine", ["auto", "reference"])
def test_nfc_knows_the_marks_of_recent_unicode_under_every_version(engine):
    tokenizer = load_tokenizer(TokenizerSettings(path=NEOX), engine=engine)
    marks = [chr(code) for code in CODES[:0x20000] if unicodedata.combining(chr(code))]
    for text in [*(f"a{mark}\u0334\u0345{mark}" for mark in marks), "\U00011935\U00011930", "\u088f\u0c4d\u0c3c"]:
        assert tokenizer.decode(tokenizer.encode(text).tolist()) == unicodedata.normalize("NFC", text), ascii(text)
    assert tokenizer.decode(tokenizer.encode("\U000105d2\u0307").tolist()) == "\U000105c9"  # Todhri, of Unicode 16


@pytest.mark.parametrize("name", [GPT2, *slow(NEOX, SMOLLM2, "FacebookAI/roberta-base", "dolma2")])
def test_published_tokenizers_on_random_and_real_text(name, real_data):
    path = real_data / "dolma2.tokenizer.json" if name == "dolma2" else hub_file(name)
    tokenizer = load_fast(path)
    check_random_text(tokenizer, lambda text: ids_of(text, path))
    texts = real_texts(real_data, "web")[:60]
    assert split(tokenizer.encode_batch(texts)) == [ids_of(text, path) for text in texts]


@pytest.mark.slow
def test_mistrals_model_on_every_code_point_and_random_and_real_text(real_data):
    path = real_data / "mistral.tokenizer.model"
    tokenizer, model = load_fast(path), sentencepiece.SentencePieceProcessor(model_file=str(path))
    check_every_code_point(tokenizer, model.encode, "{0}a{0} {0}{0}")
    check_random_text(tokenizer, model.encode)
    texts = [*real_texts(real_data, "mixed")[::100], *(f"a{c * n}b" for c in " =-*\t" for n in range(100))]
    assert split(tokenizer.encode_batch(texts)) == model.encode(texts)
    assert load_tokenizer(TokenizerSettings(path=str(path)), engine="reference")._fast is None


METASPACE = {"type": "Metaspace", "replacement": "▁", "split": False}
REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
SPLIT_AT_SPACES = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}
LLAMA_FORMS = {
    "llama2": {},
    "mistral": {"normalizer": None, "pre_tokenizer": METASPACE | {"prepend_scheme": "first"}},
    "always": {"normalizer": None, "pre_tokenizer": METASPACE | {"prepend_scheme": "always"}},
    "never": {"normalizer": None, "pre_tokenizer": METASPACE | {"prepend_scheme": "never"}},
    "gemma": {"normalizer": REPLACE, "pre_tokenizer": SPLIT_AT_SPACES},
}


@pytest.mark.slow
@pytest.mark.parametrize("form", LLAMA_FORMS)
def test_every_form_of_llamas_tokenizer_json(form, real_data):
    spec = json.loads(sentencepiece_to_tokenizer_json((real_data / "mistral.tokenizer.model").read_bytes()))
    spec["added_tokens"] += [
        special_token("<unk>", 0) | {"normalized": True},
        special_token("<b>", 32000) | {"special": False},
        special_token("<|im_end|>", 32001) | {"rstrip": True},
    ]
    path = saved(spec | LLAMA_FORMS[form])
    tokenizer = load_fast(path)
    check_random_text(tokenizer, lambda text: ids_of(text, path))
    if form == "mistral":  # the forms differ only in what they do with spaces
        check_every_code_point(tokenizer, lambda text: ids_of(text, path), "a{0} {0}")


@pytest.mark.parametrize(
    ("options", "is_fast"),
    [
        ({"add_dummy_prefix": False, "user_defined_symbols": ["\n", "\n\n", "▁▁", "▁▁▁", "<b>", "=="]}, True),  # Gemma
        ({"user_defined_symbols": ["<b>", "=="], "control_symbols": ["<mask>"]}, True),  # Mistral's third
        ({"user_defined_symbols": ["▁▁"]}, False),
        ({"remove_extra_whitespaces": True}, False),
        ({"normalization_rule_name": "nmt_nfkc"}, False),
        ({"model_type": "unigram"}, False),
    ],
)
def test_sentencepiece_models_with_other_options(options, is_fast):
    generator, content = random.Random(1), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=("".join(generator.choices(PIECES, k=20)) for _ in range(500)),
        model_writer=content,
        **{"model_type": "bpe", "normalization_rule_name": "identity", "remove_extra_whitespaces": False} | options,
        vocab_size=600,
        hard_vocab_limit=False,
        byte_fallback=True,
        minloglevel=2,
        num_threads=1,
    )
    Path("made.model").write_bytes(content.getvalue())
    tokenizer = load_fast("made.model") if is_fast else load_tokenizer(TokenizerSettings(path="made.model"))
    assert bool(tokenizer._fast) == is_fast
    check_random_text(tokenizer, sentencepiece.SentencePieceProcessor(model_proto=content.getvalue()).encode)


@pytest.mark.parametrize("engine", ["auto", "reference"])
@pytest.mark.parametrize("count", [0, 1, 50, 2100])
def test_special_tokens_are_matched_and_counted_or_kept_as_text(engine, count):
    texts = [text + "<|endoftext|>" * 2 * (n % 40 == 0) + "<|endof" for n, text in enumerate(made_up_texts(count))]
    settings = TokenizerSettings(path=str(TINY_FILE))
    matching, literal = (load_tokenizer(settings, mode, engine) for mode in ("match", "text"))
    assert split(matching.encode_batch(texts)) == [ids_of(text, TINY_FILE) for text in texts]
    plain = saved(json.loads(TINY_FILE.read_bytes()) | {"added_tokens": []})
    assert split(literal.encode_batch(texts)) == [ids_of(text, plain) for text in texts]
    assert literal.count_special_tokens(texts).tolist() == [text.count("<|endoftext|>") for text in texts]


@pytest.mark.parametrize("ordinary", ["<b>", "end", "|>x", "a<|"])
def test_a_special_token_that_stays_text_hides_added_tokens_as_in_the_library(ordinary):
    spec = json.loads(TINY_FILE.read_bytes())
    spec["added_tokens"].append(special_token(ordinary, 300) | {"special": False})
    path = saved(spec)
    expected = load_tokenizer(TokenizerSettings(path=str(path)), "text", "reference")
    text = f"a<|endoftext|>x {ordinary} <|endoftext|>"
    assert load_fast(path, special_tokens="text").encode(text).tolist() == expected.encode(text).tolist()


def test_gigatoken_is_loaded_only_once_there_is_enough_text(monkeypatch):
    monkeypatch.setattr("lmprep_common.text.tokenizer._TEXT_BEFORE_FAST_PATH", 10)
    tokenizer = load_tokenizer(TokenizerSettings(path=str(TINY_FILE)))
    for is_loaded in (False, True):
        assert split(tokenizer.encode_batch(["a river"])) == [ids_of("a river", TINY_FILE)]
        assert bool(tokenizer._fast._engine._encode) == is_loaded


def test_only_the_affected_texts_of_a_batch_reach_the_reference():
    tokenizer, texts, seen = load_fast(GPT2, special_tokens="text"), made_up_texts(1000), []
    texts[3], texts[700] = "a \u088f", "b <|endoftext|>"
    tokenizer._fast._audit._credit = -(1 << 40)
    tokenizer._fast._reference = lambda text: seen.append(text) or np.array([1])
    tokenizer.encode_batch(texts)
    assert seen == [texts[3]]


@pytest.mark.parametrize("words", [10, 4000])
def test_a_late_disagreement_stops_the_job(words):
    tokenizer = load_fast(GPT2)
    right, texts = tokenizer._fast._engine._encode, [" cat" * words] * (200_000 // words)
    tokenizer.encode_batch(texts)
    tokenizer._fast._engine._encode = lambda data: right(data.replace(b"cat", b"dog"))
    with pytest.raises(UserError, match=r"disagree.*engine=reference"):
        for _ in range(30):
            tokenizer.encode_batch(texts)


def test_the_reference_takes_over_from_a_gigatoken_that_refuses_or_is_unchecked(monkeypatch):
    monkeypatch.setattr(gigatoken.Tokenizer, "from_json", lambda content: int("refused"))
    texts = made_up_texts(100)
    assert split(load_tokenizer(TokenizerSettings(path=GPT2)).encode_batch(texts)) == [ids_of(t) for t in texts]
    monkeypatch.setitem(versions.CHECKED_VERSIONS, "gigatoken", ("0.9.",))
    assert load_tokenizer(TokenizerSettings(path=GPT2))._fast is None


@pytest.mark.slow
def test_a_cache_that_outgrows_the_text_is_dropped():
    tokenizer, generator, loads = load_fast(GPT2), np.random.default_rng(0), set()
    for _ in range(12):
        letters = generator.integers(97, 123, (300_000, 7), np.uint8)
        letters[:, 0] = 32
        ids = tokenizer.encode_batch([letters.tobytes().decode()])[0]
        loads.add(tokenizer._fast._engine._encode)
    assert len(loads) > 1
    assert reference().decode(ids[:50].tolist()) in letters.tobytes().decode()


def test_joined_texts_keep_their_markers_whatever_they_start_or_end_with():
    tokenizer, generator = load_fast(GPT2), random.Random(0)
    for _ in range(60):
        pieces = ["a", " ", "\n", "é", "<|endoftext|>", "\x1e", *["\0"] * generator.randrange(2)]
        texts = ["".join(generator.choices(pieces, k=generator.randrange(4))) for _ in range(70)]
        before, after = ([generator.randrange(999) for _ in range(generator.randrange(3))] for _ in "ab")
        found = tokenizer.encode_batch([text.encode() for text in texts], before, after, np.uint16)
        assert split(found, np.uint16) == [[*before, *ids_of(text), *after] for text in texts]
