"""Which code counts as part of a job. test_stale_outputs.py follows it through whole jobs."""

import importlib.metadata
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from lmprep_common.identity.code import code_digest
from lmprep_common.identity.imports import imports_of_script
from lmprep_common.identity.values import describe_values


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(textwrap.dedent(text))


def test_helpers_are_found_however_they_are_imported():
    used = {
        "top.py": "import chain, top\nimport yaml",
        "chain.py": "import script",
        "late.py": "raise SystemExit('finding a helper must not run it')",
        "named.py": "",
        "rules/__init__.py": "from . import base",
        "rules/base.py": "from .deep.inner import limit",
        "rules/deep/inner.py": "from ..length import x",
        "rules/length.py": "",
        "bare/module.py": "",
    }
    script = """
        import importlib, json, numpy.linalg, top
        import lmprep_common.api as lm
        from bare import module
        def step():
            import late, not_there
            from rules import a_function
            importlib.import_module("named")
    """
    write({f"code/{name}": text for name, text in (used | {"script.py": script, "rules/unused.py": ""}).items()})
    found = imports_of_script(Path("code/script.py"), Path("code/script.py").read_text())
    assert found.helpers == used
    assert found.packages == {name: importlib.metadata.version(name) for name in ("numpy", "PyYAML")}

    computing = textwrap.dedent(script) + "importlib.import_module(name)"
    assert imports_of_script(Path("code/script.py"), computing).helpers == used | {"rules/unused.py": ""}


def test_only_what_code_does_counts():
    plain = "def keep(text):\n    return len(text) > 10\n"
    same = ['"""Doc."""\ndef keep( text ):  # why\n  """Doc."""\n\n  return (len(text)\n     > 0xA)', plain + "\n\n"]
    other = [plain.replace("10", new) for new in ("11", "10.0", "'10'")] + [plain.replace(">", ">=")]
    assert {code_digest(text) for text in same} == {code_digest(plain)}
    assert len({code_digest(text) for text in [plain, *other]}) == 5


NOTEBOOK = """
import collections, dataclasses, enum, functools, re
import numpy as np
PATTERN = re.compile("spam")
WEIGHTS = np.zeros(3)
COUNTS = collections.Counter(a=1)
Mode = enum.Enum('Mode', 'FAST SLOW')
Limits = collections.namedtuple('Limits', 'low high')
STATE = [Mode.FAST, Limits(1, 9), set('abcdefgh')]
STATE.append(STATE)
class Base:
    def score(self, text): return len(text.split(sep=" "))
@dataclasses.dataclass
class Filter(Base):
    least: int = 3
    words: list = dataclasses.field(default_factory=lambda: ['ham'])
    @property
    def most(self): return 100
    def __call__(self, text): return self.least < self.score(text) < self.most
chosen = Filter(least=4, words=[])
@functools.cache
def model(size=1): return {"a", "b"}
def build_job(settings):
    return [lambda text: chosen(text) and PATTERN.search(text), WEIGHTS, COUNTS, model,
        functools.partial(max, 7), STATE]
"""


def described(cells):
    scope = {"__name__": "__main__"}
    exec(cells, scope)
    return describe_values(scope["build_job"])


@pytest.mark.parametrize(
    "old, new",
    [
        ('"spam"', '"spam", re.I'),
        ("np.zeros", "np.ones"),
        ("a=1", "a=2"),
        ("return len(", "return -len("),
        ("sep=", "maxsplit="),
        ("return 100", "return 101"),
        ("least=4", "least=5"),
        ("size=1", "size=2"),
        ('"b"', '"c"'),
        ("max, 7", "min, 7"),
        ("ham", "jam"),
        ("Mode.FAST", "Mode.SLOW"),
        ("low high", "high low"),
    ],
)
def test_a_change_in_a_notebook_is_noticed(old, new):
    before, after = described(NOTEBOOK), described(NOTEBOOK.replace(old, new))
    assert before.obstacle is None and after.obstacle is None and before.digest != after.digest


def test_running_cells_again_or_commenting_them_changes_nothing():
    commented = NOTEBOOK.replace("(settings):\n", '(settings):\n    """Doc."""\n    # why\n') + "search = open\n"
    assert described(commented).digest == described(NOTEBOOK).digest


def test_a_new_kernel_describes_the_same_cells_alike():
    report = "from lmprep_common.identity.values import describe_values\nprint(describe_values(build_job).digest)"
    printed = subprocess.check_output([sys.executable, "-c", NOTEBOOK + report], text=True)
    assert printed.strip() == described(NOTEBOOK).digest


def test_a_mapped_file_is_not_read_to_be_described():
    cells = "import numpy\nscores = numpy.memmap('scores', 'u1', 'w+', shape=10**10)\nbuild_job = lambda: scores"
    assert "over 1.0 GB" in described(cells).obstacle


@pytest.mark.parametrize("use", ["globals()['LIMIT']", "eval('LIMIT')"])
def test_a_global_that_is_reached_by_a_computed_name_cannot_be_described(use):
    assert "any global" in described(f"LIMIT = 1\ndef build_job(settings): return {use}").obstacle


def test_what_cannot_be_described_is_named():
    cells = "import threading\nlock = threading.Lock()\ndef build_job(settings): return lock"
    assert "lock" in described(cells).obstacle
