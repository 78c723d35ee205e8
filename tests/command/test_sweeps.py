"""Sweeps on this machine. test_slurm.py runs them on a cluster."""

import os
import re
import shlex
import signal
from pathlib import Path

from command import sweeping

from support import TINY, copy_of, data_of, kill, manifest_of, run, start, wait_until, write_jsonl


def totals(printed):
    return set(re.search(r"^\d+ jobs: (.*)\.$", printed, re.MULTILINE)[1].split(", "))


def test_of_six_points_one_raises_and_one_is_killed_and_the_same_command_does_the_rest():
    sweep = sweeping.six_points()
    launcher = start(*sweep)
    try:
        wait_until(Path("waiting").exists)
        assert sweeping.states() == ["finished", "failed", "finished", "running", "queued", "queued"]
        os.kill(int(Path("waiting").read_text()), signal.SIGKILL)
        printed = launcher.communicate(timeout=100)[0]
    finally:
        kill(launcher) if launcher.poll() is None else None
    assert launcher.returncode == 1 and "2 of 6 points failed: point=2, point=4." in printed
    assert totals(printed) == {"4 finished", "1 failed", "1 stopped"}
    rows = sweeping.rows()
    assert [rows[point]["state"] for point in (2, 4, 6)] == ["failed", "stopped", "finished"]
    assert "ValueError: no luck" in rows[2]["cause"] and "raise ValueError" in Path(rows[2]["log"]).read_text()

    Path("trouble").unlink()
    sweeping.documents_seen()
    assert "6 jobs: 6 finished." in run(*sweep)
    assert sweeping.documents_seen() == {2: sweeping.DOCUMENTS, 4: sweeping.DOCUMENTS}


def test_a_bad_record_or_a_crash_in_build_job_fails_only_its_point():
    Path("bad.jsonl").write_text('{"text": "a"}\n{"text": \n')
    write_jsonl("good.jsonl", ["text"])
    crash = {"lm.Job:\n": "lm.Job:\n    assert settings.mode == 'fine', 'not this one'\n"}
    script = copy_of("prepare_megatron", ".", fields="mode: str = 'fine'", replace=crash)
    launcher = start(script, "input=bad.jsonl,good.jsonl", "mode=odd,fine", TINY, "workers=0", "-m")
    printed = launcher.communicate(timeout=100)[0]
    assert launcher.returncode == 1 and totals(printed) == {"1 finished", "3 failed"}
    assert re.search(r"cause +AssertionError: not this one", printed) and re.search(r"cause +\S*bad.jsonl", printed)


def test_a_mistake_in_one_point_starts_none():
    write_jsonl("in.jsonl", ["text"])
    printed = run("prepare_megatron", "input=in.jsonl,gone.jsonl", TINY, "-m", fails=True)
    assert "With input=gone.jsonl: No input files" in printed and "No point was started" in printed
    assert not Path("outputs/prepare_megatron").exists()


def test_each_point_records_the_command_that_makes_it_alone():
    write_jsonl("a b.jsonl", ["one"])
    write_jsonl("2024_10.jsonl", ["two"])
    run("prepare_megatron", "-m", "input=a b.jsonl,2024_10.jsonl", TINY, "workers=0", "world_size=2")
    folders = sorted(Path("outputs/prepare_megatron").iterdir())
    for folder, name in zip(folders, ["2024_10.jsonl", "a b.jsonl"], strict=True):
        manifest = manifest_of(folder)
        _, script, *words = shlex.split(manifest["command"])
        assert words == manifest["arguments"] == [f"input={name}", TINY, "workers=0", "world_size=2"]
        run(Path(script), *words, "output_dir=again", "overwrite=true")
        assert data_of("again") == data_of(folder)


def test_conditions_on_dotted_and_odd_fields_are_swept_without_a_plus():
    records = [
        {"text": "t", "meta": {"score": score, "语 言": name}} for score in (1, 2, 3) for name in ("nan", "de", "x")
    ]
    write_jsonl("in.jsonl", records)
    job = "prepare_megatron", "input=in.jsonl", TINY, "workers=0"
    run(*job, "where.meta.语 言=[nan,de]", "where_min.meta.score=2,3", "-m")
    run(*job, "where_max.meta.score=2")
    found = {}
    for folder in Path("outputs/prepare_megatron").iterdir():
        found[folder.name[:-7]] = manifest_of(folder)["streams"][0]["counts"]["written"]
    assert found == {
        "in_tiny_where_min.meta.score-2": 4,
        "in_tiny_where_min.meta.score-3": 2,
        "in_tiny_where_max.meta.score-2": 6,
    }
    assert "Add -m" in run(*job, "where_min.meta.score=2,3", fails=True)


def test_a_sweep_runs_the_helper_that_it_was_launched_with():
    Path("late.py").write_text("WORD = 'launched'\n")
    body = ["open('late.py', 'w').write('WORD = \"edited\"')", "import late", "if fields.get('drop'):"]
    body.append("    return lm.Drop(late.WORD)")
    write_jsonl("in.jsonl", ["text", {"text": "other", "drop": True}])
    script = copy_of("prepare_megatron", ".", body, "point: int = 0")
    run(script, "input=in.jsonl", TINY, "workers=1", "point=1,2", "-m")
    manifests = [manifest_of(folder) for folder in Path("outputs/mine").iterdir()]
    assert [manifest["streams"][0]["counts"]["dropped"] for manifest in manifests] == [{"launched": 1}] * 2
    assert manifests[1]["script"]["helpers"] == {"late.py": "WORD = 'launched'\n"}


def test_a_dry_run_reports_each_point_and_writes_nothing():
    printed = run("prepare_megatron", TINY, "ftfy=true,false", "dry_run=true", "world_size=3", "cluster=slurm")
    assert printed.count("Dry run") == 2 and not Path("outputs/prepare_megatron").exists()


def test_another_launcher_of_hydras_is_refused():
    assert "cluster=slurm" in run("prepare_megatron", "hydra/launcher=submitit_local", "-m", fails=True)
