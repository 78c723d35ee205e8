"""How many tokens each source of a mix owes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

from lmprep_common import UserError
from lmprep_common.export.inputs import ExportInput
from lmprep_common.messages import some_of, warn
from lmprep_common.storage.manifest import Share

TOLERANCE = 0.001  # by which a source may miss its quota


@dataclass(frozen=True, kw_only=True)
class MixRequest:
    """What a mix asks for. Its shares have only their names, weights, limits and numbers of sources."""

    shares: list[Share]
    total: int | None  # of the training tokens; None for the most that the shares allow

    def quotas(self, available: Sequence[int]) -> list[Share]:
        """The shares with the tokens that each is asked for, given those that each has. Too large a total fails."""
        weights = [_as_typed(share.weight) for share in self.shares]
        if not any(weights):
            raise UserError("Every weight is 0. Give one source a weight above 0.")
        whole = sum(weights)
        parts = [weight / whole for weight in weights]
        limits = [
            math.floor(_as_typed(share.max_epochs) * tokens)
            for share, tokens in zip(self.shares, available, strict=True)
        ]
        most = min(math.floor(limit / part) for limit, part in zip(limits, parts, strict=True) if part)
        shares = []
        for share, part, tokens in zip(self.shares, parts, available, strict=True):
            if part and not tokens:
                raise UserError(
                    f"The source {share.name} has no training tokens left, after what was dropped or held out. "
                    "Give it weight=0."
                )
            shares.append(replace(share, available=tokens, asked=round((self.total or most) * part)))
        shortfalls = [_shortfall(share) for share, limit in zip(shares, limits, strict=True) if share.asked > limit]
        if shortfalls:
            heading = f"The sources cannot fill total_tokens={self.total}."
            raise UserError("\n".join([heading, *shortfalls, f"The most that fits is total_tokens={most}."]))
        return shares

    def rough_quotas(self, inputs: Sequence[ExportInput]) -> list[Share]:
        """The quotas if no document were held out or dropped, and each gained an EOS. No row is read."""
        available = dict.fromkeys((share.name for share in self.shares), 0)
        for each in inputs:
            tokens = len(each.token_set.tokens)
            most_documents = each.token_set.info.counts.written if each.token_set.lists_documents else tokens
            available[each.mix_source] += tokens + most_documents
        return self.quotas(list(available.values()))


def warn_about_shares(shares: Sequence[Share]) -> None:
    """Warns of a drawn mix's missed quotas, and of sources that its validation says nothing about."""
    for share in shares:
        if abs(share.got - share.asked) > TOLERANCE * share.asked:
            warn(f"{share.name} gives {share.got:,} tokens, not {share.asked:,}: whole documents come no closer.")
    unvalidated = [share.name for share in shares if share.val_documents == 0]
    if unvalidated:
        warn(f"no validation document comes from {some_of(unvalidated, 20)}. A larger val_fraction holds out more.")


def _as_typed(number: float) -> Fraction:
    """The number as it was written, so that 0.1 is exactly a tenth."""
    return Fraction(str(number))


def _shortfall(share: Share) -> str:
    epochs = math.ceil(100 * Fraction(share.asked, share.available)) / 100
    return (
        f"  {share.name} has {share.available:,} tokens and is asked for {share.asked:,}, which needs "
        f"sources.{share.name}.max_epochs={epochs} (now {share.max_epochs:g})."
    )
