"""What a mixture's sources may be, how values are matched to them, and how they are joined."""

import math
import pickle
from collections import namedtuple
from decimal import Context
from itertools import islice

import numpy as np
import pandas as pd
import pytest
import torch
from support.golden import pin
from torch.utils.data import ConcatDataset, default_collate

from shardeck import (
    BlockShuffleSampler,
    Corpus,
    DataLoader,
    DistributedBatchSampler,
    DistributedSampler,
    MixtureSampler,
    RepeatedSampler,
    Sequences,
    TokenBatchSampler,
    WeightedSampler,
)
from shardeck._sources import Draws, source_of
from shardeck._sources.draws import Draw

BIG = 10**9


def test_a_mixture_nests():
    inner = MixtureSampler([BIG, BIG], [9, 1], num_replicas=8, rank=3)
    counts = np.bincount(MixtureSampler([inner, BIG], [1, 1], 10**5).indices() // BIG)
    assert np.abs(counts - [45_000, 5_000, 50_000]).max() <= 2


def test_golden_values_of_nested_orders():
    sources = [
        MixtureSampler([10**10, 7], [9, 1], 1000, seed=1),
        BlockShuffleSampler([index * 37 % 101 for index in range(30)], open_blocks=4, seed=2),
        WeightedSampler([1, 0, 2, 3], 2, False, seed=3),
        500,
    ]
    sampler = MixtureSampler(sources, [3, 2, 1, 1], 10**12, seed=5)
    sampler.set_epoch(2)
    assert pin(sampler.indices(0, 10_000).tolist()) == (
        "[10000001529, 7534224584, 10000000782, 10000001460] 969e36a534ce2b86"
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda: DistributedSampler(9, seed=4),
        lambda: DistributedSampler(9, shuffle=False),
        lambda: WeightedSampler([1, 0, 2, 3], 6),
        lambda: RepeatedSampler(DistributedSampler(4), 2),
    ],
)
def test_a_samplers_epochs_are_its_laps(make):
    inner, laps = make(), []
    for epoch in range(5):
        inner.set_epoch(epoch)
        laps += inner
    stream = MixtureSampler([inner, 5], [1, 1], 100).indices()
    assert stream[stream < inner.dataset][: len(laps)].tolist() == laps


def test_a_block_shuffled_source_stays_local():
    blocks = BlockShuffleSampler([100] * 200, open_blocks=4)
    stream = MixtureSampler([blocks, BIG], [1, 3], 80_000).indices()
    windows = (stream[stream < 20_000] // 100).reshape(-1, 400)
    assert {len(set(window)) for window in windows} == {4}


def test_threads_share_a_samplers_laps(monkeypatch):
    sampler = MixtureSampler([DistributedSampler(5000), 77], [1, 1], 2**20)
    monkeypatch.setenv("SHARDECK_NUM_THREADS", "2")
    assert sampler.indices().tolist() == list(sampler)


@pytest.mark.parametrize(
    "source",
    [
        torch.utils.data.DistributedSampler(range(10), 2, 0),
        DistributedBatchSampler(DistributedSampler(10), 2),
        DataLoader(range(10), 2),
    ],
    ids=type,
)
def test_other_samplers_are_not_taken_for_datasets(source):
    with pytest.raises(TypeError, match="source 'x' must be a shardeck sampler"):
        MixtureSampler({"x": source}, [1])


def test_an_epoch_is_by_default_a_lap_of_each_source():
    assert len(MixtureSampler([5, range(9), WeightedSampler([1, 2], 30)], [1, 1, 1])) == 44


def test_source_of_and_consumed():
    named, numbered = (
        MixtureSampler({"a": 5, "b": 0, "c": 9}, [1, 0, 3], 8),
        MixtureSampler([5, 9], [1, 3], 8),
    )
    assert [named.source_of(index) for index in (0, 4, 5, 13)] == [
        ("a", 0),
        ("a", 4),
        ("c", 0),
        ("c", 8),
    ]
    assert numbered.source_of(np.int64(6)) == (1, 1)
    with pytest.raises(IndexError, match="index 14"):
        named.source_of(14)
    assert numbered.consumed() == {0: 0, 1: 0}
    loader = DataLoader(range(14), 4, sampler=named)
    seen = torch.cat([*loader, *islice(loader, 1)])
    assert named.consumed() == {"a": (seen < 5).sum(), "b": 0, "c": (seen >= 5).sum()}


def test_consumed_refuses_a_position_that_counts_batches():
    sampler = MixtureSampler([5, 9], [1, 3])
    next(iter(TokenBatchSampler(sampler, [1] * 14, 4)))
    with pytest.raises(ValueError, match="counts token batches"):
        sampler.consumed()


@pytest.mark.parametrize("max_laps", [2.5, [None, 2.5], {"b": 2.5}, pd.Series({"b": 2.5, "a": 9})])
def test_a_pass_beyond_max_laps_is_refused_before_its_first_batch(max_laps):
    unlimited = MixtureSampler({"a": 100, "b": 10}, [1, 1], 80).indices()
    at = np.flatnonzero(unlimited >= 100)[25]
    sampler = MixtureSampler({"a": 100, "b": 10}, [1, 1], 40, max_laps=max_laps)
    loader = DataLoader(range(110), 4, sampler=sampler)
    assert torch.cat(list(loader)).tolist() == unlimited[:40].tolist()
    where = f"source 'b' would pass its max_laps of 2.5 at position {at - 40} of epoch 1"
    with pytest.raises(ValueError, match=where):
        next(iter(loader))
    assert (len(loader), loader.state_dict()["position"]) == (10, 40)


def test_max_laps_is_exact_and_holds_inside_another_mixture():
    assert len(list(MixtureSampler([10], [1], 3, max_laps=0.3))) == 3
    inner = MixtureSampler({"wiki": 10}, [1], max_laps=1)
    assert len(list(MixtureSampler([inner], [1], 10))) == 10
    with pytest.raises(ValueError, match="in source 0: source 'wiki' would pass"):
        list(MixtureSampler([inner], [1], 11))


@pytest.mark.parametrize(
    ("max_laps", "named"),
    [
        (-1, "source 'a' must not be negative, got -1"),
        ([1, math.nan], "source 'b' .*nan"),
        ([1], "1 entries, for 2 sources"),
        ("4", "must be a number or None, got '4'"),
        (True, "got True"),
        ({"c": 1}, "'c', which is not a source"),
    ],
)
def test_bad_max_laps(max_laps, named):
    with pytest.raises((TypeError, ValueError), match=named):
        MixtureSampler({"a": 5, "b": 5}, [1, 1], max_laps=max_laps)


class Config:
    """Has keys and items, as ml_collections' and TensorDict's containers do, but is no Mapping."""

    def __init__(self, **values):
        self.keys, self.items = values.keys, values.items


SWAPPED = {"code": 9, "web": 1}
EXPECTED = list(MixtureSampler([100, 100], [1, 9], 50))


@pytest.mark.parametrize(
    "weights",
    [
        pd.Series(SWAPPED),
        pd.DataFrame([SWAPPED]).iloc[0],
        namedtuple("Weights", SWAPPED)(**SWAPPED),
        pd.DataFrame([SWAPPED]).to_records(index=False)[0],
        Config(**SWAPPED),
        [(0, pd.Series(SWAPPED))],
        pd.Series([1, 9]),
        pd.Series([1, 9], index=[3, 8]),
    ],
    ids=type,
)
@pytest.mark.parametrize("container", [dict, pd.Series])
def test_labels_are_matched(weights, container):
    assert list(MixtureSampler(container({"web": 100, "code": 100}), weights, 50)) == EXPECTED


def test_labels_that_name_no_source():
    for sources, labels in (
        ([100, 100], ["y", "x"]),
        ([100, 100], [1, 0]),
        ({"a": 100, "b": 100}, ["y", "x"]),
    ):
        with pytest.raises(ValueError, match=r"name no source: .* as a list"):
            MixtureSampler(sources, pd.Series([1, 9], labels), 50)
        assert list(MixtureSampler(sources, list(pd.Series([1, 9], labels)), 50)) == EXPECTED
    for labels, named in (
        (["web", "x"], "leave out source 'code'"),
        (["web", "web"], "2 have the label 'web'"),
    ):
        with pytest.raises(ValueError, match=named):
            MixtureSampler({"web": 100, "code": 100}, pd.Series([1, 9], labels))


def test_sources_in_a_series_keep_their_released_state():
    sampler = MixtureSampler(pd.Series({"web": 100, "code": 100}), [1, 9], 50)
    assert sampler.state_dict() == MixtureSampler([100, 100], [1, 9], 50).state_dict()


def test_a_loader_refuses_sources_in_another_order():
    a, b, c = [0] * 900, [1] * 100, [2] * 100
    for sources, parts in (
        ({"a": a, "b": b}, [b, a]),
        ({"a": 900, "b": 100}, [b, a]),
        ({"b": b, "c": c}, [c, b]),
        ([MixtureSampler([b, c], [1, 1]), a], [ConcatDataset([c, b]), a]),
        ([900, 100, 100], [ConcatDataset([b, a]), c]),
    ):
        sampler = MixtureSampler(sources, [1] * len(sources))
        for outer in (sampler, RepeatedSampler(sampler, 2)):
            with pytest.raises(ValueError, match=r"ConcatDataset.*concat\(\)"):
                DataLoader(ConcatDataset(parts), sampler=outer)
    for parts in ([a, b], [a[:500], a[500:] + b], [list(a), list(b)]):
        assert len(DataLoader(ConcatDataset(parts), sampler=MixtureSampler([a, b], [1, 1]))) == 1000


class Recording:
    def __init__(self, name, size):
        self.name, self.size, self.calls = name, size, []

    def __len__(self):
        return self.size

    def __getitem__(self, row):
        return {"from": self.name, "row": int(row), "lap": getattr(row, "lap", None)}

    def __getitems__(self, rows):
        self.calls.append(rows)
        return [self[row] for row in rows]


def test_concat_passes_draws_and_whole_batches_on():
    a, b, c = Recording("a", 3), Recording("b", 4), Recording("c", 2)
    mix = MixtureSampler(
        {"a": a, "none": 0, "inner": MixtureSampler([b, DistributedSampler(c)], [1, 1])}, [1, 0, 1]
    )
    data = mix.concat(source_key="source")
    assert isinstance(data, ConcatDataset)
    indices = [Draw(8, 5), 1, Draw(3, 2), Draw(4, 0), -9]
    expected = [
        ("c", 1, 5, 2),
        ("a", 1, None, 0),
        ("b", 0, 2, 2),
        ("b", 1, 0, 2),
        ("a", 0, None, 0),
    ]
    assert [tuple(item.values()) for item in data.__getitems__(indices)] == expected
    assert (a.calls, b.calls, c.calls) == ([[1, 0]], [[0, 1]], [[1]])
    twin = pickle.loads(pickle.dumps(data))
    assert [tuple(twin[index].values()) for index in indices] == expected
    with pytest.raises(IndexError, match="index 9"):
        data[9]


def test_what_concat_refuses():
    blocks = BlockShuffleSampler([2, 1])
    with pytest.raises(TypeError, match="source 'b' has a size but no dataset"):
        MixtureSampler({"a": [0], "b": blocks}, [1, 1]).concat()
    blocks.dataset = [{"x": 0}, {"y": 1}, 2]
    mix = MixtureSampler([blocks], [1])
    assert (mix.concat("x")[1], blocks.dataset[1]) == ({"y": 1, "x": 0}, {"y": 1})
    for index, named in ((0, "'x' is a key that the items have"), (2, "items that are dicts")):
        with pytest.raises((TypeError, ValueError), match=named):
            mix.concat("x")[index]


class Doubled(Sequences):
    def __getitem__(self, index):
        return {name: 2 * tensor for name, tensor in super().__getitem__(index).items()}


@pytest.mark.parametrize("source_key", [None, "source"])
@pytest.mark.parametrize("last", [Sequences, Doubled])
def test_a_blend_of_sequences_reads_each_sources_own_lap(tmp_path, source_key, last):
    documents = np.arange(120).reshape(3, 8, 5)
    a, b, c = (
        make(Corpus.write(tmp_path / str(at), documents[at], "int32"), 4)
        for at, make in enumerate((Sequences, Sequences, last))
    )
    mix = MixtureSampler([MixtureSampler([a, b], [3, 1], 5), c], [2, 1], 96)
    drawn, items = [0, 0, 0], []
    for part, row in (divmod(index, 9) for index in mix.indices().tolist()):
        mark = {source_key: part // 2} if source_key else {}
        items.append((a, b, c)[part][Draw(row, drawn[part] // 9)] | mark)
        drawn[part] += 1
    data = mix.concat(source_key)
    assert source_of(data).is_pure == (last is Sequences)
    expected = [default_collate(items[at : at + 6]) for at in range(0, 96, 6)]
    torch.testing.assert_close(list(DataLoader(data, 6, sampler=mix)), expected)


@pytest.mark.parametrize("style", ["plain", "transformers", "megatron"])
def test_sequences_share_a_batch_only_with_their_like(tmp_path, style):
    corpus = Corpus.write(tmp_path / "c", np.arange(60).reshape(10, 6), "int32")
    own, indices = Sequences(corpus, 4, style=style), [20, 3, 15, 4]
    data = MixtureSampler([own, Sequences(corpus, 4, seed=1, style=style)], [1, 1]).concat()
    torch.testing.assert_close(
        source_of(data).fetch_stacked(Draws.of(indices, len(data))),
        default_collate([data[i] for i in indices]),
    )
    other_style = "megatron" if style == "plain" else "plain"
    for other in (Sequences(corpus, 5, style=style), Sequences(corpus, 4, style=other_style)):
        mix = MixtureSampler([own, other], [1, 1])
        with pytest.raises(ValueError, match="cannot share a batch"):
            next(iter(DataLoader(mix.concat(), 8, sampler=mix)))


@pytest.mark.parametrize("temperature", [1, 2, 3.3, 0.7, 0.01, 1e-9, 1e9, math.inf])
def test_weights_from_sizes_are_those_of_20_digit_decimals(temperature):
    rng, context = np.random.default_rng(0), Context(prec=20)
    sizes = (rng.integers(1, 2**63 - 1, 1500) >> rng.integers(0, 64, 1500)).tolist()
    exponent, largest = context.divide(1, context.create_decimal(temperature)), max(sizes)
    powers = [
        size and float(context.power(context.divide(size, largest), exponent)) for size in sizes
    ]
    total = math.fsum(powers)
    assert MixtureSampler.weights_from_sizes(sizes, temperature) == [p / total for p in powers]
