"""Objects on loopback: moto for S3, and `server.py` for a web server, for the Hub and for faults."""

import gzip
import json
import os
import random
import re
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import quote

import pytest
import zstandard
from omegaconf import OmegaConf
from reading.helpers import arrow_of, csv_of, inputs_at, parquet_of, read, wet_of, write
from reading.server import serving

from archives import tar_of
from lmprep_common import CONF_DIR, UserError
from lmprep_common.reading.batches import ReadOptions
from lmprep_common.reading.fields import column
from lmprep_common.reading.files import describe, opened
from lmprep_common.reading.remote import buckets, http_client, hub, retries
from lmprep_common.reading.remote import file as remote_file
from lmprep_common.reading.segments import read_segment, segment_count
from support import made_up_texts

BLOCK_BYTES = 4000
TEXTS = made_up_texts(1000)
JSONL = "".join(json.dumps({"text": text}) + "\n" for text in TEXTS).encode()
FILES = {
    "a.jsonl": JSONL,
    "a.json": json.dumps(TEXTS).encode(),
    "a.jsonl.zst": zstandard.compress(JSONL),
    "a.parquet": parquet_of({"id": range(1000), "text": TEXTS}, row_group_size=100, compression="none"),
    "a.arrow": arrow_of({"text": TEXTS}),
    "a.csv": csv_of(TEXTS),
    "a.tar": tar_of({"a.jsonl.gz": gzip.compress(JSONL)}),
    "a.wet.gz": wet_of(TEXTS),
}


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    for module in buckets, http_client, remote_file:
        monkeypatch.setattr(module, "BLOCK_BYTES", BLOCK_BYTES)
    monkeypatch.setattr(remote_file, "_BLOCKS_KEPT", 64)


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    """The seconds that would have been waited. The clock stands at 40 s."""
    pauses = []
    monkeypatch.setattr(retries, "time", SimpleNamespace(sleep=pauses.append, time=lambda: 40))
    return pauses


@pytest.fixture
def web(web):
    write({f"served/in/{name}": content for name, content in FILES.items()})
    return web


@pytest.mark.slow
def test_every_format_from_s3(s3):
    for name, content in (FILES | {"README.md": b"About", "empty/": b"", ".hidden/a.jsonl": JSONL}).items():
        s3.put_object(Bucket="corpus", Key=f"all/{name}", Body=content)
    assert read("s3://corpus/all").texts == TEXTS * len(FILES)
    names = [f"s3://corpus/all/{name}" for name in sorted(FILES)]
    for pattern in "s3://corpus/all/", "s3://corpus/all/*", "s3://corpus/all/**", "s3://corpus/a?l/**/a.*":
        assert [file.path for file in inputs_at(pattern, may_overlap=True)] == names
    assert [file.path for file in inputs_at("s3://corpus/all", files_filter="**/*.csv")] == ["s3://corpus/all/a.csv"]
    file = inputs_at("s3://corpus/all/*.jsonl")[0]
    assert file == describe(file.path, "jsonl") and segment_count(file, 4096) > 1
    assert f'"{file.version}"' == s3.head_object(Bucket="corpus", Key="all/a.jsonl")["ETag"]
    for pattern in "s3://corpus/nothing", "s3://corpus/all/*.x", "s3://no-bucket/a":
        with pytest.raises(UserError, match="No input files at s3://"):
            inputs_at(pattern)
    with pytest.raises(FileNotFoundError):
        describe("s3://corpus/gone.jsonl", "jsonl")


@pytest.mark.slow
def test_globs_match_remotely_as_they_do_here(web, s3):
    generator = random.Random(0)
    names = {"/".join(generator.choices(["a", "b"], k=generator.randint(0, 3))) + f"/f.{x}" for x in "xy" * 9}
    for name in (f"tree/{name.lstrip('/')}" for name in names):
        write({f"served/{name}": b'"a"'})
        s3.put_object(Bucket="corpus", Key=name, Body=b'"a"')
    for pattern in "*", "*/*.x", "**/*.y", "**/a/*", "*/[b]", "a/**", "*/**/b/**/*.x":
        here = [os.path.relpath(file.path, "served") for file in inputs_at(f"served/tree/{pattern}")]
        for root in web.url, "s3://corpus":
            assert [file.path for file in inputs_at(f"{root}/tree/{pattern}")] == [f"{root}/{name}" for name in here]


def test_a_folder_that_cannot_be_listed_is_not_passed_over(web):
    write({"served/parts/open/a.jsonl": b'"a"', "served/parts/closed/a.jsonl": b'"a"'})
    web.refuses = lambda request: "closed" in request.path
    with pytest.raises(UserError, match=r"No permission.*closed"):
        inputs_at(f"{web.url}/parts/*/*.jsonl")


@pytest.mark.slow
def test_an_s3_folder_that_cannot_be_listed_is_not_passed_over(s3, monkeypatch):
    import s3fs

    for name in "open", "closed":
        s3.put_object(Bucket="corpus", Key=f"parts/{name}/a.jsonl", Body=b'"a"')

    def refusing(self, method, call=s3fs.S3FileSystem.call_s3, **arguments):
        if "closed" in arguments.get("Prefix", ""):
            raise PermissionError("Access Denied")
        return call(self, method, **arguments)

    monkeypatch.setattr(s3fs.S3FileSystem, "call_s3", refusing)
    with pytest.raises(UserError, match="No permission"):
        inputs_at("s3://corpus/parts/*/*.jsonl")


@pytest.mark.slow
def test_s3_keys_with_doubled_slashes_and_chinese_are_read(s3):
    for key in "odd/a.jsonl", "odd//b.jsonl", "odd/x//c.jsonl", "odd/中 +%.jsonl":
        s3.put_object(Bucket="corpus", Key=key, Body=json.dumps(key[-7]).encode())
    s3.put_object(Bucket="corpus", Key="odd/empty.jsonl", Body=b"")
    for pattern in "odd", "odd/*", "odd/**/*.jsonl":
        assert sorted(read(f"s3://corpus/{pattern}").texts) == ["%", "a", "b", "c"]
    assert read("s3://corpus/odd/*.jsonl").texts == ["b", "a", "%"]
    assert read(["s3://corpus/odd//b.jsonl", "s3://corpus/odd/中*", "s3://corpus/odd/empty.jsonl"]).texts == ["b", "%"]


@pytest.mark.slow
def test_a_table_with_a_log_is_refused_on_s3(s3):
    s3.put_object(Bucket="corpus", Key="lake/t/lang=en/a.parquet", Body=FILES["a.parquet"])
    assert len(inputs_at("s3://corpus/lake/t/*/*.parquet")) == 1
    s3.put_object(Bucket="corpus", Key="lake/t/_delta_log/0.json", Body=b"{}")
    for pattern in "lake", "lake/t/*/*.parquet", "lake/t/lang=en":
        with pytest.raises(UserError, match="s3://corpus/lake/t is a Delta Lake table"):
            inputs_at(f"s3://corpus/{pattern}")


def test_any_other_store_of_fsspecs():
    import fsspec

    fsspec.filesystem("memory").pipe({"/corpus/a.jsonl": JSONL, "/corpus/sub/b.parquet": FILES["a.parquet"]})
    assert read("memory:///corpus").texts == read("memory:///corpus/**/*.*").texts == TEXTS * 2


@pytest.mark.slow
def test_a_listing_longer_than_a_page(s3):
    from moto.s3.models import s3_backends

    for number in range(1100):  # a request for each would take ten seconds
        s3_backends["123456789012"]["aws"].put_object("corpus", f"many/{number:04d}.jsonl", b'"a"')
    assert [file.path for file in inputs_at("s3://corpus/many/*")] == [
        f"s3://corpus/many/{n:04d}.jsonl" for n in range(1100)
    ]


@pytest.mark.slow
def test_an_object_that_is_replaced_while_it_is_read(s3):
    s3.put_object(Bucket="corpus", Key="replaced.jsonl", Body=JSONL)
    (file,) = inputs_at("s3://corpus/replaced.jsonl")
    list(read_segment(file, 0, ReadOptions(1 << 20, 4096)))
    s3.put_object(Bucket="corpus", Key="replaced.jsonl", Body=JSONL.replace(b"river", b"water"))
    with pytest.raises(UserError, match="changed while it was read"):
        list(read_segment(file, 1, ReadOptions(1 << 20, 4096)))


def test_every_format_from_a_web_server_and_little_more_than_it(web):
    for name, content in FILES.items():
        web.sent.clear()
        assert read(f"{web.url}/in/{name}", batch_bytes=1 << 20).texts == TEXTS
        assert sum(web.sent) < 1.05 * len(content) + 2**16 * name.endswith("parquet"), name
    assert read(f"{web.url}/in/a.js*").texts == TEXTS * 3
    assert len(inputs_at(f"{web.url}/in/", may_overlap=True)) == len(FILES)


def test_parquets_other_columns_are_fetched_only_when_asked_for(web):
    noise = [random.Random(number).randbytes(2000) for number in range(1000)]
    write({"served/wide.parquet": parquet_of({"text": TEXTS, "noise": noise}, row_group_size=200)})
    found = read(f"{web.url}/wide.parquet", batch_bytes=1 << 16)
    assert found.texts == TEXTS and sum(web.sent) < 200_000
    assert column(found.fields, "noise") == noise and sum(web.sent) < 2_300_000


def test_a_bad_record_has_its_line_in_any_range(web):
    lines = JSONL.splitlines(keepends=True)
    write({"served/bad.jsonl": b"".join(b"{\n" if n % 100 == 0 else line for n, line in enumerate(lines, 1))})
    places = [bad.split(": broken")[0] for bad in read(f"{web.url}/bad.jsonl").bad]
    assert places == [f"{web.url}/bad.jsonl, line {number}" for number in range(100, 1001, 100)]


@pytest.mark.parametrize("store", ["web", pytest.param("s3", marks=pytest.mark.slow)])
def test_a_cut_connection_or_a_busy_server_is_tried_again(web, store):
    web.faults += [None] * (store == "web") + ["cut", "busy", "cut"]  # the first GET asks a web server for the size
    assert read(f"{web.url if store == 'web' else 's3:/'}/in/a.csv").texts == TEXTS
    assert not web.faults


@pytest.mark.parametrize(
    ("fault", "message"),
    [("short", "Cannot read.*bytes came"), ("cut", "Cannot read"), ("whole", "cannot send parts.*Download")],
)
def test_a_short_read_is_never_the_end(web, fault, message):
    web.faults += [None] + [fault] * 100
    with pytest.raises(UserError, match=message):
        read(f"{web.url}/in/a.jsonl")


def test_a_login_can_come_from_netrc(web, monkeypatch):
    write({"netrc": b"machine 127.0.0.1 login me password secret\n"})
    monkeypatch.setenv("NETRC", os.path.abspath("netrc"))
    web.refuses = lambda request: request.headers["Authorization"] != "Basic bWU6c2VjcmV0"
    assert read(f"{web.url}/in/a.arrow").texts == TEXTS


def test_secrets_reach_the_server_and_no_message(web, caplog):
    caplog.set_level("INFO")
    login = web.url.replace("//", "//me:secret@")
    web.refuses = lambda request: request.headers["Authorization"] != "Basic bWU6c2VjcmV0"
    assert read(f"{login}/in/*.csv").texts == TEXTS
    web.refuses = lambda request: not request.path.endswith("?sig=secret%2F%3D&n=1")
    signed = f"{web.url}/in/a.parquet?sig=secret%2F%3D&n=1"
    assert read(signed).texts == TEXTS
    assert "secret" not in str(inputs_at(signed)).replace(str(Path.cwd()), "")
    for given, message in [
        (f"{login}/in/a.csv?sig=secret", "No permission"),
        (login.replace("secret", "p@ss/secret") + "/in/a.csv", "Write %40"),
        ("s3://id:secret/secret@in/a.csv", "s3://in/a.csv was given with a login"),
        ([signed, f"{signed}secret"], "differ only"),
    ]:
        with pytest.raises(UserError, match=message) as raised:
            read(given)
        assert "secret" not in str(raised.value) + caplog.text


@pytest.mark.slow
def test_s3_says_how_to_log_in(web):
    web.refuses = lambda request: True
    with pytest.raises(UserError, match=r"No permission.*FSSPEC_S3_ANON"):
        read("s3://in/a.csv")


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)  # so that nothing can be contacted
    with pytest.raises(UserError, match=r"pip install 'lmprep\[gcs\]'"):
        inputs_at("gs://bucket/a.jsonl")


def test_an_empty_reply_is_never_an_empty_file(web):
    write({f"served/three/{name}.jsonl": JSONL for name in "abc"} | {"served/three/empty.jsonl": b""})
    web.interferes = lambda request: request.command == "HEAD" and (200, {"Content-Length": 0})
    assert read(f"{web.url}/three/").texts == TEXTS * 3
    pending = [(202, {}), (204, {})]
    web.interferes = lambda request: "b.jsonl" in request.path and pending and pending.pop()
    assert read(f"{web.url}/three/").texts == TEXTS * 3 and not pending
    web.interferes = lambda request: "b.jsonl" in request.path and (202, {})
    with pytest.raises(UserError, match=r"Cannot read .*/b\.jsonl .*202"):
        read(f"{web.url}/three/")
    web.interferes = lambda request: request.headers["Range"] != "bytes=0-0" and (200, {})
    with pytest.raises(UserError, match="reply is empty"):
        read(f"{web.url}/three/a.jsonl")


@pytest.mark.parametrize(
    "link",
    [str, quote, "./{}".format, "/odd/{}".format, "{}?download=1".format, lambda name: "./" + quote(name).lower()],
)
def test_links_are_followed_however_they_are_spelled(web, link):
    write({"served/odd/a b.jsonl": b'"a"', "served/odd/中.jsonl": b'"b"', "served/odd/中文.jsonl": b'"c"'})
    web.link = link
    assert sorted(read(f"{web.url}/odd/").texts) == ["a", "b", "c"]
    assert sorted(read(f"{web.url}/odd/中*").texts) == ["b", "c"]
    assert read(f"{web.url}/odd/中.jsonl").texts == read(f"{web.url}/odd/%E4%B8%AD.js*").texts == ["b"]


@pytest.mark.parametrize(
    ("status", "headers", "expected"),
    [
        (429, {"Retry-After": 8}, [8] * 5),
        (503, {"Retry-After": "Thu, 01 Jan 1970 00:01:00 GMT"}, [20] * 5),
        (429, {"RateLimit": '"resolvers";r=0;t=55'}, [56] * 5),
        (429, {}, [1, 2, 4, 8, 16]),
    ],
)
def test_a_busy_server_is_waited_for(web, pauses, status, headers, expected):
    replies = [(status, headers)] * 5 + [None] + [(status, headers)] * 5
    web.interferes = lambda request: replies and replies.pop()
    assert read(f"{web.url}/in/a.csv").texts == TEXTS
    assert pauses == expected * 2


def test_a_server_that_stays_busy_ends_the_job(web, pauses):
    web.interferes = lambda request: (429, {"Retry-After": 86400})
    with pytest.raises(UserError, match=r"asks for a wait of 86,400 s.*same command"):
        read(f"{web.url}/in/a.csv")
    assert not pauses
    web.interferes = lambda request: (429, {"Retry-After": 0})
    with pytest.raises(UserError, match="429"):
        read(f"{web.url}/in/a.csv")


def test_a_file_that_changes_on_a_web_server(web):
    (file,) = inputs_at(f"{web.url}/in/a.jsonl")
    write({"served/in/a.jsonl": JSONL.replace(b"river", b"water")})
    os.utime("served/in/a.jsonl", (1, 1))
    with pytest.raises(UserError, match="changed while it was read"):
        list(read_segment(file, 0, ReadOptions(1 << 20, 4096)))


@pytest.mark.parametrize("store", ["web", pytest.param("s3", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", FILES)
def test_a_file_of_many_blocks_takes_few_requests(web, store, name):
    root = web.url if store == "web" else "s3:/"
    assert len(FILES[name]) > 4 * BLOCK_BYTES
    assert read(f"{root}/in/{name}", batch_bytes=1 << 20).texts == TEXTS
    assert len(web.requests) <= (4 if name.endswith(".parquet") else 2), web.requests


def test_reading_and_seeking_anywhere(web):
    generator = random.Random(0)
    content = generator.randbytes(200_000)
    write({"served/noise": content})
    file = describe(f"{web.url}/noise", "whole")
    for _ in range(10):
        starts = generator.sample(range(len(content)), generator.randrange(20))
        with opened(file, [(start, start + generator.randrange(1, 30_000)) for start in starts]) as raw:
            for start in [*starts, *generator.sample(range(len(content)), 5)]:
                count = generator.randrange(20_000)
                raw.seek(start)
                assert raw.read(count) == content[start : start + count]


def publish(repository, commit, files):
    write({f"served/{repository}/{commit * 40}/{name}": content for name, content in files.items()})
    Path("served", repository, "main").unlink(missing_ok=True)
    Path("served", repository, "main").symlink_to(commit * 40)


def test_the_hub_is_read_at_one_commit(web, monkeypatch):
    old, new = (gzip.compress(json.dumps({"text": text}).encode()) for text in ("old", "new"))
    table = parquet_of({"text": ["old"]})
    publish("allenai/c4", "a", {"en/c4-train.0.json.gz": old, "en/c4-validation.0.json.gz": new, "README.md": b"About"})
    publish("HuggingFaceFW/fineweb-edu", "a", {"sample/10BT/000_00000.parquet": table, "data/a/0.parquet": table})
    publish("Skylion007/openwebtext", "a", {"plain_text/train-00000-of-00080.parquet": table})
    for preset in "c4_hub", "fineweb_edu_10bt_hub", "openwebtext_hub":
        assert read(OmegaConf.load(CONF_DIR / f"dataset/{preset}.yaml").input).texts == ["old"]
    root, name = "hf://datasets/allenai/c4", "/en/c4-train.0.json.gz"
    (file,) = inputs_at(root + name)
    assert (file.path, file.version) == (root + name, "a" * 40) and describe(file.path, "jsonl") == file
    assert len(inputs_at(root, may_overlap=True)) == len(inputs_at(root + "/**/*.gz", may_overlap=True)) == 2
    with pytest.raises(UserError, match=f"first kind: input={root}{name}"):
        inputs_at(root)

    publish("allenai/c4", "b", {"en/c4-train.0.json.gz": new})
    monkeypatch.setattr(hub, "_COMMIT_KEPT_SECONDS", 0)
    assert next(read_segment(file, 0, ReadOptions(99, 99))).data == b'{"text": "old"}'
    assert read(root + name).texts == ["new"] and inputs_at(root + name)[0].version == "b" * 40
    assert read(f"{root}@{'a' * 40}/en/*train*").texts == ["old"]
    for given, message in {
        root + "x/a": "no repository",
        root + "/x": "No input",
        root + "@v9/en": "no branch, tag or commit v9",
        "hf://datasets/c4": "OWNER",
    }.items():
        with pytest.raises(UserError, match=message):
            inputs_at(given)


def test_the_hub_is_asked_little_and_waited_for(web, pauses, monkeypatch):
    """As the real one does, its resolver sends a download on to another server, which must not get the token."""
    publish("a/b", "a", {f"data/{number}.jsonl": JSONL for number in range(4)})
    monkeypatch.setattr(hub, "build_hf_headers", lambda: {"authorization": "Bearer dummy"})
    limited = [(429, {"Retry-After": 3})]
    with serving("served") as downloads:
        downloads.refuses = lambda request: "Authorization" in request.headers
        web.refuses = lambda request: "/resolve/" in request.path and "Authorization" not in request.headers

        def redirect(request):
            if limited:
                return limited.pop()
            return "/resolve/" in request.path and (302, {"Location": downloads.url + request.path})

        web.interferes = redirect
        assert (
            read([f"hf://datasets/a/b/data/{number}.jsonl" for number in range(4)], batch_bytes=1024).texts == TEXTS * 4
        )
    assert pauses == [3] and len(downloads.requests) > 16
    kinds = Counter(re.search("/resolve/|/tree/|$", request)[0] for request in web.requests)
    assert kinds == {"": 2, "/tree/": 1, "/resolve/": 4}


def test_an_s3_listing_as_its_api_documents_it(monkeypatch):
    """The slow tests list a real server. This one needs no s3fs, which takes long to import."""
    pages = {
        None: {
            "Contents": [{"Key": "in/", "Size": 0}, {"Key": "in/a.jsonl", "Size": 3, "ETag": '"1"'}],
            "IsTruncated": True,
            "NextContinuationToken": "next",
        },
        "next": {"CommonPrefixes": [{"Prefix": "in/sub/"}], "IsTruncated": False},
    }
    files = SimpleNamespace(
        req_kw={},
        split_path=lambda url: ("corpus", url.removeprefix("s3://corpus/"), None),
        call_s3=lambda method, **arguments: pages[arguments.get("ContinuationToken")],
    )
    monkeypatch.setattr(buckets.fsspec, "filesystem", lambda scheme, **options: files)
    assert buckets.S3Store("s3").children("s3://corpus/in") == [
        ("s3://corpus/in/a.jsonl", "a.jsonl", False, (3, "1")),
        ("s3://corpus/in/sub", "sub", True, None),
    ]
