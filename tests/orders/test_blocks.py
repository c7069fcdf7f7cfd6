import numpy as np
import pytest
from support.streams import flatten

from shardeck import BlockShuffleSampler, DataLoader, DistributedBatchSampler

SIZES = np.random.default_rng(0).integers(0, 400, 2000)
BLOCK_OF = np.repeat(np.arange(2000), SIZES)


def test_each_epoch_is_another_permutation():
    sampler = BlockShuffleSampler(SIZES, lanes=16)
    first = sampler.indices()
    sampler.set_epoch(1)
    assert np.array_equal(np.sort(first), np.arange(SIZES.sum()))
    assert np.array_equal(np.sort(sampler.indices()), np.sort(first))
    assert np.mean(first == sampler.indices()) < 0.01


@pytest.mark.parametrize("start", [0, 12_345])
@pytest.mark.parametrize("through_loader", [False, True])
def test_a_block_has_about_one_reader(through_loader, start):
    read = []
    for rank in range(8):
        sampler = BlockShuffleSampler(SIZES, lanes=16, num_replicas=8, rank=rank)
        sampler.load_state_dict(sampler.state_dict() | {"position": start})
        loader = DataLoader(range(SIZES.sum()), 64, sampler=sampler, collate_fn=list)
        read += set(BLOCK_OF[flatten(loader) if through_loader else list(sampler)])
    assert len(read) / len(set(read)) <= 1.05


def test_a_lane_keeps_about_open_blocks_open():
    blocks = BLOCK_OF[BlockShuffleSampler(SIZES, open_blocks=8, lanes=16).indices()]
    for lane in (blocks[start::16] for start in range(16)):
        opened, closed = (
            np.unique(ordered, return_index=True)[1] for ordered in (lane, lane[::-1])
        )
        change = np.bincount(opened, minlength=len(lane) + 1) - np.bincount(
            len(lane) - closed, minlength=len(lane) + 1
        )
        assert np.cumsum(change).max() == 8
        assert np.cumsum(change).mean() > 7


def test_a_million_huge_blocks():
    batches = DistributedBatchSampler(BlockShuffleSampler(np.full(10**6, 10**9), lanes=64), 8)
    assert batches.locate(batches[10**13][2]) == [(10**13, 0)]


def test_no_samples_at_all():
    assert list(BlockShuffleSampler([])) == list(BlockShuffleSampler([0, 0], lanes=3)) == []


@pytest.mark.parametrize(
    ("sizes", "options", "named"),
    [
        ([3, -1], {}, r"block_sizes\[1\].*-1"),
        ([3, 1.5], {}, r"block_sizes\[1\].*1.5"),
        ([2**62, 1, 2**62], {}, r"block_sizes\[2\].*2..63"),
        ([1, 2**70], {}, r"block_sizes\[1\]"),
        ([3], {"lanes": 0}, "lanes .*0"),
        ([3], {"open_blocks": 0}, "open_blocks .*0"),
    ],
)
def test_bad_input_is_named(sizes, options, named):
    with pytest.raises((ValueError, TypeError), match=named):
        BlockShuffleSampler(sizes, **options)
