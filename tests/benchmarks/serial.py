"""How much of a job's CPU time lies in the stages that only one task can do: the layout, and publishing.

As a program, it runs one rank of a script, and prints those two times: `python serial.py SCRIPT ARGUMENTS`.
"""

import os
import re
import runpy
import sys

DOCUMENTS = 20_000_000
RANKS = 8


def serial(space, documents=DOCUMENTS):
    from scale import one_liners
    from workspace import script

    space.write("short.jsonl", one_liners(documents))
    space.write("corpus.jsonl", space.lines, space.options.repeat)
    jobs = {
        "short": ("One-line documents, to one pair", "prepare_megatron", "input=short.jsonl"),
        "shuffled": ("Those, exported shuffled", "export_tokens", "input=short", "format=megatron", "shuffle=true"),
        "corpus": ("The corpus, to one pair", "prepare_megatron", "input=corpus.jsonl"),
        "parquet": ("That, exported to Parquet", "export_tokens", "input=corpus", "format=parquet"),
    }
    yield f"Job on {RANKS} ranks", "CPU seconds", "Of those, in one task", "Share", "Documents a second there"
    for folder, (title, name, *arguments) in jobs.items():
        python, *words = script(name, *arguments, f"output_dir={folder}", "workers=1", f"world_size={RANKS}")
        ranks = [(python, __file__, *words, f"rank={rank}") for rank in range(RANKS)]
        (taken,) = space.compare(1, **{folder: ranks})
        total = _sum_of("all", taken.printed)
        alone = _sum_of("alone", taken.printed)
        written = int(re.search(r"([\d,]+) written", taken.printed)[1].replace(",", ""))
        yield title, f"{total:.1f}", f"{alone:.2f}", f"{alone / total:.1%}", f"{written / alone:,.0f}"


def _sum_of(label, printed):
    return sum(map(float, re.findall(rf"CPU {label} ([\d.]+)", printed)))


def _cpu_seconds():
    """Of this process, and of its workers that have ended."""
    return sum(os.times()[:4])


def _timed(function):
    def call(*arguments):
        started = _cpu_seconds()
        function(*arguments)
        print(f"CPU alone {_cpu_seconds() - started:.3f}", flush=True)

    return call


def main():
    from lmprep_common.run import runner

    runner._lay_out = _timed(runner._lay_out)
    runner.publish = _timed(runner.publish)
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
    print(f"CPU all {_cpu_seconds():.3f}", flush=True)


if __name__ == "__main__":
    main()
