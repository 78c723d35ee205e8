"""The tokenizer that a user names for token files which do not carry their own."""

import functools
from typing import ClassVar

from lmprep_common.settings import TokenizerSettings
from lmprep_common.storage.manifest import TokenizerFacts
from lmprep_common.text.loading import load_tokenizer
from lmprep_common.text.tokenizer import Tokenizer


class GivenTokenizer:
    """The `tokenizer.*` keys of a command that reads tokens. The tokenizer is loaded on first use."""

    _latest: ClassVar["GivenTokenizer | None"] = None

    def __init__(self, settings: TokenizerSettings) -> None:
        self._settings = settings
        self.is_named = bool(settings.path or settings.vocab_file)
        self.eos_keys = TokenizerSettings(eos_id=settings.eos_id, eos_token=settings.eos_token)

    @classmethod
    def of(cls, settings: TokenizerSettings | None) -> "GivenTokenizer":
        """The same object for the same `settings` object, so that a command loads it once for all its inputs."""
        if settings is None:
            return cls(TokenizerSettings())
        if cls._latest is None or cls._latest._settings is not settings:
            cls._latest = cls(settings)
        return cls._latest

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self._settings, engine="reference")

    @functools.cached_property
    def facts(self) -> TokenizerFacts:
        return self.tokenizer.facts()
