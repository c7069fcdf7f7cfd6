from itertools import islice

import numpy as np
import pytest
import torch
from support.streams import flatten, real_batches
from torch.utils.data import BatchSampler, ChainDataset, RandomSampler, SequentialSampler

from shardeck import (
    DataLoader,
    DistributedBatchSampler,
    DistributedSampler,
    Permutation,
    WeightedSampler,
    gather,
)


def batch_samplers(n, replicas, size, pad=True, **options):
    samplers = [DistributedSampler(n, replicas, r, shuffle=False, pad=pad) for r in range(replicas)]
    return [DistributedBatchSampler(sampler, size, **options) for sampler in samplers]


@pytest.mark.parametrize(
    ("options", "last_step"),
    [
        ({}, [[[12, 13]], [[14, 15]], [[0, 1]]]),
        ({"full_batches": True}, [[[12, 13, 14, 15]], [[0, 1, 2, 3]], [[4, 5, 6, 7]]]),
        ({"drop_last": True}, [[], [], []]),
        ({"pad": False}, [[[12, 13]], [[14, 15]], []]),
    ],
)
def test_the_last_step(options, last_step):
    for rank, batches in enumerate(batch_samplers(16, 3, 4, **options)):
        assert list(batches) == [list(range(4 * rank, 4 * rank + 4)), *last_step[rank]]
        assert batches.state_dict()["position"] == 16


def test_random_access_in_a_huge_epoch():
    batches = DistributedBatchSampler(DistributedSampler(10**12, 1024, 5), 32)
    start = (10**7 * 1024 + 5) * 32
    assert batches[10**7] == Permutation(10**12)[start : start + 32].tolist()
    assert batches.locate(batches[10**7][3]) == [(10**7, 5)]
    assert batches[-1] == batches[len(batches) - 1]
    for call, argument in (
        (batches.__getitem__, len(batches)),
        (batches.seek, len(batches) + 1),
        (batches.seek, -1),
        (batches.locate, 10**12),
    ):
        with pytest.raises(IndexError, match=str(argument)):
            call(argument)


def test_each_pass_is_the_next_epoch():
    loader = DataLoader(range(10), 3, shuffle=True, seed=4)
    assert flatten(real_batches(loader)) == list(Permutation(10, 4, 0))
    list(islice(loader, len(loader)))  # the last batch is enough, without StopIteration
    assert flatten(real_batches(loader)) == list(Permutation(10, 4, 2))
    loader.set_epoch(0)
    assert flatten(real_batches(loader)) == list(Permutation(10, 4, 0))


def test_a_peek_in_mid_pass_does_not_disturb_the_count():
    loader = DataLoader(range(40), 4)
    for source, step_size in ((loader, 4), (DistributedSampler(40), 1)):
        running = iter(source)
        list(islice(running, 3))
        next(iter(source))
        assert source.state_dict()["position"] == 3 * step_size
        next(running)
        assert source.state_dict()["position"] == 4 * step_size


def test_a_peek_that_is_kept_does_not_speak_for_a_later_pass():
    loader = DataLoader(range(40), 4)
    kept = iter(loader)
    next(kept)
    list(islice(loader, 3))
    assert loader.state_dict()["position"] == 12


def test_gather_uses_the_whole_pass_despite_later_looks():
    loader = DataLoader(range(10), 3, shuffle=True)
    rows = torch.cat(list(loader))
    next(iter(loader))
    list(loader.sampler)
    assert gather(rows, loader).tolist() == list(range(10))


@pytest.mark.parametrize("size", [127, 128, 150_000])
def test_gather_takes_a_samples_named_rows_as_its_first_draws(size):
    sampler = WeightedSampler([20, 1, 1], size)
    draws = list(sampler)
    named = np.random.default_rng(0).permutation(draws)[5:]
    rows_of = {sample: iter(np.flatnonzero(named == sample).tolist()) for sample in range(3)}
    expected = [row for sample in draws for row in islice(rows_of[sample], 1)]
    _, rows = gather(torch.arange(size - 5), sampler, indices=named, with_indices=True)
    assert rows.tolist() == expected


def test_two_loaders_may_not_take_turns_on_one_shuffle():
    def two(**options):
        sampler = DistributedSampler(8, **options)
        return (DataLoader(range(8), 4, sampler=sampler, collate_fn=list) for _ in range(2))

    first, second = two()
    assert [flatten(first), flatten(second)] == [list(Permutation(8, 0, e)) for e in (0, 1)]
    with pytest.raises(ValueError, match="give each its own"):
        list(first)
    first.set_epoch(5)
    assert flatten(first) == list(Permutation(8, 0, 5))
    first, second = two(shuffle=False)
    assert [flatten(each) for each in (first, second, first)] == [list(range(8))] * 3


def test_what_would_be_ignored_is_refused():
    class Reversed(DistributedSampler):
        def __iter__(self):
            return reversed(list(super().__iter__()))

    with pytest.raises(TypeError, match="Reversed overrides __iter__"):
        DataLoader(range(8), sampler=Reversed(8))
    for name in ("shuffle", "seed", "rank"):
        with pytest.raises(ValueError, match=f"setting {name}"):
            setattr(DataLoader(range(8)), name, 1)
    with pytest.raises(TypeError, match=r"pad .*None"):
        DistributedSampler(8, pad=None)


def test_batch_num_real_may_be_zero():
    counts = []
    for batches in batch_samplers(16, 3, 4):
        loader = DataLoader(range(16), batch_sampler=batches)
        counts.append([loader.batch_num_real for _ in loader])
    assert counts == [[4, 2], [4, 2], [4, 0]]


@pytest.mark.slow
@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("context", ["fork", "spawn", "forkserver"])
def test_workers_do_not_run_the_state_ahead(context, persistent):
    loader = DataLoader(
        range(40),
        4,
        shuffle=True,
        num_workers=2,
        multiprocessing_context=context,
        persistent_workers=persistent,
    )
    running = iter(loader)
    next(running)
    state = loader.state_dict()
    assert state["position"] == 4
    assert running.state_dict() == state
    running.load_state_dict(state | {"position": 12})
    assert torch.cat(list(running)).tolist() == Permutation(40)[12:].tolist()
    if persistent:
        assert flatten(real_batches(loader)) == list(Permutation(40, 0, 1))


@pytest.mark.slow
def test_a_pass_whose_workers_were_taken_says_so():
    loader = DataLoader(range(40), 4, num_workers=1, persistent_workers=True)
    old = iter(loader)
    next(old)
    next(iter(loader))
    with pytest.raises(RuntimeError, match="newer pass"):
        next(old)


def fail_on_five(rows):
    if 5 in rows:
        raise OSError("unreadable")
    return rows


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_a_loop_may_carry_on_past_a_bad_batch(workers):
    loader = DataLoader(range(16), 4, collate_fn=fail_on_five, num_workers=workers)
    running = iter(loader)
    next(running)
    with pytest.raises(OSError, match="unreadable"):
        next(running)
    assert loader.state_dict()["position"] == 4
    loader.skip()
    assert next(running) == [8, 9, 10, 11]
    assert loader.state_dict()["position"] == 12
    assert list(running) == [[12, 13, 14, 15]]


def test_attributes_are_true_and_rebuild_it():
    sampler = DistributedSampler(20, 2, 1, seed=3, drop_last=True)
    loader = DataLoader(range(20), 4, sampler=sampler)
    assert (loader.sampler, loader.batch_size, loader.drop_last) == (sampler, 4, True)
    names = [name for name in DataLoader.__init__.__annotations__ if name != "return"]
    rebuilt = DataLoader(**{name: getattr(loader, name) for name in names})
    assert (rebuilt.seed, rebuilt.num_replicas, rebuilt.rank) == (3, 2, 1)
    assert real_batches(rebuilt) == [Permutation(20, 3)[a : a + 4].tolist() for a in (4, 12)]


def test_a_sequential_sampler_is_sharded():
    data = range(8)
    for given in (
        {"sampler": SequentialSampler(data), "batch_size": 2},
        {"batch_sampler": DistributedBatchSampler(SequentialSampler(data), 2)},
    ):
        assert real_batches(DataLoader(data, **given, num_replicas=2, rank=1)) == [[2, 3], [6, 7]]


@pytest.mark.parametrize(
    ("arguments", "error", "named"),
    [
        ({"dataset": ChainDataset([])}, TypeError, "IterableDataset"),
        ({"dataset": 8}, TypeError, "indexing, got 8"),
        ({"in_order": False}, ValueError, "in_order"),
        ({"in_order": "no"}, TypeError, "in_order .*'no'"),
        ({"batch_size": None}, ValueError, "batch_size=None"),
        ({"batch_size": 0}, ValueError, "batch_size .*0"),
        ({"sampler": RandomSampler(range(8))}, TypeError, "RandomSampler"),
        ({"batch_sampler": BatchSampler(range(8), 2, False)}, TypeError, "BatchSampler"),
        ({"sampler": DistributedSampler(8), "shuffle": True}, ValueError, "shuffle"),
        ({"sampler": DistributedSampler(8, seed=1), "seed": 2}, ValueError, "seed=2 .*seed=1"),
        ({"sampler": DistributedSampler(8, 2, 0), "num_replicas": 4}, ValueError, "num_replicas=4"),
        ({"sampler": DistributedSampler(9)}, ValueError, "9 samples.* 8"),
        ({"sampler": DistributedSampler(8, pad=False), "drop_last": True}, ValueError, "pad=False"),
        (
            {"batch_sampler": batch_samplers(8, 1, 2)[0], "batch_size": 3},
            ValueError,
            "batch_size=3",
        ),
    ],
)
def test_bad_arguments_are_named(arguments, error, named):
    with pytest.raises(error, match=named):
        DataLoader(**{"dataset": range(8)} | arguments)


def test_a_sampler_smaller_than_its_dataset_is_refused():
    with pytest.raises(ValueError, match=r"covers 4 samples.*has 8.*Subset\(dataset, range\(4\)\)"):
        DataLoader(range(8), sampler=DistributedSampler(4))
    part = torch.utils.data.Subset(range(8), range(4))
    assert sorted(map(int, DataLoader(part, sampler=DistributedSampler(4)))) == [0, 1, 2, 3]


def test_padding_cannot_be_both_off_and_full():
    with pytest.raises(ValueError, match=r"pad=False.*full_batches"):
        batch_samplers(8, 1, 2, pad=False, full_batches=True)
