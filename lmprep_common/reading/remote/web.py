"""Web servers. A folder is a page of links."""

import base64
import netrc
import os
from collections.abc import Iterator
from html.parser import HTMLParser
from urllib.parse import unquote, urljoin, urlsplit

from lmprep_common import UserError
from lmprep_common.reading.remote import http_client
from lmprep_common.reading.remote.http_client import Address
from lmprep_common.reading.remote.store import Entry, Stamp, Store
from lmprep_common.urls import Url, parse_url

_LARGEST_PAGE = 256 << 20

# The URLs with their secrets, by those without. They stay in memory, which forked workers inherit.
_as_given: dict[str, Url] = {}


def remember_secrets(url: str, given: Url) -> None:
    """From now on, `url` is requested with the login and query of `given`."""
    _as_given[url.rstrip("/")] = given


class WebStore(Store):
    def stamp(self, url: str) -> Stamp:
        return http_client.stamp_of(_address_of(url))

    def children(self, folder: str) -> list[Entry]:
        given = _given(folder)
        with http_client.get(_address_of(f"{folder}/")) as response:
            page = response.read(_LARGEST_PAGE)
            if response.length or response.read(1):
                raise ConnectionError("the page of links is cut short")
            page_url = response.url
        if not page:
            raise ConnectionError("the page of links is empty")
        entries: dict[str, Entry] = {}
        for link in sorted(_links_of(page.decode(errors="replace")), key=lambda link: "?" in link):
            target = parse_url(urljoin(page_url, link.partition("#")[0]))
            parent, _, last_part = target.public.rstrip("/").rpartition("/")
            name = unquote(last_part)
            # Other links lead up or away, or sort the page.
            if unquote(parent) != unquote(parse_url(page_url).public.rstrip("/")) or name in entries:
                continue
            url = f"{folder}/{last_part}"
            remember_secrets(url, given._replace(query=target.query or given.query))
            entries[name] = Entry(url, name, is_folder=target.place.endswith("/"))
        return list(entries.values())

    def blocks(self, url: str, stamp: Stamp, start: int, end: int) -> Iterator[bytes]:
        return http_client.blocks_of(_address_of(url), stamp, start, end)


def _given(url: str) -> Url:
    return _as_given.get(url.rstrip("/")) or parse_url(url)


def _address_of(url: str) -> Address:
    given = _given(url)
    login = _login_from_netrc(url)
    if given.login:
        user, _, password = given.login.partition(":")
        login = f"{unquote(user)}:{unquote(password)}"
    authorization = None
    if login:
        authorization = "Basic " + base64.b64encode(login.encode(errors="surrogateescape")).decode()
    return Address(name=url, url=url + given.query.partition("#")[0], authorization=authorization)


def _login_from_netrc(url: str) -> str | None:
    path = os.environ.get("NETRC") or os.path.expanduser("~/.netrc")
    try:
        found = netrc.netrc(path).authenticators(urlsplit(url).hostname or "")
    except OSError:
        return None
    except netrc.NetrcParseError as error:  # whose message may quote a password
        raise UserError(f"{path}, which holds logins for web servers, cannot be read at line {error.lineno}.") from None
    if not found:
        return None
    user, _, password = found
    return f"{user}:{password}"


def _links_of(page: str) -> list[str]:
    parser = _LinkParser()
    parser.feed(page)
    return parser.links


class _LinkParser(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.links: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        link = dict(attrs).get("href")
        if tag == "a" and link:
            self.links.append(link)
