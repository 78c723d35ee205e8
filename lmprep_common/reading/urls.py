"""URLs as text. Nothing is opened here."""

import re

# A password may hold slashes, as AWS's do; a query may hold commas, which also part the URLs of a list.
_USER = re.compile(r"://(?:[^/\s]*|[^/\s:,\[]*:(?!\d+[/,])[^\s@]*)@")
_QUERY = re.compile(r"(://[^\s?]*)\?[^\s,\]'\"=]*=[^\s,\]'\"]*(?:,[^\s,\]'\"/]*=[^\s,\]'\"]*)*")
_BARE_QUERY = re.compile(r"(https?://[^\s?]*)\?[^\s,\]'\"]*")  # elsewhere a lone ? is a wildcard


def is_url(path: str) -> bool:
    return bool(re.match(r"[a-zA-Z][a-zA-Z0-9+.-]+://", path))


def without_secrets(text: str) -> str:
    """`text` with the user, password and query taken out of every URL in it."""
    return _BARE_QUERY.sub(r"\1", _QUERY.sub(r"\1", _USER.sub("://", text)))
