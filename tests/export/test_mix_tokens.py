"""Mixes, end to end. Shares are counted from the token files."""

import json
import logging
import re
import shutil
from collections import Counter
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import zstandard

import lmprep_common.api as lm
from lmprep_common.scripts import export_tokens, mix_tokens, prepare_megatron
from support import (
    EOS,
    ROOT,
    data_of,
    documents_in,
    ids_of,
    made_up_texts,
    manifest_of,
    run,
    split_after,
    write_jsonl,
)

ITEM = 'Natalia didn\'t sell "clips" to 48 of her friends in April, and then she sold half as many in May.'
REBUILD_KEYS = "settings", "script", "tracked", "arguments", "versions", "tokenizer", "recipes", "inputs", "outputs"
TEXTS = {"books": made_up_texts(60, 1, 400), "code": made_up_texts(200, 2), "web": made_up_texts(1500, 3)}
TEXTS["web"] += TEXTS["code"][:20]


def job(script, **keys):
    if script is not prepare_megatron:
        keys.setdefault("uneven_decontamination", True)  # of the sources below, only web is checked
    return lm.run(script.Settings, script.build_job, workers=0, **keys)


def encoded(texts):
    return [(*ids_of(text), EOS) for text in texts]


def read(folder, format="megatron", side="train"):
    return list(map(tuple, documents_in(folder, format, side)))


@pytest.fixture(scope="module")
def tokens(tmp_path_factory):
    """An output for each of TEXTS. Only web is decontaminated, and loses one document."""
    folder = tmp_path_factory.mktemp("sources")
    items = write_jsonl(folder / "items.jsonl", [ITEM])
    for name, texts in TEXTS.items():
        source = write_jsonl(folder / f"{name}.jsonl", texts + [ITEM] * (name == "web"))
        job(
            prepare_megatron,
            input=source,
            output_dir=folder / "tokens" / name,
            decontaminate=items if name == "web" else None,
        )
    return folder / "tokens"


def sources(tokens, epochs=9, **weights):
    return {name: {"input": tokens / name, "weight": weight, "max_epochs": epochs} for name, weight in weights.items()}


@pytest.mark.parametrize(("fraction", "advice"), [(1e-9, "val. Raise val_fraction"), (1 - 1e-9, "train. Lower")])
def test_an_empty_side_is_refused_with_advice_that_works(tokens, fraction, advice):
    keys = {"input": tokens / "web", "format": "megatron", "output_dir": "out"}
    with pytest.raises(lm.UserError, match=f"falls to {advice}"):
        job(export_tokens, val_fraction=fraction, **keys)
    job(export_tokens, val_fraction=0.1, **keys)
    assert read("out", side="val")


@pytest.mark.slow
def test_a_study_of_real_text(real_data):
    Path("mixed.jsonl.zst").symlink_to(real_data / "mixed.jsonl.zst")
    with zstandard.open("mixed.jsonl.zst") as file:
        records = list(map(json.loads, file.read().splitlines()))
    (_, web), (line, other), *_ = ((n, r["text"]) for n, r in enumerate(records, 1) if "web" in r["meta"]["source"])
    write_jsonl("evals/test.jsonl", [{"question": web[100:400].upper()}])
    weights = {"openwebtext": 60, "python-code": "30,10", "gutenberg": 10}
    keys = ["total_tokens=4e6", "output_dir=mixes/code-${sources.python-code.weight}"]
    for kind, weight in weights.items():
        only = [f"where.meta.source={kind}", "decontaminate=evals", "special_tokens=text"]
        run("prepare_megatron", "input=mixed.jsonl.zst", *only, f"output_dir=tokens/{kind}")
        source = f"sources.{kind}"
        keys += [f"{source}.input=tokens/{kind}", f"{source}.weight={weight}", f"{source}.max_epochs=9"]
    run("mix_tokens", *keys, "dedup=true", "-m")

    kinds = {ids: kind for kind in ("openwebtext", "python-code", "gutenberg") for ids in read(f"tokens/{kind}")}
    kept = Counter(kind for kind, _ in {(r["meta"]["source"], r["text"]) for r in records if r["text"] != web})
    assert Counter(kinds.values()) == {kind: kept[kind] for kind in ("openwebtext", "python-code", "gutenberg")}
    for code in (30, 10):
        mixed, got = read(next(Path("mixes").glob(f"code-{code}*"))), Counter()
        for ids in mixed:
            got[kinds[ids]] += len(ids)
        for kind, weight in {"openwebtext": 60, "python-code": code, "gutenberg": 10}.items():
            assert got[kind] == pytest.approx(4e6 * weight / (70 + code), rel=0.001)
    (folder,) = Path("mixes").glob("code-10*")
    run("inspect_tokens", f"input={folder}", "action=verify")
    (second,) = encoded([other])
    places = [number for number, ids in enumerate(mixed) if ids == second]
    shown = run("inspect_tokens", f"input={folder}", "action=show", f"document={places}".replace(" ", ""))
    assert shown.count(f"mixed.jsonl.zst, line {line}") == len(places) >= 2


@pytest.mark.parametrize("format", ["megatron", pytest.param("nanogpt", marks=pytest.mark.slow)])
def test_shares_repeats_validation_and_dedup(tokens, format):
    keys = {"total_tokens": 100_000, "val_fraction": 0.1, "dedup": True, "format": format}
    job(mix_tokens, sources=sources(tokens, web=50, code=40, books=10), output_dir="mix", **keys)
    job(export_tokens, input=tokens / "*", output_dir="plain", format="megatron", val_fraction=0.1, dedup=True)
    train, val = read("mix", format), read("mix", format, "val")
    assert sorted(val) == sorted(read("plain", side="val"))

    times, manifest = Counter(train), manifest_of("mix")
    own = {name: set(encoded(texts)) - set(val) for name, texts in TEXTS.items()}
    own["web"] -= own["code"]
    assert times.keys() <= set().union(*own.values())
    for share, (name, asked) in zip(
        manifest["mix"], {"books": 10_000, "code": 40_000, "web": 50_000}.items(), strict=True
    ):
        available, got = sum(map(len, own[name])), sum(len(ids) * times[ids] for ids in own[name])
        assert got == pytest.approx(asked, rel=0.001)
        assert {times[ids] for ids in own[name]} == {asked // available, asked // available + 1}
        assert [share[key] for key in ("name", "available", "asked", "got")] == [name, available, asked, got]
        assert (share["share"], share["epochs"]) == (got / sum(map(len, train)), got / available)
    assert sum(a == b for a, b in pairwise(train)) < 20
    assert (
        0.4 < sum(ids in own["code"] for ids in train[::-1][: len(train) // 2]) / sum(map(times.get, own["code"])) < 0.6
    )
    counts = [stream["counts"] for stream in manifest["streams"]]
    assert sum(each["read"] for each in counts) == sum(map(len, TEXTS.values()))
    assert (counts[0]["written"], counts[0]["repeated"]) == (len(train), len(train) - len(times))
    assert all(each["read"] + each["repeated"] == each["written"] + sum(each["dropped"].values()) for each in counts)


@pytest.mark.slow
def test_a_packed_mix_has_the_same_documents_and_lists_the_rest(tokens):
    keys = {"sources": sources(tokens, code=1, web=1), "total_tokens": 60_000}
    job(mix_tokens, output_dir="plain", **keys)
    job(mix_tokens, output_dir="packed", format="parquet", pack=512, **keys)
    rows = [ids for file in Path("packed").rglob("*.parquet") for ids in pq.read_table(file)["input_ids"].to_pylist()]
    assert sorted(tuple(ids) for row in rows for ids in split_after(row)) == sorted(read("plain"))
    run("inspect_tokens", "input=packed", "action=verify")
    times, left_out = Counter(read("plain")), np.load("plain/corpus.dropped.table")["line"].tolist()
    unused = {line for line, ids in enumerate(encoded(TEXTS["web"][:1500]), 1) if not times[ids]}
    assert {line for line in left_out if line <= 1500} == unused != set()


def test_without_a_shuffle_the_passes_follow_each_other(tokens):
    job(mix_tokens, sources=sources(tokens, 3, code=1), shuffle=False, output_dir="mix")
    assert read("mix") == encoded(TEXTS["code"]) * 3


@pytest.mark.slow
def test_the_same_mix_from_ranks_from_a_file_and_from_moved_sources(tokens):
    shutil.copytree(tokens, "data/tokens", copy_function=shutil.copy)
    shutil.copytree(ROOT / "conf" / "experiment", "my/experiment")
    Path("my/experiment/web_code_books.yaml").rename("my/experiment/mine.yaml")
    keys = (
        "experiment=mine",
        "total_tokens=5e4",
        "val_fraction=0.1",
        "uneven_decontamination=true",
        "--config-dir",
        "my",
    )
    for rank in (1, 0):
        run("mix_tokens", "output_dir=ranks", "world_size=2", f"rank={rank}", *keys)
    given = sources(tokens, 1, web=60) | sources(tokens, 2, books=10) | sources(tokens, 4, code=30)
    same = {"total_tokens": 50_000, "val_fraction": 0.1, "dedup": True}
    job(mix_tokens, sources=given, output_dir="one", **same)
    assert data_of("one") == data_of("ranks")
    job(mix_tokens, sources=given, output_dir="ranks", **same)
    given["web"]["weight"] = 50
    with pytest.raises(lm.UserError, match=r"sources\.web\.weight was 60"):
        job(mix_tokens, sources=given, output_dir="ranks", **same)


def test_a_file_that_changes_source_is_another_job(tokens):
    def mix(first, second):
        given = {"a": {"input": first, "weight": 1}, "b": {"input": second, "weight": 1}}
        job(mix_tokens, sources=given, total_tokens=5000, output_dir="mix")

    books, code, web = (tokens / name for name in TEXTS)
    mix([books, code], web)
    with pytest.raises(lm.UserError, match=r"different job"):
        mix(books, [code, web])
    with pytest.raises(lm.UserError, match="is in 2 sources"):
        mix(books, [books, web])


def test_requests_that_cannot_be_met(tokens, caplog, capsys):
    code = sum(map(len, encoded(TEXTS["code"])))
    for total in (10**6, 4 * code + 8):  # far off, and just over
        with pytest.raises(lm.UserError, match=rf"(?s)code has {code:,} tokens.* total_tokens={4 * code}\."):
            job(mix_tokens, sources=sources(tokens, 1, web=3, code=1), total_tokens=total, output_dir="mix")
        assert not any(Path().glob("mix/*"))
    job(mix_tokens, sources=sources(tokens, 1, web=3, code=1, books=0), output_dir="mix", dry_run=True)
    printed = capsys.readouterr().out
    assert re.search(rf"code +{code:,} +{code:,} +{code:,} +25.00% +2[45].\d\d% +1.000", printed)
    assert f"--data-path 0.25 {tokens}/code/corpus_text_document 0.75 {tokens}/web/corpus_text_document" in printed
    assert "--split 100,0,0" in printed
    assert not any(Path().glob("mix/*"))
    job(mix_tokens, sources=sources(tokens, web=9999, books=1), total_tokens=50_000, output_dir="mix")
    assert re.search(r"warning: books gives \d+ tokens, not 5:", caplog.text)
    for given, message in [
        ({}, "Name the sources"),
        (sources(tokens, web=-1), "at least 0"),
        (sources(tokens, web=0), "Every weight"),
    ]:
        with pytest.raises(lm.UserError, match=message):
            job(mix_tokens, sources=given, output_dir="other")


def test_lineage_survives_a_chain(tokens, caplog):
    caplog.set_level(logging.INFO)
    job(export_tokens, input=tokens / "web", output_dir="first", format="npy", max_tokens=20_000)
    assert "warning" not in caplog.text
    job(mix_tokens, sources={"web": {"input": "first", "weight": 1}} | sources(tokens, code=1), output_dir="second")
    shutil.rmtree("first")
    caplog.clear()
    job(export_tokens, input="second", output_dir="third", format="hdf5", uneven_decontamination=False)
    assert "1 dropped: contaminated" in caplog.text
    code, web, first, second = manifest_of("third")["lineage"]
    for recorded, original in [(code, manifest_of(tokens / "code")), (web, manifest_of(tokens / "web"))]:
        assert all(recorded[key] == original[key] for key in REBUILD_KEYS)
    assert "decontaminate=items.jsonl" in web["tracked"]
    assert web["counts"]["text"]["dropped"] == {"contaminated": 1}
    assert [bool(each["decontaminated"]) for each in (code, web, first, second)] == [False, True, False, False]
    assert first["settings"]["max_tokens"] == 20_000 and [share["name"] for share in second["mix"]] == ["code", "web"]


@pytest.mark.parametrize("format", ["megatron", pytest.param("llmc", marks=pytest.mark.slow)])
def test_validation_by_source(tokens, format, caplog):
    caplog.set_level(logging.INFO)
    write_jsonl("one.jsonl", ["A single text."])
    job(prepare_megatron, input="one.jsonl", output_dir="one")
    given = sources(tokens, web=50, code=40, books=10) | {"lone": {"input": "one", "weight": 0}}
    keys = {"sources": given, "total_tokens": 30_000, "val_fraction": 0.1, "format": format, "dedup": True}
    job(mix_tokens, output_dir="joined", **keys)
    caplog.clear()
    job(mix_tokens, output_dir="apart", val_by_source=True, **keys)
    assert read("apart", format) == read("joined", format)
    assert sorted(path.name for path in Path("apart/val").iterdir()) == list(TEXTS)
    assert "no validation document comes from lone" in caplog.text
    job(export_tokens, input="apart", output_dir="again", format="hdf5")

    held_out = read("joined", format, "val")
    shares = {folder: {share["name"]: share for share in manifest_of(folder)["mix"]} for folder in ("joined", "apart")}
    assert shares["joined"] == shares["apart"] and shares["apart"]["lone"]["val_documents"] == 0
    for name, texts in TEXTS.items():
        own = set(encoded(texts[:1500]))  # the rest of web is in code too, which keeps it
        expected = [ids for ids in held_out if ids in own]
        assert read(f"apart/val/{name}", format, "val") == read(f"again/val/{name}", "hdf5") == expected
        share = shares["apart"][name]
        assert (share["val_documents"], share["val_tokens"]) == (len(expected), sum(map(len, expected)))
        assert f"{share['val_tokens']:,}" in caplog.text and f"apart/val/{name}/corpus" in caplog.text
    assert len(lm.open("apart/val/code")) == shares["apart"]["code"]["val_documents"]

    job(mix_tokens, output_dir="apart", overwrite=True, **keys)
    assert data_of("apart") == data_of("joined")
    with pytest.raises(lm.UserError, match="Give val_fraction"):
        job(mix_tokens, sources=given, val_by_source=True, output_dir="x")


def test_steps_in_another_order_give_the_same_mix_or_are_refused(tokens):
    def mix_by(output, names):
        def build_job(settings):
            given = {name: lm.MixSource(input=tokens / name, weight=1, max_epochs=9) for name in ("books", "code")}
            mix = lm.Mix(given, 40_000, 0, lm.TokenizerSettings())
            steps = {"draw": mix.draw, "shuffle": lm.shuffle(1), "passes": mix.pass_by_pass, "dedup": lm.dedup}
            steps |= {"budget": lm.budget(20_000, 0), "val": lm.hold_out(0.1)}
            return mix.job([steps[name] for name in names.split()], lm.Megatron())

        lm.run(lm.RunSettings, build_job, output_dir=output, workers=0)
        return read(output)

    shuffled = mix_by("a", "val dedup budget draw shuffle")
    assert mix_by("b", "shuffle budget dedup val draw") == shuffled
    assert mix_by("c", "passes draw") == mix_by("d", "draw passes")
    for names, message in [
        ("shuffle", "Put mix.draw among"),
        ("draw dedup", "spoils the shares"),
        ("draw val", "must come before"),
        ("draw draw", "twice"),
    ]:
        with pytest.raises(lm.UserError, match=message):
            mix_by("x", names)


def test_sources_that_were_not_checked_alike_are_refused_unless_that_is_accepted(tokens):
    other_items = write_jsonl("items.jsonl", [ITEM.replace("clips", "pins")])
    job(prepare_megatron, input=tokens.parent / "code.jsonl", decontaminate=other_items, output_dir="other")
    for second, problem in [(tokens / "code", "mixed with unchecked"), ("other", "different items")]:
        given = sources(tokens, web=1) | {"code": {"input": second, "weight": 1}}
        keys = {"sources": given, "total_tokens": 5000, "output_dir": problem}
        for dry_run in (True, False):
            with pytest.raises(lm.UserError, match=f"{problem}.*uneven_decontamination=true"):
                job(mix_tokens, **keys, uneven_decontamination=False, dry_run=dry_run)
        job(mix_tokens, **keys)
        assert job(mix_tokens, **keys, uneven_decontamination=False)  # it stays finished


def test_a_source_with_splits_keeps_its_validation(tokens):
    job(export_tokens, input=tokens / "books", output_dir="books", format="megatron", val_fraction=0.2)
    given = {"books": {"input": "books", "weight": 1, "max_epochs": 2}}
    job(mix_tokens, sources=given, shuffle=False, output_dir="mix")
    assert read("mix") == read("books") * 2 and read("mix", side="val") == read("books", side="val")


@pytest.mark.parametrize("dry_run", [False, True])
@pytest.mark.parametrize("epochs", [10**9, pytest.param(10**30, marks=pytest.mark.slow)])
def test_a_mix_that_no_disk_would_hold_is_refused_with_its_size(tokens, epochs, dry_run):
    asked = epochs * sum(map(len, encoded(TEXTS["web"])))
    with pytest.raises(lm.UserError, match=rf"asks for {asked:,} tokens.* TB.* Set total_tokens"):
        job(mix_tokens, sources=sources(tokens, float(epochs), web=1), output_dir="mix", dry_run=dry_run)
    job(mix_tokens, sources=sources(tokens, float(epochs), web=1), output_dir="mix", total_tokens=5000)
