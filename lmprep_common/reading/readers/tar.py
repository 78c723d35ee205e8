"""The files in a tar, in one pass. Damage always raises, where `tarfile` would end quietly."""

import io
import zlib
from collections.abc import Generator, Iterator
from typing import IO, Any

from lmprep_common.reading.streams import READ_BYTES, rejoined

# A name and its data. A hard link has None, since its data has gone by.
Member = tuple[str, IO[bytes] | None]

_BLOCK_BYTES = 512
_END_MARKER = bytes(_BLOCK_BYTES)
_LARGEST_PLAIN_FILE = 1 << 22
# The fields of a ustar header.
_NAME = slice(0, 100)
_SIZE = slice(124, 136)
_CHECKSUM = slice(148, 156)
_TYPE = 156
_MAGIC = slice(257, 262)
_NAME_PREFIX = 345
# Its types.
_FILE = ord("0")
_FOLDER = ord("5")


def tar_members(stream: IO[bytes]) -> Iterator[Member]:
    """The regular files and hard links. `tarfile` takes over at the first header that is not of the plainest kind."""
    while True:
        header = stream.read(_BLOCK_BYTES)
        size = _plain_member_size(header)
        if size is None:
            break
        data = stream.read(size)
        padding = -size % _BLOCK_BYTES
        if len(data) + len(stream.read(padding)) < size + padding:
            raise EOFError("it ends in the middle of a member")
        if header[_TYPE] == _FILE:
            name = header[_NAME].partition(b"\0")[0].decode(errors="surrogateescape")
            yield name, io.BytesIO(data)
    if header != _END_MARKER:
        stream = yield from _members_by_tarfile(rejoined(header, stream))
    # Reading to the end also makes the decompressor check its checksum.
    while rest := stream.read(READ_BYTES):
        if rest.count(0) < len(rest):
            raise OSError("tar: data follows the end marker")


def _plain_member_size(header: bytes) -> int | None:
    """The size of a folder or a small file with a short name. For articles, `tarfile` costs a third as much as xz."""
    if len(header) < _BLOCK_BYTES or header[_MAGIC] != b"ustar":
        return None
    if header[_TYPE] not in (_FILE, _FOLDER) or header[_NAME_PREFIX]:
        return None
    try:
        size = int(header[_SIZE].rstrip(b"\0"), 8)
        checksum = int(header[_CHECKSUM].rstrip(b"\0 "), 8)
    except ValueError:
        return None
    # The low half of Adler-32 is the sum of the bytes. The checksum's own field counts as eight spaces.
    byte_sum = zlib.adler32(header, 8 * ord(" ")) & 0xFFFF
    if checksum != byte_sum - sum(header[_CHECKSUM]):
        return None
    largest = _LARGEST_PLAIN_FILE if header[_TYPE] == _FILE else 0
    return size if 0 <= size <= largest else None


def _members_by_tarfile(stream: Any) -> Generator[Member, None, Any]:
    """Yields members of any kind, and returns the stream of what follows the end marker."""
    import tarfile

    class StrictHeader(tarfile.TarInfo):
        """`tarfile` takes a cut or corrupt header for the end of the archive."""

        @classmethod
        def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
            try:
                return super().fromtarfile(archive)
            except tarfile.HeaderError as error:
                if type(error).__name__ == "EOFHeaderError":
                    raise
                raise tarfile.ReadError(f"tar: {error}") from None

    archive = tarfile.open(fileobj=stream, mode="r|", tarinfo=StrictHeader, encoding="utf-8")  # noqa: SIM115
    while member := archive.next():
        archive.members.clear()  # type: ignore[attr-defined]  # or it remembers every header
        if member.isfile() and member.size <= READ_BYTES and not member.issparse():
            # Most members are articles, for which `extractfile` costs more than the reading.
            data = archive.fileobj.read(member.size)
            if len(data) < member.size:
                raise EOFError("it ends in the middle of a member")
            yield member.name, io.BytesIO(data)
        elif member.isfile():
            yield member.name, archive.extractfile(member)
        elif member.islnk():
            yield member.name, None
    return archive.fileobj
