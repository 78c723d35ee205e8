"""What a script's own code may do to ids and keys: the output is right, or the job stops."""

import inspect
import json
from pathlib import Path

import numpy as np
import pytest
from steps.jobs import job_with, run_here, tiny_documents, written

import lmprep_common.api as lm
from lmprep_common.chat.step import chat_from_recipe
from lmprep_common.storage.manifest import ChatRecipe
from support import TINY, TINY_EOS, TINY_FILE, ids_of, made_up_texts, manifest_of, run, write_jsonl

TEXTS = made_up_texts(12)


def drop_short(docs):
    return docs.drop(docs.lengths < 3, "short")


def cut_to_five(docs):
    docs.ids = np.concatenate([ids[:5] for ids in np.split(docs.ids, np.cumsum(docs.lengths)[:-1])])
    docs.lengths = np.minimum(docs.lengths, 5)
    return docs


def append_eos(docs):
    docs.ids = np.insert(docs.ids, np.cumsum(docs.lengths), TINY_EOS)
    docs.lengths = docs.lengths + 1
    return docs


def overwrite_first_id(docs):
    docs.ids[0] = 7
    return docs


def after_encoder(step, format, after):
    return lambda settings: lm.job(lm.read(settings), [lm.encode(lm.tokenizer(settings), after=after), step], format)


def with_own_encoder(format, last=(), first=(), **keys):
    def encode(text):
        return [np.array([*first, *ids_of(text, TINY_FILE), *last])]

    return lambda settings: lm.job(lm.read(settings), [lm.encode_with(encode, lm.tokenizer(settings), **keys)], format)


@pytest.mark.parametrize(
    "build_job",
    [
        after_encoder(drop_short, lm.Hdf5(), []),
        after_encoder(drop_short, lm.LlmC(), []),
        after_encoder(cut_to_five, lm.NanoGpt(), [TINY_EOS]),
        with_own_encoder(lm.LlmC(), first=[TINY_EOS]),
        with_own_encoder(lm.NanoGpt()),
        job_with(lm.each(lambda text, fields: text + "!"), format=lm.NanoGpt(), after=[]),
    ],
)
def test_documents_that_would_run_together_are_refused(build_job):
    write_jsonl("in.jsonl", TEXTS)
    with pytest.raises(lm.UserError, match=r"needs an EOS between documents.*in\.jsonl, line 1 "):
        run_here(build_job)
    assert not Path("out/manifest.json").exists()


def test_a_script_may_add_the_eos_itself():
    write_jsonl("in.jsonl", TEXTS)
    run_here(after_encoder(append_eos, lm.NanoGpt(), []))
    assert np.fromfile("out/train.bin", "<u2").tolist() == [token for ids in tiny_documents(TEXTS) for token in ids]
    run_here(with_own_encoder(lm.LlmC(), [TINY_EOS]), output_dir="llmc")
    expected = [token for text in TEXTS for token in [TINY_EOS, *ids_of(text, TINY_FILE)]]
    assert np.fromfile("llmc/corpus_train_000000.bin", "<u2", offset=1024).tolist() == expected


def before_only(settings):
    return lm.job(lm.read(settings), [lm.encode(lm.tokenizer(settings), before=[TINY_EOS])], lm.NanoGpt())


BLANK_LINE = ids_of("\n\n", TINY_FILE)


@pytest.mark.parametrize(
    ("build_job", "first", "last"),
    [
        (before_only, [TINY_EOS], []),
        (job_with(lm.each(lambda text, fields: text + "\n\n"), format=lm.NanoGpt(), after=[]), [], BLANK_LINE),
        (with_own_encoder(lm.NanoGpt(), first=[TINY_EOS]), [TINY_EOS], []),
        (with_own_encoder(lm.NanoGpt(), last=BLANK_LINE), [], BLANK_LINE),
        (with_own_encoder(lm.NanoGpt(), last=[70], is_separated=True), [], [70]),
    ],
)
def test_a_separator_may_come_first_or_be_text(build_job, first, last):
    write_jsonl("in.jsonl", TEXTS)
    run_here(build_job)
    expected = [token for text in TEXTS for token in [*first, *ids_of(text, TINY_FILE), *last]]
    assert np.fromfile("out/train.bin", "<u2").tolist() == expected


def test_verify_does_not_vouch_for_separators_that_it_does_not_know():
    write_jsonl("in.jsonl", TEXTS)
    run_here(with_own_encoder(lm.Megatron()))
    found = json.loads(run("inspect_tokens", "input=out", "action=verify", "check_sources=false", "json=true"))
    assert "separators" not in found["passed"] and any(line.startswith("separators") for line in found["unchecked"])


@pytest.mark.parametrize(("step", "is_own"), [(drop_short, False), (cut_to_five, True), (overwrite_first_id, True)])
def test_only_a_step_that_changes_ids_keeps_verify_from_repeating_them(step, is_own):
    write_jsonl("in.jsonl", ["a", *TEXTS])
    assert run_here(after_encoder(step, lm.Megatron(), [TINY_EOS])).recipes[0].own_encoding is is_own


def test_a_scripts_step_object_is_watched_like_its_function():
    def shout(docs):
        docs.texts = [text.upper() for text in docs.texts]
        return docs

    def build_job(settings):
        encode = lm.encode(lm.tokenizer(settings), after=[TINY_EOS])
        return lm.job(lm.read(settings), [lm.Step(apply=shout), encode], lm.Megatron())

    write_jsonl("in.jsonl", TEXTS)
    assert run_here(build_job).recipes[0].edited_by_script
    assert written() == tiny_documents(text.upper() for text in TEXTS)


SCRIPT = """
"Try ftfy=true."
from dataclasses import dataclass
import numpy as np
import lmprep_common.api as lm

@dataclass(kw_only=True)
class Settings(lm.TokenSettings):
    ftfy: bool = False

def build_job(settings):
    def encode(text):
        return [np.array([*({text}).encode()])]
    return lm.job(lm.read(settings), [lm.encode_with(encode, lm.tokenizer(settings))], lm.Megatron())

lm.main(Settings, build_job)
"""


def test_a_key_that_no_step_obeys_is_refused_unless_the_script_reads_it():
    write_jsonl("in.jsonl", ["ab"])
    script = Path("own.py").resolve()
    keys = "input=in.jsonl", TINY, "workers=0", "output_dir=out"
    script.write_text(SCRIPT.format(text="(clean := text or 'clean') and (ftfy := clean) and ftfy"))
    for key in "ftfy=true", "normalizer=NFC", "add_bos_token=true":
        assert f"{key} would do nothing" in run(script, *keys, key, fails=True)
    assert not Path("out").exists()
    script.write_text(SCRIPT.format(text="lm.clean(settings)(lm.Docs.of([text])).texts[0]"))
    run(script, *keys, "ftfy=true", "output_dir=wrapped")
    script.write_text(SCRIPT.format(text="text.upper() if settings.ftfy else text"))
    run(script, *keys, "ftfy=true")
    assert written() == [[*b"AB"]] and manifest_of("out")["settings"]["ftfy"]


def test_a_preparing_job_gets_its_formats_warnings(caplog):
    write_jsonl("in.jsonl", TEXTS)
    run_here(after_encoder(drop_short, lm.LlmC(), [TINY_EOS]))
    assert "llm.c stops unless" in caplog.text and "export_tokens.py with val_fraction" in caplog.text


def test_a_manifest_keeps_every_argument_of_the_chat_step():
    arguments = inspect.signature(chat_from_recipe).parameters.keys() - {"tokenizer", "filter_by"}
    assert arguments == ChatRecipe.__annotations__.keys()
