"""With the limits lowered, all ranks make the training split. It must have the bytes that one task gives."""

import shutil

import numpy as np
import pytest
from export.helpers import export, mix, verified

import lmprep_common.api as lm
from lmprep_common.export import shared_split
from lmprep_common.run import layout, runner
from lmprep_common.storage import row_order
from support import EOS, GOLDEN, data_of, manifest_of


@pytest.fixture
def same_when_shared(monkeypatch):
    def compare(make, is_shared=True):
        make("whole")
        calls = []
        store_runs = shared_split.store_runs
        monkeypatch.setattr(shared_split, "store_runs", lambda *arguments: calls.append(1) or store_runs(*arguments))
        monkeypatch.setattr(row_order, "ROWS_IN_MEMORY", 8)
        monkeypatch.setattr(row_order, "_MOST_BUCKETS", 4)  # so that some are dealt again
        monkeypatch.setattr(layout, "_ALIGNMENT", 512)
        monkeypatch.setattr(layout, "_PAGE_BYTES", 64)
        make("shared")
        assert bool(calls) == is_shared
        assert data_of("shared") == data_of("whole")
        assert manifest_of("shared")["streams"] == manifest_of("whole")["streams"]
        assert manifest_of("shared")["outputs"] == manifest_of("whole")["outputs"]

    return compare


@pytest.mark.parametrize("format", ["megatron", "parquet", "olmo", "llmc"])
def test_each_kind_of_format(made, same_when_shared, format):
    keys = {"shuffle": True, "val_fraction": 0.2, "token_per_file": None if format == "megatron" else 3000}
    same_when_shared(lambda folder: export(made / "plain", folder, format, **keys))
    verified("shared")


@pytest.mark.parametrize("keys", [{}, {"dedup": True, "max_tokens": 5000, "val_fraction": 0.2}])
def test_documents_in_their_order(made, same_when_shared, keys):
    same_when_shared(lambda folder: export([made / "chat", made / "prose"], folder, **keys))


def test_a_mix_with_masks_and_repeats(made, same_when_shared):
    sources = {name: {"input": made / name, "weight": 1, "max_epochs": 9} for name in ("chat", "prose")}
    same_when_shared(lambda folder: mix(sources, folder, format="megatron", total_tokens=9000, workers=2))
    assert manifest_of("shared")["streams"][0]["counts"]["repeated"]


def test_documents_of_several_sentences(same_when_shared):
    index = min(GOLDEN.glob("nemo/mmap*_sentence.idx"))
    same_when_shared(lambda folder: export(index.with_suffix(""), folder, shuffle=True))


def test_a_format_that_shuffles_once_more(made, same_when_shared):
    def build_job(settings):
        source = lm.finished(str(made / "plain"), lm.TokenizerSettings())
        return lm.job(source, [lm.shuffle(1)], lm.Npy(token_per_file=3000, shuffle_seed=2))

    same_when_shared(lambda folder: lm.run(lm.RunSettings, build_job, output_dir=folder, workers=0))
    verified("shared")


def test_tokens_whose_eos_has_to_move_are_left_to_one_task(made, same_when_shared):
    export(made / "plain", "first", "llmc")
    same_when_shared(lambda folder: export("first", folder, shuffle=True), is_shared=False)


def test_another_tools_tokens(made, same_when_shared):
    np.save("theirs.npy", np.fromfile(made / "plain" / "corpus_text_document.bin", "<u2").astype("<i8"))
    same_when_shared(lambda folder: export("theirs.npy", folder, shuffle=True, **{"tokenizer.eos_id": EOS}))


@pytest.mark.parametrize("damage", ["changed", "gone"])
def test_a_damaged_run_is_dealt_again(made, same_when_shared, monkeypatch, caplog, damage):
    check = runner.check_stored_bytes
    damaged = []

    def damage_once(plan, run):
        runs = [path for path in plan.folder.iterdir() if path.is_file() and not path.suffix]
        if runs and not damaged:
            damaged.append(runs[0])
            if damage == "changed":
                shutil.copy(runs[1], runs[0])
            else:
                runs[0].unlink()
        check(plan, run)

    monkeypatch.setattr(runner, "check_stored_bytes", damage_once)
    same_when_shared(lambda folder: export(made / "plain", folder, shuffle=True))
    assert damaged[0].name in caplog.text and "done again" in caplog.text
