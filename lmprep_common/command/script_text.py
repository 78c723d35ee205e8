"""The text that stands for a job's code when it is run from Python, where there may be no script file."""

import dataclasses
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lmprep_common.run.identity import Script


def script_of(settings: type, build_job: Callable[[Any], Any]) -> Script:
    """A script's own `build_job` stands for its file, so that Python and the command line share one job."""
    scope = getattr(build_job, "__globals__", {})
    path = Path(scope.get("__file__") or "")
    if path.is_file() and getattr(build_job, "__qualname__", "") == "build_job":
        return Script(path.stem, path.read_text("utf-8"), "", path)
    keys = [key.name for key in dataclasses.fields(settings)]
    return Script(path.stem or "python", f"{keys}\n{_described(build_job, scope, set())}", "")


def _described(value: Any, scope: dict[str, Any], seen: set[int]) -> str:
    """Code with the functions and plain values that it names, as far as they were defined beside it."""
    if isinstance(value, str | bytes | int | float | None):
        return repr(value)
    if id(value) in seen:
        return "..."
    seen = seen | {id(value)}
    if isinstance(value, types.CodeType):
        named = [scope[name] for name in value.co_names if name in scope]
        return _described([value.co_code, value.co_names, value.co_consts, named], scope, seen)
    if isinstance(value, types.FunctionType) and value.__globals__ is scope:
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return _described([value.__code__, value.__defaults__, value.__kwdefaults__, cells], scope, seen)
    if isinstance(value, list | tuple | set | frozenset | dict):
        parts = [_described(item, scope, seen) for item in (value.items() if isinstance(value, dict) else value)]
        return f"[{', '.join(sorted(parts) if isinstance(value, set | frozenset) else parts)}]"
    inner = [
        getattr(value, name) for name in ("__wrapped__", "func", "args", "keywords", "pattern") if name in dir(value)
    ]
    return type(value).__name__ + ("" if isinstance(value, types.ModuleType) else _described(inner, scope, seen))
