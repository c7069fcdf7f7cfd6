"""The position follows the loop, whatever is done to a stream while it runs."""

import sys
import threading
from itertools import islice

import pytest
import torch
from support.processes import python
from support.streams import flatten
from torchdata import nodes

from shardeck import (
    DataLoader,
    DistributedBatchSampler,
    DistributedSampler,
    Permutation,
    TokenBatchSampler,
)


def in_order(n):
    return DistributedSampler(n, shuffle=False)


STREAMS = {
    "loader": lambda n=40: DataLoader(range(n), 4, collate_fn=list),
    "workers": lambda n=40: DataLoader(range(n), 4, collate_fn=list, num_workers=1),
    "batches": lambda n=40: DistributedBatchSampler(in_order(n), 4),
}


@pytest.mark.parametrize("kind", STREAMS)
@pytest.mark.parametrize("how", ["seek", "load", "load and peek"])
def test_a_running_loop_follows_a_seek_or_load(kind, how):
    stream, seen = STREAMS[kind](), []
    for step, batch in enumerate(stream):
        seen.append((batch[0], stream.state_dict()["position"]))
        if step == 2 and how == "seek":
            getattr(stream, "batch_sampler", stream).seek(5)
        elif step == 2:
            stream.load_state_dict(stream.state_dict() | {"position": 20})
            if how == "load and peek":
                next(iter(stream))
    assert seen == [(first, first + 4) for first in (0, 4, 8, 20, 24, 28, 32, 36)]


def test_a_bare_sampler_follows_a_load():
    sampler = in_order(10)
    running = iter(sampler)
    next(running)
    sampler.load_state_dict(sampler.state_dict() | {"position": 7})
    assert running.state_dict()["position"] == 7
    assert (list(running), sampler.state_dict()["position"]) == ([7, 8, 9], 10)


@pytest.mark.parametrize("kind", STREAMS)
def test_a_loop_that_loads_a_finished_epoch_ends(kind):
    stream, steps = STREAMS[kind](), 0
    for _ in stream:
        steps += 1
        stream.load_state_dict(stream.state_dict() | {"position": 40})
    assert (steps, len(list(stream)), stream.state_dict()["epoch"]) == (1, 10, 1)


@pytest.mark.parametrize("kind", ["loader", "workers"])
def test_peek_moves_nothing(kind):
    loader = STREAMS[kind](16)
    loader.load_state_dict(state := loader.state_dict() | {"position": 8})
    random_state = torch.get_rng_state()
    assert [loader.peek() for _ in range(3)] == [[8, 9, 10, 11]] * 3
    assert loader.state_dict() == state
    assert torch.equal(torch.get_rng_state(), random_state)
    assert [(batch[0], loader.peek()[0]) for batch in loader] == [(8, 12), (12, 0)]
    with pytest.raises(IndexError, match="no batch"):
        STREAMS[kind](0).peek()


def test_a_wrapper_that_reads_ahead_says_what_was_consumed():
    tokens = TokenBatchSampler(in_order(40), [5] * 40, 20)
    for stream, position in ((STREAMS["loader"](), 8), (STREAMS["batches"](), 8), (tokens, 2)):
        with pytest.raises(ValueError, match="consumed_batches is 2, but no pass"):
            stream.state_dict(consumed_batches=2)
        list(islice(stream, 3))
        assert stream.state_dict(consumed_batches=2)["position"] == position
        with pytest.raises(ValueError, match=r"consumed_batches .* 0 and 3, got 4"):
            stream.state_dict(consumed_batches=4)


@pytest.mark.parametrize("steps", [5, None])
def test_torchdatas_nodes_resume_into_the_next_epochs(steps):
    def make():
        return nodes.Loader(nodes.SamplerWrapper(DistributedSampler(12)))

    first, resumed = make(), make()
    list(islice(first, steps))
    resumed.load_state_dict(first.state_dict())
    expected = [list(Permutation(12, 0, epoch)) for epoch in range(4)]
    expected = [expected[0][steps:], *expected[1:3]] if steps else expected[1:]
    assert [list(resumed) for _ in range(3)] == expected


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        ("batch_sampler", "batch_size", 8),
        ("batch_sampler", "drop_last", True),
        ("batch_sampler", "full_batches", True),
        ("batch_sampler", "sampler", in_order(40)),
        ("sampler", "drop_last", True),
        ("sampler", "pad", False),
    ],
)
def test_a_setting_cannot_change_in_mid_pass(owner, name, value):
    loader = STREAMS["loader"]()
    for _ in loader:
        with pytest.raises(RuntimeError, match=f"cannot set {name} to"):
            setattr(getattr(loader, owner), name, value)
        break
    setattr(getattr(loader, owner), name, value)
    assert len(list(loader)) == len(loader) == (5 if name == "batch_size" else 10)


def test_a_new_seed_waits_for_the_end_of_the_loop():
    sampler = DistributedSampler(10)
    running = iter(sampler)
    next(running)
    with pytest.raises(RuntimeError, match="while a pass is under way: leave the loop"):
        sampler.seed = 1
    del running
    for seed in (1, 2):
        sampler.seed = seed
        assert list(sampler) == list(Permutation(10, seed, 0))


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}]
)
@pytest.mark.parametrize("stop", [2, 3])
def test_a_resume_has_the_unbroken_runs_random_numbers(options, stop):
    def train(loader, epochs, saves):
        drawn = []
        for _ in epochs:
            for _ in loader:
                drawn.append(torch.rand(()).item())
                saves.append((loader.state_dict(), torch.get_rng_state()))
        return drawn

    saves, resumed = [], DataLoader(range(12), 4, **options)
    unbroken = train(DataLoader(range(12), 4, **options), range(2), saves)
    state, random_state = saves[stop - 1]
    resumed.load_state_dict(state)
    torch.set_rng_state(random_state)
    assert train(resumed, range(resumed.epoch, 2), []) == unbroken[stop:]


@pytest.mark.parametrize("kind", ["sampler", "batches", "loader"])
def test_threads_get_each_item_once_or_an_error(kind):
    def work(running, seen, errors):
        try:
            for item in running:
                seen.append(item)
        except RuntimeError as error:
            errors.append(error)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        for _ in range(10):
            running = iter(in_order(4000) if kind == "sampler" else STREAMS[kind](4000))
            seen, errors = [], []
            threads = [threading.Thread(target=work, args=(running, seen, errors)) for _ in "abc"]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
            seen = sorted(seen if kind == "sampler" else flatten(seen))
            assert len(set(seen)) == len(seen)
            assert all("several threads" in str(error) for error in errors)
            assert seen == list(range(4000)) or (errors and kind != "loader")
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.slow
def test_iterators_left_open_at_exit_are_silent():
    script = """
import os, shardeck
os.dup2(1, 2)
loader = shardeck.DataLoader(range(40), 4)
kept = [iter(source) for source in (loader, loader, loader.batch_sampler, loader.sampler)]
it = iter(loader)
os.kept = iter(loader.batch_sampler)  # which outlives shardeck's modules
for running in (*kept, it, os.kept):
    loader.set_epoch(0)
    next(running)
"""
    assert python("-c", script) == ""
