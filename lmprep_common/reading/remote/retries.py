"""Which failures of a request are tried again, after what pause, and how the others are put to the user."""

import errno
import logging
import re
import time
from collections.abc import Callable
from typing import Any, TypeVar

from lmprep_common import UserError
from lmprep_common.messages import printable
from lmprep_common.reading.remote.store import Store
from lmprep_common.urls import text_without_secrets

log = logging.getLogger(__name__)

T = TypeVar("T")

_PAUSES = (0.2, 1, 4, 10)  # seconds before each further try
_PAUSES_WHEN_LIMITED = (1, 2, 4, 8, 16, 32, 60)  # after a 429 that does not say for how long
_LONGEST_WAIT = 15 * 60  # in all, for a server that does say. The Hub's limits last five minutes.
_MOST_WAITS = 20
_TOO_MANY_REQUESTS = 429
_PASSING_CLIENT_ERRORS = (408, 425, _TOO_MANY_REQUESTS)


def attempt(store: Store, url: str, action: Callable[[], T]) -> T:
    """Gives what `action` gives, once it succeeds."""
    patience = Patience(store, url, may_retry=not store.retries_by_itself)
    while True:
        try:
            return action()
        except Exception as error:
            patience.wait_or_raise(error)


class Patience:
    """The failures of one request so far."""

    def __init__(self, store: Store, url: str, may_retry: bool = True) -> None:
        self._store = store
        self._url = url
        self._may_retry = may_retry
        self._failures = 0
        self._waits: list[float] = []  # that the server asked for

    def wait_or_raise(self, error: Exception) -> None:
        """Returns when it is time to try again. Else it raises `FileNotFoundError` or a `UserError`."""
        if isinstance(error, UserError):
            raise error
        response = _response_of(error)
        status = getattr(response, "status_code", None) or getattr(response, "status", None)
        if status == 404 or isinstance(error, FileNotFoundError):
            raise FileNotFoundError(errno.ENOENT, "No such object", self._url) from None
        said = text_without_secrets(str(error) or type(error).__name__).partition("\n")[0].rstrip(".")
        if status in (401, 403) or isinstance(error, PermissionError) or "credentials" in said:
            raise UserError(f"No permission to read {self._url} ({said}). {self._store.login_advice}.") from None
        asked = _seconds_asked_for(response, status)
        pause = self._next_pause(status, asked)
        if pause is None or isinstance(error, ValueError):
            if asked:
                said += f"; the server asks for a wait of {asked:,.0f} s"
            raise UserError(
                f"Cannot read {self._url} ({said}). The same command goes on where this one stopped."
            ) from None
        if asked is not None or status == _TOO_MANY_REQUESTS:
            log.info("The server of %s is busy. Trying again in %.0f s.", printable(self._url), pause)
        time.sleep(pause)

    def _next_pause(self, status: int | None, asked: float | None) -> float | None:
        """None if it is time to give up."""
        if asked is not None:
            self._waits.append(max(asked, _PAUSES[0]))
            if len(self._waits) > _MOST_WAITS or sum(self._waits) > _LONGEST_WAIT:
                return None
            return self._waits[-1]
        is_lasting = status is not None and 400 <= status < 500 and status not in _PASSING_CLIENT_ERRORS
        pauses = _PAUSES_WHEN_LIMITED if status == _TOO_MANY_REQUESTS else _PAUSES
        self._failures += 1
        if is_lasting or not self._may_retry or self._failures > len(pauses):
            return None
        return pauses[self._failures - 1]


def _response_of(error: Exception) -> Any:
    """The Hub's errors carry their response, and urllib's are one."""
    return vars(error).get("response", error)


def _seconds_asked_for(response: Any, status: int | None) -> float | None:
    import email.utils

    headers = getattr(response, "headers", None) or {}
    retry_after = (headers.get("Retry-After") or "").strip()
    if re.fullmatch(r"\d+(\.\d+)?", retry_after):
        return float(retry_after)
    date = email.utils.parsedate_tz(retry_after)
    if date:
        return max(0, email.utils.mktime_tz(date) - time.time())
    # The Hub tells in each reply when its limit starts anew, as in `RateLimit: "api";r=0;t=55`.
    renewal = re.search(r";\s*t=(\d+)", headers.get("RateLimit") or "")
    if renewal and status == _TOO_MANY_REQUESTS:
        return int(renewal[1]) + 1
    return None
