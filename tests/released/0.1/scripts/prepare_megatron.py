"""Text to the .bin and .idx pair that Megatron-LM and NeMo read: one pair for each JSON key.

    python scripts/prepare_megatron.py dataset=fineweb_edu tokenizer=neox
    python scripts/prepare_megatron.py input=my/corpus.jsonl json_keys=[text,title] split_sentences=true

A record is {"text": "..."}, or a line of a .txt file. The input's order is kept: Megatron shuffles as it trains.
"""

import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from lmprep_common import UserError
from lmprep_common.command.main import OriginalFlags, run_preparation
from lmprep_common.formats import megatron
from lmprep_common.formats.corpus import Written
from lmprep_common.reading.inputs import find_inputs, format_of
from lmprep_common.running.job import Drop, Fields, Job, JobCorpus, read_options
from lmprep_common.settings import TokenSettings, at_least, one_of
from lmprep_common.text.cleaning import Cleaner
from lmprep_common.text.sentences import sentence_splitter
from lmprep_common.text.tokenizer import Markers, load_tokenizer


@dataclass(kw_only=True)
class Settings(TokenSettings):
    """A field with a default, added here, is a new key. The defaults of these are in conf/prepare_megatron.yaml."""

    prefix: str
    json_keys: list[str] | None
    files_filter: str | None
    append_eod: bool
    split_sentences: bool
    keep_newlines: bool
    need_pad_id: bool
    retrieval_db: bool
    dataset_impl: str = one_of("mmap", "lazy", "cached", "retmmap")
    chunk_size: int = at_least(1)
    chunk_stride_size: int = at_least(1)
    log_interval: int | None = at_least(1)


def process_document(text: str, fields: Fields, settings: Settings) -> str | Drop:
    """Gets the cleaned text and the whole record. Returns the text to tokenize, or Drop("a reason")."""
    return text


def build_job(settings: Settings) -> Job:
    keys = list(dict.fromkeys(settings.json_keys or [settings.text_key]))
    level = "sentence" if settings.split_sentences else "document"
    inputs = find_inputs(settings, lambda name: format_of(name, settings.input_format, "lines"), settings.files_filter)
    tokenizer = load_tokenizer(settings.tokenizer, settings.special_tokens, settings.engine, settings.need_pad_id)
    markers = Markers(after=[tokenizer.eos_id] if settings.append_eod else [])
    split = sentence_splitter(settings.keep_newlines) if settings.split_sentences else lambda text: [text]
    chunking = chunking_for(settings, tokenizer.pad_id)

    def encode(text: str) -> list[np.ndarray]:
        sequences = [ids for ids in map(tokenizer.encode, split(text)) if len(ids)]
        if sequences:  # the EOD joins the last sentence; a document without tokens is dropped
            sequences[-1] = markers.around(sequences[-1])
        return [chunking.pad(ids) for ids in sequences] if chunking else sequences

    def write(corpus: JobCorpus) -> Written:
        files = megatron.write(f"{settings.prefix}_{corpus.key}_{level}", corpus, settings.dataset_impl, chunking)
        return Written("megatron", files, corpus.rows())

    return Job(
        inputs=inputs,
        reading=read_options(settings, *keys, join_lists=False, strip_lines=True),
        clean=Cleaner(settings.ftfy, settings.normalizer, settings.engine),
        process=lambda text, fields: process_document(text, fields, settings),
        encode=encode,
        write=write,
        dtype=megatron.dtype_for(tokenizer.vocab_size, tokenizer.max_id, settings.dataset_impl),
        tokenizer=tokenizer,
        markers=markers,
        prefix=settings.prefix,
        file_patterns=[f"{settings.prefix}_{key}_{level}.{ending}" for key in keys for ending in ("bin", "idx")],
        recipe={
            "sentences": settings.split_sentences,
            "keep_newlines": settings.keep_newlines,
            "chunking": chunking and chunking.describe(),
        },
        libraries=["nltk"] if settings.split_sentences else [],
    )


def chunking_for(settings: Settings, pad_id: int | None) -> megatron.Chunking | None:
    if settings.dataset_impl != "retmmap":
        if settings.retrieval_db:
            raise UserError("retrieval_db=true needs dataset_impl=retmmap.")
        return None
    if pad_id is None:
        raise UserError("dataset_impl=retmmap pads its chunks, so it needs need_pad_id=true.")
    if settings.chunk_size % settings.chunk_stride_size:
        raise UserError(f"chunk_stride_size={settings.chunk_stride_size} must divide chunk_size={settings.chunk_size}.")
    return megatron.Chunking(settings.chunk_size, settings.chunk_stride_size, settings.retrieval_db, pad_id)


def adjust_flags(values: dict[str, Any]) -> None:
    """Sorts out the flags that do not map to one key: the output prefix, and NeMo's and Megatron-LM's tokenizers."""
    if output_prefix := values.pop("output-prefix", None):
        folder, values["prefix"] = os.path.split(output_prefix)
        values["output_dir"] = folder or "."
    if values.pop("preproc-folder", None):
        values.setdefault("files_filter", "**/*.json*")
    if values.get("input_format") == "lines":
        values["json_keys"] = ["text"]
    if values.pop("lang", "english") != "english":
        raise UserError("Only --lang english is supported.")
    library, kind = values.pop("library", None), values.pop("type", None)
    if library not in (None, "megatron", "huggingface", "sentencepiece") or kind in (
        "TikTokenizer",
        "NullTokenizer",
    ):
        raise UserError(
            f"The {library or kind} tokenizer is not supported. Use a tokenizer.json or SentencePiece model."
        )
    if library == "sentencepiece" or kind in (None, "HuggingFaceTokenizer", *SENTENCEPIECE_TYPES):
        if not {"tokenizer.path", "tokenizer.vocab_file"} & values.keys() and (library or kind):
            raise UserError(f"The {library or kind} tokenizer needs --tokenizer-model or --tokenizer-type.")
    elif kind == "GPT2BPETokenizer" or kind.startswith("megatron-gpt"):
        values["tokenizer.path"] = "openai-community/gpt2"
    elif kind.startswith(("BertWordPiece", "megatron-bert", "biomegatron-bert")):
        is_uncased = kind.endswith(("LowerCase", "uncased"))
        values["tokenizer.path"] = f"google-bert/bert-large-{'uncased' if is_uncased else 'cased'}"
        values["tokenizer.lowercase"] = str(is_uncased)
    else:
        values["tokenizer.path"] = kind
    if "tokenizer.vocab_file" not in values:
        values.pop("tokenizer.merge_file", None)
    elif library == "huggingface" and str(kind).endswith("cased"):
        values["tokenizer.lowercase"] = str(str(kind).endswith("uncased"))
    values.pop("no effect", None)


SENTENCEPIECE_TYPES = ("SentencePieceTokenizer", "GPTSentencePieceTokenizer", "Llama2Tokenizer")
FLAGS = OriginalFlags(
    {
        "--input": "input",
        "--preproc-folder": "preproc-folder=true",
        "--files-filter": "files_filter",
        "--json-keys": "json_keys*",
        "--text_file": "input_format=lines",
        "--split-sentences": "split_sentences=true",
        "--keep-newlines": "keep_newlines=true",
        "--apply-ftfy": "ftfy=true",
        "--tokenizer-library": "library",
        "--tokenizer-type": "type",
        "--tokenizer-model": "tokenizer.path",
        "--vocab-file": "tokenizer.vocab_file",
        "--merge-file": "tokenizer.merge_file",
        "--append-eod": "append_eod=true",
        "--need-pad-id": "need_pad_id=true",
        "--output-prefix": "output-prefix",
        "--dataset-impl": "dataset_impl",
        "--retrieval-db": "retrieval_db=true",
        "--chunk_size": "chunk_size",
        "--chunk_stride_size": "chunk_stride_size",
        "--workers": "workers",
        "--log-interval": "log_interval",
        "--lang": "lang",
        # We always keep the order, use the fast tokenizer, and leave out its own markers.
        "--partitions": "no effect",
        "--delimiter": "no effect",
        "--keep-sequential-samples": "no effect=true",
        "--use-fast": "no effect=true",
        "--tokenizer-hf-no-include-special-tokens": "no effect=true",
    },
    defaults={"append_eod": "false"},
    required=["--input"],
    adjust=adjust_flags,
)


def main() -> None:
    run_preparation("prepare_megatron", Settings, build_job, FLAGS)


if __name__ == "__main__":
    main()
