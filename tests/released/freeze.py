"""Freezes a release: `python tests/released/freeze.py VERSION`, in an environment that has that release installed.

VERSION/scripts, VERSION/input and VERSION/commands.txt must be there. This adds outputs/ and signatures.json.
"""

import ast
import dataclasses
import inspect
import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

MADE_IN = Path("/tmp/lmprep-released")  # manifests record where they were made
DOCUMENTED = {"lmprep_common.loaders": ["TokenDataset", "GlobalBatchSampler", "GptTextDataProcessor"]}


def commands_of(release):
    """By output folder: the script's name, then its arguments."""
    lines = (shlex.split(line) for line in (release / "commands.txt").read_text().splitlines())
    return {name: [*words, f"output_dir={name}"] for name, *words in lines}


def copy_input(release, folder):
    """Git keeps no modification times, and they are part of a job's identity."""
    for path in shutil.copytree(release / "input", folder / "input").rglob("*"):
        os.utime(path, (0, 0))


def lookup(name):
    module, _, attributes = name.partition(":")
    first, *rest = attributes.split(".")
    value = getattr(__import__(module, fromlist=[first]), first)
    for attribute in rest:
        value = getattr(value, attribute)
    return value


def parameters_of(value):
    """Each as its name, its kind and whether it is required. None for what cannot be called."""
    if not (inspect.isfunction(value) or inspect.isclass(value)):
        return None
    try:
        parameters = inspect.signature(value).parameters.values()
    except ValueError:  # a plain exception
        return None
    return [[p.name, p.kind.name, p.default is p.empty] for p in parameters]


def public_names(release):
    names = [f"{module}:{name}" for module, listed in DOCUMENTED.items() for name in listed]
    for script in release.glob("scripts/*.py"):
        nodes = list(ast.walk(ast.parse(script.read_text())))
        for node in nodes:
            if isinstance(node, ast.ImportFrom) and node.module.startswith("lmprep_common"):
                for alias in node.names:
                    name = f"{node.module}:{alias.name}"
                    names += [name] + [f"{name}.{member}" for member in _members(lookup(name), alias.name, nodes)]
    for name in list(names):
        if name.startswith("lmprep_common.loaders"):
            names += [f"{name}.{member}" for member in _members(lookup(name), "", [])]
    return sorted(set(names))


def _members(value, name, nodes):
    """A class's public methods; of a module, what the script uses."""
    if inspect.ismodule(value):
        return [n.attr for n in nodes if isinstance(n, ast.Attribute) and getattr(n.value, "id", None) == name]
    if not inspect.isclass(value) or value.__module__ == "collections.abc":
        return []
    fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
    return [
        member for member in vars(value) if member[0] != "_" and member not in [*fields, *getattr(value, "_fields", [])]
    ]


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
    lines = [f"{json.dumps(name)}: {json.dumps(parameters_of(lookup(name)))}" for name in public_names(release)]
    (release / "signatures.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    freeze(Path(__file__).resolve().parent / sys.argv[1])
