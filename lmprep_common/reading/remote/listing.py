"""Finds the remote files that a URL names. fsspec's own `glob` passes over a folder that fails to list."""

import fnmatch
import glob
from collections.abc import Iterator
from contextlib import suppress
from urllib.parse import unquote

from lmprep_common import UserError
from lmprep_common.reading.remote.retries import attempt
from lmprep_common.reading.remote.store import Entry, Stamp, Store
from lmprep_common.reading.remote.stores import store_of
from lmprep_common.urls import Url, parse_url


def stamp_of(url: str) -> Stamp:
    """Raises `FileNotFoundError` if `url` is no file."""
    store = store_of(url)
    return attempt(store, url, lambda: store.stamp(url))


def files_at(pattern: str, files_filter: str | None = None) -> dict[str, Stamp]:
    """The files that a URL names: itself, those under it, or those that match it. It may hold secrets."""
    given = parse_url(pattern)
    _require_usable(given)
    url = given.public
    if given.is_web:
        _remember_secrets(url, given)
    if "*" not in url and not url.endswith("/"):  # any other wildcard may be part of a name
        with suppress(FileNotFoundError):
            return {url: stamp_of(url)}
    scheme, _, place = url.partition("://")
    host, *parts = place.rstrip("/").split("/")
    fixed = 0
    while fixed < len(parts) and not glob.has_magic(parts[fixed]):
        fixed += 1
    folder = "/".join([f"{scheme}://{host}", *parts[:fixed]])
    wanted = parts[fixed:] or (files_filter or "**").split("/")
    if given.is_web:
        _remember_secrets(folder, given)
        wanted = [unquote(part) for part in wanted]
    return _matching_files(folder, [part for part in wanted if part], url)


def _require_usable(given: Url) -> None:
    if given.is_unclear:
        raise UserError(
            f"An input's URL ({given.public}) has an @ that may or may not end a login. Write %40 for each @ that does "
            "not, and in a password also %2F for /, %3F for ? and %23 for #."
        )
    if not given.is_web and (given.login or given.query):
        raise UserError(f"{given.public} was given with a login or query, which its store does not take from a URL.")


def _remember_secrets(url: str, given: Url) -> None:
    from lmprep_common.reading.remote.web import remember_secrets

    remember_secrets(url, given)


def _matching_files(folder: str, parts: list[str], url: str) -> dict[str, Stamp]:
    walk = _Walk(store_of(url))
    try:
        return {entry.url: entry.stamp or stamp_of(entry.url) for entry in walk.matches(folder, parts)}
    except FileNotFoundError as error:
        if error.filename == folder:
            return {}
        raise UserError(f"{url} lists {error.filename}, which is not there. Name the others.") from None


class _Walk:
    """Matches a glob folder by folder. No folder is listed twice."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._listed: dict[str, list[Entry]] = {}

    def matches(self, folder: str, parts: list[str]) -> Iterator[Entry]:
        """The files that match the glob's `parts`, or lie in a folder that does."""
        if parts == ["**"]:
            yield from self._all_files(folder)
            return
        is_any_depth = parts[0] == "**"
        here, *below = parts[1:] if is_any_depth else parts
        for entry in self._children(folder):
            is_match = entry.name == here or fnmatch.fnmatchcase(entry.name, here)
            if not entry.is_folder:
                if is_match and not below:
                    yield entry
                continue
            if is_match:
                yield from self.matches(entry.url, below or ["**"])
            if is_any_depth:
                yield from self.matches(entry.url, parts)

    def _all_files(self, folder: str) -> Iterator[Entry]:
        files = attempt(self._store, folder, lambda: self._store.all_files(folder))
        if files is not None:
            yield from files
            return
        for entry in self._children(folder):
            if entry.is_folder:
                yield from self._all_files(entry.url)
            else:
                yield entry

    def _children(self, folder: str) -> list[Entry]:
        if folder not in self._listed:
            self._listed[folder] = attempt(self._store, folder, lambda: self._store.children(folder))
        return self._listed[folder]
