"""The program that asks for a job: what is known of it, and what the manifest keeps."""

import ast
import dataclasses
import importlib.util
import inspect
import secrets
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from lmprep_common import SCRIPTS_DIR
from lmprep_common.identity.code import Imports, code_digest, imports_of_script, is_installed, syntax_tree
from lmprep_common.identity.values import describe_values, nested_code
from lmprep_common.keys import texts_of
from lmprep_common.storage.manifest import ScriptText
from lmprep_common.urls import without_secrets

_Definition = ast.ClassDef | ast.FunctionDef | ast.Assign | ast.AnnAssign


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
    def from_file(cls, path: Path) -> Self:
        text = importlib.util.decode_source(path.read_bytes())
        return cls(name=path.stem, text=text, path=path.resolve(), imports=imports_of_script(path, text))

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
        """Tells whether the files hold the code that is loaded. Either may have been changed since the import."""
        if self.path and is_installed(str(self.path)):
            return True
        loaded = [(scope, self.text)]
        for name, text in self.imports.helpers.items():
            module = sys.modules.get(module_name(name))
            if module:
                loaded.append((vars(module), text))
        return all(_holds_what_it_defines(names, text) for names, text in loaded)


def module_name(helper: str) -> str:
    """Returns the name by which a helper, such as "filters/__init__.py", is imported."""
    return helper.partition(".")[0].removesuffix("/__init__").replace("/", ".")


def helper_digests(script: ScriptText) -> dict[str, str]:
    """Returns a digest of each helper, by its path. Comments, docstrings and layout do not change it."""
    of_texts = {name: code_digest(text) for name, text in (script.helpers or {}).items()}
    return of_texts | script.compiled


def _holds_what_it_defines(scope: dict[str, Any], text: str) -> bool:
    """Tells whether a module's functions, methods and constants are still those of `text`."""
    tree = syntax_tree(text)
    if tree is None:
        return False
    compiled = list(nested_code(compile(tree, "<script>", "exec", dont_inherit=True)))

    def are_as_written(statements: list[ast.stmt], names: Mapping[str, Any]) -> bool:
        for name, statement in _last_definitions(statements).items():
            if name not in names:  # The script is still running, and has not come so far.
                continue
            value = names[name]
            if isinstance(statement, ast.ClassDef):
                is_same = isinstance(value, type) and are_as_written(statement.body, vars(value))
            elif isinstance(statement, ast.FunctionDef):
                code = getattr(inspect.unwrap(value), "__code__", None)
                is_same = code in compiled or (code is None and bool(statement.decorator_list))
            else:
                is_same = _may_give(statement.value, value)
            if not is_same:
                return False
        return True

    return are_as_written(tree.body, scope)


def _last_definitions(statements: list[ast.stmt]) -> dict[str, _Definition]:
    definitions: dict[str, _Definition] = {}
    for statement in statements:
        if isinstance(statement, ast.ClassDef | ast.FunctionDef):
            definitions[statement.name] = statement
        elif isinstance(statement, ast.Assign):
            definitions[ast.unparse(statement.targets[0])] = statement
        elif isinstance(statement, ast.AnnAssign):
            definitions[ast.unparse(statement.target)] = statement
    return definitions


def _may_give(expression: ast.expr | None, value: Any) -> bool:
    """Only a literal can be checked without running it."""
    try:
        literal = ast.literal_eval(expression or "")
    except (ValueError, TypeError, SyntaxError):
        return True
    return type(literal) is type(value) and literal == value
