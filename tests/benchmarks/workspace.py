"""A section's temporary folder, with the inputs that it makes from the corpus."""

import filecmp
import json
import sys
from pathlib import Path

import fsspec
import zstandard
from huggingface_hub import hf_hub_download
from measure import compare

HERE = Path(__file__).resolve().parent


class Workspace:
    def __init__(self, folder, options):
        self.folder, self.options = folder, options
        with fsspec.open(options.corpus, compression="infer") as file:
            lines = file.read().splitlines()
        self.lines = [line + b"\n" for line in lines if line.strip()]
        self.texts = [json.loads(line)["text"] for line in self.lines]
        self.megabytes = megabytes_of(self.texts)  # of the corpus, once
        self.gpt2 = hf_hub_download("openai-community/gpt2", "tokenizer.json")

    def write(self, name, lines, repeat=1):
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        with zstandard.open(path, "wb") if name.endswith(".zst") else path.open("wb") as file:
            for _ in range(repeat):
                for line in lines:
                    file.write(line)
        return path

    def every_nth(self, megabytes):
        """A step that leaves about so much of the corpus, for the methods that are too slow for all of it."""
        return max(1, round(self.megabytes / megabytes))

    def compare(self, rounds=None, **contenders):
        """Each contender is a command, or a list of them to run side by side."""
        lists = {name: given if isinstance(given, list) else [given] for name, given in contenders.items()}
        return compare(lists, self.folder, rounds or self.options.rounds).values()

    def require_same(self, ours, theirs):
        require(filecmp.cmp(self.folder / ours, self.folder / theirs, shallow=False), f"{ours} and {theirs}")


def require(agree, what):
    if not agree:
        raise SystemExit(f"The outputs differ: {what}.")


def megabytes_of(texts):
    return sum(len(text.encode()) for text in texts) / 1e6


def script(name, *arguments):
    return sys.executable, HERE.parent.parent / "scripts" / f"{name}.py", *arguments


def released(space, name, *arguments):
    if not space.options.release:
        raise SystemExit("This section needs --release.")
    return space.options.release, HERE.parent / "released" / "0.2" / "scripts" / f"{name}.py", *arguments


def baseline(name, *arguments, python=sys.executable):
    return python, HERE / "baselines.py", name, *arguments
