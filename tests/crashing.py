"""Runs a script so that a real signal meets it at a chosen rename or sync.

Pieces and parts are made small, so that a small job has several of each.
"""

import functools
import itertools
import os
import re
import signal
from contextlib import suppress
from pathlib import Path

import psutil

from forking import Forked

_SCRIPTS = Path(__file__).resolve().parent.parent / "scripts"


class Task(Forked):
    """`at` is a pattern for the rename or sync to stop at, and `later` says how many after that one instead."""

    def __init__(self, script, *arguments, at=None, later=0, send=signal.SIGKILL, name="task", env=None):
        self.log = Path(f"{name}.log").absolute()
        self._events = Path(f"{name}.events").absolute()
        self.log.write_text("")
        self._events.write_text("")
        path = script if isinstance(script, Path) else _SCRIPTS / f"{script}.py"
        prepare = functools.partial(_watch, self._events, at, later, send)
        variables = os.environ | {key: str(value) for key, value in (env or {}).items()}
        super().__init__([str(path), *map(str, arguments)], self.log, self.log, variables, prepare=prepare)

    def events(self):
        return self._events.read_text().splitlines()

    def is_stopped(self):
        return psutil.Process(self.process.pid).status() == psutil.STATUS_STOPPED

    def kill(self):
        """Kills its workers too."""
        with suppress(ProcessLookupError):
            self.signal(signal.SIGKILL)
        self.wait()

    def succeeds(self):
        status = self.wait()
        printed = self.log.read_text()
        assert status == 0 and "Traceback" not in printed, printed
        return printed


def _watch(events, at, later, send):
    from lmprep_common.run import batch_runner, claims, copier, document_columns, layout

    layout._ALIGNMENT = 8192
    copier._LEAST_TASK_BYTES = 8192
    batch_runner._LEAST_PART_BYTES = 8192
    layout._PAGE_BYTES = 64
    document_columns._FEWEST_DOCUMENTS = 100
    claims._PATIENCE_SECONDS = 1
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs, as tests may be, ignore it
    stopped = events.with_suffix(".stopped")
    stopped.unlink(missing_ok=True)

    def watched(function, describe):
        def call(*arguments):
            with events.open("a") as file:
                file.write(f"{describe(*arguments)}\n")
            lines = events.read_text().splitlines() if at else []
            since = list(itertools.dropwhile(lambda event: not re.search(at, event), lines))
            if len(since) > later and not stopped.exists():
                stopped.touch()
                os.killpg(0, send)
            return function(*arguments)

        return call

    os.rename = watched(os.rename, lambda source, target: f"rename {target}")
    os.fsync = watched(os.fsync, lambda descriptor: f"sync {os.readlink(f'/proc/self/fd/{descriptor}')}")
