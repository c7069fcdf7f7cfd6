"""Random remixes and rollbacks of nested mixtures, with several loads on one loader.

The oracles are a fresh loader that sees only the latest load, and the samples of the whole history.
"""

import json
from itertools import islice

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

from shardeck import DataLoader, MixtureSampler, ScheduledBatchSampler

SIZES = {"web": 11, "py": 5, "js": 7, "proofs": 4, "rust": 3}
weights = st.sampled_from([(1, 1), (1, 0), (0, 1), (3, 1)])
scripts = st.fixed_dictionaries(
    {
        "sources": st.lists(st.sampled_from(["web", "code", "deep"]), min_size=1, unique=True),
        "code": weights,
        "deep": weights,
        "deeper": weights,
        "epoch_size": st.sampled_from([None, 12, 30]),
    }
)


def leaf(name):
    return [(name, row) for row in range(SIZES[name])]


def nest(weights, seed, **sources):
    return MixtureSampler(sources, list(weights), seed=seed)


def loader_of(script, is_scheduled):
    deeper = nest(script["deeper"], 3, proofs=leaf("proofs"), rust=leaf("rust"))
    every = {
        "web": leaf("web"),
        "code": nest(script["code"], 1, py=leaf("py"), js=leaf("js")),
        "deep": nest(script["deep"], 2, deeper=deeper, other=[("other", 0)]),
    }
    sources = {name: every[name] for name in script["sources"]}
    mix = MixtureSampler(sources, [1] * len(sources), script["epoch_size"])
    if is_scheduled:
        batches = ScheduledBatchSampler(mix, 2, 2, 10**4)
        return DataLoader(mix.concat(), batch_sampler=batches, collate_fn=list)
    return DataLoader(mix.concat(), 2, sampler=mix, collate_fn=list)


def wanted_leaves(script):
    def weighted(name, *leaves):
        return {each for each, weight in zip(leaves, script[name], strict=True) if weight}

    deep = weighted("deep", "deeper", "other")
    deep |= weighted("deeper", "proofs", "rust") if "deeper" in deep else set()
    leaves = {"web": {"web"}, "code": weighted("code", "py", "js"), "deep": deep}
    return set().union(*(leaves[name] for name in script["sources"]))


def endless(loader):
    while True:
        yield from loader


def refusal(loader, state, remix):
    try:
        loader.load_state_dict(json.loads(state), remix=remix)
    except ValueError as error:
        return str(error)
    return None


class Loads(RuleBasedStateMachine):
    @initialize(script=scripts, is_scheduled=st.booleans())
    def start(self, script, is_scheduled):
        self.is_scheduled, self.checkpoints, self.history = is_scheduled, [], []
        self.script, self.loader = script, loader_of(script, is_scheduled)
        self.streams = [endless(self.loader)]
        self.train(3)

    @rule(steps=st.integers(2, 12))
    def train(self, steps):
        read, *others = (list(islice(stream, steps)) for stream in self.streams)
        assert all(other == read for other in others)
        samples = [sample for batch in read for sample in batch]
        assert {name for name, _ in samples} <= wanted_leaves(self.script)
        self.history = self.history + samples
        for name, size in SIZES.items():
            rows = [row for own, row in self.history if own == name]
            laps = [rows[at : at + size] for at in range(0, len(rows), size)]
            assert all(len(set(lap)) == len(lap) for lap in laps)
        self.checkpoints.append((json.dumps(self.loader.state_dict()), self.history))

    @rule(script=scripts, back=st.integers(0, 9))
    def restart(self, script, back):
        state, history = self.checkpoints[-1 - back % len(self.checkpoints)]
        loader = loader_of(script, self.is_scheduled)
        assert refusal(loader, state, remix=True) is None
        self.script, self.loader, self.history = script, loader, history
        self.streams = [endless(loader)]

    @rule(which=st.integers(0, 99), remix=st.booleans())
    def load_again(self, which, remix):
        state, history = self.checkpoints[which % len(self.checkpoints)]
        before = self.loader.state_dict()
        if refusal(self.loader, state, remix):
            assert not remix
            assert self.loader.state_dict() == before
            return
        # A load without `remix` may be let through after one with it, but has the same result.
        fresh = loader_of(self.script, self.is_scheduled)
        assert refusal(fresh, state, remix=True) is None
        assert self.loader.state_dict() == fresh.state_dict()
        self.streams, self.history = [endless(self.loader), endless(fresh)], history
        self.train(4)


Loads.TestCase.settings = settings(max_examples=120, stateful_step_count=12)
TestLoads = Loads.TestCase


def test_a_rollback_forgets_a_nested_source_that_came_later():
    def loader(**languages):
        sources = {"web": leaf("web")}
        if languages:
            sources["code"] = nest(languages.values(), 1, py=leaf("py"), js=leaf("js"))
        mix = MixtureSampler(sources, [1] * len(sources), 1000)
        return DataLoader(mix.concat(), 10, sampler=mix, collate_fn=list)

    def state_after(loader, state, steps):
        loader.load_state_dict(state or loader.state_dict(), remix=True)
        list(islice(loader, steps))
        return loader.state_dict()

    early = state_after(loader(), None, 2)
    late = state_after(loader(py=0, js=1), early, 40)
    rolled_back = loader(py=1, js=0)
    for state in (late, early):
        rolled_back.load_state_dict(state, remix=True)
    names = [name for batch in islice(rolled_back, 20) for name, _ in batch]
    assert (names.count("py"), names.count("js")) == (100, 0)
