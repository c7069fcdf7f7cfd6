from itertools import islice

import pytest
import torch.utils.data
from support.golden import pin
from support.streams import ALONE

from shardeck import (
    BlockShuffleSampler,
    DataLoader,
    DistributedSampler,
    MixtureSampler,
    Permutation,
    RepeatedSampler,
)


def on_ranks(replicas, size=24, **rest):
    return [
        RepeatedSampler(DistributedSampler(size, replicas, rank, **rest), 3)
        for rank in range(replicas)
    ]


def test_golden_values():
    sampler = RepeatedSampler(DistributedSampler(10**12, seed=5), 3, epoch_size=10**12)
    sampler.set_epoch(2)
    assert pin(sampler.indices(0, 10_000).tolist()) == (
        "[652044916539, 652044916539, 652044916539, 413682450601] 835b1c0d0ee0657c"
    )


@pytest.mark.parametrize("replicas", [3, 4, 8])
def test_a_bare_sampler_puts_the_copies_on_different_ranks(replicas):
    shares = [list(sampler) for sampler in on_ranks(replicas)]
    assert [sum(index in share for share in shares) for index in range(24)] == [3] * 24


def test_our_loader_puts_the_copies_side_by_side():
    order = Permutation(24)[:4].tolist()
    for rank, sampler in enumerate(on_ranks(2)):
        first, second = order[2 * rank :][:2]
        assert (
            next(iter(DataLoader(range(24), 6, sampler=sampler))).tolist()
            == [first] * 3 + [second] * 3
        )


@pytest.mark.parametrize(
    ("repeats", "bare", "under_our_loader"), [(None, 64, 64), (2, 128, 512), (3, 192, 512)]
)
def test_the_blocks_that_a_rank_reads_of_a_block_shuffle(repeats, bare, under_our_loader):
    for rank in range(8):
        sampler = BlockShuffleSampler([100] * 512, lanes=8, num_replicas=8, rank=rank)
        sampler = RepeatedSampler(sampler, repeats) if repeats else sampler
        assert len({index // 100 for index in sampler.indices().tolist()}) == bare
        loader = DataLoader(torch.arange(51_200) // 100, 32, sampler=sampler)
        assert len(torch.cat(list(loader)).unique()) == under_our_loader


def test_it_takes_the_inner_samplers_topology_flags_and_epoch():
    inner = DistributedSampler(range(10), 4, 3, seed=7, drop_last=True)
    inner.set_epoch(2)
    sampler = RepeatedSampler(inner, 3)
    assert (sampler.num_replicas, sampler.rank, sampler.seed, sampler.epoch) == (4, 3, 7, 2)
    assert (len(sampler), sampler.drop_last, sampler.dataset) == (7, True, range(10))
    sampler.seed = 8
    assert next(iter(sampler)) == Permutation(10, 8, 2)[1]
    assert inner.seed == 7
    assert not RepeatedSampler(DistributedSampler(10, shuffle=False), 2).shuffle
    assert list(RepeatedSampler(DistributedSampler(0), 2)) == []


def test_a_remix_waits_for_a_samples_last_copy():
    def repeated(weights):
        return RepeatedSampler(MixtureSampler([500, 500], weights, 100), 3)

    before, after = repeated([1, 1]), repeated([1, 9])
    head = list(islice(before, 31))
    after.load_state_dict(before.state_dict(), remix=True)
    assert head + list(after) == list(repeated([(0, [1, 1]), (11, [1, 9])]))


def test_a_limit_on_laps_counts_samples_and_not_copies():
    inner = MixtureSampler([10], [1], 20, max_laps=1)
    assert len(set(RepeatedSampler(inner, 3, epoch_size=30))) == 10
    with pytest.raises(ValueError, match="source 0 would pass its max_laps"):
        list(RepeatedSampler(inner, 3, epoch_size=31))


class Reversed(DistributedSampler):
    def __iter__(self):
        return reversed(self.indices().tolist())


@pytest.mark.parametrize(
    ("sampler", "repeats", "epoch_size", "named"),
    [
        (DistributedSampler(5), 0, None, "repeats .*0"),
        (DistributedSampler(5), 2.0, None, "repeats .*2.0"),
        (DistributedSampler(5), 3, 16, "epoch_size .*15, got 16"),
        (DistributedSampler(5), 3, 0, "epoch_size .*got 0"),
        (DistributedSampler(2**62), 2, None, "2 repeats .*2..63"),
        (range(5), 3, None, "must be a shardeck sampler"),
        (torch.utils.data.DistributedSampler(range(5), **ALONE), 3, None, "a shardeck sampler"),
        (Reversed(5), 3, None, "overrides __iter__"),
    ],
)
def test_bad_input_is_named(sampler, repeats, epoch_size, named):
    with pytest.raises((TypeError, ValueError), match=named):
        RepeatedSampler(sampler, repeats, epoch_size=epoch_size)
