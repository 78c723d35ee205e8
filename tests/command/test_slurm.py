"""On a real one-node Slurm. Every result must equal a local run's."""

import json
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest

from support import (
    EOS,
    ROOT,
    TRACING,
    command,
    copy_of,
    data_of,
    h5_ids,
    ids_of,
    kill,
    made_up_texts,
    needs,
    run,
    snippet,
    start,
    traced,
    wait_until,
    write_jsonl,
)

pytestmark = pytest.mark.xdist_group("slurm")
ON_SLURM = ["cluster=slurm", "cluster.cpus=2"]
DOCUMENTS = 600
# The second half of the documents waits for as long as the file `hold` exists.
HOLDING = [*TRACING, "while int(text.split()[1][2:]) >= 300 and os.path.exists('hold'):", "    time.sleep(0.05)"]


@pytest.fixture(scope="module")
def cluster():
    needs(
        shutil.which("slurmctld", path="/usr/sbin") and os.geteuid() == 0, "a local Slurm needs its packages and root"
    )
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # a socket's path must be short
        helper = ["bash", ROOT / "tests" / "local-slurm.sh"]
        subprocess.run([*helper, "up", folder], check=True, env=os.environ | {"LOCAL_SLURM_CPUS": "8"})
        yield folder
        subprocess.run([*helper, "down", folder], check=True)


@pytest.fixture(autouse=True)
def _on_cluster(cluster, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", f"{cluster}/slurm.conf")
    monkeypatch.setenv("PATH", f"{cluster}/bin:{os.environ['PATH']}")
    yield
    slurm("scancel", "--partition=local")


@pytest.fixture
def job():
    """A traced script with its input. Its local result is in local/."""
    write_jsonl("in.jsonl", made_up_texts(DOCUMENTS))
    job = copy_of("prepare_megatron", ".", HOLDING), "input=in.jsonl", "batch_bytes=1024"
    run(*job, "output_dir=local")
    return *job, "output_dir=out"


def slurm(*words):
    return subprocess.check_output(words, text=True)


def tasks(state="running"):
    return slurm("squeue", "--noheader", "--array", f"--states={state}", "--format=%i").split()


def in_mid_run(job, world_size):
    Path("hold").touch()
    launcher = start(*job, *ON_SLURM, f"world_size={world_size}", env={"TRACE": "trace"})
    wait_until(lambda: len(traced("trace")) >= 300 and len(list(Path("out").glob(".*/parts/*.ledger"))) == world_size)
    return launcher


def ends_well(launcher):
    printed = launcher.communicate(timeout=200)[0]
    assert launcher.returncode == 0, printed
    assert data_of("out") == data_of("local")


def test_a_sweep_of_two_tokenizers_and_four_ranks_is_one_array():
    for number in range(3):  # so that one rank has nothing to do
        write_jsonl(f"data/pile/train/{number:02d}.jsonl", made_up_texts(50, number))
    sweep, before = ["dataset=pile", "data_root=data", "tokenizer=gpt2,neox"], tasks("all")
    run("preprocess_pile", *sweep, "-m")
    Path("outputs/preprocess_pile").rename("local")
    run("preprocess_pile", *sweep, *ON_SLURM, "world_size=4", "-m")
    assert data_of("outputs/preprocess_pile") == data_of("local") and len(os.listdir("local")) == 2
    new = set(tasks("all")).difference(before)
    assert len(new) == 8 and len({task.partition("_")[0] for task in new}) == 1


@pytest.mark.parametrize("script", ["prepare_megatron", "pre_tokenize_data", "prepare_openwebtext"])
def test_a_copy_with_its_own_function_lambda_cached_model_and_neighbour_even_without_m(script):
    Path("my scripts").mkdir()
    Path("my scripts/neighbour.py").write_text("def is_long(text, limit):\n    return len(text) > limit\n")
    own = "import functools\nfrom neighbour import is_long\n\nshout = lambda text: text.upper()\n\n\n"
    own += "@functools.cache\ndef model():\n    return shout\n\n\ndef process_document"
    body = ["if is_long(text, settings.limit):", "    text = model()(text)"]
    copy = copy_of(script, "my scripts", body, "limit: int = 10**6", {"def process_document": own})
    run(copy, "limit=60", "output_dir=local")
    before = tasks("all")
    run(copy, "limit=60", "output_dir=out", *ON_SLURM, "world_size=2")
    assert data_of("out") == data_of("local") and len(tasks("all")) == len(before) + 2


def test_a_requeue_and_a_time_out_signal_in_mid_run(job):
    launcher = in_mid_run(job, 2)
    first, second = tasks()
    slurm("scontrol", "requeue", first)
    slurm("scancel", "--signal=USR2", second)
    wait_until(lambda: sorted(tasks("pending")) == sorted([first, second]))
    Path("hold").unlink()
    ends_well(launcher)
    assert len(traced("trace")) < DOCUMENTS * 1.25


def test_scancel_at_a_site_without_accounting_and_a_resubmission_at_another_world_size(job, monkeypatch):
    monkeypatch.setenv("PATH", os.environ["PATH"].partition(":")[2])  # without the stand-in for sacct
    launcher = in_mid_run(job, 2)
    slurm("scancel", *tasks())
    printed = launcher.communicate(timeout=200)[0]
    assert launcher.returncode == 1 and "2 of 2 tasks failed" in printed and "CANCELLED" in printed
    Path("hold").unlink()
    ends_well(start(*job, *ON_SLURM, "world_size=3", env={"TRACE": "second"}))
    assert 0 < len(traced("second")) < DOCUMENTS * 0.9


def test_the_launcher_waits_for_suspended_tasks(job):
    launcher = in_mid_run(job, 2)
    running = tasks()
    slurm("scontrol", "suspend", *running)
    with pytest.raises(subprocess.TimeoutExpired):
        launcher.wait(22)  # in which submitit would have given up on their results
    slurm("scontrol", "resume", *running)
    Path("hold").unlink()
    ends_well(launcher)


def test_a_task_whose_last_state_is_preempted_ends_the_launcher(job, monkeypatch):
    """This cluster cannot preempt, so its squeue is made to call a cancelled task that."""
    Path("bin").mkdir()
    Path("bin/squeue").write_text(f'#!/bin/sh\n{shutil.which("squeue")} "$@" | sed s/CANCELLED/PREEMPTED/\n')
    Path("bin/squeue").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').absolute()}:{os.environ['PATH']}")
    launcher = in_mid_run(job, 2)
    slurm("scancel", *tasks())
    printed = launcher.communicate(timeout=200)[0]
    assert launcher.returncode == 1 and "2 of 2 tasks failed" in printed and "PREEMPTED" in printed


def test_the_manuals_step_of_whole_batches():
    definitions = snippet("docs/copying.md", "def good").partition("tokens = lm.run")[0]
    definitions = re.sub(r"(?m)^Path\(.*\n", "", definitions)  # every task would write the input anew
    Path("scored.py").write_text(definitions + "if __name__ == '__main__':\n    lm.main(Settings, build_job)\n")
    Path("words.txt").write_text("spam")
    records = [{"text": "spam" if n % 5 == 0 else f"text {n}", "meta": {"score": n % 4}} for n in range(200)]
    Path("in.jsonl").write_text("\n".join(map(json.dumps, records)))
    run(Path("scored.py").absolute(), "input=in.jsonl", "output_dir=out", *ON_SLURM, "world_size=2")
    kept = [record["text"] for record in records if record["meta"]["score"] >= 2 and record["text"] != "spam"]
    (file,) = Path("out").glob("*.npy")
    assert np.load(file).tolist() == [token for text in kept for token in (*ids_of(text), EOS)]


def test_the_manuals_script_and_an_export_of_its_output():
    Path("my_filter.py").write_text(snippet("docs/copying.md", "def long_enough"))
    run(Path("my_filter.py").absolute(), "output_dir=local")
    run(Path("my_filter.py").absolute(), "output_dir=out", *ON_SLURM, "world_size=2", "-m")
    export = "export_tokens", "input=out", "format=hdf5", "shuffle=true"
    run(*export, "output_dir=here")
    run(*export, "output_dir=there", *ON_SLURM, "world_size=2")
    assert data_of("out") == data_of("local") and data_of("there") == data_of("here")


def test_the_last_rank_assembles_when_the_launcher_is_gone(job):
    kill(in_mid_run(job, 3))
    Path("hold").unlink()
    wait_until(lambda: not tasks("running,completing"))
    assert data_of("out") == data_of("local")


def test_a_failed_task_is_named_and_only_its_work_is_done_again():
    for name in "abc":
        write_jsonl(f"in/{name}.jsonl", [name])
    fault = ["if text == 'b' and not os.path.exists('mended'):", "    raise ValueError('no luck')", *TRACING]
    job = copy_of("prepare_megatron", ".", fault), "input=in", "output_dir=out", *ON_SLURM, "world_size=3"
    printed = run(*job, fails=True)
    task, log = re.search(
        r"1 of 3 tasks failed.*\n  rank=1 \(job (\S+)\): ValueError: no luck\n +log: (.*)", printed
    ).groups()
    wait_until(lambda: task in tasks("failed"))
    assert "b.jsonl, line 1" in Path(log).read_text()
    Path("mended").touch()
    run(*job, env={"TRACE": "trace"})
    assert traced("trace") == ["b"] and Path("out/corpus_text_document.idx").exists()


def test_a_sites_file_and_a_preset_of_ones_own_reach_the_node():
    write_jsonl("corpora/mine.jsonl", ["text"])
    files = {"local/site": "data_root: corpora\ncluster:\n  cpus: 3", "dataset/mine": "input: ${data_root}/mine.jsonl"}
    for name, content in files.items():
        Path("my-conf", name).parent.mkdir(parents=True)
        Path("my-conf", f"{name}.yaml").write_text("# @package _global_\n" * ("dataset" in name) + content)
    before = tasks("all")
    run("preprocess_pile", "dataset=mine", "--config-dir", "my-conf", "cluster=slurm")
    (task,) = set(tasks("all")).difference(before)
    assert "CPUs/Task=3" in slurm("scontrol", "show", "job", task)
    assert h5_ids("outputs/preprocess_pile/mine_gpt2") == [5239, 50256]


def test_a_hand_written_array(job):
    line = shlex.join(command(*job)) + " rank=$SLURM_ARRAY_TASK_ID world_size=$SLURM_ARRAY_TASK_COUNT"
    slurm("sbatch", "--array=0-2", "--wait", "--wrap", line)
    assert data_of("out") == data_of("local")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["input=in.jsonl,gone.jsonl"], "No input files"),
        (["tokenizer=gpt2,t5", "tokenizer.eos_id=50256"], "With tokenizer=t5"),
        (["world_size=2,4"], "world_size cannot be swept"),
        (["tokenizer=gpt2,neox", "output_dir=out"], "would write to out"),
        (["world_size=2000"], "allows arrays of 1001"),
        (["cluster.partition=nowhere"], "Invalid partition"),
    ],
)
def test_nothing_is_queued_if_any_point_is_wrong(arguments, message):
    write_jsonl("in.jsonl", ["text"])
    before = tasks("all")
    assert message in run("preprocess_pile", *ON_SLURM, *arguments, fails=True)
    assert len(tasks("all")) == len(before)
