import os
from pathlib import Path

import pytest

from prepared import prepared  # noqa: F401  # a fixture
from support import needs

# The server of forking.py is started with this path, not with pytest's.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parent)]))


def pytest_make_parametrize_id(val, argname):
    """Parallel workers must agree on the tests' names, and a file's bytes may hold the time, as gzip's do."""
    return argname if isinstance(val, bytes) else None


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    """So that tests use relative paths, and Hydra's logs stay out of the checkout."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def punkt():
    import nltk

    try:
        is_there = nltk.data.find("tokenizers/punkt_tab/english")
    except LookupError:
        is_there = nltk.download("punkt_tab", quiet=True)
    needs(is_there, "NLTK's punkt_tab cannot be downloaded; point NLTK_DATA at a copy")


@pytest.fixture(scope="session")
def real_data():
    """A folder of other people's text and tokenizers, which the project cannot ship."""
    folder = Path(os.environ.get("LMPREP_TEST_DATA", "/nonexistent"))
    needs(folder.is_dir(), "LMPREP_TEST_DATA does not name a folder of real text")
    return folder
