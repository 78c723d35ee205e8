"""Opens compressed streams and tar archives so that damage always raises, where the usual readers end quietly."""

import io
import sys
import zlib
from collections.abc import Callable, Generator, Iterator
from typing import IO, Any

Member = tuple[str, IO[bytes] | None]  # None for a hard link, whose data has gone by

_READ_BYTES = 1 << 17
# Each codec is imported on use, and only then can it raise.
_ERRORS = {
    "zlib": "error",
    "zlib_ng.zlib_ng": "error",
    "lzma": "LZMAError",
    "compression.zstd": "ZstdError",
    "backports.zstd": "ZstdError",
    "tarfile": "TarError",
    "zipfile": "BadZipFile",
    "pyarrow": "ArrowException",
    "warcio.exceptions": "ArchiveLoadFailed",
}


def signs_of_damage() -> tuple[type[Exception], ...]:
    loaded = (getattr(sys.modules[module], name) for module, name in _ERRORS.items() if module in sys.modules)
    return OSError, EOFError, *loaded


class _Frames(io.RawIOBase):
    """Concatenated frames. `bz2.open` and `lzma.open` take a damaged later frame for harmless trailing bytes."""

    def __init__(self, raw: IO[bytes], new_decompressor: Callable[[], Any]) -> None:
        self._raw, self._new_decompressor = raw, new_decompressor
        self._frame = new_decompressor()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            compressed = b""
            if self._frame.eof:
                compressed = self._frame.unused_data
                while not (compressed := compressed.lstrip(b"\0")):  # xz allows zeros between frames
                    if not (compressed := self._raw.read(_READ_BYTES)):
                        return 0
                self._frame = self._new_decompressor()
            elif self._frame.needs_input and not (compressed := self._raw.read(_READ_BYTES)):
                raise EOFError("it ends in the middle of its compressed data")
            if data := self._frame.decompress(compressed, min(len(buffer), _READ_BYTES)):
                buffer[: len(data)] = data
                return len(data)


def decompressed(raw: IO[bytes], compression: str | None) -> IO[bytes]:
    if not compression:
        return raw
    stream: Any
    if compression == "gz":
        from zlib_ng import gzip_ng

        stream = gzip_ng.GzipFile(fileobj=raw)
    elif compression == "xz":
        import lzma

        stream = _Frames(raw, lzma.LZMADecompressor)
    elif compression == "bz2":
        import bz2

        stream = _Frames(raw, bz2.BZ2Decompressor)
    else:
        if sys.version_info >= (3, 14):
            from compression import zstd
        else:
            from backports import zstd
        long_window: Any = {zstd.DecompressionParameter.window_log_max: 31}  # zstd --long=31
        stream = _Frames(raw, lambda: zstd.ZstdDecompressor(options=long_window))
    return io.BufferedReader(stream, 1 << 16)


def tar_members(stream: IO[bytes]) -> Iterator[Member]:
    """The regular files of a tar, in one pass. `tarfile` takes over at the first header that is not the plainest."""
    while (size := _plain_member_size(header := stream.read(512))) is not None:
        data = stream.read(size)
        if len(data) + len(stream.read(-size % 512)) < size + -size % 512:
            raise EOFError("it ends in the middle of a member")
        if header[156] == ord("0"):
            yield header[:100].partition(b"\0")[0].decode(errors="surrogateescape"), io.BytesIO(data)
    if header != bytes(512):
        stream = yield from _any_tar_members(rejoined(header, stream))
    # Reading to the end also makes the decompressor check its checksum.
    while rest := stream.read(_READ_BYTES):
        if rest.count(0) < len(rest):
            raise OSError("tar: data follows the end marker")


def _plain_member_size(header: bytes) -> int | None:
    """Of a folder or small file with a short name. For articles, `tarfile` costs a third as much as xz itself."""
    if len(header) < 512 or header[156] not in b"05" or header[345] or header[257:262] != b"ustar":
        return None
    try:
        size, checksum = int(header[124:136].rstrip(b"\0"), 8), int(header[148:156].rstrip(b"\0 "), 8)
    except ValueError:
        return None
    # The low half of Adler-32 is the sum of the bytes. The checksum's own field counts as spaces.
    is_intact = checksum == (zlib.adler32(header, 256) & 0xFFFF) - sum(header[148:156])
    return size if is_intact and 0 <= size <= (1 << 22 if header[156] == ord("0") else 0) else None


def rejoined(head: bytes, rest: IO[bytes]) -> IO[bytes]:
    """A stream with its first bytes put back."""
    return io.BufferedReader(_Rejoined(io.BytesIO(head), rest), 1 << 16)


class _Rejoined(io.RawIOBase):
    def __init__(self, head: Any, rest: Any) -> None:
        self._head, self._rest = head, rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return int(self._head.readinto(buffer) or self._rest.readinto(buffer))


def _any_tar_members(stream: Any) -> Generator[Member, None, Any]:
    """Returns what follows the end marker."""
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
        if member.isfile() and member.size <= _READ_BYTES and not member.issparse():
            # Most members are articles, for which `extractfile` costs more than the reading.
            if len(data := archive.fileobj.read(member.size)) < member.size:
                raise EOFError("it ends in the middle of a member")
            yield member.name, io.BytesIO(data)
        elif member.isfile() and (file := archive.extractfile(member)):
            yield member.name, file
        elif member.islnk():
            yield member.name, None
    return archive.fileobj


def zip_members(raw: IO[bytes]) -> Iterator[Member]:
    import zipfile

    with zipfile.ZipFile(raw) as archive:
        for member in archive.infolist():
            if not member.is_dir():
                try:
                    file = archive.open(member)
                except RuntimeError as error:  # encrypted, or a compression method that Python lacks
                    raise zipfile.BadZipFile(error) from None
                with file:
                    yield member.filename, file
