"""Makes a job run the code that its identity describes, however the files change after the command was given."""

import hashlib
import importlib.machinery
import importlib.util
import inspect
import os
import sys
import types
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from pathlib import Path

import lmprep_common
from lmprep_common import UserError
from lmprep_common.identity.imports import module_name
from lmprep_common.identity.installed import OUR_PACKAGE, is_installed
from lmprep_common.identity.script import Script

_OUR_FOLDER = os.path.dirname(lmprep_common.__file__)


@contextmanager
def only_code_of(script: Script) -> Iterator[None]:
    """Imports the script's helpers from their recorded text, and refuses any other module of the user's own."""
    finder = _Finder(script)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        if not script.command:  # Python goes on, and its next call must find memory as this one did.
            for name in finder.loaded:
                sys.modules.pop(name, None)


class _RecordedLoader(importlib.machinery.SourceFileLoader):
    """Loads a module as if from its file, so that it still finds the files that lie beside it."""

    def __init__(self, name: str, path: str, text: str) -> None:
        super().__init__(name, path)
        self._text = text

    def get_code(self, fullname: str) -> types.CodeType:
        return compile(self._text, self.path, "exec", dont_inherit=True)


class _Finder:
    def __init__(self, script: Script) -> None:
        self._script = script
        self._helpers = {module_name(helper): helper for helper in script.imports.origins}
        self.loaded: list[str] = []  # The modules that came from recorded text.

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name in self._helpers:
            return self._recorded_spec(name, self._helpers[name])
        may_be_reused = not self._script.obstacle
        if may_be_reused and name.partition(".")[0] != OUR_PACKAGE and _is_imported_by_user():
            self._refuse_if_users(name, path)
        return None

    def _recorded_spec(self, name: str, helper: str) -> ModuleSpec | None:
        imports = self._script.imports
        origin = imports.origins[helper]
        if helper in imports.helpers:
            self.loaded.append(name)
            loader = _RecordedLoader(name, origin, imports.helpers[helper])
            return importlib.util.spec_from_file_location(name, origin, loader=loader)
        if hashlib.sha256(Path(origin).read_bytes()).hexdigest() != imports.compiled[helper]:
            raise UserError(f"{origin} has changed since the job was launched. Run the command again.")
        return None

    def _refuse_if_users(self, name: str, path: Sequence[str] | None) -> None:
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if not (spec and spec.origin) or is_installed(spec.origin) or Path(spec.origin).resolve() == self._script.path:
            return
        raise UserError(
            f"The job imports {spec.origin} in a way that its source does not show, so a change to that file would go "
            f"unnoticed. Write `import {name}` in the script, and extend sys.path before the job starts."
        )


def _is_imported_by_user() -> bool:
    """Tells whose code asked for the import that is going on. A library may import whatever it needs."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__") in (__name__, "importlib", "importlib._bootstrap"):
        frame = frame.f_back
    if frame is None:
        return False
    file = frame.f_code.co_filename
    return not (file.startswith((_OUR_FOLDER, "<frozen")) or is_installed(file))
