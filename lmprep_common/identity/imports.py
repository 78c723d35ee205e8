"""Finds all that the user's code imports from outside installed packages.

Imports are read from the source, so those inside functions count too, and nothing is run to find them.
"""

import ast
import hashlib
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec
from pathlib import Path

from lmprep_common import UserError
from lmprep_common.identity.code import syntax_tree
from lmprep_common.identity.installed import OUR_PACKAGE, is_installed, versions_of

IMPORTING_FUNCTIONS = ("import_module", "__import__")


@dataclass(kw_only=True)
class Imports:
    """What some code imports, directly or through its helpers. A helper is a module of the user's own."""

    # By the path that it has below a folder of `sys.path`, such as filters/length.py, each helper's text.
    helpers: dict[str, str] = field(default_factory=dict)
    # By the same kind of path, the SHA-256 of each helper that is compiled, and so has no text.
    compiled: dict[str, str] = field(default_factory=dict)
    # By the same kind of path, the file of each helper.
    origins: dict[str, str] = field(default_factory=dict)
    # By the name of its distribution, the version of each installed package.
    packages: dict[str, str] = field(default_factory=dict)


def module_name(helper: str) -> str:
    """Returns the name by which a helper, such as "filters/__init__.py", is imported."""
    return helper.partition(".")[0].removesuffix("/__init__").replace("/", ".")


def imports_of_script(path: Path, text: str) -> Imports:
    """Returns what the script at `path`, whose source is `text`, imports.

    If it computes a module's name, all the modules beside it count, and those in the folders that it names.
    """
    search = _Search([str(path.resolve().parent)], skipped=path.resolve())
    search.add_imports_of(text, package="")
    if search.has_computed_import:
        folder = path.resolve().parent
        named_folders = [each for each in folder.iterdir() if each.name.isidentifier() and each.name in text]
        for each in [folder, *named_folders]:
            for file in sorted(each.glob("*.py")):
                search.add_module(module_name(file.relative_to(folder).as_posix()))
    return search.result()


def imports_of_modules(names: Iterable[str]) -> Imports:
    """Returns the modules that have these names, with all that they import."""
    search = _Search([], skipped=None)
    for name in names:
        search.add_module(name)
    return search.result()


class _Search:
    """Follows imports from file to file."""

    def __init__(self, folders: list[str], skipped: Path | None) -> None:
        self._folders = folders  # They come before `sys.path`, as a script's own folder does.
        self._skipped = skipped
        self._found = Imports()
        self._seen: set[str] = set()
        self._installed: set[str] = set()
        self.has_computed_import = False  # Some module is imported by a name that the source does not show.

    def result(self) -> Imports:
        self._found.packages = versions_of(self._installed)
        return self._found

    def add_imports_of(self, text: str, package: str) -> None:
        tree = syntax_tree(text)
        if tree is None:  # importing it would fail too
            return
        for node in ast.walk(tree):
            if _is_computed_import(node):
                self.has_computed_import = True
            for name in _names_imported_by(node, package):
                self.add_module(name)

    def add_module(self, name: str) -> None:
        """Adds the module and the packages above it, if they exist. `from a import b` may name no module a.b."""
        parts = name.split(".")
        if parts[0] in (OUR_PACKAGE, "__main__", *sys.builtin_module_names):
            return
        spec = self._find_top_level(parts[0])
        if spec and _is_installed_module(spec):
            if parts[0] not in sys.stdlib_module_names:
                self._installed.add(parts[0])
            return
        for depth in range(1, len(parts) + 1):
            if spec is None:
                return
            self._add_file(spec)
            if depth < len(parts):
                spec = _find_inside(spec, parts[depth])

    def _find_top_level(self, name: str) -> ModuleSpec | None:
        beside = importlib.machinery.PathFinder.find_spec(name, self._folders)
        if beside and beside.origin:  # a folder without __init__.py loses to any real module
            return beside
        try:
            return importlib.util.find_spec(name) or beside
        except (ValueError, ImportError):  # a module that was made in memory has no spec
            return None

    def _add_file(self, spec: ModuleSpec) -> None:
        if spec.name in self._seen or not spec.has_location or not spec.origin:
            return
        self._seen.add(spec.name)
        path = Path(spec.origin)
        if path.resolve() == self._skipped:
            return
        is_package = spec.submodule_search_locations is not None
        folders = spec.name.split(".") if is_package else spec.name.split(".")[:-1]
        name = "/".join([*folders, path.name])
        try:
            content = path.read_bytes()
        except OSError as error:
            raise UserError(f"The script imports {path}, which cannot be read: {error.strerror}.") from None
        self._found.origins[name] = os.path.abspath(path)
        if path.suffix != ".py":
            self._found.compiled[name] = hashlib.sha256(content).hexdigest()
            return
        text = importlib.util.decode_source(content)
        self._found.helpers[name] = text
        self.add_imports_of(text, package=".".join(folders))


def _find_inside(package: ModuleSpec, name: str) -> ModuleSpec | None:
    """Finds a package's module without importing the package, as `importlib.util.find_spec` would."""
    folders = list(package.submodule_search_locations or ())
    spec = importlib.machinery.PathFinder.find_spec(name, folders)
    if spec is None:
        return None
    inner = ModuleSpec(f"{package.name}.{name}", None, origin=spec.origin)
    inner.has_location = spec.has_location
    if spec.submodule_search_locations is not None:
        inner.submodule_search_locations = [os.path.join(folder, name) for folder in folders]
    return inner


def _names_imported_by(node: ast.AST, package: str) -> Iterator[str]:
    """Yields the full names of the modules that one statement or call may import."""
    if isinstance(node, ast.Import):
        for alias in node.names:
            yield alias.name
    elif isinstance(node, ast.ImportFrom):
        module = _absolute("." * node.level + (node.module or ""), package)
        if module:
            yield module
            for alias in node.names:
                yield f"{module}.{alias.name}"
    elif isinstance(node, ast.Call) and _is_importing_call(node) and not _is_computed_import(node):
        module = _absolute(ast.literal_eval(node.args[0]), package)
        if module:
            yield module


def _absolute(name: str, package: str) -> str | None:
    try:
        return importlib.util.resolve_name(name, package)
    except ImportError:  # a relative import outside any package
        return None


def _is_importing_call(call: ast.Call) -> bool:
    if isinstance(call.func, ast.Attribute):
        return call.func.attr in IMPORTING_FUNCTIONS
    return isinstance(call.func, ast.Name) and call.func.id in IMPORTING_FUNCTIONS


def _is_computed_import(node: ast.AST) -> bool:
    if not (isinstance(node, ast.Call) and _is_importing_call(node)):
        return False
    return not (node.args and isinstance(node.args[0], ast.Constant) and isinstance(node.args[0].value, str))


def _is_installed_module(spec: ModuleSpec) -> bool:
    if spec.has_location and spec.origin:
        return is_installed(spec.origin)
    return all(map(is_installed, spec.submodule_search_locations or ()))
