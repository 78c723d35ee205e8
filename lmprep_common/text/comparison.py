"""Tells whether saved tokenizers are the same one."""

from collections.abc import Iterable
from itertools import pairwise

import numpy as np

from lmprep_common import UserError
from lmprep_common.settings import TokenizerSettings
from lmprep_common.text.loading import open_tokenizer
from lmprep_common.text.tokenizer import Tokenizer
from lmprep_common.text.tokenizer_files import TokenizerFile

_PROBE = "It's  Déjà vu: 12345 ﬁles, 中文\n"  # tells apart tokenizers that share a vocabulary


def require_one_tokenizer(saved: Iterable[tuple[str, bytes]]) -> None:
    """Raises a `UserError` unless the outputs share a tokenizer, which they may hold in different files.

    `saved` has the name of each output with the content of its tokenizer's file.
    """
    name_by_content = {content: name for name, content in saved}
    if len(name_by_content) <= 1:
        return
    tokenizers = [
        open_tokenizer(TokenizerFile(name, content), TokenizerSettings(), engine="reference")
        for content, name in name_by_content.items()
    ]
    for one, other in pairwise(tokenizers):
        if not _are_alike(one, other):
            raise UserError(f"{one.name} and {other.name} come from different tokenizers.")


def _are_alike(one: Tokenizer, other: Tokenizer) -> bool:
    return one.vocabulary() == other.vocabulary() and np.array_equal(one.encode(_PROBE), other.encode(_PROBE))
