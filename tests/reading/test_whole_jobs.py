"""The scripts on every format, here and remote, with forked workers and several ranks."""

import json
import os
import time
from pathlib import Path

import pyarrow
import pytest
import zstandard
from reading.helpers import csv_of, encoded, parquet_of, wet_of, write

from archives import shard_of
from support import (
    TINY,
    data_of,
    kill,
    made_up_texts,
    manifest_of,
    megatron_documents,
    run,
    slices_of,
    start,
    wait_until,
)

TEXTS = made_up_texts(1000, most_words=4)
JSONL = "".join(json.dumps({"text": text}) + "\n" for text in TEXTS).encode()
SAVED = Path(__file__).parent / "saved_by_datasets"
FILES = {
    "a.jsonl": JSONL,
    "b.jsonl.zst": zstandard.compress(JSONL),
    "c.parquet": parquet_of({"id": range(1000), "text": TEXTS}, row_group_size=100),
    "d.csv": csv_of(TEXTS),
    "e.tsv": csv_of(TEXTS, delimiter="\t"),
    "f.warc.wet.gz": wet_of(TEXTS),
}


@pytest.fixture(scope="module")
def expected():
    return [encoded([text]) for text in TEXTS]


@pytest.mark.slow
def test_every_format_gives_the_same_bytes_here_and_from_s3_at_any_ranks(expected, s3):
    files = FILES | {f"g/{path.name}": path.read_bytes() for path in SAVED.iterdir()}
    write({f"in/{name}": content for name, content in files.items()})
    for name, content in files.items():
        s3.put_object(Bucket="corpus", Key=f"jobs/{name}", Body=content)
    shared = TINY, "batch_bytes=1024", "workers=2"
    run("prepare_megatron", "input=in", "output_dir=here", *shared)
    assert megatron_documents("here/corpus_text_document") == expected * 7
    for rank in (2, 0, 1):
        run("prepare_megatron", "input=s3://corpus/jobs", "output_dir=far", "world_size=3", f"rank={rank}", *shared)
    assert data_of("far") == data_of("here")
    assert "the text of 8 sources" in run("inspect_tokens", "input=far", "action=verify")
    s3.put_object(Bucket="corpus", Key="jobs/d.csv", Body=FILES["d.csv"].replace(b"river", b"water"))
    assert "s3://corpus/jobs/d.csv has changed" in run("inspect_tokens", "input=far", "action=verify", fails=True)


def test_nested_keys(expected):
    nested = [{"body": text} for text in TEXTS]
    write({"in/a.jsonl": "\n".join(json.dumps({"doc": doc}) for doc in nested).encode()})
    write({"in/b.parquet": parquet_of({"doc": nested})})
    run("prepare_megatron", "input=in", "output_dir=out", "json_keys=[doc.body]", TINY)
    assert megatron_documents("out/corpus_doc.body_document") == expected * 2


@pytest.mark.slow
def test_an_object_replaced_between_ranks_is_refused(s3):
    arguments = "input=s3://corpus/ranks.jsonl", "output_dir=out", "batch_bytes=1024", "world_size=2", TINY
    s3.put_object(Bucket="corpus", Key="ranks.jsonl", Body=JSONL)
    run("prepare_megatron", *arguments, "rank=0")
    s3.put_object(Bucket="corpus", Key="ranks.jsonl", Body=JSONL.replace(b"river", b"water"))
    assert "ranks.jsonl" in run("prepare_megatron", *arguments, "rank=1", fails=True)
    assert not list(Path("out").glob("*.bin"))


def test_a_killed_job_resumes_with_a_new_signature_and_keeps_no_secret(expected, web):
    write({"served/a.jsonl": JSONL * 8})
    arguments = "batch_bytes=1024", "workers=2", TINY
    url = web.url.replace("//", "//me:s3cr3t@") + "/a.jsonl?signature=s3cr3t"
    is_held = True

    def start_of(request):
        return int(request.headers.get("Range", "bytes=0-")[6:].partition("-")[0])

    def hold_the_second_half(request):
        while is_held and start_of(request) > len(JSONL) * 4:
            held.append(time.sleep(0.01))

    held, web.refuses = [], hold_the_second_half
    job = start("prepare_megatron", f"input={url}3", *arguments)
    wait_until(lambda: len(held) > 100 or job.poll() is not None)
    kill(job)
    assert held
    stored = {path: path.read_bytes() for path in Path("outputs").rglob("*") if path.is_file()}
    is_held, asked = False, []
    web.refuses = lambda request: asked.append(start_of(request))
    printed = run("prepare_megatron", f"input={url}4", *arguments)
    (index,) = Path("outputs").rglob("*.idx")
    assert megatron_documents(index.with_suffix("")) == expected * 8
    assert min(filter(None, asked)) > len(JSONL)
    finished = {path: path.read_bytes() for path in Path("outputs").rglob("*") if path.is_file()}
    assert not [path for path, data in [*stored.items(), *finished.items()] if b"s3cr3t" in data + bytes(path)]
    assert "s3cr3t" not in printed


@pytest.mark.slow
def test_the_other_scripts_read_urls(web, monkeypatch):
    write({"served/b/lines": b"one\ntwo\n", "served/b/urlsf_subset00-1_data.xz": shard_of(["a", "b"])})
    write({"served/b/train-00000-of-00080.parquet": parquet_of({"text": ["c\n\nd", "e"]})})
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    arguments = "input=s3://b/lines", "output_dir=npy", "add_eos_token=false", TINY
    assert "FSSPEC_S3_ANON=true" in run("pre_tokenize_data", *arguments, fails=True)
    run("pre_tokenize_data", *arguments, env={"FSSPEC_S3_ANON": "true"})
    assert (
        sorted(slices_of("npy")[0].tolist()) == sorted(encoded(["one\ntwo\n"])[:-1]) and Path("npy/corpus.npy").exists()
    )
    run("prepare_openwebtext", f"input={web.url}/b/", "output_dir=text")
    assert [path.read_text() for path in sorted(Path("text").glob("*.txt"))] == ["a\n\nb\n\n", "c\nd\n\ne\n\n"]


def test_a_file_read_in_another_format_is_another_job():
    write({"w/wiki_00": JSONL})
    arguments = "output_dir=out", TINY, "workers=0"
    assert "input_format=jsonl" in run("pre_tokenize_data", "input=w/wiki_00", *arguments, fails=True)
    run("pre_tokenize_data", "input=w/wiki_00", "input_format=lines", *arguments)
    assert "wiki_00 was read as lines" in run("pre_tokenize_data", "input=w", *arguments, fails=True)


def test_our_own_text_gives_its_articles_in_any_script():
    run("prepare_openwebtext", "output_dir=text", "workers=0")
    articles = sum(path.read_text().count("\n\n") for path in Path("text").glob("*.txt"))
    for script in "prepare_megatron", "preprocess_pile":
        run(script, "input=text", f"output_dir={script}", TINY, "workers=0")
        assert manifest_of(script)["streams"][0]["counts"]["written"] == articles == 7


def test_an_error_escapes_a_files_name():
    write({"in/\x1b[2Ja.jsonl": b"{"})
    printed = run("prepare_megatron", "input=in", TINY, "workers=0", fails=True)
    assert "\x1b" not in printed and "\\x1b[2Ja.jsonl, line 1" in printed


def test_a_list_is_no_glob_and_an_output_is_no_url(expected, web):
    write({"train.jsonl": JSONL, "val.jsonl": JSONL, "a/a.jsonl": b'"other"', "t/a.jsonl": b'"other"'})
    arguments = "input=[train.jsonl,val.jsonl]", "json_keys=[text]", TINY
    run("prepare_megatron", *arguments, "output_dir=out")
    assert megatron_documents("out/corpus_text_document") == expected * 2
    assert "output_dir" in run("prepare_megatron", *arguments, "output_dir=s3://bucket/out", fails=True)
    assert not Path("s3:").exists()


@pytest.mark.parametrize(("name", "cause"), [("a.parquet", "the column 'text'"), ("a.txt", "input_format=lines keeps")])
def test_an_older_output_of_markup_is_not_finished(name, cause):
    """It stands in for one that release 0.2 made: the same input and settings, marked as older."""

    def save(is_json):
        column = pyarrow.array(['"a"'], pyarrow.json_() if is_json else pyarrow.string())
        text = b'{"text": "a"}' if is_json else b"no JSON in it"
        write({name: text if name == "a.txt" else parquet_of({"text": column})})
        os.utime(name, (1, 1))

    def as_of_release_0_2():
        manifest = manifest_of("out") | {"rules": 2, "checked_for": None}
        manifest["inputs"][0]["size"] = os.path.getsize(name)
        Path("out/corpus.manifest.json").write_text(json.dumps(manifest))

    arguments = f"input={name}", "output_dir=out", TINY, "workers=0"
    save(is_json=False)
    run("prepare_megatron", *arguments)
    as_of_release_0_2()
    assert "already finished" in run("prepare_megatron", *arguments)
    save(is_json=True)
    as_of_release_0_2()
    assert cause in run("prepare_megatron", *arguments, fails=True)


def test_filtered_documents_are_input_but_not_beside_their_source(expected):
    write({"data/raw/a.jsonl": JSONL})
    quick = TINY, "workers=0"
    run("filter_documents", "input=data/raw", "output_dir=data/kept", "workers=0")
    run("prepare_megatron", "input=data/kept", "output_dir=out", *quick)
    assert megatron_documents("out/corpus_text_document") == expected
    assert "input=data/kept" in run("prepare_megatron", "input=data", "output_dir=both", *quick, fails=True)
