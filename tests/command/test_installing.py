"""lmprep alone is installed afresh. Its dependencies are borrowed from this environment, to save minutes."""

import json
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from support import ROOT, data_of, run


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_installed_commands_run_the_sample(source):
    checkout = Path("checkout").absolute()
    checkout.mkdir()
    for name in ("conf", "scripts", "lmprep_common"):
        shutil.copytree(ROOT / name, checkout / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, checkout)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    if source == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", checkout], check=True)
        (package,) = Path().glob("*.whl")
    else:
        for words in (["init"], ["add", "."], ["-c", "user.name=a", "-c", "user.email=a@a", "commit", "-m", "a"]):
            subprocess.run(["git", "-C", checkout, *words], check=True, capture_output=True)
        package = f"git+{checkout.as_uri()}"
    venv.create("env")
    subprocess.run([*pip, "--python", "env/bin/python", "install", "--no-deps", package], check=True)
    (site,) = Path("env/lib").glob("*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))  # its own .pth files are not followed
    shutil.rmtree(checkout)

    subprocess.run(["env/bin/lmprep-pile", "output_dir=installed"], check=True)
    run("preprocess_pile", "output_dir=here")
    assert data_of("installed") == data_of("here")
    assert json.loads(Path("installed/manifest.json").read_bytes())["input_root"].startswith(str(site.absolute()))
    subprocess.run(["env/bin/lmprep-report", "input=installed"], check=True)
    assert "Token report" in Path("report.html").read_text()
    assert len(list(Path("env/bin").glob("lmprep-*"))) == 7
