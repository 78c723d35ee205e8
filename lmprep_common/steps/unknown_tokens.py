"""Stops a job whose tokenizer does not cover its text, which shows as a large share of unknown tokens."""

from lmprep_common import UserError
from lmprep_common.storage.manifest import Counts

_FEWEST = 100  # fewer say nothing of a language
_FEWEST_FOR_EARLY_STOP = 10_000


def is_often_unknown(counts: Counts, share_done: float, limit: float) -> bool:
    """`counts` cover `share_done` of the job. Tells whether it is over the limit even if the rest has none."""
    return counts.unknown_tokens * share_done > limit * counts.tokens


def refuse_if_often_unknown(counts: Counts, share_done: float, limit: float) -> None:
    fewest = _FEWEST_FOR_EARLY_STOP if share_done < 1 else _FEWEST
    if counts.unknown_tokens >= fewest and is_often_unknown(counts, share_done, limit):
        so_far = " so far" if share_done < 1 else ""
        raise UserError(
            f"{counts.unknown_tokens / counts.tokens:.1%} of the tokens{so_far} are unknown, so the tokenizer probably "
            "does not cover the language. Choose another, or give max_unknown_share=1 to go on, which keeps the work."
        )
