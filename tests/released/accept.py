"""Enters the shipped scripts' texts in compat/scripts.json, so that they own what their released texts made.

Run it after changing a script, but only if test_released.py shows that the script still gives the same data.
"""

import hashlib
import json
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TABLE = ROOT / "lmprep_common" / "compat" / "scripts.json"


def table():
    paths = [*sorted(ROOT.glob("tests/released/*/scripts/*.py")), *ROOT.glob("scripts/[a-z]*.py")]
    digests = {path: hashlib.sha256(path.read_text("utf-8").encode()).hexdigest() for path in paths}
    names = sorted({path.stem for path in paths} - {"inspect_tokens", "report_tokens"})  # which write no manifest
    return {name: [digest for path, digest in digests.items() if path.stem == name] for name in names}


if __name__ == "__main__":
    TABLE.write_text(json.dumps(table(), indent=1) + "\n")
