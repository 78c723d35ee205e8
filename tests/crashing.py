"""Runs a script so that a real signal meets it at a chosen rename or sync.

Hundreds of runs are needed, so each is forked from a process that has imported lmprep already. Pieces and parts are
made small, so that a small job has several of each.
"""

import itertools
import multiprocessing
import os
import re
import runpy
import signal
import sys
from pathlib import Path

from support import ROOT

TINY = f"tokenizer.path={ROOT}/tests/released/0.1/input/tiny.json"
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["lmprep_common.api", "crashing", "gigatoken", "hydra._internal.core_plugins"])


class Task:
    """`at` is a pattern for the rename or sync to stop at, and `later` says how many after that one instead."""

    def __init__(self, script, *arguments, at=None, later=0, send=signal.SIGKILL, name="task"):
        self.log, self._events = Path(f"{name}.log").absolute(), Path(f"{name}.events").absolute()
        self._events.write_text("")
        path = script if isinstance(script, Path) else ROOT / "scripts" / f"{script}.py"
        words = [str(path), *map(str, arguments)]
        self.process = _CONTEXT.Process(target=_run, args=(words, os.getcwd(), self.log, self._events, at, later, send))
        self.process.start()

    def events(self):
        return self._events.read_text().splitlines()

    def wait(self):
        self.process.join(200)
        if self.process.exitcode is None:
            self.signal(signal.SIGKILL)
        return self.process.exitcode

    def succeeds(self):
        status, printed = self.wait(), self.log.read_text()
        assert status == 0 and "Traceback" not in printed, printed
        return printed

    def signal(self, number):
        os.killpg(self.process.pid, number)


def _run(words, folder, log, events, at, later, send):
    from lmprep_common.running import board, copying, layout, text_job

    layout._ALIGNMENT = copying._LEAST_TASK_BYTES = text_job._LEAST_PART_BYTES = 8192
    board._PATIENCE_SECONDS = 1
    os.setsid()
    os.chdir(folder)
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)

    def watched(function, describe):
        def call(*arguments):
            with events.open("a") as file:
                file.write(f"{describe(*arguments)}\n")
            since = (
                list(itertools.dropwhile(lambda event: not re.search(at, event), events.read_text().splitlines()))
                if at
                else []
            )
            if len(since) > later and not stopped.exists():
                stopped.touch()
                os.killpg(0, send)
            return function(*arguments)

        return call

    (stopped := events.with_suffix(".stopped")).unlink(missing_ok=True)
    os.rename = watched(os.rename, lambda source, target: f"rename {target}")
    os.fsync = watched(os.fsync, lambda descriptor: f"sync {os.readlink(f'/proc/self/fd/{descriptor}')}")
    sys.argv = words
    runpy.run_path(words[0], run_name="__main__")
