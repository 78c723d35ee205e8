import importlib.util
from pathlib import Path

import pytest

from support import needs


@pytest.fixture(scope="session")
def trl_templates():
    """Many models' chat templates, each beside a twin with generation tags. trl itself is slow to import."""
    package = importlib.util.find_spec("trl")
    needs(package and importlib.util.find_spec("transformers"), "trl and transformers are not installed")
    return Path(package.origin).parent / "chat_templates"
