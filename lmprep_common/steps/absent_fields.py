"""Finds the fields that a job's steps ask for, and that no record has: from schemas, or else after the work."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from lmprep_common import UserError
from lmprep_common.messages import printable, some_of
from lmprep_common.reading.docs import Docs
from lmprep_common.reading.files import InputFile, opened

_MOST_NAMES = 40


@dataclass(kw_only=True)
class FieldUse:
    """The fields that the steps asked of one batch with `docs.column`."""

    found: list[str] = field(default_factory=list)  # some record had a value there
    absent: list[str] = field(default_factory=list)  # none had
    names: list[str] = field(default_factory=list)  # the fields that there are, if they may be needed


def field_use_of(docs: Docs) -> FieldUse:
    """Takes documents that have been through all steps."""
    use = FieldUse()
    for path, is_found in docs.columns_found.items():
        if is_found:
            use.found.append(path)
        else:
            use.absent.append(path)
    if use.absent and not len(docs):  # a batch that keeps a document is of a job that needs no explanation
        for path in use.absent:
            use.names += docs.field_names(path)[:_MOST_NAMES]
    return use


def describe_absent_fields(uses: Iterable[FieldUse]) -> str:
    """Returns sentences, with a space before them, on the fields that no batch had; or nothing if there are none."""
    found: set[str] = set()
    absent: set[str] = set()
    names: dict[str, None] = {}
    for use in uses:
        found.update(use.found)
        absent.update(use.absent)
        if len(names) < _MOST_NAMES:
            names |= dict.fromkeys(use.names)
    if absent <= found:
        return ""
    missing = " or ".join(map(repr, sorted(absent - found)))
    if not names:
        return f" No record has the field {missing}: plain text has no fields."
    return printable(f" No record has the field {missing}. The fields are: {some_of(list(names), _MOST_NAMES)}.")


def require_possible_fields(paths: Sequence[str], inputs: Sequence[InputFile]) -> None:
    """Refuses a name or dotted path that no input can have. Only Parquet files say that without being read through."""
    if any(file.format != "parquet" for file in inputs):
        return
    import pyarrow.parquet

    absent = list(paths)
    names: dict[str, None] = {}
    for file in inputs:
        try:
            with opened(file) as raw:
                schema = pyarrow.parquet.read_schema(raw)
        except (OSError, UserError, pyarrow.ArrowException):  # reading the file will say what is wrong with it
            return
        absent = [path for path in absent if not _may_hold(schema, path)]
        if not absent:
            return
        names |= dict.fromkeys(_names_in(schema, absent[0]))
    raise UserError(describe_absent_fields([FieldUse(absent=absent, names=list(names))]).strip())


def _may_hold(columns: Any, path: str) -> bool:
    """`columns` is an Arrow schema or struct. Only a struct says which names are inside it."""
    first, _, rest = path.partition(".")
    for column in columns:
        if column.name == path or (column.name == first and not _is_struct(column)):
            return True
        if column.name == first and _may_hold(column.type, rest):
            return True
    return False


def _names_in(columns: Any, path: str) -> list[str]:
    """A struct that `path` enters is given by the dotted names inside it."""
    first, _, rest = path.partition(".")
    names = []
    for column in columns:
        if column.name == first and _is_struct(column):
            names += [f"{first}.{name}" for name in _names_in(column.type, rest)]
        else:
            names.append(column.name)
    return names


def _is_struct(column: Any) -> bool:
    import pyarrow

    return bool(pyarrow.types.is_struct(column.type))
