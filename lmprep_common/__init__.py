"""What lmprep's scripts share. They import only `lmprep_common.api`. docs/development.md shows the layout."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

__version__ = "0.3.0.dev0"

_PACKAGE = Path(__file__).resolve().parent
# A wheel carries conf/ and scripts/ inside the package; a checkout has them alongside.
_SHIPPED = _PACKAGE if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent
CONF_DIR = _SHIPPED / "conf"
SCRIPTS_DIR = _SHIPPED / "scripts"
SAMPLE_DIR = _PACKAGE / "sample"
OUTPUTS_DIR = Path("outputs")


class UserError(Exception):
    """Something the user can put right. It is shown as one message, without a traceback."""


@contextmanager
def _collection_paused() -> Iterator[None]:
    """For imports, which make many objects and little garbage. Searching them would take a tenth of their time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # What the program has frozen itself must stay so.
            gc.freeze()  # These two calls make all objects old, or the next collection would search them after all.
            gc.unfreeze()
        if was_enabled:
            gc.enable()
