"""Repositories on the Hugging Face Hub. A branch is resolved to a commit once, and all is read at that commit."""

import errno
import functools
import re
import time
from collections.abc import Iterator
from typing import NamedTuple
from urllib.parse import unquote

import huggingface_hub
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError
from huggingface_hub.utils import build_hf_headers

from lmprep_common import UserError
from lmprep_common.reading.remote import http_client
from lmprep_common.reading.remote.store import Entry, Stamp, Store

_URL = re.compile(
    r"(?P<root>hf://(?:(?P<kind>dataset|space)s/)?+(?P<name>[^/]+/[^/@*]+)(?:@(?P<revision>(?:refs/\w+/)?[^/]+))?)"
    r"(?:/(?P<path>.*))?"
)
_COMMIT_KEPT_SECONDS = 60  # long enough for a job to start, but a notebook must see a branch move


class _Repository(NamedTuple):
    root: str  # its URL, with the revision as the user wrote it
    kind: str
    name: str
    revision: str | None


class _Resolved(NamedTuple):
    commit: str
    when: float


_resolved: dict[_Repository, _Resolved] = {}


class HubStore(Store):
    login_advice = "For a private or gated data set, set HF_TOKEN"

    def stamp(self, url: str) -> Stamp:
        repository, path = _split(url)
        if path:
            folder = path.rpartition("/")[0]
            for entry in _tree(repository, _commit_of(repository), folder, recursive=False):
                if entry.url == url and entry.stamp:
                    return entry.stamp
        raise FileNotFoundError(errno.ENOENT, "No such file", url)

    def children(self, folder: str) -> list[Entry]:
        repository, path = _split(folder)
        return _tree(repository, _commit_of(repository), path, recursive=False)

    def all_files(self, folder: str) -> list[Entry]:
        repository, path = _split(folder)
        entries = _tree(repository, _commit_of(repository), path, recursive=True)
        return [entry for entry in entries if not entry.is_folder]

    def blocks(self, url: str, stamp: Stamp, start: int, end: int) -> Iterator[bytes]:
        repository, path = _split(url)
        resolver = huggingface_hub.hf_hub_url(repository.name, path, repo_type=repository.kind, revision=stamp.version)
        address = http_client.Address(name=url, url=resolver, authorization=build_hf_headers().get("authorization"))
        return http_client.blocks_of(address, stamp, start, end, is_pinned=True)


def _split(url: str) -> tuple[_Repository, str]:
    """The repository, and the path in it."""
    match = _URL.fullmatch(url)
    if not match:
        raise UserError(f"{url} names no repository. Write hf://datasets/OWNER/NAME, and then a folder or glob.")
    revision = unquote(match["revision"]) if match["revision"] else None
    repository = _Repository(root=match["root"], kind=match["kind"] or "model", name=match["name"], revision=revision)
    return repository, (match["path"] or "").strip("/")


def _commit_of(repository: _Repository) -> str:
    known = _resolved.get(repository)
    is_fresh = known is not None and time.monotonic() - known.when < _COMMIT_KEPT_SECONDS
    commit = known.commit if known and is_fresh else _ask_for_commit(repository)
    # Each use renews it, so that a long listing stays at one commit.
    _resolved[repository] = _Resolved(commit, time.monotonic())
    return commit


def _ask_for_commit(repository: _Repository) -> str:
    api = huggingface_hub.HfApi()
    try:
        info = api.repo_info(repository.name, revision=repository.revision, repo_type=repository.kind, timeout=60)
    except GatedRepoError:
        raise
    except RepositoryNotFoundError:
        raise UserError(f"The Hub shows no repository at {repository.root}. {HubStore.login_advice}.") from None
    except RevisionNotFoundError:
        raise UserError(f"{repository.name} has no branch, tag or commit {repository.revision} on the Hub.") from None
    return str(info.sha)


@functools.lru_cache(maxsize=256)
def _tree(repository: _Repository, commit: str, path: str, recursive: bool) -> list[Entry]:
    found = huggingface_hub.HfApi().list_repo_tree(
        repository.name, path or None, recursive=recursive, revision=commit, repo_type=repository.kind
    )
    entries = []
    for each in found:
        size = getattr(each, "size", None)  # a folder has none
        stamp = None if size is None else Stamp(size, commit)
        name = each.path.rpartition("/")[2]
        entries.append(Entry(f"{repository.root}/{each.path}", name, is_folder=stamp is None, stamp=stamp))
    return entries
