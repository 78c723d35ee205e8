"""Object stores, through fsspec's package for each."""

import errno
from collections.abc import Iterator
from typing import Any

import fsspec
from fsspec.asyn import sync

from lmprep_common.reading.remote.store import BLOCK_BYTES, Entry, Stamp, Store, require_same

_BLOCKS_A_REQUEST = 16


class FsspecStore(Store):
    """Any store that fsspec has a package for."""

    retries_by_itself = True

    def __init__(self, scheme: str) -> None:
        self._scheme = scheme
        self._files = fsspec.filesystem(scheme, use_listings_cache=False)

    def stamp(self, url: str) -> Stamp:
        stamp = _stamp_in(self._files.info(url))
        if stamp is None:
            raise FileNotFoundError(errno.ENOENT, "No such object", url)
        return stamp

    def children(self, folder: str) -> list[Entry]:
        entries = [self._entry(info) for info in self._files.ls(folder, detail=True)]
        return [entry for entry in entries if entry.url != folder]  # which is the folder's own marker

    def all_files(self, folder: str) -> list[Entry]:
        found = self._files.find(folder, detail=True)
        return [self._entry(info) for name, info in found.items() if not name.endswith("/")]

    def blocks(self, url: str, stamp: Stamp, start: int, end: int) -> Iterator[bytes]:
        while start < end:
            wanted = min(end - start, _BLOCKS_A_REQUEST * BLOCK_BYTES)
            try:
                data = self._files.cat_file(url, start=start, end=start + wanted)
            finally:  # asked afterwards, this works with every store
                require_same(url, self.stamp(url) == stamp)
            if len(data) != wanted:
                raise ConnectionError(f"{len(data):,} bytes came where {wanted:,} were asked for")
            for offset in range(0, wanted, BLOCK_BYTES):
                yield data[offset : offset + BLOCK_BYTES]
            start += wanted

    def _entry(self, info: dict[str, Any]) -> Entry:
        path = info["name"].rstrip("/")
        stamp = _stamp_in(info)
        return Entry(f"{self._scheme}://{path}", path.rpartition("/")[2], is_folder=stamp is None, stamp=stamp)


class S3Store(Store):
    """S3's own calls, with s3fs's login and settings.

    s3fs's listings lose keys that hold "//", and its files ask for the ETag apart, though each reply brings it.
    """

    retries_by_itself = True
    login_advice = "Give credentials as for the AWS tools, or set FSSPEC_S3_ANON=true for a public bucket"

    def __init__(self, scheme: str) -> None:
        self._files = fsspec.filesystem(scheme, use_listings_cache=False)

    def stamp(self, url: str) -> Stamp:
        bucket, key, _ = self._files.split_path(url)
        if not key:
            raise FileNotFoundError(errno.ENOENT, "No such object", url)
        reply = self._call("head_object", Bucket=bucket, Key=key)
        if not reply.get("ContentLength"):  # only a GET shows that a file is empty
            reply = self._call("get_object", Bucket=bucket, Key=key)
            self._close(reply)
            _require_data(reply)
        return Stamp(reply["ContentLength"], _etag_in(reply))

    def children(self, folder: str) -> list[Entry]:
        entries = []
        for entry in self._list(folder, Delimiter="/"):
            if entry.name:
                entries.append(entry)
            else:  # what follows a doubled slash lies in this folder, as it would on a disk
                entries += self.children(entry.url)
        return entries

    def all_files(self, folder: str) -> list[Entry]:
        return list(self._list(folder))

    def blocks(self, url: str, stamp: Stamp, start: int, end: int) -> Iterator[bytes]:
        bucket, key, _ = self._files.split_path(url)
        try:
            reply = self._call("get_object", Bucket=bucket, Key=key, Range=f"bytes={start}-{end - 1}")
        except OSError:  # an object that has shrunk lacks the range
            require_same(url, self.stamp(url) == stamp)
            raise
        try:
            _require_data(reply)
            content_range = reply.get("ContentRange") or f"bytes 0-/{reply['ContentLength']}"
            require_same(url, _etag_in(reply) == stamp.version and content_range.endswith(f"/{stamp.size}"))
            if not content_range.startswith(f"bytes {start}-"):
                raise ConnectionError("another range came than was asked for")
            for position in range(start, end, BLOCK_BYTES):
                yield sync(self._files.loop, _read_exactly, reply["Body"], min(BLOCK_BYTES, end - position))
        finally:
            self._close(reply)

    def _list(self, folder: str, **options: str) -> Iterator[Entry]:
        bucket, prefix, _ = self._files.split_path(f"{folder}/")
        while True:
            page = self._call("list_objects_v2", Bucket=bucket, Prefix=prefix, **options)
            for inner in page.get("CommonPrefixes", ()):
                name = inner["Prefix"].removeprefix(prefix).removesuffix("/")
                yield Entry(f"{folder}/{name}", name, is_folder=True)
            for found in page.get("Contents", ()):
                path = found["Key"].removeprefix(prefix)
                if not found["Key"].endswith("/"):  # which is a folder's marker
                    stamp = Stamp(found["Size"], _etag_in(found))
                    yield Entry(f"{folder}/{path}", path.rpartition("/")[2], is_folder=False, stamp=stamp)
            if not page.get("IsTruncated"):
                return
            options["ContinuationToken"] = page["NextContinuationToken"]

    def _call(self, method: str, **arguments: str) -> dict[str, Any]:
        return dict(self._files.call_s3(method, **self._files.req_kw, **arguments))

    def _close(self, reply: dict[str, Any]) -> None:
        self._files.loop.call_soon_threadsafe(reply["Body"].close)


async def _read_exactly(body: Any, wanted: int) -> bytes:
    pieces = []
    count = 0
    while count < wanted:
        piece = await body.read(wanted - count)
        if not piece:
            raise ConnectionError(f"{count:,} bytes came where {wanted:,} were asked for")
        pieces.append(piece)
        count += len(piece)
    return b"".join(pieces)


def _require_data(reply: dict[str, Any]) -> None:
    status = reply["ResponseMetadata"]["HTTPStatusCode"]
    if status not in (200, 206):
        raise ConnectionError(f"the reply has the status {status}")


def _etag_in(reply: dict[str, Any]) -> str:
    return str(reply.get("ETag", "")).strip('"')


def _stamp_in(info: dict[str, Any]) -> Stamp | None:
    """None for a folder."""
    if info["type"] != "file":
        return None
    for name in ("ETag", "etag", "xet_hash", "Last-Modified", "mtime"):
        if info.get(name):
            return Stamp(info["size"], str(info[name]).strip('"'))
    return Stamp(info["size"], "")
