"""The store for each kind of URL. Each one's module is imported on use, since its libraries take long to load."""

import functools
import os

from lmprep_common import UserError
from lmprep_common.reading.remote.store import Store

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}


def store_of(url: str) -> Store:
    scheme = url.partition(":")[0].lower()
    if scheme in ("http", "https"):
        from lmprep_common.reading.remote.web import WebStore

        return WebStore()
    if scheme == "hf" and not url.startswith("hf://buckets/"):
        from lmprep_common.reading.remote.hub import HubStore

        return HubStore()
    try:
        return _object_store(scheme, os.getpid())
    except ImportError:
        needed = f"'lmprep[{_EXTRAS[scheme]}]'" if scheme in _EXTRAS else f"fsspec's package for {scheme}"
        raise UserError(f"{url} needs another package: pip install {needed}") from None
    except (ValueError, TypeError) as error:
        raise UserError(f"Cannot read {url} ({error}). docs/input.md lists the kinds of URL.") from None


@functools.cache
def _object_store(scheme: str, process: int) -> Store:
    """One a process, as a fork lacks the event loop's thread. The parent's is kept, or a fork would close it."""
    from lmprep_common.reading.remote.buckets import FsspecStore, S3Store

    if scheme in ("s3", "s3a"):
        return S3Store(scheme)
    return FsspecStore(scheme)
