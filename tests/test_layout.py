"""The library's imports run one way, and a script loads only what it uses."""

import ast
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import lmprep_common.api as lm
from lmprep_common.formats.registry import FORMATS
from lmprep_common.reading.readers.registry import TEXT_FORMATS, reader_of
from support import PREPARING_SCRIPTS, ROOT, TINY

LIBRARY = ROOT / "lmprep_common"
# Each folder may import those after it. docs/development.md describes them.
FEATURES = ["older", "loaders", "inspect", "export", "chat", "documents", "decontamination"]
COMMON = ["command", "status", "run", "identity", "tokens", "steps", "formats", "reading", "text", "storage"]
# The door from the common module to a feature, opened only by a job that needs it. older_rules.py is another.
DOORS = ["steps/decontamination.py imports decontamination"]
# Parts of the common module that a job with one local JSONL file, a BPE tokenizer and Megatron's format does not need.
NOT_FOR_A_PLAIN_JOB = [
    r"command\.(help|slurm|sweep.*)",
    r"status.*",
    r"run\.sampling",
    r"tokens\.(finding|own|token_set)",
    r"formats\.(flat|foreign|hdf5|olmo|parquet|text)",
    r"reading\.remote\.(?!store$).*",
    r"reading\.readers\.(archives|arrow|csv.*|parquet|tar|wet)",
    r"text\.(sentence_piece|word.*)",
]
SLOW_LIBRARIES = {"cloudpickle", "fsspec", "ftfy", "h5py", "httpx", "nltk", "pyarrow", "sentencepiece", "submitit"}
LIST_MODULES = """
import atexit, runpy, sys
from pathlib import Path
atexit.register(lambda: Path("modules.txt").write_text(" ".join(sys.modules)))
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.parametrize("script", PREPARING_SCRIPTS)
def test_an_original_script_loads_only_the_common_module(script):
    keys = ["output_dir=out", "workers=0"]
    if script != "prepare_openwebtext":
        keys.append(TINY)
    subprocess.run([sys.executable, "-c", LIST_MODULES, ROOT / "scripts" / f"{script}.py", *keys], check=True)
    modules = Path("modules.txt").read_text().split()
    folders = {name.split(".")[1] for name in modules if name.startswith("lmprep_common.")}
    assert "run" in folders and list(Path("out").glob("*manifest.json"))
    assert folders & set(FEATURES) == set()
    assert {"torch", "jinja2", "matplotlib", "transformers"} & set(modules) == set()
    if script == "prepare_megatron":
        unneeded = re.compile(rf"lmprep_common\.({'|'.join(NOT_FOR_A_PLAIN_JOB)})")
        assert list(filter(unneeded.fullmatch, modules)) == []
        assert SLOW_LIBRARIES & set(modules) == set()


def test_hydra_is_imported_only_once_the_tokenizer_can_load_meanwhile():
    code = "import sys, lmprep_common.api; print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "lmprep_common.command.entry" in modules and {"hydra", "omegaconf"} & modules == set()


def test_what_the_registries_name_is_there():
    assert [kind.name for kind in FORMATS.values()] == list(FORMATS)
    assert [name for name in TEXT_FORMATS if not hasattr(reader_of(name), "of_stream")] == []


def test_type_checkers_see_the_names_that_the_api_imports_on_use():
    body = ast.parse((LIBRARY / "api.py").read_text()).body
    (block,) = (node for node in body if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING")
    for_checkers = {}
    exec(ast.unparse(block.body), for_checkers)
    public = {name: value for name, value in for_checkers.items() if not name.startswith("_")}
    assert public == {name: getattr(lm, name) for name in lm._NAMES_ON_USE}


def imported_folders(path):
    """The library's folders that a module imports, also inside functions."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        else:
            continue
        yield from (name.split(".")[1] for name in names if name.startswith("lmprep_common."))


def test_imports_run_one_way():
    order = FEATURES + COMMON
    upward = {
        f"{path.relative_to(LIBRARY)} imports {imported}"
        for position, folder in enumerate(order)
        for path in (LIBRARY / folder).rglob("*.py")
        for imported in imported_folders(path)
        if imported in ["api", *order[:position]]
    }
    assert sorted(upward) == DOORS


def test_the_wheel_holds_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {".".join(path.parent.relative_to(ROOT).parts) for path in LIBRARY.rglob("__init__.py")}
    assert found | {"lmprep_common.conf", "lmprep_common.scripts"} == set(listed)
