"""The keys where, where_min and where_max."""

import csv
import datetime
import random
import re
from collections import Counter
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from steps.jobs import Settings, counts_of, job_with, run_here, tiny_documents, written

import lmprep_common.api as lm
from lmprep_common.reading.segments import read_segment
from lmprep_common.storage.manifest import Counts
from support import TINY, TINY_EOS, TINY_FILE, documents_in, made_up_texts, run, write_jsonl


def scored_records(count):
    generator = random.Random(0)
    records = []
    for text in made_up_texts(count, most_words=5):
        meta = {"language": generator.choice(["en", "de", "no", None]), "score": generator.choice([1, 2, 2.5, 4, 10])}
        records.append({"text": text, "meta": meta})
    return records


def save(records, name):
    if name.endswith(".jsonl"):
        write_jsonl(name, records)
    elif name.endswith(".parquet"):
        pq.write_table(pa.Table.from_pylist(records), name, row_group_size=70)
    else:
        with open(name, "w", newline="", encoding="utf-8") as file:
            table = csv.writer(file)
            table.writerow(["text", "meta.language", "meta.score"])
            table.writerows([record["text"], *record["meta"].values()] for record in records)
    return name


def kept_of(values, **keys):
    """The values of the field `x` whose records a job keeps. They are a list, or a column for Parquet."""
    texts = [str(number) for number in range(len(values))]
    if isinstance(values, list):
        name = write_jsonl("in.jsonl", [{"text": text, "x": value} for text, value in zip(texts, values, strict=True)])
    else:
        name = "in.parquet"
        pq.write_table(pa.table({"text": texts, "x": values}), name)
    # One batch goes through the job's steps, which is many times quicker than running it.
    settings = Settings(input=str(name), output_dir="out", tokenizer=lm.TokenizerSettings(path=str(TINY_FILE)))
    for key, value in keys.items():
        group, _, path = key.partition(".")
        getattr(settings, group)[path] = value
    pipeline = job_with()(settings).pipeline
    (batch,) = read_segment(pipeline.inputs[0], 0, pipeline.options)
    return [line - 1 for line in pipeline.encode(batch, np.dtype("<u2")).keys[0].rows.lines.tolist()]


@pytest.mark.parametrize("name", ["in.jsonl", "in.parquet", "in.csv"])
def test_each_condition_is_its_own_reason_in_every_format(name):
    records = scored_records(300)
    fates = []
    for record in records:
        language, score = record["meta"].values()
        if language is None:
            fates.append("no meta.language")
        elif language == "de":
            fates.append("where.meta.language")
        elif score < 2:
            fates.append("where_min.meta.score")
        elif score > 4:
            fates.append("where_max.meta.score")
        else:
            fates.append(None)
    keys = {"where.meta.language": ["en", "no"], "where_min.meta.score": 2, "where_max.meta.score": 4}
    run_here(job_with(), save(records, name), batch_bytes=4096, **keys)
    assert written() == tiny_documents(record["text"] for record, fate in zip(records, fates, strict=True) if not fate)
    assert counts_of()["dropped"] == Counter(filter(None, fates))


def test_a_csv_cell_is_a_null_among_numbers_and_a_text_among_texts():
    Path("in.csv").write_text("text,country,score\na,NA,3\nb,NA,NA\nc,NO,1e1\nd,NA,\n")
    run_here(job_with(), "in.csv", **{"where.country": "NA", "where_min.score": 2})
    assert written() == tiny_documents(["a"])
    assert counts_of()["dropped"] == {"no score": 2, "where.country": 1}


def test_the_manuals_sweep_needs_no_plus():
    records = scored_records(100)
    write_jsonl("in.jsonl", records)
    run("prepare_megatron", "input=in.jsonl", TINY, "where.meta.language=[en,de]", "where_min.meta.score=2,4", "-m")
    found = sorted((written(folder) for folder in Path("outputs/prepare_megatron").glob("*score*")), key=len)
    wanted = [record for record in records if record["meta"]["language"] in ("en", "de")]
    assert found == [tiny_documents(r["text"] for r in wanted if r["meta"]["score"] >= least) for least in (4, 2)]


@pytest.mark.parametrize(("script", "format"), [("preprocess_pile", "hdf5"), ("pre_tokenize_data", "npy")])
def test_the_other_scripts_filter_too(script, format):
    write_jsonl("in.jsonl", [{"text": "one", "kind": "a"}, {"text": "two", "kind": "b"}])
    run(script, "input=in.jsonl", TINY, "where.kind=b", "output_dir=out")
    assert documents_in("out", format, eos=TINY_EOS) == tiny_documents(["two"])
    assert "where.kind" in run(script, "input=in.jsonl", TINY, "where.kind=a", "output_dir=out", fails=True)


@pytest.mark.parametrize(
    ("values", "keys", "kept"),
    [
        ([True, False, None], {"where.x": False}, [1]),
        ([2, 2.0, 3], {"where.x": 2}, [0, 1]),
        ([2**63 + 1, 2**63], {"where.x": 2**63 + 1}, [0]),
        ([["a", "b"], [], ["c"]], {"where.x": "b"}, [0]),
        (["len(x)", "1"], {"where.x": "len(x)"}, [0]),
        ([0, -1, float("nan")], {"where_min.x": 0}, [0]),
        (["2023-12-31T23:59:00Z", "2024-01-01", ""], {"where_max.x": "2023-12-31"}, [0]),
        (pa.array([0.7, 0.69], pa.float32()), {"where_min.x": 0.7}, [0]),
        (pa.array([Decimal("1.5"), Decimal("1.4")]), {"where_min.x": 1.5}, [0]),
        (pa.array([datetime.datetime(2020, 5, 1, 9), datetime.datetime(2019, 1, 1)]), {"where_min.x": "2020-05"}, [0]),
    ],
)
def test_values_compare_as_a_person_would_expect(values, keys, kept):
    assert kept_of(values, **keys) == kept


@pytest.mark.parametrize(
    ("values", "keys", "message"),
    [
        ([5, "high", "low"], {"where_min.x": 2}, "line 2: .*where_min.x=2 cannot be compared with 'high', 'low'"),
        (["10"], {"where_min.x": 2}, "cannot be compared with '10'"),
        ([1, 2], {"where.x": "en"}, "cannot be compared with 1, 2"),
        ([1], {"where.x": True}, "cannot be compared with 1"),
        ([{"y": 1}], {"where.x": 1}, r"as in where\.x\.y"),
        ([1], {"where_min.x": "high"}, "needs one number"),
        ([1], {"where_min.x": [1, 2]}, "where_min.x=2,3,4 -m"),
    ],
)
def test_what_cannot_be_compared_stops_the_job(values, keys, message):
    with pytest.raises(lm.UserError, match=message):
        kept_of(values, **keys)


def test_a_field_that_no_record_has_is_named_even_if_another_condition_drops_them_all():
    write_jsonl("in.jsonl", [{"text": "one", "x": 1}])
    with pytest.raises(lm.UserError, match=r"No record has the field 'y'\. The fields are: text, x"):
        run_here(job_with(), **{"where.x": 5, "where_min.y": 1})
    assert not list(Path().glob("out/*.bin"))


def test_the_way_to_ask_for_digits_as_text_works():
    write_jsonl("in.jsonl", [{"text": "one", "year": "2020"}, {"text": "two", "year": "2021"}])
    printed = run("prepare_megatron", "input=in.jsonl", TINY, "where.year=2021", fails=True)
    quoted = re.search(r'as in "(.*?)"\.', printed)[1]
    run("prepare_megatron", "input=in.jsonl", TINY, quoted, "output_dir=out")
    assert written() == tiny_documents(["two"])


def test_a_script_without_the_step_does_not_ignore_the_keys():
    write_jsonl("in.jsonl", [{"text": "one", "x": 1}])

    def build_job(settings):
        return lm.job(lm.read(settings), [lm.encode(lm.tokenizer(settings))], lm.Megatron())

    with pytest.raises(lm.UserError, match=r"where\.x=2 would do nothing"):
        run_here(build_job, **{"where.x": 2})


def test_parquet_schemas_refuse_a_misspelt_field_before_any_record_is_read():
    def never(docs):
        raise AssertionError

    Path("in").mkdir()
    save([{"text": "One.", "meta": {"language": "en"}}], "in/a.parquet")
    save([{"text": "Two.", "meta": {"score": 1}}], "in/b.parquet")
    message = r"^No record has the field 'meta\.scor'\. The fields are: text, meta\.language, meta\.score"
    for dry_run in True, False:
        with pytest.raises(lm.UserError, match=message):
            run_here(job_with(never), "in", dry_run=dry_run, **{"where.meta.scor": 1})
    run_here(job_with(), "in", **{"where.meta.score": 1})  # which only the last file has
    assert written() == tiny_documents(["Two."])


def test_a_field_that_only_late_records_have_is_warned_of_but_not_refused(caplog):
    settings = Settings(input="in.jsonl", output_dir="out", where={"late": 1, "x": 1})
    step = lm.where(settings)
    for _ in range(2):
        step.check_counts(Counts(read=20_000, dropped={"no late": 20_000}), 0.1)
    assert caplog.text.count("misspelt") == 1 and "field late" in caplog.text
