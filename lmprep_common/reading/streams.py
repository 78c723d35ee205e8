"""Opens compressed streams and tar archives so that damage always raises, where the usual readers end quietly."""

import bz2
import gzip
import io
import lzma
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any, Self

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError, tarfile.TarError, zipfile.BadZipFile)

_READ_BYTES = 1 << 17
_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "bz2": bz2.BZ2Decompressor,
    "xz": lzma.LZMADecompressor,
    "zst": lambda: zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: 31}),  # --long=31
}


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
    stream: Any = gzip.GzipFile(fileobj=raw) if compression == "gz" else _Frames(raw, _DECOMPRESSORS[compression])
    return io.BufferedReader(stream, 1 << 16)


class _StrictHeader(tarfile.TarInfo):
    """`tarfile` takes a cut or corrupt header for the end of the archive."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(f"tar: {error}") from None


def tar_members(stream: IO[bytes]) -> Iterator[tuple[str, IO[bytes]]]:
    """The regular files of a tar, in one pass."""
    with tarfile.open(fileobj=stream, mode="r|", tarinfo=_StrictHeader, encoding="utf-8") as archive:
        while member := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]  # or it remembers every header
            if member.isfile() and member.size <= _READ_BYTES and not member.issparse():
                # Most members are articles, for which `extractfile` costs more than the reading.
                if len(data := archive.fileobj.read(member.size)) < member.size:
                    raise EOFError("it ends in the middle of a member")
                yield member.name, io.BytesIO(data)
            elif member.isfile() and (file := archive.extractfile(member)):
                yield member.name, file
        # Reading to the end also makes the decompressor check its checksum.
        while rest := archive.fileobj.read(_READ_BYTES):
            if rest.strip(b"\0"):
                raise tarfile.ReadError("tar: data follows the end marker")


def zip_members(raw: IO[bytes]) -> Iterator[tuple[str, IO[bytes]]]:
    with zipfile.ZipFile(raw) as archive:
        for member in archive.infolist():
            if not member.is_dir():
                try:
                    file = archive.open(member)
                except RuntimeError as error:  # encrypted, or a compression method that Python lacks
                    raise zipfile.BadZipFile(error) from None
                with file:
                    yield member.filename, file
