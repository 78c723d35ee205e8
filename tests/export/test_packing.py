"""Packing documents into rows."""

import logging
import random
from itertools import accumulate
from pathlib import Path

import numpy as np
import pytest
from export.helpers import (
    chunks,
    column,
    cut,
    export,
    verified,
)

from lmprep_common import UserError
from lmprep_common.export import pack as packing
from lmprep_common.formats import parquet
from lmprep_common.storage import disk_array, row_order
from support import (
    EOS,
    GOLDEN,
    data_of,
    documents_in,
    megatron_documents,
    run,
)


def plain_best_fit(lengths, size):
    rooms = []
    for length in sorted(lengths, reverse=True):
        room = min((room for room in rooms if room >= length), default=None)
        if room is None:
            rooms.append(size - length)
        else:
            rooms[rooms.index(room)] -= length
    return sorted(rooms)


@pytest.mark.parametrize("seed", range(60))
def test_fitting_by_counts_is_best_fit_decreasing(seed):
    generator = random.Random(seed)
    size = generator.randint(2, 60)
    lengths = [generator.randint(1, generator.choice([size, 1 + size // 3])) for _ in range(generator.randint(1, 200))]
    placements, rows = packing.best_fit(np.bincount(lengths, minlength=size + 1))
    rooms, left = [size] * rows, sorted(lengths)
    for pieces, first, count in placements:
        for number in range(pieces):
            rooms[first + number % count] -= left.pop()
    assert not left and sorted(rooms) == plain_best_fit(lengths, size)


@pytest.mark.parametrize(
    "size", [pytest.param(2, marks=pytest.mark.slow), 33, pytest.param(500, marks=pytest.mark.slow)]
)
def test_packed_rows_hold_every_document_and_give_them_back(made, size, monkeypatch, caplog):
    expected = documents_in(made / "plain", "megatron")
    export(made / "plain", "roomy", "npy", pack=size, token_per_file=6000)
    monkeypatch.setattr(row_order, "ROWS_IN_MEMORY", 64 if size > 2 else 4096)
    monkeypatch.setattr(disk_array, "BLOCK_BYTES", 4096)
    monkeypatch.setattr(parquet, "_GROUP_TOKENS", 1000)
    caplog.set_level(logging.INFO)
    for format in ("parquet", "npy"):
        opened = export(made / "plain", format, format, pack=size, token_per_file=6000)
        assert [ids.tolist() for ids in opened] == expected
        export(format, f"{format}-back", "megatron")
        assert documents_in(f"{format}-back", "megatron") == expected
    assert data_of("npy") == data_of("roomy")
    rows, lengths = column("parquet", "input_ids"), column("parquet", "seq_lengths")
    pieces = [piece for row, some in zip(rows, lengths, strict=True) for piece in cut(row, some)]
    assert sorted(pieces) == sorted(piece for ids in expected for piece in chunks(ids, size))
    if size > 2:
        assert sorted(size - len(row) for row in rows) == plain_best_fit(map(len, pieces), size)
        assert abs(np.corrcoef([max(some) for some in lengths], range(len(rows)))[0, 1]) < 0.5
    padded = [row + [EOS] * (size - len(row)) for row in rows]
    files = sorted(Path("npy").glob("*.npy"))
    assert len(files) > 1 and np.concatenate([np.load(path) for path in files]).tolist() == padded

    total, ends = sum(map(len, expected)), set(accumulate(map(len, expected)))
    assert f"{len(rows):,} rows of {size}: {len(rows) * size - total:,} tokens of padding" in caplog.text
    assert f"), {len(pieces) - len(expected):,} cut" in caplog.text
    assert f"{-total % size} tokens of padding and {len(set(range(size, total, size)) - ends):,} cuts" in caplog.text


@pytest.mark.slow
def test_the_same_bytes_at_any_parallelism(made):
    keys = [f"input={made}/plain", "pack=64", "val_fraction=0.2", "dedup=true", "max_tokens=1e4"]
    assert "rows of 64" in run("export_tokens", *keys, "format=npy", "output_dir=dry", "dry_run=true")
    assert not Path("dry").exists()
    run("export_tokens", *keys, "format=npy,parquet", "output_dir=${format}", "world_size=3", "workers=2", "-m")
    for format in ("npy", "parquet"):
        same = {"pack": 64, "val_fraction": 0.2, "dedup": True, "max_tokens": 10000}
        export(made / "plain", f"alone-{format}", format, **same)
        assert data_of(f"alone-{format}") == data_of(format)
        assert "packed rows (train)" in verified(format).passed
    for seed in (1, 2):
        export(made / "plain", seed, "parquet", pack=64, random_seed=seed)
    assert column("1", "input_ids") != column("2", "input_ids")
    assert sorted(column("1", "input_ids")) == sorted(column("2", "input_ids"))
    with pytest.raises(UserError, match="needs format=parquet or format=npy"):
        export(made / "plain", "x", "megatron", pack=64)


@pytest.mark.parametrize("pack", [None, 16])
def test_parquet_keeps_empty_documents(pack):
    source = GOLDEN / "megatron" / "empty_docs_kept"
    expected = megatron_documents(source)
    assert [] in expected and [ids.tolist() for ids in export(source, "out", "parquet", pack=pack)] == expected
    assert pack or column("out", "input_ids") == expected
