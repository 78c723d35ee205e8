"""The conditions that the `where` keys set on one field. Values are data: nothing here is evaluated."""

import datetime
import json
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from decimal import Decimal
from enum import IntEnum
from typing import Any, ClassVar

import numpy as np

from lmprep_common import UserError

_DATE = re.compile(r"\d{4}-\d\d($|-\d\d($|[T ]))")  # ISO 8601, in which the order of the texts is that of time
# How programs spell booleans and nulls in CSV, in lower case.
_SPELLED = {"true": True, "false": False, "na": None, "n/a": None, "null": None, "none": None, "\\n": None}
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


class Verdict(IntEnum):
    """What a condition makes of one record's value."""

    HOLDS = 0
    FAILS = 1
    MISSING = 2
    INCOMPARABLE = 3  # such as a text with a number


class Condition(ABC):
    """What one key asks of the field at `path`."""

    group: ClassVar[str]  # the key's first part

    def __init__(self, path: str, wanted: Any) -> None:
        self.path = path
        self.wanted = wanted
        self.key = f"{self.group}.{path}"

    def __str__(self) -> str:
        return f"{self.key}={json.dumps(self.wanted, ensure_ascii=False, default=str)}"

    def judge(self, value: Any) -> Verdict:
        """Judges a value of JSON or of a typed table. A null and a NaN count as missing."""
        if isinstance(value, str):
            return self._judge_text(value)
        if value is None or value != value:
            return Verdict.MISSING
        if _is_number(value):
            return self._judge_number(value)
        if isinstance(value, Decimal):
            return self._judge_number(float(value))
        if isinstance(value, datetime.date):
            return self._judge_text(value.isoformat())
        return self._judge_other(value)

    def judge_cell(self, cell: Any) -> Verdict:
        """Judges a value of a CSV file, where numbers, booleans and nulls are spelled as text."""
        if not isinstance(cell, str):  # a step has set this column
            return self.judge(cell)
        if not cell.strip():
            return Verdict.HOLDS if self.judge(cell) is Verdict.HOLDS else Verdict.MISSING
        as_text = self.judge(cell)
        as_value = self.judge(_value_spelled(cell))
        return min(as_text, as_value)  # the verdicts are ordered from best to worst

    def way_out(self, value: Any) -> str:
        """Says what to do about a value that cannot be compared."""
        if isinstance(value, Mapping) and value:
            return f"Name a field inside it, as in {self.key}.{next(iter(value))}"
        return "Give a value of the field's type, or convert the field in a copy of the script"

    @abstractmethod
    def _judge_text(self, value: str) -> Verdict: ...

    @abstractmethod
    def _judge_number(self, value: float) -> Verdict: ...

    def _judge_other(self, value: Any) -> Verdict:
        return Verdict.INCOMPARABLE


class OneOf(Condition):
    """The field has one of the values. A field that is a list, such as tags, must hold one of them."""

    group = "where"

    def __init__(self, path: str, wanted: Any) -> None:
        super().__init__(path, wanted)
        values = wanted if isinstance(wanted, list) else [wanted]
        if not values or not all(isinstance(value, str | int | float) for value in values):
            raise UserError(f"{self} needs a text, a number, true or false, or a list of those.")
        self._texts = {value for value in values if isinstance(value, str)}
        self._booleans = {value for value in values if isinstance(value, bool)}
        self._numbers = {value for value in values if _is_number(value)}
        self._numbers |= set(map(_as_float32, self._numbers))

    def way_out(self, value: Any) -> str:
        if isinstance(value, str):
            first = self.wanted[0] if isinstance(self.wanted, list) else self.wanted
            return f"To compare texts, quote the value twice, as in \"{self.key}='{json.dumps(first)}'\""
        return super().way_out(value)

    def _judge_text(self, value: str) -> Verdict:
        return _among(value, self._texts)

    def _judge_number(self, value: float) -> Verdict:
        return _among(value, self._numbers)

    def _judge_other(self, value: Any) -> Verdict:
        if isinstance(value, bool):
            return _among(value, self._booleans)
        if isinstance(value, list):
            return min(map(self.judge, value), default=Verdict.FAILS)
        return Verdict.INCOMPARABLE


class _Bound(Condition):
    """An inclusive bound on a number, or on a date."""

    def __init__(self, path: str, wanted: Any) -> None:
        super().__init__(path, wanted)
        self._is_date = isinstance(wanted, str) and bool(_DATE.match(wanted))
        if self._is_date:
            self._limit = wanted.replace(" ", "T", 1)
        elif _is_number(wanted) and not math.isnan(wanted):
            self._limit = wanted
            self._narrow_limit = _as_float32(wanted)
        else:
            raise UserError(
                f"{self} needs one number, or a date such as 2023-12-31. To try several, write {self.key}=2,3,4 -m."
            )

    @abstractmethod
    def _is_within(self, value: Any) -> bool: ...

    def _judge_text(self, value: str) -> Verdict:
        if not value:
            return Verdict.MISSING
        if not self._is_date or not _DATE.match(value):
            return Verdict.INCOMPARABLE
        as_precise = value.replace(" ", "T", 1)[: len(self._limit)]  # so that a day includes all its hours
        return Verdict.HOLDS if self._is_within(as_precise) else Verdict.FAILS

    def _judge_number(self, value: float) -> Verdict:
        if self._is_date:
            return Verdict.INCOMPARABLE
        return Verdict.HOLDS if self._is_within(value) or value == self._narrow_limit else Verdict.FAILS


class AtLeast(_Bound):
    group = "where_min"

    def _is_within(self, value: Any) -> bool:
        return value >= self._limit


class AtMost(_Bound):
    group = "where_max"

    def _is_within(self, value: Any) -> bool:
        return value <= self._limit


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _among(value: Any, wanted: set[Any]) -> Verdict:
    """`wanted` holds those of a condition's values that have the type of `value`."""
    if not wanted:
        return Verdict.INCOMPARABLE
    return Verdict.HOLDS if value in wanted else Verdict.FAILS


def _as_float32(number: float) -> float:
    """Returns what a float32 column holds for `number`. Its 0.7 is 0.699999988, and must still count as 0.7."""
    if isinstance(number, int) or abs(number) > _LARGEST_FLOAT32 or number.is_integer():
        return number
    return float(np.float32(number))


def _value_spelled(cell: str) -> Any:
    """Returns the number, boolean or null that a cell spells, or else the cell."""
    for convert in (int, float):  # a float would round a long id
        try:
            return convert(cell)
        except ValueError:
            continue
    return _SPELLED.get(cell.strip().lower(), cell)
