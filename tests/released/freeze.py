"""Freezes a release's outputs: `python tests/released/freeze.py VERSION`, where that release is installed.

VERSION/scripts, VERSION/input and VERSION/commands.txt must be there. This adds VERSION/outputs.
"""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

MADE_IN = Path("/tmp/lmprep-released")  # manifests record where they were made


def commands_of(release):
    """By output folder: the script's name, then its arguments."""
    lines = (shlex.split(line) for line in (release / "commands.txt").read_text().splitlines())
    return {name: [*words, f"output_dir={name}"] for name, *words in lines}


def copy_input(release, folder):
    """Git keeps no modification times, and a release's manifests record them."""
    for path in shutil.copytree(release / "input", folder / "input").rglob("*"):
        os.utime(path, (0, 0))


def freeze(release):
    MADE_IN.mkdir()
    copy_input(release, MADE_IN)
    shutil.copytree(release / "scripts", MADE_IN / "scripts")
    for name, (script, *arguments) in commands_of(release).items():
        subprocess.run([sys.executable, f"scripts/{script}.py", *arguments], cwd=MADE_IN, check=True)
        for path in (MADE_IN / name).rglob("*"):  # an export's inputs
            os.utime(path, (0, 0))
        shutil.copytree(MADE_IN / name, release / "outputs" / name)
    shutil.rmtree(MADE_IN)


if __name__ == "__main__":
    freeze(Path(__file__).resolve().parent / sys.argv[1])
