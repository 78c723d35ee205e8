"""Counts the documents that spell a special token, and stops a job with special_tokens=auto if there are many."""

import numpy as np

from lmprep_common import UserError
from lmprep_common.reading.docs import Docs
from lmprep_common.storage.manifest import Counts
from lmprep_common.text.tokenizer import Tokenizer

_MOST_SHARE = 0.01
# Before its end, a job stops only on this many documents, since a few that lie together say little about the rest.
_FEWEST_FOR_EARLY_STOP = 200
# Among the documents so far, this share means marking on purpose whatever the rest holds.
_CLEAR_SHARE = 0.25


def count_spelled_tokens(docs: Docs, tokenizer: Tokenizer) -> None:
    """Counts under every value of `special_tokens`, so that work can be continued under another."""
    spelled = tokenizer.count_special_tokens(docs.raw_texts)
    docs.totals.documents_with_special_tokens += int(np.count_nonzero(spelled))
    if tokenizer.special_tokens == "match":
        docs.totals.special_tokens_in_text += int(spelled.sum())


def refuse_if_often_spelled(counts: Counts, share_done: float) -> None:
    """Stops a job in which over 1% of the documents spell a special token, as soon as that is clear."""
    spelling = counts.documents_with_special_tokens
    documents = max(counts.written, spelling)  # a later step may have dropped some
    is_over_limit = spelling * share_done > _MOST_SHARE * documents  # even if the rest has no more of them
    if share_done < 1:
        is_clear = is_over_limit or spelling > _CLEAR_SHARE * documents
        if not is_clear or spelling < _FEWEST_FOR_EARLY_STOP:
            return
    elif not is_over_limit:
        return
    so_far = " so far" if share_done < 1 else ""
    raise UserError(
        f"{spelling:,} of {documents:,} documents{so_far} ({spelling / documents:.1%}) spell one of the tokenizer's "
        "special tokens, so they may have been marked on purpose. Give special_tokens=match to turn such text into "
        "the token, or special_tokens=text to keep it as text, which also keeps the work done so far."
    )
