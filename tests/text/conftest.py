import pytest

from lmprep_common.text import tokenizer


@pytest.fixture(autouse=True)
def _fast_paths_from_the_first_byte(monkeypatch):
    monkeypatch.setattr(tokenizer, "_TEXT_BEFORE_FAST_PATH", 0)
