"""How lmprep speaks to its user: warnings, and the wording of numbers, lists and users' own text."""

import logging
import re
import unicodedata
from collections.abc import Sequence

log = logging.getLogger(__name__)

_BYTE_UNITS = (("TB", 1e12), ("GB", 1e9), ("MB", 1e6))
# Control and format characters, surrogates, and line and paragraph separators.
_UNSAFE_CATEGORIES = ("Cc", "Cf", "Cs", "Zl", "Zp")


def warn(message: str) -> None:
    """Logs a warning. Whatever may make the data wrong must raise a `UserError` instead."""
    log.warning("warning: %s", printable(message))


def counted(count: int, noun: str) -> str:
    """A count with its noun, as in "1 file" and "2,048 files"."""
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun}s"


def format_bytes(size: float) -> str:
    for unit, scale in _BYTE_UNITS:
        if size >= scale:
            return f"{size / scale:,.1f} {unit}"
    return f"{size / 1e3:.1f} kB"


def some_of(names: Sequence[str], shown: int = 5) -> str:
    """The first `shown` names, and how many more there are."""
    listed = ", ".join(names[:shown])
    if len(names) > shown:
        return f"{listed} and {len(names) - shown:,} more"
    return listed


def printable(text: str) -> str:
    """`text` with escapes for the characters that could move a terminal's cursor or reorder its line."""
    return re.sub(r"[^\t\n -~]", _escape_if_unsafe, text)


def _escape_if_unsafe(match: re.Match[str]) -> str:
    character = match[0]
    if unicodedata.category(character) in _UNSAFE_CATEGORIES:
        return character.encode("unicode_escape").decode()
    return character
