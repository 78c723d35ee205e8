"""Wherever a job is killed, and whatever then befalls its work folder, the same command gives the clean run's bytes."""

import os
import random
import re
import shutil
import signal
import subprocess
from itertools import count
from pathlib import Path

import pytest

from crashing import Task
from support import TINY, copy_of, data_of, made_up_texts, manifest_of, needs, run, wait_until, write_jsonl

JOBS = {
    "in place": ["prepare_megatron", "input=in", TINY, "shards=true", "batch_bytes=4096", "workers=2"],
    "two ranks": ["prepare_megatron", "input=in", TINY, "batch_bytes=4096", "workers=0", "world_size=2", "rank=1"],
    "export": ["export_tokens", "input=tokens", "format=npy", "shuffle=true", "val_fraction=0.3", "workers=0"],
}
STAGES = {
    "tokenized": r"rename .*/plan$",
    "copied in part": r"rename .*/copy-\w+-2\.",
    "ready": r"rename out/[^.]",
    "half published": r"rename out/.*table",
}


def start_of(name):
    """The job's command, its clean result, and a function that puts `out` back to where that command starts."""
    for number in range(2):
        write_jsonl(f"in/{number}.jsonl", made_up_texts(70, number))
    script, *arguments = JOBS[name]
    Path("start").mkdir()
    if name == "export":
        Task("prepare_megatron", "input=in", TINY, "output_dir=tokens").succeeds()
    Task(script, *arguments, "rank=null", "output_dir=clean").succeeds()
    if name == "two ranks":
        Task(script, *arguments, "rank=0", "output_dir=start").succeeds()
    return [script, *arguments, "output_dir=out"], data_of("clean")


def restore(folder):
    shutil.rmtree("out", ignore_errors=True)
    shutil.copytree(folder, "out")


def assert_finishes(job, clean, case):
    printed = Task(*job).succeeds()
    assert data_of("out") == clean, (case, printed)
    assert manifest_of("out")["outputs"] == manifest_of("clean")["outputs"], case


def visible_data(folder="out"):
    return {file: data for file, data in data_of(folder, may_be_empty=True).items() if not file.startswith(".")}


def assert_nothing_false_is_visible(clean):
    assert visible_data().items() <= clean.items()
    assert visible_data() == clean or not any(Path("out").glob("*manifest.json"))


def stages_of(name):
    """A job that writes in place copies no tokens."""
    return [stage for stage in STAGES if (name, stage) != ("in place", "copied in part")]


def kill_at(job, name, stage):
    """Leaves the killed job in `out`, and a copy of it in `stopped`. Returns its work folder."""
    restore("start")
    if stage != "first rank":
        assert Task(*job, at=STAGES[stage]).wait() == -signal.SIGKILL, (name, stage)
    shutil.rmtree("stopped", ignore_errors=True)
    shutil.copytree("out", "stopped")
    (work,) = Path("out").glob(".*lmprep-work-*")
    return work


@pytest.mark.parametrize("name", JOBS)
def test_a_kill_at_each_stage_in_turn(name):
    job, clean = start_of(name)
    restore("start")
    for stage in stages_of(name):
        assert Task(*job, at=STAGES[stage]).wait() == -signal.SIGKILL, stage
        assert_nothing_false_is_visible(clean)
    assert_finishes(job, clean, name)


@pytest.mark.slow
@pytest.mark.parametrize("name", JOBS)
def test_a_kill_at_every_rename_and_sync(name):
    """How often workers sync varies, so the end of the job is counted from its own first event."""
    job, clean = start_of(name)
    last_events = []
    for at in (".", "draft-"):
        for later in count():
            restore("start")
            task = Task(*job, at=at, later=later)
            if task.wait() == 0 or (at == "." and "draft-" in "".join(task.events())):
                break
            last_events.append(task.events()[-1])
            assert task.process.exitcode == -signal.SIGKILL, task.log.read_text()
            assert_nothing_false_is_visible(clean)
            assert_finishes(job, clean, last_events[-1])
    reached = [stage for stage, at in STAGES.items() if any(re.search(at, event) for event in last_events)]
    assert set(reached) >= set(stages_of(name))


@pytest.mark.slow
def test_a_kill_while_an_older_output_is_replaced_never_mixes_the_two():
    job, clean = start_of("in place")
    write_jsonl("older/0.jsonl", ["older"])
    for number in (1, 2):
        shutil.copy("older/0.jsonl", f"older/{number}.jsonl")
    Task(*job, "input=older", "output_dir=start").succeeds()
    older = data_of("start")
    job.append("overwrite=true")
    restore("start")
    task = Task(*job)
    task.succeeds()
    first = next(number for number, event in enumerate(task.events()) if "/old/" in event)
    for event in range(0, len(task.events()) - first, 2):
        restore("start")
        assert Task(*job, at="/old/", later=event).wait() == -signal.SIGKILL
        visible = visible_data()
        assert visible.items() <= clean.items() or visible.items() <= older.items()
        assert visible in (clean, older) or not Path("out/corpus.manifest.json").exists()
        assert_finishes(job, clean, event)


def flip(path, generator):
    data = bytearray(path.read_bytes())
    data[generator.randrange(len(data))] ^= 1 << generator.randrange(8)
    path.write_bytes(data)


def cut(path, generator):
    os.truncate(path, generator.randrange(path.stat().st_size))


def remove(path, generator):
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink()


def files_by_kind(work):
    kinds = {}
    for path in sorted(work.rglob("*")):
        kind = re.sub(r"[0-9a-f]{12,}", "*", path.name) if path.is_dir() else path.suffix or path.name
        kinds.setdefault(kind, []).append(path)
    assert {".json", "parts", "claims"} <= kinds.keys()
    return kinds


def damages_for(path):
    return [flip, cut, remove] if path.is_file() and path.stat().st_size else [remove]


def assert_survives(job, clean, stage, kind, path, damage, generator):
    restore("stopped")
    damage(path, generator)
    # The loss of another rank's ledger or mark looks as if that rank had not run.
    if kind in ("claims", ".finished") or (stage == "first rank" and kind == "parts"):
        job = [*job, "rank=null"]
    assert_finishes(job, clean, (kind, damage.__name__))


def test_one_damage_to_each_kind_of_file():
    job, clean = start_of("two ranks")
    generator = random.Random(0)
    kinds = files_by_kind(kill_at(job, "two ranks", "copied in part"))
    assert {".part", ".notes", ".ledger", ".npz", ".staged", ".done"} <= kinds.keys()
    for kind in (".json", ".part", ".notes", ".ledger", ".npz", ".staged"):
        restore("stopped")
        path = generator.choice(kinds[kind])
        assert_survives(job, clean, "copied in part", kind, path, generator.choice(damages_for(path)), generator)


@pytest.mark.slow
@pytest.mark.parametrize("name", JOBS)
def test_damage_to_each_kind_of_file_at_each_stage(name):
    """Each kind of file meets the kinds of damage in turn, from stage to stage."""
    job, clean = start_of(name)
    generator = random.Random(name)
    stages = ["first rank", *stages_of(name)] if name == "two ranks" else stages_of(name)
    for turn, stage in enumerate(stages):
        for kind, paths in files_by_kind(kill_at(job, name, stage)).items():
            restore("stopped")
            path = generator.choice(paths)
            damages = damages_for(path)
            assert_survives(job, clean, stage, kind, path, damages[turn % len(damages)], generator)


def test_only_the_damaged_batches_are_done_again():
    job, clean = start_of("two ranks")
    restore("start")
    part = max(Path("out").glob(".*/parts/*.part"), key=lambda path: path.stat().st_size)
    part.write_bytes(bytes(100) + part.read_bytes()[100:])
    printed = Task(*job).succeeds()
    assert "does not match its checksum" in printed and data_of("out") == clean
    (total, done), *_ = re.findall(r"Working on ([\d.]+) kB .* resuming with ([\d.]+) kB done", printed)
    assert 0 < float(total) - float(done) < 4.2


@pytest.mark.parametrize("script", ["export_tokens", pytest.param("mix_tokens", marks=pytest.mark.slow)])
def test_the_same_export_or_mix_started_twice_at_once(script):
    """The first is held while it drafts its layout, so that the second is sure to meet that draft."""
    write_jsonl("in.jsonl", made_up_texts(100))
    Task("prepare_megatron", "input=in.jsonl", TINY, "output_dir=tokens", "workers=0").succeeds()
    source = ["input=tokens"] if script == "export_tokens" else ["sources.a.input=tokens", "sources.a.weight=1"]
    job = [script, *source, "format=npy", "shuffle=true", "workers=0"]
    Task(*job, "output_dir=clean").succeeds()
    first = Task(*job, "output_dir=out", at="draft-", send=signal.SIGSTOP, name="first")
    wait_until(first.is_stopped)
    second = Task(*job, "output_dir=out", at="draft-", send=signal.SIGSTOP, name="second")
    wait_until(second.is_stopped)
    for task in (first, second):
        task.signal(signal.SIGCONT)
    for task in (first, second):
        task.succeeds()
    assert data_of("out") == data_of("clean")


@pytest.fixture(params=["one node", "stale lookups"])
def nodes(request):
    """The folder `shared` as each of two nodes sees it. Mounted apart, each caches names and sizes for seconds."""
    Path("shared").mkdir()
    if request.param == "one node":
        yield "shared", "shared"
        return
    needs(shutil.which("bindfs"), "stale lookups need bindfs, and the right to mount it")
    for name in "ab":
        Path(name).mkdir()
        caches = "entry_timeout=2,negative_timeout=2,attr_timeout=2"
        needs(not subprocess.run(["bindfs", "-o", caches, "shared", name]).returncode, "bindfs cannot mount")
    yield "a", "b"
    for name in "ab":
        subprocess.run(["umount", "--lazy", Path(name).absolute()], check=True)


@pytest.mark.slow
@pytest.mark.parametrize("shards", ["true", "false"])
def test_a_stopped_task_that_wakes_late_changes_nothing(nodes, shards):
    """The filter is random, so that any byte of the late task's would show."""
    write_jsonl("in/0.jsonl", made_up_texts(200))
    script = copy_of("prepare_megatron", ".", ["if os.urandom(1)[0] < 80:", "    return lm.Drop('chance')"])
    job = [script, "input=in", TINY, "batch_bytes=4096", "workers=0", f"shards={shards}", "overwrite=true"]
    moments = [r"sync .*\.part$", *STAGES.values(), "rename .*manifest.json", "rename .*/old/"]
    for number, at in enumerate(at.replace("out/", r"\w+/out\d/") for at in moments):
        if shards == "true" and "copy-" in at:
            continue
        late = f"output_dir={nodes[0]}/out{number}"
        other = f"output_dir={nodes[1]}/out{number}"
        folder = f"shared/out{number}"
        Task(*job, late, "append_eod=false").succeeds()  # an older output, for both to replace
        if shards == "false":
            Task(*job, late, "world_size=2", "rank=0").succeeds()
        sleeper = Task(*job, late, at=at, send=signal.SIGSTOP, name="late")
        wait_until(sleeper.is_stopped)
        Task(*job, other).succeeds()
        finished = data_of(folder), manifest_of(folder)
        sleeper.signal(signal.SIGCONT)
        sleeper.succeeds()
        assert (data_of(folder), manifest_of(folder)) == finished, at
    run("inspect_tokens", "input=shared/out*", "action=verify")


@pytest.mark.slow
def test_a_task_that_starts_just_after_another_node_has_published_finds_the_job_finished(nodes):
    job, clean = start_of("in place")
    run(*job, "output_dir=shared/made")
    Path("shared/out").mkdir()
    for path in Path("shared/made").glob("*.bin"):
        assert not Path(nodes[1], "out", path.name).exists()  # which that node now remembers
    for path in Path("shared/made").iterdir():
        path.rename(Path("shared/out", path.name))
    printed = run(*job, f"output_dir={nodes[1]}/out")
    assert "Working on" not in printed and data_of("shared/out") == clean


@pytest.mark.slow
def test_live_ranks_on_two_nodes_and_one_that_is_stopped_while_it_leads(nodes):
    job, clean = start_of("two ranks")
    ranks = [[*job, f"output_dir={nodes[rank % 2]}/out", "world_size=4", f"rank={rank}"] for rank in range(4)]
    for rank in ranks[1:]:
        Task(*rank).succeeds()
    leader = Task(*ranks[0], at=r"rename .*/copy-\w+-1\.", send=signal.SIGSTOP, name="leader")
    wait_until(leader.is_stopped)
    for task in [Task(*rank, name=f"rank{number}") for number, rank in enumerate(ranks[1:])]:
        task.succeeds()
    assert data_of("shared/out") == clean
    leader.signal(signal.SIGCONT)
    leader.succeeds()
    assert data_of("shared/out") == clean
