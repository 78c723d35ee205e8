"""The step that keeps records by the values of their fields, and its keys."""

import functools
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lmprep_common import UserError
from lmprep_common.keys import flatten
from lmprep_common.messages import some_of, warn
from lmprep_common.reading.docs import Docs
from lmprep_common.steps.absent_fields import require_possible_fields
from lmprep_common.steps.conditions import AtLeast, AtMost, Condition, OneOf, Verdict
from lmprep_common.steps.step import NO_STEP, Step
from lmprep_common.storage.manifest import Counts

_RECORDS_BEFORE_WARNING = 10_000


@dataclass(kw_only=True)
class WhereSettings:
    """A mix-in with the keys of `lm.where`."""

    # Keep the records whose field has this value, or one of a list: where.meta.language=[en,de].
    where: dict[str, Any] = field(default_factory=dict)
    # Keep the records whose field is at least this number or date: where_min.meta.score=3.
    where_min: dict[str, Any] = field(default_factory=dict)
    # Keep the records whose field is at most this number or date: where_max.date=2023-12-31.
    where_max: dict[str, Any] = field(default_factory=dict)


def where(settings: WhereSettings) -> Step:
    """Applies the keys `where`, `where_min` and `where_max`. Each condition is a drop reason of its own."""
    if not isinstance(settings, WhereSettings):
        raise UserError("lm.where needs its keys. Declare the settings as class Settings(lm.WhereSettings, ...).")
    conditions = conditions_of(settings)
    if not conditions:
        return NO_STEP
    paths = list(dict.fromkeys(condition.path for condition in conditions))
    unwarned = list(conditions)

    def apply(docs: Docs) -> Docs:
        # Every field is read before any record goes, so that one which no record has is always noticed.
        columns = {path: docs.column(path) for path in paths}
        numbers = docs.numbers
        for condition in conditions:
            values = columns[condition.path]
            if len(docs) < len(numbers):
                values = [values[place] for place in np.searchsorted(numbers, docs.numbers).tolist()]
            docs = _filtered(docs, condition, values)
        return docs

    def warn_of_absent_field(counts: Counts, share_done: float) -> None:
        """The last record may be the first to have the field, so only the job's end can refuse it."""
        if share_done >= 1 or counts.written or counts.read < _RECORDS_BEFORE_WARNING:
            return
        for condition in list(unwarned):
            if f"no {condition.path}" in counts.dropped and condition.key not in counts.dropped:
                unwarned.remove(condition)
                warn(f"none of {counts.read:,} records so far is kept. Is the field {condition.path} misspelt?")

    return Step(
        apply=apply,
        check_inputs=functools.partial(require_possible_fields, paths),
        check_counts=warn_of_absent_field,
        is_user_code=False,
        takes_utf8=True,
        applies=["where"],
    )


def conditions_of(settings: WhereSettings) -> list[Condition]:
    """Returns the conditions in an order that does not depend on the command's. A null value sets none."""
    conditions: list[Condition] = []
    for kind, given in ((OneOf, settings.where), (AtLeast, settings.where_min), (AtMost, settings.where_max)):
        for path, wanted in sorted(flatten(given).items()):
            if wanted is not None:
                conditions.append(kind(path, wanted))
    return conditions


def _filtered(docs: Docs, condition: Condition, values: list[Any]) -> Docs:
    judge = condition.judge_cell if docs.fields_are_text else condition.judge
    verdicts = np.fromiter(map(judge, values), np.int8, len(values))
    is_incomparable = verdicts == Verdict.INCOMPARABLE
    if is_incomparable.any():
        odd = [values[place] for place in np.flatnonzero(is_incomparable).tolist()]
        examples = some_of(list(dict.fromkeys(f"{value!r:.40}" for value in odd)))
        detail = f"{condition} cannot be compared with {examples}. {condition.way_out(odd[0])}"
        docs = docs.reject(is_incomparable, f"{condition.path} has another type", [detail] * len(odd))
        verdicts = verdicts[~is_incomparable]
    is_missing = verdicts == Verdict.MISSING
    docs = docs.drop(is_missing, f"no {condition.path}")
    return docs.drop(verdicts[~is_missing] == Verdict.FAILS, condition.key)
