"""A bar on a terminal, and a plain line now and then in a log."""

import logging
import sys
import time
from dataclasses import dataclass, field
from typing import Any

from lmprep_common.storage.manifest import Counts

log = logging.getLogger(__name__)

_BAR_SECONDS = 0.2
_LINE_SECONDS = 30


@dataclass(kw_only=True)
class Totals:
    """How much work some batches were."""

    counts: Counts = field(default_factory=Counts)  # of all keys together
    stored_bytes: int = 0  # of the input files, which may be compressed

    def add(self, other: "Totals") -> None:
        self.counts.add(other.counts)
        self.stored_bytes += other.stored_bytes


class Progress:
    """`total_bytes` and `done_bytes` count the input files. With `log_interval`, so many documents give a line."""

    def __init__(self, total_bytes: int, done_bytes: int, log_interval: int | None, counts_tokens: bool) -> None:
        self.totals = Totals()  # of this run
        self._total_bytes = max(1, total_bytes)
        self._bytes_done_before = done_bytes
        self._log_interval = log_interval
        self._counts_tokens = counts_tokens
        self._started = time.monotonic()
        self._shown_at = self._started
        self._documents_when_shown = 0
        self._bar = _new_bar(self._total_bytes, done_bytes) if sys.stderr.isatty() else None

    def show_if_due(self) -> None:
        now = time.monotonic()
        if self._bar is not None:
            if now - self._shown_at > _BAR_SECONDS:
                self._shown_at = now
                self._bar.n = self._done_bytes()
                self._bar.set_description_str(self._status())
            return
        documents = self.totals.counts.read
        is_asked_for = self._log_interval and documents - self._documents_when_shown >= self._log_interval
        if is_asked_for or now - self._shown_at > _LINE_SECONDS:
            self._shown_at = now
            self._documents_when_shown = documents
            percent = 100 * self._done_bytes() / self._total_bytes
            log.info("%3.0f%%, %s documents, %s", percent, f"{documents:,}", self._status())

    def text_bytes_per_second(self) -> float:
        return self.totals.counts.text_bytes / (time.monotonic() - self._started)

    def seconds_left(self) -> float | None:
        if not self.totals.stored_bytes:
            return None
        return (time.monotonic() - self._started) * (self._total_bytes - self._done_bytes()) / self.totals.stored_bytes

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _done_bytes(self) -> int:
        return min(self._total_bytes, self._bytes_done_before + self.totals.stored_bytes)

    def _status(self) -> str:
        seconds = self.seconds_left()
        time_left = "?" if seconds is None else format_seconds(seconds)
        counts = self.totals.counts
        written = f"{counts.tokens:,} tokens" if self._counts_tokens else f"{counts.written:,} kept"
        return f"{self.text_bytes_per_second() / 1e6:.1f} MB/s, {written}, ETA {time_left}"


def format_seconds(seconds: float) -> str:
    if seconds > 5400:
        return f"{seconds / 3600:.1f} h"
    if seconds > 90:
        return f"{seconds / 60:.1f} min"
    return f"{seconds:.1f} s"


def _new_bar(total_bytes: int, done_bytes: int) -> Any:
    from tqdm import tqdm

    tqdm.monitor_interval = 0  # no thread before the workers fork
    bar_format = "{percentage:3.0f}%|{bar}| {desc}"
    return tqdm(total=total_bytes, initial=done_bytes, bar_format=bar_format, leave=False, dynamic_ncols=True)
