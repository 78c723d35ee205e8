import csv
import io
import json
import os
import re
import shutil
from pathlib import Path

import pytest

from support import (
    TINY,
    TINY_FILE,
    copy_of,
    ids_of,
    kill,
    made_up_texts,
    manifest_of,
    run,
    start,
    wait_until,
    write_jsonl,
)

TEXTS = ["one", "one two", "one two three", "one two three four five six seven eight nine ten eleven"]


def status_of(folder, *keys):
    return json.loads(run("inspect_tokens", f"input={folder}", "json=true", *keys))


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """Two finished points, and one that kept no document."""
    folder = tmp_path_factory.mktemp("sweep")
    write_jsonl(folder / "in.jsonl", TEXTS)
    keys = ["input=in.jsonl", TINY, "workers=0", "min_words=10,2,50", "output_dir=sweep/words-${min_words}"]
    run("filter_example", *keys, "-m", cwd=folder, fails=True)
    return folder / "sweep"


def test_a_row_for_each_point_of_a_sweep(sweep):
    rows = status_of(sweep)
    assert [row["path"] for row in rows] == [str(sweep / f"words-{words}") for words in (2, 10, 50)]
    assert [row["state"] for row in rows] == ["finished", "finished", "failed"]
    assert [row["settings"] for row in rows] == [{"min_words": words} for words in (2, 10, 50)]
    for row, kept in [(rows[0], TEXTS[1:]), (rows[1], TEXTS[3:])]:
        assert row["documents"] == len(kept)
        assert row["tokens"] == sum(len(ids_of(text, TINY_FILE)) + 1 for text in kept)
        assert row["dropped"] == {"too few words": len(TEXTS) - len(kept)}
        assert row["cause"] is None and row["command"] is None
    failed = rows[2]
    assert "too few words" in failed["cause"] and failed["documents"] is None
    assert "min_words=50 " in failed["command"] and " -m" not in failed["command"]
    assert "too few words" in Path(failed["log"]).read_text()
    assert status_of(sweep / "words-2", "action=status")[0]["documents"] == 3

    printed = run("inspect_tokens", "input=sweep", cwd=sweep.parent)
    assert re.search(
        rf"^sweep/words-10 +finished +min_words=10 +1 +{rows[1]['tokens']} +3 too few words$", printed, re.M
    )
    assert failed["log"] in printed and failed["command"] in printed
    assert printed.endswith("3 jobs: 1 failed, 2 finished.\n")


def test_verify_checks_the_finished_points_and_names_the_other(sweep):
    printed = run("inspect_tokens", f"input={sweep}", "action=verify", "workers=0", fails=True)
    assert printed.count("tokenized again") == 2 and re.search("FAILED .*words-50 is not finished", printed)


def test_the_report_has_the_same_rows(sweep):
    run("report_tokens", f"input={sweep}")
    table = re.search('<table id="jobs">.*?</table>', Path("report.html").read_text(), re.S)[0]
    assert re.findall(r'class="path">(.*?)<.*?<span.*?>(.*?)<.*?<td>(.*?)<', table, re.S) == [
        ("words-2", "finished", "min_words=2"),
        ("words-10", "finished", "min_words=10"),
        ("words-50", "failed", "min_words=50"),
    ]
    assert "log and command" in table


def test_cells_stay_text_in_csv_and_in_a_terminal():
    write_jsonl("in.jsonl", made_up_texts(4))
    body = ["if text.startswith('Text 0-1'): return lm.Drop('@odd, \"reason\"')"]
    script = copy_of("prepare_megatron", ".", body, "label: str = 'x'\n    shift: int = 0")
    run(script, "input=in.jsonl", TINY, "workers=0", 'label="=1+2"', "shift=-1", "output_dir=jobs/a")
    run(script, "input=in.jsonl", TINY, "workers=0", "label=red\x1b[31m", "output_dir=jobs/b")
    first, second = csv.DictReader(io.StringIO(run("inspect_tokens", "input=jobs", "csv=true")))
    assert (first["label"], first["shift"], first["documents"], first["dropped"]) == ("'=1+2", "-1", "3", "1")
    assert (second["label"], second['dropped: @odd, "reason"']) == ("red\\x1b[31m", "1")
    assert "label=red\\x1b[31m" in run("inspect_tokens", "input=jobs")


@pytest.mark.slow
def test_a_running_job_is_told_from_a_killed_one_and_invites_no_relaunch():
    write_jsonl("in.jsonl", TEXTS)
    script = copy_of("prepare_megatron", ".", ["import time", "open('begun', 'w').close()", "time.sleep(200)"])
    process = start(script, "input=in.jsonl", TINY, "workers=0", "output_dir=jobs/a")
    try:
        wait_until(Path("begun").exists)
        assert [(row["state"], row["command"]) for row in status_of("jobs")] == [("running", None)]
        assert (status_of("jobs/a")["status"], status_of("jobs/a")["finish"]) == ("running", None)
    finally:
        kill(process)
    (row,) = status_of("jobs")
    assert row["state"] == "stopped" and row["command"].endswith(f"output_dir={os.path.abspath('jobs/a')}")


def test_jobs_at_any_depth_in_one_folder_and_damaged(sweep):
    shutil.copytree(sweep / "words-2", "study/deep/down/a")
    tokens = shutil.copytree(sweep / "words-2", Path("study/cut")) / manifest_of("study/cut")["streams"][0]["files"][0]
    os.truncate(tokens, 2)
    write_jsonl("in.jsonl", TEXTS)
    for prefix in ("x", "y"):
        run("prepare_megatron", "input=in.jsonl", TINY, "workers=0", f"prefix={prefix}", "output_dir=study/two")
    rows = {os.path.relpath(row["path"], "study"): row for row in status_of("study")}
    assert list(rows) == ["cut", "deep/down/a", "two/x", "two/y"]
    assert rows["cut"]["state"] == "failed" and tokens.name in rows["cut"]["cause"]
    Path("empty").mkdir()
    assert "no job in or below" in run("inspect_tokens", "input=empty", "action=status", fails=True)
