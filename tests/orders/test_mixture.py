import json
from itertools import islice

import numpy as np
import pytest
from scipy import stats
from support.streams import flatten
from torch.utils.data import ConcatDataset

from shardeck import DistributedBatchSampler, MixtureSampler, TokenBatchSampler

BIG = 10**9


def epochs(sampler, count):
    for epoch in range(count):
        sampler.set_epoch(epoch)
        yield from sampler


@pytest.mark.parametrize(
    "weights",
    [[1, 1], [2, 3], [1, 63], [1.618**k for k in range(20)], np.random.default_rng(0).random(300)],
    ids=len,
)
def test_every_count_stays_near_its_target(weights):
    n = 100_000
    sources = MixtureSampler([BIG] * len(weights), weights, n).indices() // BIG
    for source, share in enumerate(np.divide(weights, np.sum(weights))):
        assert np.abs(np.cumsum(sources == source) - share * np.arange(1, n + 1)).max() < 3.37


def test_a_tiny_weight_gets_its_share():
    sampler = MixtureSampler([BIG, 1], [1 - 1e-7, 1e-7], 10**9)
    assert abs(len(DistributedBatchSampler(sampler, 1).locate(BIG)) - 100) <= 1


@pytest.mark.parametrize(
    ("weights", "replicas"), [([1, 1], 2), ([1, 63], 64), ([2, 3], 5), ([1, 1, 2, 4], 8)]
)
def test_no_rank_is_biased(weights, replicas):
    counts = [
        np.bincount(
            MixtureSampler(
                [BIG] * len(weights), weights, 50_000 * replicas, num_replicas=replicas, rank=rank
            ).indices()
            // BIG
        )
        for rank in range(replicas)
    ]
    assert stats.chi2_contingency(counts).pvalue > 1e-4


def test_laps_run_on_across_epochs_and_phases():
    sampler = MixtureSampler([30, 11], [(0, [1, 1]), (45, [1, 4])], 37)
    stream = np.array(list(epochs(sampler, 20)))
    for rows, size in ((stream[stream < 30], 30), (stream[stream >= 30] - 30, 11)):
        laps = rows[: len(rows) // size * size].reshape(-1, size)
        assert (np.sort(laps) == np.arange(size)).all()
        assert len(np.unique(laps, axis=0)) == len(laps) > 4


def test_a_schedule_changes_the_blend_at_its_position():
    stream = np.array(
        list(epochs(MixtureSampler([BIG, BIG], [(0, [1, 0]), (150, [0, 1])], 100), 2))
    )
    assert (stream // BIG).tolist() == [0] * 150 + [1] * 50


def test_a_hundred_thousand_sources_and_a_huge_epoch():
    weights = np.random.default_rng(0).random(100_000)
    sampler = MixtureSampler([BIG] * 100_000, weights, 10**12, num_replicas=1024, rank=9)
    sampler.load_state_dict(sampler.state_dict() | {"epoch": 1000, "position": 1024 * 10**8})
    index = next(iter(sampler))
    assert DistributedBatchSampler(sampler, 1).locate(index) == [(10**8, 9)]


def test_all_forms_of_sources_agree():
    parts, expected = [range(5), range(9)], list(MixtureSampler([5, 9], [1, 3], 40))
    for sources, weights in (
        (ConcatDataset(parts), np.array([1, 3])),
        (parts, (0.25, 0.75)),
        ({"a": parts[0], "b": 9}, {"b": 3, "a": 1}),
    ):
        assert list(MixtureSampler(sources, weights, 40)) == expected


def stop_after(sampler, count):
    return list(islice(sampler, count)), json.loads(json.dumps(sampler.state_dict()))


def test_a_remix_continues_each_source_where_it_was():
    head, state = stop_after(MixtureSampler([500, 500], [1, 1], 360), 60)
    sampler = MixtureSampler([500, 500], [2, 1], 360)
    with pytest.raises(ValueError, match=r"weights\[0\]\[1\]\[0\] is 1.0.*remix=True"):
        sampler.load_state_dict(state)
    sampler.load_state_dict(state, remix=True)
    stream, unbroken = (
        np.array(head + list(sampler)),
        MixtureSampler([500, 500], [1, 1], 1000).indices(),
    )
    for source, count in ((0, 230), (1, 130)):
        rows = stream[stream // 500 == source]
        assert abs(len(rows) - count) <= 1
        assert rows.tolist() == unbroken[unbroken // 500 == source][: len(rows)].tolist()


@pytest.mark.parametrize("remix_again", [False, True])
def test_a_remixed_run_resumes_exactly(remix_again):
    def appended():
        return MixtureSampler({"a": 50, "b": 7, "c": 20}, [2, 1, 1], 100)

    head, state = stop_after(MixtureSampler({"a": 50, "b": 7}, [1, 1], 100), 60)
    remixed, later = appended(), appended()
    remixed.load_state_dict(state, remix=True)
    remixed.load_state_dict(state)  # as a framework would, after the user's remix
    middle, state = stop_after(remixed, 15)
    later.load_state_dict(state, remix=remix_again)
    scheduled = MixtureSampler({"a": 50, "b": 7, "c": 20}, [(0, [1, 1, 0]), (60, [2, 1, 1])], 100)
    assert head + middle + list(epochs(later, 3)) == list(epochs(scheduled, 3))


@pytest.mark.parametrize(
    ("other", "named"),
    [
        (MixtureSampler([5, 8, 1], [1, 1, 1], 10), r"sizes\[1\] is 9"),
        (MixtureSampler([5], [1], 10), "sizes"),
        (MixtureSampler({"a": 5, "b": 9}, [1, 2], 10), "names"),
        (MixtureSampler([5, 9], [1, 2], 10, seed=1), "seed"),
    ],
)
def test_a_remix_changes_only_weights_and_appends(other, named):
    with pytest.raises(ValueError, match=named):
        other.load_state_dict(MixtureSampler([5, 9], [1, 1], 10).state_dict(), remix=True)


def test_a_remix_under_token_batches_waits_for_the_next_window():
    def batches(sizes, weights):
        return TokenBatchSampler(
            MixtureSampler(sizes, weights, 50_000), np.full(sum(sizes), 10), 1000
        )

    head, state = stop_after(batches([10**5] * 2, [1, 1]), 200)
    remixed = batches([10**5] * 3, [1, 1, 2])
    remixed.load_state_dict(state, remix=True)
    scheduled = batches([10**5] * 3, [(0, [1, 1, 0]), (2 * 2**14, [1, 1, 2])])
    stream = head + list(remixed)
    assert stream == list(scheduled)
    assert len(set(flatten(stream))) == 50_000


def test_temperature_and_summary():
    sources = {"web": 9_000_000, "none": 0, "wiki": 10_000}
    weights = MixtureSampler.weights_from_sizes(sources, temperature=2)
    assert weights == pytest.approx({"web": 30 / 31, "none": 0, "wiki": 1 / 31})
    assert MixtureSampler.weights_from_sizes([1, 3]) == pytest.approx([0.25, 0.75])
    assert MixtureSampler(sources, [3, 0, 1], 10**6).summary(epochs=2).splitlines() == [
        "source       size  weight      draws    laps",
        "web     9,000,000    0.75  1,500,000  0.1667",
        "none            0       0          0       0",
        "wiki       10,000    0.25    500,000      50",
    ]
    with pytest.raises(ValueError, match=r"temperature .*0"):
        MixtureSampler.weights_from_sizes([1], 0)


@pytest.mark.parametrize(
    ("sources", "weights", "named"),
    [
        ({"a": 1, "b": 2}, [1, -1], "source 'b' has -1"),
        ([1, 2], [float("nan"), 1], "source 0 has nan"),
        ([1, 2], [1, float("inf")], "source 1 has inf"),
        ([1, 2], [0, 0], "all zero"),
        ([1, 2], [1], "1 entries, for 2 sources"),
        ([1, 2], [1, "2"], r"weights\[1\].*'2'"),
        ([1, 2], {"a": 1}, "sources have none"),
        ({"a": 1, "b": 2}, {"a": 1, "c": 1}, "'b'"),
        ({"a": 1}, {"a": 1, "c": 1}, "'c'"),
        ({"a": 1, "b": 0}, [1, 1], "source 'b' is empty"),
        ([1, 2], [(0, [1, 1]), (9, [1, 2]), (5, [2, 1])], "sorted.*entry 2 at 5"),
        ([1, 2], [(3, [1, 1])], "position 0"),
        ([1, 2], [(0, [1, 1]), (4, [1, -2])], "entry 1.*source 1"),
        ([2**62, 2**62], [1, 1], "source 1.*2..63"),
        ([1, -2], [1, 1], "source 1.*-2"),
        ([], [], "empty"),
        ({1, 2}, [1, 1], "sources must be"),
    ],
)
def test_bad_input_names_the_source(sources, weights, named):
    with pytest.raises((ValueError, TypeError), match=named):
        MixtureSampler(sources, weights, 10)


def test_a_run_too_long_to_number_is_refused():
    with pytest.raises(ValueError, match=r"epoch .*2"):
        MixtureSampler([5], [1], 2**62).set_epoch(2)


def test_a_source_that_grows_is_named():
    data = [0] * 3
    sampler = MixtureSampler({"a": 5, "b": data}, [1, 1], 10)
    data.append(0)
    with pytest.raises(ValueError, match="source 'b' has changed from 3 to 4"):
        list(sampler)
