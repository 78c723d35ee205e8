"""What happens to a text before a script sees it: ftfy's repairs and Unicode normalization."""

import unicodedata
from typing import Any

from lmprep_common.text.versions import are_checked


class Cleaner:
    """Applies ftfy if `use_ftfy`, and the Unicode normal form `normalizer` with or without it.

    With `engine="auto"`, ftfy itself gets only the lines that need it. The result is the same.
    """

    def __init__(self, use_ftfy: bool, normalizer: Any, engine: str = "auto") -> None:
        self.use_ftfy = use_ftfy
        self.normalizer = normalizer
        self._shortcut = None
        if use_ftfy and engine == "auto" and are_checked("ftfy"):
            from lmprep_common.text.ftfy_shortcut import Shortcut  # on use, for start-up time

            self._shortcut = Shortcut(normalizer)

    def fix(self, text: str) -> str:
        if self._shortcut:
            return self._shortcut.fix(text)
        if self.use_ftfy:
            import ftfy  # on use, for start-up time

            return ftfy.fix_text(text, normalization=self.normalizer)
        if self.normalizer:
            return unicodedata.normalize(self.normalizer, text)
        return text

    def fix_batch(self, texts: list[Any]) -> list[Any]:
        """Fixes each of the texts. They are all `str` or all valid UTF-8, and stay so."""
        if texts and isinstance(texts[0], bytes):
            return self._fix_utf8(texts)
        return self._fix_strings(texts)

    def _fix_utf8(self, texts: list[bytes]) -> list[bytes]:
        if self._shortcut:
            return self._shortcut.fix_utf8(texts)
        return [self.fix(text.decode()).encode() for text in texts]

    def _fix_strings(self, texts: list[str]) -> list[str]:
        if not self._shortcut:
            return list(map(self.fix, texts))
        try:
            given = list(map(str.encode, texts))
        except UnicodeEncodeError:  # a lone surrogate
            return list(map(self.fix, texts))
        fixed = self._shortcut.fix_utf8(given)
        return [text if new is old else new.decode() for text, old, new in zip(texts, given, fixed, strict=True)]
