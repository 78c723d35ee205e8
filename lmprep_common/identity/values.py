"""Describes a job's code when it has no script file, as in a notebook: its functions and all the values they reach."""

import dataclasses
import dis
import enum
import functools
import hashlib
import os
import re
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from lmprep_common.identity.code import IMPORTING_FUNCTIONS, Imports, imports_of_modules, is_installed

_PLAIN_TYPES = (str, bytes, int, float, complex, bool, range, type(None), type(...), type(NotImplemented))
_CACHED_FUNCTION = type(functools.cache(len))
# What Python adds to a class, or what only documents it.
_UNCOUNTED_ATTRIBUTES = frozenset(
    {"__dict__", "__weakref__", "__doc__", "__module__", "__firstlineno__", "__static_attributes__", "_abc_impl"}
    | {"__annotations__", "__annotate_func__", "__annotations_cache__", "__dataclass_params__", "__slotnames__"}
)
_MOST_VALUES = 2_000_000  # Describing more would take longer than many jobs.


class Description(NamedTuple):
    """`text` changes whenever the code or a value that it reaches does, unless there is an `obstacle`."""

    text: str
    imports: Imports
    obstacle: str | None  # The value that cannot be described. With one, earlier work must never be reused.


class _Undescribable(Exception):
    """Its argument names the value."""


def describe_values(*values: Any) -> Description:
    """Describes functions and classes with all that they reach: globals, closures, defaults and attributes."""
    describer = _Describer()
    try:
        text = describer.describe(list(values))
    except _Undescribable as error:
        return Description("", Imports(), str(error))
    except RecursionError:
        return Description("", Imports(), "a value that is nested too deeply")
    return Description(text, imports_of_modules(sorted(describer.modules)), None)


class _Describer:
    def __init__(self) -> None:
        self.modules: set[str] = set()  # Those that the code uses. Their files count beside the description.
        self._being_described: list[int] = []
        self._count = 0

    def describe(self, value: Any) -> str:
        self._count += 1
        if self._count > _MOST_VALUES:
            raise _Undescribable(f"a collection of over {_MOST_VALUES:,} values")
        if type(value) in _PLAIN_TYPES:
            return ascii(value)
        if id(value) in self._being_described:
            return f"<cycle {self._being_described.index(id(value))}>"
        self._being_described.append(id(value))
        text = f"{type(value).__name__}({self._contents(value)})"
        self._being_described.pop()
        return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()

    def _contents(self, value: Any) -> str:
        if type(value) in (list, tuple):
            return ",".join(map(self.describe, value))
        if type(value) in (set, frozenset):
            return ",".join(sorted(map(self.describe, value)))
        if type(value) in (dict, types.MappingProxyType):
            return self.describe(list(value.items()))
        if isinstance(value, types.ModuleType):
            return self._of_module(value)
        if isinstance(value, types.CodeType):
            return self._of_code(value)
        if isinstance(value, types.FunctionType | type):
            return self._of_definition(value)
        return self.describe(self._parts_of(value))

    def _of_module(self, module: types.ModuleType) -> str:
        if not (getattr(module, "__file__", None) or _is_library(module.__name__)):
            raise _Undescribable(f"the module {module.__name__}, which has no file")
        self.modules.add(module.__name__)
        return module.__name__

    def _of_code(self, code: types.CodeType) -> str:
        """Code counts by its instructions and their values, since its table of constants also holds the docstring."""
        if not set(code.co_names).isdisjoint(IMPORTING_FUNCTIONS):
            raise _Undescribable("a module that is imported by a computed name")
        steps: list[tuple[str, Any]] = []
        for instruction in dis.get_instructions(code):
            value = instruction.argval
            if instruction.opcode in dis.hasconst:  # Python 3.11 does not look up the value of every such instruction
                value = code.co_consts[instruction.arg or 0]
            if instruction.opname == "IMPORT_NAME":
                imported_names = steps[-1][1] or ()  # the instruction before has loaded them
                self.modules.update([value, *(f"{value}.{name}" for name in imported_names)])
            if instruction.opname not in ("NOP", "EXTENDED_ARG"):
                steps.append((instruction.opname, value))
        return self.describe([steps, code.co_varnames, code.co_argcount, code.co_exceptiontable])

    def _of_definition(self, definition: types.FunctionType | type) -> str:
        """A library's function counts by its name, but the user's by what it is in memory, whatever its file says."""
        cells = []
        if isinstance(definition, types.FunctionType):
            module = definition.__globals__.get("__name__") or ""
            cells = _cell_values(definition)
        else:
            module = definition.__module__
        self.modules.add(module)
        if _is_library(module):  # a library's decorator holds the user's function in its closure
            return self.describe([module, definition.__qualname__, cells])
        if isinstance(definition, type):
            return self.describe([definition.__name__, definition.__bases__, _attributes_of(definition)])
        scope = definition.__globals__
        named = {name: scope[name] for name in _global_names(definition.__code__) if name in scope}
        defaults = [definition.__defaults__, definition.__kwdefaults__]
        reached = self._reached_through_modules(definition.__code__, [*named.values(), *cells])
        return self.describe([definition.__code__, defaults, cells, named, reached, vars(definition)])

    def _reached_through_modules(self, code: types.CodeType, values: list[Any]) -> list[Any]:
        """Returns what `code` may take from the user's modules. In memory, that can differ from their files."""
        reached = []
        for module in values:
            if isinstance(module, types.ModuleType) and not _is_library(module.__name__):
                reached += [(name, vars(module)[name]) for name in _all_names(code) if name in vars(module)]
        return reached

    def _parts_of(self, value: Any) -> Any:
        """Returns simpler values that stand for an object."""
        if isinstance(value, re.Pattern):
            return [value.pattern, value.flags]
        if isinstance(value, enum.Enum):
            return [type(value).__name__, value.name, value.value]
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return [str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).hexdigest()]
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if isinstance(value, types.MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, types.BuiltinFunctionType):
            return [value.__qualname__, value.__self__]
        if isinstance(value, types.MemberDescriptorType | types.MethodDescriptorType | types.WrapperDescriptorType):
            return value.__qualname__
        if isinstance(value, staticmethod | classmethod | _CACHED_FUNCTION):
            return value.__wrapped__
        if isinstance(value, functools.cached_property):
            return value.func
        if isinstance(value, property):
            return [value.fget, value.fset]
        if isinstance(value, dataclasses.Field):
            return value.name  # Its value counts among the settings, or among an instance's attributes.
        return _pickled_parts(value)


def _pickled_parts(value: Any) -> Any:
    """Returns what `pickle` would save of an object: how to make it, and its state."""
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:  # each class refuses in its own way
        raise _Undescribable(f"a value of the type {type(value).__name__}") from None
    if isinstance(reduced, str):  # a library's global, such as numpy.sqrt
        return [type(value).__module__, reduced]
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]


def _is_library(module_name: str) -> bool:
    top_level = module_name.partition(".")[0]
    if top_level == "lmprep_common" or top_level in sys.builtin_module_names:
        return True
    file = getattr(sys.modules.get(module_name), "__file__", None)
    return module_name != "__main__" and file is not None and is_installed(file)


def _cell_values(function: types.FunctionType) -> list[Any]:
    values = []
    for cell in function.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:  # it is not assigned yet
            values.append(None)
    return values


def _attributes_of(cls: type) -> dict[str, Any]:
    attributes = {}
    for name, value in vars(cls).items():
        # A dataclass's own methods are made from text, and follow from its fields.
        is_generated = dataclasses.is_dataclass(cls) and _is_made_from_text(getattr(value, "__wrapped__", value))
        if name not in _UNCOUNTED_ATTRIBUTES and not (is_generated and name.startswith("__")):
            attributes[name] = value
    return attributes


def _is_made_from_text(value: Any) -> bool:
    return isinstance(value, types.FunctionType) and "__create_fn__" in value.__code__.co_qualname


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested_code(constant)


def _all_names(code: types.CodeType) -> list[str]:
    return sorted({name for inner in nested_code(code) for name in inner.co_names})


def _global_names(code: types.CodeType) -> list[str]:
    """Returns the globals that `code` reads. An attribute's name may be that of an unrelated global."""
    instructions = (instruction for inner in nested_code(code) for instruction in dis.get_instructions(inner))
    return sorted({each.argval for each in instructions if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")})
