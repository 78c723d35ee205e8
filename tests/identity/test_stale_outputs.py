import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from support import (
    ROOT,
    TINY,
    TINY_EOS,
    TINY_FILE,
    TRACING,
    copy_of,
    data_of,
    h5_ids,
    ids_of,
    kill,
    made_up_texts,
    needs,
    run,
    start,
    traced,
    wait_until,
    write_jsonl,
)

JOB = ["input=in", "output_dir=out", "tokenizer.path=tokenizer.json", "workers=0"]


@pytest.fixture
def script():
    for name in "ab":
        write_jsonl(f"in/{name}.jsonl", [name])
    shutil.copy(TINY_FILE, "tokenizer.json")
    return copy_of("preprocess_pile", ".")


@pytest.mark.parametrize("share", [[], ["rank=0", "world_size=2"]], ids=["finished", "unfinished"])
def test_every_change_is_refused_by_name_until_overwrite(script, share):
    run(script, *JOB, *share)
    before = data_of("out")
    Path("out/notes.txt").write_text("mine")
    write_jsonl("in/a.jsonl", ["c"])
    Path("in/b.jsonl").unlink()
    script.write_text(script.read_text() + "\nEDITED = True\n")
    Path("tokenizer.json").write_bytes(TINY_FILE.read_bytes() + b"\n")
    printed = run(script, *JOB, "ftfy=false", fails=True)
    changes = ["script text", "tokenizer's contents", "ftfy was true", "a.jsonl has ", "b.jsonl is gone"]
    assert [change for change in changes if change not in printed] == []
    assert data_of("out") == before | {"notes.txt": b"mine"}
    run(script, *JOB, "ftfy=false", "overwrite=true")
    assert h5_ids("out") == [*ids_of("c", TINY_FILE), TINY_EOS]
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


def test_strays_that_a_trainer_would_read_are_refused_and_the_work_is_kept():
    write_jsonl("in/a.jsonl", made_up_texts(60))
    job = "pre_tokenize_data", "input=in", TINY, "output_dir=out"
    run(*job, "token_per_file=2000")
    Path("out/corpus.manifest.json").unlink()
    printed = run(*job, "overwrite=true", fails=True)
    assert "corpus_slice_1.npy" in printed and "a trainer would read" in printed
    for path in Path("out").glob("*_slice_[1-9]*.npy"):
        path.unlink()
    assert "Working on" not in run(*job, "overwrite=true")
    shutil.copy("out/corpus_slice_0.npy", "out/corpus_slice_7.npy")
    assert "corpus_slice_7.npy is not of this job" in run("inspect_tokens", "input=out", "action=verify", fails=True)


@pytest.mark.parametrize("script", ["prepare_megatron", ROOT / "tests/released/0.2/scripts/prepare_megatron.py"])
def test_a_foreign_file_is_kept_whatever_the_prefix(script):
    Path("out").mkdir()
    Path("out/p[1]_text_document.bin").write_text("theirs")
    assert "without a manifest" in run(script, TINY, "prefix=p[1]", "output_dir=out", fails=True)
    assert data_of("out") == {"p[1]_text_document.bin": b"theirs"}


def test_a_file_and_its_folder_are_two_jobs():
    for name in ("wiki_00", "a.jsonl"):
        write_jsonl(f"w{name}/{name}", ["text"])
        if name == "wiki_00":
            Path("wwiki_00/wiki_00").write_text("A line of text.\n")
        run("pre_tokenize_data", f"input=w{name}/{name}", TINY, f"output_dir={name}")
        printed = run("pre_tokenize_data", f"input=w{name}", TINY, f"output_dir={name}", fails=True)
        assert "was one file, is slices" in printed and ("was read as lines" in printed) == (name == "wiki_00")


def test_of_two_jobs_that_start_together_the_loser_names_the_other():
    write_jsonl("in.jsonl", ["text"])
    script = copy_of(
        "preprocess_pile", ".", [*TRACING, "while settings.ftfy and not os.path.exists('go'):", "    time.sleep(0.01)"]
    )
    loser = start(script, "input=in.jsonl", TINY, "output_dir=out", env={"TRACE": "trace"})
    try:
        wait_until(lambda: traced("trace"))
        run(script, "input=in.jsonl", TINY, "output_dir=out", "ftfy=false", "rank=1", "world_size=2")
        Path("go").touch()
        assert "unfinished work of a different job: ftfy was false, is true" in loser.communicate(timeout=60)[0]
    finally:
        kill(loser) if loser.poll() is None else None


@pytest.mark.slow
def test_a_read_only_working_directory(tmp_path):
    Path("ro").mkdir()
    needs(not subprocess.run("mount -t tmpfs -o ro tmpfs ro", shell=True).returncode, "mounting a tmpfs needs root")
    try:
        cache = {"HF_HOME": os.environ.get("HF_HOME", Path.home() / ".cache" / "huggingface"), "HOME": tmp_path}
        texts = ["One text.", "Another."]
        run(
            "preprocess_pile",
            f"input={write_jsonl(tmp_path / 'in.jsonl', texts)}",
            f"output_dir={tmp_path}/out",
            cwd="ro",
            env=cache,
        )
    finally:
        subprocess.run(["umount", "--lazy", "ro"], check=True)
    assert h5_ids("out") == [token for text in texts for token in (*ids_of(text), 50256)]
    assert list(Path(".cache/lmprep/logs").rglob("*.log"))
