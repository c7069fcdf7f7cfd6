import copy
import itertools
import tracemalloc

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support.streams import flatten
from torch.utils.data import DistributedSampler as TorchSampler

from shardeck import DistributedSampler, Permutation


def dealt(make, n, replicas, **options):
    samplers = [make(range(n), replicas, rank, **options) for rank in range(replicas)]
    return samplers, flatten(zip(*samplers, strict=True))


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("shuffle", [False, True])
def test_against_torch(shuffle, drop_last):
    for n, replicas in itertools.product(range(41), range(1, 10)):
        if drop_last and 0 < n < replicas:  # which is refused
            continue
        (ours, stream), (theirs, their_stream) = (
            dealt(make, n, replicas, shuffle=shuffle, drop_last=drop_last)
            for make in (DistributedSampler, TorchSampler)
        )
        for a, b in zip(ours, theirs, strict=True):
            assert len(a) == len(b)
            assert {name: getattr(a, name) for name in vars(b)} == vars(b)
        # Equal up to a renaming of the samples: the same coverage, and repeats in the same places.
        assert list(map(stream.index, stream)) == list(map(their_stream.index, their_stream))
        assert set(stream) <= set(range(n))
        assert shuffle or stream == their_stream


def test_more_ranks_than_samples():
    samplers, stream = dealt(DistributedSampler, 3, 7)
    assert stream == (list(Permutation(3)) * 3)[:7]
    assert [sampler.num_real for sampler in samplers] == [1, 1, 1, 0, 0, 0, 0]
    with pytest.raises(ValueError, match=r"empty.*3 samples.*7 ranks.*leave out drop_last"):
        list(DistributedSampler(3, 7, 0, drop_last=True))
    assert len(list(DistributedSampler(7, 7, 0, drop_last=True))) == 1


def test_without_padding_each_sample_comes_once():
    samplers = [DistributedSampler(10, 4, rank, pad=False) for rank in range(4)]
    assert [len(sampler) for sampler in samplers] == [3, 3, 2, 2]
    assert sorted(flatten(samplers)) == list(range(10))
    assert samplers[0].total_size == 10


def test_a_long_pass_is_the_permutation_strided():
    sampler = DistributedSampler(300_001, 3, 1, seed=-5)
    sampler.set_epoch(np.int32(4))
    order = Permutation(300_001, -5, 4)
    expected = [*order[1::3].tolist(), order[0]]
    assert list(sampler) == sampler.indices().tolist() == expected
    assert sampler.indices(-3, 10**30).tolist() == expected[-3:]
    assert sampler.indices(7, 2).tolist() == []


def test_a_huge_epoch_needs_little_memory():
    tracemalloc.start()
    assert sum(1 for _ in itertools.islice(DistributedSampler(10**12, 8, 7), 300_000)) == 300_000
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * 2**20
    with pytest.raises(MemoryError):
        DistributedSampler(2**63 - 1).indices()


def test_a_repeat_that_is_asked_for_or_unshuffled_is_silent():
    sampler, plain = DistributedSampler(10), DistributedSampler(10, shuffle=False)
    first = list(sampler)
    sampler.set_epoch(0)
    assert list(sampler) == first
    assert list(plain) == list(plain)


def test_a_pass_takes_its_epoch_at_the_first_next():
    sampler = DistributedSampler(1000)
    early = iter(sampler)
    sampler.set_epoch(3)
    first = next(early)
    sampler.set_epoch(4)
    assert [first, *early] == list(Permutation(1000, 0, 3))
    assert sampler.epoch == 4


def test_torchs_attributes_can_be_assigned():
    sampler = DistributedSampler(20, shuffle=False)
    list(sampler)
    sampler.seed, sampler.epoch, sampler.shuffle = 7, 2, True
    assert list(sampler) == list(Permutation(20, 7, 2))
    twin = copy.copy(sampler)
    twin.set_epoch(9)
    assert sampler.epoch == 2


@pytest.mark.parametrize(
    ("arguments", "error", "named"),
    [
        ({"num_replicas": 2, "rank": 2}, ValueError, r"Invalid rank 2, .*\[0, 1\]"),
        ({"num_replicas": 2, "rank": -1}, ValueError, "Invalid rank -1"),
        ({"num_replicas": 0, "rank": 0}, ValueError, "num_replicas .*0"),
        ({"num_replicas": 2.0, "rank": 0}, TypeError, "num_replicas .*2.0"),
        ({"seed": 1.5}, TypeError, "seed .*1.5"),
        ({"seed": torch.tensor(True)}, TypeError, "seed"),
        ({"shuffle": "no"}, TypeError, "shuffle .*'no'"),
        ({"dataset": 2**63}, ValueError, f"dataset .*{2**63}"),
        ({"dataset": range(2**63)}, ValueError, "dataset .*2..63"),
        ({"dataset": -1}, ValueError, "dataset .*-1"),
        ({"dataset": 1e6}, TypeError, "dataset .*1000000.0"),
        ({"dataset": iter([1])}, TypeError, "dataset must have a length"),
        ({"dataset": "train.bin"}, TypeError, "train.bin"),
        ({"pad": False, "drop_last": True}, ValueError, "pad=False.*drop_last"),
        ({"group": "dp"}, TypeError, "group .*'dp'"),
        ({"group": object(), "rank": 0}, ValueError, "not both"),
    ],
)
def test_bad_arguments_are_named(arguments, error, named):
    with pytest.raises(error, match=named):
        DistributedSampler(**{"dataset": 10} | arguments)


def test_a_bad_epoch_changes_nothing():
    sampler = DistributedSampler(10)
    sampler.set_epoch(2)
    with pytest.raises(ValueError, match=r"epoch .*-1"):
        sampler.set_epoch(-1)
    assert sampler.epoch == 2


def test_numpy_and_torch_integers_are_accepted():
    sampler = DistributedSampler(np.int64(10), torch.tensor(2), np.uint8(1), seed=torch.tensor(3))
    assert list(sampler) == list(DistributedSampler(10, 2, 1, seed=3))
    assert len(DistributedSampler(torch.tensor([7]))) == 1


def test_a_changed_dataset_is_refused():
    data = [0] * 10
    sampler = DistributedSampler(data)
    data.append(0)
    for use in (len, list, DistributedSampler.indices):
        with pytest.raises(ValueError, match="changed from 10 to 11"):
            use(sampler)


def test_an_unknown_topology_is_refused(monkeypatch):
    with pytest.raises(ValueError, match=r"num_replicas=2 .*pass rank"):
        len(DistributedSampler(10, num_replicas=2))
    monkeypatch.setenv("WORLD_SIZE", "4")
    sampler = DistributedSampler(10)
    with pytest.raises(RuntimeError, match="WORLD_SIZE is 4"):
        len(sampler)
    assert not dist.is_initialized()
    assert len(DistributedSampler(10, num_replicas=1)) == 10
