import itertools
import random

import numpy as np
import pytest

from lmprep_common import UserError

pytestmark = pytest.mark.slow  # torch takes seconds to import, so only the tests that run import it


def sampler_of(*arguments, **options):
    from lmprep_common.loaders import GlobalBatchSampler

    return GlobalBatchSampler(*arguments, **options)


def loader_of(*arguments, **options):
    from torch.utils.data import DataLoader

    return DataLoader(*arguments, **options)


def stateful_loader_of(*arguments, **options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(*arguments, **options)


def global_batches(samples, size, ranks, **options):
    samplers = [sampler_of(range(samples), size, rank=r, world_size=ranks, **options) for r in range(ranks)]
    parts = [list(sampler) for sampler in samplers]
    assert list(map(len, parts)) == list(map(len, samplers))
    return [list(itertools.chain(*batch)) for batch in itertools.zip_longest(*parts, fillvalue=[])]


def test_every_sample_once_in_the_same_global_batches_at_any_rank_count():
    generator = random.Random(0)
    for samples in [1, 2, 63, 64, 65, 20_000, *(generator.randint(3, 500) for _ in range(10))]:
        alone = global_batches(samples, 12, 1, drop_last=False)
        assert sorted(itertools.chain(*alone)) == list(range(samples))
        assert global_batches(samples, 12, generator.choice([2, 3, 4, 12]), drop_last=False) == alone
    assert list(map(len, global_batches(30, 12, 2))) == [12, 12]


def test_order_is_well_mixed_and_depends_on_seed_and_epoch():
    sampler = sampler_of(range(10_000), 10_000, seed=0)
    orders = [*sampler, *sampler, *sampler_of(range(10_000), 10_000, seed=1), range(10_000)]
    correlations = np.corrcoef([*orders, np.roll(orders[0], 1)]) - np.eye(5)
    assert np.abs(correlations).max() < 0.05


def test_a_trillion_samples_need_no_memory():
    sampler = sampler_of(range(10**12), 1000)
    sampler.seek(10**9 - 1)
    (last,) = sampler
    assert len(set(last)) == 1000 and 0.9e12 < max(last) < 1e12 and sampler.epoch == 1


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("stop", [1, 5, 7, 10])
def test_stateful_dataloader_resumes_exactly(workers, stop):
    def new_loader():
        return stateful_loader_of(range(20), batch_sampler=sampler_of(range(20), 4), num_workers=workers)

    def steps(loader, count):
        return list(itertools.islice((batch.tolist() for _ in range(9) for batch in loader), count))

    plain = sampler_of(range(20), 4)
    expected = [batch for _ in range(4) for batch in plain]
    first, second, third = new_loader(), new_loader(), new_loader()
    seen = steps(first, stop)
    second.load_state_dict(first.state_dict())
    seen += steps(second, 2)
    third.load_state_dict(second.state_dict())
    assert seen + steps(third, 18 - stop) == expected
    plain.seek(stop)
    assert next(iter(plain)) == expected[stop]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_peek_loses_nothing_and_a_state_between_epochs_resumes(workers):
    plain = sampler_of(range(40), 4)
    first, second = (
        stateful_loader_of(range(40), batch_sampler=sampler_of(range(40), 4), num_workers=workers) for _ in range(2)
    )
    next(iter(first))
    assert [batch.tolist() for batch in first] == list(plain)
    second.load_state_dict(first.state_dict())
    assert [batch.tolist() for batch in second] == list(plain)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("by_state", [False, True])
def test_a_peek_after_resuming_keeps_the_place(workers, by_state):
    plain, sampler = (sampler_of(range(400), 4) for _ in range(2))
    epochs = [list(plain) for _ in range(3)]
    plain.seek(150)
    sampler.load_state_dict(plain.state_dict()) if by_state else sampler.seek(150)
    loader = loader_of(range(400), batch_sampler=sampler, num_workers=workers)
    assert next(iter(loader)).tolist() == epochs[1][50]
    sampler.set_epoch(1)
    assert [batch.tolist() for _ in range(2) for batch in loader] == epochs[1][50:] + epochs[2]


def test_a_state_of_other_data_is_refused():
    with pytest.raises(UserError, match="samples=20"):
        sampler_of(range(21), 4).load_state_dict(sampler_of(range(20), 4).state_dict())
