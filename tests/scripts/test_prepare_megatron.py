import random
import re
from pathlib import Path

import numpy as np
import pytest

from lmprep_common.text.sentences import sentence_splitter
from support import (
    DOCS,
    EOS,
    GOLDEN,
    GPT2,
    TINY,
    TINY_FILE,
    hub_file,
    ids_of,
    made_up_texts,
    manifest_of,
    megatron_documents,
    pieces,
    run,
    texts_of,
    write_jsonl,
)

SCRIPT = "prepare_megatron"
RET = "dataset_impl=retmmap need_pad_id=true", "--dataset-impl retmmap --need-pad-id"
SPLIT = "split_sentences=true", "--split-sentences"
BOTH_KEYS = "json_keys=[text,title]", "--json-keys text title"
DB = "retrieval_db=true", "--retrieval-db"
C8S8 = "chunk_size=8 chunk_stride_size=8", "--chunk_size 8 --chunk_stride_size 8"
C8S4 = "chunk_size=8 chunk_stride_size=4", "--chunk_size 8 --chunk_stride_size 4"
LAZY, CACHED = [(f"dataset_impl={name}", f"--dataset-impl {name}") for name in ("lazy", "cached")]
GOLDEN_RUNS = {
    "mmap": [BOTH_KEYS],
    "mmap_noeod": [("append_eod=false", "")],
    "mmap_ftfy": [("ftfy=true", "--apply-ftfy")],
    "mmap_textfile": [("", "--text_file")],
    "mmap_split": [BOTH_KEYS, SPLIT],
    "mmap_split_keepnl": [SPLIT, ("keep_newlines=true", "--keep-newlines")],
    "lazy": [LAZY],
    "cached": [CACHED],
    "lazy_split": [LAZY, SPLIT],
    "cached_split": [CACHED, SPLIT],
    "ret_default": [RET],
    "ret_c8s8": [RET, C8S8],
    "ret_c8s4": [RET, C8S4],
    "retdb_c8s8": [RET, C8S8, DB],
    "retdb_c8s4": [RET, C8S4, DB],
    "ret_c8s4_split": [RET, C8S4, SPLIT],
}


def pairs_in(folder, prefix):
    files = (path for path in Path(folder).iterdir() if re.match(rf"{prefix}_(text|title)_", path.name))
    return {path.name: path.read_bytes() for path in files}


def test_the_runs_cover_all_18_golden_pairs():
    assert sum(len(pairs_in(GOLDEN / "nemo", prefix)) for prefix in GOLDEN_RUNS) == 2 * 18


def golden_runs(quick):
    """Parametrizes a test by the goldens' prefixes. The others are in the slow set."""
    marks = {prefix: [] if prefix in quick else [pytest.mark.slow] for prefix in GOLDEN_RUNS}
    return pytest.mark.parametrize("prefix", [pytest.param(prefix, marks=marks[prefix]) for prefix in GOLDEN_RUNS])


def golden_input(prefix, request):
    if "split" in prefix:
        request.getfixturevalue("punkt")
    return GOLDEN / "input" / "lines.txt" if "textfile" in prefix else DOCS


@golden_runs(quick=["mmap", "lazy_split", "retdb_c8s4"])
def test_golden_pairs_by_keys(prefix, request):
    keys = " ".join(keys for keys, _ in GOLDEN_RUNS[prefix]).split()
    source = golden_input(prefix, request)
    run(SCRIPT, f"input={source}", "output_dir=out", f"prefix={prefix}", "special_tokens=match", "workers=0", *keys)
    assert pairs_in("out", prefix) == pairs_in(GOLDEN / "nemo", prefix)


@golden_runs(quick=["mmap_textfile"])
def test_golden_pairs_by_the_originals_flags(prefix, request):
    flags = " ".join(flags for _, flags in GOLDEN_RUNS[prefix]).split()
    flags += ["--tokenizer-library", "megatron", "--tokenizer-type", "GPT2BPETokenizer"]
    flags += ["--vocab-file", hub_file(GPT2, "vocab.json"), "--merge-file", hub_file(GPT2, "merges.txt")]
    if "noeod" not in prefix:
        flags.append("--append-eod")
    run(SCRIPT, "--input", golden_input(prefix, request), "--output-prefix", f"out/{prefix}", *flags)
    assert pairs_in("out", prefix) == pairs_in(GOLDEN / "nemo", prefix)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_megatron_core_reads_both_widths():
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    xlmr = pieces("FacebookAI/xlm-roberta-base", "sentencepiece.bpe.model")
    cases = [("gpt2", "match", np.uint16, ids_of, EOS), ("xlmr", "text", np.int32, xlmr.encode, 2)]
    for name, special_tokens, dtype, encode, eos in cases:
        run(SCRIPT, f"input={DOCS}", f"output_dir={name}", f"tokenizer={name}", f"special_tokens={special_tokens}")
        dataset = IndexedDataset(f"{name}/corpus_text_document")
        expected = [[*ids, eos] for ids in map(encode, texts_of(DOCS)) if ids]
        assert [dataset[number].tolist() for number in range(len(dataset))] == expected
        assert dataset[0].dtype == dtype
        assert dataset.document_indices.tolist() == list(range(len(expected) + 1))


def test_folder_with_a_filter_is_read_in_sorted_order():
    texts = made_up_texts(3)
    for name, text in zip(["b/z.json", "a/y.jsonl", "a/skipped.ndjson"], texts, strict=True):
        write_jsonl(f"in/{name}", [text])
    flags = ["--tokenizer-library", "huggingface", "--tokenizer-type", TINY_FILE, "--output-prefix", "out/x"]
    run(SCRIPT, "--input", "in", "--preproc-folder", *flags)
    assert megatron_documents("out/x_text_document") == [ids_of(texts[1], TINY_FILE), ids_of(texts[0], TINY_FILE)]


@pytest.mark.slow
def test_tokenizer_type_names():
    text, bert, t5 = "Hello Wörld", "google-bert/bert-base-uncased", ("google-t5/t5-small", "spiece.model")
    write_jsonl("in.jsonl", [text])
    cases = [
        (
            ["--tokenizer-library", "sentencepiece", "--tokenizer-model", hub_file(*t5)],
            [*pieces(*t5).encode(text), 1],
        ),
        (["--tokenizer-type", "HuggingFaceTokenizer", "--tokenizer-model", GPT2], [*ids_of(text), EOS]),
        (
            ["--tokenizer-type", "BertWordPieceLowerCase", "--vocab-file", hub_file(bert, "vocab.txt")],
            [*ids_of(text, bert), 102],
        ),
    ]
    for number, (flags, expected) in enumerate(cases):
        run(SCRIPT, "--input", "in.jsonl", "--output-prefix", f"out/{number}", "--append-eod", *flags)
        assert megatron_documents(f"out/{number}_text_document") == [expected]


def test_empty_and_list_texts_are_counted():
    write_jsonl("in.jsonl", ["kept", "", {"text": ["a", "b"]}])
    run(SCRIPT, "input=in.jsonl", TINY, "output_dir=out", "on_bad_record=skip")
    counts = manifest_of("out")["streams"][0]["counts"]
    assert (counts["read"], counts["written"], counts["dropped"]) == (3, 1, {"no tokens": 1, "not text": 1})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("dataset_impl=retmmap need_pad_id=true chunk_size=8", "must divide"),
        ("dataset_impl=retmmap", "need_pad_id=true"),
        ("tokenizer.eos_id=60000", "is not in"),
        ("--input x --tokenizer-library yttm --tokenizer-model m", "yttm tokenizer is not supported"),
        ("--input x --tokenizer-library tabular", "tabular tokenizer is not supported"),
    ],
)
def test_bad_combinations_fail_before_any_work(arguments, message):
    assert message in run(SCRIPT, *arguments.split(), TINY, "output_dir=out", fails=True)
    assert not Path("out").exists()


def test_keep_newlines_splits_as_nemos_pattern_does(punkt):
    from nltk.tokenize import punkt as nltk_punkt

    class NemoVars(nltk_punkt.PunktLanguageVars):
        _period_context_fmt = r"\S* %(SentEndChars)s \s* (?=(?P<after_tok> %(NonWord)s | (?P<next_tok>\S+) ))"

    nemo = nltk_punkt.PunktTokenizer()
    nemo._lang_vars = NemoVars()
    ours, generator = sentence_splitter(keep_newlines=True), random.Random(0)
    parts = [
        "Mr.",
        "It",
        "rains",
        "U.S.",
        "3.5",
        "end.",
        "why?",
        "no!",
        '"Stop."',
        "(so.)",
        "a.b",
        "...",
        "?!",
        "中。",
    ]
    for _ in range(400):
        text = "".join(generator.choice(parts) + generator.choice([" ", " ", "\n", "  \n\n"]) for _ in range(12))
        assert ours(text) == nemo.tokenize(text), text
    # NeMo's pattern would take hours on this.
    assert ours("中" * 1_000_000 + ". Next.") == ["中" * 1_000_000 + ". ", "Next."]


@pytest.mark.slow
def test_bos_by_key_and_as_the_originals_flags_add_it(real_data):
    import sentencepiece

    write_jsonl("in.jsonl", ["Hello"])
    model, roberta = real_data / "mistral.tokenizer.model", "FacebookAI/roberta-base"
    ids = sentencepiece.SentencePieceProcessor(model_file=str(model)).encode("Hello")
    theirs = ["--input", "in.jsonl", "--tokenizer-type"]
    cases = [
        (["input=in.jsonl", f"tokenizer.path={model}"], [1, *ids, 2]),
        (["input=in.jsonl", f"tokenizer.path={model}", "add_bos_token=false"], [*ids, 2]),
        ([*theirs, "SentencePieceTokenizer", "--tokenizer-model", model], ids),
        ([*theirs, "Llama2Tokenizer", "--tokenizer-model", model], [1, *ids]),
        ([*theirs, "HuggingFaceTokenizer", "--tokenizer-model", roberta], [0, *ids_of("Hello", roberta), 2]),
    ]
    cases.append(([*cases[-1][0], "--tokenizer-hf-no-include-special-tokens"], ids_of("Hello", roberta)))
    for number, (arguments, expected) in enumerate(cases):
        run(SCRIPT, *arguments, f"output_dir={number}")
        assert megatron_documents(f"{number}/corpus_text_document") == [expected]
