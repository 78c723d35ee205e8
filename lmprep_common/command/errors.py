"""A user's mistake ends a command with one message, and no traceback."""

import bdb
import errno
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from hydra.errors import HydraException
from omegaconf.errors import OmegaConfBaseException

from lmprep_common import UserError
from lmprep_common.reading.urls import without_secrets


@contextmanager
def as_messages() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        print("Interrupted. The same command goes on from here.", file=sys.stderr)
        sys.exit(130)
    except bdb.BdbQuit:
        sys.exit(1)
    except BrokenPipeError:  # as in `... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except Exception as error:
        if not isinstance(error, UserError | OSError | HydraException | OmegaConfBaseException):
            if "pdb" in sys.modules or sys.gettrace():
                raise
            traceback.print_exception(error)
        message = "\n".join([message_of(error).strip(), *getattr(error, "__notes__", [])])
        print(f"error: {without_secrets(message)}", file=sys.stderr)
        sys.exit(1)


def message_of(error: Exception) -> str:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"Cannot write {error.filename or 'the output'}: {error.strerror}. Make room; the same command resumes."
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    if isinstance(error, HydraException | OmegaConfBaseException):
        causes = [error, *([error.__cause__] if isinstance(error.__cause__, OmegaConfBaseException) else [])]
        text = ": ".join(str(cause).split("Config search path")[0].split("    reference_type")[0] for cause in causes)
        return " ".join(text.split("object_type=")[0].replace("full_key:", "for the key").split())
    return str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
