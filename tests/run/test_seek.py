"""Moving a scheduled run by a framework's counter."""

from itertools import islice

import pytest
import torch.utils.data

import shardeck

RAMP = [(0, 4), (3, 8)]
STARTS = [0, 4, 8, 12, 20, 28, 36]


def run(replicas=1, rank=0, **options):
    sampler = shardeck.DistributedSampler(10, num_replicas=replicas, rank=rank)
    batches = shardeck.ScheduledBatchSampler(sampler, 2, RAMP, num_updates=6)
    return shardeck.DataLoader(range(10), batch_sampler=batches, **options)


def rest_of(loader):
    return [(loader.update, batch.tolist()) for batch in loader]


@pytest.mark.parametrize(("replicas", "rank"), [(1, 0), (2, 1)])
@pytest.mark.parametrize(("update", "samples"), list(enumerate(STARTS)))
def test_a_seek_gives_the_rest_of_the_unbroken_run(update, samples, replicas, rank):
    expected = [step for step in rest_of(run(replicas, rank)) if step[0] >= update]
    for counter in ({"update": update}, {"samples": samples}):
        loader = run(replicas, rank)
        loader.seek(**counter)
        assert loader.state_dict()["position"] == samples
        assert rest_of(loader) == expected

        batches = run(replicas, rank).batch_sampler
        batches.seek(**counter)
        stock = torch.utils.data.DataLoader(range(10), batch_sampler=batches)
        assert [batch.tolist() for batch in stock] == [batch for _, batch in expected]


@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_running_loop_follows_and_a_finished_run_starts_again(num_workers):
    whole, loader = rest_of(run()), run(num_workers=num_workers)
    batches = iter(loader)
    list(islice(batches, 3))
    loader.seek(update=4)
    assert [batch.tolist() for batch in batches] == [batch for at, batch in whole if at >= 4]
    loader.seek(update=0)
    assert rest_of(loader) == whole


def test_counters_include_skipped_updates():
    loader = run()
    loader.skip([1, 3])
    loader.seek(samples=12)
    assert rest_of(loader) == [step for step in rest_of(run()) if step[0] >= 4]


def test_samples_count_by_the_schedule_that_a_loaded_run_followed():
    saved = run()
    saved.seek(update=4)
    batches = shardeck.ScheduledBatchSampler(shardeck.DistributedSampler(10), 2, 16, num_updates=6)
    loader = shardeck.DataLoader(range(10), batch_sampler=batches)
    loader.load_state_dict(saved.state_dict())
    loader.seek(samples=20 + 16)
    assert {update for update, _ in rest_of(loader)} == {5}


@pytest.mark.parametrize(
    ("counter", "error", "message"),
    [
        ({}, TypeError, "pass one of update and samples"),
        ({"update": 1, "samples": 4}, TypeError, "got update=1 and samples=4"),
        ({"update": 7}, ValueError, "update must be between 0 and 6, got 7"),
        ({"update": -1}, ValueError, "update must be between 0 and 6, got -1"),
        ({"update": 1.0}, TypeError, "update must be an integer, got 1.0"),
        ({"samples": 44}, ValueError, "samples must be between 0 and 36, got 44"),
        ({"samples": 16}, ValueError, "samples=16 lies inside update 3, which runs from 12 to 20"),
    ],
)
def test_a_refused_seek_moves_nothing(counter, error, message):
    loader = run()
    loader.seek(update=2)
    with pytest.raises(error, match=message):
        loader.seek(**counter)
    assert loader.state_dict()["position"] == 8


def test_steps_and_updates_are_not_mixed_up():
    loader = run()
    loader.batch_sampler.seek(4)
    assert loader.state_dict()["position"] == 8
    with pytest.raises(TypeError, match="only one of step, update and samples"):
        loader.batch_sampler.seek(4, update=2)
    with pytest.raises(TypeError, match="needs a ScheduledBatchSampler"):
        shardeck.DataLoader(range(10)).seek(update=1)
