"""The names of release 0.1, as thin layers over today's, so that users' copies of its scripts keep running.

scripts.json lists, for each shipped script, the SHA-256 of every text of it that gives the same data.
"""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_TOOLS = ("choosing", "plots", "show", "summary", "verify", "verify_sources")
MOVED = {
    "command.main": "compat.main",
    "running.job": "compat.job",
    "running.output": "running.identity",
    "formats.finished": "outputs.finished",
    **{f"formats.{name}": f"storage.{name}" for name in ("corpus", "disk_array", "manifest", "reordering")},
    "scripts.tools": "outputs",
    **{f"scripts.tools.{name}": f"outputs.{name}" for name in _TOOLS},
    **{f"scripts.tools.{name}": "compat.tools" for name in ("documents", "exporting")},
}


class MovedModules:
    """An import finder and loader. Importing an old name gives the module that has its contents now."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        package, _, rest = name.partition(".")  # type: ignore[assignment]
        return ModuleSpec(name, self) if package == "lmprep_common" and rest in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        sys.modules[name] = importlib.import_module(f"lmprep_common.{MOVED[name.partition('.')[2]]}")
