"""A bar on a terminal, and a plain line now and then in a log."""

import logging
import sys
import time
from collections import Counter
from datetime import timedelta
from typing import Any

log = logging.getLogger(__name__)

_LINE_SECONDS = 30


class Progress:
    """`total` and `done` are in bytes of the input files; the rate is in bytes of text."""

    def __init__(self, total: int, done: int, log_interval: int | None) -> None:
        self.totals: Counter[str] = Counter()
        self._total, self._done_before, self._log_interval = max(1, total), done, log_interval
        self._started = self._shown_at = time.monotonic()
        self._read_when_shown = 0
        self._bar: Any = None
        if sys.stderr.isatty():
            from tqdm import tqdm

            tqdm.monitor_interval = 0  # no thread before the workers fork
            layout = "{percentage:3.0f}%|{bar}| {desc}"
            self._bar = tqdm(total=self._total, initial=done, bar_format=layout, leave=False, dynamic_ncols=True)

    def update(self, totals: Counter[str] | None) -> None:
        self.totals.update(totals)
        now = time.monotonic()
        done = min(self._total, self._done_before + self.totals["stored_bytes"])
        if self._bar is not None:
            if now - self._shown_at > 0.2:
                self._bar.n, self._shown_at = done, now
                self._bar.set_description_str(self._status(done))
            return
        is_due = self._log_interval and self.totals["read"] - self._read_when_shown >= self._log_interval
        if is_due or now - self._shown_at > _LINE_SECONDS:
            self._shown_at, self._read_when_shown = now, self.totals["read"]
            read = f"{self.totals['read']:,}"
            log.info("%3.0f%%, %s documents, %s", 100 * done / self._total, read, self._status(done))

    def _status(self, done: int) -> str:
        elapsed = time.monotonic() - self._started
        stored = self.totals["stored_bytes"]
        left = timedelta(seconds=round(elapsed * (self._total - done) / stored)) if stored else "?"
        return f"{self.totals['text_bytes'] / 1e6 / elapsed:.1f} MB/s, {self.totals['tokens']:,} tokens, ETA {left}"

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
