"""The same corpus in other formats and from a slow store, beside local JSONL."""

import os
import runpy
from unittest import mock

import pyarrow
import pyarrow.ipc
import pyarrow.parquet
from workspace import HERE, script

_DELAY_SECONDS = 0.05
_ROWS = 1000  # in a row group or record batch, as in FineWeb and in what `datasets` saves


def write_table(space, name):
    path, table = space.folder / name, pyarrow.table({"id": range(len(space.texts)), "text": space.texts})
    path.parent.mkdir(exist_ok=True)
    new = pyarrow.parquet.ParquetWriter if name.endswith(".parquet") else pyarrow.ipc.new_stream
    with new(path, table.schema) as writer:
        for _ in range(space.options.repeat):
            writer.write_table(table, _ROWS)
    return path


def job(source, name):
    return script("prepare_megatron", f"input={source}", f"output_dir={name}")


def formats(space):
    sources = {"jsonl": space.write("in.jsonl", space.lines, space.options.repeat)}
    sources |= {name: write_table(space, f"in.{name}") for name in ("parquet", "arrow")}
    runs = dict(zip(sources, space.compare(**{name: job(path, name) for name, path in sources.items()}), strict=True))
    yield "Input", "MB/s", "Speed ratio to JSONL", "MB"
    for name, run in runs.items():
        space.require_same(f"{name}/corpus_text_document.bin", "jsonl/corpus_text_document.bin")
        rate = space.megabytes * space.options.repeat / run.seconds
        yield f".{name}", f"{rate:.1f}", f"{runs['jsonl'].seconds / run.seconds:.2f}", f"{run.total_mb:.0f}"


def remote(space):
    """s3fs against the tests' stand-in for S3. moto would read a whole object to answer for each range of it."""
    stand_in = runpy.run_path(str(HERE.parent / "reading" / "server.py"))
    sources = (
        write_table(space, "bucket/in.parquet"),
        space.write("bucket/in.jsonl.zst", space.lines, space.options.repeat),
    )
    yield "Input", "From S3 MB/s", "Local MB/s", "Speed ratio", "Bytes fetched / size", "From S3 MB"
    with stand_in["serving"](space.folder, _DELAY_SECONDS) as server:
        variables = {k: v for k, v in stand_in["environment_for"](server.url).items() if not k.startswith("HF_")}
        for source in sources:
            server.sent.clear()
            with mock.patch.dict(os.environ, variables):
                far, near = space.compare(far=job(f"s3://bucket/{source.name}", "far"), near=job(source, "near"))
            space.require_same("far/corpus_text_document.bin", "near/corpus_text_document.bin")
            rates = (f"{space.megabytes * space.options.repeat / run.seconds:.1f}" for run in (far, near))
            ratios = near.seconds / far.seconds, sum(server.sent) / space.options.rounds / source.stat().st_size
            yield source.name.removeprefix("in"), *rates, *(f"{ratio:.2f}" for ratio in ratios), f"{far.total_mb:.0f}"
