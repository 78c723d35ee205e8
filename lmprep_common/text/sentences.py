"""Sentence splitting with NLTK's English Punkt."""

from collections.abc import Callable
from typing import Any

import numpy as np

from lmprep_common import UserError
from lmprep_common.text.audit import Audit
from lmprep_common.text.fast_punkt import FastPunkt
from lmprep_common.text.versions import are_checked


def sentence_splitter(keep_newlines: bool, use_fast_path: bool = True) -> Callable[[str], list[str]]:
    """Loads the model now, downloading it if need be, so that workers and compute nodes do not have to."""
    import nltk
    from nltk.tokenize import punkt

    class WhitespaceStaysWithSentence(punkt.PunktLanguageVars):
        # Starting only where a word starts finds NeMo's boundaries, without its quadratic time on unspaced text.
        _period_context_fmt = r"(?<!\S) \S* %(SentEndChars)s \s* (?=(?P<after_tok> %(NonWord)s | (?P<next_tok>\S+) ))"

    try:
        splitter = punkt.PunktTokenizer()
    except LookupError:
        try:
            nltk.download("punkt_tab", quiet=True, raise_on_error=True)
            splitter = punkt.PunktTokenizer()
        except (LookupError, ValueError, OSError):
            raise UserError(
                "split_sentences needs NLTK's punkt_tab, which could not be downloaded. On a machine with a "
                "network run `python -m nltk.downloader -d DIR punkt_tab`, copy DIR here, and set NLTK_DATA=DIR."
            ) from None
    if keep_newlines:
        splitter._lang_vars = WhitespaceStaysWithSentence()
    if use_fast_path and are_checked("nltk"):
        return _audited_fast_path(splitter)
    return splitter.tokenize


def _audited_fast_path(punkt: Any) -> Callable[[str], list[str]]:
    fast = FastPunkt(punkt)
    audit = Audit(
        fast=lambda data: np.array(fast.spans(data.decode())),
        reference=lambda text: np.array(list(punkt.span_tokenize(text))),
        library="NLTK",
    )

    def split(text: str) -> list[str]:
        spans = fast.spans(text)
        audit.earn(len(text))
        if audit.is_due():
            audit.check(text.encode(), np.array(spans))
        return [text[start:end] for start, end in spans]

    return split
