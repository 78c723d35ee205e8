"""What happens to a text before a script sees it: ftfy's repairs and Unicode normalization."""

import functools
import logging
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from typing import Any

log = logging.getLogger(__name__)


class Cleaner:
    """`fix` applies ftfy if `use_ftfy`, and the Unicode normal form `normalizer` with or without it."""

    def __init__(self, use_ftfy: bool, normalizer: Any, engine: str = "auto") -> None:
        self.use_ftfy, self.normalizer = use_ftfy, normalizer
        self.fix: Callable[[str], str] = functools.partial(unicodedata.normalize, normalizer) if normalizer else str
        self._shortcut = None
        if use_ftfy:
            import ftfy  # on use, for start-up time

            from lmprep_common.text.ftfy_shortcut import CHECKED_FTFY_VERSIONS, Shortcut

            self.fix = functools.partial(ftfy.fix_text, normalization=normalizer)
            if engine == "auto" and ftfy.__version__ in CHECKED_FTFY_VERSIONS:
                self._shortcut = Shortcut(normalizer)
                self.fix = self._shortcut.fix
            elif engine == "auto":
                log.warning("ftfy %s is unchecked, so all text goes through it, slowly.", ftfy.__version__)

    def fix_batch(self, texts: list[Any]) -> list[Any]:
        """The texts are all `str` or all valid UTF-8, and stay so."""
        shortcut = self._shortcut if self._shortcut and self.fix == self._shortcut.fix else None  # a script may set it
        if texts and isinstance(texts[0], bytes):
            return shortcut.fix_utf8(texts) if shortcut else [self.fix(text.decode()).encode() for text in texts]
        if shortcut:
            with suppress(UnicodeEncodeError):  # a lone surrogate
                fixed = shortcut.fix_utf8(given := list(map(str.encode, texts)))
                return [
                    text if new is old else new.decode() for text, old, new in zip(texts, given, fixed, strict=True)
                ]
        return list(texts if self.fix is str else map(self.fix, texts))
