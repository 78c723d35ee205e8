"""URLs as text: which parts are secret, and where a URL ends among other words. Nothing is opened here.

A URL's login, query and fragment count as secrets. People paste them unescaped, so they may hold any character.
"""

import glob
import os
import re
from typing import NamedTuple

_SCHEME = r"[a-zA-Z][a-zA-Z0-9+.-]+://"
_WEB_SCHEMES = ("http", "https")
_HOST_AND_PORT = re.compile(r"([\w.-]*|\[[0-9a-fA-F:.]+\])(:\d{1,5})?")
_NUMERIC_HOST = re.compile(r"(localhost|[\d.]{7,}|\[[0-9a-fA-F:.]+\])(:\d{1,5})?")
_DOTTED_HOST = re.compile(r"[\w-]+(\.[\w-]+)+(:\d{1,5})?")
_WEB_QUERY = re.compile("[?#]")
_STORE_QUERY = re.compile(r"\?[^/]*=")  # in a store's path, any other ? is a wildcard
_QUOTED_ITEM = re.compile(r"""\s*(["'])(?:\\.|(?!\1).)*\1\s*(?=,|\Z)""", re.DOTALL)


class Url(NamedTuple):
    """The parts of a URL, each as it was written."""

    scheme: str
    login: str  # without its @
    place: str  # the host and the path
    query: str  # from its ? or # on
    is_unclear: bool = False  # several @ could end the login, so all of it is taken for the login

    @property
    def public(self) -> str:
        return f"{self.scheme}://{self.place}"

    @property
    def is_web(self) -> bool:
        return self.scheme.lower() in _WEB_SCHEMES


def is_url(path: str) -> bool:
    return bool(re.match(_SCHEME, path))


def parse_url(url: str) -> Url:
    scheme, _, rest = url.partition("://")
    end_of_login = _end_of_login(rest)
    if end_of_login is None:
        return Url(scheme, login=rest, place="...", query="", is_unclear=True)
    login = rest[:end_of_login].removesuffix("@")
    rest = rest[end_of_login:]
    start_of_query = _WEB_QUERY if scheme.lower() in _WEB_SCHEMES else _STORE_QUERY
    query = start_of_query.search(rest)
    end_of_place = query.start() if query else len(rest)
    return Url(scheme, login=login, place=rest[:end_of_place], query=rest[end_of_place:])


def without_secrets(value: str) -> str:
    """One value, such as a key's, without its secrets. If it starts as a URL, all of it is that URL."""
    chained = re.match(rf"\s*(\w+::)*(?={_SCHEME})", value)  # as fsspec writes "simplecache::https://"
    if not chained:
        return text_without_secrets(value)
    return chained[0] + parse_url(value[chained.end() :]).public


def text_without_secrets(text: str) -> str:
    """Prose, such as a library's error message, without the secrets of any URL. A URL ends at whitespace."""
    return re.sub(rf"(?<![a-zA-Z]){_SCHEME}\S+", lambda found: parse_url(found[0]).public, text)


def word_without_secrets(word: str) -> str:
    """One word of a command line without its secrets. It may be `key=value`, and hold a list, a sweep or quotes."""
    if "://" not in word:
        return word
    key, equals, value = word.partition("=")
    if "://" in key:  # a value that stands alone, after a flag
        return _items_without_secrets(word)
    if value.startswith("[") and value.endswith("]"):
        lists = [f"[{_items_without_secrets(items)}]" for items in lists_of_sweep(value)]
        return key + equals + ",".join(lists)
    return key + equals + _items_without_secrets(value)


def split_at_commas(text: str) -> list[str]:
    """The items of a list or a sweep. A comma stays where it is inside quotes, or in a URL's login or query."""
    items = []
    while True:
        quoted = _QUOTED_ITEM.match(text)
        end = quoted.end() if quoted else _end_of_item(text)
        items.append(text[:end])
        if end == len(text):
            return items
        text = text[end + 1 :]


def lists_of_sweep(value: str) -> list[str]:
    """What stands inside each list of "[a,b],[c]"."""
    lists: list[str] = []
    for piece in value[1:-1].split("],["):
        if lists and not _names_something(piece.partition(",")[0]):
            lists[-1] += f"],[{piece}"
        else:
            lists.append(piece)
    return lists


def _end_of_login(rest: str) -> int | None:
    """Where the host starts in what follows "://", or None if that cannot be told."""
    authority = re.split("[/?#]", rest, maxsplit=1)[0]
    host = authority.rpartition("@")[2]
    start_of_host = len(authority) - len(host)
    later = rest[len(authority) :]
    if "@" not in later or not re.search("[:@]", authority):
        return start_of_host
    # A later @ is either part of the path or query, or it ends a password that holds /, ? or #.
    if not _HOST_AND_PORT.fullmatch(host) and rest.count("@") == 1:
        return rest.index("@") + 1
    if _NUMERIC_HOST.fullmatch(host):
        return start_of_host
    is_only_in_query = later.startswith("/") and "@" not in later.partition("?")[0]
    if _DOTTED_HOST.fullmatch(host) and is_only_in_query:
        return start_of_host
    return None


def _end_of_item(text: str) -> int:
    """The place of the comma that ends the first item, or the length of `text`."""
    item, *pieces = text.split(",")
    if not is_url(item.strip()):
        return len(item)
    undecided = []  # the pieces up to the next one that is plainly an item
    for piece in pieces:
        if _names_something(piece):
            break
        undecided.append(piece)
    while undecided:
        longer = parse_url(",".join([item, *undecided]).strip())
        is_in_login = longer.login and "@" in undecided[-1]
        if longer.query or longer.is_unclear or is_in_login:
            break
        undecided.pop()
    return len(",".join([item, *undecided]))


def _names_something(piece: str) -> bool:
    name = piece.strip().strip("\"'")
    if is_url(name):
        return True
    # Punctuation alone, such as "." or "/", is likelier part of a secret than an input.
    if not re.search(r"\w", name) or "\0" in name:
        return False
    name = os.path.expanduser(name)
    return os.path.lexists(name) or any(glob.iglob(name))


def _items_without_secrets(text: str) -> str:
    items = []
    for item in split_at_commas(text):
        if _QUOTED_ITEM.match(item):
            quote = item.strip()[0]
            items.append(quote + without_secrets(item.strip()[1:-1]) + quote)
        elif "://" in item:  # however it starts, nothing after a URL's beginning can be trusted to be public
            start = re.search(_SCHEME, item)
            at = start.start() if start else 0
            items.append(item[:at] + without_secrets(item[at:]))
        else:
            items.append(item)
    return ",".join(items)
