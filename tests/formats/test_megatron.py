import os

import numpy as np
import pytest

from lmprep_common.formats.megatron_index import mmap_index, read_pair
from lmprep_common.storage.corpus import ROW, Corpus
from lmprep_common.storage.disk_array import DiskArray


@pytest.mark.slow
def test_an_index_past_two_billion_tokens_and_four_gibibytes():
    """The .bin is sparse but for its last document."""
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    lengths = np.array([*[1000] * 2_500_000, 3], np.int32)  # more than one block of the index
    total = 2_500_000_003
    rows = np.zeros(len(lengths), ROW)
    rows["sequences"] = 1
    stored_lengths = DiskArray(np.int32, [len(lengths)], lambda _, start, stop: lengths[start:stop])
    corpus = Corpus(DiskArray("<u2", [total], None), stored_lengths, len(rows), lambda: np.array_split(rows, 7))
    with open("big.idx", "wb") as file:
        file.writelines(mmap_index(corpus))
    with open("big.bin", "wb") as file:
        file.seek(2 * (total - 3))
        file.write(np.array([7, 8, 9], "<u2").data)
    assert total > 2**31 and os.path.getsize("big.bin") > 2**32

    theirs = IndexedDataset("big")
    assert theirs[2_500_000].tolist() == [7, 8, 9]
    assert np.array_equal(theirs.index.sequence_pointers, np.arange(len(rows), dtype=np.int64) * 2000)
    assert np.array_equal(theirs.document_indices, np.arange(len(rows) + 1))
    assert read_pair("big").tokens.read(total - 4, total).tolist() == [0, 7, 8, 9]
