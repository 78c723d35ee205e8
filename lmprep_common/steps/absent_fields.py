"""Explains a job without tokens by the fields that its steps asked for, and that no record has."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from lmprep_common.messages import printable, some_of
from lmprep_common.reading.docs import Docs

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
