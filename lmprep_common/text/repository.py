"""The place that holds a tokenizer's files: a folder, or a repository on the Hugging Face Hub."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lmprep_common import UserError
from lmprep_common.text.tokenizer_json import Json, parse_json


@dataclass
class Repository:
    name: str  # a folder's path, or a Hub id
    on_hub: bool = False
    revision: str = "main"  # becomes its commit at the first look-up, so that all files come from that one

    def find(self, file: str) -> Path | None:
        """The file's path. None means that it is known not to exist: a network failure must not change the choice."""
        if not self.on_hub:
            return _if_file(Path(self.name, file))
        # The cache comes first: compute nodes may have no network.
        cached = self.cached(file)
        if cached:
            return cached
        if (self._cache / ".no_exist" / self.revision / file).exists():
            return None
        return self._download(file)

    def cached(self, file: str) -> Path | None:
        """The file's path in the Hub's cache, by its documented layout. Importing the Hub's reader takes over 0.1 s."""
        branch = self._cache / "refs" / self.revision
        if branch.is_file():
            self.revision = branch.read_text().strip()
        return _if_file(self._cache / "snapshots" / self.revision / file)

    def config(self, file: str) -> Json:
        """The object in a JSON file, or an empty one if there is no such file."""
        path = self.find(file)
        if path is None:
            return {}
        return parse_json(path.read_bytes(), str(path))

    @functools.cached_property
    def declarations(self) -> Json:
        """The content of tokenizer_config.json, with what transformers takes from a folder's older files."""
        declared = self.config("tokenizer_config.json")
        if self.on_hub:
            return declared
        roles = self.config("special_tokens_map.json")
        if "added_tokens_decoder" in declared:
            return roles | {key: value for key, value in declared.items() if value is not None}
        declared |= roles
        declared["is_from_older_files"] = True  # these yield to a tokenizer.json, whereas the newer form overrides it
        special = _special_tokens_in(declared)
        declared["added_tokens_decoder"] = {
            token_id: {"content": token, "special": token in special}
            for token, token_id in self.config("added_tokens.json").items()
        }
        return declared

    @property
    def _cache(self) -> Path:
        from huggingface_hub import constants

        return Path(constants.HF_HUB_CACHE, f"models--{self.name.replace('/', '--')}")

    def _download(self, file: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download

        try:
            path = Path(hf_hub_download(self.name, file, revision=self.revision))
        except errors.RemoteEntryNotFoundError:
            return None
        except Exception as error:
            # A mirror's 404 does not say what is missing. It is the file, if the revision gave others.
            if _is_unexplained_404(error) and (self._cache / "snapshots" / self.revision).is_dir():
                return None
            raise UserError(
                f"The tokenizer {self.name} is not a local path, and the Hugging Face Hub did not give its {file} at "
                f"the revision {self.revision} ({type(error).__name__}). Check the name, tokenizer.revision, the "
                "network and `hf auth login`, or use local files."
            ) from None
        snapshot = path.parents[file.count("/")]
        self.revision = snapshot.name
        return path


def content_of(token: Any) -> str | None:
    """The text of a token in a configuration, which gives either that text or an object."""
    if isinstance(token, dict):
        return token.get("content")
    if isinstance(token, str):
        return token
    return None


def _special_tokens_in(declared: Json) -> set[str | None]:
    named = [token for key, token in declared.items() if key.endswith("_token")]
    additional = declared.get("additional_special_tokens") or []
    return {content_of(token) for token in [*named, *additional]}


def _if_file(path: Path) -> Path | None:
    return path if path.is_file() else None


def _is_unexplained_404(error: Exception) -> bool:
    response = getattr(error.__cause__, "response", None)
    return response is not None and response.status_code == 404 and "X-Error-Code" not in response.headers
