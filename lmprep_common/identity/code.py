"""The user's code that a job is made of: its script, and all that this imports from outside installed packages.

Imports are read from the source, so those inside functions count too, and nothing is run to find them.
"""

import ast
import functools
import hashlib
import importlib.machinery
import importlib.util
import os
import re
import site
import sys
import sysconfig
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec
from pathlib import Path

from lmprep_common import UserError

OUR_PACKAGE = "lmprep_common"
IMPORTING_FUNCTIONS = ("import_module", "__import__")
_MAY_HAVE_DOCSTRING = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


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
    # Where a module is imported by a name that is computed, so that nobody can tell which it is.
    computed: list[str] = field(default_factory=list)


@functools.lru_cache(maxsize=256)
def code_digest(text: str) -> str:
    """Returns a digest of Python source that ignores comments, docstrings, layout and the version of Python."""
    tree = syntax_tree(text)
    spelled = text if tree is None else _spelled(tree)
    return hashlib.sha256(spelled.encode(errors="backslashreplace")).hexdigest()


@functools.lru_cache(maxsize=16)
def syntax_tree(text: str) -> ast.Module | None:
    """Returns None if `text` is not Python. A helper that is never really imported may be for another version."""
    try:
        with warnings.catch_warnings(action="ignore"):  # Python gives them when it runs this code.
            return ast.parse(text.removeprefix("\ufeff"))
    except (SyntaxError, ValueError):
        return None


def imports_of_script(path: Path, text: str) -> Imports:
    """Returns what the script at `path`, whose source is `text`, imports.

    If it computes a module's name, all the modules beside it count, and those in the folders that it names.
    """
    search = _Search([str(path.resolve().parent)], skipped=path.resolve())
    search.add_imports_of(text, path.name, package="")
    if search.has_computed_import():
        folder = path.resolve().parent
        named_folders = [each for each in folder.iterdir() if each.name.isidentifier() and each.name in text]
        for each in [folder, *named_folders]:
            for file in sorted(each.glob("*.py")):
                search.add_module(".".join(file.relative_to(folder).with_suffix("").parts).removesuffix(".__init__"))
    return search.result()


def imports_of_modules(names: Iterable[str]) -> Imports:
    """Returns the modules that have these names, with all that they import."""
    search = _Search([], skipped=None)
    for name in names:
        search.add_module(name)
    return search.result()


def is_installed(path: str) -> bool:
    """Tells whether a file belongs to Python or to an installed package. An editable package's files do not."""
    real_path = os.path.realpath(path)
    return real_path.startswith(_installed_folders()) or _is_in_target_folder(real_path)


def _is_in_target_folder(path: str) -> bool:
    """Tells whether `pip install --target` wrote this file. The user's own code may lie beside what it installs."""
    for folder in sys.path:
        relative = os.path.relpath(path, os.path.realpath(folder))
        if relative.partition(os.sep)[0] in _installed_names(folder):
            return True
    return False


@functools.cache
def _installed_names(folder: str) -> frozenset[str]:
    """Returns the files and folders that installers have recorded in a folder of `sys.path`."""
    names: set[str] = set()
    if not os.path.join(os.path.realpath(folder), "").startswith(_installed_folders()):
        for record in Path(folder).glob("*.dist-info/RECORD"):
            names.update(re.findall(r"^[^/,.][^/,]*", record.read_text("utf-8"), re.MULTILINE))
    return frozenset(names)


class _Search:
    """Follows imports from file to file."""

    def __init__(self, folders: list[str], skipped: Path | None) -> None:
        self._folders = folders  # They come before `sys.path`, as a script's own folder does.
        self._skipped = skipped
        self._found = Imports()
        self._seen: set[str] = set()
        self._installed: set[str] = set()

    def has_computed_import(self) -> bool:
        return bool(self._found.computed)

    def result(self) -> Imports:
        self._found.packages = _versions_of(self._installed)
        return self._found

    def add_imports_of(self, text: str, file_name: str, package: str) -> None:
        tree = syntax_tree(text)
        if tree is None:  # importing it would fail too
            return
        for node in ast.walk(tree):
            if _is_computed_import(node):
                self._found.computed.append(f"{file_name}, line {getattr(node, 'lineno', 1)}")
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
        self.add_imports_of(text, name, package=".".join(folders))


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


@functools.cache
def _installed_folders() -> tuple[str, ...]:
    paths = sysconfig.get_paths()
    folders = [paths[kind] for kind in ("stdlib", "platstdlib", "purelib", "platlib")]
    folders += [*site.getsitepackages(), site.getusersitepackages()]
    folders += [folder for folder in sys.path if os.path.basename(folder) in ("site-packages", "dist-packages")]
    return tuple(os.path.join(os.path.realpath(folder), "") for folder in folders)


def _versions_of(modules: set[str]) -> dict[str, str]:
    """Returns the versions of the distributions that provide these top-level modules."""
    if not modules:
        return {}
    from importlib import metadata  # on use, for start-up time

    versions = {}
    for module in sorted(modules):
        try:
            distribution = metadata.distribution(module)
            versions[distribution.name] = distribution.version
        except metadata.PackageNotFoundError:  # as yaml, of PyYAML. Listing all packages takes long, so it comes last.
            for name in metadata.packages_distributions().get(module, ()):
                versions[name] = metadata.version(name)
    return versions


def _spelled(node: object) -> str:
    """Spells a syntax tree as `ast.dump` does, but without docstrings and the empty fields that new Pythons add."""
    if isinstance(node, list):
        return "[" + ",".join(map(_spelled, node)) + "]"
    if not isinstance(node, ast.AST):
        return repr(node)
    if isinstance(node, ast.Constant):
        return f"Constant({node.value!a})"
    fields = []
    for name, value in ast.iter_fields(node):
        if name == "body" and isinstance(node, _MAY_HAVE_DOCSTRING):
            value = [statement for statement in value if not _does_nothing(statement)]
        if value is not None and value != []:
            fields.append(f"{name}={_spelled(value)}")
    return f"{type(node).__name__}({','.join(fields)})"


def _does_nothing(statement: ast.stmt) -> bool:
    """A docstring does nothing, and neither does the `pass` that it may have replaced."""
    is_bare_constant = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    return is_bare_constant or isinstance(statement, ast.Pass)
