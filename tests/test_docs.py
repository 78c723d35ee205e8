"""The manual names every key and public name, its links lead somewhere, and its commands run and print as written."""

import json
import os
import re
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest

import lmprep_common.api as lm
from lmprep_common.formats import registry
from lmprep_common.scripts import export_tokens
from support import ROOT, documents_in, ids_of, manifest_of, snippet, snippets, write_jsonl

PAGES = sorted(str(path.relative_to(ROOT)) for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def shell(commands):
    if not Path("scripts").exists():
        Path("scripts").symlink_to(ROOT / "scripts")
    variables = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "LC_ALL": "C.UTF-8"}
    done = subprocess.run(
        ["bash", "-ec", commands], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=variables
    )
    assert not done.returncode, done.stdout
    return done.stdout


def assert_prints(command, shown):
    """Spacing does not count, and `...` stands for anything."""
    printed = " ".join(shell(command).split())
    pattern = ".*".join(re.escape(part.strip()) for part in " ".join(shown.split()).split("..."))
    assert re.fullmatch(pattern, printed), f"$ {command}\n{printed}"


def test_the_page_of_keys_is_current():
    made = subprocess.check_output([sys.executable, ROOT / "docs" / "make_keys.py"], text=True)
    assert (ROOT / "docs" / "keys.md").read_text() == made, "run `make docs`"
    assert "| `ngram` | `13` | A document that shares" in made
    assert [line for line in made.splitlines() if line.endswith("|  |")] == [], "these keys have no comment"


def test_the_api_page_has_every_name():
    imported_by_the_way = {"Any", "Sequence", "TYPE_CHECKING", "pkgutil", "load_tokenizer", "Reading", "TextJob"}
    names = {name for name in vars(lm) if not name.startswith("_")} - imported_by_the_way
    names |= set(lm._NAMES_ON_USE)
    page = (ROOT / "docs" / "api.md").read_text()
    assert sorted(name for name in names if not re.search(rf"`{name}[`(.]", page)) == []
    assert all(getattr(lm, name) for name in names)


def test_every_link_leads_to_a_page_and_heading():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
            headings = re.findall(r"^#+ (.*)", ((ROOT / page).parent / (target or Path(page).name)).read_text(), re.M)
            anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
            assert not anchor or anchor in anchors, f"{page}: {target}#{anchor}"


def test_only_the_changelog_and_one_paragraph_speak_of_earlier_releases():
    speaking = [page for page in PAGES if re.search(r"(?i)release 0\.\d", (ROOT / page).read_text())]
    assert set(speaking) <= {"CHANGELOG.md", "docs/formats.md"}


def test_the_format_that_the_development_page_shows(prepared, monkeypatch):
    module = types.ModuleType("lmprep_common.formats.bare")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(snippet("docs/development.md", "class Bare"), vars(module))
    monkeypatch.setitem(registry._PLACES, "bare", "bare:Bare")
    keys = {"format": "bare", "val_fraction": 0.2, "output_dir": "out", "workers": 0}
    lm.run(export_tokens.Settings, export_tokens.build_job, input=prepared.folder / "prepare_megatron", **keys)
    documents = []
    for split in ("train", "val"):
        ends = np.fromfile(f"out/{split}/corpus.lengths", "<u4").cumsum()
        documents += [ids.tolist() for ids in np.split(np.fromfile(f"out/{split}/corpus.ids", "<u2"), ends[:-1])]
    assert sorted(documents) == sorted(prepared.documents)


def test_the_readmes_first_commands():
    setup = snippets("README.md", "sh")[0]
    assert re.findall(r"^make (\w+)", setup, re.M) == ["demo", "test"]
    demo = subprocess.check_output(["make", "-snC", ROOT, "-o", ".venv/core.stamp", "demo"], text=True)
    assert "12 read, 12 written" in shell(demo.replace(".venv/bin/", ""))


@pytest.mark.parametrize("number", range(4))
def test_the_readmes_scripts_print_what_it_shows(number):
    pairs = re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", snippets("README.md", "console")[number], re.M)
    assert len(pairs) == 2
    for command, shown in pairs:
        assert_prints(command, shown)


@pytest.mark.slow
def test_the_readmes_study(real_data):
    import zstandard

    with zstandard.open(real_data / "mixed.jsonl.zst") as file:
        records = [json.loads(line) for line in file.read().splitlines()]
    records = [record for record in records if record["meta"]["source"] in ("openwebtext", "python-code", "gutenberg")]
    write_jsonl("raw/corpus.jsonl", records)
    leaked = next(record["text"] for record in records if record["meta"]["source"] == "openwebtext")
    write_jsonl("evals/test.jsonl", [{"question": " ".join(leaked.split()[20:40])}])

    printed = shell(snippets("README.md", "sh")[2])
    assert "tokenized again" in printed and Path("recipe/reproduce.sh").is_file()
    assert [*ids_of(leaked), 50256] not in documents_in("tokens/openwebtext", "megatron")
    for weight in (30, 10):
        shares = {share["name"]: share["got"] for share in manifest_of(f"mixes/code-{weight}")["mix"]}
        assert shares["code"] / shares["web"] == pytest.approx(weight / 60, rel=0.01)
        assert sum(map(len, documents_in(f"mixes/code-{weight}", "megatron"))) == pytest.approx(4e6, rel=0.01)
        assert {"web", "code"} <= set(os.listdir(f"mixes/code-{weight}/val"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [
        "jobs",
        "exporting",
        "mixing",
        "near_duplicates",
        "tools",
        "tokenizers",
        "decontamination",
        "filtering",
        "trainers",
        "rebuilding",
    ],
)
def test_a_pages_commands_on_the_sample(page):
    """Every command must succeed, and each one that starts a job must finish it or estimate it."""
    commands = re.sub(r"(?m)^pip .*", "", "".join(snippets(f"docs/{page}.md", "sh")))
    jobs = re.findall(r"(?m)^python scripts/(?!inspect|report).*", commands)
    printed = shell(commands)
    assert len(re.findall(r"(?m)^(?:Finished|This job is already finished|Dry run)", printed)) >= len(jobs) > 0


@pytest.mark.slow
def test_the_page_on_copying():
    Path("my_filter.py").write_text(snippet("docs/copying.md", "lm.each("))
    Path("batches.py").write_text(snippet("docs/copying.md", "lm.run("))
    shell("".join(snippets("docs/copying.md", "sh")) + "python batches.py; python batches.py")
    assert "too few words" in Path("sweep.html").read_text() and Path("scored/scored_slice_0.npy").is_file()
