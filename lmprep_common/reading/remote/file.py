"""A remote file to read and seek in. Each run of bytes that will be read takes one request, however long it is."""

import io
import os
import queue
import threading
from bisect import bisect_right
from collections.abc import Iterable
from typing import Any, NamedTuple

from lmprep_common.reading.remote.retries import Patience
from lmprep_common.reading.remote.store import BLOCK_BYTES, Stamp
from lmprep_common.reading.remote.stores import store_of

_BLOCKS_AHEAD = 8  # in each download
_BLOCKS_KEPT = 16  # since readers step back, or take turns between columns
_RUNS_AHEAD = 3
_MOST_DOWNLOADS = 16
_FIRST_UNPLANNED_BYTES = 1 << 14
_MOST_UNPLANNED_BYTES = 4 << 20


class _Run(NamedTuple):
    start: int
    end: int


class _Block(NamedTuple):
    start: int
    data: bytes

    def holds(self, position: int) -> bool:
        return self.start <= position < self.start + len(self.data)


class RemoteFile(io.RawIOBase):
    """One version of a file. The `ranges` that will be read are fetched ahead, and little else is fetched."""

    def __init__(self, url: str, stamp: Stamp, ranges: Iterable[tuple[int, int]]) -> None:
        self._downloads: list[_Download] = []  # the latest used comes last
        self._kept: list[_Block] = []  # likewise
        self._url = url
        self._stamp = stamp
        self._position = 0
        self._runs = _joined(ranges, stamp.size)
        self._begun_runs: set[_Run] = set()
        self._unplanned_bytes = _FIRST_UNPLANNED_BYTES

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._stamp.size}
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer)
        done = 0
        while done < len(view) and self._position < self._stamp.size:
            wanted = len(view) - done
            block = self._block_at(self._position, wanted)
            offset = self._position - block.start
            piece = memoryview(block.data)[offset : offset + wanted]
            view[done : done + len(piece)] = piece
            done += len(piece)
            self._position += len(piece)
        return done

    def close(self) -> None:
        for download in self._downloads:
            download.stop()
        self._downloads = []
        self._kept = []
        super().close()

    def _block_at(self, position: int, wanted: int) -> _Block:
        for block in reversed(self._kept):
            if block.holds(position):
                self._keep(block)
                return block
        download = self._download_for(position, wanted)
        while True:
            block = download.next_block()
            self._keep(block)
            if block.holds(position):
                return block

    def _keep(self, block: _Block) -> None:
        others = [each for each in self._kept if each is not block]
        self._kept = [*others, block][-_BLOCKS_KEPT:]

    def _download_for(self, position: int, wanted: int) -> "_Download":
        """A download that will soon bring `position`. Those of the next runs are begun too."""
        number = bisect_right(self._runs, _Run(position, self._stamp.size)) - 1
        is_planned = number >= 0 and position < self._runs[number].end
        near = [download for download in self._downloads if download.is_near(position)]
        if near:
            download = max(near, key=lambda download: download.position)
            self._downloads.remove(download)
        elif is_planned:
            download = _Download(self._url, self._stamp, position, self._runs[number].end)
        else:
            end = min(position + max(wanted, self._unplanned_bytes), self._stamp.size)
            download = _Download(self._url, self._stamp, position, end)
            self._unplanned_bytes = min(4 * self._unplanned_bytes, _MOST_UNPLANNED_BYTES)
        self._downloads = [each for each in self._downloads if each.position < each.end]
        if is_planned:
            self._begun_runs.add(self._runs[number])
            for run in self._runs[number + 1 : number + 1 + _RUNS_AHEAD]:
                if run not in self._begun_runs:
                    self._begun_runs.add(run)
                    self._downloads.append(_Download(self._url, self._stamp, run.start, run.end))
        self._downloads.append(download)
        while len(self._downloads) > _MOST_DOWNLOADS:
            self._downloads.pop(0).stop()
        return download


class _Download:
    """A range that a thread fetches, a few blocks ahead of its reader. After a failure it goes on where it was."""

    def __init__(self, url: str, stamp: Stamp, start: int, end: int) -> None:
        self.position = start  # of the next block that the reader gets
        self.end = end
        self._url = url
        self._stamp = stamp
        self._store = store_of(url)
        self._arrived: queue.Queue[bytes | Exception] = queue.Queue(_BLOCKS_AHEAD)
        self._failure: Exception | None = None
        self._is_stopped = False
        threading.Thread(target=self._run, args=[start], daemon=True).start()

    def is_near(self, position: int) -> bool:
        """Whether reading on to `position` is cheaper than another request."""
        return self.position <= position < min(self.end, self.position + _BLOCKS_AHEAD * BLOCK_BYTES)

    def next_block(self) -> _Block:
        arrived = self._failure or self._arrived.get()
        if isinstance(arrived, Exception):
            self._failure = arrived
            raise arrived
        block = _Block(self.position, arrived)
        self.position += len(arrived)
        return block

    def stop(self) -> None:
        """It takes no lock, since a forked process may call it on its parent's downloads."""
        self._is_stopped = True

    def _run(self, position: int) -> None:
        try:
            self._fetch_from(position)
        except Exception as error:
            self._hand_over(error)

    def _fetch_from(self, position: int) -> None:
        patience = Patience(self._store, self._url)
        while position < self.end and not self._is_stopped:
            try:
                for data in self._store.blocks(self._url, self._stamp, position, self.end):
                    self._hand_over(data)
                    if self._is_stopped:
                        return
                    position += len(data)
                    patience = Patience(self._store, self._url)
            except Exception as error:
                patience.wait_or_raise(error)

    def _hand_over(self, arrived: bytes | Exception) -> None:
        while not self._is_stopped:
            try:
                self._arrived.put(arrived, timeout=0.5)
            except queue.Full:
                continue
            return


def _joined(ranges: Iterable[tuple[int, int]], size: int) -> list[_Run]:
    """The ranges in order. Two are joined where the gap between them costs less than a request."""
    runs: list[_Run] = []
    for start, end in sorted(ranges):
        end = min(end, size)
        if runs and start - runs[-1].end <= max(1024, (end - start) // 8):
            runs[-1] = _Run(runs[-1].start, max(end, runs[-1].end))
        else:
            runs.append(_Run(start, end))
    return runs
