"""`where` beside no filter, and filter_documents.py beside datatrove. Run as a script, this file is that baseline."""

import json
import os
import sys

CORES = len(os.sched_getaffinity(0))
LEAST_SCORE = 1  # of 0 to 4, so that four records in five are kept


def scored_lines(space):
    for number, line in enumerate(space.lines):
        record = json.loads(line)
        record["id"] = str(number)
        record["score"] = number % 5
        yield json.dumps(record, ensure_ascii=False).encode() + b"\n"


def where(space):
    """The condition keeps every record, so that both jobs tokenize the same text."""
    from preparing import HEADING, row
    from workspace import script

    source = space.write("in.jsonl", list(scored_lines(space)), space.options.repeat)
    filtered, plain = space.compare(
        filtered=script("prepare_megatron", f"input={source}", "where_min.score=0", "output_dir=filtered"),
        plain=script("prepare_megatron", f"input={source}", "output_dir=plain"),
    )
    space.require_same("filtered/corpus_text_document.bin", "plain/corpus_text_document.bin")
    yield HEADING
    yield row("where_min.score=0", "no filter", space.megabytes * space.options.repeat, filtered, plain)


def documents(space):
    """datatrove runs a task for each file, so there is a file for each core."""
    from preparing import HEADING, row
    from workspace import require, script

    if not space.options.datatrove:
        raise SystemExit("This section needs --datatrove.")
    lines = list(scored_lines(space))
    for core in range(CORES):
        space.write(f"in/{core:03d}.jsonl", lines[core::CORES], space.options.repeat)
    ours, theirs = space.compare(
        ours=script("filter_documents", "input=in", f"where_min.score={LEAST_SCORE}", "output_dir=ours"),
        theirs=(space.options.datatrove, __file__, "in", "theirs"),
    )
    require(ids_in(space.folder / "ours/data") == ids_in(space.folder / "theirs/data"), "the kept records")
    yield HEADING
    megabytes = space.megabytes * space.options.repeat
    yield row(".jsonl to .jsonl.zst", "datatrove's reader, filter and writer", megabytes, ours, theirs)


def ids_in(folder):
    """Of the records that have a text: datatrove leaves the others out."""
    import zstandard

    ids = []
    for path in sorted(folder.iterdir()):
        with zstandard.open(path, "rt", encoding="utf-8", newline="\n") as file:
            ids += [record["id"] for record in map(json.loads, file) if record["text"]]
    return ids


def datatrove(folder, output):
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.filters import LambdaFilter
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.writers import JsonlWriter

    steps = [
        JsonlReader(folder),
        LambdaFilter(lambda document, least=LEAST_SCORE: document.metadata["score"] >= least),
        JsonlWriter(f"{output}/data", compression="zstd"),
    ]
    LocalPipelineExecutor(steps, tasks=CORES, logging_dir=f"{output}/logs").run()


if __name__ == "__main__":
    datatrove(*sys.argv[1:])
