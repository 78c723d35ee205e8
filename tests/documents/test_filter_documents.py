"""filter_documents.py, read back without any of lmprep's code."""

import copy
import datetime
import gzip
import json
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import zstandard

import lmprep_common.api as lm
from crashing import Task
from support import (
    TINY,
    TINY_EOS,
    TINY_FILE,
    copy_of,
    data_of,
    ids_of,
    made_up_texts,
    manifest_of,
    megatron_documents,
    run,
    snippet,
    snippets,
    write_jsonl,
)

PAGE = "docs/filter_documents.md"
KEYS = "input=in", "where_min.meta.score=2", "batch_bytes=2048", "workers=0"


def records(seed, count=120):
    texts = made_up_texts(count, seed)
    return [{"id": f"{seed}-{n}", "text": text, "meta": {"score": n % 5}} for n, text in enumerate(texts)]


def corpus(*seeds):
    """Writes a file for each seed, and returns the records that KEYS keep."""
    for seed in seeds:
        write_jsonl(f"in/{seed}.jsonl", records(seed))
    return [record for seed in seeds for record in records(seed) if record["meta"]["score"] >= 2]


def files_in(folder):
    return sorted(Path(folder, "data").iterdir())


def bytes_in(path):
    opener = {".zst": zstandard.open, ".gz": gzip.open}.get(path.suffix, open)
    with opener(path, "rb") as file:
        return b"".join(iter(lambda: file.read(1 << 16), b""))


def records_in(*paths):
    found = []
    for path in paths:
        if path.suffix == ".parquet":
            found += pyarrow.parquet.read_table(path).to_pylist()
        else:
            found += map(json.loads, bytes_in(path).splitlines())
    return found


@pytest.mark.parametrize(
    ("format", "compression", "suffix"),
    [
        ("jsonl", "zstd", ".jsonl.zst"),
        ("jsonl", "gzip", ".jsonl.gz"),
        ("jsonl", "none", ".jsonl"),
        ("parquet", "zstd", ".parquet"),
        ("parquet", "none", ".parquet"),
    ],
)
def test_each_input_gives_a_file_of_its_kept_records(format, compression, suffix):
    kept = corpus(0, 2)
    write_jsonl("in/1.jsonl", records(1, 2))  # none of these is kept
    printed = run("filter_documents", *KEYS, f"format={format}", f"compression={compression}", "output_dir=out")
    assert "242 read, 144 written; 98 dropped" in printed and "tokens" not in printed
    assert [path.name for path in files_in("out")] == [f"train-00000{suffix}", f"train-00001{suffix}"]
    assert [records_in(path) for path in files_in("out")] == [kept[:72], kept[72:]]


def test_unchanged_lines_keep_their_bytes_and_changes_are_written():
    lines = ['{"n": 1.50,  "text": "caf\\u00e9", "big": 123456789012345678901234567890}\n', '{"text": "drop me"}\n']
    Path("in.jsonl").write_text("".join(lines) + '{"text": "cafÃ©", "n": 1.50}')
    script = copy_of("filter_documents", ".", ["if 'drop' in text: return lm.Drop('asked to')"])
    assert "1 dropped: asked to" in run(script, "input=in.jsonl", "ftfy=true", "output_dir=out", "workers=0")
    assert bytes_in(*files_in("out")).decode() == lines[0] + '{"text":"café","n":1.50}\n'


def test_parquet_files_share_one_schema_and_keep_types():
    when = datetime.datetime(2020, 1, 2, 3, 4)
    table = pa.table({"text": ["A"], "when": [when], "small": pa.array([1], pa.int8()), "meta": [{"x": 1}]})
    Path("in").mkdir()
    pyarrow.parquet.write_table(table, "in/a.parquet")
    write_jsonl("in/b.jsonl", [{"text": "B", "meta": {"y": "z", "x": 0.5}, "odd": 1, "empty": {}}])
    write_jsonl("in/c.jsonl", [{"odd": "one", "text": "C", "meta": None}, {"text": "D", "odd": [2]}])
    run("filter_documents", "input=in", "format=parquet", "output_dir=out", "workers=0")
    first, *others = map(pyarrow.parquet.read_schema, files_in("out"))
    assert others == [first, first] and first.field("small").type == pa.int8()
    absent = dict.fromkeys(first.names)
    assert records_in(*files_in("out")) == [
        absent | {"text": "A", "when": when, "small": 1, "meta": {"x": 1.0, "y": None}},
        absent | {"text": "B", "meta": {"x": 0.5, "y": "z"}, "odd": "1", "empty": "{}"},
        absent | {"text": "C", "odd": '"one"'},
        absent | {"text": "D", "odd": "[2]"},
    ]
    run("filter_documents", "input=out", "output_dir=back", "workers=0")
    assert [record["odd"] for record in records_in(*files_in("back"))] == [None, 1, "one", [2]]


@pytest.mark.parametrize("format", ["jsonl", pytest.param("parquet", marks=pytest.mark.slow)])
def test_the_same_bytes_in_parallel_after_a_kill_and_extended(format):
    kept = corpus(0, 1, 2)
    keys = *KEYS, f"format={format}", f"bytes_per_file={1500 if format == 'jsonl' else 6000}"
    run("filter_documents", *keys, "output_dir=clean")
    assert len(files_in("clean")) >= 6 and records_in(*files_in("clean")) == kept
    assert "already finished" in run("filter_documents", *keys, "output_dir=clean")

    run("filter_documents", *keys, "workers=2", "world_size=2", "output_dir=ranks")
    assert data_of("ranks") == data_of("clean")

    assert Task("filter_documents", *keys, "output_dir=killed", at=r"rename .*/plan$").wait()
    assert not Path("killed/manifest.json").exists() and not list(Path("killed").glob("data/*"))
    run("filter_documents", *keys, "output_dir=killed")
    assert data_of("killed") == data_of("clean")

    shutil.move("in/1.jsonl", "later.jsonl")
    run("filter_documents", *keys, "output_dir=extended")
    shutil.move("later.jsonl", "in/1.jsonl")
    printed = run("filter_documents", *keys, "output_dir=extended", "extend=true")
    assert "Keeping the" in printed and " in 1 file " in printed
    assert data_of("extended") == data_of("clean")


@pytest.mark.parametrize("format", ["jsonl", pytest.param("parquet", marks=pytest.mark.slow)])
def test_lineage_drops_and_the_way_back_pass_through(format):
    kept = corpus(0, 1)
    run("filter_documents", *KEYS, f"format={format}", "bytes_per_file=2000", "output_dir=first")
    run("filter_documents", "input=first", "where_max.meta.score=3", "output_dir=second", "workers=0")
    printed = run("prepare_megatron", "input=second", TINY, "output_dir=tokens", "workers=0")

    kept = [record for record in kept if record["meta"]["score"] <= 3]
    expected = [[*ids_of(record["text"], TINY_FILE), TINY_EOS] for record in kept]
    assert megatron_documents("tokens/corpus_text_document") == expected
    assert [Path(job["manifest"]).parent.name for job in manifest_of("tokens")["lineage"]] == ["first", "second"]
    assert "96 dropped" in printed and "48 dropped" in printed
    for number in 0, 30, 48, 95:
        file, index = kept[number]["id"].split("-")
        assert f"in/{file}.jsonl, line {int(index) + 1}\n" in run(
            "inspect_tokens", "input=tokens", f"document={number}"
        )
    assert "in/0.jsonl, line 2" in run("inspect_tokens", "input=first", "action=dropped")
    assert "ok" in run("inspect_tokens", "input=first", "action=verify", "workers=0")
    files_in("first")[0].write_bytes(files_in("first")[0].read_bytes()[::-1])
    assert "checksum" in run("inspect_tokens", "input=first", "action=verify", "workers=0", fails=True)


def test_parquet_keeps_the_records_of_a_deleted_input_when_a_new_one_brings_a_column():
    kept = corpus(0)
    write_jsonl("in/1.jsonl", [{"text": "Poor.", "meta": {"score": 0}}])
    keys = *KEYS, "format=parquet", "bytes_per_file=6000", "output_dir=out"
    run("filter_documents", *keys)
    Path("in/0.jsonl").unlink()
    new = {"id": "new", "text": "New.", "meta": {"score": 3}, "url": "u"}
    write_jsonl("in/2.jsonl", [new])
    run("filter_documents", *keys, "extend=true")
    assert records_in(*files_in("out")) == [*(record | {"url": None} for record in kept), new]


def test_an_extension_that_would_respell_old_parquet_values_is_refused():
    write_jsonl("in/0.jsonl", [{"text": "A", "n": 1, "i": 1}, {"text": "B", "n": 1.5, "i": 2}])
    keys = "input=in", "format=parquet", "workers=0", "output_dir=out"
    run("filter_documents", *keys)
    write_jsonl("in/1.jsonl", [{"text": "C", "n": 2.5, "i": "x"}])
    run("filter_documents", *keys, "extend=true")
    assert [record["i"] for record in records_in(*files_in("out"))] == ["1", "2", '"x"']
    write_jsonl("in/2.jsonl", [{"text": "D", "n": "x"}])
    assert "the field 'n' fits no one type" in run("filter_documents", *keys, "extend=true", fails=True)
    assert len(records_in(*files_in("out"))) == 3
    run("filter_documents", *keys, "overwrite=true")
    assert len(records_in(*files_in("out"))) == 4


def test_no_manifest_calls_a_filters_bytes_tokens():
    kept = corpus(0)
    run("filter_documents", *KEYS, "bytes_per_file=2000", "output_dir=kept")
    (info,) = manifest_of("kept")["streams"]
    run("prepare_megatron", "input=kept", TINY, "workers=0", "output_dir=tokens")
    (upstream,) = manifest_of("tokens")["lineage"]
    for sizes in (info["counts"], *info["sources"], *upstream["counts"].values()):
        assert sizes["tokens"] == 0
    assert info["documents_by_file"] == [len(records_in(path)) for path in files_in("kept")]
    assert np.load("kept/documents.table")["length"].tolist() == [len(record["text"].encode()) for record in kept]


def test_tokens_may_share_a_folder_with_records():
    kept = corpus(0)
    run("filter_documents", *KEYS, "output_dir=both")
    run("prepare_megatron", "input=in", TINY, "workers=0", "output_dir=both")
    summaries = json.loads(run("inspect_tokens", "input=both", "json=true"))
    assert sorted(each["documents"] for each in summaries) == [len(kept), 120]
    assert len(lm.open("both")) == 120
    with pytest.raises(lm.UserError, match="holds records, not tokens"):
        lm.open("both/manifest.json")


def test_a_filters_decontamination_counts_for_the_tokens_made_of_its_output():
    corpus(0)
    write_jsonl("other.jsonl", records(1))
    write_jsonl("items.jsonl", [" ".join(f"word{n}" for n in range(20))])
    keys = TINY, "workers=0"
    run("filter_documents", *KEYS, "decontaminate=items.jsonl", "compression=none", "output_dir=checked")
    run("prepare_megatron", "input=checked", *keys, "output_dir=inherited")
    run("prepare_megatron", "input=other.jsonl", *keys, "decontaminate=items.jsonl", "output_dir=own")
    run(copy_of("prepare_megatron", ".", ["text += fields['id']"]), "input=checked", *keys, "output_dir=joined")
    with files_in("checked")[0].open("a") as file:
        file.write('{"text": "Added later."}\n')
    run("prepare_megatron", "input=checked/data/*", *keys, "output_dir=edited")

    export = "export_tokens", "format=megatron", "workers=0"
    assert "unchecked ones" in run(*export, "input=[joined,own]", "output_dir=uneven", fails=True)
    run(*export, "input=[inherited,own]", "output_dir=even")
    assert "unchecked ones" in run(*export, "input=[inherited,edited]", "output_dir=uneven", fails=True)


@dataclass(kw_only=True)
class Settings(lm.CleaningSettings):
    pass


def filter_here(step, name, format, output_dir):
    def numbered(docs):
        return docs.set_column("n", [0] * len(docs))

    def build_job(settings):
        return lm.job(lm.read(settings), [numbered, step], lm.Documents(format))

    record = {"text": "A", "url": "u", "meta": {"tags": ["x"]}}
    write_jsonl("in.jsonl", [record])
    pyarrow.parquet.write_table(pa.Table.from_pylist([record]), "in.parquet")
    lm.run(Settings, build_job, input=name, output_dir=output_dir, workers=0)


@pytest.mark.parametrize("name", ["in.jsonl", "in.parquet"])
@pytest.mark.parametrize("format", ["jsonl", "parquet"])
def test_an_edit_to_fields_is_refused_and_a_copy_can_be_set_instead(name, format):
    edits = [
        lm.each(lambda text, fields: fields.update(score=3)),
        lm.each(lambda text, fields: fields.pop("url")),
        lambda docs: docs.fields[0]["meta"]["tags"].append("y"),
        lambda docs: docs.column("meta")[0].clear(),
    ]
    for number, edit in enumerate(edits):
        with pytest.raises(lm.UserError, match=r"read-only.*set_column"):
            filter_here(edit, name, format, f"refused{number}")

    def by_columns(docs):
        (meta,) = copy.deepcopy(docs.column("meta"))
        meta["tags"].append("y")
        return docs.set_column("old", docs.column("meta")).set_column("meta", [meta]).set_column("url", [None])

    filter_here(by_columns, name, format, "out")
    expected = {"text": "A", "url": None, "meta": {"tags": ["x", "y"]}, "n": 0, "old": {"tags": ["x"]}}
    assert records_in(*files_in("out")) == [expected]


def test_mistakes():
    corpus(0)
    assert "no documents" in run("filter_documents", *KEYS, "where_max.meta.score=1", "output_dir=none", fails=True)
    assert "jsonl, parquet" in run("filter_documents", *KEYS, "format=csv", fails=True)
    run("filter_documents", *KEYS, "output_dir=out")
    assert "not tokens" in run("export_tokens", "input=out", "format=megatron", "output_dir=export", fails=True)


def test_one_scoring_run_and_a_sweep_of_its_threshold():
    Path("score.py").write_text(snippet(PAGE, "def add_score"))
    (commands,) = (block for block in snippets(PAGE, "sh") if "score.py" in block)
    scoring, sweep = (shlex.split(line)[2:] for line in commands.splitlines())
    run(Path("score.py").resolve(), *scoring, "workers=0")
    scored = records_in(*files_in("scored"))
    assert [record["score"] for record in scored] == [
        sum(map(str.isalpha, record["text"])) / len(record["text"]) for record in scored
    ]
    run("prepare_megatron", TINY, "workers=0", *sweep)
    counts = sorted(len(megatron_documents(path.with_suffix(""))) for path in Path().rglob("*.idx"))
    assert counts == [sum(record["score"] >= least for record in scored) for least in (0.75, 0.7)]
    assert counts[0] < counts[1] < len(scored)


@pytest.mark.slow
@pytest.mark.parametrize("format", ["jsonl", "parquet"])
def test_datasets_loads_the_folder(format):
    import datasets

    kept = corpus(0)
    run("filter_documents", *KEYS, f"format={format}", "output_dir=out")
    assert datasets.load_dataset("out", cache_dir="cache")["train"].to_list() == kept


@pytest.mark.slow
def test_datasets_reads_a_column_of_json_as_its_values():
    import datasets

    write_jsonl("in.jsonl", [{"text": "A", "odd": {"a": 1}}, {"text": "B", "odd": [2]}])
    run("filter_documents", "input=in.jsonl", "format=parquet", "output_dir=out", "workers=0")
    assert [row["odd"] for row in datasets.load_dataset("out", cache_dir="cache")["train"]] == [{"a": 1}, [2]]
