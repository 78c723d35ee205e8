"""Objects in stores and on web servers, through fsspec. Callers know them by their URLs without secrets."""

import errno
import fnmatch
import functools
import glob
import io
import os
import re
import time
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from lmprep_common import UserError
from lmprep_common.reading.urls import text_without_secrets, without_secrets

T = TypeVar("T")

_BLOCK_BYTES = 4 << 20
_BLOCKS_AHEAD = 4
_WEB_PAUSES = (0.2, 1, 4)  # before each further try
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "http": "http", "https": "http"}
_LOGINS = {
    "s3": "Give credentials as for the AWS tools, or set FSSPEC_S3_ANON=true for a public bucket",
    "hf": "For a private or gated data set, set HF_TOKEN",
}
_as_given: dict[str, str] = {}  # with their secrets


def listing(pattern: str, files_filter: str | None) -> dict[str, tuple[int, str]]:
    """The size and version of each object that a URL names: itself, those under it, or those that match it."""
    url = without_secrets(pattern)
    if url != pattern and not url.startswith("http"):
        raise UserError(f"{url} was given with a login or query, which its store does not take from a URL.")
    _as_given[url] = pattern
    _hub_commit.cache_clear()
    objects: dict[str, tuple[int, str]] = {}

    def find() -> dict[str, tuple[int, str]]:
        store, path, commit = _locate(url)
        is_web = url.startswith("http")
        is_glob = "*" in url or (bool(re.search(r"[?\[]", url)) and not store.exists(path))
        if not is_glob and not url.endswith("/") and (info := store.info(path))["type"] == "file":
            return {url: _size_and_version(url, info, commit)}
        parts = path.rstrip("/").split("/")
        fixed = next(n for n, part in enumerate(parts) if glob.has_magic(part)) if is_glob else len(parts)
        wanted = parts[fixed:] or (files_filter or "**").split("/")
        for info in _matches(store, "/".join(parts[:fixed]), wanted):
            each = full = info["name"] if is_web else f"{url.partition(':')[0]}://{info['name']}"
            if commit:  # under the revision that the user wrote
                each = _hub_parts(url)[0] + _hub_parts(full)[1]
            elif is_web:
                _as_given[each := without_secrets(full)] = full
            objects[each] = _size_and_version(each, store.info(full) if is_web else info, commit)
        return objects

    try:
        return _attempt(url, find)
    except FileNotFoundError as error:
        if "repository not found" in str(error.__cause__):
            raise UserError(f"The Hub shows no repository at {url}. {_LOGINS['hf']}.") from None
        if objects:
            raise UserError(f"{url} lists a file or folder that is not there. Name the others.") from None
        return {}


def size_and_version(url: str) -> tuple[int, str]:
    def ask() -> tuple[int, str]:
        store, path, commit = _locate(url)
        return _size_and_version(url, store.info(path), commit)

    return _attempt(url, ask)


class RemoteFile(io.RawIOBase):
    """One version of an object. The `ranges` that will be read are fetched ahead, and little else is fetched."""

    def __init__(self, url: str, size: int, version: str, ranges: Iterable[tuple[int, int]]) -> None:
        self._threads = ThreadPoolExecutor(_BLOCKS_AHEAD)
        self._url, self._size, self._version, self._position = url, size, version, 0
        self._store, self._path, self._commit = _attempt(url, lambda: _locate(url, version))
        joined: list[list[int]] = []
        for start, end in sorted((start, min(end, size)) for start, end in ranges):
            if joined and start - joined[-1][1] <= max(1024, (end - start) // 8):
                joined[-1][1] = max(end, joined[-1][1])
            else:
                joined.append([start, end])
        self._plan = [
            (at, min(at + _BLOCK_BYTES, end)) for start, end in joined for at in range(start, end, _BLOCK_BYTES)
        ]
        self._ahead: dict[tuple[int, int], Future[bytes]] = {}
        self._recent: list[tuple[int, bytes]] = []  # readers step back, or take turns between columns
        self._unplanned_bytes = 1 << 12

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        view, done = memoryview(buffer), 0
        while done < len(view) and self._position < self._size:
            start, block = self._block_at(self._position, len(view) - done)
            piece = memoryview(block)[self._position - start :][: len(view) - done]
            view[done : done + len(piece)] = piece
            done, self._position = done + len(piece), self._position + len(piece)
        return done

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        super().close()

    def _block_at(self, position: int, wanted: int) -> tuple[int, bytes]:
        block = next((each for each in self._recent if 0 <= position - each[0] < len(each[1])), None)
        number = bisect_right(self._plan, (position, self._size)) - 1
        if not block and number >= 0 and position < self._plan[number][1]:
            for span in self._plan[number : number + _BLOCKS_AHEAD + 1]:
                if span not in self._ahead and span not in [(at, at + len(data)) for at, data in self._recent]:
                    self._ahead[span] = self._threads.submit(self._fetch, *span)
            block = self._plan[number][0], self._ahead.pop(self._plan[number]).result()
        elif not block:
            self._unplanned_bytes = min(4 * self._unplanned_bytes, _BLOCK_BYTES)
            block = position, self._fetch(position, position + max(wanted, self._unplanned_bytes))
        self._recent = [*(each for each in self._recent if each is not block), block][-6:]
        return block

    def _fetch(self, start: int, end: int) -> bytes:
        count = min(end, self._size) - start

        def once() -> bytes:
            try:
                with self._store.open(self._path, size=self._size, cache_type="none") as file:
                    file.seek(start)
                    data = file.read(count)
            finally:  # Asked afterwards, this works with every store. A commit cannot change.
                if not self._commit:
                    now = _size_and_version(self._url, self._store.info(self._path), "")
                    require_unchanged(self._url, now == (self._size, self._version))
            if len(data) != count:
                raise ConnectionError(f"{len(data):,} bytes came where {count:,} were asked for")
            return bytes(data)

        return _attempt(self._url, once)


def require_unchanged(path: str, is_same: bool) -> None:
    if not is_same:
        raise UserError(f"{path} changed while it was read. Run again, with overwrite=true, once it is whole.")


def _matches(store: Any, folder: str, parts: list[str]) -> Iterator[dict[str, Any]]:
    """The objects that match, or lie in a folder that does. fsspec's `glob` passes over a folder that fails to list."""
    if parts == ["**"] and not folder.startswith("http"):  # one listing, however many folders
        yield from (info for name, info in store.find(folder, detail=True).items() if not name.endswith("/"))
        return
    here = parts[1:] or ["*"] if parts[0] == "**" else parts
    for info in store.ls(folder, detail=True):
        name = info["name"].rstrip("/").removeprefix(f"{folder}/")
        if "/" in name or info["name"].rstrip("/") == folder or (folder.startswith("http") and "?" in name):
            continue  # the folder's own marker, or a link that sorts its page
        is_match = fnmatch.fnmatchcase(name, here[0])
        if info["type"] == "file":
            yield from [info] * (is_match and len(here) == 1)
            continue
        if is_match and parts != ["**"]:
            yield from _matches(store, f"{folder}/{name}", here[1:] or ["**"])
        if parts[0] == "**":
            yield from _matches(store, f"{folder}/{name}", parts)


def _attempt(url: str, action: Callable[[], T]) -> T:
    """Each store's library has its own errors, and all but the one for web servers try again by themselves."""
    scheme = url.partition(":")[0]
    pauses = list(_WEB_PAUSES if scheme.startswith("http") else ())
    while True:
        try:
            return action()
        except UserError:
            raise
        except ImportError:
            extra = _EXTRAS.get(scheme)
            needed = f"'lmprep[{extra}]'" if extra else f"fsspec's package for {scheme}"
            raise UserError(f"{url} needs another package: pip install {needed}") from None
        except Exception as error:
            cause = error.__cause__ or error if scheme.startswith("http") else error  # fsspec calls them all not found
            status = getattr(cause, "status", None) or getattr(getattr(cause, "response", None), "status_code", None)
            if status == 404 or isinstance(cause, FileNotFoundError):
                raise FileNotFoundError(errno.ENOENT, "No such object", url) from error
            said = text_without_secrets(str(cause) or type(cause).__name__).partition("\n")[0].rstrip(".")
            if status in (401, 403) or isinstance(cause, PermissionError) or "credentials" in said:
                raise UserError(
                    f"No permission to read {url} ({said}). {_LOGINS.get(scheme, 'Check the login')}."
                ) from None
            if "range requests" in said:
                raise UserError(f"The server of {url} cannot send parts of a file. Download it first.") from None
            if not pauses or isinstance(cause, ValueError):
                raise UserError(
                    f"Cannot read {url} ({said}). The same command goes on where this one stopped."
                ) from None
            time.sleep(pauses.pop(0))


def _locate(url: str, commit: str = "") -> tuple[Any, str, str]:
    """The store, the path in it and, on the Hub, the commit to which that path is pinned."""
    scheme, given = url.partition(":")[0], _as_given.get(url, url)
    store = _store(scheme, given != url and "?" in given, os.getpid())
    if scheme != "hf" or url.startswith("hf://buckets/"):
        return store, given if scheme.startswith("http") else url.partition("://")[2], ""
    repository, rest = _hub_parts(url)
    commit = commit or _hub_commit(repository)
    return store, f"{repository[5:].partition('@')[0]}@{commit}{rest}", commit


@functools.cache
def _store(scheme: str, is_signed: bool, process: int) -> Any:
    """One a process, as a fork lacks the event loop's thread. The parent's is kept, or a fork would close it."""
    import fsspec

    if scheme.startswith("http"):
        options = {"client_kwargs": {"trust_env": True}, "headers": {"Accept-Encoding": "identity"}}
        return fsspec.filesystem(scheme, encoded=is_signed, **options)
    return fsspec.filesystem(scheme, **({} if scheme == "hf" else {"use_listings_cache": False}))


def _hub_parts(url: str) -> tuple[str, str]:
    match = re.fullmatch(r"(hf://(?:datasets/|spaces/)?+[^/]+/[^/@*]+(?:@(?:refs/\w+/)?[^/]+)?)(/.*|)", url)
    if not match:
        raise UserError(f"{url} names no repository. Write hf://datasets/OWNER/NAME, and then a folder or glob.")
    return match[1], match[2]


@functools.cache
def _hub_commit(repository: str) -> str:
    from huggingface_hub import HfApi

    found = _store("hf", False, os.getpid()).resolve_path(repository)
    return str(HfApi().repo_info(found.repo_id, revision=found.revision, repo_type=found.repo_type, timeout=60).sha)


def _size_and_version(url: str, info: dict[str, Any], commit: str) -> tuple[int, str]:
    if info["type"] != "file":
        raise IsADirectoryError(errno.EISDIR, "Is a folder", url)
    if info["size"] is None:
        raise UserError(f"The server of {url} does not tell its size, so a cut could go unnoticed. Download it first.")
    tags = (info.get(name) for name in ("ETag", "etag", "xet_hash", "Last-Modified", "mtime"))
    return info["size"], commit or str(next(filter(None, tags), "")).strip('"')
