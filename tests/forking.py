"""Runs a script in a fork of a process that has done the slow imports, which saves most of a small job's time."""

import multiprocessing
import os
import runpy
import signal
import sys

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["forking", "preloading"])


class Forked:
    """A script's run, in a process group of its own. `prepare` is called in that process, before the script."""

    def __init__(self, words, stdout, stderr, env=None, cwd=None, prepare=None):
        env = dict(os.environ if env is None else env)
        self.process = _CONTEXT.Process(target=_run, args=(words, stdout, stderr, env, cwd or os.getcwd(), prepare))
        self.process.start()

    def wait(self, seconds=240):
        """The exit status, or None if it had to be killed for taking too long."""
        self.process.join(seconds)
        status = self.process.exitcode
        if status is None:
            self.signal(signal.SIGKILL)
        return status

    def signal(self, number):
        os.killpg(self.process.pid, number)


def _run(words, stdout, stderr, env, cwd, prepare):
    os.setsid()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    for descriptor, path in ((1, stdout), (2, stderr)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    sys.stdout.reconfigure(line_buffering=True)
    if prepare:
        prepare()
    sys.argv = words
    sys.path.insert(0, os.path.dirname(os.path.abspath(words[0])))
    runpy.run_path(words[0], run_name="__main__")
