"""Warns of a tokenizer that cannot represent all of a text."""

import os
import unicodedata

from lmprep_common.messages import warn
from lmprep_common.text.tokenizer import Tokenizer

_TEXTS_TRIED = 20
_CHARACTERS_TRIED = 2000


def warn_of_lost_text(tokenizer: Tokenizer, sample: list[str]) -> None:
    """Warns if texts like those in `sample` do not come back from their tokens. The ids are right all the same."""
    for whole in sample[:_TEXTS_TRIED]:
        text = whole[:_CHARACTERS_TRIED]
        given = _comparable(text)
        decoded = _comparable(tokenizer.decode(tokenizer.reference_ids(text).tolist()))
        if given == decoded or tokenizer.count_special_tokens([text]).any():
            continue
        same = len(os.path.commonprefix([given, decoded]))  # noqa: RUF071  # these are not paths
        start = max(0, same - 15)
        shown = slice(start, start + 40)
        warn(
            f"{tokenizer.name} loses some of this text: {given[shown]!r} comes back from its tokens "
            f"as {decoded[shown]!r}. If that matters, choose a byte-level tokenizer, such as gpt2."
        )
        return


def _comparable(text: str) -> str:
    return unicodedata.normalize("NFC", text).strip()
