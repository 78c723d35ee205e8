"""Describes functions and the values that they reach as they are in memory, which no file may show.

The description is a digest of their pickle. That is never loaded, so it need only differ whenever they do.
"""

import dataclasses
import dis
import functools
import hashlib
import importlib.util
import pickle
import sys
import types
from typing import Any, NamedTuple

import numpy as np

from lmprep_common.identity.imports import IMPORTING_FUNCTIONS
from lmprep_common.identity.installed import is_library
from lmprep_common.messages import format_bytes

_CACHED_FUNCTION = type(functools.cache(len))
_REACH_ANY_GLOBAL = ("globals", "eval", "exec")
# What Python adds to a class, or what only documents it.
_UNCOUNTED_ATTRIBUTES = frozenset(
    {"__dict__", "__weakref__", "__doc__", "__module__", "__firstlineno__", "__static_attributes__", "_abc_impl"}
    | {"__annotations__", "__annotate_func__", "__annotations_cache__", "__slotnames__"}
)


class Description(NamedTuple):
    """It has either a `digest` or an `obstacle`."""

    digest: str | None
    obstacle: str | None  # The value that cannot be described, in words.
    modules: set[str]  # Those that define the functions, and those that the functions import.


class _Undescribable(Exception):
    """Its argument names the value."""


def describe_values(*values: Any, most_bytes: int = 10**9) -> Description:
    """Describes functions and classes with all that they reach: globals, closures, defaults and attributes."""
    file = _DigestFile(most_bytes)
    describer = _Describer(file)
    try:
        describer.dump(values)
    except _Undescribable as error:
        return Description(None, str(error), set())
    except Exception:  # Each class refuses to be pickled in its own way.
        return Description(None, f"a value of the type {describer.last_type.__name__}", set())
    return Description(file.digest.hexdigest(), None, describer.modules)


class _DigestFile:
    """Keeps only the digest of what is written to it."""

    def __init__(self, most_bytes: int) -> None:
        self.digest = hashlib.sha256()
        self._most_bytes = most_bytes
        self._size = 0

    def require_room(self, size: int) -> None:
        if self._size + size > self._most_bytes:
            raise _Undescribable(f"over {format_bytes(self._most_bytes)} of values")

    def write(self, data: bytes) -> None:
        self.require_room(len(data))
        self._size += len(data)
        self.digest.update(data)


class _Describer(pickle.Pickler):
    """Pickles the user's functions, classes and modules by their contents, where `pickle` would take their names."""

    def __init__(self, file: _DigestFile) -> None:
        super().__init__(file, protocol=4)
        self.modules: set[str] = set()
        self.last_type: type = object
        self._file = file
        self._texts: dict[str, str] = {}

    def persistent_id(self, value: Any) -> Any:
        """Takes chance out of the pickle: whether equal texts are one object, and the order of a set."""
        if type(value) is str:
            return self._texts.setdefault(value, value)
        self._file.require_room(value.nbytes if isinstance(value, np.ndarray) else sys.getsizeof(value))
        if type(value) in (set, frozenset):
            return [type(value), sorted(value, key=repr)]
        return None

    def reducer_override(self, value: Any) -> Any:
        self.last_type = type(value)
        parts = self._parts_of(value)
        if parts is None:
            return NotImplemented
        return object, (), [type(value).__name__, parts]  # As an object's state, the parts may refer back to it.

    def _parts_of(self, value: Any) -> list[Any] | None:
        """Returns the values that stand for this one, or None if its ordinary pickle will do."""
        if isinstance(value, types.FunctionType):
            return self._parts_of_function(value)
        if isinstance(value, type):
            return self._parts_of_class(value)
        if isinstance(value, types.ModuleType):
            return self._parts_of_module(value)
        if isinstance(value, types.CodeType):
            return [_steps_of(value), value.co_varnames, value.co_argcount, value.co_exceptiontable]
        if isinstance(value, staticmethod | classmethod | _CACHED_FUNCTION):
            return [value.__wrapped__]
        if isinstance(value, types.MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, functools.cached_property):
            return [value.func]
        if isinstance(value, property):
            return [value.fget, value.fset]
        if isinstance(value, types.MappingProxyType):
            return [dict(value)]
        if isinstance(value, dataclasses.Field):
            return [value.name, value.default, value.default_factory, value.init, value.compare, value.hash]
        return None

    def _parts_of_function(self, function: types.FunctionType) -> list[Any]:
        if "__create_fn__" in function.__code__.co_qualname:  # A dataclass's own methods follow from its fields.
            return []
        scope = function.__globals__
        module = scope.get("__name__") or ""
        self.modules.add(module)
        closure = [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]
        if is_library(module):  # A library's decorator holds the user's function in its closure.
            return [module, function.__qualname__, closure]
        names = _names_used_by(function.__code__, scope.get("__package__"))
        for name in sorted(names.globals.intersection(_REACH_ANY_GLOBAL).difference(scope)):
            raise _Undescribable(f"{name}(), and so any global")
        self.modules |= names.modules
        used_globals = {name: scope[name] for name in sorted(names.globals) if name in scope}
        # A module that is loaded already is not read from its file again, so it counts as it is in memory.
        packages = sorted({name.partition(".")[0] for name in names.modules})
        loaded = [sys.modules[name] for name in packages if name in sys.modules and not is_library(name)]
        defaults = [function.__defaults__, function.__kwdefaults__]
        return [function.__code__, defaults, closure, used_globals, loaded, vars(function)]

    def _parts_of_class(self, cls: type) -> list[Any] | None:
        self.modules.add(cls.__module__)
        if is_library(cls.__module__):
            return None
        attributes = {name: value for name, value in vars(cls).items() if name not in _UNCOUNTED_ATTRIBUTES}
        return [cls.__name__, type(cls), cls.__bases__, attributes]

    def _parts_of_module(self, module: types.ModuleType) -> list[Any]:
        self.modules.add(module.__name__)
        if is_library(module.__name__):
            return [module.__name__]
        return [{name: value for name, value in vars(module).items() if not name.startswith("__")}]


class _Names(NamedTuple):
    globals: set[str]
    modules: set[str]


def _steps_of(code: types.CodeType) -> list[tuple[str, Any]]:
    """Returns what code does, without its line numbers and its docstring. Its source may be in no file."""
    steps = []
    for each in dis.get_instructions(code):
        if each.opcode in dis.hasconst:
            steps.append((each.opname, code.co_consts[each.arg or 0]))
        elif each.opname not in ("NOP", "EXTENDED_ARG"):
            steps.append((each.opname, each.argval))
    return steps


def _names_used_by(code: types.CodeType, package: str | None) -> _Names:
    """Returns the globals that code reads and the modules that it may import, with those of the functions inside it."""
    if not set(code.co_names).isdisjoint(IMPORTING_FUNCTIONS):
        raise _Undescribable("a module that is imported by a computed name")
    names = _Names(set(), set())
    steps = _steps_of(code)
    for place, (operation, argument) in enumerate(steps):
        if operation in ("LOAD_GLOBAL", "LOAD_NAME"):
            names.globals.add(argument)
        elif operation == "IMPORT_NAME":
            (_, dots), (_, imported) = steps[place - 2 : place]  # as in `from ..argument import imported`
            module = importlib.util.resolve_name("." * dots + argument, package)
            names.modules.update([module, *(f"{module}.{name}" for name in imported or ())])
        elif isinstance(argument, types.CodeType):
            inner = _names_used_by(argument, package)
            names.globals.update(inner.globals)
            names.modules.update(inner.modules)
    return names
