from pathlib import Path

import numpy as np

from lmprep_common.storage.corpus import ROW
from lmprep_common.storage.row_order import sorted_rows


def test_keys_that_differ_only_in_their_lowest_bits_are_sorted_stably():
    generator = np.random.default_rng(0)
    rows = np.zeros(5000, ROW)
    rows["line"] = range(5000)
    rows["hash"] = generator.integers(0, 2**64 - 9, 900, np.uint64)[generator.integers(900, size=5000)]
    rows["hash"] += generator.integers(0, 9, 5000, np.uint64)
    (found,) = sorted_rows(np.array_split(rows, 3), 5000, lambda block: block["hash"], Path())
    assert found.tolist() == sorted(rows.tolist(), key=lambda row: row[3])
