"""The Rust against the plain-Python twin."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import golden, twin

import shardeck

seeds, epochs = st.integers(-(2**63), 2**64 - 1), st.integers(0, 1000)
weight = st.one_of(st.floats(0, 1e300), st.floats(0, 4), st.integers(0, 3))
weight_lists = st.lists(weight, min_size=1, max_size=12).filter(any)


def at_epoch(sampler, epoch):
    sampler.set_epoch(epoch)
    return sampler


@pytest.mark.parametrize("n", golden.SIZES)
def test_shuffle(n):
    for seed, epoch in golden.KEYS:
        positions = [*range(n)[:150], *range(n)[-20:]]
        expected = [twin.shuffle(n, seed, epoch, position) for position in positions]
        assert shardeck.Permutation(n, seed, epoch)[positions].tolist() == expected


@given(weight_lists, st.integers(1, 40), st.sampled_from([50, 10**12]), seeds, epochs)
def test_mixture(weights, cut, epoch_size, seed, epoch):
    sizes = [3 + 5**at for at in range(len(weights))]
    schedule = [(0, [*weights, 0]), (epoch * epoch_size + cut, [*weights[::-1], 1])]
    sampler = shardeck.MixtureSampler([*sizes, 9], schedule, epoch_size, seed=seed)
    expected = [twin.mixture([*sizes, 9], schedule, epoch_size, seed, epoch, p) for p in range(50)]
    assert at_epoch(sampler, epoch).indices(0, 50).tolist() == expected


@given(st.lists(st.integers(1, 9), min_size=3, max_size=3), seeds, epochs)
def test_nested_mixture(weights, seed, epoch):
    inner = shardeck.MixtureSampler([4, 7], [9, 1], 5, seed=1)
    blocks = shardeck.BlockShuffleSampler([3, 0, 4, 2], open_blocks=2, seed=2)
    own = {
        0: (5, lambda lap, at: twin.mixture([4, 7], [(0, [9, 1])], 5, 1, lap, at)),
        2: (9, lambda lap, at: twin.blocks([3, 0, 4, 2], 2, 1, 2, lap)[at]),
    }
    sampler = shardeck.MixtureSampler([inner, 6, blocks], weights, 30, seed=seed)
    expected = [
        twin.mixture([11, 6, 9], [(0, weights)], 30, seed, epoch, p, own) for p in range(30)
    ]
    assert list(at_epoch(sampler, epoch)) == expected


@given(st.integers(1, 40), st.integers(1, 5), st.none() | st.integers(1, 200), seeds, epochs)
def test_repeated(n, repeats, cut, seed, epoch):
    epoch_size = cut and min(cut, n * repeats)
    inner = shardeck.DistributedSampler(n, seed=seed)
    sampler = shardeck.RepeatedSampler(inner, repeats, epoch_size=epoch_size)
    order = [twin.shuffle(n, seed, epoch, position) for position in range(n)]
    assert list(at_epoch(sampler, epoch)) == twin.repeated(order, repeats, epoch_size)


@given(weight_lists, seeds, epochs)
def test_weighted(weights, seed, epoch):
    sampler = shardeck.WeightedSampler(weights, 300, seed=seed)
    assert list(at_epoch(sampler, epoch)) == list(
        twin.alias_draws(weights, seed, epoch, range(300))
    )
    sampler = shardeck.WeightedSampler(weights, np.count_nonzero(weights), False, seed=seed)
    assert list(at_epoch(sampler, epoch)) == twin.race(weights, seed, epoch)


@given(
    st.lists(st.integers(0, 12), max_size=15), st.integers(1, 5), st.integers(1, 9), seeds, epochs
)
def test_blocks(sizes, open_blocks, lanes, seed, epoch):
    sampler = shardeck.BlockShuffleSampler(sizes, open_blocks=open_blocks, lanes=lanes, seed=seed)
    assert list(at_epoch(sampler, epoch)) == twin.blocks(sizes, open_blocks, lanes, seed, epoch)


@pytest.mark.parametrize("cost", ["padded", "sum"])
@pytest.mark.parametrize(
    ("size", "longest", "budget"), [(35_000, 300, 900), (50, 9000, 20_000), (40_000, 499, 18_000)]
)
def test_token_batches(cost, size, longest, budget):
    lengths = np.random.default_rng(0).integers(0, longest, size).tolist()
    sampler = at_epoch(shardeck.DistributedSampler(size, seed=3), 2)
    expected = list(twin.token_batches(sampler.indices().tolist(), lengths, budget, cost, 3, 2))
    assert list(shardeck.TokenBatchSampler(sampler, lengths, budget, cost=cost)) == expected
