"""Tables, CSV and WET give the documents that were put in, or a message."""

import codecs
import csv
import functools
import gzip
import io
import json
import random
import subprocess
import sys

import pyarrow
import pyarrow.ipc
import pytest
import zstandard
from reading.helpers import arrow_of, csv_of, parquet_of, read, wet_of, write
from warcio.archiveiterator import ArchiveIterator

from archives import tar_of
from lmprep_common import UserError
from lmprep_common.reading.batches import ReadOptions
from lmprep_common.reading.fields import column
from lmprep_common.reading.files import describe
from lmprep_common.reading.records import records_of
from support import made_up_texts

TEXTS = [
    *made_up_texts(700),
    'say "hi"',
    "a,b;c\td|e",
    "two\r\nlines\r",
    " spaces ",
    "",
    "\0",
    "WARC/1.0\r\n\r\n",
    "007",
]
COLUMNS = {"id": range(len(TEXTS)), "text": TEXTS}
CSV = csv_of(TEXTS)
FILES = {
    "a.arrow": arrow_of(COLUMNS),
    "a.feather": arrow_of(COLUMNS, pyarrow.ipc.new_file, compression="zstd"),
    "views.arrow": arrow_of({"text": pyarrow.array(TEXTS, pyarrow.string_view())}),
    "categories.arrow": arrow_of({"text": pyarrow.array(TEXTS).dictionary_encode()}),
    "only named so.parquet.gz": parquet_of(COLUMNS, compression="gzip", row_group_size=90),
    "pandas.parquet.gzip": parquet_of(COLUMNS, compression="gzip"),
    "a.csv": CSV,
    "a.CSV.gz": gzip.compress(CSV),
    "excel.csv": codecs.BOM_UTF8 + csv_of(TEXTS, delimiter=";") + b";\r\n\r\n",
    "hint.csv": b"sep=;\r\n" + csv_of(TEXTS, delimiter=";"),
    "quoted.csv.zst": zstandard.compress(codecs.BOM_UTF8 + csv_of(TEXTS, quoting=csv.QUOTE_ALL, lineterminator="\n")),
    "mac.csv": csv_of(TEXTS, quoting=csv.QUOTE_ALL, lineterminator="\r"),
    "a.tsv": csv_of(TEXTS, delimiter="\t"),
    "typed.csv": ("id , text \n" + "".join('1, "{}"\n'.format(text.replace('"', '""')) for text in TEXTS)).encode(),
    "tabs.csv": csv_of(TEXTS, delimiter="\t"),
    "csv.tar": tar_of({"a/README.md": b"About", "a/a.csv": CSV, "a/LICENSE-DATA.txt": b"Terms"}),
    "a.warc.wet.gz": wet_of(TEXTS),
    "a.wet": wet_of(TEXTS, gzip=False),
    "dump.gz": gzip.compress(json.dumps([{"text": text} for text in TEXTS], indent=2).encode()),
    "strings.gz": gzip.compress(json.dumps(TEXTS).encode()),
}


@pytest.mark.parametrize("name", FILES)
def test_the_documents_are_those_put_in(name):
    write({name: FILES[name]})
    found = read(name)
    assert (found.texts, found.bad) == (TEXTS, [])


def test_any_text_survives_csv():
    generator = random.Random(0)
    for delimiter in ",;\t|":
        texts = [
            "".join(generator.choices('a é,;\t|"\r\n\\\u2028\ufeff', k=generator.randrange(9))) for _ in range(500)
        ]
        write({"a.csv": csv_of(texts, delimiter=delimiter)})
        assert read("a.csv", batch_bytes=100).texts == texts


def test_input_format_names_what_the_name_does_not():
    write({"arrow": FILES["a.arrow"], "parquet": parquet_of(COLUMNS), "wet": FILES["a.wet"], "csv": CSV})
    for name in ("arrow", "parquet", "wet", "csv"):
        with pytest.raises(UserError, match=f"input_format=.*{name}"):
            read(name)
        assert read(name, input_format=name).texts == TEXTS


def test_a_dotted_key_is_a_name_first_and_then_a_path():
    texts = TEXTS[-40:]
    nested = [{"body": text, "n": 1} for text in texts]
    for columns in {"doc": nested}, {"doc": [{"body": "no"}] * len(texts), "doc.body": texts}:
        lines = "\n".join(map(json.dumps, pyarrow.table(columns).to_pylist())).encode()
        write({"in/a.jsonl": lines, "in/a.parquet": parquet_of(columns), "in/a.arrow": arrow_of(columns)})
        assert read("in", "doc.body").texts == texts * 3
        assert all("text_key=doc.body" in bad for bad in read("in", "doc").bad)
    assert "no 'doc.title'; the keys are 'doc', 'doc.body'" in read("in/a.parquet", "doc.title").bad[0]


@pytest.mark.parametrize("row_group_size", [7, 1000])
def test_parquets_other_columns_are_there_when_asked_for(row_group_size):
    write(
        {"a.parquet": parquet_of(COLUMNS | {"meta": [{"n": -n} for n in COLUMNS["id"]]}, row_group_size=row_group_size)}
    )
    fields = read("a.parquet").fields
    assert column(fields, "id") == list(COLUMNS["id"])
    assert column(fields[::-1], "meta.n") == [-n for n in COLUMNS["id"]][::-1]
    assert dict(fields[3]) == {"id": 3, "text": TEXTS[3], "meta": {"n": -3}} and "other" not in fields[3]


def test_wet_records_have_their_addresses():
    write({"a.wet.gz": wet_of(["a", "b"])})
    assert column(read("a.wet.gz").fields, "url") == ["http://example.org/0", "http://example.org/1"]


MEASURE = """
import sys, pyarrow
from lmprep_common.reading.batches import ReadOptions
from lmprep_common.reading.detect import format_of
from lmprep_common.reading.files import describe
from lmprep_common.reading.segments import read_segment
for name in sys.argv[1:]:
    batches = read_segment(describe(name, format_of(name)), 0, ReadOptions(1 << 28, 1 << 21))
    assert sum(len(batch.rows) for batch in batches) == 4000
print(pyarrow.default_memory_pool().max_memory())
"""


def test_repeated_text_takes_memory_by_the_batch():
    repeated = pyarrow.DictionaryArray.from_arrays([0] * 4000, ["word " * 10_000])
    write({"a.parquet": parquet_of({"text": repeated}, store_schema=False), "a.arrow": arrow_of({"text": repeated})})
    write({"b.parquet": parquet_of({"text": repeated})})
    assert int(subprocess.check_output([sys.executable, "-c", MEASURE, "a.parquet", "b.parquet", "a.arrow"])) < 20e6


def test_a_batch_is_pickled_without_the_rest_of_its_table():
    write({"a.arrow": FILES["a.arrow"]})
    assert max(read("a.arrow").sizes) < 3 * 4096


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        ("ID,TEXT\n1,a", ["a"]),
        ("Text,text\nno,a", ["a"]),
        ("Text\ntext\nb", ["text", "b"]),
        ("Report,\nid,text\n1,a", ["a"]),
        ("Report, as of May\nExported by:;me\n\nid;Text;n\n1;a,b;2", ["a,b"]),
        ('"Sales, 2024",,\n,,\nid,n,text\n1,2,a', ["a"]),
        ("Text\n\nid,text\n1,a", ["a"]),
        ("Report\n\ntext\na", ["a"]),
    ],
)
def test_a_header_in_capitals_or_under_a_title(content, texts):
    write({"a.csv": content.encode()})
    found = read("a.csv")
    assert (found.texts, found.bad) == (texts, [])


@pytest.mark.parametrize("content", ["id,kind,body\nx,text,a\ny,code,b", ",kind\n0,text\n1,code", "body\na\ntext\nb"])
def test_a_cell_that_spells_the_key_is_no_header(content):
    write({"a.csv": content.encode()})
    found = read("a.csv")
    assert not found.texts and "row 2: missing key: no 'text'" in found.bad[0]


def test_rows_under_a_title_keep_their_numbers():
    write({"a.csv": b"Report\n\nID,TEXT\n1,a\n2\nID,TEXT\n"})
    assert [bad.split(", ", 1)[1].split(": ")[:2] for bad in read("a.csv").bad] == [
        ["row 5", "wrong number of fields"],
        ["row 6", "repeated header"],
    ]


@pytest.mark.parametrize("delimiter", ",;\t")
def test_rows_without_a_header(delimiter):
    rows = [["One, two; or three?", "a", "text"], ["Why\nnot", 'b "c"', "d"], ["What", "e,f", "g"]]
    with open("a.csv", "w", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows(rows)
    records = records_of(describe("a.csv", "csv"), ReadOptions(1 << 20, 16, rows_as_lists=True))
    assert [(record.line, record.value) for record in records] == list(enumerate(rows, 1))


@pytest.mark.parametrize("layout", ["{\n  ", "{", "\ufeff{\r\n"])
def test_indented_objects_are_records(layout):
    records = [{"meta": {"n": [1]}, "text": text} for text in TEXTS[:3]]
    indented = [json.dumps(record, indent=2) for record in records]
    one = layout + indented[0].removeprefix("{\n  ")
    write({"a.json": one.encode(), "b.gz": gzip.compress("\n".join(indented).encode())})
    assert read(["a.json", "b.gz"], batch_bytes=64).fields == [records[0], *records]


@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz", "a.md", "a.csv", "a.tar"])
def test_json_under_another_name_is_refused_with_both_ways_to_read_it(name):
    lines = b'{"text": "a"}\n{"text": "b"}\n'
    write({name: {".gz": gzip.compress(lines), "tar": tar_of({"a.txt": lines})}.get(name[-3:], lines)})
    with pytest.raises(UserError, match=f"{name}.* holds JSON.*input_format=jsonl.*input_format="):
        read(name)
    assert read(name, input_format="jsonl").texts == ["a", "b"]
    assert read(name, input_format="whole").texts == [lines.decode()]


def as_json(values):
    return pyarrow.array(map(json.dumps, values), pyarrow.json_())


@pytest.mark.parametrize("saved", [parquet_of, functools.partial(parquet_of, store_schema=False), arrow_of])
def test_json_columns_and_maps_give_their_values(saved):
    metas = [{"a": None, "b": [1, "x"]}, "a/b é"]
    turns = pyarrow.StructArray.from_arrays([as_json(metas), pyarrow.array([None, "f"])], ["arguments", "name"])
    columns = {
        "text": as_json(["a/b é", 'say "hi"']),
        "meta": as_json(metas),
        "turns": pyarrow.ListArray.from_arrays([0, 1, 2], turns),
        "tags": pyarrow.array([[("lang", "en")], []], pyarrow.map_(pyarrow.string(), pyarrow.string())),
    }
    name = "a.arrow" if saved is arrow_of else "a.parquet"
    write({name: saved(columns)})
    found = read(name)
    assert found.texts == ["a/b é", 'say "hi"']
    assert column(found.fields, "meta") == metas and column(found.fields, "tags.lang") == ["en", None]
    assert list(map(json.loads, read(name, record_keys=("turns", "tags")).texts)) == [
        {"turns": [{"arguments": metas[0]}], "tags": {"lang": "en"}},
        {"turns": [{"arguments": metas[1], "name": "f"}], "tags": {}},
    ]


@pytest.mark.slow
def test_json_columns_as_datasets_saves_them():
    import datasets

    rows = [{"text": "a/b é", "meta": {"x": 1, "y": None}}, {"text": "c", "meta": {"z": [{"k": "é"}]}}]
    features = datasets.Features({"text": datasets.Json(), "meta": datasets.Json()})
    saved = datasets.Dataset.from_list(rows, features)
    saved.to_parquet("a.parquet")
    saved.save_to_disk("b")
    assert list(map(dict, read(["a.parquet", "b"]).fields)) == rows * 2


def test_bad_rows_are_named_as_a_spreadsheet_numbers_them():
    write({"a.csv": b'id,text\n1,"two\nlines"\n2,a,b\n\n3,\xe9\nid,text\n4\n5,fine'})
    found = read("a.csv", batch_bytes=30)
    assert found.texts == ["two\nlines", "fine"]
    assert [bad.split(", ", 1)[1].split(": ")[:2] for bad in found.bad] == [
        ["row 3", "wrong number of fields"],
        ["row 5", "invalid UTF-8"],
        ["row 6", "repeated header"],
        ["row 7", "wrong number of fields"],
    ]


def some_cuts(whole):
    return [len(whole) - 8, *random.Random(0).sample(range(1, len(whole) - 8), 8)]


@pytest.mark.parametrize("name", ["a.arrow", "a.feather"])
def test_a_cut_table_is_refused(name):
    whole = FILES[name]
    for size in some_cuts(whole):
        write({name: whole[:size]})
        with pytest.raises(UserError, match="truncated"):
            read(name)


@pytest.mark.parametrize("name", ["a.wet", "a.warc.wet.gz"])
@pytest.mark.parametrize("texts", [["one", "two\r\n\r\nlines\n", ""], TEXTS], ids=["small", "past the buffers"])
def test_wet_that_is_cut_anywhere_inside_a_record_is_refused(name, texts):
    is_gzip = name.endswith(".gz")
    whole = wet_of(texts, gzip=is_gzip)
    records = ArchiveIterator(io.BytesIO(whole))
    starts = [records.get_record_offset() for _ in records]
    # A cut between records leaves a valid file. So does one in the blank line that parts them.
    slack = 0 if is_gzip else 2
    kept_at = {end - less: kept for kept, end in enumerate([*starts[1:], len(whole)]) for less in range(slack + 1)}
    near_ends = {end + step for end in kept_at for step in range(-12, 6)}
    many_cuts = [size for size in range(1, len(whole)) if size in near_ends or size % 7 == 0]
    for size in some_cuts(whole) if texts is TEXTS else many_cuts:
        write({name: whole[:size]})
        if size in kept_at:
            assert read(name).texts == texts[: kept_at[size]]
        else:
            with pytest.raises(UserError, match="truncated"):
                read(name)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.warc.gz", wet_of(["HTTP/1.1 200 OK\r\n\r\n<html>"], record_type="response"), "response.*Extract"),
        ("crawl.gz", wet_of(["a"]), r"WARC or WET.*\.wet"),
        ("a.parquet.gz", gzip.compress(parquet_of(COLUMNS)), "gzip data: unpack it"),
        ("a.arrow.gz", gzip.compress(arrow_of(COLUMNS)), "gzip data: unpack it"),
        ("a.jsonl.gz", gzip.compress(gzip.compress(b'"a"')), "once unpacked, is gzip data: unpack it"),
        ("a.jsonl.gz", zstandard.compress(b'"a"'), r"zstd data: end its name with \.zst"),
        ("a.txt", FILES["a.arrow"], "is Arrow"),
        ("a.parquet", FILES["a.arrow"], "is Arrow"),
        ("joined.arrow", FILES["a.arrow"] * 2, "end marker"),
        ("a.parquet", b"<!DOCTYPE html><title>Log in</title>", "HTML"),
        ("a.xml.gz", gzip.compress(b'<?xml version="1.0"?>\n<a>b</a>\n'), "XML"),
        ("a.gz", gzip.compress(json.dumps({"text": "a"}, indent=2).encode()[:-1]), "indented object.*broken JSON"),
        ("a.gz", gzip.compress(random.Random(0).randbytes(5000)), "binary"),
        ("a.txt", b"%PDF-1.7\n", "PDF"),
        ("a.xlsx", b"PK\3\4" + bytes(26) + b"[Content_Types].xml", "office"),
        ("a.dat", b'text\n"a, b"\nc\n"d, e"\n', "does not start as JSON"),
        ("a.csv", CSV.decode().encode("utf-16"), "UTF-16"),
        ("a.csv", b'id,text\n1,a\n2,"cut', "after line 2"),
        ("a.tsv", b'id\ttext\n1\t"Yes," he said\n', "quotes are plain text"),
        ("a.csv", b"text,text\na,b\n", "two columns"),
        ("a.csv", b"```csv\ntext\na\n```\n", "code fence"),
        ("a.json", b'[{"text": "a"},\n]', "no comma before|trailing comma"),
        ("a.json", b'{\n  // note\n  "text": "a"}', "no comments"),
    ],
)
def test_what_is_not_understood_is_refused_though_bad_records_are_skipped(name, content, cause):
    write({name: content})
    with pytest.raises(UserError, match=f"{name}.*{cause}"):
        read(name)


def test_dialogue_in_a_bare_gz_is_lines():
    text = '"Yes."\n\n' * 40 + "Then he left.\n"
    write({"a.gz": gzip.compress(text.encode())})
    assert read("a.gz").texts == text.splitlines(keepends=True)


def test_a_hard_link_in_a_tar_is_a_bad_record():
    write({"a.tar": tar_of({"a.txt": b"a", "b.txt": "a.txt", "c.txt": b"c"})})
    found = read("a.tar")
    assert found.texts == ["a", "c"] and "member b.txt: hard link" in found.bad[0]
