"""Finds a tokenizer's files, on disk or on the Hugging Face Hub, and builds tokenizer.json from the older forms."""

import logging
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson

from lmprep_common import UserError
from lmprep_common.settings import TokenizerSettings

log = logging.getLogger(__name__)

_MODEL_NAMES = ("tokenizer.json", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model")
_HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*(/\w[\w.-]*)?)(/(?P<file>.+[.](json|model)))?", re.ASCII)
# Merges that GPT-2's splitting cannot have taught: of a line break or a word to punctuation, or of a word's end.
_FOREIGN_MERGE = re.compile(r"^(?:[.;:)] Ċ+|[(._] [a-z]+|[a-z] [a-z]</w>)$", re.MULTILINE)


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
            # A mirror's 404 does not say what is missing. It is the file, if the revision gave others.
            response: Any = getattr(error.__cause__, "response", None)
            is_bare_404 = (
                response is not None and response.status_code == 404 and "X-Error-Code" not in response.headers
            )
            if is_bare_404 and (self._cache / "snapshots" / self.revision).is_dir():
                return None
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

    def declarations(self) -> dict[str, Any]:
        """tokenizer_config.json, with what transformers takes from a folder's older files."""
        declared = self.config("tokenizer_config.json")
        if self.on_hub:
            return declared
        roles = self.config("special_tokens_map.json")
        if "added_tokens_decoder" in declared:
            return roles | {key: value for key, value in declared.items() if value is not None}
        declared |= roles
        special = [content_of(value) for key, value in declared.items() if key.endswith("_token")]
        special += map(content_of, declared.get("additional_special_tokens") or [])
        added = self.config("added_tokens.json").items()
        return declared | {"added_tokens_decoder": {i: {"content": t, "special": t in special} for t, i in added}}


@dataclass(frozen=True)
class TokenizerFile:
    name: str
    content: bytes  # a tokenizer.json or a SentencePiece model
    repository: Repository | None = None  # where its configuration is, if it has one
    is_bare: bool = False  # a file that was named itself. A SentencePiece model then keeps its own markers


def locate(settings: TokenizerSettings) -> TokenizerFile:
    file = _locate(settings)
    if settings.revision and not (file.repository and file.repository.on_hub):
        raise UserError(f"tokenizer.revision is for a tokenizer on the Hugging Face Hub, but {file.name} is local.")
    return file


def _locate(settings: TokenizerSettings) -> TokenizerFile:
    if settings.vocab_file:
        merges = Path(settings.merge_file).expanduser() if settings.merge_file else None
        content = _from_vocabulary(Path(settings.vocab_file).expanduser(), merges, settings.lowercase, {})
        return TokenizerFile(settings.vocab_file, content)
    if settings.merge_file or not settings.path:
        raise UserError("Give tokenizer.path, or tokenizer.vocab_file (with tokenizer.merge_file for GPT-2's pair).")
    path = Path(settings.path).expanduser()
    if path.is_file():
        beside = Repository(str(path.parent)) if path.name in _MODEL_NAMES else None
        return TokenizerFile(settings.path, path.read_bytes(), beside, is_bare=True)
    hub = _HUB_ID.fullmatch(settings.path)
    if path.is_dir():
        repository, names = Repository(str(path)), list(_MODEL_NAMES)
    elif hub and not hub["repo"].endswith((".json", ".model", ".txt")):
        repository = Repository(hub["repo"], on_hub=True, revision=settings.revision or "main")
        names = [hub["file"]] if hub["file"] else list(_MODEL_NAMES)
    else:
        raise UserError(
            f"There is no tokenizer at {os.path.abspath(path)}. tokenizer.path is a file, folder or Hub id."
        )
    for name in names:
        try:
            found = repository.find(name)
        except UserError as error:
            return _only_cached(repository, names, error)
        if found:
            return TokenizerFile(settings.path, found.read_bytes(), repository, is_bare=len(names) == 1)
    if len(names) > 1 and (vocabulary := repository.find("vocab.json") or repository.find("vocab.txt")):
        merges = repository.find("merges.txt") if vocabulary.suffix == ".json" else None
        content = _from_vocabulary(vocabulary, merges, settings.lowercase, repository.declarations())
        return TokenizerFile(settings.path, content, repository)
    raise UserError(f"{settings.path} holds no tokenizer: looked for {', '.join(names)}.")


def _only_cached(repository: Repository, names: list[str], error: UserError) -> TokenizerFile:
    """A cached SentencePiece model, if the user has declared the Hub out of reach. A tokenizer.json could differ."""
    from huggingface_hub import constants

    if not (found := next(filter(None, map(repository.cached, names)), None)):
        raise error
    if not constants.HF_HUB_OFFLINE:
        raise UserError(f"{error} Or use the cached model: tokenizer.path={repository.name}/{found.name}")
    log.warning("Offline, so %s is its cached %s. A tokenizer.json may number otherwise.", repository.name, found.name)
    is_bare = not repository.cached("tokenizer_config.json")
    return TokenizerFile(repository.name, found.read_bytes(), repository, is_bare)


def content_of(token: Any) -> str | None:
    """Configurations give a token as its text, or as an object."""
    return token.get("content") if isinstance(token, dict) else token if isinstance(token, str) else None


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


def _from_vocabulary(vocabulary: Path, merges: Path | None, lowercase: bool | None, declared: dict[str, Any]) -> bytes:
    if merges:
        parts = _gpt2(parse_json(vocabulary.read_bytes(), f"tokenizer.vocab_file {vocabulary}"), merges, declared)
    else:
        parts = _bert(vocabulary, declared.get("do_lower_case") if lowercase is None else lowercase, declared)
    known = {token["content"] for token in parts["added_tokens"]}
    for token_id, token in sorted((int(i), token) for i, token in declared.get("added_tokens_decoder", {}).items()):
        if token["content"] not in known:
            plain = special_token(token["content"], token_id)
            parts["added_tokens"].append({key: token.get(key, default) for key, default in plain.items()})
    return orjson.dumps({"version": "1.0", "truncation": None, "padding": None} | parts)


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text("utf-8-sig").removesuffix("\n").split("\n")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text.") from None


def _gpt2(vocabulary: dict[str, int], merges: Path, declared: dict[str, Any]) -> dict[str, Any]:
    pairs = [line for line in _lines(merges) if line and not line.startswith("#version")]
    if sign := _sign_of_other_splitting(vocabulary, pairs, declared):
        raise UserError(
            f"{merges} does not say how text is split before merging, and it is not as in GPT-2: {sign}. "
            "Set tokenizer.path to the model's tokenizer.json or Hub id, without tokenizer.vocab_file and merge_file."
        )
    prefix_space = bool(declared.get("add_prefix_space"))
    byte_level = {"type": "ByteLevel", "add_prefix_space": prefix_space, "trim_offsets": True, "use_regex": True}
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


def _sign_of_other_splitting(vocabulary: dict[str, int], pairs: list[str], declared: dict[str, Any]) -> str | None:
    if (kind := declared.get("tokenizer_class") or "").startswith(("Qwen", "GPTNeoX", "CLIP")):
        return f"it belongs to a {kind}"
    if foreign := _FOREIGN_MERGE.search("\n".join(pairs)):
        return f"it has the merge `{foreign[0]}`"
    if len(pairs) > 10_000 and vocabulary.keys().isdisjoint(["10", "00", "Ġ1", "Ġ2"]):
        return "it keeps digits apart"
    return None


def _bert(path: Path, lowercase: bool | None, declared: dict[str, Any]) -> dict[str, Any]:
    vocabulary = {token: token_id for token_id, token in enumerate(_lines(path))}
    if not {"[UNK]", "[CLS]", "[SEP]"} <= vocabulary.keys():
        raise UserError(f"{path} is not a BERT vocab.txt. GPT-2's vocab.json needs tokenizer.merge_file too.")
    if lowercase is None:
        lowercase = "A" not in vocabulary
    specials = [token for token in ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]") if token in vocabulary]
    markers = {role: [token, vocabulary[token]] for role, token in (("cls", "[CLS]"), ("sep", "[SEP]"))}
    normalizer = {"clean_text": True, "handle_chinese_chars": True, "strip_accents": None, "lowercase": lowercase}
    normalizer["handle_chinese_chars"] = declared.get("tokenize_chinese_chars", True)
    normalizer["strip_accents"] = declared.get("strip_accents")
    model = {"unk_token": "[UNK]", "continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    return {
        "added_tokens": [special_token(token, vocabulary[token]) for token in specials],
        "normalizer": {"type": "BertNormalizer", **normalizer},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", **markers},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {"type": "WordPiece", "vocab": vocabulary, **model},
    }
