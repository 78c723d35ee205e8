"""Whatever stops a job, the same command ends with the same bytes and repeats little."""

import lzma
import os
import random
import signal
import subprocess
from pathlib import Path

import psutil
import pyarrow
import pyarrow.parquet
import pytest
import zstandard

from archives import shard_of, tar_of
from crashing import Task
from support import (
    PREPARING_SCRIPTS,
    TINY,
    TINY_EOS,
    TINY_FILE,
    TRACING,
    copy_of,
    data_of,
    made_up_texts,
    megatron_documents,
    needs,
    reference,
    run,
    traced,
    wait_until,
    write_jsonl,
)

OPTIONS = {
    "preprocess_pile": [TINY],
    "prepare_megatron": [TINY],
    "pre_tokenize_data": [TINY, "token_per_file=9000"],
    "prepare_openwebtext": ["shuffle=true"],
}
DOCUMENTS = 1500


def job_of(script):
    """A traced copy, over inputs of every kind that is cut differently."""
    texts = made_up_texts(DOCUMENTS)
    plain = texts[:400]
    packed = texts[400:1200]
    rows = texts[1200:]
    Path("in").mkdir()
    if script == "prepare_openwebtext":
        Path("in/a_data.xz").write_bytes(shard_of(plain + rows))
        shards = {f"{start}_data.xz": shard_of(packed[start : start + 20]) for start in range(0, len(packed), 20)}
        Path("in/b.tar.xz").write_bytes(lzma.compress(tar_of(shards)))
    else:
        write_jsonl("in/a.jsonl", plain)
        Path("in/b.jsonl.zst").write_bytes(zstandard.compress(write_jsonl("packed", packed).read_bytes()))
        pyarrow.parquet.write_table(pyarrow.table({"text": rows}), "in/c.parquet", row_group_size=50)
    return copy_of(script, ".", TRACING), "input=in", "batch_bytes=4096", *OPTIONS[script]


def visible(folder):
    return list(Path(folder).glob("[!.]*"))


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.slow
@pytest.mark.parametrize("script", PREPARING_SCRIPTS)
def test_kills_at_random_moments_and_any_parallelism(script):
    job = job_of(script)
    generator = random.Random(script)
    run(*job, "output_dir=whole", "workers=0")
    for number, options in enumerate([["workers=2"], ["workers=1", "world_size=2", "-m"], ["workers=3"]]):
        moment = generator.randint(250, 350)
        task = Task(*job, "output_dir=out", *options, env={"TRACE": f"trace{number}", "PAUSE": 0.015})
        wait_until(lambda: len(traced(f"trace{number}")) > moment)  # noqa: B023
        task.kill()
        assert not visible("out")
    run(*job, "output_dir=out", "world_size=3", "-m", env={"TRACE": "trace3"})
    assert data_of("out") == data_of("whole")
    # Each kill may lose what its workers had in hand, and what they had not yet synced.
    before_kills = [text for number in range(3) for text in traced(f"trace{number}")]
    assert len({*before_kills, *traced("trace3")}) == DOCUMENTS
    assert DOCUMENTS - len(traced("trace3")) > max(450, len(before_kills) / 2)
    assert "already finished" in run(*job, "output_dir=out", env={"TRACE": "trace4"}) and not traced("trace4")


@pytest.fixture
def small_disk():
    """Its argument sets the size of the file system at disk/."""
    disk = Path("disk").absolute()
    disk.mkdir()
    mounted = subprocess.run(["sh", "-c", 'mount -t tmpfs -o size=4k tmpfs "$0"', disk], capture_output=True)
    needs(not mounted.returncode, "a full disk needs the right to mount a tmpfs")
    yield lambda size: subprocess.run(["mount", "-o", f"remount,size={size}", disk], check=True)
    subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.slow
@pytest.mark.parametrize(("script", "too_little"), [("preprocess_pile", 1.35), ("prepare_openwebtext", 2)])
def test_a_full_disk(script, too_little, small_disk):
    job = job_of(script)
    run(*job, "output_dir=whole")
    size = sum(len(data) for name, data in data_of("whole").items() if "tokenizer" not in name)
    for number, room in enumerate([size // 2, int(size * too_little)]):  # while tokenizing, and while copying
        small_disk(room + 30_000)
        # The last quarter of a second may be lost, and without a pause that can be the whole run.
        env = {"TRACE": number, "PAUSE": 0.003}
        printed = run(*job, "output_dir=disk/out", f"workers={number + 1}", env=env, fails=True)
        assert "No space left" in printed and not visible("disk/out")
    small_disk("64m")
    run(*job, "output_dir=disk/out", "world_size=2", "-m", env={"TRACE": 2})
    assert data_of("disk/out") == data_of("whole")
    assert not traced("2") and len(traced("0") + traced("1")) < DOCUMENTS * 1.2


@pytest.mark.slow
def test_a_sweep_that_cannot_fit_is_refused_before_it_starts(small_disk):
    printed = run(*job_of("prepare_megatron"), "output_dir=disk/out", "-m", fails=True)
    assert "should be about" in printed and not Path("disk/out").exists()


@pytest.mark.parametrize(
    ("victim", "number", "status", "message"),
    [
        ("worker", signal.SIGKILL, 1, "killed by SIGKILL"),
        ("group", signal.SIGINT, 130, "Interrupted"),
        ("parent", signal.SIGKILL, -9, ""),
    ],
)
def test_a_signal_ends_the_job_and_leaves_no_process(victim, number, status, message):
    task = Task(*job_of("preprocess_pile"), "workers=2", env={"TRACE": "trace", "PAUSE": 600})
    wait_until(lambda: len(traced("trace")) == 2)
    pid = task.process.pid
    workers = psutil.Process(pid).children()
    os.kill({"worker": workers[0].pid, "group": -pid, "parent": pid}[victim], number)
    assert task.wait(60) == status
    assert message in task.log.read_text() and "Traceback" not in task.log.read_text()
    wait_until(lambda: all(map(is_gone, workers)))


def test_an_error_in_a_scripts_function_names_the_document():
    write_jsonl("in.jsonl", ["a", "b"])
    task = Task(copy_of("preprocess_pile", ".", ["1 / (text != 'b')"]), "input=in.jsonl", TINY)
    assert task.wait(60) == 1
    assert "ZeroDivisionError" in task.log.read_text() and "in.jsonl, line 2" in task.log.read_text()


def test_choosing_text_for_spelled_special_tokens_keeps_the_work():
    special = reference(TINY_FILE).id_to_token(TINY_EOS)
    write_jsonl("in.jsonl", [f"{text} {special}" for text in made_up_texts(DOCUMENTS)])
    job = copy_of("prepare_megatron", ".", TRACING), "input=in.jsonl", TINY, "batch_bytes=4096", "workers=1"
    printed = run(*job, "output_dir=out", env={"TRACE": "first", "PAUSE": 0.002}, fails=True)
    assert "special_tokens=match" in printed and "special_tokens=text" in printed
    assert len(traced("first")) < DOCUMENTS and not visible("out")
    run(*job, "output_dir=out", "special_tokens=text", env={"TRACE": "second"})
    assert len(traced("second")) <= DOCUMENTS - 200
    assert [ids.count(TINY_EOS) for ids in megatron_documents("out/corpus_text_document")] == [1] * DOCUMENTS


def test_unknown_tokens_stop_a_job_early_only_once_the_rest_could_not_make_up_for_them():
    Path("vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nthe\n")
    unknown = [f"{number} " + "x " * 99 for number in range(600)]  # 100 unknown tokens each
    write_jsonl("bad.jsonl", unknown)
    job = copy_of("prepare_megatron", ".", TRACING), "tokenizer.vocab_file=vocab.txt", "append_eod=false"
    job += "batch_bytes=4096", "workers=1"
    printed = run(*job, "input=bad.jsonl", "output_dir=bad", env={"TRACE": "first", "PAUSE": 0.003}, fails=True)
    assert "100.0% of the tokens so far are unknown" in printed and len(traced("first")) < 600
    run(*job, "input=bad.jsonl", "output_dir=bad", "max_unknown_share=1", env={"TRACE": "second"})
    assert len(traced("second")) <= 500 and megatron_documents("bad/corpus_text_document") == [[1] * 100] * 600

    # The first half is all unknown, but the whole is within the limit.
    write_jsonl("mixed.jsonl", unknown[:150] + ["the " * 100] * 150)
    run(*job, "input=mixed.jsonl", "output_dir=mixed", "max_unknown_share=0.6", env={"TRACE": "third", "PAUSE": 0.003})


def test_many_unknown_tokens_stop_a_job_until_they_are_accepted():
    Path("vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nthe\n")
    write_jsonl("in.jsonl", ["the stone"] * 150)
    job = copy_of("prepare_megatron", ".", TRACING), "input=in.jsonl", "tokenizer.vocab_file=vocab.txt", "workers=0"
    job += "append_eod=false", "output_dir=out"
    printed = run(*job, fails=True)
    assert "50.0% of the tokens are unknown" in printed and "max_unknown_share=1" in printed and not visible("out")
    assert "warning: 50%" not in run(*job, "max_unknown_share=1", env={"TRACE": "trace"}) and not traced("trace")
    assert megatron_documents("out/corpus_text_document") == [[5, 1]] * 150
    assert "already finished" in run(*job)
