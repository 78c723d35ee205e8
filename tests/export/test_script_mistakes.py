"""Exports by copies of the script, and of tokens that a script's own code made."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from export.helpers import export

import lmprep_common.api as lm
from lmprep_common import UserError
from lmprep_common.export import merge
from support import TINY_EOS, TINY_FILE, ids_of, write_jsonl

TEXTS = [f"Text {number} is short." for number in range(9)] + ["a"]


def first_three(docs):
    documents = np.split(docs.ids, np.cumsum(docs.lengths)[:-1])
    docs.ids = np.concatenate([ids[:3] for ids in documents])
    docs.lengths = np.minimum(docs.lengths, 3)
    return docs


def prepare_with(steps_of):
    def build_job(settings):
        return lm.job(lm.read(settings), steps_of(lm.load_tokenizer(settings.tokenizer)), lm.Megatron())

    keys = {"input": str(write_jsonl("in.jsonl", TEXTS)), "tokenizer.path": str(TINY_FILE)}
    lm.run(lm.TokenSettings, build_job, output_dir="made", workers=0, **keys)


@pytest.mark.parametrize("code", ["appends the EOS", "cuts the EOS off"])
def test_each_document_gets_one_eos_whatever_a_scripts_code_did(code, monkeypatch):
    documents = [ids_of(text, TINY_FILE) for text in TEXTS]
    if code == "appends the EOS":
        prepare_with(lambda tokenizer: [lm.encode_with(lambda text: [[*ids_of(text, TINY_FILE), TINY_EOS]], tokenizer)])
    else:
        prepare_with(lambda tokenizer: [lm.encode(tokenizer, after=[TINY_EOS]), first_three])
        documents = [ids[:3] for ids in documents]
    export("made", "out", "nanogpt")
    assert np.fromfile("out/train.bin", "<u2").tolist() == [each for ids in documents for each in (*ids, TINY_EOS)]

    with monkeypatch.context() as patch:  # an older export took the markers on trust
        patch.setattr(merge, "_has_sure_markers", lambda part: np.array([True]))
        export("made", "older", "nanogpt")
    (path,) = Path("older").glob("*manifest.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"rules": 2}))
    with pytest.raises(UserError, match="two EOS, or none"):
        export("made", "older", "nanogpt")


def export_with(made, steps, target, **keys):
    def build_job(settings):
        return lm.job(lm.finished(str(made / "plain"), lm.TokenizerSettings()), steps, target)

    return lm.run(lm.ExportSettings, build_job, output_dir="out", workers=0, **{"format": "npy"} | keys)


@pytest.mark.parametrize(
    ("key", "value"), [("val_fraction", 0.3), ("dedup", True), ("shuffle", True), ("pack", 64), ("format", "hdf5")]
)
def test_a_key_that_nothing_applies_is_refused(made, key, value):
    with pytest.raises(UserError, match=f"{key} is set, but|whatever {key}= says"):
        export_with(made, [], lm.Npy(), **{key: value})
    assert len(export_with(made, [], lm.Npy())) == 300


def test_a_fraction_that_the_script_overrules_is_refused(made):
    with pytest.raises(UserError, match="val_fraction is set, but"):
        export_with(made, [lm.hold_out(0.1)], lm.Npy(), val_fraction=0.5)


def test_a_scripts_own_default_for_format_does_not_bind_it(made):
    @dataclass(kw_only=True)
    class Settings(lm.ExportSettings):
        format: str = "megatron"

    def build_job(settings):
        return lm.job(lm.finished(str(made / "plain"), lm.TokenizerSettings()), [], lm.NanoGpt())

    lm.run(Settings, build_job, output_dir="out", workers=0)
    assert Path("out/train.bin").exists()


def test_a_key_may_be_applied_from_within_another_step_or_by_the_format(made):
    export_with(made, [lambda rows: lm.dedup(rows)], lm.Npy(shuffle_seed=1), dedup=True, shuffle=True)
    assert Path("out/corpus.manifest.json").exists()
