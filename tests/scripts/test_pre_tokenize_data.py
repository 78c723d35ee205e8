import random
from pathlib import Path

import numpy as np
import pytest
import sentencepiece

from support import (
    TINY,
    TINY_EOS,
    TINY_FILE,
    hub_file,
    ids_of,
    made_up_texts,
    manifest_of,
    pieces,
    run,
    slices_of,
    split_after,
    write_jsonl,
)

SCRIPT = "pre_tokenize_data"
XLMR = "FacebookAI/xlm-roberta-base", "sentencepiece.bpe.model"
T5 = "google-t5/t5-small", "spiece.model"


def chinese_texts(count):
    generator = random.Random(0)
    characters = [chr(code) for code in range(0x4E00, 0x4E00 + 2500)]
    words = ["".join(generator.choices(characters, k=generator.randint(2, 4))) for _ in range(30_000)]
    return [
        f"标题{n}\n\n" + "，".join(generator.choices(words, k=generator.randint(5, 60))) + "。" for n in range(count)
    ]


def wiki_tree(texts):
    for number in range(6):
        records = [{"id": "1", "url": "u", "title": "t", "text": text} for text in texts[number::6]]
        write_jsonl(f"data/wiki_zh/A{'AB'[number % 2]}/wiki_{number:02d}", records)


@pytest.mark.parametrize("model", ["xlmr", pytest.param("trained", marks=pytest.mark.slow)])
def test_wiki_zh_gives_sentencepieces_documents(model):
    texts = chinese_texts(3000 if model == "trained" else 600)
    path = hub_file(*XLMR)
    if model == "trained":
        options = {"vocab_size": 50_000, "model_type": "bpe", "byte_fallback": True, "minloglevel": 2}
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(texts), model_prefix="m", **options)
        path = "m.model"
    texts = [*texts[:600], "表情 🙂", ""]
    wiki_tree(texts)
    keys = ["output_dir=out", "token_per_file=1e4", "max_unknown_share=1"]  # the made-up words have rare characters
    run(SCRIPT, "dataset=wiki_zh", f"tokenizer.path={path}", *keys)
    processor = sentencepiece.SentencePieceProcessor(model_file=path)
    slices = slices_of("out")
    found = [document for ids in slices for document in split_after(ids.tolist(), processor.eos_id())]
    start = [processor.bos_id()] if model == "trained" else []  # a BPE model with byte fallback is of Llama's kind
    expected = [[*start, *processor.encode(text), processor.eos_id()] for text in texts[:-1]]
    assert sorted(found) == sorted(expected) and found != expected
    assert max(map(max, found)) > 2**15
    assert {ids.dtype for ids in slices} == {np.dtype("u4" if model == "xlmr" else "u2")}
    assert len(slices) > 2 and all(10_000 <= len(ids) < 10_000 + max(map(len, expected)) for ids in slices[:-1])
    assert manifest_of("out")["streams"][0]["counts"]["dropped"] == {"no tokens": 1}


def test_one_file_is_read_by_lines_and_shuffled_by_its_seed():
    lines = [text.replace("\n", " ") + "\n" for text in made_up_texts(50)]
    Path("corpus").write_text("".join(lines))
    orders = []
    for seed in (0, 1):
        run(SCRIPT, "input=corpus", TINY, f"output_dir={seed}", f"random_seed={seed}")
        orders.append(split_after(np.load(f"{seed}/corpus.npy").tolist(), TINY_EOS))
        assert sorted(orders[-1]) == sorted([*ids_of(line, TINY_FILE), TINY_EOS] for line in lines)
    assert orders[0] != orders[1]


@pytest.mark.slow
def test_original_flags_keep_int16_and_independent_markers():
    Path("in.txt").write_text("one line\n")
    run(SCRIPT, "--input", "in.txt", "--sp_model_file", hub_file(*T5), "--output_file", "out/plain.npy")
    np.testing.assert_array_equal(np.load("out/plain.npy"), np.int16(pieces(*T5).encode("one line")), strict=True)
    write_jsonl("in/a", [{"body": "one line"}])
    flags = ["--json-key", "body", "--sp_model_file", hub_file(*XLMR), "--add_bos_token"]
    run(SCRIPT, "--input", "in", "--output_file", "folder", *flags)
    assert np.load("folder/wiki_zh_slice_0.npy").tolist() == [1, *pieces(*XLMR).encode("one line")]


def test_a_marker_that_the_model_lacks_is_an_error():
    assert "has no BOS" in run(SCRIPT, "tokenizer=t5", "add_bos_token=true", fails=True)


@pytest.mark.slow
def test_english_model_on_chinese_text_is_warned_of():
    assert "of the tokens are unknown" in run(SCRIPT, "tokenizer=t5")
