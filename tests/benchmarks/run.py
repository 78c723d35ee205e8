"""Measures lmprep beside the methods that it replaces, on any JSONL with a `text` key, and prints Markdown tables.

make bench CORPUS=my.jsonl.zst ARGS="--repeat 4 --only pile megatron"
"""

import argparse
import os
import tempfile
from pathlib import Path

import chat
import filtering
import loading
import mixing
import near_duplicates
import packing
import preparing
import reading
import scale
import serial
import slow_paths
import writing
from workspace import Workspace

SECTIONS = {
    "pile": preparing.pile,
    "megatron": preparing.megatron,
    "short": preparing.short,
    "start_up": preparing.start_up,
    "release": preparing.release,
    "pretokenize": preparing.pretokenize,
    "openwebtext": preparing.openwebtext,
    "sentences": slow_paths.sentences,
    "words": slow_paths.words,
    "formats": reading.formats,
    "remote": reading.remote,
    "writing": writing.writing,
    "slurm": writing.slurm,
    "extending": writing.extending,
    "decontaminate": mixing.decontaminate,
    "mix": mixing.mix,
    "where": filtering.where,
    "documents": filtering.documents,
    "near_dedup": near_duplicates.against_datatrove,
    "near_dedup_scale": near_duplicates.at_scale,
    "near_dedup_chances": near_duplicates.chances,
    "serial": serial.serial,
    "rates": serial.rates,
    "packing": packing.pack,
    "chat": chat.chat,
    "memory": scale.memory,
    "status": scale.status,
    "planning": scale.planning,
    "export": scale.export,
    "loaders": loading.loaders,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="JSONL, plain or compressed, that fits in memory")
    parser.add_argument("--repeat", type=int, default=1, help="take the corpus this many times over")
    parser.add_argument("--rounds", type=int, default=3, help="report the median of this many runs")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--tokenizer", type=os.path.abspath, help="megatron: a second BPE tokenizer.json")
    parser.add_argument("--datatrove", type=os.path.abspath, help="megatron: the python of an environment with it")
    parser.add_argument("--sentencepiece", type=os.path.abspath, help="release: a byte-fallback BPE .model")
    parser.add_argument("--release", type=os.path.abspath, help="the python of an environment with release 0.2")
    options = parser.parse_args()
    for name in options.only:
        with tempfile.TemporaryDirectory(prefix="lmprep-bench-") as folder:
            workspace = Workspace(Path(folder), options)
            print(f"\n## {name}: {options.corpus.name} x{options.repeat}, {len(os.sched_getaffinity(0))} cores\n")
            for number, row in enumerate(SECTIONS[name](workspace)):
                print("| " + " | ".join(map(str, row)) + " |", flush=True)
                if not number:
                    print("|---" * len(row) + "|")


if __name__ == "__main__":
    main()
