import json
import unicodedata
from pathlib import Path

import ftfy
import numpy as np
import pytest

from support import (
    DOCS,
    EOS,
    GOLDEN,
    GPT2,
    TINY,
    TINY_EOS,
    TINY_FILE,
    data_of,
    h5_ids,
    hub_file,
    ids_of,
    made_up_texts,
    manifest_of,
    read_h5,
    reference,
    run,
    texts_of,
    write_jsonl,
)

SCRIPT = "preprocess_pile"


@pytest.mark.parametrize(
    ("golden", "keys", "flags"),
    [
        ("h5_ftfy_default", [], []),
        pytest.param("h5_ftfy_nfc", ["normalizer=NFC"], ["--normalizer", "NFC"], marks=pytest.mark.slow),
        pytest.param("h5_noftfy", ["ftfy=false"], ["--no_ftfy"], marks=pytest.mark.slow),
    ],
)
def test_golden_arrays(golden, keys, flags):
    run(SCRIPT, f"input={DOCS}", "output_dir=keys", "special_tokens=match", *keys)
    original = ["--input_path", DOCS, "--output_dir", "flags", "--tokenizer", hub_file(GPT2), "--eos_id", EOS]
    assert "tokenizer.eos_id=50256" in run(SCRIPT, *original, "--no_artifacts", *flags)
    expected = read_h5(GOLDEN / "cerebras" / golden / "00-00.h5")
    for folder in ("keys", "flags"):
        np.testing.assert_array_equal(read_h5(f"{folder}/00-00.h5"), expected, strict=True)
    assert json.loads(Path("keys/preprocessing_args.json").read_text())["args"]["input"] == str(DOCS)
    assert not Path("flags/preprocessing_args.json").exists()


def test_reference_engine_and_no_workers_give_the_same_bytes():
    run(SCRIPT, f"input={DOCS}", "output_dir=fast", "special_tokens=match")
    run(SCRIPT, f"input={DOCS}", "output_dir=plain", "special_tokens=match", "engine=reference", "workers=0")
    assert data_of("fast") == data_of("plain")


def test_normalizer_applies_without_ftfy():
    run(SCRIPT, f"input={DOCS}", TINY, "output_dir=out", "special_tokens=match", "ftfy=false", "normalizer=NFKC")
    texts = [unicodedata.normalize("NFKC", text) for text in texts_of(DOCS)]
    assert h5_ids("out") == [i for text in texts for i in [*ids_of(text, TINY_FILE), TINY_EOS]]


def test_names_sort_in_input_order_past_100_files():
    texts = made_up_texts(101)
    for number, text in enumerate(texts):
        write_jsonl(f"in/{number:03d}.jsonl", [text])
    run(SCRIPT, "input=in", TINY, "output_dir=out")
    assert sorted(path.name for path in Path("out").glob("*.h5")) == [f"{n:03d}-00.h5" for n in range(101)]
    assert h5_ids("out") == [i for text in texts for i in [*ids_of(text, TINY_FILE), TINY_EOS]]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["FacebookAI/roberta-base", "sentence-transformers/all-MiniLM-L6-v2"])
def test_own_markers_appear_once_and_saved_truncation_never_applies(name):
    texts = ["short", "", "many words " * 400]
    run(SCRIPT, f"input={write_jsonl('in.jsonl', texts)}", "output_dir=out", f"tokenizer.path={name}")
    assert h5_ids("out") == [i for text in texts for i in reference(name).encode(text).ids]
    assert len(h5_ids("out")) > 800


def test_special_token_in_text_is_counted_or_kept_as_text():
    write_jsonl("in.jsonl", ["a<|endoftext|>b"])
    run(SCRIPT, "input=in.jsonl", "output_dir=match", "special_tokens=match")
    assert manifest_of("match")["streams"][0]["counts"]["special_tokens_in_text"] == 1
    run(SCRIPT, "input=in.jsonl", "output_dir=text", "special_tokens=text")
    assert h5_ids("match") == [64, EOS, 65, EOS]
    assert h5_ids("text") == [64, 27, 91, 437, 1659, 5239, 91, 29, 65, EOS]


def test_pile_preset_sweeps_its_ranks():
    texts = [f"“{text}” e\u0301" for text in made_up_texts(6)]
    for number, text in enumerate(texts):
        write_jsonl(f"corpora/pile/train/{number:02d}.jsonl", [text])
    run(SCRIPT, "dataset=pile", "-m", "world_size=2", env={"LMPREP_DATA": "corpora"})
    folder = "outputs/preprocess_pile/pile_gpt2"
    assert h5_ids(folder) == [i for text in texts for i in [*ids_of(ftfy.fix_text(text)), EOS]]
    assert manifest_of(folder)["streams"][0]["counts"]["written"] == 6
