"""What every sampler and batch sampler promises, whatever its order."""

import copy
import json
import pickle
from itertools import islice

import pytest
import torch
from support.streams import (
    ALONE,
    BATCHINGS,
    GROUPS,
    LENGTHS,
    SAMPLERS,
    SIZE,
    by_step,
    chunks,
    flatten,
    global_order,
    real_batches,
)

import shardeck

each_batching = pytest.mark.parametrize("batching", BATCHINGS)


@pytest.fixture(params=SAMPLERS)
def kind(request):
    return request.param


def on_ranks(kind, replicas, **rest):
    return [SAMPLERS[kind](num_replicas=replicas, rank=rank, **rest) for rank in range(replicas)]


def loaders(kind, replicas, batch_size):
    return [
        shardeck.DataLoader(range(SIZE), batch_size, sampler=s) for s in on_ranks(kind, replicas)
    ]


def test_it_is_a_torch_sampler_of_ints(kind):
    sampler = SAMPLERS[kind]()
    assert isinstance(sampler, torch.utils.data.DistributedSampler)
    assert {type(index) for index in sampler} == {int}
    assert (sampler.num_samples, sampler.total_size, sampler.rank) == (
        len(sampler),
        len(sampler),
        0,
    )


def test_seed_and_epoch_choose_the_order(kind):
    orders = [global_order(kind), global_order(kind, 1), global_order(kind, seed=1)]
    assert len(set(map(tuple, orders))) == (1 if kind == "sequence" else 3)


@pytest.mark.parametrize("replicas", [2, 3, 8])
def test_ranks_share_one_order(kind, replicas):
    order = global_order(kind)
    padded, whole = order + order[: -len(order) % replicas], len(order) // replicas * replicas
    for options, stream in (
        ({}, padded),
        ({"drop_last": True}, order[:whole]),
        ({"pad": False}, order),
    ):
        for rank, sampler in enumerate(on_ranks(kind, replicas, **options)):
            assert list(sampler) == stream[rank::replicas]
            assert sampler.num_real == len(stream[: len(order)][rank::replicas])


@pytest.mark.parametrize(("replicas", "batch_size"), [(1, 12), (2, 6), (3, 4), (12, 1)])
def test_global_batches_depend_only_on_their_size(kind, replicas, batch_size):
    shares = [real_batches(loader) for loader in loaders(kind, replicas, batch_size)]
    assert len(set(map(len, shares))) == 1
    assert by_step(shares) == chunks(global_order(kind), 12)


def test_it_resumes_on_another_world_size(kind):
    before = loaders(kind, 2, 4)
    for loader in before:
        loader.set_epoch(1)
        list(islice(loader, 2))
    assert before[0].state_dict() == before[1].state_dict()
    after = loaders(kind, 3, 5)
    for loader in after:
        loader.load_state_dict(json.loads(json.dumps(before[0].state_dict())))
    assert by_step(map(real_batches, after)) == chunks(global_order(kind, 1)[16:], 15)
    assert by_step(map(real_batches, after)) == chunks(global_order(kind, 2), 15)


@pytest.mark.parametrize("options", [{}, {"drop_last": True}, {"pad": False}])
@each_batching
def test_random_access_matches_iteration(kind, batching, options):
    ranks = [BATCHINGS[batching](sampler) for sampler in on_ranks(kind, 3, **options)]
    shares = [list(batches) for batches in ranks]
    for batches, share in zip(ranks, shares, strict=True):
        assert [batches[step] for step in range(len(batches))] == share
        batches.seek(2)
        assert (batches.remaining, list(batches)) == (len(share) - 2, share[2:])
    for index in range(SIZE):
        seen = [
            (step, rank)
            for rank, share in enumerate(shares)
            for step, batch in enumerate(share)
            if index in batch
        ]
        assert ranks[0].locate(index) == sorted(seen)


@each_batching
def test_batches_resume_where_the_loop_stopped(kind, batching):
    def loader():
        batches = BATCHINGS[batching](SAMPLERS[kind](num_replicas=3, rank=1))
        return shardeck.DataLoader(range(SIZE), batch_sampler=batches, collate_fn=list)

    whole, stopped, resumed = list(loader()), loader(), loader()
    head = list(islice(stopped, 2))
    resumed.load_state_dict(json.loads(json.dumps(stopped.state_dict())))
    assert resumed.remaining == len(whole) - 2
    assert head + list(resumed) == whole


def test_scheduled_batches_hold_the_epochs_end_to_end(kind):
    run = flatten(global_order(kind, epoch) for epoch in range(3))
    batches = BATCHINGS["scheduled"](SAMPLERS[kind](**ALONE))
    assert flatten(batches) == run[: 3 * 6 + 5 * 18]


def test_gather_gives_the_order_with_its_indices(kind):
    loader = shardeck.DataLoader(range(SIZE), 5, sampler=SAMPLERS[kind](**ALONE))
    indices, rows = shardeck.gather(torch.cat(list(loader)) * 2, loader, with_indices=True)
    assert indices.tolist() == (rows // 2).tolist() == global_order(kind)


def test_grouped_batches_hold_the_order_a_group_at_a_time(kind):
    batches = list(shardeck.GroupedBatchSampler(SAMPLERS[kind](), GROUPS, 4))
    assert sorted(flatten(batches)) == sorted(global_order(kind))
    assert all(len({GROUPS[index] for index in batch}) == 1 for batch in batches)


def test_token_batches_hold_the_order(kind):
    batches = shardeck.TokenBatchSampler(SAMPLERS[kind](), LENGTHS, 60)
    assert sorted(flatten(batches)) == sorted(global_order(kind))


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda sampler: pickle.loads(pickle.dumps(sampler))]
)
def test_it_can_be_copied_in_mid_pass(kind, clone):
    sampler = SAMPLERS[kind](num_replicas=2, rank=1)
    sampler.set_epoch(3)
    running = iter(sampler)
    head = [next(running), next(running)]
    twin = clone(sampler)
    assert twin.state_dict() == sampler.state_dict()
    assert list(twin) == head + list(running)


def test_state_of_another_order_is_refused(kind):
    sampler = SAMPLERS[kind]()
    for other in (other for other in SAMPLERS if other != kind):
        with pytest.raises(ValueError, match="another order"):
            sampler.load_state_dict(SAMPLERS[other]().state_dict())
    with pytest.raises(ValueError, match="seed is 1, but here it is 0"):
        SAMPLERS[kind](seed=0).load_state_dict(SAMPLERS[kind](seed=1).state_dict())


def test_a_sampler_with_no_seed_takes_the_saved_one(kind):
    sampler = SAMPLERS[kind]()
    for seed in (1, -7, 0):
        sampler.load_state_dict(SAMPLERS[kind](seed=seed).state_dict())
        assert (sampler.seed, list(sampler)) == (seed, global_order(kind, seed=seed))


def test_a_finished_pass_is_followed_by_the_next_epoch(kind):
    sampler = SAMPLERS[kind]()
    loader = torch.utils.data.DataLoader(range(SIZE), 4, sampler=sampler, collate_fn=list)
    assert [flatten(loader) for _ in range(3)] == [global_order(kind, e) for e in range(3)]
    sampler.set_epoch(1)
    assert [flatten(loader) for _ in range(2)] == [global_order(kind, e) for e in (1, 2)]
