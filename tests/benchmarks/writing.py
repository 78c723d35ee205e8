"""What a job writes, and how much disk it takes meanwhile. Each function yields the rows of a table."""

import os
import re
import resource
import shutil
import subprocess
import tempfile
import threading
from contextlib import suppress

from measure import measure
from workspace import HERE, require, script


def size_of(folder):
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                total += os.stat(os.path.join(parent, name)).st_blocks * 512
    return total


def watched(commands, space, name):
    """The run, and its bytes written and peak of disk as multiples of the output."""

    def watch():
        while not stopped.wait(0.05):
            sizes.append(size_of(space.folder / name))

    sizes, stopped, before = [0], threading.Event(), resource.getrusage(resource.RUSAGE_CHILDREN).ru_oublock
    threading.Thread(target=watch).start()
    try:
        taken = measure(*commands, folder=space.folder)
    finally:
        stopped.set()
    written, size = (
        512 * (resource.getrusage(resource.RUSAGE_CHILDREN).ru_oublock - before),
        size_of(space.folder / name),
    )
    return taken, f"{size / 1e6:,.0f}", f"{written / size:.2f}", f"{max(*sizes, size) / size:.2f}"


def writing(space):
    for number in range(4):
        space.write(f"in/{number}.jsonl", space.lines, max(1, space.options.repeat // 4))
    space.write("tiny.txt", (b"w%d b\n" % (number % 100) for number in range(2_000_000)))
    ranks = [("workers=1", "world_size=4", f"rank={rank}") for rank in range(4)]
    cases = {
        "One `.bin`, one rank": [("prepare_megatron", "input=in")],
        "`shards=true`, four ranks": [("prepare_megatron", "input=in", "shards=true", *rank) for rank in ranks],
        "HDF5, four ranks": [("preprocess_pile", "input=in", "ftfy=false", *rank) for rank in ranks],
        "One `.bin`, four ranks": [("prepare_megatron", "input=in", *rank) for rank in ranks],
        "Shuffled `.npy`, two million tiny lines": [("pre_tokenize_data", "input=tiny.txt", "tokenizer=gpt2")],
        "A shuffled export of that": [("export_tokens", "input=4", "format=npy", "shuffle=true")],
    }
    yield "Job", "Output, MB", "Bytes written / output", "Peak of disk / output"
    for number, (name, commands) in enumerate(cases.items()):
        yield name, *watched([script(*command, f"output_dir={number}") for command in commands], space, str(number))[1:]
    space.require_same("0/corpus_text_document.bin", "3/corpus_text_document.bin")


def slurm(space):
    """As root, on the tests' one-node cluster."""
    source = space.write("corpus.jsonl", space.lines)
    (space.folder / "in").mkdir()
    for number in range(space.options.repeat):
        shutil.copy(source, space.folder / "in" / f"{number:03d}.jsonl")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        helper = ["bash", HERE.parent / "local-slurm.sh"]
        subprocess.run([*helper, "up", folder], check=True, capture_output=True)
        os.environ["SLURM_CONF"] = f"{folder}/slurm.conf"
        try:
            job = script(
                "prepare_megatron", "input=in", "output_dir=out", "cluster=slurm", "cluster.cpus=1", "world_size=4"
            )
            taken, size, _, peak = watched([job], space, "out")
        finally:
            subprocess.run([*helper, "down", folder], check=True)
    logs = "".join(path.read_text() for path in space.folder.glob("outputs/logs/**/*_log.out"))
    copies = sorted(re.findall(r"^Rank (\d) copied (.*) of .* in (.*) s", logs, re.MULTILINE))
    measure(script("inspect_tokens", "input=out", "action=verify", "check_sources=false"), folder=space.folder)
    yield "Output, MB", "Seconds", "Peak of disk / output", "Copied by each rank"
    yield size, f"{taken.seconds:.0f}", peak, "; ".join(f"{size} in {seconds} s" for _, size, seconds in copies)


def extending(space):
    """A twentieth more, in a file that sorts into the middle."""
    lines, repeat = space.lines * space.options.repeat, space.options.repeat
    for number in range(repeat):
        space.write(f"in/{2 * number:03d}.jsonl", space.lines)
    yield "Job", "Fresh, s", "Extended, s", "Ratio", "Old token files written again"
    for options in ([], ["shards=true"]):
        job = "prepare_megatron", "input=in", *options
        (space.folder / "in" / f"{repeat | 1:03d}.jsonl").unlink(missing_ok=True)
        space.compare(1, grown=script(*job, "output_dir=grown"))
        old = {path.stat().st_ino for path in space.folder.glob("grown/*.bin")}
        space.write(f"in/{repeat | 1:03d}.jsonl", lines[::20])
        grown = measure(script(*job, "output_dir=grown", "extend=true"), folder=space.folder)
        (fresh,) = space.compare(1, fresh=script(*job, "output_dir=fresh"))
        names = sorted(name for name in os.listdir(space.folder / "fresh") if not name.endswith(".json"))
        require(len(names) + 1 == len(os.listdir(space.folder / "grown")), "the names of the files")
        for name in names:
            space.require_same(f"grown/{name}", f"fresh/{name}")
        again = len(old - {path.stat().st_ino for path in space.folder.glob("grown/*.bin")})
        times = f"{fresh.seconds:.1f}", f"{grown.seconds:.1f}", f"{grown.seconds / fresh.seconds:.2f}"
        yield " ".join(["`prepare_megatron", *options]) + "`", *times, f"{again} of {len(old)}"
