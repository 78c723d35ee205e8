import inspect
import json
import random
import shutil
import sys
from pathlib import Path

import gigatoken
import numpy as np
import pytest

from lmprep_common import UserError
from lmprep_common.settings import TokenizerSettings
from lmprep_common.text import fast_kinds
from lmprep_common.text.tokenizer import load_tokenizer
from support import DOCS, EOS, GPT2, hub_file, ids_of, reference, texts_of

BERT, NEOX, SMOLLM2 = "google-bert/bert-base-uncased", "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M"


def load(**settings):
    return load_tokenizer(TokenizerSettings(**{key: str(value) for key, value in settings.items()}))


@pytest.fixture(params=["gpt2", "neox", "dolma2", "qwen2"])
def fast_kind(request, monkeypatch):
    """A tokenizer of each kind that gigatoken is trusted with. The reference must not be what really runs."""
    if request.param in ("gpt2", "neox"):
        path = hub_file(GPT2 if request.param == "gpt2" else NEOX)
    else:
        path = request.getfixturevalue("real_data") / "dolma2.tokenizer.json"
    if request.param == "qwen2":  # its pattern and normalizer, on a vocabulary that is at hand
        spec = json.loads(path.read_bytes().replace(rb"\\p{N}{1,3}", rb"\\p{N}")) | {"normalizer": {"type": "NFC"}}
        (path := Path("qwen2.json").absolute()).write_text(json.dumps(spec))
    tokenizer = load(path=path)
    tokenizer.encode("a")
    assert inspect.isbuiltin(tokenizer._fast._encode)
    return tokenizer, path


def test_every_code_point_and_random_text_give_the_references_ids(fast_kind):
    tokenizer, path = fast_kind
    codes = [code for code in range(sys.maxunicode + 1) if not 0xD800 <= code < 0xE000]
    for start in range(0, len(codes), 16):  # few at a time, or one disputed character would excuse many
        # Beside a letter, a digit, a space and a mark, which tells every class of character from the others.
        template = (
            "a{0}1{0} {0}'s{0}\u0301" if codes[start] < 0x34000 or 0xE0000 <= codes[start] < 0xE0200 else "a{0}'s"
        )
        text = "".join(template.format(chr(code)) for code in codes[start : start + 16])
        assert tokenizer.encode(text).tolist() == ids_of(text, path), hex(codes[start])
    generator = random.Random(0)
    pieces = [*"aZ1 \n\r\t'.-é中٣\u0301\xa0\u2003\u0085\x1cſ😀", "'s", "'LL", "   ", "123", "<|endoftext|>", " " * 30]
    for _ in range(20_000):
        text = "".join(generator.choices(pieces, k=generator.randint(0, 12)))
        assert tokenizer.encode(text).tolist() == ids_of(text, path), ascii(text)


def test_a_disagreement_with_the_reference_stops_the_job(monkeypatch):
    class Wrong:
        def __init__(self, content):
            self.backend = self

        def encode(self, data):
            return np.array(ids_of(data.decode().replace("cat", "dog")))

    monkeypatch.setattr(gigatoken.Tokenizer, "from_json", Wrong)
    with pytest.raises(UserError, match="disagree"):
        load(path=GPT2).encode("a cat")
    monkeypatch.setitem(fast_kinds.CHECKED_VERSIONS, "gigatoken", "0.9.")
    assert load(path=GPT2).encode("a cat").tolist() == ids_of("a cat")


def test_every_way_to_name_a_tokenizer():
    Path("folder").mkdir()
    for name in ("vocab.json", "merges.txt"):
        Path("folder", name).write_bytes(
            b"\xef\xbb\xbf" + Path(hub_file(GPT2, name)).read_bytes().replace(b"\n", b"\r\n")
        )
    for name, eos, settings in [
        (GPT2, EOS, {"path": GPT2}),
        (GPT2, EOS, {"path": shutil.copy(hub_file(GPT2), "copy.json")}),
        (GPT2, EOS, {"path": "folder"}),
        (GPT2, EOS, {"path": BERT, "vocab_file": "folder/vocab.json", "merge_file": "folder/merges.txt"}),
        (BERT, 102, {"vocab_file": hub_file(BERT, "vocab.txt")}),
        (BERT, 102, {"path": BERT}),
        (NEOX, 0, {"path": NEOX}),
        (SMOLLM2, 0, {"path": SMOLLM2}),
        (f"{SMOLLM2}-Instruct", 2, {"path": f"{SMOLLM2}-Instruct"}),
    ]:
        tokenizer = load(**settings)
        assert (tokenizer.eos_id, tokenizer.max_id) == (eos, max(reference(name).get_vocab().values()))
        assert [tokenizer.encode(text).tolist() for text in texts_of(DOCS)] == [ids_of(t, name) for t in texts_of(DOCS)]


def test_eos_is_checked_and_never_guessed():
    assert load_tokenizer(TokenizerSettings(path=GPT2, eos_id=5, eos_token="the")).eos_id == 5
    assert load(path=GPT2, eos_token="the").eos_id == 1169
    for settings, message in [
        (TokenizerSettings(path=GPT2, eos_id=50257), "ids end at 50256"),
        (TokenizerSettings(path=GPT2, eos_token="</s>"), "not in the vocabulary"),
        (TokenizerSettings(path=shutil.copy(hub_file(SMOLLM2), "bare.json")), "does not say which token is its EOS"),
        (TokenizerSettings(path=hub_file(GPT2, "vocab.json")), "goes in tokenizer.vocab_file"),
        (TokenizerSettings(path="./nowhere/tokenizer.json"), "no tokenizer at"),
    ]:
        with pytest.raises(UserError, match=message):
            load_tokenizer(settings).eos_id  # noqa: B018
