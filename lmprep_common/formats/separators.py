"""The rule for formats whose trainer has only the ids to see where a document ends.

All documents must end in a separator, or all must start with one. A format that moves each one's last id to its front
needs it at the end. The markers show this before any work, unless a script's code may add or remove separators.
"""

from collections.abc import Callable
from contextlib import suppress

import numpy as np

from lmprep_common import UserError
from lmprep_common.formats.contents import Contents
from lmprep_common.storage.manifest import MarkerIds
from lmprep_common.text.tokenizer import Tokenizer

_BLANK_LINE = "\n\n"


class SeparatorRule:
    """The rule for the format `name`, which `moves_last_id` or not."""

    def __init__(self, name: str, moves_last_id: bool) -> None:
        self._moves_last_id = moves_last_id
        self._problem = f"format={name} needs an EOS between documents, or they would run together."
        self._name = name

    def check_markers(self, contents: Contents) -> None:
        """Refuses a job before any work. One whose script may yet add separators is left to `check_documents`."""
        if self._is_met_by(contents.markers):
            return
        if contents.is_export:
            raise UserError(f"{self._problem} Give tokenizer.eos_id.")
        if contents.has_mask:
            way_out = f"Write lm.Megatron, and then run export_tokens.py with format={self._name}, which adds one."
            raise UserError(f"{self._problem} {way_out}")
        if not contents.has_script_ids and not contents.has_script_texts:
            in_place = ", in place of an EOS in `before`" if contents.markers and contents.markers.before else ""
            raise UserError(f"{self._problem} Give lm.encode the argument after=[tokenizer.eos_id]{in_place}.")

    def is_settled_by(self, contents: Contents) -> bool:
        """Whether the job is sure to meet the rule, so that no document need be looked at."""
        return self._is_met_by(contents.markers) and not contents.has_script_ids

    def check_documents(
        self,
        ids: np.ndarray,
        lengths: np.ndarray,
        markers: MarkerIds,
        tokenizer: Tokenizer,
        place: Callable[[int], str],
    ) -> None:
        """Refuses a batch by its ids. `place` words where the document of some number in it came from.

        A separator is a marker or a special token. So is a blank line, as in plain text, unless the last id is moved.
        """
        numbers = np.flatnonzero(lengths)
        stops = np.cumsum(lengths, dtype=np.int64)[numbers]
        starts = stops - lengths[numbers]
        separators = self._separators(markers, tokenizer)
        has_start = np.isin(ids[starts], separators)
        has_end = np.isin(ids[stops - 1], separators)
        if self._is_met(all_start=bool(has_start.all()), all_end=bool(has_end.all())):
            return
        for position in np.flatnonzero(~has_end).tolist():
            tail = ids[max(starts[position], stops[position] - len(_BLANK_LINE)) : stops[position]]
            if self._moves_last_id or not _ends_in_blank_line(tail, tokenizer):
                raise UserError(
                    f"{self._problem} The script's code leaves the one at {place(int(numbers[position]))} without. End "
                    "each with tokenizer.eos_id, also after cutting it. For a separator of your own, give lm.encode "
                    "its ids as `after`, or lm.encode_with the argument is_separated=True."
                )

    def _is_met_by(self, markers: MarkerIds | None) -> bool:
        return markers is not None and self._is_met(all_start=bool(markers.before), all_end=bool(markers.after))

    def _is_met(self, *, all_start: bool, all_end: bool) -> bool:
        return all_end or (all_start and not self._moves_last_id)

    def _separators(self, markers: MarkerIds, tokenizer: Tokenizer) -> list[int]:
        eos = []
        bos = []
        with suppress(UserError):  # it may have none
            eos = [tokenizer.eos_id]
        with suppress(UserError):
            bos = [tokenizer.bos_id]
        if self._moves_last_id:  # which is right only if it is the same in all
            return markers.after[-1:] or eos
        special = [token_id for token_id, token in tokenizer.added_tokens.items() if token.special]
        return markers.before[:1] + markers.after[-1:] + bos + eos + special


def _ends_in_blank_line(ids: np.ndarray, tokenizer: Tokenizer) -> bool:
    is_known = ids.min() >= 0 and ids.max() <= tokenizer.max_id
    return bool(is_known) and tokenizer.decode(ids.tolist()).endswith(_BLANK_LINE)
