"""Reads a token set's table of dropped documents, together with the copies that were kept in their place."""

from collections.abc import Collection, Iterator

import numpy as np

from lmprep_common import UserError
from lmprep_common.formats import npy
from lmprep_common.storage import manifest as manifests
from lmprep_common.storage.corpus import DROPPED_ROW, with_columns
from lmprep_common.storage.disk_array import DiskArray
from lmprep_common.tokens.own_set import OwnSet

# The similarity is NaN where no copy was kept.
DROP = np.dtype([*DROPPED_ROW.descr, ("kept_source", "<u4"), ("kept_line", "<u8"), ("similarity", "<f4")])


def drops_in(document_set: OwnSet) -> Iterator[np.ndarray]:
    """Checks the tables against their checksums, and yields blocks of DROP."""
    info = document_set.info
    if info.dropped_table is None:
        return
    dropped = _checked(document_set, info.dropped_table)
    kept = _checked(document_set, info.kept_table) if info.kept_table else None
    first = 0
    for block in dropped.blocks():
        rows = with_columns(block, DROP)
        rows["similarity"] = np.nan
        if kept is not None:
            copies = kept.read(first, first + len(rows))
            rows["kept_source"] = copies["source"]
            rows["kept_line"] = copies["line"]
            rows["similarity"] = copies["similarity"]
        first += len(rows)
        yield rows


def with_reason(document_set: OwnSet, rows: np.ndarray, reasons: Collection[str]) -> np.ndarray:
    """Gives those of the rows whose reason is one of `reasons`."""
    is_wanted = np.array([reason in reasons for reason, _ in document_set.info.causes], bool)
    return rows[is_wanted[rows["cause"]]]


def _checked(document_set: OwnSet, name: str) -> DiskArray:
    outputs = [output for output in document_set.manifest.outputs if output.name == name]
    problems = document_set.size_problems([document_set.folder / name])
    problems += manifests.with_wrong_checksum(outputs, document_set.folder)
    if problems:
        raise UserError(f"The output is damaged: {problems[0]}.")
    return npy.read(document_set.folder / name)
