"""Objects on loopback: moto for S3, and `server.py` for a web server, for the Hub and for faults."""

import gzip
import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import zstandard
from reading.helpers import arrow_of, csv_of, inputs_at, parquet_of, read, wet_of, write

from archives import tar_of
from lmprep_common import UserError
from lmprep_common.reading import remote
from lmprep_common.reading.batches import ReadOptions
from lmprep_common.reading.fields import column
from lmprep_common.reading.files import describe
from lmprep_common.reading.segments import read_segment, segment_count
from lmprep_common.reading.urls import without_secrets
from support import made_up_texts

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
def _small_blocks_and_no_pauses(monkeypatch):
    monkeypatch.setattr(remote, "_BLOCK_BYTES", 40_000)
    monkeypatch.setattr(remote, "_WEB_PAUSES", (0, 0, 0))


@pytest.fixture
def web(web):
    write({f"served/in/{name}": content for name, content in FILES.items()})
    return web


def test_every_format_from_s3(s3):
    for name, content in (FILES | {"README.md": b"About", "empty/": b"", ".hidden/a.jsonl": JSONL}).items():
        s3.put_object(Bucket="corpus", Key=f"all/{name}", Body=content)
    assert read("s3://corpus/all").texts == TEXTS * len(FILES)
    names = [f"s3://corpus/all/{name}" for name in sorted(FILES)]
    for pattern in "s3://corpus/all/", "s3://corpus/all/*", "s3://corpus/all/**", "s3://corpus/a?l/**/a.*":
        assert [file.path for file in inputs_at(pattern)] == names
    assert [file.path for file in inputs_at("s3://corpus/all", files_filter="**/*.csv")] == ["s3://corpus/all/a.csv"]
    file = inputs_at("s3://corpus/all/*.jsonl")[0]
    assert file == describe(file.path, "jsonl") and segment_count(file, 4096) > 1
    assert f'"{file.version}"' == s3.head_object(Bucket="corpus", Key="all/a.jsonl")["ETag"]
    for pattern in "s3://corpus/nothing", "s3://corpus/all/*.x", "s3://no-bucket/a":
        with pytest.raises(UserError, match="No input files at s3://"):
            inputs_at(pattern)
    with pytest.raises(FileNotFoundError):
        describe("s3://corpus/gone.jsonl", "jsonl")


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


def test_a_folder_that_cannot_be_listed_is_not_passed_over(s3, monkeypatch):
    import s3fs

    for name in "open", "closed":
        s3.put_object(Bucket="corpus", Key=f"parts/{name}/a.jsonl", Body=b'"a"')

    async def refusing(self, path, *arguments, listing=s3fs.S3FileSystem._lsdir, **options):
        if "closed" in path:
            raise PermissionError("Access Denied")
        return await listing(self, path, *arguments, **options)

    monkeypatch.setattr(s3fs.S3FileSystem, "_lsdir", refusing)
    with pytest.raises(UserError, match="No permission"):
        inputs_at("s3://corpus/parts/*/*.jsonl")


def test_a_listing_longer_than_a_page(s3):
    from moto.s3.models import s3_backends

    for number in range(1100):  # a request for each would take ten seconds
        s3_backends["123456789012"]["aws"].put_object("corpus", f"many/{number:04d}.jsonl", b'"a"')
    assert [file.path for file in inputs_at("s3://corpus/many/*")] == [
        f"s3://corpus/many/{n:04d}.jsonl" for n in range(1100)
    ]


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
    assert len(inputs_at(f"{web.url}/in/")) == len(FILES)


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


@pytest.mark.parametrize("store", ["web", "s3"])
def test_a_cut_connection_or_a_busy_server_is_tried_again(web, store):
    web.faults += [None, "cut", None, "busy"]
    assert read(f"{web.url if store == 'web' else 's3:/'}/in/a.csv").texts == TEXTS
    assert not web.faults


@pytest.mark.parametrize(
    ("fault", "message"),
    [("short", "Cannot read.*bytes came"), ("cut", "Cannot read"), ("whole", "cannot send parts.*Download")],
)
def test_a_short_read_is_never_the_end(web, fault, message):
    web.faults += [fault] * 100
    with pytest.raises(UserError, match=message):
        read(f"{web.url}/in/a.csv")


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
        ("s3://in/a.csv", "No permission.*FSSPEC_S3_ANON"),
        ("s3://id:secret/secret@in/a.csv", "s3://in/a.csv was given with a login"),
        ([signed, f"{signed}secret"], "differ only"),
    ]:
        with pytest.raises(UserError, match=message) as raised:
            read(given)
        assert "secret" not in str(raised.value) + caplog.text


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("input=https://a:b@h/x?k=1,2&s=3 workers=2", "input=https://h/x workers=2"),
        ("[https://h/x,https://a:b@h/y?k=v,z.jsonl]", "[https://h/x,https://h/y,z.jsonl]"),
        ("'https://a:b@c@h/x?token'", "'https://h/x'"),
        ("http://h:80/a@b s3://b/part-?.gz hf://datasets/a/b@v1/c", None),
    ],
)
def test_without_secrets(given, shown):
    assert without_secrets(given) == (shown or given)


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)  # so that nothing can be contacted
    with pytest.raises(UserError, match=r"pip install 'lmprep\[gcs\]'"):
        inputs_at("gs://bucket/a.jsonl")


# In a process of its own, since huggingface_hub takes its endpoint on import.
ON_THE_HUB = """
import os, pytest
from omegaconf import OmegaConf
from reading.helpers import *
from lmprep_common import CONF_DIR, UserError
from lmprep_common.reading.files import describe

for preset in "c4_hub", "fineweb_edu_10bt_hub", "openwebtext_hub":
    assert read(OmegaConf.load(CONF_DIR / f"dataset/{preset}.yaml").input).texts == ["old"]
root, name = "hf://datasets/allenai/c4", "/en/c4-train.0.json.gz"
(file,) = inputs_at(root + name)
assert (file.path, file.version) == (root + name, "a" * 40) and describe(file.path, "jsonl") == file
assert len(inputs_at(root)) == len(inputs_at(root + "/**/*.gz")) == 2
os.remove("served/allenai/c4/main"), os.symlink("b" * 40, "served/allenai/c4/main")
assert next(read_segment(file, 0, ReadOptions(99, 99))).data == b'{"text": "old"}'
assert read(root + name).texts == ["new"] and inputs_at(root + name)[0].version == "b" * 40
assert read(f"{root}@{'a' * 40}/en/*train*").texts == ["old"]
for given, message in {root + "x/a": "no repository", root + "/x": "No input", "hf://datasets/c4": "OWNER"}.items():
    with pytest.raises(UserError, match=message):
        inputs_at(given)
"""


def test_the_hub_is_read_at_one_commit(web):
    old, new = (gzip.compress(json.dumps({"text": text}).encode()) for text in ("old", "new"))
    table = parquet_of({"text": ["old"]})
    repositories = {
        "allenai/c4": {"en/c4-train.0.json.gz": old, "en/c4-validation.0.json.gz": new, "README.md": b"About"},
        "HuggingFaceFW/fineweb-edu": {"sample/10BT/000_00000.parquet": table, "data/a/0.parquet": table},
        "Skylion007/openwebtext": {"plain_text/train-00000-of-00080.parquet": table},
    }
    for repository, files in repositories.items():
        write({f"served/{repository}/{'a' * 40}/{name}": content for name, content in files.items()})
        Path("served", repository, "main").symlink_to("a" * 40)
    write({f"served/allenai/c4/{'b' * 40}/en/c4-train.0.json.gz": new})
    tests = str(Path(__file__).parent.parent)
    subprocess.run([sys.executable, "-c", ON_THE_HUB], check=True, env=os.environ | {"PYTHONPATH": tests})
