"""A command finds its finished output by the default folder's name, so the names must stay what they were."""

import os
import re
import shutil
from pathlib import Path

import pytest

from support import ROOT, TINY, run, write_jsonl

RELEASED = ROOT / "tests" / "released" / "0.2"
TOKENIZER = "tokenizer.path=input/tiny.json"
# As release 0.2 named them.
NAMES = {
    f"prepare_megatron input=input/docs {TOKENIZER}": "docs_tiny_f08944",
    f"prepare_megatron {TOKENIZER} prefix=p add_bos_token=true append_eod=false special_tokens=text ftfy=true ngram=9 "
    "json_keys=[text]": "sample_tiny_ngram-9_ftfy-true_normalizer-NFC_special_tokens-text_prefix-p_json_keys-text_"
    "add_bos_token-true_append_eod-false_ae4333",
    f"pre_tokenize_data {TOKENIZER} token_per_file=500 add_bos_token=true prefix=p": "sample_tiny_prefix-p_"
    "add_bos_token-true_token_per_file-500.0_8b187e",
    "preprocess_pile --input_path input/docs --tokenizer input/tiny.json --no_ftfy": "docs_tiny_ftfy-false_e5a8ef",
    "prepare_openwebtext shuffle=true random_seed=7": "sample_shuffle-true_random_seed-7",
    "prepare_chat tokenizer.path=input/instruct max_length=64 train_on=last prefix=p": "sample_instruct_prefix-p_"
    "train_on-last_max_length-64_187910",
    "export_tokens input=tokens format=npy shuffle=true max_tokens=1e3 val_fraction=0.5": "tokens_format-npy_"
    "val_fraction-0.5_shuffle-true_max_tokens-1000_a3d050",
}


@pytest.fixture
def _inputs():
    shutil.copytree(RELEASED / "input", "input")
    shutil.copytree(RELEASED / "outputs" / "web", "tokens")


@pytest.mark.usefixtures("_inputs")
@pytest.mark.parametrize("command", NAMES, ids=range(len(NAMES)))
def test_a_command_has_the_folder_that_it_had(command):
    script, *words = command.split()
    printed = run(script, *words, "dry_run=true", "workers=0")
    assert re.search(r"written to (.*)\.", printed)[1] == f"outputs/{script}/{NAMES[command]}"


@pytest.mark.usefixtures("_inputs")
def test_a_whole_weight_has_no_decimals_but_a_folder_that_has_them_is_found():
    mix = "mix_tokens", "sources.web.input=tokens", "sources.web.weight=30", "sources.web.max_epochs=2", "workers=0"
    run(*mix)
    older_name = "web.input-tokens_web-30.0_web.max_epochs-2.0"
    Path("outputs/mix_tokens/web.input-tokens_web-30_web.max_epochs-2").rename(f"outputs/mix_tokens/{older_name}")
    assert "already finished" in run(*mix)
    assert os.listdir("outputs/mix_tokens") == [older_name]

    named = "output_dir=mixes/web-${sources.web.weight}"
    run(*mix, named)
    Path("mixes/web-30").rename("mixes/web-30.0")
    assert "already finished" in run(*mix, named) and os.listdir("mixes") == ["web-30.0"]


def test_a_key_that_keeps_an_output_finds_it_but_one_that_changes_it_gets_a_folder():
    write_jsonl("in.jsonl", ["text"])
    job = "prepare_megatron", "input=in.jsonl", TINY, "workers=0"
    run(*job)
    assert "already finished" in run(*job, "add_bos_token=false", "special_tokens=text")
    assert "already finished" not in run(*job, "add_bos_token=true")
    assert len(os.listdir("outputs/prepare_megatron")) == 2
