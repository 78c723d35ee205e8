"""The state of a job, as another process tells it from the job's folder."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from crashing import Task
from lmprep_common.run.status_records import record_failure
from lmprep_common.status.jobs import State, statuses_below, statuses_in
from support import TINY, TRACING, copy_of, data_of, made_up_texts, run, wait_until, write_jsonl

FAILING = [*TRACING, "if os.path.exists('fail'):", "    raise ValueError('no good')"]


def job_of():
    write_jsonl("in.jsonl", made_up_texts(300))
    return copy_of("prepare_megatron", ".", FAILING), "input=in.jsonl", TINY, "batch_bytes=1024", "workers=1"


def status_of(folder="out"):
    (status,) = statuses_in([Path(folder)])
    return status


def test_running_then_killed_then_failed_then_finished():
    job = *job_of(), "output_dir=out"
    task = Task(*job, env={"PAUSE": 0.05})
    wait_until(lambda: any(status.seconds_left for status in statuses_in([Path("out")])))
    status = status_of()
    assert status.state is State.RUNNING and 0 < status.share_done < 1 and status.missing_inputs == ["in.jsonl"]
    assert 0 < status.text_bytes_per_second < 20 * 400  # 20 documents a second at most, and none is longer

    task.kill()
    status = status_of()
    assert (status.state, status.cause, status.seconds_left) == (State.STOPPED, "It was killed.", None)

    Path("fail").touch()
    assert Task(*job).wait() == 1
    status = status_of()
    assert status.state is State.FAILED and status.cause.startswith("ValueError: no good The document is at")
    assert "no good" in Path(status.log).read_text()

    Path("fail").unlink()
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    subprocess.run(status.command, shell=True, cwd="/", env=os.environ | {"PATH": path}, check=True)
    status = status_of()
    assert (status.state, status.counts.written) == (State.FINISHED, 300)
    assert not list(Path("out").glob(".*"))


def test_a_task_on_another_node_is_known_by_its_heartbeat():
    task = Task(*job_of(), "output_dir=out", at=r"sync .*\.part$", send=signal.SIGSTOP)
    wait_until(task.is_stopped)
    task.kill()
    (path,) = Path("out").glob(".*status/*.task.json")
    record = json.loads(path.read_text())
    record["process"]["node"] = "another"
    path.write_text(json.dumps(record))
    assert status_of().state is State.RUNNING
    os.utime(path, (0, time.time() - 120))
    assert status_of().state is State.STOPPED


@pytest.mark.slow
def test_the_job_that_replaces_an_output_is_shown_and_a_refused_one_is_not():
    job = *job_of(), "output_dir=out"
    run(*job)
    old = data_of("out")
    run(*job, "append_eod=false", fails=True)
    assert status_of().state is State.FINISHED and data_of("out") == old
    replacing = *job, "append_eod=false", "overwrite=true"
    assert Task(*replacing, at="draft-").wait() == -signal.SIGKILL
    assert (status_of().state, status_of().settings["append_eod"]) == (State.STOPPED, False)
    assert Task(*replacing, at="rename .*manifest.json", later=1).wait() == -signal.SIGKILL
    assert (status_of().state, status_of().settings["append_eod"]) == (State.FINISHED, False)


def test_jobs_below_a_folder_whatever_else_is_there():
    job = job_of()
    record_failure(Path("all/a"), command="python mine.py", cause="It could not be built.", settings={"x": 1})
    status = status_of("all/a")
    assert (status.state, status.cause, status.settings) == (State.FAILED, "It could not be built.", {"x": 1})
    run(*job, "output_dir=all/a")
    run(*job, "output_dir=all/a", "prefix=second.one", "world_size=2", "rank=0")
    shutil.copytree("all/a", "all/deep/b", ignore=shutil.ignore_patterns(".*", "*.idx"))
    Path("all/manifest.json").write_text('{"another": "tool"}')
    Path("all/deep/loop").symlink_to("..")
    found = [(str(status.folder), status.prefix, status.state) for status in statuses_below(Path("all"))]
    assert found == [
        ("all/a", "corpus", State.FINISHED),
        ("all/a", "second.one", State.STOPPED),
        ("all/deep/b", "corpus", State.FAILED),
    ]
    assert "idx is missing" in status_of("all/deep/b").cause
