"""Which files are read, and what is said about the others."""

import logging
import os
import random
from glob import glob
from pathlib import Path

import pytest
from omegaconf import OmegaConf
from reading.helpers import inputs_at, write

from lmprep_common import UserError
from lmprep_common.reading.inputs import expand
from support import ROOT


@pytest.fixture(autouse=True)
def _logged(caplog):
    caplog.set_level(logging.INFO)


def found(given, *names, **options):
    write({name: name.encode() for name in names})
    return [os.path.relpath(file.path) for file in inputs_at(given, **options)]


def test_side_files_are_left_out_and_named(caplog):
    others = ["README_zh.md", "CHANGELOG.md", "LICENSE-DATA.txt", "urls.txt", "_committed_123", "load.py", "_temporary"]
    assert found("in", "in/a.parquet", *(f"in/{name}" for name in others[:-1]), "in/_temporary/b.parquet") == [
        "in/a.parquet"
    ]
    assert all(f"in/{name}" in caplog.text for name in others)
    assert "Reading 1 file as parquet." in caplog.text and "warning" not in caplog.text
    assert found("in/**/*.parquet") == ["in/a.parquet"]
    assert found("in/urls.txt") == ["in/urls.txt"]


def test_documents_and_folders_that_only_sound_like_side_files_are_read():
    names = ["a/citation/a.jsonl", "a/license/a.jsonl", "a/notice/a.jsonl", "a/test.bin/a.jsonl"]
    assert found("a", *names) == names
    names = ["b/LICENSE_plates.jsonl", "b/README_texts.jsonl.zst", "b/notice_1.jsonl"]
    assert found("b", *names) == names
    names = ["c/README_17.md", "c/main.py", "c/notice_of_sale.txt", "c/package.json", "c/urls.txt"]
    assert found("c", *names, input_format="whole") == names


def test_linked_and_repeated_files_are_read_once(caplog):
    write({"in/v2/a.jsonl": b"a", "in/v2/b.jsonl": b"b"})
    for name, target in {"in/latest": "v2", "in/self": ".", "in/same": ".", "in/c.jsonl": "v2/a.jsonl"}.items():
        Path(name).symlink_to(target)
    for given in "in", "in/**/*.jsonl", "in/**", ["in/v2", "in/v2/a.jsonl"]:
        caplog.clear()
        assert found(given) == ["in/v2/a.jsonl", "in/v2/b.jsonl"]
        assert "read once" in caplog.text and "mix_tokens" in caplog.text


def test_stars_match_as_in_the_standard_library():
    generator = random.Random(0)
    write(
        {
            "/".join(generator.choices(["a", "b", ".c", "[d]"], k=generator.randint(1, 4))) + "/f.x": b""
            for _ in range(40)
        }
    )
    for _ in range(200):
        parts = generator.choices(["a", "*", "**", "?"], k=generator.randint(0, 3))
        pattern = generator.choice(["", "./", f"{os.getcwd()}/"]) + "/".join([*parts, generator.choice(["*.x", "**"])])
        ours, theirs = (
            {os.path.normpath(path) for path in paths if os.path.isfile(path)}
            for paths in (expand(pattern), glob(pattern, recursive=True))
        )
        assert ours == theirs, pattern


def test_the_hubs_cache_is_read_by_its_snapshots(caplog):
    root = Path("datasets--a--b")
    write({root / "blobs/1": b"one", root / "blobs/2": b"other", root / "refs/main": b"b" * 40})
    for commit, name, blob in ("a", "x", 1), ("b", "x", 1):
        (root / "snapshots" / (commit * 40)).mkdir(parents=True)
        (root / "snapshots" / (commit * 40) / f"{name}.jsonl").symlink_to(f"../../blobs/{blob}")
    assert found(str(root)) == [f"{root}/snapshots/{'a' * 40}/x.jsonl"]
    (changed := root / "snapshots" / ("b" * 40) / "x.jsonl").unlink()
    changed.symlink_to("../../blobs/2")
    assert len(found(str(root))) == 2 and "may hold the same data" in caplog.text


@pytest.mark.parametrize(
    "names",
    [
        ("a.jsonl", "a.jsonl.gz"),
        ("a.jsonl", "a.parquet"),
        ("wiki.zip", "wiki/AA/wiki_00"),
        ("test-0.parquet", "train-0.parquet"),
        ("train/0.jsonl", "val/0.jsonl"),
        ("c4-train.0.json.gz", "c4-validation.0.json.gz"),
        ("sample/100BT/0.parquet", "sample/10BT/0.parquet"),
        ("a.parquet", "notes.txt"),
    ],
)
def test_files_that_may_not_belong_together_are_both_named(names, caplog):
    assert len(found("in", *(f"in/{name}" for name in names))) == 2
    (warning,) = (record.message for record in caplog.records if record.levelname == "WARNING")
    assert all(f"in/{name}" in warning for name in names)


def test_ordinary_corpora_raise_no_doubt(caplog):
    found("test/train", *(f"test/train/{name}" for name in ("00.jsonl.zst", "01.jsonl.zst", "device/trains.jsonl")))
    assert "warning" not in caplog.text


def test_another_jobs_text_is_known_by_its_manifest(caplog):
    output = ROOT / "tests/released/0.1/outputs/text"
    write({f"in/made/{path.name.replace('openwebtext', 'any')}": path.read_bytes() for path in output.iterdir()})
    found("in/made", input_format="blocks")
    assert "warning" not in caplog.text
    found("in", "in/a.tar")
    assert "input_format=blocks" in caplog.text and "in/made is another job's output, and may repeat" in caplog.text


@pytest.mark.parametrize(
    ("preset", "data", "others"),
    [
        ("fineweb_edu", ["data/CC-MAIN-2013-20/train-00000-of-00014.parquet"], ["sample/10BT/000_00000.parquet"]),
        ("fineweb_edu", ["sample/10BT/000_00000.parquet"], ["README.md"]),
        ("fineweb_edu", ["000_00000.parquet"], [".cache/huggingface/a.parquet"]),
        ("openwebtext", ["plain_text/train-00000-of-00080.parquet"], ["README.md", "openwebtext.py", ".gitattributes"]),
        ("c4", ["en/c4-train.00000-of-01024.json.gz"], ["en/c4-validation.00000-of-00008.json.gz"]),
    ],
)
def test_presets_read_a_download(preset, data, others):
    pattern = OmegaConf.merge(OmegaConf.load(ROOT / f"conf/dataset/{preset}.yaml"), {"data_root": "data"}).input
    assert found(pattern, *(f"data/{preset}/{name}" for name in data + others)) == [f"data/{preset}/{n}" for n in data]


def test_a_saved_data_set_is_the_files_that_it_lists():
    state = b'{"_data_files": [{"filename": "data-00000-of-00001.arrow"}]}'
    write({"in/train/state.json": state, "in/dataset_dict.json": b'{"splits": ["train"]}'})
    names = ["data-00000-of-00001.arrow", "data-00001-of-00002.arrow", "cache-1.arrow", "dataset_info.json"]
    assert found("in", *(f"in/train/{name}" for name in names)) == [f"in/train/{names[0]}"]
    write({"in/dataset_dict.json": b'{"splits": ["train", "test"]}'})
    with pytest.raises(UserError, match=r"splits train, test\. Name one: input=in/train"):
        found("in")
    Path("in/train", names[0]).unlink()
    with pytest.raises(UserError, match=f"lacks {names[0]}"):
        found("in/train")
