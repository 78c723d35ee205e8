"""URLs as text. Nothing is opened here."""

import re


def is_url(path: str) -> bool:
    return bool(re.match(r"[a-zA-Z][a-zA-Z0-9+.-]+://", path))


def without_secrets(text: str) -> str:
    """`text` with the user, password and query taken out of every URL in it."""
    return re.sub(r"(://)(?:[^/\s]*@)?([^\s?]*)(?:\?[^\s,\]'\"]*=[^\s,\]'\"]*)?", r"\1\2", text)
