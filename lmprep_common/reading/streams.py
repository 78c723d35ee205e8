"""Opens compressed streams so that damage always raises, where the usual readers end quietly."""

import io
import sys
from collections.abc import Callable
from typing import IO, Any

READ_BYTES = 1 << 17
_BUFFER_BYTES = 1 << 16
_COMPRESSIONS = {".gz": "gz", ".tgz": "gz", ".zst": "zst", ".zstd": "zst", ".xz": "xz", ".bz2": "bz2"}
# The error of each library that reads files. Each is imported on use, and only then can it raise.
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


def compression_of(name: str) -> str | None:
    """The compression that a file's name shows: gz, zst, xz or bz2."""
    return _COMPRESSIONS.get(name[name.rfind(".") :].lower())


def signs_of_damage() -> tuple[type[Exception], ...]:
    """The errors that a cut or corrupt file can raise."""
    loaded = [getattr(sys.modules[module], name) for module, name in _ERRORS.items() if module in sys.modules]
    return OSError, EOFError, *loaded


def decompressed(raw: IO[bytes], compression: str | None) -> IO[bytes]:
    """The unpacked bytes of `raw`. `compression` is what `compression_of` gives."""
    if not compression:
        return raw
    return io.BufferedReader(_OPENERS[compression](raw), _BUFFER_BYTES)


def rejoined(head: bytes, rest: IO[bytes]) -> IO[bytes]:
    """A stream with its first bytes put back."""
    return io.BufferedReader(_Rejoined(io.BytesIO(head), rest), _BUFFER_BYTES)


def read_at_most(stream: IO[bytes], limit: int) -> bytes:
    """Reads in steps, because `read(limit)` would allocate the limit for every small file."""
    steps: list[bytes] = []
    while limit > 0 and (step := stream.read(min(limit, _BUFFER_BYTES))):
        steps.append(step)
        limit -= len(step)
    return b"".join(steps)


class _Frames(io.RawIOBase):
    """Concatenated frames. `bz2.open` and `lzma.open` take a damaged later frame for harmless trailing bytes."""

    def __init__(self, raw: IO[bytes], new_decompressor: Callable[[], Any]) -> None:
        self._raw = raw
        self._new_decompressor = new_decompressor
        self._frame = new_decompressor()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            compressed = b""
            if self._frame.eof:
                compressed = self._start_of_next_frame()
                if not compressed:
                    return 0
                self._frame = self._new_decompressor()
            elif self._frame.needs_input:
                compressed = self._raw.read(READ_BYTES)
                if not compressed:
                    raise EOFError("it ends in the middle of its compressed data")
            data = self._frame.decompress(compressed, min(len(buffer), READ_BYTES))
            if data:
                buffer[: len(data)] = data
                return len(data)

    def _start_of_next_frame(self) -> bytes:
        """It is empty at the file's end. Zeros are skipped, since xz allows them between frames."""
        start: bytes = self._frame.unused_data.lstrip(b"\0")
        while not start and (more := self._raw.read(READ_BYTES)):
            start = more.lstrip(b"\0")
        return start


class _Rejoined(io.RawIOBase):
    def __init__(self, head: Any, rest: Any) -> None:
        self._head = head
        self._rest = rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return int(self._head.readinto(buffer) or self._rest.readinto(buffer))


def _open_gzip(raw: IO[bytes]) -> Any:
    from zlib_ng import gzip_ng

    return gzip_ng.GzipFile(fileobj=raw)


def _open_xz(raw: IO[bytes]) -> _Frames:
    import lzma

    return _Frames(raw, lzma.LZMADecompressor)


def _open_bzip2(raw: IO[bytes]) -> _Frames:
    import bz2

    return _Frames(raw, bz2.BZ2Decompressor)


def _open_zstd(raw: IO[bytes]) -> _Frames:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    long_window: Any = {zstd.DecompressionParameter.window_log_max: 31}  # for files from zstd --long=31
    return _Frames(raw, lambda: zstd.ZstdDecompressor(options=long_window))


_OPENERS: dict[str, Callable[[IO[bytes]], Any]] = {
    "gz": _open_gzip,
    "xz": _open_xz,
    "bz2": _open_bzip2,
    "zst": _open_zstd,
}
