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
        return _audited(FastPunkt(splitter, drops_gaps=not keep_newlines), splitter)
    return splitter.tokenize


def _audited(fast: FastPunkt, punkt: Any) -> Callable[[str], list[str]]:
    audit = Audit(
        fast=lambda data: np.array(fast.sentences(data.decode()), object),
        reference=lambda text: np.array(punkt.tokenize(text), object),
        library="NLTK",
    )

    def split(text: str) -> list[str]:
        sentences = fast.sentences(text)
        audit.earn(len(text))
        if audit.is_due():
            audit.check(text.encode(), np.array(sentences, object))
        return sentences

    return split
