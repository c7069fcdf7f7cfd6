import copy
import io
import json
from itertools import islice

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.streams import LENGTHS, SAMPLERS, SIZE, flatten, global_order, real_batches
from torchdata.stateful_dataloader import StatefulDataLoader

from shardeck import (
    DataLoader,
    DistributedBatchSampler,
    DistributedSampler,
    Permutation,
    TokenBatchSampler,
)


def state_at(epoch, position, n=12):
    return DistributedSampler(n).state_dict() | {"epoch": epoch, "position": position}


def order(epoch, start=0, n=12):
    return Permutation(n, 0, epoch)[start:].tolist()


SOURCES = {
    "sampler": (lambda: DistributedSampler(12), list),
    "batches": (lambda: DistributedBatchSampler(DistributedSampler(12), 5), flatten),
    "loader": (lambda: DataLoader(range(12), 5, shuffle=True, collate_fn=list), flatten),
}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("load_first", [False, True])
@pytest.mark.parametrize(
    ("position", "epoch", "expected"),
    [
        (4, None, order(2, 4)),
        (12, None, order(3)),
        (4, 2, order(2, 4)),
        (12, 2, []),
        (4, 5, order(5)),
        (12, 3, order(3)),
        (4, 1, ValueError),
        (0, 1, ValueError),
    ],
)
def test_loading_and_set_epoch_commute(source, load_first, position, epoch, expected):
    make, read = SOURCES[source]
    stream = make()
    calls = [
        lambda: stream.load_state_dict(state_at(2, position)),
        lambda: epoch and stream.set_epoch(epoch),
    ]
    for call in calls if load_first else calls[::-1]:
        call()
    if expected is ValueError:
        with pytest.raises(ValueError, match=r"set_epoch\(1\).*epoch 2"):
            read(stream)
        assert stream.state_dict() == state_at(2, position)
    else:
        assert (len(stream), bool(stream.remaining)) == (len(make()), bool(expected))
        assert read(stream) == expected


@pytest.mark.parametrize("source", SOURCES)
def test_a_loaded_position_survives_a_peek(source):
    make, read = SOURCES[source]
    stream = make()
    stream.load_state_dict(state_at(1, 2))
    next(iter(stream))
    assert read(stream) == order(1, 2)
    assert stream.state_dict() == state_at(1, 12)
    stream.set_epoch(1)
    assert read(stream) == order(1)


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("position", [11, 12])
def test_set_epoch_returns_to_a_position_that_a_peek_went_past(source, position):
    make, read = SOURCES[source]
    stream = make()
    stream.load_state_dict(state_at(1, position))
    next(iter(stream))
    stream.set_epoch(0)
    with pytest.raises(ValueError, match="would repeat data"):
        read(stream)
    stream.set_epoch(1)
    assert read(stream) == order(1, position)


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize(("position", "expected"), [(6, order(1, 6)), (12, order(2))])
def test_a_position_near_or_at_the_end_survives_a_peek(source, position, expected):
    make, read = SOURCES[source]
    stream = make()
    stream.load_state_dict(state_at(1, position))
    next(iter(stream))
    assert read(stream) == expected


def test_a_peek_at_the_last_batch_does_not_end_the_epoch():
    loader = DataLoader(range(12), 5, shuffle=True, collate_fn=list)
    loader.load_state_dict(state_at(1, 11))
    assert next(iter(loader)) == order(1, 11)
    assert [flatten(loader) for _ in range(2)] == [order(1, 11), order(2)]


def test_a_loop_that_stops_at_its_count_goes_on_with_the_next_epoch():
    loader = DataLoader(range(12), 5, shuffle=True, collate_fn=list)
    loader.load_state_dict(state_at(1, 11))
    assert [flatten(islice(loader, steps)) for steps in (1, 3)] == [order(1, 11), order(2)]


def test_reading_a_loaders_sampler_does_not_move_the_loader():
    loader = DataLoader(range(12), 4, shuffle=True)
    loader.load_state_dict(state_at(1, 4))
    assert list(loader.sampler) == order(1, 4)
    assert (loader.state_dict(), loader.remaining) == (state_at(1, 4), 2)
    assert flatten(real_batches(loader)) == order(1, 4)
    loader.set_epoch(2)
    assert flatten(iter(loader.batch_sampler)) == order(2)
    assert flatten(real_batches(loader)) == order(2)
    assert loader.sampler.state_dict() == state_at(2, 12)


def test_a_copy_does_not_follow_a_running_pass():
    sampler = DistributedSampler(12)
    running = iter(sampler)
    next(running)
    twins = [copy.copy(sampler), copy.deepcopy(sampler)]
    next(running)
    assert [twin.state_dict() for twin in twins] == [state_at(0, 1)] * 2


def test_a_sought_position_is_not_lost_to_a_new_seed():
    batches = DistributedBatchSampler(DistributedSampler(12), 4)
    batches.seek(1)
    with pytest.raises(ValueError, match="position 4 belongs to the old order"):
        batches.sampler.seed = 1
    assert flatten(iter(batches)) == order(0, 4)


def test_uneven_shares_agree_on_what_was_consumed():
    for rank in range(2):
        sampler = DistributedSampler(9, 2, rank, pad=False)
        list(sampler)
        assert sampler.state_dict(consumed_samples=4)["position"] == 8


def test_an_earlier_state_rolls_back():
    loader = DataLoader(range(12), 4, shuffle=True)
    loader.set_epoch(5)
    list(loader)
    loader.load_state_dict(state_at(1, 4))
    assert flatten(real_batches(loader)) == order(1, 4)


def test_the_loader_ignores_a_wrapper_that_counts_from_zero():
    loader = DataLoader(range(12), 4, shuffle=True)
    loader.load_state_dict(state_at(1, 4))
    for count, expected in enumerate([order(1, 4), order(2), order(3)]):
        loader.sampler.set_epoch(count)
        assert flatten(real_batches(loader)) == expected
        assert loader.epoch == count + 1


def test_one_step_on_one_rank_continues_on_two():
    loader = DataLoader(range(16), 4)
    next(iter(loader))
    shares = []
    for rank in range(2):
        resumed = DataLoader(range(16), 4, num_replicas=2, rank=rank)
        resumed.load_state_dict(loader.state_dict())
        shares.append(real_batches(resumed))
    assert shares == [[[4, 5, 6, 7], [12, 13]], [[8, 9, 10, 11], [14, 15]]]


def test_a_second_resume_in_one_epoch_is_exact():
    state, seen = state_at(0, 0, 50), []
    for size, steps in ((4, 2), (7, 3), (5, None)):
        loader = DataLoader(range(50), size, shuffle=True, collate_fn=list)
        loader.load_state_dict(state)
        seen += flatten(islice(loader, steps))
        state = loader.state_dict()
    assert seen == order(0, n=50)


@pytest.mark.slow
def test_a_bare_sampler_takes_what_was_consumed():
    sampler = DistributedSampler(100, 2, 0)
    next(iter(torch.utils.data.DataLoader(range(100), 4, sampler=sampler, num_workers=2)))
    assert sampler.state_dict()["position"] == 8
    assert sampler.state_dict(consumed_samples=4)["position"] == 8
    with pytest.raises(ValueError, match=r"consumed_samples .*21"):
        sampler.state_dict(consumed_samples=21)
    sampler.set_epoch(1)
    with pytest.raises(ValueError, match="no pass"):
        sampler.state_dict(consumed_samples=4)


def test_a_batch_sampler_takes_whole_batches():
    batches = DistributedBatchSampler(DistributedSampler(21, 2, 0), 4)
    list(batches)
    assert [batches.state_dict(consumed_samples=k)["position"] for k in (0, 8, 11)] == [0, 16, 21]
    with pytest.raises(ValueError, match="whole batches of 4, got 6"):
        batches.state_dict(consumed_samples=6)


def test_an_iterator_has_its_own_state_and_seeks():
    sampler = DistributedSampler(1000)
    running = iter(sampler)
    list(islice(running, 300))
    assert running.state_dict() == state_at(0, 300, 1000)
    running.load_state_dict(state_at(0, 100, 1000))
    assert list(running) == order(0, 100, 1000)
    with pytest.raises(RuntimeError, match="ended"):
        running.load_state_dict(state_at(0, 100, 1000))


def through_json(source, fresh, folder):
    fresh.load_state_dict(json.loads(json.dumps(source.state_dict())))


def through_torch_save(source, fresh, folder):
    torch.save(source.state_dict(), buffer := io.BytesIO())
    fresh.load_state_dict(torch.load(io.BytesIO(buffer.getvalue()), weights_only=True))


def through_distributed_checkpoint(source, fresh, folder):
    dcp.save({"data": source}, checkpoint_id=folder)
    dcp.load({"data": fresh}, checkpoint_id=folder)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("tokens", [False, True])
@pytest.mark.parametrize(
    "carry", [through_json, through_torch_save, through_distributed_checkpoint]
)
def test_state_round_trips(carry, tokens, tmp_path):
    def make():
        sampler = SAMPLERS["mixture"]()
        batches = (
            TokenBatchSampler(sampler, LENGTHS, 60)
            if tokens
            else DistributedBatchSampler(sampler, 4)
        )
        return DataLoader(range(SIZE), batch_sampler=batches, collate_fn=list)

    source, fresh = make(), make()
    source.set_epoch(2)
    running = iter(source)
    next(running)
    carry(source, fresh, tmp_path)
    assert list(map(type, fresh.state_dict().values())) == [int, int, int, str]
    assert list(fresh) == list(running)


def stateful_loader(batched, workers, n=SIZE, **topology):
    sampler = DistributedSampler(n, **topology)
    given = (
        {"batch_sampler": DistributedBatchSampler(sampler, 4)}
        if batched
        else {"sampler": sampler, "batch_size": 4}
    )
    return sampler, StatefulDataLoader(range(n), **given, num_workers=workers, collate_fn=list)


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("epoch", [None, 1, 2])
@pytest.mark.parametrize("steps", [3, 14, None])
def test_torchdata_resumes_exactly(batched, workers, epoch, steps):
    sampler, loader = stateful_loader(batched, workers)
    sampler.set_epoch(1)
    seen = len(flatten(islice(loader, steps)))
    state = loader.state_dict()
    sampler, loader = stateful_loader(batched, workers)
    loader.load_state_dict(state)
    if epoch:
        sampler.set_epoch(epoch)
    moves_on = epoch == 2 or (epoch is None and seen == SIZE)
    assert flatten(loader) == (
        global_order("shuffle", 2) if moves_on else global_order("shuffle", 1)[seen:]
    )


@pytest.mark.parametrize("batched", [False, True])
def test_torchdata_seeks_and_follows_a_new_world_size(batched):
    sampler, loader = stateful_loader(batched, 0, 10**12, num_replicas=2, rank=0)
    sampler.load_state_dict(state_at(0, 10**12 - 248, 10**12))
    next(iter(loader))
    rest = []
    for rank in range(3):
        _, resumed = stateful_loader(batched, 0, 10**12, num_replicas=3, rank=rank)
        resumed.load_state_dict(loader.state_dict())
        rest += flatten(iter(resumed))
    assert sorted(rest) == sorted(order(0, 10**12 - 240, 10**12))
