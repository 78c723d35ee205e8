"""What counts of Python source: its syntax tree, without docstrings."""

import ast
import functools
import hashlib
import warnings

_MAY_HAVE_DOCSTRING = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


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
