"""What a researcher's own script does with `lmprep_common.api`."""

import hashlib
import json
import re
import subprocess
import sys
from pathlib import Path

import ftfy
import numpy as np
import pytest
from steps.jobs import counts_of, job_with, run_here, tiny_documents, written

import lmprep_common.api as lm
from support import ROOT, TINY, TINY_EOS, TINY_FILE, copy_of, data_of, made_up_texts, run, snippet, write_jsonl


def test_the_manuals_script_from_another_folder_alone_and_in_a_sweep():
    texts = [f"“{text}”" for text in made_up_texts(60)]
    write_jsonl("elsewhere/in.jsonl", texts)
    script = Path("my_filter.py").absolute()
    script.write_text(snippet("docs/copying.md", "def process_document"))
    run(script, "input=in.jsonl", TINY, "min_words=20", "output_dir=one", cwd="elsewhere")
    run(script, "input=in.jsonl", TINY, "min_words=5,20", "world_size=2", "-m", cwd="elsewhere")
    (swept,) = Path("elsewhere/outputs/my_filter").glob("*min_words-20*")
    assert written(swept) == tiny_documents(ftfy.fix_text(text) for text in texts if len(text.split()) >= 20)
    assert data_of(swept) == data_of("elsewhere/one")
    assert re.search(r"ftfy=true\n.*\n(.*\n)*  min_words=10\n +Drop documents", run(script, "--help"))


def test_run_and_open_with_a_step_that_takes_batches_and_reads_a_nested_field():
    texts = made_up_texts(1000)
    write_jsonl("in.jsonl", [{"text": text, "meta": {"score": n % 3} if n % 7 else {}} for n, text in enumerate(texts)])

    def scored(docs):
        docs = docs.drop([not score for score in docs.column("meta.score")], "low score")
        docs.texts = [text.upper() for text in docs.texts]
        return docs

    tokens = run_here(job_with(scored), input=Path("in.jsonl"), batch_bytes=2e4, workers=2)
    kept = [text.upper() for n, text in enumerate(texts) if n % 3 and n % 7]
    assert [ids.tolist() for ids in tokens] == tiny_documents(kept)
    assert (len(lm.open("out")), lm.open("out").text(-1)) == (len(kept), kept[-1])
    assert tokens.manifest.streams[0].counts.dropped == {"low score": 1000 - len(kept)}
    assert np.load("out/corpus.dropped.table")["line"].tolist() == [n + 1 for n in range(1000) if not (n % 3 and n % 7)]
    with pytest.raises(lm.UserError, match="overwrite=true"):
        run_here(job_with(lambda docs: docs))


@pytest.mark.slow
def test_run_without_a_script_file():
    code = snippet("docs/copying.md", "def process_document").partition("if __name__")[0]
    code += "print(len(lm.run(Settings, build_job, tokenizer='neox', min_words=30)))"
    sample = (ROOT / "lmprep_common" / "sample" / "documents.jsonl").read_bytes().splitlines()
    expected = sum(len(json.loads(line)["text"].split()) >= 30 for line in sample)
    for _ in range(2):  # the second finds it finished
        assert subprocess.check_output([sys.executable, "-c", code], text=True) == f"{expected}\n"
    changed = subprocess.run(
        [sys.executable, "-c", code.replace(") < settings", ") <= settings")], text=True, capture_output=True
    )
    assert changed.returncode and re.search("(script|code).* changed", changed.stderr)


def forgets_to_return(docs):
    docs.drop([True] * len(docs), "all")


def filters_by_hand(docs):
    docs.texts = docs.texts[1:]
    return docs


def fails_on_one_document(docs):
    for text in docs.texts:
        assert "0-57 " not in text
    return docs


@pytest.mark.parametrize(
    ("step", "keys", "message"),
    [
        (forgets_to_return, {}, "must return the Docs"),
        (filters_by_hand, {}, "Use docs.drop"),
        (lambda docs: docs.drop([0, 2], "by numbers"), {}, "true or false for each of 90"),
        (lambda docs: docs.only(docs.numbers > 3), {}, "lost documents without docs.drop"),
        (lm.each(lambda text, fields: None), {}, "returned None, not a text or Drop"),
        (fails_on_one_document, {"workers": 1}, "in.jsonl, line 58"),
        (lambda docs: docs, {"limit": 3}, "limit=3 is not one of: 1, 2"),
        (lambda docs: docs, {"limt": 3}, "Did you mean limit"),
        (lambda docs: docs, {"blocklist": "gone.txt"}, "blocklist=gone.txt names no file"),
    ],
)
def test_a_mistake_in_a_script_is_named(step, keys, message):
    write_jsonl("in.jsonl", made_up_texts(90))
    with pytest.raises(lm.UserError, match=message):
        run_here(job_with(step), **keys)


def test_each_counts_every_reason_and_skips_only_a_function_that_does_nothing():
    texts = made_up_texts(30)
    write_jsonl("in.jsonl", [{"text": text, "n": n} for n, text in enumerate(texts)])

    def by_number(text, fields):
        return lm.Drop(f"remainder {fields['n'] % 3}") if fields["n"] % 3 else text + "!"

    def unedited(text, fields):
        """A docstring is no edit."""
        return text

    run_here(job_with(lm.each(by_number)))
    assert written() == tiny_documents(text + "!" for text in texts[::3])
    assert counts_of()["dropped"] == {"remainder 1": 10, "remainder 2": 10}
    assert not lm.each(unedited).is_user_code
    assert lm.each(lambda text, fields: fields).is_user_code


def test_a_field_that_no_record_has_is_named_with_those_that_there_are():
    write_jsonl("in.jsonl", [{"text": text, "meta": {"score": 1}} for text in made_up_texts(40)])

    def scored(path):
        return lambda docs: docs.drop([(score or 0) < 2 for score in docs.column(path)], "low score")

    with pytest.raises(lm.UserError, match=r"No record has the field 'meta\.scor'.*meta\.score"):
        run_here(job_with(scored("meta.scor")), batch_bytes=1024)
    with pytest.raises(lm.UserError, match="no tokens") as refusal:
        run_here(job_with(scored("meta.score")), batch_bytes=1024)
    assert "No record has" not in str(refusal.value)


def test_cleaning_after_encoding_is_refused():
    write_jsonl("in.jsonl", ["ﬁne"])

    def build_job(settings):
        return lm.job(lm.read(settings), [lm.encode(lm.tokenizer(settings)), lm.clean(settings)], lm.Megatron())

    with pytest.raises(lm.UserError, match="would change no token"):
        run_here(build_job, normalizer="NFKC")


def test_a_scripts_count_is_its_own_whatever_its_name():
    write_jsonl("in.jsonl", ["text"])

    def counting(docs):
        docs.counts["cleaned"] += 7
        return docs

    run_here(job_with(counting))
    assert (counts_of()["cleaned"], counts_of()["noted"]) == (0, {"cleaned": 7})


def test_a_scripts_own_encoding_may_end_documents_itself():
    write_jsonl("in.jsonl", ["ab", "", "c"])

    def build_job(settings):
        encode = lm.encode_with(lambda text: text and [np.array([*text.encode(), TINY_EOS])], lm.tokenizer(settings))
        return lm.job(lm.read(settings), [encode], lm.NanoGpt())

    run_here(build_job)
    assert np.fromfile("out/train.bin", "<u2").tolist() == [97, 98, TINY_EOS, 99, TINY_EOS]


def test_a_tracked_file_is_part_of_the_job():
    write_jsonl("in.jsonl", ["text"])
    Path("words.txt").write_text("one")
    run_here(job_with(), blocklist="words.txt")
    Path("words.txt").write_text("two")
    with pytest.raises(lm.UserError, match=r"blocklist=words\.txt changed"):
        run_here(job_with(), blocklist="words.txt")
    tracked = run_here(job_with(), blocklist="words.txt", overwrite=True).manifest.tracked
    assert tracked == {"blocklist=words.txt": hashlib.sha256(b"two").hexdigest()}


def test_a_copys_default_holds_under_presets_and_the_command_line():
    script = copy_of("prepare_megatron", ".", fields="ftfy: bool = False\n    engine: str = 'reference'")
    printed = run(script, "dataset=pile", "--cfg", "job")
    assert "engine: reference\n" in printed and "ftfy: true" in printed
    assert "not one of: auto, reference" in run(script, "engine=other", fails=True)


def test_the_summary_names_the_cleaning_and_counts_what_it_changed():
    write_jsonl("in.jsonl", ["你好，世界！", "&amp;", "plain"])
    printed = run("preprocess_pile", "input=in.jsonl", f"tokenizer.path={TINY_FILE}", "normalizer=NFC")
    assert "ftfy and NFC, which changed 2 documents" in printed


def test_scripts_import_only_the_public_module():
    for path in ROOT.glob("scripts/[a-z]*.py"):
        assert set(re.findall(r"^(?:from|import) (lmprep_common\S*)", path.read_text(), re.M)) == {"lmprep_common.api"}
