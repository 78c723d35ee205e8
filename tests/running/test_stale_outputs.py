import json
import os
import shutil
from pathlib import Path

import pytest

from support import EOS, GPT2, copy_of, data_of, h5_ids, hub_file, ids_of, run, write_jsonl

JOB = ["input=in", "output_dir=out", "tokenizer.path=tokenizer.json"]


@pytest.fixture
def script():
    for name in "ab":
        write_jsonl(f"in/{name}.jsonl", [name])
    shutil.copy(hub_file(GPT2), "tokenizer.json")
    return copy_of("preprocess_pile", ".")


@pytest.mark.parametrize("share", [[], ["rank=0", "world_size=2"]], ids=["finished", "unfinished"])
def test_every_change_is_refused_by_name_until_overwrite(script, share):
    run(script, *JOB, *share)
    before = data_of("out")
    Path("out/notes.txt").write_text("mine")
    os.utime("in/a.jsonl", (0, 0))
    Path("in/b.jsonl").unlink()
    for path in (script, Path("tokenizer.json")):
        path.write_bytes(path.read_bytes() + b"\n")
    printed = run(script, *JOB, "ftfy=false", fails=True)
    changes = ["script text", "tokenizer's contents", "ftfy was true", "a.jsonl has another modif", "b.jsonl is gone"]
    assert [change for change in changes if change not in printed] == []
    assert data_of("out") == before | {"notes.txt": b"mine"}
    run(script, *JOB, "ftfy=false", "overwrite=true")
    assert h5_ids("out") == [*ids_of("a"), EOS]
    assert sorted(data_of("out")) == ["00-00.h5", "documents.table", "notes.txt", "tokenizer.saved"]


def test_another_ftfy_version_may_not_finish_a_job(script):
    run(script, *JOB, "rank=0", "world_size=2")
    Path("other/ftfy-9.0.dist-info").mkdir(parents=True)
    Path("other/ftfy-9.0.dist-info/METADATA").write_text("Name: ftfy\nVersion: 9.0\n")
    assert 'is "9.0"' in run(script, *JOB, env={"PYTHONPATH": "other"}, fails=True)
    run(script, *JOB)
    assert "already finished" in run(script, *JOB, env={"PYTHONPATH": "other"})


def test_a_moved_output_stays_finished_and_a_damaged_or_foreign_one_is_refused(script):
    run(script, *JOB)
    shutil.copytree("out", "moved")
    assert "already finished" in run(script, *JOB, "output_dir=moved", "overwrite=true", "workers=1")
    Path("moved/01-00.h5").unlink()
    assert "01-00.h5 is missing" in run(script, *JOB, "output_dir=moved", fails=True)
    Path("moved/manifest.json").unlink()
    assert "without a manifest" in run(script, *JOB, "output_dir=moved", fails=True)
    Path("out/manifest.json").write_text(json.dumps({"lmprep_format": 99}))
    assert "newer lmprep" in run(script, *JOB, fails=True)
