"""lmprep as users install it, into new environments."""

import json
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import hydra
import pytest

from support import ROOT, data_of, run, snippet

pytestmark = pytest.mark.slow
PIP = [sys.executable, "-m", "pip", "--quiet"]
COMMANDS = {
    "pile": ["preprocess_pile"],
    "megatron": ["prepare_megatron"],
    "pretokenize": ["pre_tokenize_data", "tokenizer=t5"],
    "openwebtext": ["prepare_openwebtext"],
    "chat": ["prepare_chat"],
    "filter": ["filter_documents"],
    "export": ["export_tokens", "input=pile", "format=npy"],
    "mix": ["mix_tokens", "sources.a.input=megatron", "sources.a.weight=1"],
}


@pytest.fixture
def checkout():
    folder = Path("checkout").absolute()
    folder.mkdir()
    for name in ("conf", "scripts", "lmprep_common"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    venv.create("env")
    return folder


def installed(*words):
    done = subprocess.run([f"env/bin/{words[0]}", *words[1:]], capture_output=True, text=True)
    assert not done.returncode, done.stdout + done.stderr
    return done.stdout


def test_a_wheel_beside_a_current_transformers_runs_every_command(checkout):
    subprocess.run([*PIP, "wheel", "--no-deps", checkout], check=True)
    (wheel,) = Path().glob("*.whl")
    install = ["--python", "env/bin/python", "install", "--no-compile", f"{wheel}[report]", "transformers"]
    subprocess.run([*PIP, *install], check=True)
    shutil.rmtree(checkout)
    version = installed("python", "-c", "from importlib.metadata import version; print(version('transformers'))")
    assert int(version.partition(".")[0]) >= 5

    for name, (script, *arguments) in COMMANDS.items():
        installed(f"lmprep-{name}", *arguments, f"output_dir={name}")
        run(script, *arguments, f"output_dir=here/{name}")
        assert data_of(name) == data_of(f"here/{name}")
    assert "/site-packages/" in json.loads(Path("pile/manifest.json").read_bytes())["input_root"]
    assert "tokenized again" in installed("lmprep-inspect", "input=mix", "action=verify")
    installed("lmprep-report", "input=pile")
    assert "Token report" in Path("report.html").read_text()
    assert len(list(Path("env/bin").glob("lmprep-*"))) == len(COMMANDS) + 2

    Path("my_filter.py").write_text(snippet("docs/copying.md", "def process_document"))
    installed("python", "my_filter.py", "world_size=2", "-m")
    installed(
        "python", ROOT / "tests/released/0.2/scripts/export_tokens.py", "input=pile", "format=npy", "output_dir=old"
    )
    assert Path("outputs/my_filter/sample_gpt2/corpus_text_document.bin").is_file() and data_of("old") == data_of(
        "export"
    )


def test_a_git_url(checkout):
    """Its dependencies are borrowed from this environment, to save a minute."""
    for words in (["init"], ["add", "."], ["-c", "user.name=a", "-c", "user.email=a@a", "commit", "-m", "a"]):
        subprocess.run(["git", "-C", checkout, *words], check=True, capture_output=True)
    subprocess.run([*PIP, "--python", "env/bin/python", "install", "--no-deps", f"git+{checkout.as_uri()}"], check=True)
    (site,) = Path("env/lib").glob("*/site-packages")
    (site / "borrowed.pth").write_text(str(Path(hydra.__file__).parent.parent))  # its own .pth files are not followed
    shutil.rmtree(checkout)
    installed("lmprep-pile", "output_dir=installed")
    run("preprocess_pile", "output_dir=here")
    assert data_of("installed") == data_of("here")
    assert json.loads(Path("installed/manifest.json").read_bytes())["input_root"].startswith(str(site.absolute()))
