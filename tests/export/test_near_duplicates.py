"""near_dedup, against the Jaccard similarity of the shingles that docs/near_duplicates.md defines, as Python sets."""

import functools
import itertools
import os
import random
import shutil
import textwrap
from pathlib import Path

import numpy as np
import pytest
from export.helpers import export, kept_copies, mix, prepare, verified

from lmprep_common import UserError
from lmprep_common.export.near_duplicates import clusters, shingles, signatures
from lmprep_common.storage import disk_array, row_order
from support import (
    GOLDEN,
    GPT2,
    TINY_FILE,
    data_of,
    documents_in,
    ids_of,
    manifest_of,
    megatron_documents,
    reference,
    run,
)

TINY = str(TINY_FILE)
WORDS = """the of and to in that was he it his with as for had you not be her on at by which have or from this him
she they were my are me one their so an said them we who would been will no when there if more out up into do any your
what has man could other than our some very time upon about may its only now like little then can should made did us
such great before must two these see know over much down after first good men own never most old shall day where those
came come himself way work life without go make well through being long say might how am too even again many back here
think every people went same last thought away""".split()  # noqa: SIM905


def english(generator, size):
    return [generator.choice(WORDS) + generator.choice(["", "", "", "", ",", "."]) + " " for _ in range(size)]


def chinese(generator, size):
    return [chr(0x4E00 + generator.randrange(2000)) + generator.choice(["", "", "", "，", "。"]) for _ in range(size)]


def code(generator, size):
    forms = ["{}_{} = ", "{}.{}(", "{}[{}])\n    ", "if {} in {}:\n        ", "return {} + {}\n", "def {}({}):\n    "]
    return [generator.choice(forms).format(*generator.choices(WORDS, k=2)) for _ in range(size)]


def variant(generator, language, units):
    """The text with a header, a footer, changed words or other line breaks; by a little or by much."""
    amount = generator.choice([0.005, 0.01, 0.02, 0.05, 0.1, 0.3, 0.8])
    extra = language(generator, round(amount * len(units)) + 1)
    match generator.choice(["header", "footer", "words", "wrapping"]):
        case "header":
            return "".join([*extra, "\n\n", *units])
        case "footer":
            return "".join([*units, "\n\n", *extra])
        case "words":
            return "".join(generator.choice(extra) if generator.random() < amount else unit for unit in units)
    return textwrap.fill("".join(units), generator.choice([40, 80, 200]))


@functools.cache
def plain_form(token_id, tokenizer):
    text = reference(tokenizer).decode([token_id])
    return token_id if "\N{REPLACEMENT CHARACTER}" in text else text.strip().lower()


@functools.cache
def shingles_of(text, tokenizer):
    ids = ids_of(text, tokenizer)
    forms = [form for token_id in ids if (form := plain_form(token_id, tokenizer)) != ""]
    if len(forms) < 20:
        return {tuple(ids)}
    return {tuple(forms[start : start + 5]) for start in range(len(forms) - 4)}


def jaccard(one, other, tokenizer=TINY):
    one, other = shingles_of(one, tokenizer), shingles_of(other, tokenizer)
    return len(one & other) / len(one | other)


def pages(count, seed=0, size=60):
    generator = random.Random(seed)
    return ["".join(english(generator, size)) for _ in range(count)]


def texts_in(opened):
    return [opened.text(number) for number in range(len(opened))]


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """The folder of an output whose odd lines are originals, each followed by a variant; and those pairs."""
    generator = random.Random(0)
    pairs = []
    for language in (english, chinese, code):
        for _ in range(300):
            units = language(generator, generator.choice([25, 60, 150, 400]))
            pairs.append((language, "".join(units), variant(generator, language, units)))
    folder = tmp_path_factory.mktemp("planted") / "in"
    prepare(str(folder), [text for _, *both in pairs for text in both], tokenizer="gpt2")
    return folder, pairs


@pytest.mark.parametrize("threshold", [0.8, pytest.param(0.5, marks=pytest.mark.slow)])
def test_planted_pairs_lose_a_document_if_and_only_if_they_are_alike(planted, threshold):
    folder, pairs = planted
    export(folder, "out", near_dedup=threshold)
    dropped = kept_copies("out")
    found = {language: [] for language in (english, chinese, code)}
    for number, (language, original, changed) in enumerate(pairs):
        similarity = jaccard(original, changed, GPT2)
        drop = dropped.pop(("in", 2 * number + 2), None)
        found[language].append((similarity, drop is not None))
        if drop:
            assert drop == ("near duplicate", ("in", 2 * number + 1), pytest.approx(similarity))
    assert not dropped
    for results in found.values():
        alike = [is_dropped for similarity, is_dropped in results if similarity >= threshold + 0.1]
        just_alike = [is_dropped for similarity, is_dropped in results if similarity >= threshold]
        unlike = [is_dropped for similarity, is_dropped in results if similarity < threshold]
        assert len(alike) > 80 and all(alike)
        assert np.mean(just_alike) > 0.98
        assert len(unlike) > 10 and not any(unlike)


def test_distinct_documents_of_a_few_tokens_are_all_kept():
    texts = ["Yes", "yes", " yes", "yes ", "No", "a a a a a a", "a a a a a a a", "\n", "\n\n", "是", "不是"]
    texts += [f"This is line {number}" for number in range(3000)]
    prepare("in", texts + texts[:5])
    assert texts_in(export("in", "out", near_dedup=0.5)) == texts
    assert kept_copies("out") == {
        ("in", len(texts) + line): ("near duplicate", ("in", line), 1) for line in range(1, 6)
    }


@pytest.mark.slow
def test_case_and_spacing_do_not_count():
    (page,) = pages(1)
    prepare("in", [page, page.title().replace(" ", "  \n ")], tokenizer="gpt2")
    assert len(export("in", "out", near_dedup=0.7)) == 1


def test_a_chain_of_copies_names_its_first_document_and_the_similarity_to_that():
    words = english(random.Random(0), 400)
    chain = ["".join(words[start : start + 200]) for start in range(0, 200, 4)]
    texts = [text for pair in zip(chain, pages(len(chain), 1), strict=True) for text in pair]
    prepare("in", texts)
    assert jaccard(chain[0], chain[-1]) < 0.5
    assert texts_in(export("in", "out", near_dedup=0.8)) == [chain[0], *texts[1::2]]
    expected = {
        ("in", 2 * number + 1): ("near duplicate", ("in", 1), pytest.approx(jaccard(chain[0], text)))
        for number, text in enumerate(chain)
    }
    del expected["in", 1]
    assert kept_copies("out") == expected


def test_a_giant_bucket_costs_about_one_comparison_a_document(monkeypatch):
    (page,) = pages(1, size=150)
    prepare("in", [f"{page} Visitor {number}" for number in range(2000)])
    compared = []
    similarities = shingles.Shingler.similarities

    def counting(self, tokens, one, other):
        compared.append(len(one))
        return similarities(self, tokens, one, other)

    monkeypatch.setattr(shingles.Shingler, "similarities", counting)
    monkeypatch.setattr(row_order, "ROWS_IN_MEMORY", 500)
    assert len(export("in", "out", near_dedup=0.8)) == 1
    assert 1999 <= sum(compared) < 2200


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    """Two outputs. The second has near copies and exact copies of the first's pages, and its own."""
    folder = tmp_path_factory.mktemp("sites")
    first = pages(120)
    second = [f"{page} Share this" for page in first[:60]] + first[50:70] + pages(40, 1)
    random.Random(0).shuffle(second)
    prepare(f"{folder}/first", first)
    prepare(f"{folder}/second", second)
    return folder, first, second


def test_no_near_copy_of_a_validation_document_is_trained_on(sites):
    folder, first, second = sites
    sources = {name: {"input": folder / name, "weight": 1, "max_epochs": 9} for name in ("first", "second")}
    leaks = {}
    for threshold in (None, 0.8):
        mix(sources, threshold, near_dedup=threshold, dedup=True, val_fraction=0.2, total_tokens=50_000)
        train, val = (
            {reference(TINY).decode(ids[:-1]) for ids in documents_in(str(threshold), "megatron", side)}
            for side in ("train", "val")
        )
        leaks[threshold] = sum(jaccard(*pair) >= 0.8 for pair in itertools.product(train, val))
    assert leaks[None] > 5 and leaks[0.8] == 0
    expected = {}
    for line, text in enumerate(second, 1):
        original = text.removesuffix(" Share this")
        if original in first:
            reason = "duplicate" if text == original else "near duplicate"
            expected["second", line] = (
                reason,
                ("first", first.index(original) + 1),
                pytest.approx(jaccard(text, original)),
            )
    assert kept_copies("0.8") == expected
    verified("0.8")


def test_the_same_bytes_in_any_memory_and_at_any_parallelism(sites, monkeypatch):
    inputs = [sites[0] / "first", sites[0] / "second"]
    keys = {"near_dedup": 0.8, "val_fraction": 0.2, "shuffle": True}
    export(inputs, "roomy", "npy", **keys)
    words = [f"input={sites[0]}/*/", "format=npy", "near_dedup=0.8", "val_fraction=0.2", "shuffle=true"]
    assert "dropped: near duplicate" in run("export_tokens", *words, "dry_run=true")
    run("export_tokens", *words, "output_dir=ranks", "world_size=2", "workers=2", "-m")
    monkeypatch.setattr(row_order, "ROWS_IN_MEMORY", 64)
    monkeypatch.setattr(disk_array, "BLOCK_BYTES", 1024)
    monkeypatch.setattr(signatures, "_LEAST_TASK_TOKENS", 5000)
    monkeypatch.setattr(signatures, "_TOKENS_IN_CACHE", 900)
    monkeypatch.setattr(shingles, "_COMPARED_TOKENS", 2000)
    monkeypatch.setattr(clusters, "_DOCUMENTS_A_TASK", 16)
    export(inputs, "tight", "npy", workers=2, **keys)
    assert data_of("roomy") == data_of("ranks") == data_of("tight")


def test_signatures_are_kept_when_a_job_stops_and_made_again_if_they_are_damaged(sites, monkeypatch):
    inputs = [sites[0] / "first", sites[0] / "second"]
    monkeypatch.setattr(signatures, "_LEAST_TASK_TOKENS", 5000)
    export(inputs, "whole", near_dedup=0.8)
    done = []
    keys = signatures.SignatureTask.keys

    def stopping_once(task, *arguments):
        done.append(task.first_document)
        if len(done) == 4:
            raise OSError(28, os.strerror(28))
        return keys(task, *arguments)

    monkeypatch.setattr(signatures.SignatureTask, "keys", stopping_once)
    with pytest.raises((OSError, UserError), match="space"):
        export(inputs, "out", near_dedup=0.8)
    damaged, *others = sorted(Path("out").glob(".*/parts/signatures*"))
    assert len(others) == 2
    damaged.write_bytes(bytes(damaged.stat().st_size))
    export(inputs, "out", near_dedup=0.8)
    assert data_of("out") == data_of("whole")
    assert [done.count(first) for first in done[:4]] == [2, 1, 1, 2]


@pytest.mark.slow
def test_other_formats_and_other_tools_files_give_the_same_documents(sites):
    expected = [ids.tolist() for ids in export(f"{sites[0]}/*/", "plain", near_dedup=0.8)]
    assert len(expected) == 160
    export(f"{sites[0]}/*/", "llmc", "llmc")
    export("llmc", "packed", "npy", pack=100)
    export("llmc", "ours")
    shutil.copytree("ours", "theirs", ignore=shutil.ignore_patterns("*.json", "*.table", "*.saved"))
    for source in ("llmc", "packed", "theirs"):
        assert [ids.tolist() for ids in export(source, f"from-{source}", near_dedup=0.8)] == expected


def test_empty_documents_stay():
    source = GOLDEN / "megatron" / "empty_docs_kept"
    documents = megatron_documents(source)
    expected = [ids for number, ids in enumerate(documents) if not ids or ids not in documents[:number]]
    assert [ids.tolist() for ids in export(source, "out", near_dedup=1)] == expected
    assert manifest_of("out")["streams"][0]["counts"]["read"] == len(documents)


@pytest.mark.parametrize("threshold", [0, 80, -1, float("nan")])
def test_a_threshold_that_is_no_similarity_is_refused(sites, threshold):
    with pytest.raises(UserError, match="must be a similarity"):
        export(sites[0] / "first", "out", near_dedup=threshold)
