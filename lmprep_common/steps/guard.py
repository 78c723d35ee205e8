"""Runs one step. It checks what a script's own code returns, and finds the document on which a step fails."""

import operator
from collections.abc import Callable

import numpy as np

from lmprep_common import UserError
from lmprep_common.reading.docs import Docs
from lmprep_common.steps.step import Step

_ENCODED_ARRAYS = ("ids", "lengths", "mask", "sequences", "sequence_lengths")  # of `Docs`


def run_step(step: Step, docs: Docs, place: Callable[[int], str]) -> Docs:
    """Returns what `step` makes of `docs`. An error gains a note on where it arose, for which `place` words a line."""
    given = docs.copy()
    try:
        return _checked(step, docs, given)
    except Exception as error:
        note_place(error, lambda some: _checked(step, some, some.copy()), given, place)
        raise


def note_place(error: Exception, function: Callable[[Docs], object], docs: Docs, place: Callable[[int], str]) -> None:
    """Notes on an error, which `function` raised for `docs`, which of them it arose from."""
    if type(error).__name__ == "BdbQuit":  # somebody left the debugger, and would not want to enter it again
        return
    suspects = _fewest_that_fail(function, docs, type(error))
    if len(suspects) == 1:
        error.add_note(f"The document is at {place(int(suspects.lines[0]))}.")
    elif len(suspects):
        error.add_note(f"The batch of {len(suspects)} documents starts at {place(int(suspects.lines[0]))}.")


def _checked(step: Step, docs: Docs, given: Docs) -> Docs:
    """Applies the step to `docs`, which it may change. `given` is a copy of them that it does not see."""
    if not step.is_user_code:
        return step(docs)
    for name in _ENCODED_ARRAYS:  # the step may write into them
        array = getattr(docs, name)
        setattr(docs, name, None if array is None else array.copy())
    result = step(docs)
    if not isinstance(result, Docs):
        raise UserError(f"A step of the script returned {result!r:.40}. It must return the Docs, or what drop() gave.")
    if len(result.texts) != len(result) or not all(isinstance(text, str) for text in result.texts):
        raise UserError("A step of the script must leave one str in docs.texts for each document. Use docs.drop().")
    if len(result) != len(given):
        given = given.only(np.isin(given.numbers, result.numbers))
    edited = sum(map(operator.ne, given.texts, result.texts))
    if edited and given.ids is not None:
        raise UserError("A step of the script changes texts that are encoded already. Put it before lm.encode.")
    result.totals.edited_by_script += edited
    if not all(np.array_equal(getattr(given, name), getattr(result, name)) for name in _ENCODED_ARRAYS):
        result.totals.ids_edited_by_script += len(result)
    return result


def _fewest_that_fail(function: Callable[[Docs], object], docs: Docs, kind: type[Exception]) -> Docs:
    """A step sees whole batches, so the document that fails it is found by halving."""
    while len(docs) > 1:
        is_first_half = np.arange(len(docs)) < len(docs) // 2
        if _fails(function, docs.only(is_first_half), kind):
            docs = docs.only(is_first_half)
        elif _fails(function, docs.only(~is_first_half), kind):
            docs = docs.only(~is_first_half)
        else:
            break
    return docs


def _fails(function: Callable[[Docs], object], docs: Docs, kind: type[Exception]) -> bool:
    try:
        function(docs)
    except Exception as error:
        return type(error) is kind
    return False
