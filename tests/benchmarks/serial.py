"""The CPU time of a job's stages: the share of those that only one task can do, and the rates that size a large job.

As a program, it runs one rank of a script, and prints those times: `python serial.py SCRIPT ARGUMENTS`.
"""

import os
import re
import runpy
import statistics
import sys
import time
from collections import Counter

DOCUMENTS = 20_000_000
RANKS = 8


def serial(space, documents=DOCUMENTS):
    """The time in which a rank waits for another is left out of the total, since it would only flatter the share."""
    _write_one_liners(space, "short.jsonl", documents)
    rounds = space.options.rounds
    export = "export_tokens", "input=short"
    jobs = {
        "short": ("One-line documents, to one pair", rounds, "prepare_megatron", "input=short.jsonl"),
        "shuffled": ("Those, exported shuffled", rounds, *export, "format=megatron", "shuffle=true"),
        "plain": ("Exported in order", 1, *export, "format=megatron"),
        "parquet": ("Exported to Parquet", 1, *export, "format=parquet"),
    }
    yield f"Job on {RANKS} ranks", "Rounds", "CPU seconds", "Of those, in one task", "Share"
    for folder, (title, count, *command) in jobs.items():
        runs = [_stage_seconds(space, folder, RANKS, *command) for _ in range(count)]
        totals = [run["all"] - run["waiting"] for run in runs]
        alone = [run["layout"] + run["publish"] + run["unshared"] for run in runs]
        share = statistics.median(part / total for part, total in zip(alone, totals, strict=True))
        yield title, count, f"{statistics.median(totals):.1f}", f"{statistics.median(alone):.2f}", f"{share:.1%}"


def rates(space, documents=3_000_000):
    """The rates of the model in docs/clusters.md, for each second of a core."""
    yield "Stage", "Rate"
    space.write("corpus.jsonl", space.lines, space.options.repeat)
    corpus = _stage_seconds(space, "corpus", 2, "prepare_megatron", "input=corpus.jsonl")  # one rank would not copy
    yield "Tokenize and write", f"{space.megabytes * space.options.repeat / corpus['batches']:.0f} MB/s of text"
    token_bytes = (space.folder / "corpus" / "corpus_text_document.bin").stat().st_size
    yield "Read back, check and copy", f"{token_bytes / 1e6 / (corpus['check'] + corpus['copy']):.0f} MB/s of tokens"

    batch_bytes = 8192
    batches = _write_one_liners(space, "small.jsonl", documents // 6).stat().st_size / batch_bytes
    small = _stage_seconds(space, "small", 1, "prepare_megatron", "input=small.jsonl", f"batch_bytes={batch_bytes}")
    yield "Plan the files", f"{small['layout'] / batches * 1000:.2f} ms a batch"

    _write_one_liners(space, "short.jsonl", documents)
    short = _stage_seconds(space, "short", 1, "prepare_megatron", "input=short.jsonl")  # its tokens are in place
    yield "Write the indexes and the document table", f"{documents / 1e6 / short['copy']:.1f} million documents/s"
    export = "export_tokens", "input=short"
    laid_out_alone = {
        "an export in order": (*export, "format=megatron"),
        "a shuffled export": (*export, "format=megatron", "shuffle=true"),
        "a packed export": (*export, "format=npy", "pack=2049"),
        "a shuffled preparing job": ("pre_tokenize_data", "input=short.jsonl", "tokenizer=gpt2"),
    }
    for title, command in laid_out_alone.items():
        seconds = _stage_seconds(space, "laid_out", 1, *command)
        yield f"Lay out {title}", f"{documents / 1e6 / seconds['layout']:.1f} million documents/s"


def _write_one_liners(space, name, count):
    from scale import one_liners

    path = space.folder / name
    with path.open("wb") as file:
        file.writelines(one_liners(count))
    return path


def _stage_seconds(space, folder, ranks, name, *arguments):
    """Runs a job on several ranks. Gives the CPU seconds of each stage, summed over them."""
    from workspace import script

    python, *words = script(name, *arguments, f"output_dir={folder}", "workers=0", f"world_size={ranks}")
    (taken,) = space.compare(1, **{folder: [(python, __file__, *words, f"rank={rank}") for rank in range(ranks)]})
    if not list((space.folder / folder).glob("*manifest.json")):
        raise SystemExit(f"The job did not finish:\n{taken.printed}")
    seconds = Counter()
    for stage, spent in re.findall(r"CPU (\w+) ([\d.]+)", taken.printed):
        seconds[stage] += float(spent)
    return seconds


def _cpu_seconds():
    """Of this process, and of its workers that have ended."""
    return time.process_time() + sum(os.times()[2:4])


def main():
    from lmprep_common.run import runner
    from lmprep_common.run.batch_runner import BatchRunner
    from lmprep_common.run.claims import TaskClaims

    seconds = Counter()

    def timed(stage, function):
        def call(*arguments):
            started = _cpu_seconds()
            result = function(*arguments)
            seconds[stage] += _cpu_seconds() - started
            return result

        return call

    def run_shared(claims, stage, task_count, work, *others, original=TaskClaims.run_shared):
        """A stage of one task, such as an export to one Parquet file, is shared in name only."""
        original(claims, stage, task_count, timed("unshared", work) if task_count == 1 else work, *others)

    BatchRunner.do_share = timed("batches", BatchRunner.do_share)
    runner._lay_out = timed("layout", runner._lay_out)
    runner.check_stored_bytes = timed("check", runner.check_stored_bytes)
    runner.Copier.copy = timed("copy", runner.Copier.copy)
    runner.publish = timed("publish", runner.publish)
    TaskClaims.wait_while_alive = timed("waiting", TaskClaims.wait_while_alive)
    TaskClaims.run_shared = run_shared
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
    seconds["all"] = _cpu_seconds()
    print("".join(f"CPU {stage} {spent:.3f}\n" for stage, spent in seconds.items()), flush=True)


if __name__ == "__main__":
    main()
