"""The ids around each document, and text that spells a special token."""

import random
from pathlib import Path

import numpy as np
import pytest
from steps.jobs import WITH_BOS, counts_of, job_with, run_here, tiny_documents, written

import lmprep_common.api as lm
from lmprep_common.steps.special_tokens import refuse_if_often_spelled
from lmprep_common.storage.manifest import Counts
from support import (
    TINY,
    TINY_EOS,
    TINY_FILE,
    TRACING,
    copy_of,
    documents_in,
    ids_of,
    made_up_texts,
    reference,
    run,
    traced,
    write_jsonl,
)

BOS_FILE = WITH_BOS / "tokenizer.json"
FORMAT_OF = {
    "prepare_megatron": "megatron",
    "preprocess_pile": "hdf5",
    "filter_example": "hdf5",
    "pre_tokenize_data": "npy",
}


def test_markers_stand_around_long_and_short_documents():
    generator = random.Random(0)
    for case in range(4):
        texts = [*made_up_texts(12, case, most_words=generator.choice([2, 900])), ""]
        before = generator.choices(range(TINY_EOS), k=generator.randrange(3))
        after = generator.choices(range(TINY_EOS), k=generator.randrange(3))
        run_here(job_with(before=before, after=after), write_jsonl(f"{case}.jsonl", texts), f"out{case}")
        assert written(f"out{case}") == [[*before, *ids_of(text, TINY_FILE), *after] for text in texts[:-1]]


@pytest.mark.parametrize("script", FORMAT_OF)
def test_every_script_starts_a_document_as_the_tokenizer_does(script):
    text = "The keeper wrote the weather down in the same book every single morning"
    write_jsonl("in.jsonl", [text])
    own = reference(BOS_FILE).encode(text).ids
    bare = ids_of(text, BOS_FILE)
    assert own[1:] == bare
    eos = reference(BOS_FILE).token_to_id("<|endoftext|>")
    for value, expected in [("null", own), ("false", bare)]:
        run(script, "input=in.jsonl", f"tokenizer.path={WITH_BOS}", f"add_bos_token={value}", f"output_dir=o{value}")
        assert documents_in(f"o{value}", FORMAT_OF[script], eos=eos) == [[*expected, eos]]


@pytest.mark.parametrize("sentences", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_text_that_brings_its_bos_gets_no_second(sentences, request):
    if sentences:
        request.getfixturevalue("punkt")
    write_jsonl("in.jsonl", ["<s>Marked", "Plain", "In<s>side", "<s>Again"])
    keys = {"tokenizer.path": str(WITH_BOS), "special_tokens": "match"}
    run_here(job_with(after=[], sentences=sentences), **keys)
    expected = [reference(BOS_FILE).encode(text).ids for text in ["Marked", "Plain", "In<s>side", "Again"]]
    assert documents_in("out", "megatron") == expected
    assert "tokenized again" in run("inspect_tokens", "input=out", "action=verify", "workers=0")


def test_a_key_that_the_script_overrides_is_refused():
    write_jsonl("in.jsonl", ["text"])
    with pytest.raises(lm.UserError, match="add_bos_token=true would do nothing"):
        run_here(job_with(before=[]), add_bos_token=True)


def test_one_page_among_300_that_quotes_the_separator_stays_one_document():
    texts = made_up_texts(300)
    texts[150] = "GPT-2 ends a text with <|endoftext|> and starts anew."
    write_jsonl("in.jsonl", texts)
    tokens = run_here(job_with(format=lm.NanoGpt()))
    documents = documents_in("out", "nanogpt", eos=TINY_EOS)
    assert [reference(TINY_FILE).decode(ids[:-1], skip_special_tokens=False) for ids in documents] == texts
    assert tokens.manifest.streams[0].counts.documents_with_special_tokens == 1


def test_marked_documents_stop_the_job_and_text_keeps_the_work():
    texts = made_up_texts(100)
    for number in (10, 60):
        texts[number] += "<|endoftext|>"
    write_jsonl("in.jsonl", texts)
    script = copy_of("prepare_megatron", ".", TRACING)
    command = [script, "input=in.jsonl", TINY, "output_dir=out"]
    printed = run(*command, fails=True, env={"TRACE": "first"})
    assert "2 of 100 documents" in printed and "special_tokens=match" in printed and "special_tokens=text" in printed
    assert not list(Path("out").glob("*.bin"))
    run(*command, "special_tokens=text", env={"TRACE": "second"})
    assert len(traced("first")) >= 100 and not traced("second")
    assert [ids.count(TINY_EOS) for ids in written()] == [1] * 100


def test_match_is_the_other_way_out():
    texts = ["a<|endoftext|>b<|endoftext|>c", "d"]
    write_jsonl("in.jsonl", texts)
    with pytest.raises(lm.UserError, match="special_tokens=match"):
        run_here(job_with())
    run_here(job_with(), special_tokens="match", overwrite=True)
    assert written() == tiny_documents(texts)
    assert counts_of()["special_tokens_in_text"] == 2


def test_a_marked_corpus_stops_long_before_its_end():
    write_jsonl("in.jsonl", [f"{text}<|endoftext|>" for text in made_up_texts(4000, most_words=3)])
    script = copy_of("prepare_megatron", ".", TRACING)
    keys = ["input=in.jsonl", TINY, "workers=1", "batch_bytes=2048"]
    assert "so far" in run(script, *keys, fails=True, env={"TRACE": "trace", "PAUSE": 0.001})
    assert len(traced("trace")) < 3500


@pytest.mark.parametrize(
    ("spelling", "documents", "share_done", "stops"),
    [
        (3, 300, 1, False),
        (4, 300, 1, True),
        (50, 50, 0.001, False),  # a few that lie together
        (500, 500, 0.0001, True),
        (300, 10_000, 0.1, False),  # 0.3% of the whole, if the rest has none
        (1100, 10_000, 0.1, True),
    ],
)
def test_when_the_limit_is_passed(spelling, documents, share_done, stops):
    counts = Counts(written=documents, documents_with_special_tokens=spelling)
    if stops:
        with pytest.raises(lm.UserError, match=f"{spelling:,} of {documents:,}"):
            refuse_if_often_spelled(counts, share_done)
    else:
        refuse_if_often_spelled(counts, share_done)


def test_an_id_that_the_format_cannot_hold_is_refused():
    write_jsonl("in.jsonl", ["text"])

    def build_job(settings):
        encode = lm.encode_with(lambda text: [np.array([1, 70_000])], lm.tokenizer(settings))
        return lm.job(lm.read(settings), [encode], lm.Megatron())

    with pytest.raises(lm.UserError, match="70000, which uint16 cannot hold"):
        run_here(build_job)
