"""A format refuses, before any work, what it cannot hold rightly. A script need not tell it what the encoder knows."""

from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from steps.jobs import job_with, run_here, tiny_documents

import lmprep_common.api as lm
from support import TINY_EOS, documents_in, made_up_texts, split_after, write_jsonl

CHUNKING = lm.Chunking.of("retmmap", 8, 8, False, 0)


@pytest.mark.parametrize(
    "format", [lm.Hdf5(), lm.Npy(), lm.NanoGpt(), lm.LlmC(token_per_file=999)], ids=lambda format: format.name
)
def test_a_preparing_script_writes_any_format(format):
    texts = made_up_texts(100)
    write_jsonl("in.jsonl", texts)
    tokens = run_here(job_with(format=format))
    assert documents_in("out", format.name, eos=TINY_EOS) == tiny_documents(texts)
    assert [tokens.text(number) for number in range(100)] == texts


def test_a_preparing_script_writes_parquet_and_olmo():
    texts = made_up_texts(100)
    write_jsonl("in.jsonl", texts)
    run_here(job_with(format=lm.Parquet()), output_dir="parquet")
    assert pq.read_table("parquet/corpus_00000.parquet")["input_ids"].to_pylist() == tiny_documents(texts)
    run_here(job_with(format=lm.Olmo()), output_dir="olmo")
    ids = np.fromfile("olmo/token_ids_part_0000.npy", "<u2").tolist()
    assert split_after(ids, TINY_EOS) == tiny_documents(texts)


@pytest.mark.parametrize(
    ("format", "arguments", "message"),
    [
        (lm.NanoGpt(), {"after": []}, "needs an EOS"),
        (lm.Olmo(), {"after": []}, "needs an EOS"),
        (lm.Hdf5(), {"after": []}, "needs an EOS"),
        (lm.LlmC(), {"after": []}, "needs an EOS"),
        (lm.Megatron(layout="mmpa"), {}, "'mmpa' is not one of"),
        (lm.Megatron(layout="retmmap"), {}, "needs padded chunks"),
        (lm.Megatron(layout="mmap"), {"chunking": CHUNKING}, "padding would be trained on"),
        (lm.Megatron(chunking=CHUNKING), {}, "not padded in that way"),
        (lm.Npy(), {"chunking": CHUNKING}, "padding would be trained on"),
        (lm.Megatron("corpus", "sentence"), {}, "each sequence is a document"),
        (lm.Hdf5(), {"read_keys": ["text", "title"]}, "one set of files"),
        (lm.Text(str, "*.txt"), {}, "holds text"),
    ],
)
def test_a_wrong_combination_is_refused_before_any_work(format, arguments, message):
    write_jsonl("in.jsonl", [{"text": "Text.", "title": "Title"}])
    with pytest.raises(lm.UserError, match=message):
        run_here(job_with(format=format, **arguments))
    assert not Path("out").exists()


def test_the_level_and_the_layout_follow_the_encoder(punkt):
    write_jsonl("in.jsonl", ["It rains. It pours."])
    run_here(job_with(format=lm.Megatron("corpus"), sentences=True))
    assert [path.name for path in Path("out").glob("*.idx")] == ["corpus_text_sentence.idx"]
    run_here(job_with(chunking=CHUNKING), output_dir="chunks")
    assert Path("chunks/corpus_text_document.idx").read_bytes().startswith(b"MMIDRET")
