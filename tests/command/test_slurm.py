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
from command import sweeping

from support import (
    EOS,
    ROOT,
    TINY,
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

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("slurm")]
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
    job = copy_of("prepare_megatron", ".", HOLDING), "input=in.jsonl", TINY, "batch_bytes=1024"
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


@pytest.mark.parametrize("script", ["pre_tokenize_data", "prepare_openwebtext", "filter_documents"])
def test_a_copy_with_its_own_function_lambda_cached_model_and_neighbour_even_without_m(script):
    Path("my scripts").mkdir()
    Path("my scripts/neighbour.py").write_text("def is_long(text, limit):\n    return len(text) > limit\n")
    own = "import functools\nfrom neighbour import is_long\n\nshout = lambda text: text.upper()\n\n\n"
    own += "@functools.cache\ndef model():\n    return shout\n\n\ndef process_document"
    body = ["if is_long(text, settings.limit):", "    text = model()(text)"]
    copy = copy_of(script, "my scripts", body, "limit: int = 10**6", {"def process_document": own})
    keys = ["limit=60", TINY] if script == "pre_tokenize_data" else ["limit=60"]
    run(copy, *keys, "output_dir=local")
    before = tasks("all")
    run(copy, *keys, "output_dir=out", *ON_SLURM, "world_size=2")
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


def wrap(program, lines, monkeypatch):
    """Puts a shell script in front of one of Slurm's commands. `$real` is that command."""
    Path("bin").mkdir()
    Path("bin", program).write_text(f"#!/bin/sh\nreal={shutil.which(program)}\n{lines}\n")
    Path("bin", program).chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').absolute()}:{os.environ['PATH']}")


def test_the_launcher_waits_for_suspended_tasks(job, monkeypatch):
    wrap("squeue", f'echo asked >> {Path("polls").absolute()}; exec $real "$@"', monkeypatch)
    launcher = in_mid_run(job, 2)
    running = tasks()
    slurm("scontrol", "suspend", *running)
    polls = len(traced("polls"))
    wait_until(lambda: len(traced("polls")) >= polls + 3 or launcher.poll() is not None)
    assert launcher.poll() is None
    slurm("scontrol", "resume", *running)
    Path("hold").unlink()
    ends_well(launcher)


def test_a_task_whose_last_state_is_preempted_ends_the_launcher(job, monkeypatch):
    """This cluster cannot preempt, so its squeue is made to call a cancelled task that."""
    wrap("squeue", '$real "$@" | sed s/CANCELLED/PREEMPTED/', monkeypatch)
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
    Path("my_filter.py").write_text(snippet("docs/copying.md", "def process_document"))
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
    job = copy_of("prepare_megatron", ".", fault), "input=in", TINY, "output_dir=out", *ON_SLURM, "world_size=3"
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


def test_of_six_points_one_raises_and_one_is_cancelled_and_the_same_command_does_the_rest():
    sweep = *sweeping.six_points(), *ON_SLURM, "cluster.array_parallelism=1"
    printed = run(*sweep, "detach=true")
    array = re.search(r"Queued 6 tasks as Slurm job (\d+)", printed)[1]
    assert "inspect_tokens.py input=outputs/mine action=status" in printed
    wait_until(Path("waiting").exists, 200)
    assert sweeping.states() == ["finished", "failed", "finished", "running", "queued", "queued"]
    slurm("scancel", "--signal=KILL", "--full", f"{array}_3")
    wait_until(lambda: not tasks("pending,running,completing"), 200)
    rows = sweeping.rows()
    assert sweeping.states() == ["finished", "failed", "finished", "stopped", "finished", "finished"]
    assert "ValueError: no luck" in rows[2]["cause"] and "raise ValueError" in Path(rows[2]["log"]).read_text()

    Path("trouble").unlink()
    sweeping.documents_seen()
    printed = run(*sweep)
    assert "Queued 2 tasks" in printed and "6 jobs: 6 finished." in printed
    assert sweeping.documents_seen() == {2: sweeping.DOCUMENTS, 4: sweeping.DOCUMENTS}


def test_a_queued_task_runs_the_launched_code_or_refuses():
    write_jsonl("in.jsonl", ["text"])
    Path("early.py").write_text("def shout(text):\n    return text.upper()\n")
    Path("late.py").write_text("END = '!'\n")
    for name in ("same", "changed"):
        Path(f"{name}.txt").write_text(name)
    imports = {"def process_document": "from early import shout\n\n\ndef process_document"}
    script = copy_of(
        "prepare_megatron", ".", ["import late", "text = shout(text) + late.END"], "words: str = ''", imports
    )
    run(script, "input=in.jsonl", TINY, "output_dir=local")
    sweep = script, "input=in.jsonl", TINY, "words=same.txt,changed.txt", "output_dir=out/${words}", *ON_SLURM
    held = "detach=true", "+hydra.launcher.additional_parameters.hold=true"
    array = re.search(r"Slurm job (\d+)", run(*sweep, *held))[1]
    assert run(*sweep, *held).count("is still queued") == 2 and len(tasks("pending")) == 2

    Path("early.py").unlink()
    Path("late.py").write_text("END = '?'\n")
    Path("changed.txt").write_text("since")
    script.write_text("raise SystemExit")
    slurm("scontrol", "release", array)
    wait_until(lambda: not tasks("pending,running,completing"))
    assert data_of("out/same.txt") == data_of("local")
    (row,) = json.loads(run("inspect_tokens", "input=out/changed.txt", "action=status", "json=true"))
    assert row["state"] == "failed" and "since it was launched: the file of words=changed.txt" in row["cause"]


def test_neither_an_allocations_variables_nor_a_urls_secret_reach_the_tasks_files(monkeypatch):
    wrap("sbatch", f'env | grep -E "^(SLURM|SBATCH)_" > {Path("seen").absolute()}; exec $real "$@"', monkeypatch)
    url = "https://bob:it's-SECRET@host.invalid/?ids[]=1&token=SECRET"  # It is only compared, never fetched.
    script = copy_of("prepare_megatron", ".", ["assert settings.url.count('secret'.upper()) == 2"], "url: str = ''")
    inside = {"SLURM_JOB_ID": 99, "SLURM_CPU_BIND": "quiet,mask_cpu:0x8000", "SLURM_MEM_PER_CPU": 100}
    run(script, TINY, f"url={url}", *ON_SLURM, env=inside | {"SBATCH_PARTITION": "local"})
    assert sorted(line.partition("=")[0] for line in traced("seen")) == ["SBATCH_PARTITION", "SLURM_CONF"]
    files = [path for path in Path("outputs").rglob("*") if path.is_file()]
    assert [path for path in files if b"SECRET" in path.read_bytes()] == []
    assert any(path.name.endswith("_submitted.pkl") for path in files)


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
