"""What a release offered still works. Everything under 0.1/ and 0.2/ was made by that release, and never changes."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from released.freeze import MADE_IN, commands_of, copy_input
from support import (
    ROOT,
    TINY_EOS,
    TINY_FILE,
    data_of,
    documents_in,
    ids_of,
    manifest_of,
    megatron_documents,
    run,
    write_jsonl,
)

HERE = Path(__file__).resolve().parent
# The outputs whose bytes today's defaults would change, each with the key that keeps them.
KEPT_BY = {
    "no-bos": "add_bos_token=false",
    "end-of-turn": "tokenizer.declared_eos=true",
    "quoting": "special_tokens=match",
}
# One set of tokens of each format: its output, its path there, and its format.
TOKEN_SETS = [
    ("hdf5", "", "hdf5"),
    ("npy", "", "npy"),
    ("export-megatron", "train", "megatron"),
    ("export-nanogpt", "train.bin", "nanogpt"),
    ("export-llmc", "", "llmc"),
]


def comparable(folder):
    """An output's files, without what is bookkeeping and has changed on purpose."""
    files = {}
    for name, content in data_of(folder).items():
        if "dropped" in name:  # The tables of drops hold more than they did.
            continue
        if name.endswith("documents.table") and "chat" in Path(folder).name:
            # A conversation's hash is now of what it says, in whichever layout.
            files[name] = np.load(Path(folder, name))[["length", "source", "line"]].tolist()
        else:
            files[name] = content.replace(os.getcwdb(), bytes(MADE_IN))  # in the log of bad records
    return files


class Release:
    """A release's stored outputs, and the scripts that their commands are run with."""

    def __init__(self, version, scripts):
        self.folder = HERE / version
        self.scripts = scripts
        self.commands = commands_of(self.folder)
        self.finished = [name for name in self.commands if name != "unfinished"]

    def script(self, name):
        path = self.scripts / f"{name}.py"
        return path if path.exists() else self.folder / "scripts" / f"{name}.py"  # a copy from that release's docs

    def run(self, name, *more, **options):
        script, *arguments = self.commands[name]
        return run(self.script(script), *arguments, "workers=1", *more, **options)

    def keeping(self, name):
        return [KEPT_BY[name]] if name in KEPT_BY else []

    def stored(self, name):
        return self.folder / "outputs" / name

    def restore(self, *names):
        """Leaves the input and these outputs in the current folder, as if the release had made them here."""
        copy_input(self.folder, Path())
        for name in names:
            for path in shutil.copytree(self.stored(name), Path(name)).rglob("*"):
                if path.name.endswith("manifest.json"):
                    path.write_text(path.read_text("utf-8").replace(str(MADE_IN), os.getcwd()), "utf-8")
                os.utime(path, (0, 0))

    def assert_made_again(self, name, stored_name=None):
        stored = self.stored(stored_name or name)
        assert comparable(name) == comparable(stored), name
        for old, new in zip(manifest_of(stored)["streams"], manifest_of(name)["streams"], strict=True):
            old_counts = {key: value for key, value in old["counts"].items() if key != "noted"}
            assert {key: new["counts"][key] for key in old_counts} == old_counts, name
            assert [source.get("digest") for source in new["sources"]] == [s.get("digest") for s in old["sources"]]


FIRST = Release("0.1", ROOT / "scripts")
SECOND = Release("0.2", ROOT / "scripts")
SECOND_BY_ITS_SCRIPTS = Release("0.2", HERE / "0.2" / "scripts")


def releases(quick):
    """Parametrizes a test. Only the release `quick` is in the quick set."""
    named = {"0.1": FIRST, "0.2": SECOND, "0.2-scripts": SECOND_BY_ITS_SCRIPTS}
    return pytest.mark.parametrize(
        "release",
        [
            pytest.param(release, id=name, marks=[] if release is quick else [pytest.mark.slow])
            for name, release in named.items()
        ],
    )


@releases(quick=SECOND_BY_ITS_SCRIPTS)
def test_every_command_gives_the_releases_bytes(release):
    release.restore()
    for name in release.finished:
        release.run(name, *release.keeping(name))
        release.assert_made_again(name)


@releases(quick=SECOND)
def test_stored_outputs_are_already_finished(release):
    release.restore(*release.finished)
    for name in release.finished:
        assert "already finished" in release.run(name, *release.keeping(name)), name
        assert data_of(name) == data_of(release.stored(name))


@pytest.mark.parametrize("name", KEPT_BY)
def test_an_output_that_a_new_default_would_change_is_refused_with_the_key_that_keeps_it(name):
    SECOND.restore(name)
    assert KEPT_BY[name] in SECOND.run(name, fails=True)
    assert data_of(name) == data_of(SECOND.stored(name))


@releases(quick=SECOND_BY_ITS_SCRIPTS)
def test_stored_outputs_verify_show_and_report(release):
    release.restore(*release.finished)
    inspect = release.script("inspect_tokens")
    printed = run(inspect, f"input=[{','.join(release.finished)}]", "action=verify", "workers=0")
    token_sets = [entry for name in release.finished for entry in manifest_of(name)["streams"]]
    assert printed.count("tokenized again") + printed.count("not checked") >= len(token_sets)
    assert printed.count("not checked") <= {"0.1": 2, "0.2": 6}[release.folder.name], printed
    assert "documents  14\n" in run(inspect, "input=hdf5")
    assert "The keeper wrote" in run(inspect, "input=hdf5", "document=0")
    assert "⟦" in run(inspect, "input=npy", "token=9")
    assert "too few words" in run(inspect, "input=filtered", "action=dropped")
    run(release.script("report_tokens"), "input=[hdf5,filtered,export-llmc]")
    assert "too few words" in Path("report.html").read_text("utf-8")


@releases(quick=SECOND)
def test_stored_outputs_export(release):
    release.restore(*(name for name, _, _ in TOKEN_SETS))
    for name, path, format in TOKEN_SETS:
        run(release.script("export_tokens"), f"input={Path(name, path)}", "format=megatron", f"output_dir=from-{name}")
        assert documents_in(f"from-{name}", "megatron") == documents_in(name, format, eos=TINY_EOS)


@pytest.mark.slow
def test_the_newer_kinds_of_output_export():
    """Each is converted to Megatron's format, and must hold the documents of the output that it was made from."""
    SECOND.restore(*SECOND.finished)
    plain = sorted(documents_in("hdf5", "hdf5", eos=TINY_EOS))
    uncleaned = sorted(megatron_documents("megatron/corpus_text_document"))
    cases = {
        "export-olmo": plain,
        "packed-npy": plain,
        "export-parquet": plain,
        "packed-chat": sorted(documents_in("chat", "megatron")),
        "mix": sorted(documents_in("mix", "megatron") + documents_in("mix", "megatron", "val")),
        "lazy": uncleaned,
        "shards": uncleaned,
    }
    for name, expected in cases.items():
        run("export_tokens", f"input={name}", "format=megatron", f"output_dir=from-{name}")
        pairs = Path(f"from-{name}").rglob("*.idx")
        assert sorted(ids for pair in pairs for ids in megatron_documents(pair.with_suffix(""))) == expected, name


@pytest.mark.slow
@pytest.mark.parametrize("release", [FIRST, SECOND], ids=["0.1", "0.2"])
def test_stored_outputs_load(release):
    from lmprep_common.loaders import TokenDataset

    release.restore(*(name for name, _, _ in TOKEN_SETS))
    for name, path, format in TOKEN_SETS:
        ids = [token for document in documents_in(name, format, eos=TINY_EOS) for token in document]
        if format == "llmc":
            ids.insert(0, TINY_EOS)
        dataset = TokenDataset(Path(name, path), 16)
        assert np.concatenate([sample["input_ids"] for sample in dataset]).tolist() == ids[: 16 * len(dataset)]
        assert len(ids) - 16 * len(dataset) <= 17


@releases(quick=SECOND)
def test_stored_outputs_extend(release):
    release.restore("hdf5", "megatron")
    text = "A page that came later."
    write_jsonl("input/docs/c.jsonl", [{"text": text, "title": "Later"}])
    added = [*ids_of(text, TINY_FILE), TINY_EOS]

    before = documents_in("hdf5", "hdf5", eos=TINY_EOS)
    release.run("hdf5", "extend=true")
    assert documents_in("hdf5", "hdf5", eos=TINY_EOS) == [*before, added]

    before = megatron_documents("megatron/corpus_text_document")
    release.run("megatron", "extend=true")
    assert megatron_documents("megatron/corpus_text_document") == [*before, added]
    assert "tokenized again" in run("inspect_tokens", "input=[hdf5,megatron]", "action=verify", "workers=0")


@releases(quick=SECOND)
def test_the_releases_unfinished_job_is_finished_and_never_misread(release):
    release.restore("unfinished")
    assert "unfinished" in run(release.script("inspect_tokens"), "input=unfinished")
    (part,) = Path("unfinished").glob(".*/parts/*.part")
    part.write_bytes(bytes(16) + part.read_bytes()[16:])
    release.run("unfinished", "rank=null")
    release.assert_made_again("unfinished", "hdf5")


def test_the_documented_program_that_runs_a_job_in_python():
    program = SECOND_BY_ITS_SCRIPTS.script("batches")
    run(program)  # It makes its own assertions.
    assert np.load("scored/scored_slice_0.npy").tolist() == [*ids_of("Kept."), 50256]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "script", "batch_size"),
    [("token_dataset", "preprocess_pile", 4), ("text_loader", "prepare_openwebtext", 2)],
)
def test_the_documented_training_loops(program, script, batch_size):
    run(SECOND_BY_ITS_SCRIPTS.script(script))
    batches = []
    exec(SECOND_BY_ITS_SCRIPTS.script(program).read_text(), {"train_step": lambda *batch: batches.append(batch)})
    assert batches
    for ids, labels in batches:
        assert ids.shape == (batch_size, 32)
        assert ids[:, 1:8].tolist() == labels[:, :7].tolist()
