"""Each local input's CRC-32 is recorded, so that a file is known again after it was touched or moved."""

import gzip
import os
import random
import shutil
import zipfile
import zlib
from pathlib import Path

import pyarrow
import pyarrow.parquet

from lmprep_common.reading.files import describe
from lmprep_common.run.input_checksums import checksum_of_file, checksum_of_range
from support import TINY, copy_of, made_up_texts, manifest_of, run, write_jsonl


def test_every_kind_of_input_over_several_ranks():
    texts = made_up_texts(400)
    plain = write_jsonl("in/a.jsonl", texts).read_bytes()
    Path("in/b.jsonl.gz").write_bytes(gzip.compress(plain))
    table = pyarrow.table({"text": texts, "unread": texts})
    pyarrow.parquet.write_table(table, "in/c.parquet", row_group_size=90)
    with zipfile.ZipFile("in/d.zip", "w") as archive:
        archive.writestr("d.jsonl", plain)
    Path("in/e.jsonl").touch()
    run("prepare_megatron", "input=in", TINY, "output_dir=out", "batch_bytes=2048", "world_size=2", "workers=2", "-m")
    recorded = {file["name"]: file["crc32"] for file in manifest_of("out")["inputs"]}
    assert recorded == {path.name: f"{zlib.crc32(path.read_bytes()):08x}" for path in Path("in").iterdir()}


def test_ranges_that_overlap_or_leave_gaps():
    generator = random.Random(0)
    content = generator.randbytes(1000)
    Path("file").write_bytes(content)
    file = describe(os.path.abspath("file"), "jsonl")
    for _ in range(200):
        bounds = sorted(sorted(generator.choices(range(1001), k=2)) for _ in range(generator.randrange(6)))
        ranges = [checksum_of_range(file, range(start, stop)) for start, stop in bounds]
        assert checksum_of_file(file, ranges) == f"{zlib.crc32(content):08x}"


def test_a_touched_or_moved_input_is_read_again_only_once():
    write_jsonl("in.jsonl", made_up_texts(10))
    hook = "import sys\nsys.addaudithook(lambda event, details: event == 'open' and print('opens', details[0]))\n"
    script = copy_of("prepare_megatron", ".", replace={"def main": f"{hook}\n\ndef main"})
    job = script, "input=in.jsonl", TINY, "output_dir=out", "workers=0"
    run(*job)
    opens_when_unchanged = run(*job).count("in.jsonl\n")
    os.utime("in.jsonl", (1, 1))
    shutil.copytree(".", "moved", ignore=shutil.ignore_patterns("out*", "moved"))
    for path, more_opens in [("in.jsonl", 1), ("in.jsonl", 0), ("moved/in.jsonl", 1), ("moved/in.jsonl", 0)]:
        printed = run(*job, f"input={path}")
        assert "already finished" in printed
        assert printed.count("in.jsonl\n") == opens_when_unchanged + more_opens
    assert not list(Path("out").glob(".*"))
