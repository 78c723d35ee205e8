"""A step's view of whole records: reading a column, adding one, and writing the records out again."""

import datetime
import decimal
import json
import random

import numpy as np
import pyarrow
import pytest
from reading.helpers import arrow_of, batches_of, parquet_of, write

from lmprep_common import UserError
from lmprep_common.reading.whole_records import arrow_table, json_lines


def docs_of(name, content, key="text", as_utf8=True):
    write({name: content})
    (parsed,) = batches_of(name, key, batch_bytes=1 << 20)
    return parsed.select(key, as_utf8)


def jsonl_of(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


@pytest.mark.parametrize("text", ["short", "long " * 400])
@pytest.mark.parametrize("as_utf8", [False, True])
def test_a_column_is_what_the_records_hold(text, as_utf8):
    generator = random.Random(0)
    shapes = [
        ({}, None),
        ({"meta": None}, None),
        ({"meta": "a"}, None),
        ({"meta": {"score": 0}}, 0),
        ({"meta": {"score": [1.5, "é"], "other": 1}}, [1.5, "é"]),
        ({"meta": {"score": 1}, "meta.score": 2}, 2),
    ]
    chosen = generator.choices(shapes, k=60)
    docs = docs_of("a.jsonl", jsonl_of({"text": text} | fields for fields, _ in chosen), as_utf8=as_utf8)
    docs = docs.drop(np.arange(60) % 3 == 0, "a third")
    kept = [shape for number, shape in enumerate(chosen) if number % 3]
    assert docs.column("meta.score") == [value for _, value in kept]
    assert docs.column("meta") == [fields.get("meta") for fields, _ in kept]
    assert docs.column("meta.scor") == docs.column('odd "name"') == [None] * 40
    assert docs.columns_found == {"meta.score": True, "meta": True, "meta.scor": False, 'odd "name"': False}
    assert {"text", "meta.score", "meta.other"} <= set(docs.field_names("meta.scor"))


def test_a_column_of_jsonl_needs_no_whole_records():
    docs = docs_of("a.jsonl", jsonl_of({"text": "a", "meta": {"n": n}} for n in range(50)))
    assert docs.column("meta.n") == list(range(50))
    assert "_records" not in vars(docs.records)


def test_only_csv_has_no_types():
    docs = docs_of("a.csv", b"n,text\n1,a")
    assert docs.fields_are_text and docs.column("n") == ["1"]
    docs = docs_of("a.parquet", parquet_of({"n": [1], "text": ["a"]}))
    assert not docs.fields_are_text and docs.column("n") == [1] and docs.column("m.n") == [None]


def test_later_steps_see_an_added_column():
    before = docs_of("a.jsonl", jsonl_of({"text": text, "score": 0} for text in "abc"))
    docs = before.drop([True, False, False], "first").set_column("score", np.array([0.5, 2]))
    docs = docs.drop([True, False], "second")
    assert docs.column("score") == [2] and dict(docs.fields[0]) == {"text": "c", "score": 2}
    assert before.column("score") == [0, 0, 0]
    for wrong in [1, 2], 1, "a":
        with pytest.raises(UserError, match="set_column"):
            docs.set_column("score", wrong)


@pytest.mark.parametrize("as_utf8", [False, True])
def test_jsonl_keeps_the_spelling_of_all_that_is_not_changed(as_utf8):
    line = b'{"id": 123456789012345678901234567890,  "doc": {"body": "\\u00e9", "x": 1.10}}'
    docs = docs_of("a.jsonl", b"\n".join([line] * 40), "doc.body", as_utf8).drop(np.arange(40) > 1, "late")
    assert json_lines(docs) == [line + b"\n"] * 2
    docs.texts[1] = "new\n"
    edited = b'{"id":123456789012345678901234567890,"doc":{"body":"new\\n","x":1.10}}\n'
    assert json_lines(docs) == [line + b"\n", edited]
    docs.set_column("score", [np.float32(0.5), None])
    assert list(map(json.loads, json_lines(docs))) == [
        json.loads(line) | {"score": 0.5},
        json.loads(edited) | {"score": None},
    ]


def test_untidy_jsonl_comes_out_as_valid_records():
    lines = b'\xef\xbb\xbf{"text": "a"}\r\n\n "bare" \n{\n\xef\xbb\xbf{"text": "b"}\n{"text": "\\ud800", "n": 1}'
    expected = [{"text": "a"}, {"text": "bare"}, {"text": "b"}, {"text": "\ufffd", "n": 1}]
    docs = docs_of("a.jsonl", lines)
    assert [json.loads(line.decode()) for line in json_lines(docs)] == expected
    assert arrow_table(docs).to_pylist() == [{"n": None} | record for record in expected]


def test_plain_text_becomes_a_record():
    assert json_lines(docs_of("a.txt", "é".encode())) == ['{"text":"é"}\n'.encode()]


@pytest.mark.parametrize(("name", "saved"), [("a.parquet", parquet_of), ("a.arrow", arrow_of)])
@pytest.mark.parametrize("key", ["text", "doc.body", "json.body"])
def test_a_table_keeps_its_types(name, saved, key):
    day = datetime.datetime(2024, 5, 6)

    def table_of(numbers, texts):
        def at(path):
            return texts if path == key else ["same"] * len(texts)

        return pyarrow.table(
            {
                "id": pyarrow.array(numbers, pyarrow.int8()),
                "text": pyarrow.array(at("text"), pyarrow.large_string()),
                "doc": [{"body": text, "price": decimal.Decimal("1.5")} for text in at("doc.body")],
                "json": pyarrow.array([f'{{"body":"{text}"}}' for text in at("json.body")], pyarrow.json_()),
                "day": [day] * len(texts),
                "raw": [b"\xff"] * len(texts),
            }
        )

    docs = docs_of(name, saved(table_of([0, 1, 2], ["a", "b", "c"])), key).drop([False, True, False], "middle")
    assert arrow_table(docs) == table_of([0, 2], ["a", "c"])
    docs.texts = ["a", "new"]
    docs.set_column("score", [1.5, 2.5])
    assert arrow_table(docs) == table_of([0, 2], ["a", "new"]).append_column("score", [[1.5, 2.5]])
    record = json.loads(json_lines(docs)[1])
    assert (record["day"], record["raw"], record["doc"]["price"]) == ("2024-05-06T00:00:00", "/w==", 1.5)
    assert (record["id"], record["score"]) == (2, 2.5) and json.dumps(record).count('"new"') == 1


def test_a_field_of_mixed_types_becomes_a_json_column():
    table = arrow_table(docs_of("a.jsonl", jsonl_of([{"text": "a", "id": 1}, {"text": "b", "id": "x"}, {"text": "c"}])))
    assert table["id"].type == pyarrow.json_() and table["id"].to_pylist() == ["1", '"x"', None]


@pytest.mark.parametrize("values", [[10**29 + 1, 10**29 + 2], [1.5, True], [{"a": [1.5]}, {"a": [True]}], [1e30, 1.5]])
def test_no_value_changes_on_the_way_to_a_table(values):
    column = arrow_table(docs_of("a.jsonl", jsonl_of({"text": "a", "x": value} for value in values)))["x"]
    stored = list(map(json.loads, column.to_pylist())) if column.type == pyarrow.json_() else column.to_pylist()
    assert repr(stored) == repr(values)
