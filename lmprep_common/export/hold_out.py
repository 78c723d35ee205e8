"""Which split each document falls to."""

import re
from collections.abc import Sequence

import numpy as np

from lmprep_common import UserError
from lmprep_common.export.inputs import ExportInput, by_source
from lmprep_common.storage.row_order import splitmix64

TRAIN = "train"
VAL = "val"
_FOLDER_NAME = re.compile(r"\w[\w.+-]*")


class HoldOut:
    """A document is for validation if it was so in its input, or if its hash falls within `fraction`.

    So a larger fraction holds out the same documents, and more. The splits are numbered by their place in `names`.
    """

    def __init__(self, inputs: Sequence[ExportInput], fraction: float = 0, by_mix_source: bool = False) -> None:
        self.fraction = fraction
        self._limit = np.uint64(int(fraction * 2**64))
        self._was_validation = by_source(inputs, [bool(each.validation_name) for each in inputs])
        names = _validation_names(inputs, fraction, by_mix_source)
        self.names = [TRAIN, *sorted(set(names) - {""})]
        self._split_of_source = by_source(inputs, [self.names.index(name or TRAIN) for name in names])

    @property
    def has_validation(self) -> bool:
        return len(self.names) > 1

    def is_validation(self, rows: np.ndarray) -> np.ndarray:
        flags = self._was_validation[rows["source"]]
        if self._limit:
            flags |= splitmix64(rows["hash"]) < self._limit
        return flags

    def split_of(self, rows: np.ndarray) -> np.ndarray:
        """The number of each row's split."""
        if not self.has_validation:
            return np.zeros(len(rows), np.intp)
        return np.where(self.is_validation(rows), self._split_of_source[rows["source"]], 0)


def require_folder_names(names: Sequence[str]) -> None:
    """Refuses names of a mix's sources that cannot name a folder under val/."""
    for name in names:
        if not _FOLDER_NAME.fullmatch(name):
            raise UserError(
                f"val_by_source names a folder after each source, so {name!r} must be a plain name, "
                "of letters, digits, _ and -."
            )


def _validation_names(inputs: Sequence[ExportInput], fraction: float, by_mix_source: bool) -> list[str]:
    """The split to which each input's validation documents go. It is empty for an input that can have none."""
    # An export of sets that were all held out by source keeps their names.
    keeps_names = not fraction and not any(each.mix_source or each.validation_name == VAL for each in inputs)
    names = []
    for each in inputs:
        if not fraction and not each.validation_name:
            names.append("")
        elif by_mix_source:
            names.append(f"{VAL}/{each.mix_source}")
        elif keeps_names:
            names.append(each.validation_name)
        else:
            names.append(VAL)
    return names
