"""What lmprep's scripts share. They import only `lmprep_common.api`. docs/development.md shows the layout."""

from pathlib import Path

__version__ = "0.2.0"

_PACKAGE = Path(__file__).resolve().parent
# A wheel carries conf/ inside the package; a checkout has it alongside.
CONF_DIR = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
SAMPLE_DIR = _PACKAGE / "sample"
OUTPUTS_DIR = Path("outputs")


class UserError(Exception):
    """Something the user can put right. It is shown as one message, without a traceback."""
