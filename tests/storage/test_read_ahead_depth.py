"""Which reads a loader starts early, and how many. The corpora are local, and read by ranges."""

import copy
import gc
import pickle
import random
import weakref
from itertools import islice

import numpy as np
import pytest
import torch
from support.corpora import npy
from torch.utils.data import ConcatDataset, Subset

import shardeck
from shardeck import Corpus, DataLoader, MixtureSampler, Sequences
from shardeck._sources import Draws
from shardeck._torch.loader.read_ahead import BUNCH, announced


class Held:
    def __init__(self, ticket, draws, spy):
        self.ticket, self.draws, self.spy = ticket, list(draws), spy

    @property
    def is_ready(self):
        return self.spy.is_ready

    @property
    def was_used(self):
        return self.ticket.was_used


class Spy:
    """Sequences whose tickets can be counted, and are late or not as a test chooses."""

    def __init__(self, folder, name="c", kind=Sequences):
        self.path = npy(folder / name, [np.arange(8001) + 10_000 * ord(name)])
        self.data = kind(Corpus(self.path, mmap=False), 4)
        self.is_ready, self.asked, self.held = True, [], weakref.WeakSet()
        source = self.data._shardeck_source
        will_need = source.will_need

        def watched(draws):
            laps = np.zeros_like(draws.indices) if draws.laps is None else draws.laps
            pairs = zip(draws.indices.tolist(), laps.tolist(), strict=True)
            self.held.add(held := Held(*will_need(draws), pairs, self))
            self.asked += held.draws
            return [held]

        source.will_need, source.join = watched, lambda sources, table: None

    def mapped(self):
        return Sequences(Corpus(self.path), 4)


@pytest.fixture
def spy(tmp_path):
    return Spy(tmp_path)


def depths(spy, steps, batch_size=8, **options):
    loader = DataLoader(spy.data, batch_size, shuffle=True, **options)
    return [len(spy.held) for _ in islice(loader, steps)]


def test_it_reaches_its_limit_without_a_burst_while_nothing_is_late(spy):
    found = depths(spy, 61)
    assert found[:9] == [4, 7, 6, 9, 8, 11, 10, 13, 12]
    assert sorted(set(found[30:])) == [29, 30, 31, 32]
    assert len(spy.asked) == len(set(spy.asked)) == (61 + found[-1]) * 8


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [4, 8, 16, 29, 32, 31]),
        ({"batch_size": 100}, [4, 7, 6, 5, 8, 7]),
        ({"read_ahead": 0}, [0] * 6),
        ({"read_ahead": 1}, [1] * 6),
        ({"read_ahead": 11}, [4, 8, 9, 8, 11, 10]),
        ({"read_ahead": 2**62}, [4, 8, 16, 32, 64, 91]),
    ],
    ids=str,
)
def test_it_doubles_while_batches_are_late(spy, options, expected):
    spy.is_ready = False
    assert depths(spy, 6, **options) == expected


@pytest.mark.parametrize("workers", [0, 1, 3, 9])
@pytest.mark.parametrize("read_ahead", [0, 2, 7, 100])
def test_each_worker_is_told_of_its_own_batches_once(workers, read_ahead):
    fetchers, batches = max(workers, 1), [Draws(np.array([step])) for step in range(400)]
    coming = [[] for _ in range(fetchers)]
    for step, batch in enumerate(announced(iter(batches), workers, read_ahead)):
        assert (batch.draws, batch.is_first) == (batches[step], step < fetchers)
        own = coming[step % fetchers]
        own[:] = own[1:] + batch.later
        allowed = batches[step + fetchers : step + read_ahead + 1 : fetchers]
        assert own == allowed[: len(own)]
        assert len(own) >= min(len(allowed), BUNCH)
        assert len(own) > len(allowed) - BUNCH or step < 100
    assert step == 399


def test_a_plans_error_waits_for_its_step():
    def failing():
        yield from (Draws(np.array([step])) for step in range(3))
        raise ValueError("no batch is full")

    batches = announced(failing(), 0, None)
    assert [batch.draws.as_list() for batch in islice(batches, 3)] == [[0], [1], [2]]
    with pytest.raises(ValueError, match="no batch is full"):
        next(batches)


def test_a_bad_index_fails_in_its_own_batch(spy):
    batches = iter(DataLoader(Subset(spy.data, [0, 1, "two", 3, 10**6])))
    assert [next(batches)["input_ids"].shape for _ in range(2)] == [(1, 4)] * 2
    with pytest.raises(TypeError, match="two"):
        next(batches)


def test_what_is_ahead_is_dropped_without_the_garbage_collector(spy):
    loader = DataLoader(spy.data, 8, shuffle=True)
    gc.disable()
    try:
        for step, _ in enumerate(loader):
            before = {draw for held in spy.held for draw in held.draws}
            if step == 1:
                old = before
                loader.batch_sampler.seek(100)
            elif step == 2:
                assert len(before) == 32 <= len(old)
                assert not before & old
                break
        assert not spy.held
        loader.peek()
        assert not spy.held
    finally:
        gc.enable()


class Passing:
    def __init__(self, data):
        self.data = data

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        return self.data[index]


class Reversing(Passing):
    def __getitem__(self, index):
        return self.data[shardeck.with_lap(len(self) - 1 - index, of=index)]


def others():
    zeros = torch.zeros(4, dtype=torch.int64)
    return [dict.fromkeys(("input_ids", "targets", "position_ids"), zeros)] * 50


def mixed(*sources, wrap=lambda data: data):
    mix = MixtureSampler(list(sources), [1] * len(sources), 64)
    return {"dataset": wrap(mix.concat()), "sampler": mix}


SHAPES = {
    "concatenation": lambda a, b: {
        "dataset": ConcatDataset([Subset(a, range(30)), [], Subset(b, [7, 3])])
    },
    "subset": lambda a, b: {"dataset": Subset(ConcatDataset([a, b]), torch.arange(-60, 60, 2))},
    "mixture": mixed,
    "nested mixture": lambda a, b: mixed(MixtureSampler([a, others()], [3, 1]), b),
    "wrapped sources": lambda a, b: mixed(Passing(a), Passing(Passing(b))),
    "wrapped mixture": lambda a, b: mixed(a, b, others(), wrap=Passing),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_exactly_the_rows_that_are_read_are_asked_for(tmp_path, shape):
    a, b = Spy(tmp_path, "a"), Spy(tmp_path, "b")
    loaders = [
        DataLoader(batch_size=8, **SHAPES[shape](*sources))
        for sources in ((a.data, b.data), (a.mapped(), b.mapped()))
    ]
    for loader in loaders:
        loader.set_epoch(3)
    found, expected = map(list, loaders)
    torch.testing.assert_close(found, expected)
    firsts = torch.cat([batch["input_ids"][:, 0] for batch in expected]).tolist()
    asked = [
        10_000 * ord(name) + spy.data.spans(*draw)[0][1]
        for name, spy in (("a", a), ("b", b))
        for draw in spy.asked
    ]
    assert sorted(asked) == sorted(filter(None, firsts))


def test_a_wrong_guess_ends(spy):
    found, expected = (list(DataLoader(Reversing(data), 8)) for data in (spy.data, spy.mapped()))
    torch.testing.assert_close(found, expected)
    assert 0 < len(spy.asked) <= 12 * 8


@pytest.mark.parametrize("way", ["read_ahead=0", "peek", "torch's loader"])
def test_a_batchs_own_reads_start_together(tmp_path, way):
    class Looking(Sequences):
        def __getitem__(self, index):
            seen.append([len(spy.held) for spy in spies])
            return super().__getitem__(index)

    seen, spies = [], [Spy(tmp_path, name, Looking) for name in "ab"]
    options = mixed(MixtureSampler([spies[0].data], [1]), spies[1].data) | {"batch_size": 8}
    if way == "peek":
        DataLoader(**options).peek()
    elif way == "read_ahead=0":
        next(iter(DataLoader(**options, read_ahead=0)))
    else:
        next(iter(torch.utils.data.DataLoader(**options)))
    assert seen == [[1, 1]] * 8


class Noisy(Passing):
    def __getitem__(self, index):
        noise = torch.rand(()).item(), np.random.random(), random.random()
        return self.data[index] | {"noise": torch.tensor(noise)}


@pytest.mark.parametrize(
    "options", [{}, {"seed_samples": True}, {"num_workers": 2}, {"pin_memory": True}], ids=str
)
@pytest.mark.filterwarnings("ignore:'pin_memory'")
def test_random_numbers_are_those_of_a_mapped_corpus(spy, options):
    def run(data):
        for seed in (torch.manual_seed, np.random.seed, random.seed):
            seed(0)
        loader = DataLoader(Noisy(data), 8, shuffle=True, **options)
        return [(batch, torch.rand(())) for batch in islice(loader, 6)]

    torch.testing.assert_close(run(spy.data), run(spy.mapped()))


@pytest.mark.parametrize(
    ("value", "error"), [(-1, ValueError), (1.5, TypeError), (True, TypeError), ("8", TypeError)]
)
def test_a_bad_read_ahead(value, error):
    with pytest.raises(error, match=f"read_ahead must be .*got {value!r}"):
        DataLoader(range(4), read_ahead=value)


def test_read_ahead_is_fixed_and_survives_copies(spy):
    loader = DataLoader(Sequences(Corpus(spy.path, mmap=False), 4), 8, read_ahead=np.int64(0))
    with pytest.raises(ValueError, match="setting read_ahead"):
        loader.read_ahead = 3
    next(iter(loader))
    before = loader.read_stats()
    assert before["bytes"] >= (8 * 4 + 1) * 4
    for twin in (copy.deepcopy(loader), pickle.loads(pickle.dumps(loader))):
        assert (twin.read_ahead, twin.read_stats()) == (0, before)
        next(iter(twin))
        assert twin.read_stats()["bytes"] >= 2 * before["bytes"]
    assert loader.read_stats() == before


def test_a_mapped_corpus_counts_nothing(spy):
    loader = DataLoader(spy.mapped(), 8, read_ahead=5)
    next(iter(loader))
    assert loader.read_stats() == {
        "requests": 0,
        "bytes": 0,
        "retries": 0,
        "replaced": 0,
        "seconds_waited": 0,
    }
