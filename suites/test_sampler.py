"""ORT's load-balancing samplers cover the data once, and balance it better than PyTorch's sampler."""

import random
from collections import Counter
from itertools import chain

import pytest
from onnxruntime.training.utils.data import LoadBalancingDistributedBatchSampler, LoadBalancingDistributedSampler
from torch.utils.data import DistributedSampler

RANKS = 4
COSTS = random.Random(0).choices(range(1, 513), k=256)  # each sample is its own cost, like a sequence's length


def samplers(costs=COSTS, **options):
    return [LoadBalancingDistributedSampler(costs, int, RANKS, rank, **options) for rank in range(RANKS)]


def waiting(shards):
    """The work's worth of time that ranks spend waiting for each step's slowest."""
    steps = [[COSTS[index] for index in step] for step in zip(*shards, strict=True)]
    return sum(max(step) - cost for step in steps for cost in step)


def waiting_with_pytorch():
    return waiting([list(DistributedSampler(COSTS, RANKS, rank)) for rank in range(RANKS)])


@pytest.mark.parametrize(
    "options",
    [{"shuffle": False}, {"shuffle": True}, {"group_size": 64}, {"random_level": 0.05}],
    ids=["sorted", "shuffled", "grouped", "randomized"],
)
def test_covers_once_and_balances(options):
    shards = [list(sampler) for sampler in samplers(**options)]

    assert sorted(chain(*shards)) == list(range(len(COSTS)))
    assert waiting(shards) < waiting_with_pytorch() / 4


@pytest.mark.parametrize("drop_last", [False, True], ids=["padded", "dropped"])
def test_uneven_data_is_shared_as_pytorch_shares_it(drop_last):
    costs = COSTS[:-1]
    ours = [list(sampler) for sampler in samplers(costs, drop_last=drop_last)]
    theirs = [list(DistributedSampler(costs, RANKS, rank, drop_last=drop_last)) for rank in range(RANKS)]

    assert [len(shard) for shard in ours] == [len(shard) for shard in theirs]
    assert sorted(Counter(chain(*ours)).values()) == sorted(Counter(chain(*theirs)).values())


def test_the_epoch_decides_the_order():
    def order(epoch):
        sampler = samplers()[0]
        sampler.set_epoch(epoch)
        return list(sampler)

    assert order(1) == order(1) != order(2)


def test_batches_cover_once_and_balance():
    def in_eights(indices):
        return [indices[start : start + 8] for start in range(0, len(indices), 8)]

    batches = [list(LoadBalancingDistributedBatchSampler(sampler, in_eights)) for sampler in samplers()]
    shards = [list(chain(*mine)) for mine in batches]

    assert {len(batch) for batch in chain(*batches)} == {8}
    assert sorted(chain(*shards)) == list(range(len(COSTS)))
    assert waiting(shards) < waiting_with_pytorch() / 4
