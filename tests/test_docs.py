"""The manual names every key, its links lead somewhere, and its commands and snippets run as written."""

import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from lmprep_common.command.arguments import key_types
from support import ROOT, documents_in, made_up_texts, snippet, snippets

PAGES = sorted(str(path.relative_to(ROOT)) for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")])


def shell(commands):
    if not Path("scripts").exists():
        Path("scripts").symlink_to(ROOT / "scripts")
    path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    done = subprocess.run(["bash", "-ec", commands], capture_output=True, text=True, env=os.environ | path)
    assert not done.returncode, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.mark.parametrize("script", sorted({path.stem for path in ROOT.glob("scripts/[a-z]*.py")} - {"filter_example"}))
def test_every_key_is_documented(script):
    own = {"export_tokens": ["exporting"], "mix_tokens": ["exporting", "mixing"]}.get(script)
    pages = ["jobs", "clusters", "tokenizers", *(own or ["tools" if script.endswith("_tokens") else script])]
    text = "".join((ROOT / "docs" / f"{page}.md").read_text() for page in pages)
    keys = key_types(importlib.import_module(f"lmprep_common.scripts.{script}").Settings).keys() - {"cluster.name"}
    assert [key for key in keys if not re.search(f"`{key.replace('*', 'NAME')}[`=]", text)] == []


def test_every_link_leads_to_a_page_and_heading():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
            headings = re.findall(r"^#+ (.*)", ((ROOT / page).parent / (target or Path(page).name)).read_text(), re.M)
            assert not anchor or anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], page


def test_the_readmes_commands():
    """Its first block sets up this environment, and its study is run on real text with the tests of mixing."""
    setup, job, _ = snippets("README.md", "sh")
    assert re.findall(r"^make (\w+)", setup, re.M) == ["demo", "test"]
    assert "Finished" in shell(
        subprocess.check_output(["make", "-snC", ROOT, "-o", ".venv/core.stamp", "demo"], text=True).replace(
            ".venv/bin/", ""
        )
    )
    Path("my/parquet").mkdir(parents=True)
    pyarrow.parquet.write_table(pyarrow.table({"text": made_up_texts(900)}), "my/parquet/0.parquet")
    assert "tokenized again" in shell(job)
    assert len(documents_in("nanogpt", "nanogpt") + documents_in("nanogpt", "nanogpt", "val")) == 900


@pytest.mark.parametrize("page", ["jobs", "exporting", "tools"])
def test_a_pages_commands_on_the_sample(page):
    assert "Finished" in shell(re.sub(r"(?m)^pip .*", "", "".join(snippets(f"docs/{page}.md", "sh"))))


def test_the_page_on_copying():
    Path("my_filter.py").write_text(snippet("docs/copying.md", "def long_enough"))
    Path("batches.py").write_text(snippet("docs/copying.md", "lm.run("))
    assert len(snippets("docs/copying.md", "python")) == 2
    shell("".join(snippets("docs/copying.md", "sh")) + "python batches.py; python batches.py")
    assert "too few words" in Path("sweep.html").read_text() and Path("scored/scored_slice_0.npy").is_file()
