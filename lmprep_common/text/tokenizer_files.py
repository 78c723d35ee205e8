"""Finds a tokenizer's files, on disk or on the Hugging Face Hub, and builds tokenizer.json from the older forms."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson

from lmprep_common import UserError
from lmprep_common.settings import TokenizerSettings

_MODEL_NAMES = ("tokenizer.json", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model")
_HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*(/\w[\w.-]*)?)(/(?P<file>.+[.](json|model)))?", re.ASCII)


@dataclass
class Repository:
    """A folder or a Hub repository."""

    name: str
    on_hub: bool = False
    revision: str = "main"  # becomes its commit at the first look-up, so that all files come from that one

    def find(self, file: str) -> Path | None:
        """None only if the file is known not to exist: a network failure must not change which file is used."""
        if not self.on_hub:
            return path if (path := Path(self.name, file)).is_file() else None
        # The cache comes first: compute nodes may have no network.
        if (found := self.cached(file)) or (self._cache / ".no_exist" / self.revision / file).exists():
            return found
        from huggingface_hub import errors, hf_hub_download

        try:
            path = Path(hf_hub_download(self.name, file, revision=self.revision))
        except errors.RemoteEntryNotFoundError:
            return None
        except Exception as error:
            raise UserError(
                f"The tokenizer {self.name} is not a local path, and the Hugging Face Hub did not give its {file} at "
                f"the revision {self.revision} ({type(error).__name__}). Check the name, tokenizer.revision, the "
                "network and `hf auth login`, or use local files."
            ) from None
        self.revision = path.parents[file.count("/")].name
        return path

    def cached(self, file: str) -> Path | None:
        """By the cache's documented layout: importing the Hub's own reader takes over 0.1 s."""
        if (reference := self._cache / "refs" / self.revision).is_file():
            self.revision = reference.read_text().strip()
        return path if (path := self._cache / "snapshots" / self.revision / file).is_file() else None

    @property
    def _cache(self) -> Path:
        from huggingface_hub import constants

        return Path(constants.HF_HUB_CACHE, f"models--{self.name.replace('/', '--')}")

    def config(self, file: str) -> dict[str, Any]:
        path = self.find(file)
        return parse_json(path.read_bytes(), str(path)) if path else {}


@dataclass(frozen=True)
class TokenizerFile:
    name: str
    content: bytes  # a tokenizer.json or a SentencePiece model
    repository: Repository | None = None  # where its configuration is, if it has one


def locate(settings: TokenizerSettings) -> TokenizerFile:
    if settings.vocab_file:
        merges = Path(settings.merge_file).expanduser() if settings.merge_file else None
        content = _from_vocabulary(Path(settings.vocab_file).expanduser(), merges, settings.lowercase)
        return TokenizerFile(settings.vocab_file, content)
    if settings.merge_file or not settings.path:
        raise UserError("Give tokenizer.path, or tokenizer.vocab_file (with tokenizer.merge_file for GPT-2's pair).")
    path = Path(settings.path).expanduser()
    if path.is_file():
        beside = Repository(str(path.parent)) if path.name == "tokenizer.json" else None
        return TokenizerFile(settings.path, path.read_bytes(), beside)
    hub = _HUB_ID.fullmatch(settings.path)
    if path.is_dir():
        repository, names = Repository(str(path)), list(_MODEL_NAMES)
    elif hub and not hub["repo"].endswith((".json", ".model", ".txt")):
        repository, names = (
            Repository(hub["repo"], on_hub=True, revision=settings.revision or "main"),
            [hub["file"]] if hub["file"] else list(_MODEL_NAMES),
        )
    else:
        raise UserError(
            f"There is no tokenizer at {os.path.abspath(path)}. tokenizer.path is a file, folder or Hub id."
        )
    for name in names:
        if found := repository.find(name):
            return TokenizerFile(settings.path, found.read_bytes(), repository)
    if len(names) > 1 and (vocabulary := repository.find("vocab.json") or repository.find("vocab.txt")):
        merges = repository.find("merges.txt") if vocabulary.suffix == ".json" else None
        return TokenizerFile(settings.path, _from_vocabulary(vocabulary, merges, settings.lowercase), repository)
    raise UserError(f"{settings.path} holds no tokenizer: looked for {', '.join(names)}.")


def parse_json(content: bytes, name: str) -> dict[str, Any]:
    try:
        parsed = orjson.loads(content.decode("utf-8-sig"))
    except ValueError as error:
        raise UserError(f"{name} is not valid JSON: {error}.") from None
    if not isinstance(parsed, dict):
        raise UserError(f"{name} does not hold a JSON object.")
    return parsed


def special_token(content: str, token_id: int) -> dict[str, Any]:
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": token_id, "content": content, "special": True, **flags}


def _from_vocabulary(vocabulary: Path, merges: Path | None, lowercase: bool | None) -> bytes:
    if merges:
        parts = _gpt2(parse_json(vocabulary.read_bytes(), f"tokenizer.vocab_file {vocabulary}"), merges)
    else:
        parts = _bert(vocabulary, lowercase)
    return orjson.dumps({"version": "1.0", "truncation": None, "padding": None} | parts)


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text("utf-8-sig").removesuffix("\n").split("\n")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text.") from None


def _gpt2(vocabulary: dict[str, int], merges: Path) -> dict[str, Any]:
    pairs = [line for line in _lines(merges) if line and not line.startswith("#version")]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    specials = [token for token in ["<|endoftext|>"] if token in vocabulary]
    # A vocabulary such as RoBERTa's has other markers too, so that none of them is plainly its EOS.
    specials += [token for token in ("<s>", "</s>", "<pad>", "<unk>", "<mask>") if token in vocabulary]
    return {
        "added_tokens": [special_token(token, vocabulary[token]) for token in specials],
        "normalizer": None,
        "pre_tokenizer": byte_level,
        "post_processor": None,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": pairs},
    }


def _bert(path: Path, lowercase: bool | None) -> dict[str, Any]:
    vocabulary = {token: token_id for token_id, token in enumerate(_lines(path))}
    if not {"[UNK]", "[CLS]", "[SEP]"} <= vocabulary.keys():
        raise UserError(f"{path} is not a BERT vocab.txt. GPT-2's vocab.json needs tokenizer.merge_file too.")
    if lowercase is None:
        lowercase = "A" not in vocabulary
    specials = [token for token in ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]") if token in vocabulary]
    markers = {role: [token, vocabulary[token]] for role, token in (("cls", "[CLS]"), ("sep", "[SEP]"))}
    normalizer = {"clean_text": True, "handle_chinese_chars": True, "strip_accents": None, "lowercase": lowercase}
    model = {"unk_token": "[UNK]", "continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    return {
        "added_tokens": [special_token(token, vocabulary[token]) for token in specials],
        "normalizer": {"type": "BertNormalizer", **normalizer},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", **markers},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {"type": "WordPiece", "vocab": vocabulary, **model},
    }
