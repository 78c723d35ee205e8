"""What a researcher's own script does with `lmprep_common.api`."""

import json
import random
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import ftfy
import numpy as np
import pytest

import lmprep_common.api as lm
from support import (
    EOS,
    ROOT,
    copy_of,
    data_of,
    documents_in,
    ids_of,
    made_up_texts,
    manifest_of,
    megatron_documents,
    run,
    snippet,
    write_jsonl,
)

FROZEN = ROOT / "tests" / "released" / "0.1" / "scripts"


@dataclass(kw_only=True)
class Settings(lm.TokenSettings):
    limit: int = lm.one_of(1, 2, default=1)
    blocklist: str | None = lm.tracked_file(None)


def job_with(*steps, format=None, **markers):
    def build_job(settings):
        encode = lm.encode(lm.tokenizer(settings), **markers or {"after": [EOS]})
        return lm.job(lm.read(settings), [*steps, encode], format or lm.Megatron())

    return build_job


def test_the_manuals_script_from_another_folder_alone_and_in_a_sweep():
    texts = [f"“{text}”" for text in made_up_texts(60)]
    write_jsonl("elsewhere/in.jsonl", texts)
    (script := Path("my_filter.py").absolute()).write_text(snippet("docs/copying.md", "def long_enough"))
    run(script, "input=in.jsonl", "min_words=20", "output_dir=one", cwd="elsewhere")
    run(script, "input=in.jsonl", "min_words=5,20", "world_size=2", "-m", cwd="elsewhere")
    expected = [[*ids_of(ftfy.fix_text(text)), EOS] for text in texts if len(text.split()) >= 20]
    (swept,) = Path("elsewhere/outputs/my_filter").glob("*min_words-20*")
    assert megatron_documents(swept / "corpus_text_document") == expected and data_of(swept) == data_of("elsewhere/one")
    assert re.search(r"ftfy=true\n.*\n(.*\n)*  min_words=10\n +Drop documents", run(script, "--help"))


def test_run_and_open_with_a_step_that_takes_batches_and_reads_a_nested_field():
    texts = made_up_texts(3000)
    write_jsonl("in.jsonl", [{"text": text, "meta": {"score": n % 3} if n % 7 else {}} for n, text in enumerate(texts)])

    def scored(docs):
        docs = docs.drop([not score for score in docs.column("meta.score")], "low score")
        docs.texts = [text.upper() for text in docs.texts]
        return docs

    tokens = lm.run(Settings, job_with(scored), input=Path("in.jsonl"), output_dir="out", batch_bytes=2e4)
    kept = [text.upper() for n, text in enumerate(texts) if n % 3 and n % 7]
    assert [ids.tolist() for ids in tokens] == [[*ids_of(text), EOS] for text in kept]
    assert (len(lm.open("out")), lm.open("out").text(-1)) == (len(kept), kept[-1])
    assert tokens.manifest.streams[0].counts.dropped == {"low score": 3000 - len(kept)}
    assert np.load("out/corpus.dropped.table")["line"].tolist() == [n + 1 for n in range(3000) if not (n % 3 and n % 7)]
    with pytest.raises(lm.UserError, match="script text changed"):
        lm.run(Settings, job_with(lambda docs: docs), input="in.jsonl", output_dir="out")


def test_run_without_a_script_file():
    code = snippet("docs/copying.md", "def long_enough").partition("if __name__")[0]
    code += "print(len(lm.run(Settings, build_job, tokenizer='neox', min_words=30)))"
    sample = (ROOT / "lmprep_common" / "sample" / "documents.jsonl").read_bytes().splitlines()
    expected = sum(len(json.loads(line)["text"].split()) >= 30 for line in sample)
    for _ in range(2):  # the second finds it finished
        assert subprocess.check_output([sys.executable, "-c", code], text=True) == f"{expected}\n"
    changed = subprocess.run([sys.executable, "-c", code.replace(">=", ">")], text=True, capture_output=True)
    assert "script text changed" in changed.stderr


@pytest.mark.parametrize(
    "format", [lm.Hdf5(), lm.Npy(), lm.NanoGpt(), lm.LlmC(token_per_file=999)], ids=lambda f: f.name
)
def test_a_preparing_script_writes_any_format(format):
    texts = made_up_texts(100)
    tokens = lm.run(
        Settings, job_with(format=format), input=write_jsonl("in.jsonl", texts), output_dir="out", workers=0
    )
    assert documents_in("out", format.name) == [[*ids_of(text), EOS] for text in texts]
    assert [tokens.text(number) for number in range(100)] == texts


def test_markers_stand_around_long_and_short_documents():
    generator = random.Random(0)
    for case in range(6):
        texts = [*made_up_texts(30, case, most_words=generator.choice([2, 900])), ""]
        before, after = ([generator.randrange(EOS) for _ in range(generator.randrange(3))] for _ in "ab")
        build_job = job_with(before=before, after=after)
        tokens = lm.run(Settings, build_job, input=write_jsonl(f"{case}.jsonl", texts), workers=0)
        assert [ids.tolist() for ids in tokens] == [[*before, *ids_of(text), *after] for text in texts[:-1]]


def forgets_to_return(docs):
    docs.drop([True] * len(docs), "all")


def filters_by_hand(docs):
    docs.texts = docs.texts[1:]
    return docs


@pytest.mark.parametrize(
    ("step", "keys", "message"),
    [
        (forgets_to_return, {}, "must return the Docs"),
        (filters_by_hand, {}, "Use docs.drop"),
        (lambda docs: docs.drop([0, 2], "by numbers"), {}, "true or false for each of 90"),
        (lambda docs: [1 / ("0-57 " not in text) for text in docs.texts] and docs, {}, "in.jsonl, line 58"),
        (lambda docs: docs, {"limit": 3}, "limit=3 is not one of: 1, 2"),
        (lambda docs: docs, {"limt": 3}, "Did you mean limit"),
        (lambda docs: docs, {"blocklist": "gone.txt"}, "blocklist=gone.txt names no file"),
    ],
)
def test_a_mistake_in_a_script_is_named(step, keys, message):
    with pytest.raises(lm.UserError, match=message):
        lm.run(Settings, job_with(step), input=write_jsonl("in.jsonl", made_up_texts(90)), **keys)


def test_a_tracked_file_is_part_of_the_job():
    Path("words.txt").write_text("one")
    keys = {"blocklist": "words.txt", "output_dir": "out", "workers": 0}
    lm.run(Settings, job_with(), **keys)
    Path("words.txt").write_text("two")
    with pytest.raises(lm.UserError, match=r"the file of blocklist=words\.txt changed"):
        lm.run(Settings, job_with(), **keys)
    assert "words.txt" in str(lm.run(Settings, job_with(), **keys, overwrite=True).manifest.tracked)


def test_a_copy_of_a_released_script_keeps_its_own_defaults_keys_and_folders():
    """`extend` has since become a shared key."""
    write_jsonl("in.jsonl", [{"body": "“quoted”"}])
    Path("words.txt").write_text("one")
    own = "    ftfy: bool = False\n    text_key: str = 'body'\n    blocklist: str = 'words.txt'\n    extend: int = 3\n"
    text = (FROZEN / "preprocess_pile.py").read_text().replace("    no_artifacts: bool\n", own)
    text = text.replace("settings.no_artifacts", "True").replace("hdf5.file_name(n, count)", "'a/b/c.h5'")
    (script := Path("mine.py").absolute()).write_text(text)
    assert "lm.tracked_file" in run(script, "input=in.jsonl", "output_dir=out")
    assert [ids.tolist() for ids in lm.open("out")] == [[*ids_of("“quoted”"), EOS]] and Path("out/a/b/c.h5").is_file()
    assert "extend was 3, is 4" in run(script, "input=in.jsonl", "output_dir=out", "extend=4", fails=True)


def test_a_copys_default_holds_under_presets_and_the_command_line():
    script = copy_of("prepare_megatron", ".", fields="ftfy: bool = False\n    engine: str = 'reference'")
    assert "engine: reference\n" in (printed := run(script, "dataset=pile", "--cfg", "job")) and "ftfy: true" in printed
    assert "not one of: auto, reference" in run(script, "engine=other", fails=True)


def test_the_summary_names_the_cleaning_and_counts_what_it_changed():
    write_jsonl("in.jsonl", ["你好，世界！", "&amp;", "plain"])
    assert "ftfy and NFC, which changed 2 documents" in run("preprocess_pile", "input=in.jsonl", "normalizer=NFC")
    assert manifest_of(next(Path("outputs/preprocess_pile").iterdir()))["lmprep_format"] == 1


def test_scripts_are_short_and_import_only_the_public_module():
    for path in ROOT.glob("scripts/[a-z]*.py"):
        assert set(re.findall(r"^(?:from|import) (lmprep_common\S*)", path.read_text(), re.M)) == {"lmprep_common.api"}
        assert len(path.read_text().splitlines()) <= (42 if path.stem == "filter_example" else 100), path
