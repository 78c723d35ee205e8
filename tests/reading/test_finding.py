"""Which files are read, and what is said about the others."""

import csv
import logging
import os
import random
import shlex
import shutil
from glob import glob
from pathlib import Path

import pytest
from omegaconf import OmegaConf
from reading.helpers import inputs_at, read, write

from lmprep_common import UserError
from lmprep_common.reading.local_files import expand
from support import ROOT

RELEASED = ROOT / "tests/released/0.2"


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


def choices_offered(given):
    """The files that each choice in a refusal gives, when its word is passed as a shell would."""
    with pytest.raises(UserError) as refusal:
        inputs_at(given)
    choices = []
    for line in str(refusal.value).splitlines()[1:]:
        (word,) = shlex.split(line.partition(": ")[2])
        value = word.removeprefix("input=")
        choices.append(found(next(csv.reader([value[1:-1]])) if value.startswith("[") else value))
    return choices


def test_the_hubs_cache_is_read_by_one_snapshot():
    root = Path("datasets--a--b")
    write({root / "blobs/1": b"one", root / "blobs/2": b"other", root / "refs/main": b"b" * 40})

    def link(commit, name, blob):
        path = root / "snapshots" / (commit * 40) / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(f"../../blobs/{blob}")
        return str(path)

    old = [link("a", "x.jsonl", 1)]
    assert found(str(root)) == old
    new = [link("b", "x.jsonl", 1), link("b", "y.jsonl", 2)]
    assert choices_offered(str(root)) == [new, [old[0], new[1]]]


@pytest.mark.parametrize("given", ["in", "in/**/*"])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("a.jsonl", "a.jsonl.gz"),
        ("a.jsonl b.jsonl", "a.parquet b.parquet"),
        ("all.jsonl", "all-00000-of-00002.parquet all-00001-of-00002.parquet"),
        ("jsonl/a.jsonl", "parquet/a.parquet"),
        ("wiki/AA/wiki_00 wiki/AB/wiki_00", "wiki.zip"),
        ("train.jsonl", "test.jsonl"),
        ("train-0.parquet train-1.parquet", "test-0.parquet validation-0.parquet"),
        ("train/0.jsonl train/1.jsonl", "val/0.jsonl"),
        ("train/00.jsonl.zst train/01.jsonl.zst", "test.jsonl.zst val.jsonl.zst"),
        ("00.jsonl 01.jsonl", "val.jsonl"),
        ("de/c4-train.0.json.gz en/c4-train.0.json.gz", "de/c4-validation.0.json.gz en/c4-validation.0.json.gz"),
        ("wiki.train.txt", "wiki.test.txt wiki.valid.txt"),
        ("train/a.txt train/b.txt", "test/c.txt"),
        ("it's,[1]/Train.csv it's,[1]/train_2.csv", "it's,[1]/Dev.csv"),
        ("sample/100BT/0.parquet", "sample/10BT/0.parquet"),
        ("a.parquet", "notes.txt"),
    ],
)
def test_files_that_do_not_belong_together_are_refused_with_choices_that_work(first, second, given):
    first, second = ([f"in/{name}" for name in names.split()] for names in (first, second))
    write({name: name.encode() for name in first + second})
    assert choices_offered(given) == [first, second, sorted(first + second)]
    assert found(first + second) == found(given, may_overlap=True) == sorted(first + second)


@pytest.mark.parametrize(
    "names",
    [
        "test/train/00.jsonl.zst test/train/01.jsonl.zst test/train/device/trains.jsonl",
        "in/test.jsonl in/val.jsonl",
        "in/driving_test.txt in/night_train.txt",
        "in/a.jsonl in/dev.jsonl in/latest.jsonl in/unit_test_guides.jsonl",
        "in/books/00.parquet in/web/00.jsonl",
        "in/sample/de/0.jsonl in/sample/en/0.jsonl",
        "in/a-00000-of-00002.parquet in/a-00001-of-00002.parquet",
    ],
)
def test_ordinary_corpora_are_read_without_a_word(names, caplog):
    assert found(names.partition("/")[0], *names.split()) == names.split()
    assert "warning" not in caplog.text


def test_a_tree_of_code_has_no_splits():
    names = ["in/a/src/test/b.txt", "in/a/src/train/b.txt", "in/test.py", "in/train.py"]
    assert found("in", *names, input_format="whole") == names


def test_our_own_text_is_read_by_its_manifest():
    shutil.copytree(RELEASED / "outputs/text", "in/made")
    articles = [text for path in sorted(Path("in/made").glob("*.txt")) for text in path.read_text().split("\n\n")[:-1]]
    assert len(articles) == 7
    for given in "in", "in/made", "in/made/*.txt", glob("in/made/*.txt"):
        assert read(given).texts == articles
    assert len(read("in", input_format="whole").texts) == 2

    write({"in/other.jsonl": b'"other"'})
    assert len(found("in")) == 3
    shutil.copytree(RELEASED / "input/openwebtext", "in/raw")
    made, raw = sorted(glob("in/made/*.txt")), sorted(glob("in/raw/*"))
    assert choices_offered("in")[:2] == [[*made, "in/other.jsonl"], ["in/other.jsonl", *raw]]

    Path(made[0]).write_text("cut")
    with pytest.raises(UserError, match=f"{made[0]} has 3 bytes"):
        found("in/made")
    os.remove(made[0])
    with pytest.raises(UserError, match=f"{made[0]} is missing"):
        found("in/made")
    assert found("in/made/*.txt") == made[1:]


def test_our_tokens_are_no_input():
    shutil.copytree(RELEASED / "outputs/export-parquet", "in/tokens")
    with pytest.raises(UserError, match=r"finished tokens, which export_tokens.py"):
        found("in")
    assert found("in", "in/a.jsonl") == ["in/a.jsonl"]


@pytest.mark.parametrize(
    ("log", "data", "kind"),
    [
        ("_delta_log/00000000000000000000.json", "lang=en/part-00000.snappy.parquet", "Delta Lake"),
        ("metadata/00001-5f2a.metadata.json", "data/00000-0-5f2a.parquet", "Iceberg"),
        (".hoodie/hoodie.properties", "2024/01/5f2a-0_0-1-1_20240101.parquet", "Hudi"),
    ],
)
def test_a_table_with_a_log_is_refused(log, data, kind):
    write({f"lake/table/{log}": b"{}", f"lake/table/{data}": b"rows", "lake/plain/a.parquet": b"rows"})
    for given in "lake", "lake/table", "lake/**/*.parquet", os.path.dirname(f"lake/table/{data}"):
        with pytest.raises(UserError, match=f"lake/table is an? {kind} table.*live rows"):
            found(given)
    assert found(["lake/plain", f"lake/table/{data}"]) == ["lake/plain/a.parquet", f"lake/table/{data}"]


def test_names_cannot_move_the_cursor(caplog):
    found("in", "in/a.jsonl", "in/.\x1b[2Jhidden")
    assert "\x1b" not in "".join(caplog.messages) and "\\x1b[2Jhidden" in caplog.text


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
