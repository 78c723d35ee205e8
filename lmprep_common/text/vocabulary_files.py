"""Builds a tokenizer.json from the older forms: GPT-2's vocab.json with merges.txt, and BERT's vocab.txt.

The bytes that come out are part of a job's identity, so even the order of the keys must stay.
"""

import re
from pathlib import Path

import orjson

from lmprep_common import UserError
from lmprep_common.text.configured_tokens import listed_tokens
from lmprep_common.text.tokenizer_json import Json, parse_json, special_token

# Merges that GPT-2's splitting cannot have taught: of a line break or a word to punctuation, or of a word's end.
_FOREIGN_MERGE = re.compile(r"^(?:[.;:)] Ċ+|[(._] [a-z]+|[a-z] [a-z]</w>)$", re.MULTILINE)
# A vocabulary such as RoBERTa's has other markers than GPT-2's too, so that none of them is plainly its EOS.
_BPE_SPECIAL_TOKENS = ("<|endoftext|>", "<s>", "</s>", "<pad>", "<unk>", "<mask>")
_BERT_SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")


def build_tokenizer_json(vocabulary: Path, merges: Path | None, lowercase: bool | None, declared: Json) -> bytes:
    """`declared` is the configuration that came with the files. Without `merges`, the vocabulary is BERT's."""
    parts = _gpt2_parts(vocabulary, merges, declared) if merges else _bert_parts(vocabulary, lowercase, declared)
    known = {token["content"] for token in parts["added_tokens"]}
    parts["added_tokens"] += [token for token in listed_tokens(declared) if token["content"] not in known]
    return orjson.dumps({"version": "1.0", "truncation": None, "padding": None} | parts)


def _gpt2_parts(vocabulary_file: Path, merges_file: Path, declared: Json) -> Json:
    vocabulary = parse_json(vocabulary_file.read_bytes(), f"tokenizer.vocab_file {vocabulary_file}")
    merges = [line for line in _lines_of(merges_file) if line and not line.startswith("#version")]
    sign = _sign_of_other_splitting(vocabulary, merges, declared)
    if sign:
        raise UserError(
            f"{merges_file} does not say how text is split before merging, and it is not as in GPT-2: {sign}. "
            "Set tokenizer.path to the model's tokenizer.json or Hub id, without tokenizer.vocab_file and merge_file."
        )
    byte_level = {
        "type": "ByteLevel",
        "add_prefix_space": bool(declared.get("add_prefix_space")),
        "trim_offsets": True,
        "use_regex": True,
    }
    return {
        "added_tokens": _entries_for(_BPE_SPECIAL_TOKENS, vocabulary),
        "normalizer": None,
        "pre_tokenizer": byte_level,
        "post_processor": None,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges},
    }


def _sign_of_other_splitting(vocabulary: dict[str, int], merges: list[str], declared: Json) -> str | None:
    tokenizer_class = declared.get("tokenizer_class") or ""
    if tokenizer_class.startswith(("Qwen", "GPTNeoX", "CLIP")):
        return f"it belongs to a {tokenizer_class}"
    foreign = _FOREIGN_MERGE.search("\n".join(merges))
    if foreign:
        return f"it has the merge `{foreign[0]}`"
    if len(merges) > 10_000 and vocabulary.keys().isdisjoint(["10", "00", "Ġ1", "Ġ2"]):
        return "it keeps digits apart"
    return None


def _bert_parts(vocabulary_file: Path, lowercase: bool | None, declared: Json) -> Json:
    vocabulary = {token: token_id for token_id, token in enumerate(_lines_of(vocabulary_file))}
    if not {"[UNK]", "[CLS]", "[SEP]"} <= vocabulary.keys():
        raise UserError(
            f"{vocabulary_file} is not a BERT vocab.txt. GPT-2's vocab.json needs tokenizer.merge_file too."
        )
    if lowercase is None:
        lowercase = declared.get("do_lower_case")
    if lowercase is None:
        lowercase = "A" not in vocabulary
    return {
        "added_tokens": _entries_for(_BERT_SPECIAL_TOKENS, vocabulary),
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": declared.get("tokenize_chinese_chars", True),
            "strip_accents": declared.get("strip_accents"),
            "lowercase": lowercase,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {
            "type": "BertProcessing",
            "cls": ["[CLS]", vocabulary["[CLS]"]],
            "sep": ["[SEP]", vocabulary["[SEP]"]],
        },
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {
            "type": "WordPiece",
            "vocab": vocabulary,
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        },
    }


def _entries_for(special_tokens: tuple[str, ...], vocabulary: dict[str, int]) -> list[Json]:
    return [special_token(token, vocabulary[token]) for token in special_tokens if token in vocabulary]


def _lines_of(path: Path) -> list[str]:
    try:
        return path.read_text("utf-8-sig").removesuffix("\n").split("\n")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text.") from None
