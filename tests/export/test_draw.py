"""The draw of a mix, on rows alone."""

import itertools
import random
from collections import Counter

import numpy as np
import pytest

from lmprep_common import UserError
from lmprep_common.export import draw as mixing
from lmprep_common.export.draw import Draw, Supply
from lmprep_common.export.fill import fill
from lmprep_common.export.quotas import MixRequest
from lmprep_common.storage.corpus import ROW, with_offsets
from lmprep_common.storage.manifest import Share


def rows_of(*sources):
    rows = np.zeros(sum(map(len, sources)), ROW)
    rows["length"], rows["source"] = np.concatenate(sources), np.repeat(range(len(sources)), [*map(len, sources)])
    rows["hash"] = np.random.default_rng(0).integers(0, 2**64, len(rows), np.uint64)
    return next(with_offsets([rows]))


def drawn(rows, weights, total, epochs=1, seed=1, blocks=3):
    asked = [Share(name=f"s{number}", weight=weight, max_epochs=epochs) for number, weight in enumerate(weights)]
    supply = Supply(lambda: np.array_split(rows.copy(), blocks), np.arange(len(asked)), len(asked), seed)
    draw = Draw(supply, MixRequest(shares=asked, total=total).quotas(supply.tokens.sum(axis=1).tolist()))
    shares = draw.shares
    mixed = np.concatenate([block for some, copies in draw.copies() for block in mixing.repeated(some, copies)])
    assert len(mixed) == draw.documents == len(set(mixed[["hash", "copy"]].tolist()))
    assert [share.got for share in shares] == np.bincount(mixed["source"], mixed["length"], len(shares)).tolist()
    return mixed, shares


@pytest.mark.parametrize("seed", range(8))
def test_quotas_are_met_by_whole_passes_and_a_part(seed, monkeypatch):
    monkeypatch.setattr(mixing, "_ROWS_NEAR_CUTS", [900, 1 << 19][seed % 2])
    monkeypatch.setattr(mixing, "_BLOCK_ROWS", 777)
    rng = np.random.default_rng(seed)
    rows = rows_of(*(rng.lognormal(5, 1.5, count) + 1 for count in (20000, 3000, 200)))
    total = int(rng.integers(10**5, 10**7))
    mixed, shares = drawn(rows, [60, 30, 10], total, epochs=100)
    times = Counter(mixed["hash"].tolist())
    for number, (share, part) in enumerate(zip(shares, [0.6, 0.3, 0.1], strict=True)):
        own = rows[rows["source"] == number]
        assert share.got == pytest.approx(part * total, rel=0.001, abs=1)
        passes = int(part * total // own["length"].sum())
        assert {times[each] for each in own["hash"].tolist()} <= {passes, passes + 1}
    assert np.array_equal(mixed, drawn(rows, [60, 30, 10], total, epochs=100, blocks=1)[0])


def test_a_quota_is_met_whenever_some_choice_of_long_documents_meets_it():
    rng, possible = random.Random(0), 0
    for _ in range(150):
        lengths = [rng.randrange(1, 10 ** rng.choice([5, 6])) for _ in range(10)]
        wanted = rng.randrange(1, sum(lengths))
        best = min(abs(sum(choice) - wanted) for choice in itertools.product(*[(0, size) for size in lengths]))
        got = np.array(lengths)[fill(np.array(lengths), wanted, wanted // 1000)].sum()
        possible += best <= wanted // 1000
        assert abs(got - wanted) <= (wanted // 1000 if best <= wanted // 1000 else best + wanted // 2000)
    assert 50 < possible < 150


def test_documents_of_nearly_one_size_are_exchanged():
    rows = rows_of(np.random.default_rng(0).integers(1000, 1100, 5000))
    for total in range(50_000, 51_000, 100):
        assert drawn(rows, [1], total)[1][0].got == pytest.approx(total, rel=0.001)


def test_the_draw_follows_the_seed_and_the_texts_not_their_order_or_sizes():
    rng = np.random.default_rng(0)
    rows = rows_of(rng.integers(50, 2000, 10000))

    def texts(rows, total, seed=1):
        return set(drawn(rows, [1], total, seed=seed)[0]["hash"].tolist())

    chosen, retokenized = texts(rows, 2_000_000), rows.copy()
    retokenized["length"] = rows["length"] * rng.uniform(1.1, 1.3, len(rows))
    assert texts(rng.permutation(rows), 2_000_000) == chosen
    assert len(texts(retokenized, 2_400_000) ^ chosen) < 20
    assert len(texts(rows, 500_000) - chosen) < 5
    assert len(texts(rows, 2_000_000, seed=2) & chosen) < 0.25 * len(chosen)


def test_the_largest_total_is_the_default_and_is_named_when_too_much_is_asked():
    rows = rows_of([10] * 1000, [10] * 30, [10] * 5)
    assert [share.got for share in drawn(rows, [0.7, 0.3, 0], None, epochs=1.5)[1]] == [1050, 450, 0]
    with pytest.raises(UserError, match=r"(?s)s1 has 300 .* 600, .*max_epochs=2.0 .*total_tokens=1500\."):
        drawn(rows, [0.7, 0.3, 0], 2000, epochs=1.5)
