"""Ranges of a file over HTTP. Only GET is used: servers answer HEAD wrongly, and a signed URL allows one method."""

import functools
import re
import ssl
import urllib.request
from collections.abc import Iterator
from email.message import Message
from typing import Any, NamedTuple
from urllib.error import HTTPError
from urllib.parse import quote, urlsplit

from lmprep_common import UserError, __version__
from lmprep_common.reading.remote.store import BLOCK_BYTES, Stamp, require_same

_TIMEOUT_SECONDS = 60
_SENT_AS_WRITTEN = "%/:?#[]@!$&'()*+,;=~|^{}`\\"  # since a signature may cover the very spelling
_CONTENT_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+)")
_RANGE_NOT_SATISFIABLE = 416
_REMEMBERED_REDIRECTS = 64

# Where each address last led. The Hub limits how often it is asked that, but not the downloads from there.
_redirects: dict[str, str] = {}


class Address(NamedTuple):
    """All that a request for one file needs."""

    name: str  # for messages
    url: str  # with its query, but without a login
    authorization: str | None = None


def get(address: Address, range_header: str | None = None) -> Any:
    """An open response with the status 200 or 206."""
    target = _redirects.get(address.url)
    if target:
        try:
            return _get(address, target, range_header)
        except OSError:  # most likely its signature has expired
            _redirects.pop(address.url, None)
    response = _get(address, address.url, range_header)
    if _origin(response.url) != _origin(address.url):
        if len(_redirects) >= _REMEMBERED_REDIRECTS:
            _redirects.clear()
        _redirects[address.url] = response.url
    return response


def stamp_of(address: Address) -> Stamp:
    _redirects.pop(address.url, None)  # by now it may lead to another file
    try:
        response = get(address, "bytes=0-0")
    except HTTPError as error:
        if error.status != _RANGE_NOT_SATISFIABLE:
            raise
        response = get(address)  # to see that it is empty
    with response:
        size = _size_of_file(response)
        if size is None and response.status == 200 and not response.read(1):
            size = 0
        if size is None:
            raise UserError(
                f"The server of {address.name} does not tell its size, so a cut could go unnoticed. Download it first."
            )
        return Stamp(size, _version_of(response.headers))


def blocks_of(address: Address, stamp: Stamp, start: int, end: int, is_pinned: bool = False) -> Iterator[bytes]:
    """A range of a file, in one request. `is_pinned` says that the address itself names the version."""
    with get(address, f"bytes={start}-{end - 1}") as response:
        size = _size_of_file(response)
        if not size:
            raise ConnectionError("the reply is empty, or does not tell its size")
        require_same(address.name, size == stamp.size and (is_pinned or _version_of(response.headers) == stamp.version))
        if _start_of(response) != start:
            raise UserError(f"The server of {address.name} cannot send parts of a file. Download it first.")
        remaining = end - start
        while remaining:
            wanted = min(remaining, BLOCK_BYTES)
            block = response.read(wanted)
            if len(block) < wanted:
                raise ConnectionError(f"{len(block):,} bytes came where {wanted:,} were asked for")
            remaining -= wanted
            yield block


class _SameLoginOnlyToSameServer(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, request: Any, *details: Any) -> Any:
        redirected = super().redirect_request(request, *details)
        if redirected and _origin(redirected.full_url) != _origin(request.full_url):
            redirected.remove_header("Authorization")
        return redirected


def _get(address: Address, url: str, range_header: str | None) -> Any:
    headers = {"User-Agent": f"lmprep/{__version__}", "Accept-Encoding": "identity"}
    if range_header:
        headers["Range"] = range_header
    if address.authorization and _origin(url) == _origin(address.url):
        headers["Authorization"] = address.authorization
    request = urllib.request.Request(quote(url, _SENT_AS_WRITTEN, errors="surrogateescape"), headers=headers)
    response = _opener().open(request, timeout=_TIMEOUT_SECONDS)
    if response.status not in (200, 206):  # such as 202, from a server that is still fetching the file itself
        response.close()
        raise HTTPError(address.name, response.status, response.reason, response.headers, None)
    return response


@functools.cache
def _opener() -> urllib.request.OpenerDirector:
    """It is kept, since loading the certificates takes longer than a request."""
    secure = urllib.request.HTTPSHandler(context=ssl.create_default_context())
    return urllib.request.build_opener(secure, _SameLoginOnlyToSameServer)


def _origin(url: str) -> tuple[str, str]:
    parts = urlsplit(url)
    return parts.scheme, parts.netloc


def _size_of_file(response: Any) -> int | None:
    if response.status == 206:
        content_range = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
        return int(content_range[2]) if content_range else None
    length = response.headers.get("Content-Length", "")
    return int(length) if length.isdigit() else None


def _start_of(response: Any) -> int:
    content_range = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
    return int(content_range[1]) if content_range else 0


def _version_of(headers: Message) -> str:
    return str(headers.get("ETag") or headers.get("Last-Modified") or "").strip('"')
