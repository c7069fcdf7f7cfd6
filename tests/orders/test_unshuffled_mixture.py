"""`MixtureSampler(shuffle=False)`: the same blend in every pass."""

import json
import pickle
from itertools import islice

import numpy as np
import pytest
from support.corpora import megatron, numbered
from support.processes import TESTS
from support.streams import flatten

from shardeck import (
    Corpus,
    DataLoader,
    DistributedSampler,
    MixtureSampler,
    RepeatedSampler,
    ScheduledBatchSampler,
    Sequences,
)
from shardeck._base import EpochPositions

FIXTURE = json.loads((TESTS / "fixtures/state_v1_unshuffled.json").read_text())
GOLDEN = [0, 20, 1, 2, 3, 21, 4, 5, 22, 6, 7, 20]


def blend(epoch_size=12, **options):
    return MixtureSampler({"a": 20, "b": 3}, [2, 1], epoch_size, shuffle=False, **options)


def test_sources_take_the_shuffled_mixtures_turns_and_are_read_in_order():
    assert list(blend()) == GOLDEN
    for seed in range(5):
        turns = [index >= 20 for index in MixtureSampler([20, 3], [2, 1], 50, seed=seed)]
        rows = [turns[:at].count(turn) for at, turn in enumerate(turns)]
        expected = [20 + row % 3 if b else row % 20 for b, row in zip(turns, rows, strict=True)]
        mix = blend(50, seed=seed)
        for epoch in (0, 7):
            mix.set_epoch(epoch)
            assert list(mix) == list(pickle.loads(pickle.dumps(mix))) == expected
    assert not mix.shuffle


def test_a_validation_blend_is_the_same_tokens_in_every_pass(tmp_path):
    parts = Corpus(megatron(tmp_path / "c", numbered([7] * 90))).split("1,1,1")
    a, b, c = (Sequences(part, 8) for part in parts)
    nested = MixtureSampler([c], [1], shuffle=False)
    mix = MixtureSampler([a, DistributedSampler(b), nested], [1, 1, 1], 39, shuffle=False)
    loader = DataLoader(mix.concat(), 4, sampler=mix)
    first, second = (flatten(batch["input_ids"].tolist() for batch in loader) for _ in range(2))
    assert first == second
    assert [row for row in first if row[0] < 210] == [a[i]["input_ids"].tolist() for i in range(13)]


def test_it_resumes_on_other_ranks_and_counts_across_epochs():
    mix = blend()
    mix.set_epoch(3)
    list(islice(mix, 6))
    assert mix.state_dict() == FIXTURE
    assert mix.consumed() == {"a": 3 * 8 + 4, "b": 3 * 4 + 2}
    for rank in range(2):
        resumed = blend(num_replicas=2, rank=rank)
        resumed.load_state_dict(FIXTURE)
        assert list(resumed) == GOLDEN[6 + rank :: 2]
    assert mix.summary(5).split()[-5:] == ["b", "3", "0.3333", "20", "6.667"]


@pytest.mark.parametrize("remix", [False, True])
def test_another_blend_is_refused(remix):
    for other in (blend(13), MixtureSampler({"a": 20, "b": 3}, [1, 1], 12, shuffle=False)):
        with pytest.raises(ValueError, match=r"another order.* leave its state out"):
            other.load_state_dict(FIXTURE, remix=remix)
    with pytest.raises(ValueError, match="its kind is 'unshuffled mixture'"):
        MixtureSampler({"a": 20, "b": 3}, [2, 1], 12).load_state_dict(FIXTURE, remix=remix)
    with pytest.raises(TypeError, match="shuffle must be True or False, got 'no'"):
        MixtureSampler([1], [1], shuffle="no")


def test_max_laps_counts_within_a_pass():
    mix = blend(max_laps={"b": 2})
    mix.set_epoch(9)
    assert list(mix) == GOLDEN
    seventh = [at for at, index in enumerate(GOLDEN * 2) if index >= 20][6]
    with pytest.raises(ValueError, match=f"source 'b' would pass .* sample {seventh} of"):
        list(ScheduledBatchSampler(blend(max_laps={"b": 2}), None, 4, 6))
    assert flatten(ScheduledBatchSampler(blend(), None, 4, 6)) == GOLDEN * 2


@pytest.mark.parametrize("repeats", [1, 3])
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_search_is_told_every_lap_that_it_may_meet(repeats, shuffle):
    inner = MixtureSampler([DistributedSampler(3), 2], [2, 1], 20, shuffle=shuffle)
    order = MixtureSampler([RepeatedSampler(inner, repeats), 4], [3, 1], 400)._order
    indices = order.at(0).take(np.arange(400, dtype=np.uint64)).tolist()
    laps = order.laps([EpochPositions(0, np.arange(400))])
    assert max(laps) > 3
    for start, stop in ((0, 400), (17, 18), (25, 31), (70, 95), (150, 390)):
        for index, lap in zip(indices[start:stop], laps[start:stop], strict=True):
            assert lap in order.laps_in(range(start, stop), index)
