"""The few dropped documents that the report shows."""

from dataclasses import dataclass, field

import numpy as np

from lmprep_common.inspect import dropped
from lmprep_common.inspect.history import with_upstream
from lmprep_common.inspect.source_texts import SourceTexts
from lmprep_common.messages import printable
from lmprep_common.tokens.own import OwnTokenSet
from lmprep_common.tokens.token_set import TokenSet

_MOST_READ_BYTES = 1 << 30  # of all sources together, to find the texts of a few documents
_MOST_CHARACTERS = 600  # of a text


@dataclass
class DropSamples:
    # By reason, and then by the line that names a document: its text, or None if that could not be read back.
    by_reason: dict[str, dict[str, str | None]] = field(default_factory=dict)


def drops_of(token_sets: list[TokenSet], count: int) -> DropSamples:
    """Takes the first `count` documents that each job, and each job before it, dropped for each reason."""
    history = with_upstream(token_sets)
    texts = SourceTexts(history)
    listing = [each for each in history if isinstance(each, OwnTokenSet) and each.info.dropped_table]
    samples = DropSamples()
    for token_set in listing:
        rows = _first_rows(token_set, count)
        if not rows:
            continue
        together = np.concatenate(rows)
        max_bytes = _MOST_READ_BYTES / len(listing) / len(np.unique(together["source"]))
        for document in dropped.documents_of(token_set, together, texts, max_bytes):
            of_reason = samples.by_reason.setdefault(printable(document["reason"]), {})
            of_reason[dropped.heading_of(document)] = _shown(document["text"])
    return samples


def _first_rows(token_set: OwnTokenSet, count: int) -> list[np.ndarray]:
    missing = dict.fromkeys(token_set.info.counts.dropped, count)
    found = []
    for rows in dropped.table_of(token_set):
        for reason in missing:
            some = rows[dropped.have_reason(token_set, rows, [reason])][: missing[reason]]
            missing[reason] -= len(some)
            if len(some):
                found.append(some)
        if not any(missing.values()):
            break
    return found


def _shown(text: str | None) -> str | None:
    if text is None:
        return None
    return printable(dropped.shortened(text, _MOST_CHARACTERS))
