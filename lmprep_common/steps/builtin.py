"""The steps that change texts: the shared cleaning, and a script's function for one document."""

import operator
import unicodedata
from collections.abc import Callable
from types import FunctionType
from typing import Any

from lmprep_common import UserError
from lmprep_common.reading.docs import Docs, Drop
from lmprep_common.settings import CleaningSettings
from lmprep_common.steps.step import NO_STEP, Step
from lmprep_common.storage.manifest import Recipe
from lmprep_common.text.cleaner import Cleaner


def clean(settings: CleaningSettings) -> Step:
    """Applies the keys `ftfy` and `normalizer`."""
    if not settings.ftfy and not settings.normalizer:
        return NO_STEP
    cleaner = Cleaner(settings.ftfy, settings.normalizer, settings.engine)

    def apply(docs: Docs) -> Docs:
        if docs.ids is not None:
            raise UserError("lm.clean would change no token after the step that encodes. Put it before that step.")
        cleaned = cleaner.fix_batch(docs.raw_texts)
        docs.totals.cleaned += sum(map(operator.ne, docs.raw_texts, cleaned))
        docs.raw_texts = cleaned
        return docs

    def fill_recipe(recipe: Recipe) -> None:
        if recipe.ftfy or recipe.normalizer:  # this is a second cleaning, and `verify` repeats only one
            recipe.edited_by_script = True
        recipe.ftfy = cleaner.use_ftfy
        recipe.normalizer = cleaner.normalizer

    return Step(
        apply=apply,
        is_user_code=False,
        takes_utf8=True,
        applies=["ftfy", "normalizer"],
        fill_recipe=fill_recipe,
        libraries=["ftfy"] if cleaner.use_ftfy else [],
        versions={"unicode": unicodedata.unidata_version},
    )


def each(function: Callable[..., str | Drop], *arguments: Any) -> Step:
    """Calls `function(text, fields, *arguments)` for each document. It returns the text to keep, or a `Drop`."""
    if _only_returns_its_text(function):
        return NO_STEP

    def apply(docs: Docs) -> Docs:
        texts = []
        reasons: list[str | None] = []  # None for a document that stays
        for text, fields in zip(docs.texts, docs.fields, strict=True):
            result = function(text, fields, *arguments)
            if isinstance(result, str):
                texts.append(result)
                reasons.append(None)
            elif isinstance(result, Drop):
                texts.append(text)
                reasons.append(str(result.reason))
            else:
                raise UserError(f"The script's function returned {result!r:.40}, not a text or Drop('a reason').")
        docs.texts = texts
        return _dropped_by_reason(docs, reasons)

    return Step(apply=apply)


def _dropped_by_reason(docs: Docs, reasons: list[str | None]) -> Docs:
    for reason in dict.fromkeys(reasons):
        if reason is not None:
            docs = docs.drop([other == reason for other in reasons], reason)
            reasons = [other for other in reasons if other != reason]
    return docs


def _unedited(text: str) -> str:
    return text


def _only_returns_its_text(function: Callable[..., Any]) -> bool:
    """Tells from its bytecode whether a function is nothing but `return text`, as in the scripts as they ship.

    Such a function is left out, since calling it would mean parsing every record whole and decoding every text.
    """
    return isinstance(function, FunctionType) and function.__code__.co_code == _unedited.__code__.co_code
