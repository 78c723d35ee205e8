"""A document is needed as UTF-8 to hash it, to screen it and to tokenize it. It is encoded once."""

_latest = "", b""


def utf8(text: str) -> bytes:
    global _latest
    latest = _latest
    if latest[0] is not text:  # by identity: a cache keyed on the text would have to read all of it
        latest = _latest = text, text.encode()
    return latest[1]
