"""Files as people really save them give the documents of the clean file."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import random
import zipfile
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import zstandard
from reading.helpers import QUICK, encoded, read, write

from archives import shard_of, tar_of
from lmprep_common import UserError
from support import h5_ids, made_up_texts, manifest_of, run, write_jsonl

TEXTS = [*made_up_texts(60), "raw \u2028 and \u0085 stay", "", " spaces \r\n"]
LINES = [json.dumps({"id": number, "text": text}, ensure_ascii=False).encode() for number, text in enumerate(TEXTS)]
CLEAN = b"\n".join(LINES) + b"\n"
HALVES = CLEAN[:1001], CLEAN[1001:]


def documents_by_file(files, input_format="auto"):
    """In batches so small that every file is cut several times."""
    write({f"in/{name}": content for name, content in files.items()})
    documents = {}
    for name in files:
        found = read(f"in/{name}", input_format=input_format, batch_bytes=1024)
        assert not found.bad, name
        documents[name] = found.texts
    return documents


def parquet_of(column, **options):
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"id": range(len(column)), "text": column}), buffer, **options)
    return buffer.getvalue()


def zip_of(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def zstd_long(data):
    parameters = zstandard.ZstdCompressionParameters(window_log=31, write_content_size=False)
    stream = zstandard.ZstdCompressor(compression_params=parameters).compressobj()
    return stream.compress(data) + stream.flush()


def test_jsonl_and_parquet():
    records = [{"text": text} for text in TEXTS]
    files = {
        **dict.fromkeys(["a.jsonl", "a.json", "a.ndjson", "A.JSONL", "wiki_00", "a.jsonl.txt", "sub/a.jsonl"], CLEAN),
        "a.jsonl.gz": gzip.compress(CLEAN),
        "a.json.GZ": gzip.compress(CLEAN),
        "unnamed.gz": gzip.compress(CLEAN),
        "a.jsonl.zst": zstandard.compress(CLEAN),
        "a.jsonl.xz": lzma.compress(CLEAN),
        "a.jsonl.bz2": bz2.compress(CLEAN),
        "frames.jsonl.gz": b"".join(map(gzip.compress, HALVES)),
        "frames.jsonl.zst": b"".join(map(zstandard.compress, HALVES)),
        "frames.jsonl.xz": b"".join(map(lzma.compress, HALVES)),
        "frames.jsonl.bz2": b"".join(map(bz2.compress, HALVES)),
        "long.jsonl.zst": zstd_long(CLEAN),
        "bom.jsonl": codecs.BOM_UTF8 + CLEAN,
        "bom.jsonl.gz": gzip.compress(codecs.BOM_UTF8 + CLEAN),
        "joined boms.jsonl": b"".join(codecs.BOM_UTF8 + line + b"\n" for line in LINES),
        "crlf.jsonl": b"\r\n".join(LINES) + b"\r\n",
        "cr.jsonl": b"\r".join(LINES),
        "blank lines.jsonl": b"\n \t\n" + b"\n\r\n\n".join(LINES) + b"\n\n",
        "spaces.jsonl": b"".join(b" \t" + line + b"  \n" for line in LINES),
        "no last newline.jsonl": CLEAN[:-1],
        "nan.jsonl": CLEAN.replace(b'{"id"', b'{"score": NaN, "big": 123456789012345678901234567890, "id"'),
        "escapes.jsonl": "".join(json.dumps(record) + "\n" for record in records).encode(),
        "bare strings.jsonl": "".join(json.dumps(text) + "\n" for text in TEXTS).encode(),
        "array.json": json.dumps(records).encode(),
        "pretty array.json": json.dumps(records, indent=2).replace("\n", "\r\n").encode(),
        "a.zip": zip_of({"folder/": b"", "folder/a.jsonl": CLEAN, "__MACOSX/._a.jsonl": b"\0"}),
        "wiki.zip": zip_of({"AA/wiki_00": codecs.BOM_UTF8 + CLEAN}),
        "wiki.tar": tar_of(
            {"AA/wiki_00": b"\n".join(LINES[:9]), "AA/wiki_01.gz": gzip.compress(b"\n".join(LINES[9:]))}
        ),
        "a.jsonl.zst.tar": tar_of({"a.jsonl.zst": zstandard.compress(CLEAN)}),
        "a.parquet": parquet_of(TEXTS),
        "groups.PARQUET": parquet_of(TEXTS, row_group_size=7, compression="zstd"),
        "large.parquet": parquet_of(pyarrow.array(TEXTS, pyarrow.large_string())),
        "binary.parquet": parquet_of([text.encode() for text in TEXTS]),
        "categories.parquet": parquet_of(pyarrow.array(TEXTS).dictionary_encode()),
    }
    empty = {"empty.jsonl": b"", "empty.jsonl.gz": gzip.compress(b""), "no rows.parquet": parquet_of([])}
    assert documents_by_file(files | empty) == dict.fromkeys(files, TEXTS) | {name: [] for name in empty}


@pytest.mark.parametrize("input_format", ["whole", "lines", "blocks"])
def test_text(input_format):
    blocks = made_up_texts(80)
    text = "\n\n".join(blocks) + "\n"
    clean = text.encode()
    files = {
        "clean.txt": clean,
        "bom.TXT": codecs.BOM_UTF8 + clean,
        "crlf.txt": clean.replace(b"\n", b"\r\n"),
        "cr.txt": clean.replace(b"\n", b"\r"),
        "crlf.txt.gz": gzip.compress(codecs.BOM_UTF8 + clean.replace(b"\n", b"\r\n")),
    }
    if input_format == "blocks":
        files["spaced.txt"] = b"\n" + clean.replace(b"\n\n", b"\n \t\n\n").rstrip()
    expected = {"whole": [text], "lines": io.StringIO(text).readlines(), "blocks": blocks}[input_format]
    assert documents_by_file(files, input_format) == dict.fromkeys(files, expected)


def test_blocks_cut_anywhere_are_the_same_blocks():
    generator, files, expected = random.Random(0), {}, {}
    for number in range(40):
        lines = ["x", "word " * 30, "long " * 500, " indented", "\u00a0"]
        blocks = ["\n".join(generator.choices(lines, k=generator.randint(1, 4))) for _ in range(12)]
        gaps = generator.choices(["\n\n", "\n\n\n", "\n \n", "\n" + " " * 1500 + "\n", "\n" * 1100], k=len(blocks))
        text = "".join(map(str.__add__, blocks, gaps)).replace("\n", generator.choice(["\n", "\r\n"]))
        files |= {f"{number}.txt": text.encode(), f"{number}.txt.gz": gzip.compress(text.encode())}
        expected |= dict.fromkeys([f"{number}.txt", f"{number}.txt.gz"], blocks)
    assert documents_by_file(files, "blocks") == expected


def test_lm_dataformats_containers_give_what_it_gives():
    import lm_dataformat

    texts = made_up_texts(50)
    members = {f"{number}.txt": text.encode() for number, text in enumerate(texts)}
    files = {
        "a.dat.zst": zstandard.compress(b"".join(b"%016d" % len(data) + data for data in members.values())),
        "a.json.zst": zstandard.compress(json.dumps(texts).encode()),
        "a.jsonl": json.dumps({"text": texts[:3], "meta": {}}).encode(),
        "a.tar.gz": gzip.compress(tar_of(members)),
        "a.txt": "one\r\ndocument\n\né".encode(),
        "a.txt.gz": gzip.compress(b"one\ntwo\n"),
        "a.zip": zip_of(members | {"no ending": b"{plain} text"}),
        "urlsf_subset00-1_data.xz": shard_of(texts),
    }
    found = documents_by_file(files)
    assert found == {name: list(lm_dataformat.Reader(f"in/{name}").stream_data()) for name in files}
    assert all(found.values())
    listed = ",".join(f"in/{name}" for name in files)
    run("preprocess_pile", f"input=[{listed}]", "output_dir=out", "ftfy=false", *QUICK)
    assert h5_ids("out") == encoded(text for name in sorted(files) for text in found[name])


@pytest.mark.parametrize("input_format", ["auto", "whole"])
def test_a_text_file_in_an_archive_loses_its_bom_and_carriage_returns(input_format):
    members = {"a.txt": codecs.BOM_UTF8 + b"one\r\ntwo\r\n", "b.TXT": b"one\rtwo\r", "c": b"one\ntwo\n"}
    files = {"a.zip": zip_of(members), "a.tar": tar_of(members), "a.tar.xz": lzma.compress(tar_of(members))}
    assert documents_by_file(files, input_format) == {name: ["one\ntwo\n"] * 3 for name in files}


def test_articles_and_records_keep_a_bom_and_carriage_returns():
    text = "\ufeffone\r\ntwo\r"
    files = {
        "urlsf_subset00-1_data.xz": shard_of([text]),
        "shards.tar": tar_of({"urlsf_subset00-1_data.xz": shard_of([text])}),
        "a.dat.zst": zstandard.compress(b"%016d" % len(text.encode()) + text.encode()),
    }
    assert documents_by_file(files) == {name: [text] for name in files}


def test_a_lone_surrogate_is_replaced_and_counted():
    Path("in.jsonl").write_text('{"text": "a\\ud83d b \\ud83d\\ude00"}')
    assert "1 lone surrogate " in run("preprocess_pile", "input=in.jsonl", "output_dir=out", "ftfy=false", *QUICK)
    assert h5_ids("out") == encoded(["a\ufffd b 😀"])


def test_a_folder_is_read_without_its_readme_hidden_files_or_the_jobs_own_output():
    write_jsonl("in/data.jsonl", ["text"])
    for name in ("README.md", ".DS_Store", ".git/HEAD", "manifest.json", "data.jsonl.bak"):
        write_jsonl(f"in/{name}", ["not data"])
    Path("in/loop").symlink_to(".")
    printed = run("preprocess_pile", "input=in", "output_dir=in/out", *QUICK)
    assert "Left out, as not data: in/.DS_Store, in/.git, in/README.md, in/data.jsonl.bak, in/loop" in printed
    assert "already finished" in run("preprocess_pile", "input=in", "output_dir=in/out", *QUICK)
    assert [file["name"] for file in manifest_of("in/out")["inputs"]] == ["data.jsonl"]


@pytest.mark.parametrize(("archive", "pack"), [("a.zip", zip_of), ("a.tar", tar_of)])
@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ("train.jsonl test.jsonl", "held-out.*input_format=jsonl"),
        ("./d/train-0.jsonl ./d/train-1.jsonl ./d/val.jsonl", "held-out"),
        ("w/wiki.train.txt w/wiki.test.txt", "held-out.*input_format=whole"),
        ("a.json a.jsonl", "same data"),
        ("a.jsonl load.py", "plain text"),
        ("a.jsonl .ipynb_checkpoints/a-checkpoint.jsonl", "hidden"),
        ("a.txt .env", "hidden"),
    ],
)
def test_an_archive_gets_a_folders_checks(archive, pack, names, cause):
    write({archive: pack(dict.fromkeys(names.split(), b'"a"'))})
    with pytest.raises(UserError, match=f"{archive}.*{cause}"):
        read(archive)
    assert read(archive, input_format="jsonl").texts == ["a"] * len(names.split())


def test_an_ordinary_archive_passes_them():
    members = {"./a.jsonl": b'"a"', "./b.jsonl": b'"b"', "./README.md": b"About", "./._a.jsonl": b"\0", "./.keep": b""}
    write({"a.tar": tar_of(members)})
    assert read("a.tar").texts == ["a", "b", ""]
