import bz2
import gzip
import io
import json
import lzma
import random
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import zstandard
from reading.helpers import QUICK, encoded

from archives import tar_of
from lmprep_common import UserError
from lmprep_common.reading.batches import ReadOptions
from lmprep_common.reading.detect import format_of
from lmprep_common.reading.files import describe
from lmprep_common.reading.records import ParsedBatch
from lmprep_common.reading.segments import read_segment, segment_count
from support import TINY, h5_ids, made_up_texts, manifest_of, run, write_jsonl

TEXTS = made_up_texts(200)
LINES = [json.dumps({"text": text}).encode() + b"\n" for text in TEXTS]
CLEAN = b"".join(LINES)
BAD = {
    b'{"text": "cut\n': "broken JSON",
    b'{"text": "\xe9t\xe9"}\n': "invalid UTF-8",
    b'{"content": "x"}\n': "missing key",
    b'{"text": null}\n': "not text",
    b'{"text": 7}\n': "not text",
    b"7\n": "not a record",
    b'{"text": "' + b"long " * 40_000 + b'"}\n': "record too large",
    b"[" * 2000 + b"\n": "broken JSON",
}


def read_skipping_bad_records(name, content):
    """In this process, since there are hundreds of ways to damage a file."""
    Path(name).write_bytes(content)
    file, options = describe(name, format_of(name)), ReadOptions(1 << 20, 4096, skip_bad=True)
    batches = (batch for n in range(segment_count(file, 4096)) for batch in read_segment(file, n, options))
    return [text for batch in batches for text in ParsedBatch(batch, options).select("text").texts]


def test_skipped_records_are_counted_and_listed_by_file_and_line():
    lines = list(LINES)
    numbers = sorted(random.Random(0).sample(range(1, 200), len(BAD)))
    for number, line in zip(numbers, BAD, strict=True):
        lines.insert(number - 1, line)
    Path("in").mkdir()
    Path("in/a.jsonl").write_bytes(b"".join(lines))
    Path("in/b.jsonl.gz").write_bytes(gzip.compress(b"".join(lines)))
    arguments = [
        "input=in",
        "output_dir=out",
        "ftfy=false",
        TINY,
        "workers=1",
        "batch_bytes=1024",
        "max_record_bytes=5000",
    ]
    assert "16 bad records" in run("preprocess_pile", *arguments, "on_bad_record=skip")
    assert h5_ids("out") == encoded(TEXTS * 2)
    listed = [json.loads(line) for line in Path("out/bad_records.log").read_text().splitlines()]
    expected = [(name, *bad) for name in ("a.jsonl", "b.jsonl.gz") for bad in zip(numbers, BAD.values(), strict=True)]
    assert [(Path(bad["file"]).name, bad["line"], bad["reason"]) for bad in listed] == expected
    counts = manifest_of("out")["streams"][0]["counts"]
    assert (counts["read"], counts["written"], counts["dropped"]["not text"]) == (416, 400, 4)
    assert "left bad records out" in run("preprocess_pile", *arguments, fails=True)


@pytest.mark.parametrize(("name", "pack"), [("in.jsonl", bytes), ("in.jsonl.zst", zstandard.compress)])
def test_a_bad_record_fails_the_job_with_its_line_and_the_keys_found(name, pack):
    Path(name).write_bytes(pack(CLEAN.replace(b"\n", b"\r\n") + b'{"title": 1, "body": 2}\n' + CLEAN))
    printed = run("preprocess_pile", f"input={name}", "output_dir=out", "batch_bytes=1024", *QUICK, fails=True)
    assert f"{name}, line 201: missing key" in printed and "'title', 'body'" in printed
    assert not list(Path("out").glob("[!.]*"))


def test_a_job_without_tokens_fails():
    write_jsonl("in.jsonl", [""])
    assert "no tokens" in run("prepare_megatron", "input=in.jsonl", "output_dir=out", *QUICK, fails=True)
    assert not list(Path("out").glob("[!.]*"))


def test_a_cut_archive_is_fatal_even_when_bad_records_are_skipped():
    Path("in.jsonl.zst").write_bytes(zstandard.compress(CLEAN)[:-9])
    assert "in.jsonl.zst is truncated" in run(
        "preprocess_pile", "input=in.jsonl.zst", "on_bad_record=skip", *QUICK, fails=True
    )


def parquet_with_checksums(data):
    buffer = io.BytesIO()
    table = pyarrow.table({"text": [json.loads(line)["text"] for line in data.splitlines()]})
    pyarrow.parquet.write_table(table, buffer, row_group_size=50, write_page_checksum=True)
    return buffer.getvalue()


def in_two_frames(compress):
    return lambda data: compress(data[:9000]) + compress(data[9000:])


PACKERS = {
    "a.jsonl.gz": in_two_frames(gzip.compress),
    "a.jsonl.xz": in_two_frames(lzma.compress),
    "a.jsonl.bz2": in_two_frames(bz2.compress),
    "a.jsonl.zst": in_two_frames(zstandard.ZstdCompressor(write_checksum=True).compress),
    "a.tar.gz": lambda data: gzip.compress(tar_of({"a.jsonl": data})),
    "a.parquet": parquet_with_checksums,
}


@pytest.mark.parametrize("name", PACKERS)
def test_damage_never_gives_other_documents(name):
    whole, generator = PACKERS[name](CLEAN), random.Random(0)
    assert read_skipping_bad_records(name, whole) == TEXTS
    for case, position in enumerate([1, len(whole) - 1, *generator.sample(range(len(whole)), 30)]):
        with pytest.raises(UserError, match=name):
            read_skipping_bad_records(f"cut{case}{name}", whole[:position])
        flipped = whole[:position] + bytes([whole[position] ^ 0x10]) + whole[position + 1 :]
        try:  # some bytes, such as a header's time, say nothing about the data
            assert read_skipping_bad_records(f"flipped{case}{name}", flipped) == TEXTS
        except UserError as error:
            assert name in str(error)


@pytest.mark.parametrize("size", [100, 512, 700, 1024, 1100, 2048])
def test_a_plain_tar_cut_between_members_is_noticed(size):
    with pytest.raises(UserError, match="truncated"):
        read_skipping_bad_records("a.tar", tar_of({"a.txt": b"a" * 300, "b.txt": b"b" * 300})[:size])


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", CLEAN.decode().encode("utf-16"), "UTF-16"),
        ("a.txt", CLEAN.decode().encode("utf-16-le"), "UTF-16"),
        ("a.jsonl.gz", gzip.compress(CLEAN.decode().encode("utf-16")), "UTF-16"),
        ("a.jsonl.zst", b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "Git LFS"),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "Git LFS"),
        ("a.json", json.dumps({"text": "a"}, indent=2).encode() + b"}", "indented object.*line 3"),
        ("a.json", json.dumps([{"text": "a"}] * 9, indent=2).encode()[:-9], "JSON array"),
        ("a.jsonl", gzip.compress(CLEAN), "gzip"),
        ("a.txt", zstandard.compress(CLEAN), "zstd"),
        ("a.jsonl.gz", CLEAN, "not what its name says"),
    ],
)
def test_the_wrong_kind_of_file_is_named(name, content, cause):
    with pytest.raises(UserError, match=f"{name}.*{cause}"):
        read_skipping_bad_records(name, content)
