"""The flags of the scripts that ours replace, as tables for `lm.main`."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lmprep_common import UserError
from lmprep_common.steps.source import is_one_file


@dataclass
class OriginalFlags:
    """The flags of the script that ours replaces.

    In `table`, "key" takes one value, "key*" takes several, and "key=value" is a switch. `defaults` are the
    original's, and apply once any flag is used. `adjust` may rework the result.
    """

    table: Mapping[str, str] = field(default_factory=dict)
    defaults: Mapping[str, str] = field(default_factory=dict)
    required: Sequence[str] = ()
    adjust: Callable[[dict[str, Any]], None] = lambda values: None


# What the originals do, where lmprep's own defaults differ. It depends on the library that they tokenize with.
_AS_ANY_ORIGINAL = {"tokenizer.declared_eos": "true", "max_unknown_share": "1"}
_AS_TRANSFORMERS = {**_AS_ANY_ORIGINAL, "special_tokens": "match"}
_AS_SENTENCEPIECE = {**_AS_ANY_ORIGINAL, "special_tokens": "text", "tokenizer.added_tokens": "false"}
_SENTENCEPIECE_TYPES = ("SentencePieceTokenizer", "GPTSentencePieceTokenizer", "Llama2Tokenizer")

CEREBRAS = OriginalFlags(
    {
        "--input_path": "input*",
        "--output_dir": "output_dir",
        "--tokenizer": "tokenizer.path",
        "--eos_id": "tokenizer.eos_id",
        "--normalizer": "normalizer",
        "--no_ftfy": "ftfy=false",
        "--overwrite_output": "overwrite=true",
        "--rank": "rank",
        "--world_size": "world_size",
        "--no_artifacts": "no_artifacts=true",
    },
    defaults={"rank": "0", **_AS_TRANSFORMERS},
    required=["--input_path"],
)

GLUONNLP = OriginalFlags(
    {
        "-i": "input",
        "--input": "input",
        "-o": "output_dir",
        "--output": "output_dir",
        "--num_process": "workers",
        "--shuffle": "shuffle=true",
    },
    defaults={"output_dir": "openwebtext"},
    required=["--input"],
)


def _adjust_pre_tokenize(values: dict[str, Any]) -> None:
    """--output_file is the .npy to write for one file, and the folder to write in otherwise."""
    output = values.pop("output_file", None)
    if not output:
        return
    if is_one_file(values.get("input")):
        values["output_dir"] = os.path.dirname(output) or "."
        values["prefix"] = os.path.basename(output).removesuffix(".npy")
    else:
        values["output_dir"] = output


PRE_TOKENIZE = OriginalFlags(
    {
        "--input": "input",
        "--json-key": "text_key",
        "--sp_model_file": "tokenizer.path",
        "--add_bos_token": "add_bos_token=true",
        "--add_eos_token": "add_eos_token=true",
        "--output_file": "output_file",
        "--prefix": "prefix",
        "--token_per_file": "token_per_file",
        "--workers": "workers",
        "--random_seed": "random_seed",
    },
    defaults={"add_bos_token": "false", "add_eos_token": "false", "prefix": "wiki_zh", **_AS_SENTENCEPIECE},
    required=["--input"],
    adjust=_adjust_pre_tokenize,
)


def _adjust_megatron(values: dict[str, Any]) -> None:
    """Sorts out the flags that do not map to one key."""
    values.pop("no effect", None)
    output_prefix = values.pop("output-prefix", None)
    if output_prefix:
        values["output_dir"] = os.path.dirname(output_prefix) or "."
        values["prefix"] = os.path.basename(output_prefix)
    if values.pop("preproc-folder", None):
        values.setdefault("files_filter", "**/*.json*")
    if values.get("input_format") == "lines":
        values["json_keys"] = ["text"]
    if values.pop("lang", "english") != "english":
        raise UserError("Only --lang english is supported.")
    _choose_tokenizer(values, library=values.pop("library", None), kind=values.pop("type", ""))


def _choose_tokenizer(values: dict[str, Any], library: str | None, kind: str) -> None:
    """Sets the keys for NeMo's --tokenizer-library, and for its own and Megatron-LM's --tokenizer-type."""
    if library not in (None, "megatron", "huggingface", "sentencepiece") or kind in ("TikTokenizer", "NullTokenizer"):
        raise UserError(
            f"The {library or kind} tokenizer is not supported. Use a tokenizer.json or SentencePiece model."
        )
    is_sentencepiece = library == "sentencepiece" or kind in _SENTENCEPIECE_TYPES
    if is_sentencepiece:
        values.update(_AS_SENTENCEPIECE)
    if kind == "Llama2Tokenizer":
        values["add_bos_token"] = "true"
    if kind == "HuggingFaceTokenizer":
        values.setdefault("own_markers", "true")

    if is_sentencepiece or kind in ("", "HuggingFaceTokenizer"):
        has_file = "tokenizer.path" in values or "tokenizer.vocab_file" in values
        if (library or kind) and not has_file:
            raise UserError(f"The {library or kind} tokenizer needs --tokenizer-model or --tokenizer-type.")
    elif kind == "GPT2BPETokenizer" or kind.startswith("megatron-gpt"):
        values["tokenizer.path"] = "openai-community/gpt2"
    elif kind.startswith(("BertWordPiece", "megatron-bert", "biomegatron-bert")):
        is_uncased = kind.endswith(("LowerCase", "uncased"))
        values["tokenizer.path"] = "google-bert/bert-large-uncased" if is_uncased else "google-bert/bert-large-cased"
        values["tokenizer.lowercase"] = str(is_uncased)
    else:
        values["tokenizer.path"] = kind

    if "tokenizer.vocab_file" not in values:
        values.pop("tokenizer.merge_file", None)
    elif library == "huggingface" and kind.endswith("cased"):
        values["tokenizer.lowercase"] = str(kind.endswith("uncased"))


MEGATRON = OriginalFlags(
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
        "--tokenizer-hf-no-include-special-tokens": "own_markers=false",
        "--tokenizer-hf-include-special-tokens": "own_markers=true",
        # We always keep the order, and use the fast tokenizer.
        "--partitions": "no effect",
        "--delimiter": "no effect",
        "--keep-sequential-samples": "no effect=true",
        "--use-fast": "no effect=true",
    },
    defaults={"add_bos_token": "false", "append_eod": "false", **_AS_TRANSFORMERS},
    required=["--input"],
    adjust=_adjust_megatron,
)
