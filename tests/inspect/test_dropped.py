"""The texts of dropped documents, the copies that were kept, and the way back through a filter's output."""

import json
import os
import random
import re
import shutil
from pathlib import Path

import pytest

import lmprep_common.api as lm
from support import TINY, made_up_texts, run, write_jsonl


def json_lines(*keys):
    return [json.loads(line) for line in run("inspect_tokens", *keys, "json=true").splitlines()]


def test_texts_come_back_by_reason_also_from_moved_files_but_never_from_changed_ones():
    texts = ["short \x1b[2J", "1 2 3 4 5 6", "a text that is kept", "tiny"]
    write_jsonl("raw/web/part.jsonl", texts)
    write_jsonl("raw/code/part.jsonl", ["x", *texts[2:]])
    run("filter_example", "input=raw", TINY, "min_words=3", "workers=0", "output_dir=out")
    short = ["input=out", "action=dropped", "reason=too few words"]
    assert [record["text"] for record in json_lines(*short)] == ["x", "tiny", texts[0], "tiny"]
    printed = run("inspect_tokens", "input=out", "action=dropped")
    assert "line 1: too few words\n│ short \\x1b[2J\n" in printed and "line 2: too few letters\n│ 1 2 3" in printed
    assert "reasons are: too few letters, too few words" in run("inspect_tokens", *short[:2], "reason=x", fails=True)

    shutil.copytree("raw", "elsewhere/corpus", copy_function=shutil.copy)
    shutil.rmtree("raw")
    assert [record["text"] for record in json_lines(*short)] == [None, None, None, None]
    assert "give source_dir=FOLDER" in run("inspect_tokens", "input=out", "action=verify")
    printed = run("inspect_tokens", "input=out", "action=verify", "source_dir=elsewhere")
    assert "the text of 2 sources" in printed and "tokenized again" in printed and "not checked" not in printed

    changed = write_jsonl("elsewhere/corpus/code/part.jsonl", ["y", *texts[2:]])
    assert [record["text"] for record in json_lines(*short, "source_dir=elsewhere")] == [None, None, texts[0], "tiny"]
    printed = run("inspect_tokens", "input=out", "action=verify", "source_dir=elsewhere", fails=True)
    assert f"{changed.absolute()} has changed" in printed
    assert "cannot be made anew" in printed and "rm " not in printed


def test_a_copy_names_the_document_that_was_kept_and_the_report_shows_pairs_and_clusters():
    generator = random.Random(0)
    words = ["".join(generator.choices("abcdefghijklmnop", k=6)) for _ in range(900)]
    pages = [" ".join(words[start : start + 300]) for start in (0, 300, 600)]
    texts = [*pages, pages[0], pages[1] + " one", pages[1] + " two", pages[2] + " three"]
    path = write_jsonl("in.jsonl", texts).absolute()
    run("prepare_megatron", "input=in.jsonl", TINY, "workers=0", "output_dir=tokens")
    run("export_tokens", "input=tokens", "format=npy", "dedup=true", "near_dedup=0.8", "workers=0", "output_dir=out")
    records = sorted(json_lines("input=out", "action=dropped"), key=lambda record: record["line"])
    assert [(record["line"], record["reason"], record["kept"]["line"]) for record in records] == [
        (4, "duplicate", 1),
        (5, "near duplicate", 2),
        (6, "near duplicate", 2),
        (7, "near duplicate", 3),
    ]
    assert [record["text"] for record in records] == texts[3:]
    assert records[0]["similarity"] == 1 and all(0.98 < record["similarity"] < 1 for record in records[1:])
    printed = run("inspect_tokens", "input=out", "action=dropped")
    assert f"line 4: duplicate: kept {path}, line 1\n" in printed
    assert f"line 7: near duplicate: kept {path}, line 3 (similarity " in printed

    run("report_tokens", "input=out")
    page = Path("report.html").read_text()
    clusters = re.search('<table id="clusters">.*?</table>', page, re.S)[0]
    assert re.findall(r'data-value="\d+">(\d+)<', clusters) == ["2", "1", "1", "3", "1", "2"]
    assert f'Dropped: {path}, line 7</small><pre dir="auto">[...] {pages[2][-300:]} three<' in page
    assert f'Kept: {path}, line 3</small><pre dir="auto">[...] {pages[2][-300:]}<' in page


@pytest.mark.parametrize("format", ["jsonl", pytest.param("parquet", marks=pytest.mark.slow)])
def test_every_action_passes_through_a_filters_output(format):
    places = {}
    for name, seed in [("a", 1), ("b", 2)]:
        texts = made_up_texts(60, seed, most_words=8)
        path = write_jsonl(f"raw/{name}.jsonl", [{"text": text, "score": n % 3} for n, text in enumerate(texts)])
        places |= {text: (str(path.absolute()), line) for line, text in enumerate(texts, 1)}
    kept = [text for text, (_, line) in places.items() if line % 3 != 1]
    sizes = ["batch_bytes=1024", "bytes_per_file=300", "workers=0"]
    run("filter_documents", "input=raw", "where_min.score=1", f"format={format}", *sizes, "output_dir=kept")
    assert len(os.listdir("kept/data")) > 2
    run("filter_example", "input=kept", TINY, "min_words=6", "workers=0", "output_dir=tokens")

    records = json_lines("input=tokens", "action=dropped")
    assert len([record for record in records if record["output"].endswith("kept")]) == 40
    later = [record for record in records if "raw_file" in record]
    assert {record["text"] for record in later} >= {text for text in kept if len(text.split()) < 6}
    assert all(places[record["text"]] == (record["raw_file"], record["raw_line"]) for record in later)
    for passage in json_lines("input=tokens", "action=show", "count=20"):
        file, line = places[passage["parts"][0]["text"].removesuffix("<|endoftext|>")]
        assert passage["origin"].endswith(f", from {file}, line {line}")

    passages = json_lines("input=kept", "document=[0,41,79]")
    assert [passage["parts"][0]["text"] for passage in passages] == [kept[0], kept[41], kept[79]]
    assert "not checked" not in run("inspect_tokens", "input=[kept,tokens]", "action=verify", "workers=0")
    assert "holds records, not tokens" in run("inspect_tokens", "input=kept", "token=3", fails=True)
    with pytest.raises(lm.UserError, match="holds records"):
        lm.open("kept").text(0)
    assert "documents  80\n" in run("inspect_tokens", "input=kept")
    assert [row["tokens"] for row in json.loads(run("inspect_tokens", "input=kept", "action=status", "json=true"))] == [
        None
    ]
    run("filter_documents", "input=raw", "where_min.score=1", "compression=none", "workers=0", "output_dir=plain")
    assert "80 records" in run("inspect_tokens", "input=kept", "action=compare", "other=plain")

    run(
        "filter_documents",
        "input=raw",
        "where_min.score=2",
        f"format={format}",
        *sizes,
        "output_dir=kept",
        "overwrite=true",
    )
    assert not any("raw_file" in record for record in json_lines("input=tokens", "action=dropped"))
