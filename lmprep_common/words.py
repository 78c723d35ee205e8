"""Numbers, lists and users' text, as messages show them."""

import re
import unicodedata
from collections.abc import Sequence


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def megabytes(size: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)):
        if size >= scale:
            return f"{size / scale:,.1f} {unit}"
    return f"{size / 1e3:.1f} kB"


def some_of(names: Sequence[str], shown: int = 5) -> str:
    return ", ".join(names[:shown]) + (f" and {len(names) - shown:,} more" if len(names) > shown else "")


def printable(text: str) -> str:
    """With escapes for the characters that could move the cursor or reorder the line."""

    def escaped(match: re.Match[str]) -> str:
        is_unsafe = unicodedata.category(match[0]) in ("Cc", "Cf", "Cs", "Zl", "Zp")
        return match[0].encode("unicode_escape").decode() if is_unsafe else match[0]

    return re.sub(r"[^\t\n -~]", escaped, text)
