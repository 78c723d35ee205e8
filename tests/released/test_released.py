"""What a release offered still works. Everything under 0.1/ was made by that release, and never changes."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from released.freeze import MADE_IN, commands_of, copy_input
from support import data_of, documents_in, manifest_of, run

RELEASE = Path(__file__).resolve().parent / "0.1"
COMMANDS = commands_of(RELEASE)
FINISHED = [name for name in COMMANDS if name != "unfinished"]
EOS = 299
# One set of tokens of each format, as its output, its path there, and its format.
STREAMS = [
    ("hdf5", "", "hdf5"),
    ("npy", "", "npy"),
    ("export-megatron", "train", "megatron"),
    ("export-nanogpt", "train.bin", "nanogpt"),
    ("export-llmc", "", "llmc"),
]


def frozen(script):
    return RELEASE / "scripts" / f"{script}.py"


def run_command(name, script_of, *more):
    script, *arguments = COMMANDS[name]
    return run(script_of(script), *arguments, *more)


def restore(*names):
    """As if the release had made them here."""
    copy_input(RELEASE, Path())
    for name in names:
        for path in shutil.copytree(RELEASE / "outputs" / name, Path(name)).rglob("*"):
            if path.name.endswith("manifest.json"):
                path.write_text(path.read_text("utf-8").replace(str(MADE_IN), os.getcwd()), "utf-8")
            os.utime(path, (0, 0))


def assert_as_released(name, released=None):
    stored, made = (RELEASE / "outputs" / (released or name)), data_of(name)
    made = {file: content.replace(os.getcwdb(), bytes(MADE_IN)) for file, content in made.items()}  # in a log
    assert {file: made.get(file) for file in data_of(stored)} == data_of(stored), name
    assert [file for file in made.keys() - data_of(stored).keys() if "dropped" not in file] == []
    for old, new in zip(manifest_of(stored)["streams"], manifest_of(name)["streams"], strict=True):
        assert {key: new["counts"][key] for key in old["counts"]} == old["counts"]
        assert [source.get("digest") for source in new["sources"]] == [s.get("digest") for s in old["sources"]]


@pytest.mark.parametrize("script_of", [str])
def test_every_command_gives_the_releases_bytes(script_of):
    restore()
    for name in FINISHED:
        run_command(name, script_of)
        assert_as_released(name)


@pytest.mark.parametrize("script_of", [str])
def test_stored_outputs_are_already_finished(script_of):
    restore(*FINISHED)
    for name in FINISHED:
        assert "already finished" in run_command(name, script_of), name
        assert data_of(name) == data_of(RELEASE / "outputs" / name)


@pytest.mark.parametrize("script_of", [str])
def test_stored_outputs_verify_show_and_report(script_of):
    restore(*FINISHED)
    printed = run(script_of("inspect_tokens"), f"input=[{','.join(FINISHED)}]", "action=verify")
    assert printed.count("tokenized again") == 16 and printed.count("not checked") == 2  # of text and of retmmap
    assert "documents  14\n" in run(script_of("inspect_tokens"), "input=hdf5")
    assert "The keeper wrote" in run(script_of("inspect_tokens"), "input=hdf5", "document=0")
    assert "⟦" in run(script_of("inspect_tokens"), "input=npy", "token=9")
    run(script_of("report_tokens"), "input=[hdf5,filtered,export-llmc]")
    assert "too few words" in Path("report.html").read_text("utf-8")


def test_stored_outputs_load_and_export():
    from lmprep_common.loaders import TokenDataset

    restore(*(name for name, _, _ in STREAMS))
    for name, path, format in STREAMS:
        documents = documents_in(name, format, eos=EOS)
        ids = [EOS] * (format == "llmc") + [token for document in documents for token in document]
        dataset = TokenDataset(Path(name, path), 16)
        assert np.concatenate([sample["input_ids"] for sample in dataset]).tolist() == ids[: 16 * len(dataset)]
        assert len(ids) - 16 * len(dataset) <= 17
        run("export_tokens", f"input={Path(name, path)}", "format=megatron", f"output_dir=from-{name}")
        assert documents_in(f"from-{name}", "megatron") == documents


@pytest.mark.parametrize("script_of", [str])
def test_the_releases_unfinished_job_is_finished_and_never_misread(script_of):
    restore("unfinished")
    assert "unfinished" in run(script_of("inspect_tokens"), "input=unfinished")
    (part,) = Path("unfinished").glob(".*/parts/*.part")
    part.write_bytes(bytes(16) + part.read_bytes()[16:])  # that release kept no checksums of unfinished work
    run_command("unfinished", script_of, "rank=null")
    assert_as_released("unfinished", "hdf5")
