"""What happens to a text before a script sees it: ftfy's repairs and Unicode normalization."""

import functools
import logging
import unicodedata
from collections.abc import Callable
from typing import Any

log = logging.getLogger(__name__)


class Cleaner:
    """`fix` applies ftfy if `use_ftfy`, and the Unicode normal form `normalizer` with or without it."""

    def __init__(self, use_ftfy: bool, normalizer: Any, engine: str = "auto") -> None:
        self.use_ftfy, self.normalizer = use_ftfy, normalizer
        self.fix: Callable[[str], str] = str
        if use_ftfy:
            self.fix = _ftfy(normalizer, engine)
        elif normalizer:
            self.fix = functools.partial(unicodedata.normalize, normalizer)

    def fix_batch(self, texts: list[str]) -> list[str]:
        return list(map(self.fix, texts))


def _ftfy(normalizer: Any, engine: str) -> Callable[[str], str]:
    import ftfy  # on use, for start-up time

    from lmprep_common.text.ftfy_shortcut import CHECKED_FTFY_VERSIONS, Shortcut

    if engine == "auto":
        if ftfy.__version__ in CHECKED_FTFY_VERSIONS:
            return Shortcut(normalizer).fix
        log.warning("ftfy %s is unchecked, so all text goes through it, slowly.", ftfy.__version__)
    return functools.partial(ftfy.fix_text, normalization=normalizer)
