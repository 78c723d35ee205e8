"""The program that asks for a job: what is known of it, what the manifest keeps, and how two of them differ."""

import ast
import dataclasses
import importlib.util
import inspect
import re
import secrets
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from lmprep_common import SCRIPTS_DIR
from lmprep_common.identity.code import Imports, code_digest, imports_of_script, is_installed, syntax_tree
from lmprep_common.identity.values import describe_values, nested_code
from lmprep_common.keys import texts_of
from lmprep_common.messages import some_of
from lmprep_common.storage.manifest import Manifest, ScriptText
from lmprep_common.urls import without_secrets

_FUNCTION_TO_EDIT = "process_document"
_MODULE_NAME = re.compile(r"[^\W\d]\w*(\.\w+)*")


@dataclass(frozen=True, kw_only=True)
class Script:
    """A script with its helpers, as they were when the command was given."""

    name: str
    text: str
    path: Path | None = None  # None for code that is in no file, as in a notebook.
    imports: Imports = field(default_factory=Imports)
    values: str | None = None  # See `ScriptText`, also for `obstacle`.
    obstacle: str | None = None
    command: str = ""  # It runs this job alone.
    arguments: tuple[str, ...] = ()  # The key=value words that the command stands for.

    @classmethod
    def from_file(cls, path: Path, callers: Sequence[str] = ()) -> Self:
        """`callers` are the modules that have called the script's `main`, and may have changed it first."""
        text = importlib.util.decode_source(path.read_bytes())
        return cls(name=path.stem, text=text, path=path.resolve(), imports=imports_of_script(path, text, callers))

    @classmethod
    def from_python(cls, settings_class: type, build_job: Callable[[Any], Any]) -> Self:
        """A script's own `build_job` stands for its file, so that Python and the command line share one job."""
        scope = getattr(build_job, "__globals__", {})
        path = Path(scope.get("__file__") or "")
        described = describe_values(settings_class, build_job)
        if path.is_file() and getattr(build_job, "__qualname__", "") == "build_job":
            script = cls.from_file(path)
            if script._is_in_memory(scope):
                return dataclasses.replace(script, values=described.text or None)
        # Random text equals that of no stored job.
        text = secrets.token_hex(32) if described.obstacle else described.text
        return cls(name=path.stem or "python", text=text, imports=described.imports, obstacle=described.obstacle)

    def with_computed_imports(self, settings: Any) -> Self:
        """If the code computes the name of a module, adds every module that its constants and keys could name."""
        if not (self.path and self.imports.computed):
            return self
        constants: set[str] = set()
        for text in [self.text, *self.imports.helpers.values()]:
            constants.update(_string_constants(text))
        values = {text.partition(":")[0] for text in texts_of(settings)}  # as in "filters.length:keep"
        values |= {value.rpartition(".")[0] for value in values}  # as in "filters.length.keep"
        names = constants | values
        for start in constants:
            if start.endswith((".", "_")):  # as in f"filters.{settings.name}"
                names.update(start + value for value in values)
        candidates = [*map(module_name, self.imports.origins), *sorted(filter(_MODULE_NAME.fullmatch, names))]
        return dataclasses.replace(self, imports=imports_of_script(self.path, self.text, candidates))

    def record(self, settings: Any) -> ScriptText:
        """Returns what the manifest keeps. A key's default may be a URL with secrets, which are left out."""
        secret_urls = [text for text in texts_of(settings) if without_secrets(text) != text]

        def public(code: str) -> str:
            for url in secret_urls:
                code = code.replace(url, without_secrets(url))
            return code

        is_shipped = self.path is not None and self.path.parent == SCRIPTS_DIR
        return ScriptText(
            name=self.name,
            text=public(self.text),
            helpers={name: public(text) for name, text in sorted(self.imports.helpers.items())},
            compiled=self.imports.compiled,
            packages=self.imports.packages,
            is_file=self.path is not None,
            values=self.values,
            obstacle=self.obstacle,
            shipped_as=self.name if is_shipped else None,
        )

    def _is_in_memory(self, scope: dict[str, Any]) -> bool:
        """Tells whether the files hold the code that is loaded. They may have been edited since their import."""
        if self.path and is_installed(str(self.path)):
            return True
        loaded = [(scope, self.text)]
        for name, text in self.imports.helpers.items():
            module = sys.modules.get(module_name(name))
            if module:
                loaded.append((vars(module), text))
        return all(_defines_its_functions(text, names) for names, text in loaded)


def module_name(helper: str) -> str:
    """Returns the name by which a helper, such as "filters/__init__.py", is imported."""
    return helper.partition(".")[0].removesuffix("/__init__").replace("/", ".")


def helper_digests(script: ScriptText) -> dict[str, str]:
    """Returns a digest of each helper, by its path. Comments, docstrings and layout do not change it."""
    of_texts = {name: code_digest(text) for name, text in (script.helpers or {}).items()}
    return of_texts | script.compiled


def code_changes(old: Manifest, new: Manifest) -> list[str]:
    """Says in words how the code of the job `new` differs from that of the stored job `old`."""
    if old.script.text == new.script.text and new.script.obstacle:
        return []  # This very call made it.
    obstacle = new.script.obstacle or old.script.obstacle
    if obstacle:
        return [f"the code uses {obstacle}, which cannot be compared with what made it"]
    found = []
    if not _is_same_script(old, new):
        found.append("the script text changed" if new.script.is_file else "the code, or a value that it uses, changed")
    if old.script.helpers is not None:
        was = helper_digests(old.script)
        now = helper_digests(new.script)
        changed = [name for name in sorted(was | now) if was.get(name) != now.get(name)]
        if changed:
            found.append(f"the imported code in {some_of(changed)} changed")
    if not found and old.script.values and new.script.values and old.script.values != new.script.values:
        found.append("a value that the code uses changed")
    return found


def _is_same_script(old: Manifest, new: Manifest) -> bool:
    if old.script.text == new.script.text or code_digest(old.script.text) == code_digest(new.script.text):
        return True
    if not old.script.is_superseded or old.script.shipped_as != new.script.shipped_as:
        return False
    # A shipped script stands for its predecessors, unless it was edited where it lies to treat documents otherwise.
    if old.user_steps != new.user_steps or new.script.helpers:
        return False
    return not new.user_steps or _function_to_edit(old.script.text) == _function_to_edit(new.script.text)


def _function_to_edit(text: str) -> str | None:
    """Returns a digest of the statements in the function that a script offers for editing."""
    for node in _nodes_of(text):
        if isinstance(node, ast.FunctionDef) and node.name == _FUNCTION_TO_EDIT:
            return code_digest("\n".join(map(ast.unparse, node.body)))
    return None


def _string_constants(text: str) -> Iterator[str]:
    for node in _nodes_of(text):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value


def _nodes_of(text: str) -> Iterator[ast.AST]:
    tree = syntax_tree(text)
    if tree:
        yield from ast.walk(tree)


def _defines_its_functions(text: str, scope: dict[str, Any]) -> bool:
    """Tells whether `text` compiles to the functions and methods that the module with these globals has."""
    tree = syntax_tree(text)
    if tree is None:
        return False
    compiled = list(nested_code(compile(tree, "<script>", "exec", dont_inherit=True)))
    definitions = list(scope.values())
    for value in scope.values():
        if isinstance(value, type) and value.__module__ == scope["__name__"]:
            definitions += vars(value).values()
    for definition in filter(callable, definitions):
        function = inspect.unwrap(definition)
        is_written_there = isinstance(function, types.FunctionType) and function.__globals__ is scope
        if is_written_there and function.__code__.co_filename != "<string>" and function.__code__ not in compiled:
            return False
    return True
