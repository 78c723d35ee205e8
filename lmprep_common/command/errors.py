"""A user's mistake ends a command with one message, and no traceback."""

import bdb
import errno
import logging
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from hydra.errors import HydraException
from omegaconf.errors import OmegaConfBaseException

from lmprep_common import UserError
from lmprep_common.messages import printable
from lmprep_common.urls import text_without_secrets

INTERRUPTED = 130  # The exit status after Ctrl-C.
_BROKEN_PIPE = 141
_EXPECTED_ERRORS = (UserError, OSError, HydraException, OmegaConfBaseException)
# Where the part of Hydra's and OmegaConf's messages starts that is only of use to their own developers.
_INNER_DETAILS = ("Config search path", "    reference_type", "object_type=")


@contextmanager
def as_messages() -> Iterator[None]:
    """Turns an exception into a message and an exit. Only a fault in code, the user's or ours, gets a traceback."""
    try:
        yield
    except KeyboardInterrupt:
        print("Interrupted. The same command goes on from here.", file=sys.stderr)
        sys.exit(INTERRUPTED)
    except bdb.BdbQuit:
        sys.exit(1)
    except BrokenPipeError:  # as in `... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(_BROKEN_PIPE)
    except Exception as error:
        if not isinstance(error, _EXPECTED_ERRORS):
            if "pdb" in sys.modules or sys.gettrace():
                raise
            _report("".join(traceback.format_exception(error)).rstrip())
        notes = getattr(error, "__notes__", [])
        _report("\n".join([f"error: {message_of(error).strip()}", *notes]))
        sys.exit(1)


def message_of(error: Exception) -> str:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"Cannot write {error.filename or 'the output'}: {error.strerror}. Make room; the same command resumes."
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    if isinstance(error, HydraException | OmegaConfBaseException):
        text = _without_details(error)
        if isinstance(error.__cause__, OmegaConfBaseException):
            text += f": {_without_details(error.__cause__)}"
        return " ".join(text.replace("full_key:", "for the key").split())
    return str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"


def _without_details(error: Exception) -> str:
    text = str(error)
    for start in _INNER_DETAILS:
        text = text.partition(start)[0]
    return text


def _report(text: str) -> None:
    """Writes to the terminal, and to the job's log file if it has one yet."""
    text = printable(text_without_secrets(text))
    print(text, file=sys.stderr)
    for handler in logging.getLogger().handlers:
        if isinstance(handler, logging.FileHandler):
            handler.handle(logging.makeLogRecord({"msg": text, "levelname": "ERROR", "name": "lmprep"}))
