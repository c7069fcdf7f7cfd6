"""Runs counted in optimizer updates, against the sampler's epochs laid end to end."""

import json
import pickle
from itertools import islice

import pytest
import torch
from support.streams import SAMPLERS, SIZE, flatten, global_order

from shardeck import (
    BatchSchedule,
    DataLoader,
    DistributedSampler,
    MixtureSampler,
    ScheduledBatchSampler,
)

RAMP = [(0, 12), (3, 24), (5, 36)]
SIZES = [12, 12, 12, 24, 24, 36, 36, 36]


def updates_of(kind="shuffle", sizes=SIZES):
    stream = iter(flatten(global_order(kind, epoch) for epoch in range(12)))
    return [list(islice(stream, size)) for size in sizes]


def loader_of(replicas=1, rank=0, batch_size=6, schedule=RAMP, updates=8, kind="shuffle", **rest):
    sampler = SAMPLERS[kind](num_replicas=replicas, rank=rank)
    batches = ScheduledBatchSampler(sampler, batch_size, schedule, updates)
    return DataLoader(rest.pop("data", range(SIZE)), batch_sampler=batches, collate_fn=list, **rest)


def read(loader, steps=None):
    """Each update's samples."""
    found = {}
    for batch in islice(loader, steps):
        found.setdefault(loader.update, []).extend(batch)
    return found


def joined(shares):
    return {update: sorted(flatten(share[update] for share in shares)) for update in shares[0]}


def test_a_schedule_places_updates():
    schedule = BatchSchedule([(0, 768), (2_000, 1_536), (3_000, 1_536)])
    assert [schedule.samples_before(u) for u in (0, 2_000, 2_001)] == [0, 1_536_000, 1_537_536]
    assert [schedule.update_at(n) for n in (767, 768, 1_537_535, 1_537_536)] == [0, 1, 2_000, 2_001]
    assert list(schedule) == [(0, 768), (2_000, 1_536)]
    assert pickle.loads(pickle.dumps(schedule)) == BatchSchedule(schedule) != BatchSchedule(768)


def test_the_values_are_pinned():
    batches = ScheduledBatchSampler(
        DistributedSampler(5, 2, 1, shuffle=False), 1, [(0, 2), (1, 4)], 3
    )
    assert list(batches) == [[1], [3], [0], [2], [4]]
    assert batches.state_dict() == {
        "version": 1,
        "epoch": 0,
        "position": 10,
        "order": '{"kind":"scheduled","schedule":[[0,2],[1,4]],"num_updates":3,"skips":[],'
        '"samples":{"kind":"shuffle","size":5,"shuffle":false,"seed":0}}',
    }


@pytest.mark.parametrize("kind", SAMPLERS)
@pytest.mark.parametrize(("replicas", "batch_size"), [(1, 6), (2, 3), (3, None), (4, 1)])
def test_an_update_is_the_same_for_any_job(kind, replicas, batch_size):
    expected = updates_of(kind)
    loaders = [loader_of(replicas, rank, batch_size, kind=kind) for rank in range(replicas)]
    assert joined(list(map(read, loaders))) == dict(enumerate(map(sorted, expected)))
    samplers = [loader.batch_sampler for loader in loaders]
    assert [samplers[-1].samples_of(update) for update in range(8)] == expected
    shares = [[batches[step] for step in range(len(batches))] for batches in samplers]
    for index in range(0, SIZE, 7):
        seen = [(s, r) for r, share in enumerate(shares) for s, b in enumerate(share) if index in b]
        assert samplers[0].locate(index) == sorted(seen)


def test_the_loader_tells_where_in_an_update_it_is():
    loader = loader_of(2, 1, 6, updates=5)
    with pytest.raises(RuntimeError, match="update is not known before the first batch"):
        _ = loader.update
    told = [(loader.update, loader.accumulation, loader.ends_update, len(b)) for b in loader]
    whole, halves = [(u, 1, True, 6) for u in range(3)], [(2, False, 6), (2, True, 6)]
    assert told == whole + [(update, *half) for update in (3, 4) for half in halves]
    assert (len(loader), loader.remaining, list(loader)) == (7, 0, [])
    assert loader.state_dict()["position"] == 84
    assert not hasattr(DataLoader(range(4)), "update")


def test_a_save_inside_an_update_stands_for_its_start():
    loader = loader_of()
    read(loader, 9)
    resumed = loader_of(batch_size=4)
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    assert read(resumed) == dict(list(enumerate(updates_of()))[3:])


def test_a_resume_may_change_the_future_but_not_the_past():
    loader = loader_of()
    read(loader, 10)
    expected = updates_of(sizes=[12, 12, 12, 24, 10, 10, 20, 20, 20, 20])
    # The past sizes do not divide among 5 ranks, and need not.
    resumed = [loader_of(5, rank, 2, [(0, 10), (6, 20)], 10) for rank in range(5)]
    for each in resumed:
        each.load_state_dict(loader.state_dict())
    assert joined(list(map(read, resumed))) == {u: sorted(expected[u]) for u in range(4, 10)}
    assert [resumed[0].batch_sampler.samples_of(update) for update in range(10)] == expected
    followed = json.loads(resumed[0].state_dict()["order"])["schedule"]
    assert followed == [[0, 12], [3, 24], [4, 10], [6, 20]]


def test_a_schedule_with_another_past_may_not_move_a_mixtures_phase():
    def annealed(schedule):
        weights = [(0, [1, 0]), (BatchSchedule(schedule).samples_before(9), [0, 1])]
        return ScheduledBatchSampler(MixtureSampler([50, 50], weights), None, schedule, 12)

    batches, kept, moved = annealed(8), annealed([(0, 8), (4, 4)]), annealed(4)
    list(islice(batches, 4))
    kept.load_state_dict(batches.state_dict(), remix=True)
    assert [min(batch) >= 50 for batch in kept] == [False] * 5 + [True] * 3
    with pytest.raises(ValueError, match=r"phase at 36: .* as in \[\(0, 8\), \(4, 4\)\]"):
        moved.load_state_dict(batches.state_dict(), remix=True)
    assert moved.state_dict()["position"] == 0


def test_a_finished_run_stays_finished_unless_it_is_lengthened():
    loader = loader_of(updates=4)
    read(loader)
    for updates, expected in ((3, {}), (4, {}), (5, {4: updates_of()[4]})):
        resumed = loader_of(updates=updates)
        resumed.load_state_dict(loader.state_dict())
        assert read(resumed) == expected
        assert resumed.state_dict()["position"] == 60 + 24 * len(expected)


def test_a_size_ahead_that_does_not_divide_is_refused_before_the_first_batch():
    loader = loader_of(2, 0, 6, [(0, 12), (5, 18)])
    with pytest.raises(ValueError, match=r"is 18 at update 5, .* batches of 6 on 2 ranks"):
        next(iter(loader))
    assert loader.state_dict()["position"] == 0
    with pytest.raises(ValueError, match=r"is 12 at update 0, .* into 5 ranks"):
        next(iter(loader_of(5, 0, None)))


@pytest.mark.parametrize("when", ["before the load", "after the load", "in the saved run"])
def test_a_skip_keeps_later_updates_as_they_were(when):
    loader, resumed = loader_of(), loader_of(batch_size=3)
    read(loader, 2)
    if when != "after the load":
        (resumed if when == "before the load" else loader.batch_sampler).skip(range(2, 4))
    resumed.load_state_dict(loader.state_dict())
    if when == "after the load":
        resumed.skip(range(2, 4))
    assert resumed.remaining == 4 + 8 + 36
    assert read(resumed) == {update: updates_of()[update] for update in (1, 4, 5, 6, 7)}


def test_a_skip_inside_an_update_neither_repeats_nor_loses_a_batch():
    loader, seen = loader_of(), []
    for batch in loader:
        seen += batch
        if len(seen) == 42:
            loader.skip([range(4, 5), 6])
        if loader.update == 5 and not loader.ends_update:
            loader.skip(torch.tensor([5]))
    expected = updates_of()
    assert seen == flatten(expected[:4]) + expected[5][:6] + expected[7]


@pytest.mark.parametrize(("told_again", "kept"), [(False, [1, 2, 6, 7]), (True, [1, 6, 7])])
def test_a_restart_forgets_the_part_of_a_skip_that_was_trained_on(told_again, kept):
    loader, restarted = loader_of(batch_size=None), loader_of(batch_size=None)
    states = [loader.state_dict() for _ in islice(loader, 3)]
    loader.skip(range(2, 6))
    restarted.load_state_dict(loader.state_dict())
    if told_again:
        restarted.skip(range(2, 6))
    restarted.load_state_dict(states[0])
    assert read(restarted) == {update: updates_of()[update] for update in kept}


class Logged(torch.utils.data.Dataset):
    def __init__(self, log):
        self.log = log

    def __getitem__(self, index):
        with open(self.log, "a") as file:
            file.write(f"{index}\n")
        return index


@pytest.mark.parametrize(
    "workers",
    [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}],
    ids=["no workers", "workers", "persistent workers"],
)
def test_a_rollback_in_the_loop_never_reads_what_it_skips(workers, tmp_path):
    log = tmp_path / "log"
    batches = ScheduledBatchSampler(DistributedSampler(1000), 2, 4, 30)
    loader = DataLoader(Logged(log), batch_sampler=batches, collate_fn=list, **workers)
    seen, saved, spiked = [], None, False
    for batch in loader:
        seen.append((loader.update, batch))
        if loader.update == 3 and loader.ends_update:
            saved = loader.state_dict()
        if loader.update == 6 and not spiked:
            spiked = True
            loader.skip(range(5, 20))
            assert json.loads(loader.state_dict()["order"])["skips"] == [[6, 20]]
            loader.load_state_dict(saved)
    kept = [4, *range(20, 30)]
    assert [update for update, _ in seen[13::2]] == kept
    assert flatten(batch for _, batch in seen[13:]) == flatten(map(batches.samples_of, kept))
    assert json.loads(loader.state_dict()["order"])["skips"] == [[5, 20]]
    reads = list(map(int, log.read_text().split()))
    # Before the spike, workers may have read two updates ahead.
    assert [reads.count(index) for index in batches.samples_of(5)] == [1] * 4
    assert not set(reads) & set(flatten(map(batches.samples_of, range(9, 20))))


def test_a_seek_far_into_a_long_schedule():
    schedule = BatchSchedule([(1000 * at, 16 * (at + 1)) for at in range(1000)])
    batches = ScheduledBatchSampler(DistributedSampler(10**9, 16, 3), None, schedule, 2 * 10**6)
    batches.seek(10**6)
    assert batches.state_dict()["position"] == schedule.samples_before(10**6) == 8_008_000_000
    assert next(iter(batches)) == batches.samples_of(10**6)[3000:4000]


def test_torchs_loader_takes_what_was_consumed():
    batches = loader_of().batch_sampler
    list(islice(batches, 7))
    assert batches.state_dict(consumed_batches=4) == batches.state_dict(consumed_samples=24)
    assert batches.state_dict(consumed_batches=4)["position"] == 24


@pytest.mark.parametrize(
    ("call", "error", "named"),
    [
        (lambda: loader_of(schedule=[(1, 12)]), ValueError, "start at update 0, .* at 1"),
        (lambda: loader_of(schedule=[(0, 6), (0, 12)]), ValueError, "entry 1 at 0 follows 0"),
        (lambda: loader_of(schedule=[]), ValueError, "must have an entry"),
        (lambda: loader_of(schedule=[6, 12]), ValueError, r"global_batch_size\[0\] .* 6"),
        (lambda: loader_of(schedule=[(0, 0)]), ValueError, r"\[0\]'s size .* 0"),
        (lambda: loader_of(schedule=12.0), TypeError, "global_batch_size .* 12.0"),
        (lambda: loader_of(updates=0), ValueError, "num_updates .* 0"),
        (lambda: loader_of(updates=2**62), ValueError, r"more than 2\*\*63"),
        (lambda: loader_of(batch_size=0), ValueError, "batch_size .* 0"),
        (lambda: ScheduledBatchSampler(DistributedSampler(0), 1, 1, 1), ValueError, "no samples"),
        (lambda: loader_of().skip((2, 4)), TypeError, r"range\(a, b\), .* \(2, 4\)"),
        (lambda: loader_of().skip([[2, 4]]), TypeError, r"each of updates .* \[2, 4\]"),
        (lambda: loader_of().skip(range(4, 2)), ValueError, "backwards"),
        (lambda: loader_of().skip(range(8, 9)), ValueError, r"0 and 7, got range\(8, 9\)"),
        (lambda: loader_of().set_epoch(1), ValueError, r"set_epoch\(1\) .* whole run"),
        (lambda: loader_of().batch_sampler.samples_of(8), IndexError, "update 8"),
        (lambda: ScheduledBatchSampler(loader_of().batch_sampler, 1, 1, 1), TypeError, "not nest"),
        (
            lambda: loader_of().sampler.load_state_dict(loader_of().state_dict()),
            ValueError,
            "kind is 'scheduled'.*what saved it",
        ),
        (lambda: DataLoader(range(4)).skip(1), TypeError, "ScheduledBatchSampler"),
    ],
)
def test_bad_arguments_are_named(call, error, named):
    with pytest.raises(error, match=named):
        call()


def test_foreign_and_damaged_state_is_refused_and_changes_nothing():
    loader = loader_of()
    read(loader, 4)
    state, order = loader.state_dict(), json.loads(loader.state_dict()["order"])
    for changes, named in (
        ({"position": 25}, "not the start of an update"),
        ({"epoch": 1}, "not the start of an update"),
        ({"order": json.dumps(order | {"skips": [3]})}, "damaged: skips"),
        ({"order": json.dumps(order | {"schedule": "x"})}, "damaged: global_batch_size"),
        ({"order": json.dumps(order | {"samples": order["samples"] | {"size": 1}})}, "size is 1"),
        (SAMPLERS["shuffle"]().state_dict(), "kind is 'shuffle'"),
    ):
        with pytest.raises(ValueError, match=named):
            loader.load_state_dict(state | changes)
        assert loader.state_dict() == state
    with pytest.raises(ValueError, match="counts scheduled samples"):
        loader.sampler.state_dict()
