"""Finds the file that the `tokenizer` keys name, on disk or on the Hugging Face Hub."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from lmprep_common import UserError
from lmprep_common.settings import TokenizerSettings
from lmprep_common.text.repository import Repository
from lmprep_common.text.tokenizer_json import Json
from lmprep_common.text.vocabulary_files import build_tokenizer_json

# A repository gives the first of these that it has.
_USUAL_NAMES = ("tokenizer.json", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model")
_TEKKEN = "tekken.json"
_HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*(/\w[\w.-]*)?)(/(?P<file>.+[.](json|model)))?", re.ASCII)


@dataclass(frozen=True)
class TokenizerFile:
    name: str  # what the user calls it
    content: bytes  # a tokenizer.json, a tekken.json or a SentencePiece model
    repository: Repository | None = None  # where its configuration is, if it has one
    is_bare: bool = False  # the user named the file itself. A SentencePiece model then keeps its own markers
    is_built: bool = False  # `content` was made from vocab.json and merges.txt, or from vocab.txt
    markers: Json = field(default_factory=dict)  # those that its format fixes, by the keys of a configuration


def locate(settings: TokenizerSettings) -> TokenizerFile:
    if settings.vocab_file:
        file = _from_vocab_file(settings.vocab_file, settings)
    elif settings.path and not settings.merge_file:
        file = _from_path(settings.path, settings)
    else:
        raise UserError("Give tokenizer.path, or tokenizer.vocab_file (with tokenizer.merge_file for GPT-2's pair).")
    if settings.revision and not (file.repository and file.repository.on_hub):
        raise UserError(f"tokenizer.revision is for a tokenizer on the Hugging Face Hub, but {file.name} is local.")
    return file


def json_at_hand(name: str) -> Path | None:
    """The JSON file that a `tokenizer.path` probably means, if that is on disk or in the Hub's cache already."""
    path = Path(name).expanduser()
    hub_id = _HUB_ID.fullmatch(name)
    if path.is_file():
        found: Path | None = path
    elif path.is_dir() or not hub_id:
        found = Repository(str(path)).find("tokenizer.json")
    else:
        found = Repository(hub_id["repo"], on_hub=True).cached(hub_id["file"] or "tokenizer.json")
    return found if found and found.suffix == ".json" else None


def _from_vocab_file(name: str, settings: TokenizerSettings) -> TokenizerFile:
    merges = Path(settings.merge_file).expanduser() if settings.merge_file else None
    return TokenizerFile(name, build_tokenizer_json(Path(name).expanduser(), merges, settings.lowercase, {}))


def _from_path(name: str, settings: TokenizerSettings) -> TokenizerFile:
    path = Path(name).expanduser()
    if path.is_file():
        beside = Repository(str(path.parent)) if path.name in _USUAL_NAMES else None
        return TokenizerFile(name, path.read_bytes(), beside, is_bare=True)
    if path.is_dir():
        return _from_repository(name, Repository(str(path)), settings.lowercase)
    hub_id = _HUB_ID.fullmatch(name)
    if not hub_id or hub_id["repo"].endswith((".json", ".model", ".txt")):
        raise UserError(
            f"There is no tokenizer at {os.path.abspath(path)}. tokenizer.path is a file, folder or Hub id."
        )
    repository = Repository(hub_id["repo"], on_hub=True, revision=settings.revision or "main")
    if not hub_id["file"]:
        return _from_repository(name, repository, settings.lowercase)
    found = repository.find(hub_id["file"])
    if not found:
        raise UserError(f"{name} holds no tokenizer: looked for {hub_id['file']}.")
    return TokenizerFile(name, found.read_bytes(), repository, is_bare=True)


def _from_repository(name: str, repository: Repository, lowercase: bool | None) -> TokenizerFile:
    for file_name in _USUAL_NAMES:
        try:
            found = repository.find(file_name)
        except UserError as error:
            raise UserError(f"{error}{_offer_of_cached_files(repository)}") from None
        if found:
            return TokenizerFile(name, found.read_bytes(), repository)
    vocabulary = repository.find("vocab.json") or repository.find("vocab.txt")
    if vocabulary:
        merges = repository.find("merges.txt") if vocabulary.suffix == ".json" else None
        content = build_tokenizer_json(vocabulary, merges, lowercase, repository.declarations)
        return TokenizerFile(name, content, repository, is_built=True)
    tekken = repository.find(_TEKKEN)
    if tekken:
        return TokenizerFile(name, tekken.read_bytes(), repository)
    looked_for = ", ".join([*_USUAL_NAMES, "vocab.json", "vocab.txt", _TEKKEN])
    raise UserError(f"{name} holds no tokenizer: looked for {looked_for}.")


def _offer_of_cached_files(repository: Repository) -> str:
    """Cached files are never taken unasked, since a tokenizer.json that is out of reach may number tokens otherwise."""
    for file_name in (*_USUAL_NAMES, _TEKKEN):
        cached = repository.cached(file_name)
        if cached:
            return f" Or use the cached {file_name}: tokenizer.path={cached.parent}"
    return ""
