"""A mixture whose sources, weights or epoch size change at a resume."""

import json
import pickle
from collections import Counter, defaultdict
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.command import ask
from support.golden import pin
from support.streams import flatten

from shardeck import (
    BlockShuffleSampler,
    DataLoader,
    DistributedBatchSampler,
    DistributedSampler,
    GroupedBatchSampler,
    MixtureSampler,
    ScheduledBatchSampler,
    TokenBatchSampler,
)

SIZES = {"a": 11, "b": 7, "c": 30, "d": 5, "e": 9}


def source(name):
    return BlockShuffleSampler([4, 5], open_blocks=1) if name == "e" else SIZES[name]


def mixture(weights, epoch_size=None, **rest):
    return MixtureSampler({name: source(name) for name in weights}, weights, epoch_size, **rest)


def take(sampler, count):
    """The next (source, row) pairs, across epochs."""
    loader, drawn = DataLoader(range(sampler.dataset), sampler=sampler, collate_fn=sum), []
    while len(drawn) < count:
        drawn += map(sampler.source_of, islice(loader, count - len(drawn)))
    return drawn


def saved(sampler):
    return json.loads(json.dumps(sampler.state_dict()))


def state_after(sampler, count):
    take(sampler, count)
    return saved(sampler)


stages = st.tuples(
    st.dictionaries(st.sampled_from(list(SIZES)), st.integers(1, 3), min_size=1),
    st.none() | st.integers(1, 50),
    st.integers(1, 40),
)


@given(st.lists(stages, min_size=1, max_size=5))
def test_adding_reordering_and_dropping_repeats_and_skips_nothing(stages):
    rows, state = defaultdict(list), None
    for weights, epoch_size, count in stages:
        sampler, resumed = mixture(weights, epoch_size), mixture(weights, epoch_size)
        if state is not None:
            sampler.load_state_dict(state, remix=True)
            sampler.load_state_dict(state)  # as a framework would
        resumed.load_state_dict(saved(sampler))
        drawn = take(pickle.loads(pickle.dumps(sampler)), count)
        assert take(resumed, count) == drawn
        for name, row in drawn:
            rows[name].append(row)
        counts = Counter(name for name, _ in drawn)
        for name, weight in weights.items():
            assert abs(counts[name] - count * weight / sum(weights.values())) < 2 * 3.37
        assert +Counter(resumed.consumed()) == {name: len(own) for name, own in rows.items()}
        state = saved(resumed)
    # Each source has gone on as if it had been read alone, under the number that it first had.
    first_seen = dict.fromkeys(name for weights, _, _ in stages for name in weights)
    for name, own in rows.items():
        alone = mixture({other: int(other == name) for other in first_seen}, len(own))
        assert own == [alone.source_of(index)[1] for index in alone]


def test_golden_values_after_a_remix():
    sampler = mixture({"d": 1, "e": 2, "a": 2}, 20_000, seed=5)
    state = state_after(mixture({"a": 1, "b": 1, "e": 1}, seed=5), 100)
    sampler.load_state_dict(state, remix=True)
    assert pin(list(sampler)) == "[2, 7, 15, 20] 9331bcf9b69b8a8e"


def test_reordering_alone_changes_no_draw():
    first, second = mixture({"a": 1, "b": 1, "c": 1}), mixture({"c": 1, "a": 1, "b": 1})
    state = state_after(first, 20)
    with pytest.raises(ValueError, match="remix=True"):
        second.load_state_dict(state)
    second.load_state_dict(state, remix=True)
    assert take(second, 200) == take(mixture({"a": 1, "b": 1, "c": 1}), 220)[20:]


def test_a_dropped_sources_past_cannot_be_read_but_padding_can():
    state = state_after(mixture({"a": 1, "b": 99}, 25), 8)
    for rank in range(8):
        sampler = mixture({"c": 1, "a": 1}, 25, num_replicas=8, rank=rank)
        sampler.load_state_dict(state, remix=True)
        assert len(list(DataLoader(range(41), 2, sampler=sampler))) == 2
    sampler.set_epoch(0)
    with pytest.raises(ValueError, match="source 'b', which was dropped"):
        DistributedBatchSampler(sampler, 1)[0]


def test_the_command_names_dropped_sources(tmp_path):
    first, second = mixture({"a": 1, "e": 1, "b": 1}, 50), mixture({"c": 1, "a": 1}, 50)
    drawn = take(first, 20)
    second.load_state_dict(saved(first), remix=True)
    drawn += take(second, 20)
    (tmp_path / "state.json").write_text(json.dumps(saved(second)))
    np.save(tmp_path / "blocks.npy", [4, 5])
    flags = f"--state {tmp_path}/state.json --block-sizes {tmp_path}/blocks.npy -w 1 -b 40"
    assert [
        (row["source"], row["source_index"]) for row in ask(f"step 0 {flags}")["samples"]
    ] == drawn
    assert [use["source"] for use in ask(f"plan {flags}")["sources"]] == ["c", "a", "e", "b"]


@pytest.mark.parametrize(
    ("sources", "named"),
    [
        ({"b": 7, "a": 12}, "source 'a' has 12.*as a new source"),
        ({"a": DistributedSampler(11), "e": source("e")}, "source 'a'.*not a sampler"),
        ({"a": 11, "e": 9}, "source 'e'.*is a sampler"),
        ({"a": 11, "e": BlockShuffleSampler([4, 5])}, "source 'e'.*open_blocks is 1"),
        ([11, 9], "names"),
    ],
)
def test_a_source_must_stay_what_it_was(sources, named):
    state = state_after(mixture({"a": 1, "e": 1}), 5)
    sampler = MixtureSampler(sources, [1, 1])
    before = sampler.state_dict()
    with pytest.raises(ValueError, match=named):
        sampler.load_state_dict(state, remix=True)
    assert sampler.state_dict() == before


def test_an_inner_mixture_is_remixed_at_its_own_draw():
    def nested(weights):
        return MixtureSampler([MixtureSampler([50, 50], weights, 7, seed=1), 20], [1, 1], 200)

    first, second, third = nested([1, 1]), nested([1, 9]), nested([1, 9])
    head = list(islice(first, 60))
    with pytest.raises(ValueError, match=r"in source 0: .*remix=True"):
        second.load_state_dict(saved(first))
    second.load_state_dict(saved(first), remix=True)
    second.load_state_dict(saved(first))
    third.load_state_dict(saved(second))
    assert head + list(third) == list(nested([(0, [1, 1]), (first.consumed()[0], [1, 9])]))


@pytest.mark.parametrize("epoch_size", [1, 7, 25, 50, 1000, None])
@pytest.mark.parametrize("count", [0, 20, 50, 53])
def test_state_loads_under_another_epoch_size(epoch_size, count):
    weights = {"a": 1, "b": 2}
    sampler = mixture(weights, epoch_size)
    sampler.load_state_dict(state_after(mixture(weights, 10), count))
    assert take(sampler, 60) == take(mixture(weights, 10), count + 60)[count:]


def test_an_epoch_loop_that_kept_the_old_number_is_refused():
    sampler = mixture({"a": 1}, 100)
    sampler.load_state_dict(state_after(mixture({"a": 1}, 10), 35))
    sampler.set_epoch(3)
    with pytest.raises(ValueError, match="stands in epoch 0, so epoch 3 would skip data"):
        list(sampler)
    sampler.set_epoch(0)
    assert list(sampler) == list(mixture({"a": 1}, 100))[35:]


@pytest.mark.parametrize("batching", ["tokens", "groups", "source"])
def test_packed_batches_follow_a_reordering_and_refuse_a_drop_in_mid_epoch(batching):
    def batches(names):
        sampler = MixtureSampler(dict.fromkeys(names, 10**5), [1] * len(names), 50_000)
        values = np.repeat([{"a": 10, "b": 20}[name] for name in names], 10**5)
        if batching == "tokens":
            return TokenBatchSampler(sampler, values, 1000)
        return GroupedBatchSampler(sampler, values if batching == "groups" else "source", 64)

    first, second = batches("ab"), batches("ba")
    list(islice(first, 200))
    second.load_state_dict(saved(first), remix=True)
    second.load_state_dict(saved(first))
    swapped = [(index + 10**5) % (2 * 10**5) for index in flatten(second)]
    assert swapped == flatten(list(batches("ab"))[200:])
    with pytest.raises(ValueError, match=r"source 'b', which was dropped.*weight of 0"):
        batches("a").load_state_dict(saved(first), remix=True)


def test_a_remix_that_only_adds_a_later_phase_loads_again():
    state = state_after(MixtureSampler([50, 50], [1, 1], 1000), 10)
    annealed = [(0, [1, 1]), (900, [1, 9])]
    sampler = MixtureSampler([50, 50], annealed, 1000)
    with pytest.raises(ValueError, match="remix=True"):
        sampler.load_state_dict(state)
    sampler.load_state_dict(state, remix=True)
    sampler.load_state_dict(state)
    assert list(sampler) == list(MixtureSampler([50, 50], annealed, 1000))[10:]


def test_a_long_schedule_is_remixed_to_constant_weights():
    weights = np.random.default_rng(0).random((3000, 30)).tolist()
    schedule = list(zip(range(0, 30_000, 10), weights, strict=True))
    state = MixtureSampler([99] * 30, schedule, 10**5).state_dict() | {"position": 29_995}
    sampler = MixtureSampler([99] * 30, [1] * 30, 10**5)
    sampler.load_state_dict(state, remix=True)
    whole = MixtureSampler([99] * 30, [*schedule, (29_995, [1] * 30)], 10**5)
    assert list(islice(sampler, 99)) == whole.indices(29_995, 29_995 + 99).tolist()


def test_a_scheduled_run_is_remixed_counted_and_limited():
    def run(weights, **rest):
        mix = mixture(weights, **rest)
        return mix, ScheduledBatchSampler(mix, 4, [(0, 4), (5, 8)], 30)

    (first, batches), (second, resumed) = run({"a": 1, "b": 1}), run({"c": 1, "a": 3})
    drawn = [first.source_of(index) for index in flatten(islice(batches, 9))]
    resumed.load_state_dict(saved(batches), remix=True)
    drawn += [second.source_of(index) for index in flatten(resumed)]
    weights = [(0, [1, 1, 0]), (36, [3, 0, 1])]
    whole = MixtureSampler({name: SIZES[name] for name in "abc"}, weights, 220)
    assert drawn == list(map(whole.source_of, whole))
    assert second.consumed() == Counter(name for name, _ in drawn)
    with pytest.raises(ValueError, match="source 'b' would pass its max_laps of 15"):
        next(iter(run({"a": 1, "b": 1}, max_laps=15)[1]))
