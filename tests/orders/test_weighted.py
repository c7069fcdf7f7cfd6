import itertools
import pickle
from collections import Counter

import numpy as np
import pytest
import torch
from scipy import stats

from shardeck import WeightedSampler


def test_frequencies_follow_the_weights():
    weights = np.random.default_rng(0).lognormal(size=1000) * (np.arange(1000) % 7 > 0)
    counts = np.bincount(WeightedSampler(weights, 3_000_000).indices(), minlength=1000)
    assert not counts[weights == 0].any()
    expected = weights[weights > 0] / weights.sum() * 3_000_000
    assert stats.chisquare(counts[weights > 0], expected).pvalue > 1e-4


def test_draws_without_replacement_follow_the_weights_that_are_left():
    weights, runs = [1, 2, 0, 3, 6], 20_000
    sampler, seen = WeightedSampler(weights, 2, replacement=False), Counter()
    for epoch in range(runs):
        sampler.set_epoch(epoch)
        seen[tuple(sampler.indices().tolist())] += 1
    pairs = list(itertools.permutations([0, 1, 3, 4], 2))
    expected = [runs * weights[a] / 12 * weights[b] / (12 - weights[a]) for a, b in pairs]
    assert stats.chisquare([seen[pair] for pair in pairs], expected).pvalue > 1e-4


def test_extreme_weights_keep_their_ranking():
    assert list(WeightedSampler([1e-300, 1e300, 0, 5e-324, 1], 4, False)) == [1, 4, 0, 3]


def test_more_weights_than_torch_takes():
    weights = np.ones(2**24 + 1, np.float32)
    weights[-1] = 2**24
    assert 0.49 < np.mean(WeightedSampler(weights, 100_000).indices() == 2**24) < 0.51


def test_half_a_million_distinct_draws_from_twenty_million():
    weights = np.resize(np.array([0, 1, 3], np.float32), 20_000_000)
    drawn = WeightedSampler(weights, 500_000, replacement=False).indices()
    assert len(np.unique(drawn)) == 500_000
    assert (np.bincount(drawn % 3) / 500_000).tolist() == pytest.approx([0, 0.25, 0.75], abs=0.01)


def test_it_seeks_in_a_huge_epoch_and_holds_eight_bytes_a_sample():
    sampler = WeightedSampler(np.arange(100_000), 10**15)
    sampler.load_state_dict(sampler.state_dict() | {"position": 10**15 - 3})
    assert list(iter(sampler)) == sampler.indices(-3).tolist()
    assert len(pickle.dumps(sampler)) < 8.1 * 100_000


@pytest.mark.parametrize("replacement", [False, True])
def test_every_container_gives_the_same_order(replacement, tmp_path):
    values = [1, 0, 2, 8, 4]
    np.save(tmp_path / "weights.npy", np.array(values, np.float32))
    forms = [
        np.array(values, ">f8"),
        np.repeat(np.array(values, float), 2)[::2],
        np.load(tmp_path / "weights.npy", mmap_mode="r"),
        torch.tensor(values, dtype=torch.bfloat16, requires_grad=True),
    ]
    expected = WeightedSampler(values, 4, replacement)
    for form in forms:
        sampler = WeightedSampler(form, 4, replacement)
        assert sampler.state_dict() == expected.state_dict()
        assert list(sampler) == expected.indices().tolist()


@pytest.mark.parametrize("replacement", [False, True])
def test_later_edits_to_the_weights_change_nothing_and_are_noticed(replacement):
    weights = np.array([1.0, 1.0, 0.0])
    sampler = WeightedSampler(weights, 2, replacement)
    weights[2] = 1e9
    assert 2 not in list(sampler)
    with pytest.raises(ValueError, match="weights_digest"):
        WeightedSampler(weights, 2, replacement).load_state_dict(sampler.state_dict())


@pytest.mark.parametrize("replacement", [False, True])
@pytest.mark.parametrize(
    ("weights", "named"),
    [
        ([1, -0.5], r"weights\[1\].*-0.5"),
        ([1, 1, np.nan], r"weights\[2\].*NaN"),
        ([np.inf], r"weights\[0\].*inf"),
        ([1, 10**400], r"weights\[1\] is too large"),
        ([0, 0], "2 zeros"),
        ([], "positive"),
        ([[1, 2]], r"shape \(1, 2\)"),
        ([1, None], r"weights\[1\].*None"),
    ],
)
def test_bad_weights_are_named(weights, named, replacement):
    with pytest.raises((ValueError, TypeError), match=named):
        WeightedSampler(weights, 1, replacement)


def test_too_many_distinct_draws():
    with pytest.raises(ValueError, match="3 is more than the 2 non-zero weights"):
        WeightedSampler([1, 0, 1], 3, replacement=False)
