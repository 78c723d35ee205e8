"""Whole jobs on real text, against a plain loop. LMPREP_TEST_STEP=1 takes every document of the large corpus."""

import functools
import os
import re

import ftfy
import numpy as np
import pytest

from support import hub_file, ids_of, manifest_of, read_h5, real_texts, run, write_jsonl

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("real text")]
STEP = int(os.environ.get("LMPREP_TEST_STEP", "50"))
HUB_IDS = {"gpt2": "openai-community/gpt2", "neox": "EleutherAI/pythia-70m", "smollm2": "HuggingFaceTB/SmolLM2-135M"}


@functools.cache
def fixed_texts(folder, corpus, step):
    return [ftfy.fix_text(text) for text in real_texts(folder, corpus)[::step]]


@pytest.mark.parametrize(("name", "eos"), [("gpt2", 50256), ("neox", 0), ("smollm2", 0), ("dolma2", 100257)])
def test_equals_a_plain_loop(real_data, name, eos):
    path = hub_file(HUB_IDS[name]) if name in HUB_IDS else real_data / "dolma2.tokenizer.json"
    chosen = [f"tokenizer={name}"] if name in HUB_IDS else [f"tokenizer.path={path}", f"tokenizer.eos_id={eos}"]
    os.symlink(real_data / "web.jsonl.zst", "a.jsonl.zst")
    if STEP == 1:
        os.symlink(real_data / "mixed.jsonl.zst", "b.jsonl.zst")
    else:
        write_jsonl("b.jsonl", real_texts(real_data, "mixed")[::STEP])
    run("preprocess_pile", "input=*.jsonl*", "output_dir=out", "normalizer=NFC", "special_tokens=match", *chosen)
    for file, corpus, step in [("out/00-00.h5", "web", 1), ("out/01-00.h5", "mixed", STEP)]:
        dtype = np.uint32 if name == "dolma2" else np.uint16
        expected = [np.array([*ids_of(text, path), eos], dtype) for text in fixed_texts(real_data, corpus, step)]
        np.testing.assert_array_equal(read_h5(file), np.concatenate(expected), strict=True)


def test_the_dry_runs_estimate_is_within_a_tenth(real_data):
    write_jsonl("mixed.jsonl", real_texts(real_data, "mixed"))
    run("prepare_megatron", "input=mixed.jsonl", "output_dir=out")
    tokens = manifest_of("out")["streams"][0]["counts"]["tokens"]
    for path in ("mixed.jsonl", real_data / "mixed.jsonl.zst"):
        printed = run("prepare_megatron", f"input={path}", "output_dir=dry", "dry_run=true")
        assert int(re.search(r"tokens +([\d,]+)", printed)[1].replace(",", "")) == pytest.approx(tokens, rel=0.1)
        assert "'<|endoftext|>'" in printed and not os.path.exists("dry")
