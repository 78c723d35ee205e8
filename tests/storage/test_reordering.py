"""With the limits lowered, so that small data takes the paths of data larger than memory."""

from pathlib import Path

import numpy as np
import pytest

from lmprep_common.storage import row_order
from lmprep_common.storage.corpus import ROW, Corpus, with_offsets
from lmprep_common.storage.disk_array import DiskArray


def from_memory(values):
    return DiskArray(values.dtype, [len(values)], lambda _, start, stop: values[start:stop])


@pytest.mark.parametrize("distinct", [1, 7, 2**63])
def test_sorting_on_disk_is_a_stable_sort(monkeypatch, distinct):
    monkeypatch.setattr(row_order, "ROWS_IN_MEMORY", 50)
    rows = np.zeros(5000, ROW)
    rows["line"], rows["hash"] = range(5000), np.random.default_rng(0).integers(distinct, size=5000)
    blocks = row_order.sorted_rows(np.array_split(rows, 30), 5000, lambda block: block["hash"], Path())
    assert np.concatenate(list(blocks)).tolist() == sorted(rows.tolist(), key=lambda row: row[3])
    assert not list(Path().iterdir())


@pytest.mark.parametrize("longest", [3, 200, 9000])
def test_a_shuffle_is_the_same_in_any_memory_and_keeps_documents_whole(monkeypatch, longest):
    generator = np.random.default_rng(longest)
    documents = [[generator.integers(9999, size=generator.integers(longest)) for _ in range(n % 3)] for n in range(400)]
    sequences = [sequence for document in documents for sequence in document]
    rows = np.zeros(len(documents), ROW)
    rows["line"], rows["sequences"] = range(400), list(map(len, documents))
    rows["length"] = [sum(map(len, document)) for document in documents]
    documents, rows = [d for d, row in zip(documents, rows, strict=True) if row["length"]], next(with_offsets([rows]))
    rows = rows[rows["length"] > 0]
    by_line = dict(zip(rows["line"].tolist(), documents, strict=True))
    lengths = from_memory(np.array(list(map(len, sequences))))
    corpus = Corpus(from_memory(np.concatenate(sequences)), lengths, len(rows), lambda: iter([rows]))

    orders = []
    for limit in (1 << 20, 16):
        for name in ("ROWS_IN_MEMORY", "_WINDOW_ROWS"):
            monkeypatch.setattr(row_order, name, limit)
        shuffled = row_order.selection(corpus, row_order.shuffled_rows(corpus.rows(), len(rows), Path(), 1))
        orders.append(np.concatenate(list(shuffled.rows()))["line"].tolist())
        expected = [sequence for line in orders[-1] for sequence in by_line[line]]
        assert np.array_equal(np.concatenate(list(shuffled.tokens.blocks())), np.concatenate(expected))
        assert np.concatenate(list(shuffled.sequence_lengths.blocks())).tolist() == list(map(len, expected))
    assert orders[0] == orders[1] != sorted(orders[0]) == list(by_line)
